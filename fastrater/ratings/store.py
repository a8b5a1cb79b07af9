"""The store: the scored ratings as narrow integer columns, sorted by person. Every estimator reads it.

`sort_ratings` fills it by a bucket sort, without full-length temporaries. A bucket is a range of 2**shift persons whose
rows fit in cache. Rows are partitioned into buckets, and then each bucket is sorted independently.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field

import numba
import numpy as np

from fastrater.parallel import map_threads
from fastrater.ratings.blocks import ROWS_PER_BLOCK, map_blocks, split_range
from fastrater_kernels.store import MISSING, count_buckets, count_categories, scatter_to_buckets

WEIGHT_COLUMN = ":weight"  # the column of a weighted store that holds the bits of each rating's float32 weight
_ALIGNMENT_BYTES = 64
_PADDING_ENTRIES = 64  # zeros after each column, since kernels load whole SIMD vectors past the end
_HASH_BLOCK_BYTES = 1 << 22
_MAX_MEAN_BUCKET_ROWS = 1 << 17
_PARTITION_TASK_COUNT = 64  # for long columns


class StoreMetadata(ABC):
    """The counts and sizes of a set of scored ratings, whether its rows are in this process or on a cluster."""

    offsets: np.ndarray  # [person + 1]; person p has the rows offsets[p]:offsets[p + 1]
    sizes: dict[str, int]  # the number of distinct codes that each column can hold
    duplicate_count: int  # the number of ratings that duplicate another exactly

    def __len__(self) -> int:
        return int(self.offsets[-1])

    @property
    @abstractmethod
    def is_weighted(self) -> bool:
        """Whether the ratings have weights."""

    @property
    @abstractmethod
    def linking_columns(self) -> Mapping[str, np.ndarray]:
        """The columns of all rows, or of a sorted sample whose design matrix has the same null space."""

    @abstractmethod
    def count_by_category(self, name: str) -> np.ndarray:
        """Return the number of ratings [element, category] of the column `name`. It is cached: do not mutate it."""

    def count_ratings(self, name: str) -> np.ndarray:
        """Return the number of ratings [element] of the column `name`."""
        return np.diff(self.offsets) if name == "person" else self.count_by_category(name).sum(axis=1)


@dataclass(frozen=True, eq=False)
class Store(StoreMetadata):
    """The scored ratings in memory, sorted by person, then by each other facet, then by category.

    The buffer is therefore independent of the input's row order.
    """

    data: np.ndarray  # one uint8 buffer that holds the columns consecutively
    columns: dict[str, np.ndarray]  # views into `data`: each facet, and "category"
    byte_offsets: dict[str, int]  # each column's byte offset in `data`
    offsets: np.ndarray
    sizes: dict[str, int]
    duplicate_count: int
    _count_cache: dict[str, np.ndarray] = field(default_factory=dict, repr=False)

    @classmethod
    def build(cls, sources: Mapping[str, np.ndarray], sizes: Mapping[str, int]) -> Store:
        """Sort the scored rows of `sources`, whose first column is "person" and whose last is "category"."""
        data, columns, byte_offsets = _allocate_columns(sources, count_scored_rows(sources["category"]))
        column_sizes = [sizes[name] for name in sources]
        offsets, duplicate_count = sort_ratings(list(sources.values()), list(columns.values()), column_sizes)
        return cls(data, columns, byte_offsets, offsets, dict(sizes), duplicate_count)

    def __len__(self) -> int:
        return len(self.columns["category"])

    @property
    def is_weighted(self) -> bool:
        return WEIGHT_COLUMN in self.columns

    @property
    def linking_columns(self) -> Mapping[str, np.ndarray]:
        return self.columns

    @property
    def weights(self) -> np.ndarray | None:
        """Each rating's float32 weight, or None if the ratings are unweighted."""
        return self.columns[WEIGHT_COLUMN].view(np.float32) if self.is_weighted else None

    def select_rows(self, rows: np.ndarray) -> Store:
        """Return the ratings that the boolean mask `rows` selects, with the same codes."""
        if rows.all():
            return self
        data, columns, byte_offsets = _allocate_columns(self.columns, int(np.count_nonzero(rows)))
        for name, column in columns.items():
            column[:] = self.columns[name][rows]
        persons = columns["person"]
        first_rows = np.searchsorted(persons, np.arange(self.sizes["person"], dtype=persons.dtype))
        return Store(data, columns, byte_offsets, np.append(first_rows, len(persons)), self.sizes, 0)

    def with_columns(self, new_columns: Mapping[str, np.ndarray]) -> Store:
        """Return a copy with `new_columns` added or replaced. They must be unsigned, and in the store's row order."""
        sources = {**self.columns, **new_columns}
        data, columns, byte_offsets = _allocate_columns(sources, len(self))

        def copy_rows(rows: slice) -> None:
            for name, source in sources.items():
                columns[name][rows] = source[rows]

        map_blocks(copy_rows, len(self))
        sizes = dict(self.sizes)
        for name, column in new_columns.items():
            sizes[name] = max(int(column.max(initial=0)) + 1, sizes.get(name, 0))
        return Store(data, columns, byte_offsets, self.offsets, sizes, self.duplicate_count)

    def count_by_category(self, name: str) -> np.ndarray:
        if name not in self._count_cache:
            shape = (self.sizes[name], self.sizes["category"])
            self._count_cache[name] = compute_contingency_table(self.columns[name], self.columns["category"], shape)
        return self._count_cache[name]

    def compute_fingerprint(self) -> str:
        """Return a SHA-256 hash of the codes and the column layout. It does not cover ids or the scale's labels."""
        byte_ranges = split_range(len(self.data), _HASH_BLOCK_BYTES)
        digests = map_threads(lambda byte_range: hashlib.sha256(self.data[byte_range].data).digest(), byte_ranges)
        layout = repr((len(self), self.byte_offsets, self.sizes)).encode()
        return hashlib.sha256(b"".join([layout, *digests])).hexdigest()


