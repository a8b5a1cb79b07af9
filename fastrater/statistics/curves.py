"""Category probability curves as functions of the location, and the reference conditions of fair averages.

`rating_parameters` is the kernels' input [parameter, rating]: location, slope, thresholds, and the highest category.
An `Adjustment` edits it, so that the same kernels serve families with structure beyond the declared terms.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np

from fastrater.model.layout import Layout
from fastrater.model.prediction import PredictiveDistribution
from fastrater.model.specification import LINKS
from fastrater.model.terms import Term
from fastrater.model.transforms import get_included_intercept
from fastrater.ratings.blocks import split_range
from fastrater_kernels.design import FIRST_THRESHOLD, LOCATION, SLOPE
from fastrater_kernels.simd import LANE_COUNT
from fastrater_kernels.statistics import fill_rating_probabilities

_PROBABILITIES_PER_BATCH = 1 << 18  # ratings x categories: small enough to stay in cache
_BISECTION_STEP_COUNT = 26  # reaches float32 precision
_SEARCH_MARGIN = 12.0  # in logits beyond the outer thresholds, at slope 1
_MIN_PROBABILITY = 1e-12  # keeps log odds finite

type CurveMixture = list[tuple[float, CategoryCurves]]  # for each scale length: its proportion of ratings, its curves


class Adjustment:
    """A family's correction to the rating parameters that the declared terms give. The base class changes nothing."""

    max_thread_count: ClassVar[int | None] = None  # the limit on concurrent calls; None for no limit

    def apply(self, codes: Mapping[str, np.ndarray], rating_parameters: np.ndarray, /) -> None:
        """Adjust `rating_parameters` in place, given each facet's element codes [rating]."""

    def transform_locations(self, rating_parameters: np.ndarray, /) -> None:
        """Map the locations to the link's scale, in place. This applies to both ratings and curves."""


@dataclass(frozen=True)
class DistributionAdjustment(Adjustment):
    """Represent any predictive distribution by the adjacent link, so that no statistic depends on the model.

    At slope 1, threshold k = location - log(P(k) / P(k - 1)) reproduces the probabilities P.
    """

    distribution: PredictiveDistribution
    max_thread_count: ClassVar[int | None] = 1  # the distribution acquires the thread pool's lock itself

    def apply(self, codes: Mapping[str, np.ndarray], rating_parameters: np.ndarray, /) -> None:
        """Replace each rating's slope and thresholds."""
        rating_parameters[SLOPE] = 1
        signed_codes = {facet: facet_codes.astype(np.int32) for facet, facet_codes in codes.items()}
        for rows, probabilities in self.distribution.iterate_probabilities(signed_codes):
            log_odds = np.diff(np.log(np.maximum(probabilities, _MIN_PROBABILITY)), axis=0)
            rating_parameters[FIRST_THRESHOLD:-1, rows] = rating_parameters[LOCATION, rows] - log_odds


