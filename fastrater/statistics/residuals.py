"""The ratings with their model expectations, in batches. Every statistic is computed by passes over these batches."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from fastrater.inference.metadata import FitMetadata
from fastrater.model.data import ModelData
from fastrater.model.design import allocate_tile_workspace
from fastrater.parallel import map_threads, use_threads
from fastrater.statistics.columns import round_columns
from fastrater.statistics.curves import (
    Adjustment,
    allocate_tile_buffer,
    compute_batch_size,
    compute_category_probabilities,
)
from fastrater_kernels.design import FIRST_THRESHOLD, LOCATION, SLOPE
from fastrater_kernels.statistics import (
    FOURTH_MOMENT_ROW,
    MEAN_ROW,
    VARIANCE_ROW,
    fill_moments,
    gather_rating_parameters,
)

_MIN_RATINGS_PER_CHUNK = 1 << 17
_MIN_RATINGS_PER_SUM = 8  # each chunk allocates its sums, so this bounds their memory
_MAX_CHUNK_COUNT = 32


@dataclass(frozen=True, eq=False)
class ResidualBatch:
    """Consecutive ratings of the store. The two-dimensional arrays are padded to a whole number of tiles."""

    link: str
    rows: slice
    columns: Mapping[str, np.ndarray]  # of the whole store
    weight: np.ndarray  # [rating]; 0 for a rating that involves an extreme element
    rating_parameters: np.ndarray  # [parameter, rating]: location, slope, thresholds, highest category

    def __len__(self) -> int:
        return self.rows.stop - self.rows.start

    def get_codes(self, name: str) -> np.ndarray:
        """Return the batch's values of a store column, always as uint32 so that each kernel compiles once."""
        return self.columns[name][self.rows].astype(np.uint32, copy=False)

    @property
    def category(self) -> np.ndarray:
        """Each rating's observed category."""
        return self.columns["category"][self.rows]

    @property
    def location(self) -> np.ndarray:
        """Each rating's location, as a view of `rating_parameters`."""
        return self.rating_parameters[LOCATION, : len(self)]

    @property
    def slope(self) -> np.ndarray:
        """Each rating's slope."""
        return self.rating_parameters[SLOPE, : len(self)]

    @property
    def max_category(self) -> np.ndarray:
        """The highest category of each rating's scale."""
        return self.rating_parameters[-1, : len(self)]

    @cached_property
    def category_probabilities(self) -> np.ndarray:
        """The probabilities [category, rating]."""
        return compute_category_probabilities(self.link, self.rating_parameters)

    @cached_property
    def moments(self) -> np.ndarray:
        """The category's mean, variance and fourth central moment, as [moment, rating]."""
        moments = allocate_tile_buffer(FOURTH_MOMENT_ROW + 1, len(self))
        fill_moments(self.category_probabilities, moments)
        return moments

    @property
    def expected(self) -> np.ndarray:
        """Each rating's expected category."""
        return self.moments[MEAN_ROW, : len(self)]

    @property
    def variance(self) -> np.ndarray:
        """The model variance of each rating's category."""
        return self.moments[VARIANCE_ROW, : len(self)]


