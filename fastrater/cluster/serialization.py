"""Serialization of tasks and results as plain bytes.

Dask's serialization can return read-only arrays, for which Numba would compile the kernels again.
"""

import io
import pickle
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np

from fastrater.ratings import Store


@dataclass(frozen=True)
class RemoteValue:
    """A value that stays on a worker. It reports its size, which Dask cannot estimate."""

    value: Any
    byte_count: int
    result: Any = None  # returned by the function that produced `value`

    def __sizeof__(self) -> int:
        return self.byte_count

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_remote_value, (serialize((self.value, self.byte_count, self.result)),)


def serialize(value: object) -> bytes:
    """Pickle `value`, including any closures and lambdas in it."""
    with io.BytesIO() as file:
        _StorePickler(file).dump(value)
        return file.getvalue()


def deserialize(payload: bytes | RemoteValue) -> Any:
    """Return the value of a payload that was sent inline or is already on the worker."""
    return payload.value if isinstance(payload, RemoteValue) else pickle.loads(payload)


class _StorePickler(cloudpickle.Pickler):
    """Pickles a store's buffer without its columns, which are views of that buffer."""

    def reducer_override(self, value: object) -> Any:
        if type(value) is not Store:
            return super().reducer_override(value)
        dtypes = {name: column.dtype for name, column in value.columns.items()}
        return _restore_store, (
            value.data,
            dtypes,
            value.byte_offsets,
            value.offsets,
            value.sizes,
            value.duplicate_count,
        )


def _restore_remote_value(payload: bytes) -> RemoteValue:
    return RemoteValue(*pickle.loads(payload))


def _restore_store(
    data: np.ndarray,
    dtypes: dict[str, np.dtype],
    byte_offsets: dict[str, int],
    offsets: np.ndarray,
    sizes: dict[str, int],
    duplicate_count: int,
) -> Store:
    columns = {name: data[offset:].view(dtypes[name])[: offsets[-1]] for name, offset in byte_offsets.items()}
    return Store(data, columns, byte_offsets, offsets, sizes, duplicate_count)