@dataclass(frozen=True)
class CategoryCurves:
    """Sets of category probability curves. An array of length 1 is broadcast to all sets."""

    link: str
    location: np.ndarray  # [set]
    slope: np.ndarray  # [set]
    thresholds: np.ndarray  # [set, threshold]; NaN after the set's last threshold
    adjustment: Adjustment = field(default_factory=Adjustment)

    def __getitem__(self, set_indices: np.ndarray | slice | list[int]) -> CategoryCurves:
        def select_sets(values: np.ndarray) -> np.ndarray:
            return values if len(values) == 1 else values[set_indices]

        return replace(
            self,
            location=select_sets(self.location),
            slope=select_sets(self.slope),
            thresholds=select_sets(self.thresholds),
        )

    @property
    def set_count(self) -> int:
        """The number of sets after broadcasting."""
        return max(len(self.location), len(self.slope), len(self.thresholds))

    @property
    def max_categories(self) -> np.ndarray:
        """The highest category of each row of `thresholds`."""
        return np.count_nonzero(~np.isnan(self.thresholds), axis=1)

    def with_location(self, location: np.ndarray) -> CategoryCurves:
        """Return a copy at other locations."""
        return replace(self, location=location)

    def compute_probabilities(self) -> np.ndarray:
        """Return the probabilities [category, set] at the sets' locations."""
        return self._compute_probabilities_at(self.location, self._build_rating_parameters())

    def compute_expected_scores(self, scores: np.ndarray) -> np.ndarray:
        """Return each set's expectation of scores[category]."""
        return np.concatenate(
            [np.einsum("k,kn->n", scores, self[batch].compute_probabilities()) for batch in self.split_into_batches()]
        )

    def split_into_batches(self) -> list[slice]:
        """Return ranges of sets whose probabilities fit in cache."""
        return split_range(self.set_count, compute_batch_size(self.thresholds.shape[1]))

    def find_crossing_locations(self, predicate: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Return the location at which `predicate` becomes true for each set, or NaN if it is constant.

        Args:
            predicate: maps probabilities [category, set] to a mask [set]. It must be monotonic in the location.
        """
        margin = np.broadcast_to(_SEARCH_MARGIN / self.slope, self.set_count)
        lower = np.nanmin(self.thresholds, axis=1) - margin
        upper = np.nanmax(self.thresholds, axis=1) + margin
        rating_parameters = self._build_rating_parameters()

        def is_above_crossing(location: np.ndarray) -> np.ndarray:
            return predicate(self._compute_probabilities_at(location, rating_parameters.copy()))

        is_bracketed = is_above_crossing(upper) & ~is_above_crossing(lower)
        return np.where(is_bracketed, find_boundaries_by_bisection(is_above_crossing, lower, upper), np.nan)

    def _build_rating_parameters(self) -> np.ndarray:
        """Return [parameter, set], padded to whole tiles, with the sets' locations uninitialised."""
        set_count = self.set_count
        rating_parameters = allocate_tile_buffer(FIRST_THRESHOLD + self.thresholds.shape[1] + 1, set_count)
        rating_parameters[:, set_count:] = 1
        rating_parameters[SLOPE, :set_count] = self.slope
        rating_parameters[FIRST_THRESHOLD:-1, :set_count] = np.nan_to_num(self.thresholds).T
        rating_parameters[-1, :set_count] = self.max_categories
        return rating_parameters

    def _compute_probabilities_at(self, location: np.ndarray, rating_parameters: np.ndarray) -> np.ndarray:
        """Return the probabilities [category, set] at `location`. This modifies `rating_parameters`."""
        rating_parameters[LOCATION, : self.set_count] = location
        self.adjustment.transform_locations(rating_parameters)
        return compute_category_probabilities(self.link, rating_parameters)[:, : self.set_count]


@dataclass(frozen=True, eq=False)
class ReferenceConditions:
    """The conditions of a fair average: an element's parameters, with every other term at its mean."""

    layout: Layout
    point_estimates: Mapping[str, np.ndarray]  # by term name
    extreme_masks: Mapping[str, np.ndarray]  # by facet: the elements that the means exclude
    adjustment: Adjustment
    # By term name: an earlier fit's mean, which replaces this fit's.
    reference_measures: Mapping[str, float] = field(default_factory=dict)

    def build_curves(self, facet: str | None) -> CurveMixture:
        """Return the curves for each scale length, with a set for each element of `facet`, or one set if it is None.

        An item has a single scale length, so the mixture for "item" has one component.
        """
        layout = self.layout
        location = np.zeros(1)
        for term, values in self._compute_contributions("location", facet):
            location = location + term.sign * values[:, 0]
        log_slope = sum((values[:, 0] for _, values in self._compute_contributions("slope", facet)), np.zeros(1))
        slope = np.exp(log_slope)

        def build_component(thresholds: np.ndarray) -> CategoryCurves:
            return CategoryCurves(layout.link, location, slope, thresholds, self.adjustment)

        proportions = self._compute_scale_length_proportions()
        if facet == "item" and layout.item_max_categories is not None:
            item_thresholds = np.zeros((len(layout.item_max_categories), layout.threshold_count))
            for max_category in proportions:
                has_length = (layout.item_max_categories == max_category)[:, None]
                item_thresholds = np.where(has_length, self._compute_thresholds(facet, max_category), item_thresholds)
            return [(1.0, build_component(item_thresholds))]
        return [
            (proportion, build_component(self._compute_thresholds(facet, max_category)))
            for max_category, proportion in proportions.items()
        ]

    def compute_expected_scores(
        self, facet: str | None, scores: np.ndarray, location_offset: np.ndarray | float = 0.0
    ) -> np.ndarray:
        """Return the expected score of each set of `build_curves(facet)`, after adding `location_offset` logits."""
        return compute_mixture_expected_score(self.build_curves(facet), scores, location_offset)

    def _compute_scale_length_proportions(self) -> dict[int, float]:
        """Return the proportion of the ratings on each scale length, keyed by its highest category."""
        layout = self.layout
        if layout.item_max_categories is None:
            return {layout.threshold_count: 1.0}
        block = next(layout.block_by_term[term] for term in layout.terms if term.role == "thresholds")
        rating_counts = np.bincount(layout.compute_max_categories(block), block.elements.category_counts.sum(axis=1))
        proportions = rating_counts / rating_counts.sum()
        return {int(max_category): float(proportions[max_category]) for max_category in np.flatnonzero(proportions)}

    def _compute_thresholds(self, facet: str | None, max_category: int) -> np.ndarray:
        """Return the thresholds [set, threshold] on one scale length, padded with NaN."""
        threshold_count = self.layout.threshold_count
        contributions = self._compute_contributions("thresholds", facet, max_category)
        thresholds = sum((values for _, values in contributions), np.zeros((1, threshold_count)))
        return np.where(np.arange(threshold_count) < max_category, thresholds, np.nan)

    def _compute_contributions(
        self, role: str, facet: str | None, max_category: int | None = None
    ) -> list[tuple[Term, np.ndarray]]:
        """Return each term of `role` with its additive contribution.

        That is [element, slot] for a term of `facet`, and the term's mean [1, slot] for any other. An interaction
        counts as a term of `facet`, averaged over its other facets, only if `facet` has no main effect in `role`.
        `max_category` restricts all means to one scale length.
        """
        layout = self.layout
        terms = [term for term in layout.terms if term.role == role]
        additive_values = {term: self._compute_additive_values(term) for term in terms}
        has_main_effect = any(term.facets == (facet,) for term in terms)
        contributions = []
        for term in terms:
            block = layout.block_by_term[term]
            values = additive_values[term] - get_included_intercept(layout, term, additive_values)
            codes = layout.compute_facet_codes(block)
            if max_category is None:
                is_included = np.full(block.element_count, True)
            else:
                is_included = layout.compute_max_categories(block) == max_category

            if facet in term.facets and (len(term.facets) == 1 or not has_main_effect):
                means = _compute_group_means(values[is_included], codes[facet][is_included], layout.facet_sizes[facet])
            elif term.name in self.reference_measures:
                means = np.full((1, 1), self.reference_measures[term.name])
            else:
                is_included &= block.rated_mask
                for extreme_facet in codes.keys() & self.extreme_masks.keys():
                    is_included &= ~self.extreme_masks[extreme_facet][codes[extreme_facet]]
                means = values[is_included].sum(axis=0, keepdims=True) / max(is_included.sum(), 1)
            contributions.append((term, means))
        return contributions

    def _compute_additive_values(self, term: Term) -> np.ndarray:
        """Return the term's point estimates [element, slot], with slopes as logarithms and NaN as 0."""
        values = self.point_estimates[term.name].astype(np.float64)
        return np.nan_to_num(np.log(values) if term.role == "slope" else values).reshape(len(values), -1)


def compute_batch_size(threshold_count: int) -> int:
    """Return the ratings per batch: an odd number of tiles, because a power-of-two stride causes cache conflicts."""
    tile_count = (_PROBABILITIES_PER_BATCH // (threshold_count + 1) // LANE_COUNT) | 1
    return tile_count * LANE_COUNT


def allocate_tile_buffer(row_count: int, rating_count: int) -> np.ndarray:
    """Return an uninitialised float32 array [row, rating], padded to a whole number of tiles."""
    return np.empty((row_count, rating_count + -rating_count % LANE_COUNT), np.float32)


def compute_category_probabilities(link: str, rating_parameters: np.ndarray) -> np.ndarray:
    """Return the probabilities [category, rating], padded like `rating_parameters`."""
    probabilities = allocate_tile_buffer(len(rating_parameters) - FIRST_THRESHOLD, rating_parameters.shape[1])
    fill_rating_probabilities(LINKS.index(link), rating_parameters, probabilities)
    return probabilities


def compute_mixture_expected_score(
    mixture: CurveMixture, scores: np.ndarray, location_offset: np.ndarray | float
) -> np.ndarray:
    """Return each set's expected score, averaged over the scale lengths, after adding `location_offset` logits."""
    weighted_scores = [
        weight * curves.with_location(curves.location + location_offset).compute_expected_scores(scores)
        for weight, curves in mixture
    ]
    return np.clip(np.sum(weighted_scores, axis=0), scores[0], scores[-1])


def find_boundaries_by_bisection(
    predicate: Callable[[np.ndarray], np.ndarray], lower: np.ndarray, upper: np.ndarray
) -> np.ndarray:
    """Return, elementwise, the point in [lower, upper] at which a monotonic `predicate` changes from false to true."""
    midpoint = (lower + upper) / 2
    step = (upper - lower) / 4
    for _ in range(_BISECTION_STEP_COUNT):
        midpoint = midpoint + step * (1 - 2.0 * predicate(midpoint))
        step = step / 2
    return midpoint


def _compute_group_means(values: np.ndarray, codes: np.ndarray, group_count: int) -> np.ndarray:
    """Return the means [group, slot] of values[row, slot] by codes[row]. An empty group has mean 0."""
    sums = np.stack([np.bincount(codes, column, group_count) for column in values.T], axis=1)
    return sums / np.maximum(np.bincount(codes, minlength=group_count), 1)[:, None]
