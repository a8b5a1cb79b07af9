"""The hierarchical rater model's view of the data: ratings grouped into performances, and performances into tasks.

A performance is one person's work on one item (more generally, one combination of all facets but the rater), and has
one latent ideal category. The standard likelihood treats each performance as one row.

A rater's bias is the term with the role "shift", and their log SD is the term with the role "spread".
"""

import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fastrater.model.data import ModelData, factorize_cells
from fastrater.model.design import MAX_CATEGORY_COLUMN
from fastrater.model.layout import Block, ElementSet, Layout
from fastrater.ratings import Store
from fastrater.ratings.blocks import find_chunk_boundaries
from fastrater_kernels.hrm.rater_stage import PersonRange, RaterScales, RatingIndices

_IMPOSSIBLE_LOGIT = -1e6


def get_rater_block(layout: Layout) -> Block:
    """Return the block that holds each rater's (bias, log SD)."""
    return next(block for block in layout.blocks if block.terms[0].role == "shift")


def get_logit_term_mask(layout: Layout) -> np.ndarray:
    """Return, for each term, whether it is in logits. The rater stage's terms are in categories instead."""
    return np.array([not term.is_auxiliary for term in layout.terms])


def get_performance_facets(layout: Layout) -> tuple[str, ...]:
    """Return the facets whose combination identifies a performance, the person first."""
    facets = ["person", *(facet for term in layout.terms for facet in term.facets if facet != "rater")]
    if layout.item_max_categories is not None:
        facets.append("item")
    return tuple(dict.fromkeys(facets))


def build_performance_block(layout: Layout, keys: np.ndarray) -> Block:
    """Return a block without terms, whose elements are the performances with these ascending flat facet indices."""
    return Block(get_performance_facets(layout), (), (), ElementSet(np.empty((len(keys), 0)), keys), 0)


def find_scale_lengths(layout: Layout) -> np.ndarray:
    """Return the items' distinct threshold counts in ascending order, including the full scale of an unseen item."""
    item_lengths = [] if layout.item_max_categories is None else layout.item_max_categories.tolist()
    return np.unique([layout.threshold_count, *item_lengths]).astype(np.int64)


def build_rater_scales(
    layout: Layout, rater_count: int, value_offset: int, log_sd_intercept_index: int = -1
) -> RaterScales:
    """Return every (rater, scale length) pair, ordered by rater."""
    lengths = find_scale_lengths(layout)
    raters = np.repeat(np.arange(rater_count), len(lengths))
    return RaterScales(raters, np.tile(lengths, rater_count), value_offset, log_sd_intercept_index)


@dataclass(frozen=True, eq=False)
class Tasks:
    """The groups of performances that differ only in their person, and so share their step log odds at ability 0.

    Those log odds, [task, step], are values[value_indices] @ loadings.T.
    """

    task_index: np.ndarray  # [performance]
    max_category: np.ndarray  # [task]
    value_indices: np.ndarray  # [task, column]
    loadings: np.ndarray  # [step, column]

    @classmethod
    def from_model_data(cls, model_data: ModelData) -> Tasks:
        """Group the rows of `model_data`, which must be performances."""
        layout = model_data.layout
        columns = model_data.store.columns
        row_count = len(model_data.store)
        blocks = [block for block in layout.structural_blocks if not block.is_auxiliary]
        block_codes = [
            columns[block.column_name] if block.facets else np.zeros(row_count, np.uint8) for block in blocks
        ]
        keys, task_index = factorize_cells(block_codes, [block.element_count for block in blocks])
        representative_rows = np.zeros(len(keys), np.int64)
        representative_rows[task_index] = np.arange(row_count)

        value_indices = [
            block.get_view(np.arange(block.stop))[codes[representative_rows]]
            for block, codes in zip(blocks, block_codes, strict=True)
        ]
        loadings = [
            -np.eye(layout.threshold_count)
            if term.role == "thresholds"
            else term.sign * np.ones((layout.threshold_count, 1))
            for block in blocks
            for term in block.terms
        ]
        if MAX_CATEGORY_COLUMN in columns:
            max_category = columns[MAX_CATEGORY_COLUMN][representative_rows].astype(np.int64)
        else:
            max_category = np.full(len(keys), layout.threshold_count)
        return cls(
            task_index.astype(np.uint32),
            max_category,
            np.hstack(value_indices),
            np.ascontiguousarray(np.hstack(loadings)),
        )

    def __len__(self) -> int:
        return len(self.max_category)

    def compute_category_logits(self, values: np.ndarray) -> np.ndarray:
        """Return the partial credit model's logits [task, category] at ability 0."""
        step_log_odds = values[self.value_indices] @ self.loadings.T
        logits = np.pad(np.cumsum(step_log_odds, axis=1), [(0, 0), (1, 0)])
        is_on_scale = np.arange(logits.shape[1]) <= self.max_category[:, None]
        return np.where(is_on_scale, logits, _IMPOSSIBLE_LOGIT).astype(np.float32)

    def compute_value_gradient(self, step_gradients: np.ndarray, value_count: int) -> np.ndarray:
        """Return the gradient by the values, given the gradient by the step log odds [task, step]."""
        return np.bincount(self.value_indices.ravel(), (step_gradients @ self.loadings).ravel(), value_count)


