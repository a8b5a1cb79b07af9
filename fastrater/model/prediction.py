"""Predictive category probabilities for rows in any order, with ids that may be absent from the training data."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from fastrater.model.design import (
    MAX_CATEGORY_COLUMN,
    allocate_aligned_zeros,
    allocate_tile_workspace,
    build_kernel_design,
)
from fastrater.model.layout import SCALE_LENGTH_FACET, Block, ElementSet, Layout, compute_cell_keys
from fastrater.parallel import use_threads
from fastrater_kernels.prediction import run_prediction_pass
from fastrater_kernels.simd import LANE_COUNT

# Maps codes [row], by facet, to the mean [row] and the variance [row] of an additional location term.
type LocationOffset = Callable[[Mapping[str, np.ndarray]], tuple[np.ndarray, np.ndarray]]

UNSEEN = -1  # the code of an id that is absent from the training data
_CELLS_PER_BATCH = 1 << 21  # rows x categories
_ROWS_PER_WORKER = 20_000
_MAX_CODE_BYTES = 4
# The Gauss-Hermite rules: the largest location SD that each one is used for, and its number of nodes.
_RULE_MAX_SDS = (0.0, 0.3, 0.8, np.inf)
_RULE_NODE_COUNTS = (1, 3, 7, 31)


class PredictiveDistribution(Protocol):
    """The distribution of a new rating's category, given its elements."""

    def iterate_probabilities(self, codes: Mapping[str, np.ndarray]) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield ranges of rows with their probabilities [category, row]. Each facet's codes [row] may be UNSEEN."""


@dataclass(frozen=True, eq=False)
class StandardPredictiveDistribution:
    """The link's probabilities, integrated over a normal distribution of the location by Gauss-Hermite quadrature.

    Attributes:
        values: [value], constrained. An unseen element has the value 0.
        location_variances: [element + 1] for each block whose location is uncertain. The last is for unseen elements.
        location_offset: the family's additional location term, if it has one.
    """

    layout: Layout
    values: np.ndarray
    location_variances: Mapping[Block, np.ndarray]
    location_offset: LocationOffset | None = None

    def iterate_probabilities(self, codes: Mapping[str, np.ndarray]) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield ranges of rows with their probabilities [category, row]. Each facet's codes [row] may be UNSEEN."""
        blocks, values = _append_unseen_elements(self.layout, self.values)
        row_count = len(codes["person"])
        if self.location_offset:
            offsets, variances = np.array(self.location_offset(codes), np.float32)
        else:
            offsets, variances = np.zeros((2, row_count), np.float32)
        batch_size = _CELLS_PER_BATCH // (self.layout.threshold_count + 1)
        for start in range(0, row_count, batch_size):
            rows = slice(start, start + batch_size)
            batch_codes = {name: column[rows] for name, column in codes.items()}
            yield rows, self._predict_batch(blocks, values, batch_codes, offsets[rows], variances[rows].copy())

    def _predict_batch(
        self,
        blocks: list[Block],
        values: np.ndarray,
        codes: dict[str, np.ndarray],
        offsets: np.ndarray,
        variances: np.ndarray,
    ) -> np.ndarray:
        """Return probabilities [category, row]. `codes` and the location's `variances` [row] are updated in place."""
        layout = self.layout
        columns: dict[str, np.ndarray] = {}
        if layout.item_max_categories is not None:
            # UNSEEN indexes the appended entry, so an unseen item has the full scale.
            max_categories = np.append(layout.item_max_categories, np.uint8(layout.threshold_count))[codes["item"]]
            codes[SCALE_LENGTH_FACET] = max_categories
            columns[MAX_CATEGORY_COLUMN] = max_categories
        for block in layout.blocks:
            elements = find_element_indices(layout, block, codes)
            columns[block.column_name] = elements
            if block in self.location_variances:
                variances += self.location_variances[block][elements]

        location_sds = np.sqrt(variances)
        probabilities = np.empty((layout.threshold_count + 1, len(location_sds)), np.float32)
        # A row's rule depends only on that row, so its result is independent of the batch.
        rule_indices = np.searchsorted(_RULE_MAX_SDS, location_sds)
        rule_range = range(rule_indices.min(), rule_indices.max() + 1)
        for rule_index in rule_range:
            rows = np.flatnonzero(rule_indices == rule_index) if len(rule_range) > 1 else slice(None)
            rule_columns = {name: column[rows] for name, column in columns.items()}
            probabilities[:, rows] = _integrate_probabilities(
                layout, blocks, values, rule_columns, offsets[rows], location_sds[rows], _RULE_NODE_COUNTS[rule_index]
            )
        return probabilities