def _allocate_columns(
    templates: Mapping[str, np.ndarray], row_count: int
) -> tuple[np.ndarray, dict[str, np.ndarray], dict[str, int]]:
    """Return a zeroed buffer, its aligned and padded columns with the dtypes of `templates`, and their byte offsets."""
    byte_offsets = {}
    byte_count = 0
    for name, template in templates.items():
        byte_offsets[name] = byte_count
        byte_count += (row_count + _PADDING_ENTRIES) * template.itemsize
        byte_count += -byte_count % _ALIGNMENT_BYTES
    unaligned = np.zeros(byte_count + _ALIGNMENT_BYTES, np.uint8)
    data = unaligned[-unaligned.ctypes.data % _ALIGNMENT_BYTES :][:byte_count]
    columns = {name: data[start:].view(templates[name].dtype)[:row_count] for name, start in byte_offsets.items()}
    return data, columns, byte_offsets


def compute_contingency_table(codes: np.ndarray, categories: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Return the contingency table [element, category] of two columns."""
    cell_count = shape[0] * shape[1]
    if len(codes) <= ROWS_PER_BLOCK:  # too few rows to justify compiling the kernel
        return np.bincount(codes.astype(np.int64) * shape[1] + categories, minlength=cell_count).reshape(shape)

    def count_rows(rows: slice) -> np.ndarray:
        counts = np.zeros(shape, np.int64)
        count_categories(codes[rows], categories[rows], counts)
        return counts

    # One table per thread, unless the tables would be large relative to the ratings.
    rows_per_table = max(len(codes) // numba.get_num_threads() + 1, 4 * cell_count)
    return sum(map_threads(count_rows, split_range(len(codes), rows_per_table)), np.zeros(shape, np.int64))


def sort_ratings(sources: list[np.ndarray], targets: list[np.ndarray], sizes: list[int]) -> tuple[np.ndarray, int]:
    """Write the scored rows of `sources` to `targets` in lexicographic order.

    Args:
        sources: the columns, with the person first and the category last.
        sizes: the number of distinct codes that each column can hold.

    Returns:
        The persons' row offsets [person + 1], and the number of rows that duplicate the previous one.
    """
    person_count = sizes[0]
    row_count = len(targets[0])
    shift = max(person_count * _MAX_MEAN_BUCKET_ROWS // max(row_count, 1), 1).bit_length() - 1
    if len(sources[0]) <= ROWS_PER_BLOCK:  # a single bucket, which needs no kernel to be compiled
        shift = person_count.bit_length()
        is_scored = sources[-1] != MISSING
        bucketed = [source[is_scored] for source in sources]
        bucket_offsets = np.array([0, row_count])
    elif len(sources[0]) == row_count and _is_sorted(sources[0]):  # the rows are already in their buckets
        first_persons = np.arange(0, person_count, 1 << shift).astype(sources[0].dtype)
        bucketed = sources
        bucket_offsets = np.append(np.searchsorted(sources[0], first_persons), row_count)
    else:
        bucketed = targets
        bucket_offsets = _partition_into_buckets(sources, targets, shift, ((person_count - 1) >> shift) + 1)

    offsets = np.full(person_count + 1, row_count)
    bit_widths = [shift] + [(size - 1).bit_length() for size in sizes[1:]]

    def sort_bucket(bucket: int) -> int:
        rows = slice(bucket_offsets[bucket], bucket_offsets[bucket + 1])
        columns = [target[rows] for target in targets]
        first_person = bucket << shift
        persons = np.arange(first_person, min((bucket + 1) << shift, person_count), dtype=columns[0].dtype)
        duplicate_count = _sort_rows([column[rows] for column in bucketed], columns, bit_widths, first_person)
        offsets[persons] = bucket_offsets[bucket] + np.searchsorted(columns[0], persons)
        return duplicate_count

    return offsets, sum(map_threads(sort_bucket, range(len(bucket_offsets) - 1)))


def count_scored_rows(categories: np.ndarray) -> int:
    """Return the number of rows whose category is not MISSING."""
    return int(sum(map_blocks(lambda rows: np.count_nonzero(categories[rows] != MISSING), len(categories))))


def _is_sorted(codes: np.ndarray) -> bool:
    return all(map_blocks(lambda rows: (codes[:-1][rows] <= codes[1:][rows]).all(), len(codes) - 1))


def _partition_into_buckets(
    sources: list[np.ndarray], targets: list[np.ndarray], shift: int, bucket_count: int
) -> np.ndarray:
    """Copy the scored rows to `targets` grouped by bucket, and return the buckets' row offsets [bucket + 1]."""
    persons = sources[0]
    categories = sources[-1]
    task_rows = split_range(len(persons), max(ROWS_PER_BLOCK, len(persons) // _PARTITION_TASK_COUNT))
    counts = np.zeros((len(task_rows), bucket_count), np.int64)

    def count_rows(task: int) -> None:
        rows = task_rows[task]
        count_buckets(persons[rows], categories[rows], shift, counts[task])

    map_threads(count_rows, range(len(task_rows)))
    bucket_offsets = np.concatenate([[0], counts.sum(axis=0).cumsum()])
    cursors = bucket_offsets[:-1] + counts.cumsum(axis=0) - counts  # tasks write to disjoint ranges of each bucket

    def scatter_rows(task: int) -> None:
        rows = task_rows[task]
        for source, target in zip(sources, targets, strict=True):
            scatter_to_buckets(persons[rows], categories[rows], shift, cursors[task].copy(), source[rows], target)

    map_threads(scatter_rows, range(len(task_rows)))
    return bucket_offsets


def _sort_rows(sources: list[np.ndarray], targets: list[np.ndarray], bit_widths: list[int], first_person: int) -> int:
    """Sort one bucket into `targets`, and return its number of duplicate rows.

    A row of up to 64 bits is packed into one integer key, which NumPy sorts with SIMD.
    """
    key_width = sum(bit_widths)
    if key_width > 64:
        order = np.lexsort(sources[::-1])
        for target, source in zip(targets, sources, strict=True):
            target[:] = source[order]
        return int(np.logical_and.reduce([target[1:] == target[:-1] for target in targets]).sum())

    keys = np.subtract(sources[0], first_person, dtype=np.uint32 if key_width <= 32 else np.uint64)
    for source, width in zip(sources[1:], bit_widths[1:], strict=True):
        keys <<= width
        keys |= source
    keys.sort()
    duplicate_count = np.count_nonzero(keys[1:] == keys[:-1])
    for target, width in zip(targets[:0:-1], bit_widths[:0:-1], strict=True):
        np.bitwise_and(keys, (1 << width) - 1, out=target, casting="unsafe")
        keys >>= width
    np.add(keys, first_person, out=targets[0], casting="unsafe")
    return int(duplicate_count)