@dataclass(frozen=True, eq=False)
class Performances:
    """The rated performances in person order, and the index arrays that the kernels need."""

    layout: Layout
    ratings: Store
    keys: np.ndarray  # [performance]: ascending flat indices into the performance facets
    performance_index: np.ndarray  # [rating]

    @classmethod
    def from_model_data(cls, model_data: ModelData) -> Performances:
        """Group the rows of `model_data`, which must be ratings."""
        layout = model_data.layout
        facets = get_performance_facets(layout)
        facet_codes = [model_data.store.columns[facet] for facet in facets]
        keys, performance_index = factorize_cells(facet_codes, [layout.facet_sizes[facet] for facet in facets])
        return cls(layout, model_data.store, keys, performance_index.astype(np.uint32, copy=False))

    def __len__(self) -> int:
        return len(self.keys)

    @cached_property
    def rating_counts(self) -> np.ndarray:
        """The number of ratings of each performance."""
        return np.bincount(self.performance_index)

    @cached_property
    def model_data(self) -> ModelData:
        """The model with one row per performance.

        A row has the facet codes of one of its ratings. Its category, the reference category, is their rounded mean.
        """
        ratings = self.ratings
        representative_ratings = np.zeros(len(self), np.uint32)
        representative_ratings[self.performance_index] = np.arange(len(ratings), dtype=np.uint32)
        columns = {name: column[representative_ratings] for name, column in ratings.columns.items()}
        mean_category = np.bincount(self.performance_index, ratings.columns["category"]) / self.rating_counts
        columns["category"] = np.rint(mean_category).astype(np.uint8)
        offsets = np.searchsorted(columns["person"], np.arange(len(ratings.offsets)))
        store = Store(ratings.data, columns, {}, offsets, ratings.sizes, 0).with_columns({})
        return ModelData(self.layout, store)

    @cached_property
    def rater_scales(self) -> RaterScales:
        """The (rater, scale length) pairs, with their parameters' indices in the layout."""
        raters = get_rater_block(self.layout)
        intercept_term = self.layout.get_intercept_term("spread")
        intercept_index = self.layout.block_by_term[intercept_term].start if intercept_term else -1
        return build_rater_scales(self.layout, raters.element_count, raters.start, intercept_index)

    @cached_property
    def rating_indices(self) -> RatingIndices:
        """Each rating's performance and cell of the rater tables."""
        columns = self.ratings.columns
        lengths = find_scale_lengths(self.layout)
        category_count = self.layout.threshold_count + 1
        cell = columns["rater"].astype(np.uint32)
        if len(lengths) > 1:
            length_index = np.searchsorted(lengths, np.arange(category_count)).astype(np.uint32)
            cell = cell * len(lengths) + length_index[columns[MAX_CATEGORY_COLUMN]]
        cell *= category_count
        cell += columns["category"]
        return RatingIndices(self.performance_index, cell, self.model_data.store.columns["category"])

    @cached_property
    def tasks(self) -> Tasks:
        """The performances grouped by all facets but the person."""
        return Tasks.from_model_data(self.model_data)

    def split_by_person(self, range_count: int) -> list[PersonRange]:
        """Split the persons into at most `range_count` ranges with about equal numbers of ratings."""
        rating_offsets = self.ratings.offsets
        performance_offsets = self.model_data.store.offsets
        boundaries = find_chunk_boundaries(rating_offsets, range_count, len(rating_offsets) - 1)
        return [
            PersonRange(
                rating_start=int(rating_offsets[start]),
                rating_stop=int(rating_offsets[stop]),
                performance_start=int(performance_offsets[start]),
                performance_stop=int(performance_offsets[stop]),
                person_start=start,
                person_stop=stop,
            )
            for start, stop in itertools.pairwise(boundaries.tolist())
        ]
