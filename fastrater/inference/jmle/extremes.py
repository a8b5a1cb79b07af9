"""Extreme elements and unused categories, whose maximum likelihood estimates are infinite.

An element is extreme if its scores are all the lowest, or all the highest, of their scales. The likelihood is
maximized by giving an unused category probability 0.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from fastrater.errors import InputError, format_option
from fastrater.model.data import ModelData
from fastrater.model.layout import Layout
from fastrater.model.parameterization import Parameterization, build_sum_to_zero_basis
from fastrater.model.terms import Term
from fastrater.ratings import MISSING, Ratings, Scale
from fastrater.ratings.blocks import gather_values
from fastrater.ratings.store import compute_contingency_table

INFINITE_THRESHOLD = 30.0  # logits; represents an infinite threshold

_LOWEST, _INTERIOR, _HIGHEST, _EXCLUDED = range(4)  # a rating's position on its scale


class CategoryUsage:
    """The categories that occur in the ratings of `included_mask`, for each set of thresholds.

    Attributes:
        used_mask: [set, category]. An anchored set uses its whole scale.
    """

    def __init__(self, model_data: ModelData, included_mask: np.ndarray) -> None:
        layout = model_data.layout
        self._term = _get_threshold_term(layout)
        self.used_mask = np.ones((1, 2), bool)
        if self._term is None:
            return

        block = layout.block_by_term[self._term]
        category_count = layout.threshold_count + 1
        if included_mask.all():
            self.used_mask = block.elements.category_counts > 0
        else:
            columns = model_data.store.columns
            # The excluded ratings are counted in an additional category.
            categories = np.where(included_mask, columns["category"], np.uint8(category_count))
            set_indices = columns[block.column_name] if block.facets else np.zeros(len(included_mask), np.uint8)
            counts = compute_contingency_table(set_indices, categories, (block.element_count, category_count + 1))
            self.used_mask = counts[:, :category_count] > 0

        anchors = model_data.anchors.get(self._term)
        anchored_mask = np.zeros(block.element_count, bool) if anchors is None else ~np.isnan(anchors[:, 0])
        self._estimated_mask = (self.used_mask.sum(axis=1) > 1) & ~anchored_mask  # [set]
        self._scale_mask = np.arange(category_count) <= layout.compute_max_categories(block)[:, None]
        self.used_mask[anchored_mask] = self._scale_mask[anchored_mask]

    def constrain_thresholds(self, parameterization: Parameterization) -> None:
        """Restrict each set's free thresholds to those between its used categories, with sum 0."""
        if self._term is None:
            return
        incomplete_sets = np.flatnonzero((self.used_mask != self._scale_mask).any(axis=1))
        patterns, pattern_indices = np.unique(self.used_mask[incomplete_sets], axis=0, return_inverse=True)
        for pattern_index, pattern in enumerate(patterns):
            set_indices = incomplete_sets[pattern_indices.ravel() == pattern_index]
            basis, fixed_values = _build_threshold_basis(np.flatnonzero(pattern), len(pattern) - 1)
            parameterization.set_threshold_basis(self._term, set_indices, basis, fixed_values)

    def restore_degenerate_scales(self) -> None:
        """Give each set with fewer than two used categories its whole scale, so that its elements can be measured."""
        if self._term is not None:
            is_degenerate = self.used_mask.sum(axis=1) < 2
            self.used_mask[is_degenerate] = self._scale_mask[is_degenerate]

    def find_finite_thresholds(self) -> np.ndarray:
        """Return a mask [set, threshold] of the estimated thresholds, which need both adjacent categories in use."""
        return self.used_mask[:, :-1] & self.used_mask[:, 1:] & self._estimated_mask[:, None]


@dataclass(frozen=True)
class ExtremeElements:
    """The extreme elements, and the ratings that remain without them."""

    mask_by_term: dict[Term, np.ndarray]  # [element], True if extreme
    included_mask: np.ndarray  # [rating]
    category_usage: CategoryUsage  # of the included ratings


def find_extremes(model_data: ModelData) -> ExtremeElements:
    """Return the extreme elements, or raise InputError if no rating remains without them.

    Excluding ratings can make other elements extreme, or a category unused, so this iterates to a fixed point.
    """
    layout = model_data.layout
    columns = model_data.store.columns
    blocks = {term: block for term, block in layout.block_by_term.items() if term.role == "location"}
    mask_by_term = {term: np.zeros(block.element_count, bool) for term, block in blocks.items()}
    included_mask = np.ones(len(model_data.store), bool)
    while included_mask.any():
        previous_count = np.count_nonzero(included_mask)
        category_usage = CategoryUsage(model_data, included_mask)
        min_category, max_category = compute_category_bounds(model_data, category_usage.used_mask)
        positions = (columns["category"] > min_category).view(np.uint8) + (columns["category"] >= max_category)
        positions[~included_mask | (min_category == max_category)] = _EXCLUDED  # one category carries no information
        included_mask = positions != _EXCLUDED

        for term, block in blocks.items():
            codes = columns[block.column_name]
            has_position = compute_contingency_table(codes, positions, (block.element_count, _EXCLUDED + 1)) > 0
            is_finite = has_position[:, _INTERIOR] | (has_position[:, _LOWEST] & has_position[:, _HIGHEST])
            is_free = layout.get_term_view(term, model_data.parameterization.free_mask)[:, 0]
            is_newly_extreme = block.rated_mask & ~is_finite & ~mask_by_term[term] & is_free
            if is_newly_extreme.any():
                mask_by_term[term] |= is_newly_extreme
                included_mask &= ~gather_values(is_newly_extreme, codes)
        if np.count_nonzero(included_mask) == previous_count:
            return ExtremeElements(mask_by_term, included_mask, category_usage)

    raise InputError(
        "No rating remains after excluding the extreme elements, whose scores are all the lowest or all the highest, "
        "so joint maximum likelihood has no estimates for these data. "
        f"Use {format_option('method', 'mcmc')} or {format_option('method', 'em')}."
    )


