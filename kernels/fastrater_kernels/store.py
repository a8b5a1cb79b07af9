"""Encoding, counting and partitioning of ratings. Each kernel is serial, and threads call it on disjoint row ranges."""

import numpy as np

from fastrater_kernels.jit import kernel

MISSING = 255  # the category of a row without a score


@kernel
def flag_used_values(values: np.ndarray, is_used: np.ndarray) -> None:
    """Set `is_used[value]` for each value. Each entry is written only once, to avoid cache line contention."""
    for row in range(values.size):
        if not is_used[values[row]]:
            is_used[values[row]] = True


@kernel
def encode_values(values: np.ndarray, table: np.ndarray, codes: np.ndarray) -> None:
    """Write `table[values]` to `codes`."""
    for row in range(values.size):
        codes[row] = table[values[row]]


@kernel
def count_buckets(persons: np.ndarray, categories: np.ndarray, shift: int, counts: np.ndarray) -> None:
    """Add the number of scored rows to `counts` [bucket]. A bucket is a range of 2**shift persons."""
    for row in range(persons.size):
        counts[np.uint64(persons[row] >> shift)] += categories[row] != MISSING


@kernel
def scatter_to_buckets(
    persons: np.ndarray, categories: np.ndarray, shift: int, cursors: np.ndarray, source: np.ndarray, target: np.ndarray
) -> None:
    """Copy each scored row of `source` to its bucket's cursor in `target`, and advance that cursor."""
    for row in range(persons.size):
        if categories[row] != MISSING:
            bucket = np.uint64(persons[row] >> shift)
            target_row = cursors[bucket]
            cursors[bucket] = target_row + 1
            target[np.uint64(target_row)] = source[row]


@kernel
def count_categories(codes: np.ndarray, categories: np.ndarray, counts: np.ndarray) -> None:
    """Add one to counts[element, category] for each rating."""
    for row in range(codes.size):
        counts[codes[row], categories[row]] += 1