def sample_categories(
    batches: Iterator[tuple[slice, np.ndarray]], row_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Draw a category for each row by inverse transform sampling. `batches` is from `iterate_probabilities`."""
    categories = np.empty(row_count, np.uint8)
    for rows, probabilities in batches:
        cumulative = np.cumsum(probabilities, axis=0)
        categories[rows] = (cumulative < cumulative[-1] * rng.random(cumulative.shape[1], np.float32)).sum(axis=0)
    return categories


def find_element_indices(layout: Layout, block: Block, codes: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return each row's element in `block`, or `block.element_count` if an id or the combination is unseen."""
    if not block.facets:
        return np.zeros(len(next(iter(codes.values()), [0])), np.uint32)
    facet_codes = [codes[name] for name in block.facets]
    is_seen = np.logical_and.reduce([column != UNSEEN for column in facet_codes])
    cell_keys = block.elements.cell_keys
    if cell_keys is None:
        elements = facet_codes[0]
    else:
        sizes = [layout.facet_sizes[name] for name in block.facets]
        row_keys = compute_cell_keys([np.maximum(column, 0) for column in facet_codes], sizes)
        elements = np.minimum(np.searchsorted(cell_keys, row_keys), len(cell_keys) - 1)
        is_seen &= cell_keys[elements] == row_keys
    return np.where(is_seen, elements.astype(np.uint32), np.uint32(block.element_count))


def _append_unseen_elements(layout: Layout, values: np.ndarray) -> tuple[list[Block], np.ndarray]:
    """Return the blocks and their float32 values, with one element of zeros appended to each block."""
    blocks: list[Block] = []
    for block in layout.blocks:
        elements = ElementSet(np.empty((block.element_count + 1, 0)))
        blocks.append(replace(block, elements=elements, start=blocks[-1].stop if blocks else 0))
    padded_values = [np.pad(block.get_view(values), [(0, 1), (0, 0)]).ravel() for block in layout.blocks]
    return blocks, np.concatenate(padded_values, dtype=np.float32)


def _integrate_probabilities(
    layout: Layout,
    blocks: list[Block],
    values: np.ndarray,
    columns: dict[str, np.ndarray],
    offsets: np.ndarray,
    location_sds: np.ndarray,
    node_count: int,
) -> np.ndarray:
    """Return probabilities [category, row], integrated over an additional location N(offsets, location_sds^2)."""
    row_count = len(location_sds)
    padded_count = math.ceil(row_count / LANE_COUNT) * LANE_COUNT
    column_stride = padded_count * _MAX_CODE_BYTES
    data = np.zeros((len(columns) + 1, column_stride), np.uint8)
    column_layout = {"category": (len(columns) * column_stride, 1)}  # a placeholder whose values are unused
    for index, (name, column) in enumerate(columns.items()):
        data[index].view(column.dtype)[:row_count] = column
        column_layout[name] = (index * column_stride, column.itemsize)
    no_indices = np.zeros(0, np.int64)  # the pass uses neither person offsets nor chunks
    design = build_kernel_design(layout, blocks, data.ravel(), column_layout, no_indices, no_indices)

    nodes, weights = np.polynomial.hermite_e.hermegauss(node_count)
    weights = weights / weights.sum()
    offsets = np.pad(offsets, (0, padded_count - row_count))
    location_sds = np.pad(location_sds, (0, padded_count - row_count))
    category_count = layout.threshold_count + 1
    probabilities = np.empty((category_count, padded_count), np.float32)
    with use_threads(row_count // _ROWS_PER_WORKER + 1) as worker_count:
        link_buffer = allocate_tile_workspace(layout.threshold_count, worker_count).link_buffer
        probability_buffer = allocate_aligned_zeros((worker_count, 2, category_count, LANE_COUNT), np.float32)
        run_prediction_pass(
            design, values, offsets, location_sds, nodes, weights, link_buffer, probability_buffer, probabilities
        )
    return probabilities[:, :row_count]
