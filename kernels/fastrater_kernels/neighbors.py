"""Nearest-neighbor prediction from a sparse residual matrix R [row, column], with no stored similarity matrix.

Neighbors are columns: items when rows are persons, or the reverse. The similarity of columns j and k is
R[:, j] @ R[:, k] / (number of rows that have both + SHRINKAGE). One column's similarities are computed at a time.
"""

from typing import NamedTuple

import numpy as np

from fastrater_kernels.jit import helper, kernel

SHRINKAGE = 100  # the number of common rows at which a similarity is halved
MAX_ROWS_PER_COLUMN = 2_000  # a column with more is subsampled at a regular stride
MAX_COLUMNS_PER_ROW = 1_000  # columns are sorted by descending rating count, so the best neighbors are retained


class SparseResiduals(NamedTuple):
    """The residual matrix in CSR or CSC format."""

    offsets: np.ndarray
    indices: np.ndarray
    residuals: np.ndarray


class NeighborWorkspace(NamedTuple):
    """The scratch buffers of one thread. `overlaps` must be zero initially."""

    overlaps: np.ndarray  # [column, (sum of residual products, common row count)], with the current column
    nonzero_columns: np.ndarray  # [column + 1]: the entries of `overlaps` that must be reset
    nearest: np.ndarray  # [neighbor, (similarity, residual)]


@kernel
def compute_neighbor_sums(
    by_column: SparseResiduals,
    by_row: SparseResiduals,
    columns: np.ndarray,
    rows: np.ndarray,
    workspace: NeighborWorkspace,
    sums: np.ndarray,
) -> None:
    """Fill `sums` [pair, (similarity * residual, similarity)] with sums over each pair's nearest neighbors.

    The pairs (rows[n], columns[n]) must be sorted by column.
    """
    nonzero_count = 0
    for pair in range(len(columns)):
        if pair == 0 or columns[pair] != columns[pair - 1]:
            nonzero_count = _compute_overlaps(by_column, by_row, columns[pair], workspace, nonzero_count)
        start, stop = _get_row_range(by_row, rows[pair])
        sums[pair, 0], sums[pair, 1] = _sum_nearest_neighbors(by_row, start, stop, columns[pair], workspace)


@helper
def _get_row_range(by_row: SparseResiduals, row: int) -> tuple[int, int]:
    start = by_row.offsets[row]
    return start, min(by_row.offsets[row + 1], start + MAX_COLUMNS_PER_ROW)


@helper
def _compute_overlaps(
    by_column: SparseResiduals, by_row: SparseResiduals, column: int, workspace: NeighborWorkspace, previous_count: int
) -> int:
    """Replace the previous column's `workspace.overlaps` by this column's, and return how many are nonzero."""
    overlaps = workspace.overlaps
    for index in range(previous_count):
        overlaps[workspace.nonzero_columns[index], 0] = 0
        overlaps[workspace.nonzero_columns[index], 1] = 0

    nonzero_count = 0
    start = by_column.offsets[column]
    stop = by_column.offsets[column + 1]
    stride = (stop - start - 1) // MAX_ROWS_PER_COLUMN + 1 if stop > start else 1
    for entry in range(start, stop, stride):
        residual = by_column.residuals[entry]
        row_start, row_stop = _get_row_range(by_row, by_column.indices[entry])
        for row_entry in range(row_start, row_stop):
            neighbor = np.uint64(by_row.indices[np.uint64(row_entry)])
            workspace.nonzero_columns[np.uint64(nonzero_count)] = neighbor  # a branchless append
            nonzero_count += overlaps[neighbor, 1] == 0
            overlaps[neighbor, 0] += residual * by_row.residuals[np.uint64(row_entry)]
            overlaps[neighbor, 1] += 1
    return nonzero_count


@helper
def _sum_nearest_neighbors(
    by_row: SparseResiduals, start: int, stop: int, column: int, workspace: NeighborWorkspace
) -> tuple[float, float]:
    """Return the sums of similarity * residual and of similarity, over the row's most similar other columns."""
    nearest = workspace.nearest
    for index in range(len(nearest)):
        nearest[index, 0] = 0
        nearest[index, 1] = 0

    min_index = 0  # of the lowest similarity in `nearest`
    for entry in range(start, stop):
        neighbor = by_row.indices[entry]
        similarity = workspace.overlaps[neighbor, 0] / (workspace.overlaps[neighbor, 1] + np.float32(SHRINKAGE))
        if similarity > nearest[min_index, 0] and neighbor != column:
            nearest[min_index, 0] = similarity
            nearest[min_index, 1] = by_row.residuals[entry]
            for index in range(len(nearest)):
                min_index = index if nearest[index, 0] < nearest[min_index, 0] else min_index

    weighted_residual_sum = 0.0
    similarity_sum = 0.0
    for index in range(len(nearest)):
        weighted_residual_sum += nearest[index, 0] * nearest[index, 1]
        similarity_sum += nearest[index, 0]
    return weighted_residual_sum, similarity_sum