@dataclass(frozen=True, eq=False)
class Residuals:
    """The ratings of `model_data`, evaluated at the fixed parameter vector `values`."""

    model_data: ModelData
    values: np.ndarray
    extreme_masks: Mapping[str, np.ndarray]  # by facet: the elements whose ratings get weight 0
    adjustment: Adjustment

    def iterate_batches(
        self, start: int = 0, stop: int | None = None, align_to_persons: bool = False
    ) -> Iterator[ResidualBatch]:
        """Yield the store's rows from `start` to `stop` in batches, which split no person if `align_to_persons`."""
        layout = self.model_data.layout
        store = self.model_data.store
        stop = len(store) if stop is None else stop
        link_buffer = allocate_tile_workspace(layout.threshold_count, 1).link_buffer[0]
        while start < stop:
            batch_stop = min(start + compute_batch_size(layout.threshold_count), stop)
            if align_to_persons:
                batch_stop = self._find_person_boundary(batch_stop)
            rows = slice(start, batch_stop)
            rating_count = batch_stop - start
            rating_parameters = allocate_tile_buffer(FIRST_THRESHOLD + layout.threshold_count + 1, rating_count)
            gather_rating_parameters(self.model_data.design, self.values, start, link_buffer, rating_parameters)
            codes = {name: column[rows] for name, column in store.columns.items() if name in layout.facet_sizes}
            self.adjustment.apply(codes, rating_parameters[:, :rating_count])
            self.adjustment.transform_locations(rating_parameters)
            yield ResidualBatch(layout.link, rows, store.columns, self._compute_weights(rows), rating_parameters)
            start = batch_stop

    def accumulate_sums(
        self,
        accumulate_batch: Callable[..., None],
        shapes: list[tuple[int, ...]],
        person_sums_shape: tuple[int, ...] | None = None,
        align_to_persons: bool = False,
    ) -> list[np.ndarray]:
        """Call `accumulate_batch(batch, *sums)` for every batch, in parallel, and return the sums.

        The chunks depend only on the data and are reduced in order, so the result is independent of the thread count.

        Args:
            accumulate_batch: adds one batch to the arrays, in place.
            shapes: the shapes of the arrays that each chunk accumulates separately.
            person_sums_shape: the shape of one more array, passed and returned last, that is indexed by person.
                The chunks share it, because no two contain the same person.
            align_to_persons: whether each person's ratings must be in one batch.
        """
        rating_count = len(self.model_data.store)
        sum_count = sum(int(np.prod(shape)) for shape in shapes)
        min_chunk_size = max(_MIN_RATINGS_PER_CHUNK, _MIN_RATINGS_PER_SUM * sum_count)
        chunk_count = int(np.clip(rating_count // min_chunk_size, 1, _MAX_CHUNK_COUNT))
        offsets = [self._find_person_boundary(rating_count * chunk // chunk_count) for chunk in range(chunk_count + 1)]
        person_sums = [] if person_sums_shape is None else [np.zeros(person_sums_shape)]

        def accumulate_chunk(chunk: int) -> list[np.ndarray]:
            sums = [np.zeros(shape) for shape in shapes]
            for batch in self.iterate_batches(offsets[chunk], offsets[chunk + 1], align_to_persons):
                accumulate_batch(batch, *sums, *person_sums)
            return sums

        with use_threads(self.adjustment.max_thread_count):
            chunk_sums = map_threads(accumulate_chunk, range(chunk_count))
        return [sum(arrays[1:], arrays[0]) for arrays in zip(*chunk_sums, strict=True)] + person_sums

    def _find_person_boundary(self, row: int) -> int:
        """Return the first row from `row` on that starts a person, or the end of the store."""
        offsets = self.model_data.store.offsets
        return int(offsets[np.searchsorted(offsets, row)])

    def _compute_weights(self, rows: slice) -> np.ndarray:
        """Return the ratings' weights, with 0 for those that involve an extreme element."""
        store = self.model_data.store
        weights = np.ones(rows.stop - rows.start, np.float32) if store.weights is None else store.weights[rows].copy()
        for facet, is_extreme in self.extreme_masks.items():
            weights[is_extreme[store.columns[facet][rows]]] = 0
        return weights


def build_unexpected_table(
    metadata: FitMetadata, residuals: Residuals, min_abs_z: float, max_row_count: int
) -> pl.DataFrame:
    """Return up to `max_row_count` ratings whose standardised residual has |z| >= `min_abs_z`, largest first."""
    selected = np.zeros((3, 0))  # [(store row, expected category, z), rating]
    for batch in residuals.iterate_batches():
        z = (batch.category - batch.expected) / np.sqrt(batch.variance)
        indices = np.flatnonzero((np.abs(z) >= min_abs_z) & (batch.weight > 0))
        selected = np.hstack([selected, [indices + batch.rows.start, batch.expected[indices], z[indices]]])
        selected = selected[:, np.argsort(-np.abs(selected[2]), kind="stable")[:max_row_count]]

    rows = selected[0].astype(np.int64)
    columns = residuals.model_data.store.columns
    categories = columns["category"][rows]
    scores = np.array(metadata.scale.scores)
    expected_scores = np.interp(selected[1], np.arange(len(scores)), scores)
    return pl.DataFrame(
        {
            **{f"{facet}_id": ids.gather(columns[facet][rows]) for facet, ids in metadata.ids.items()},
            "score": pl.Series(metadata.scale.labels).gather(categories),
            **round_columns(expected=expected_scores, residual=scores[categories] - expected_scores, z=selected[2]),
        }
    )
