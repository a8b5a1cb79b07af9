"""The part of fit.h5 that every fit has: a JSON record and named arrays. docs/file-format.md describes it."""

import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from fastrater.errors import InputError
from fastrater.storage.files import write_atomically

FIT_FILE_NAME = "fit.h5"
FORMAT_VERSION = 1
RUN_ID_KEY = "run"  # the record's key for the id that distinguishes one run's file from another's
_HDF5_OVERHEAD_BYTES = 1 << 20

type Record = dict[str, Any]  # a JSON object


@dataclass(frozen=True)
class FitFileContents:
    """A record and arrays. `|` merges two of them, as it does dictionaries."""

    record: Record
    arrays: Mapping[str, np.ndarray]

    def __or__(self, other: FitFileContents) -> FitFileContents:
        return FitFileContents(self.record | other.record, {**self.arrays, **other.arrays})


@contextmanager
def create_fit_file(path: Path, contents: FitFileContents, additional_bytes: int = 0) -> Iterator[h5py.File]:
    """Write `contents` to a new file and yield it. On exit the file atomically replaces `path`.

    Args:
        additional_bytes: the size of what the caller will add, for the check of free disk space.
    """
    required_bytes = _HDF5_OVERHEAD_BYTES + additional_bytes + sum(array.nbytes for array in contents.arrays.values())
    with (
        write_atomically(path, required_bytes) as temporary_path,
        h5py.File(temporary_path, "w", locking=False) as file,
    ):
        shapes = {name: array.shape for name, array in contents.arrays.items()}
        record_json = json.dumps(contents.record | {"shapes": shapes})
        file.attrs["fastrater_format"] = FORMAT_VERSION
        file.attrs["record"] = record_json
        file.attrs["checksum"] = _compute_checksum(record_json, contents.arrays)
        group = file.create_group("arrays")
        for name, array in contents.arrays.items():
            create_dimension_scale(group, name, array.ravel())
        yield file


def create_dimension_scale(group: h5py.Group, name: str, data: np.ndarray) -> h5py.Dataset:
    """Create a one-dimensional dataset that is a dimension scale. ArviZ rejects a file in which an axis has none."""
    dataset = group.create_dataset(name, data=data, dtype=h5py.string_dtype() if data.dtype == object else None)
    dataset.make_scale(name)
    return dataset


@contextmanager
def open_fit_file(path: Path) -> Iterator[h5py.File]:
    """Yield the file, open for reading. An error within the context is reported as an InputError about the file."""
    if not path.is_file():
        raise InputError(f"There is no fit at {path}.")
    try:
        with h5py.File(path, "r", locking=False) as file:
            version = int(file.attrs["fastrater_format"])
            if version > FORMAT_VERSION:
                raise InputError(
                    f"{path} has format {version}, and this fastrater reads up to {FORMAT_VERSION}. Upgrade it."
                )
            yield file
    except InputError:
        raise
    except (OSError, LookupError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{path} is damaged, or is not a fastrater fit ({error}).") from error


def read_record(file: h5py.File) -> Record:
    """Return the record, without verifying the checksum."""
    return json.loads(file.attrs["record"])


def read_contents(file: h5py.File) -> FitFileContents:
    """Return the record and the arrays, or raise ValueError if they do not match the checksum."""
    record = read_record(file)
    arrays = {name: file["arrays"][name][:].reshape(shape) for name, shape in record.pop("shapes").items()}
    if _compute_checksum(file.attrs["record"], arrays) != file.attrs["checksum"]:
        raise ValueError("checksum mismatch")
    return FitFileContents(record, arrays)


def _compute_checksum(record_json: str, arrays: Mapping[str, np.ndarray]) -> int:
    """Return the CRC-32 of the record followed by the arrays."""
    checksum = zlib.crc32(record_json.encode())
    for array in arrays.values():
        checksum = zlib.crc32(array.ravel().data, checksum)
    return checksum
