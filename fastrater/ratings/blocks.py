"""Operations on long integer columns, in blocks of rows: multithreaded, and without full-length temporaries."""

from collections.abc import Callable

import numpy as np

from fastrater.parallel import map_threads

# Small enough to stay in cache, and large enough that interpreter overhead is negligible.
ROWS_PER_BLOCK = 1 << 18


def select_code_dtype(count: int) -> np.dtype:
    """Return the narrowest unsigned dtype that holds the codes 0 to `count` - 1."""
    return np.min_scalar_type(max(count - 1, 0))


def split_range(length: int, size: int) -> list[slice]:
    """Return consecutive slices of `size` rows that cover `length` rows. The last may extend past the end."""
    return [slice(start, start + size) for start in range(0, length, size)]


def map_blocks[Result](function: Callable[[slice], Result], length: int) -> list[Result]:
    """Call `function` on each block of `length` rows, on the active threads, and return the results in order."""
    return map_threads(function, split_range(length, ROWS_PER_BLOCK))


def gather_values(table: np.ndarray, codes: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """Return `table[codes]`, without bounds checks."""
    values = np.empty(len(codes), table.dtype) if out is None else out
    map_blocks(lambda rows: table.take(codes[rows].astype(np.intp), out=values[rows], mode="clip"), len(codes))
    return values


def remap_codes(codes: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Return `table[codes]`, or `codes` itself if the table is the identity."""
    is_identity = table.dtype == codes.dtype and np.array_equal(table, np.arange(len(table)))
    return codes if is_identity else gather_values(table, codes)


def floor_power_of_two(count: int) -> int:
    """Return the largest power of two up to `count`, and at least 1. That many chunks divide evenly among threads."""
    return 1 << (int(max(count, 1)).bit_length() - 1)


def find_chunk_boundaries(cumulative_counts: np.ndarray, chunk_count: int, person_count: int) -> np.ndarray:
    """Partition the persons into at most `chunk_count` non-empty ranges with nearly equal numbers of ratings.

    The boundaries depend on the data only, so the order of summation is independent of threads and workers.

    Args:
        cumulative_counts: the running total of ratings per person. With a leading 0, as in a store's offsets, a person
            who straddles a boundary joins the earlier chunk. Without it, that person joins the later one.

    Returns:
        [chunk + 1], ascending from 0 to `person_count`.
    """
    targets = np.linspace(0, cumulative_counts[-1], chunk_count + 1)[1:-1]
    return np.unique([0, *np.searchsorted(cumulative_counts, targets), person_count])