def collapse_unused_categories(ratings: Ratings, retained_scores: Collection[str]) -> Ratings:
    """Return `ratings` recoded to a scale without the unused interior scores, except `retained_scores`."""
    assert ratings.scale is not None and ratings.categories is not None
    scores = ratings.scale.scores
    labels = ratings.scale.labels
    is_used = (ratings.store.count_by_category("person").sum(axis=0) > 0) | np.isin(labels, list(retained_scores))
    is_below_used = np.cumsum(is_used) == 0
    is_above_used = np.cumsum(is_used[::-1])[::-1] == 0
    categories = np.flatnonzero(is_used | is_below_used | is_above_used)
    if len(categories) == len(is_used):
        return ratings

    recoding = np.full(MISSING + 1, MISSING, np.uint8)
    recoding[categories] = np.arange(len(categories))
    scale = Scale(tuple(scores[index] for index in categories), tuple(labels[index] for index in categories))
    collapsed_scores = [label for label in labels if label not in scale.labels]
    input_summary = replace(ratings.account, collapsed_scores=collapsed_scores)
    return replace(ratings, categories=gather_values(recoding, ratings.categories), scale=scale, account=input_summary)


def compute_category_bounds(model_data: ModelData, used_mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the minimum and maximum category of `used_mask` [set, category]: [rating], or [1] if there is one set."""
    layout = model_data.layout
    term = _get_threshold_term(layout)
    min_category = used_mask.argmax(axis=1).astype(np.uint8)
    max_category = (layout.threshold_count - used_mask[:, ::-1].argmax(axis=1)).astype(np.uint8)
    if len(used_mask) == 1 or term is None:
        return min_category, max_category
    set_indices = model_data.store.columns[layout.block_by_term[term].column_name]
    return gather_values(min_category, set_indices), gather_values(max_category, set_indices)


def find_possible_categories(layout: Layout, values: np.ndarray) -> np.ndarray:
    """Return a mask [set, category] from the lowest used category to the highest, recovered from fitted `values`."""
    term = _get_threshold_term(layout)
    if term is None:
        return np.ones((1, 2), bool)
    thresholds = layout.get_term_view(term, values)
    unused_below_count = np.isclose(thresholds, -INFINITE_THRESHOLD).sum(axis=1, keepdims=True)
    unused_above_count = np.isclose(thresholds, INFINITE_THRESHOLD).sum(axis=1, keepdims=True)
    max_categories = layout.compute_max_categories(layout.block_by_term[term])[:, None]
    categories = np.arange(layout.threshold_count + 1)
    return (unused_below_count <= categories) & (categories <= max_categories - unused_above_count)


def _get_threshold_term(layout: Layout) -> Term | None:
    return next((term for term in layout.terms if term.role == "thresholds"), None)


def _build_threshold_basis(used_categories: np.ndarray, threshold_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a basis [threshold, parameter], and the parameters' fixed values, which are NaN for the free ones.

    The last parameter is fixed at 1, and its column gives the unused categories a probability of nearly 0.
    """
    basis = np.zeros((threshold_count, threshold_count))
    fixed_values = np.zeros(threshold_count)
    if len(used_categories) < 2:
        return basis, fixed_values

    min_category = used_categories[0]
    max_category = used_categories[-1]
    gap_widths = np.diff(used_categories)  # the thresholds in a gap are equal parts of one threshold
    free_count = len(gap_widths) - 1
    gap_basis = build_sum_to_zero_basis(len(gap_widths), 0.0) / gap_widths[:, None]
    basis[min_category:max_category, :free_count] = gap_basis.repeat(gap_widths, axis=0)

    categories = np.arange(threshold_count + 1)
    distance_outside = np.abs(categories.clip(min_category, max_category) - categories)
    basis[:, -1] = INFINITE_THRESHOLD * np.diff(np.maximum(distance_outside, ~np.isin(categories, used_categories)))
    basis[min_category:max_category, -1] *= 0.9  # so that `find_possible_categories` never reads a gap as an end
    fixed_values[:free_count] = np.nan
    fixed_values[-1] = 1
    return basis, fixed_values
