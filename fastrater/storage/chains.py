"""Posterior draws and checkpoints in fit.h5. The draws stay on disk, so memory use does not grow with their number.

A process that is killed at any time leaves a file that can be opened and resumed. Every dataset is allocated at full
size before the file is renamed into place, and afterwards only values are overwritten. The checkpoint is double
buffered: a commit writes the draws and the inactive slot, and then increments the counter whose parity selects the
active slot. To hold more draws, the file is rewritten.
"""

import math
import shutil
import signal
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np

from fastrater.errors import InputError, check_choice
from fastrater.storage.fit_file import (
    FIT_FILE_NAME,
    RUN_ID_KEY,
    FitFileContents,
    create_dimension_scale,
    create_fit_file,
    open_fit_file,
    read_record,
)

_VALUES_PER_COPY_BATCH = 1 << 22
_BYTES_PER_LABEL = 64  # an estimate, for the check of free disk space
_DRAW_DTYPE = np.dtype(np.float32)


@contextmanager
def _defer_keyboard_interrupt() -> Iterator[None]:
    """Defer SIGINT until the context exits. A KeyboardInterrupt is lost if it is raised in an h5py finalizer."""
    previous_handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous_handler):
        yield
        return
    pending_signals = []
    signal.signal(signal.SIGINT, lambda *arguments: pending_signals.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    if pending_signals:
        previous_handler(*pending_signals[0])


@dataclass(frozen=True)
class PosteriorAxes:
    """The posterior's variables and their axes."""

    axis_names: Mapping[str, tuple[str, ...]]  # by variable, its axes after chain and draw
    labels: Mapping[str, np.ndarray]  # by axis

    @classmethod
    def from_file(cls, file: h5py.File) -> PosteriorAxes:
        """Read the axes from the dimension scales of the group "posterior"."""
        axis_names = {
            name: tuple(dimension[0].name.rsplit("/")[-1] for dimension in list(dataset.dims)[2:])
            for name, dataset in _get_posterior_variables(file).items()
        }
        distinct_axes = {axis for axes in axis_names.values() for axis in axes}
        return cls(axis_names, {axis: file["posterior"][axis][:] for axis in distinct_axes})

    def get_shape(self, name: str) -> tuple[int, ...]:
        """Return the shape of one draw of the variable `name`."""
        return tuple(len(self.labels[axis]) for axis in self.axis_names[name])


class ChainFile:
    """A run's file, open for writing.

    Attributes:
        posterior: each variable's dataset, as [chain, draw, ...].
        draw_count: the allocated draws per chain.
        thin: sweeps per stored draw.
        sweep_count: sweeps per chain at the last commit, including warm-up.
    """

    _commit_count: int

    def __init__(self, path: Path, contents: FitFileContents) -> None:
        self.path = path
        self.contents = contents
        self._open()

    @classmethod
    def create(
        cls,
        path: Path,
        contents: FitFileContents,
        axes: PosteriorAxes,
        draw_count: int,
        states: np.ndarray,
        thin: int = 1,
    ) -> ChainFile:
        """Create a file for `draw_count` draws per chain, whose checkpoint is `states` [chain, state entry]."""
        with create_fit_file(path, contents, _estimate_chain_bytes(axes, draw_count, states)) as file:
            _allocate_datasets(file, axes, draw_count, thin, states, sweep_count=0)
        return cls(path, contents)

    def read_states(self) -> np.ndarray:
        """Return the states [chain, state entry] at the last commit."""
        return read_checkpoint_states(self._file)

    @_defer_keyboard_interrupt()
    def commit(
        self, first_draw: int, draws: Sequence[Mapping[str, np.ndarray]], states: np.ndarray, sweep_count: int
    ) -> None:
        """Write a batch of draws and a checkpoint.

        Args:
            first_draw: the index of the batch's first draw.
            draws: for each chain, each variable's values as [draw, ...].
            states: [chain, state entry], at the end of the batch.
            sweep_count: the total sweeps per chain at the end of the batch.
        """
        for chain, chain_draws in enumerate(draws):
            for name, dataset in self.posterior.items():
                if batch_size := len(chain_draws[name]):
                    values = chain_draws[name].reshape(batch_size, *dataset.shape[2:])
                    dataset[chain, first_draw : first_draw + batch_size] = values
        commit_count = self._commit_count + 1
        slot = commit_count % 2
        self._checkpoint[f"states_{slot}"][:] = states.ravel()
        self._checkpoint["sweeps"][slot] = sweep_count
        self._file.flush()
        self._checkpoint["commits"][0] = commit_count
        self._file.flush()
        self._commit_count = commit_count
        self.sweep_count = sweep_count

    def resize_draws(self, draw_count: int, thin: int) -> None:
        """Rewrite the file for `draw_count` draws per chain. `thin` must be a multiple of the current thinning."""
        self.close()
        rewrite_chain_file(self.path, self.path, self.contents, draw_count, thin)
        self._open()

    def close(self) -> None:
        """Close the file."""
        self._file.close()

    def _open(self) -> None:
        self._file = h5py.File(self.path, "r+", locking=False)
        self._checkpoint = self._file["checkpoint"]
        self.posterior = _get_posterior_variables(self._file)
        self.draw_count = len(self._file["posterior/draw"])
        self.thin = int(self._checkpoint.attrs["thin"])
        self._commit_count = _read_commit_count(self._file)
        self.sweep_count = _read_sweep_count(self._file)


class DrawReader:
    """Read access to one run's draws. If `path` is None, it uses a temporary file that is deleted with this object."""

    def __init__(self, run_id: str, path: Path | None = None) -> None:
        self.run_id = run_id
        self.is_temporary = path is None
        if path is None:
            self.path = Path(tempfile.mkdtemp(prefix="fastrater-")) / FIT_FILE_NAME
            weakref.finalize(self, shutil.rmtree, self.path.parent, ignore_errors=True)
        else:
            self.path = path.absolute()

    def read_variable(self, name: str, draws: slice = slice(None), element: tuple[int, ...] = ()) -> np.ndarray:
        """Return the values [chain, draws, *element] of the variable `name`."""
        with self._open_verified() as file:
            posterior = file["posterior"]
            if name not in list(posterior) or posterior[name].is_scale:  # faster than opening every variable
                check_choice("The name", name, _get_posterior_variables(file))
            return posterior[name][:, draws, *element]

    def locate_element(self, name: str, flat_index: int) -> tuple[tuple[int, ...], list[str]]:
        """Return the index and the label on each axis of the element at `flat_index` in a draw of `name`."""
        with self._open_verified() as file:
            dataset = file["posterior"][name]
            indices = tuple(map(int, np.unravel_index(flat_index, dataset.shape[2:])))
            labels = [dataset.dims[axis][0][index] for axis, index in enumerate(indices, 2)]
            return indices, [label.decode() if isinstance(label, bytes) else str(label) for label in labels]

    def list_variables(self) -> list[str]:
        """Return the names of the posterior's variables."""
        with self._open_verified() as file:
            return list(_get_posterior_variables(file))

    def iterate_draws(self, name: str) -> Iterator[np.ndarray]:
        """Yield each draw of the variable `name`, chain by chain."""
        with self._open_verified() as file:
            dataset = file["posterior"][name]
            for index in np.ndindex(dataset.shape[:2]):
                yield dataset[index]

    def count_draws(self) -> int:
        """Return the total number of draws of all chains."""
        with self._open_verified() as file:
            return len(file["posterior/chain"]) * len(file["posterior/draw"])

    def relocate(self, path: Path) -> None:
        """Redirect subsequent reads to `path`, a copy of this run's file."""
        self.path = path.absolute()
        self.is_temporary = False

    def copy_to(self, path: Path, contents: FitFileContents) -> None:
        """Write `contents` and this run's chains to `path`."""
        with self._open_verified():  # closed before the rewrite, which may replace this file
            pass
        rewrite_chain_file(self.path, path, contents)

    @contextmanager
    def _open_verified(self) -> Iterator[h5py.File]:
        """Yield the open file, or raise InputError if it now belongs to another run."""
        with open_fit_file(self.path) as file:
            if read_record(file)[RUN_ID_KEY] != self.run_id:
                raise InputError(f"This fit's draws were in {self.path}, which another fit has since replaced.")
            yield file

    def __reduce__(self) -> tuple[Callable[..., DrawReader], tuple[object, ...]]:
        """Pickle the path, or the bytes of a temporary file, which does not outlive this object."""
        if self.is_temporary:
            return _restore_temporary_reader, (self.run_id, self.path.read_bytes())
        return DrawReader, (self.run_id, self.path)


def rewrite_chain_file(
    source_path: Path,
    target_path: Path,
    contents: FitFileContents,
    draw_count: int | None = None,
    thin: int | None = None,
) -> None:
    """Write `contents` and the draws and checkpoint of `source_path` to `target_path`, which may be the same file.

    Args:
        draw_count: the draws per chain to allocate. By default, the source's.
        thin: sweeps per stored draw, a multiple of the source's. By default, the source's.
    """
    with open_fit_file(source_path) as source:
        axes = PosteriorAxes.from_file(source)
        states = read_checkpoint_states(source)
        sweep_count = _read_sweep_count(source)
        draw_count = draw_count or len(source["posterior/draw"])
        source_thin = int(source["checkpoint"].attrs["thin"])
    stride = (thin or source_thin) // source_thin
    # The source must close first, since Windows cannot replace an open file.
    with (
        create_fit_file(target_path, contents, _estimate_chain_bytes(axes, draw_count, states)) as target,
        h5py.File(source_path, "r", locking=False) as source,
    ):
        _allocate_datasets(target, axes, draw_count, source_thin * stride, states, sweep_count)
        for name, dataset in _get_posterior_variables(source).items():
            _copy_thinned_draws(dataset, target["posterior"][name], stride)


def read_checkpoint_states(file: h5py.File) -> np.ndarray:
    """Return the states [chain, state entry] at the last commit."""
    slot = _read_commit_count(file) % 2
    return file[f"checkpoint/states_{slot}"][:].reshape(len(file["posterior/chain"]), -1)


def _read_commit_count(file: h5py.File) -> int:
    return int(file["checkpoint/commits"][0])


def _read_sweep_count(file: h5py.File) -> int:
    return int(file["checkpoint/sweeps"][_read_commit_count(file) % 2])


def _get_posterior_variables(file: h5py.File) -> dict[str, h5py.Dataset]:
    return {name: dataset for name, dataset in file["posterior"].items() if not dataset.is_scale}


def _estimate_chain_bytes(axes: PosteriorAxes, draw_count: int, states: np.ndarray) -> int:
    """Return the approximate size of the labels, both checkpoint slots and the draws."""
    label_bytes = _BYTES_PER_LABEL * sum(map(len, axes.labels.values()))
    values_per_draw = sum(math.prod(axes.get_shape(name)) for name in axes.axis_names)
    return label_bytes + 2 * states.nbytes + _DRAW_DTYPE.itemsize * len(states) * draw_count * values_per_draw


def _allocate_datasets(
    file: h5py.File, axes: PosteriorAxes, draw_count: int, thin: int, states: np.ndarray, sweep_count: int
) -> None:
    """Create the groups "checkpoint", with `states` in both slots, and "posterior", with its storage allocated."""
    checkpoint = file.create_group("checkpoint")
    posterior = file.create_group("posterior")
    checkpoint.attrs["thin"] = thin
    checkpoint_arrays = {
        "commits": np.zeros(1, np.int64),
        "sweeps": np.full(2, sweep_count),
        "states_0": states,
        "states_1": states,
    }
    for name, array in checkpoint_arrays.items():
        create_dimension_scale(checkpoint, name, np.ravel(array))

    chain_count = len(states)
    labels_by_axis = {"chain": np.arange(chain_count), "draw": np.arange(draw_count), **axes.labels}
    scales = {axis: create_dimension_scale(posterior, axis, labels) for axis, labels in labels_by_axis.items()}
    for name, axis_names in axes.axis_names.items():
        creation_properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        creation_properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        shape = (chain_count, draw_count, *axes.get_shape(name))
        dataset = posterior.create_dataset(name, shape, _DRAW_DTYPE, dcpl=creation_properties)
        for dimension, axis in zip(dataset.dims, ("chain", "draw", *axis_names), strict=True):
            dimension.attach_scale(scales[axis])


def _copy_thinned_draws(source: h5py.Dataset, target: h5py.Dataset, stride: int) -> None:
    """Copy the last of every `stride` draws of each chain, in batches that bound the memory use."""
    thinned_count = source.shape[1] // stride
    batch_size = _VALUES_PER_COPY_BATCH // math.prod(source.shape[2:]) + 1
    for chain in range(source.shape[0]):
        for start in range(0, thinned_count, batch_size):
            stop = min(start + batch_size, thinned_count)
            batch = source[chain, start * stride : stop * stride]
            target[chain, start:stop] = batch[stride - 1 :: stride]


def _restore_temporary_reader(run_id: str, file_bytes: bytes) -> DrawReader:
    reader = DrawReader(run_id)
    reader.path.write_bytes(file_bytes)
    return reader
