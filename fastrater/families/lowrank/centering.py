"""Centering of the low-rank term over each person's and each item's ratings, so that measures stay Rasch measures.

    centered term = person factors @ item factors - person offset - item offset

The measures absorb both offsets, so no location changes. The offsets have two parts:

- The term's main effects. Ratings are not missing at random, so factors with mean 0 over the whole population
  still have a nonzero mean over one person's ratings.
- Minus the effect of the priors' regression on implicit feedback. An item's rating count, for example, correlates
  with its measure. That improves predictions, but a measure should depend only on the element's scores.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from fastrater.families.lowrank.passes import ChunkedRatings, allocate_float32
from fastrater.families.lowrank.persons import (
    PersonEstimates,
    PersonShard,
    average_item_offsets,
    compute_person_offsets,
)
from fastrater.families.lowrank.priors import compute_data_precision
from fastrater.families.lowrank.variational import VariationalOptimizer


class CommonPrior(NamedTuple):
    """One normal prior for all of a facet's reported measures, without a regression on features."""

    mean: float
    variance: float

    @classmethod
    def from_posteriors(cls, means: np.ndarray, variances: np.ndarray, rated_mask: np.ndarray) -> CommonPrior:
        """Match the moments of the rated elements' posteriors."""
        rated_means = means[rated_mask]
        return cls(float(rated_means.mean()), float(rated_means.var() + variances[rated_mask].mean()))

    def compute_regression_effect(
        self, main_effect: np.ndarray, deviation: np.ndarray, variance: np.ndarray, prior_variance: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the part of each main effect that the regression prior causes, and the variance under this prior.

        That part is minus the Newton step from `main_effect` to the posterior mode under this prior.

        Args:
            main_effect: [element], the fitted measure plus the low-rank term's main effect.
            deviation: [element], the fitted measure minus its mean under the regression prior.
            variance: [element], the fitted measure's posterior variance.
            prior_variance: the regression prior's variance.
        """
        score = deviation / prior_variance  # the log posterior's gradient is 0 at the fitted measure
        common_variance = 1 / (compute_data_precision(variance, prior_variance) + 1 / self.variance)
        return common_variance * ((main_effect - self.mean) / self.variance - score), common_variance


class CenteringOffsets(NamedTuple):
    """The amounts that move from the low-rank term to the measures."""

    person: np.ndarray
    item: np.ndarray

    def add_to_measures(self, measures: list[np.ndarray]) -> list[np.ndarray]:
        """Return each facet's measures, persons first and items second, with these offsets added."""
        return [measures[0] + self.person, measures[1] + self.item, *measures[2:]]


@dataclass(frozen=True)
class Centering:
    """The centering of a variational solution."""

    offsets: CenteringOffsets
    person_regression_effect: np.ndarray
    item_regression_effect: np.ndarray
    person_variance: np.ndarray  # of the reported measures
    item_variance: np.ndarray
    person_prior: CommonPrior

    @classmethod
    def from_optimizer(cls, optimizer: VariationalOptimizer, persons: PersonEstimates) -> Centering:
        """Center the final state of `optimizer`, in two passes over the ratings."""
        ratings = optimizer.ratings
        shards = optimizer.person_shards
        item_factors = optimizer.item_factors.posterior.mean
        item_prior, items = optimizer.measures[0]

        def compute_sharded_person_offsets(item_offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            person_offsets, item_sums = shards.map_reduce(
                PersonShard.compute_person_offsets, item_factors, item_offsets
            )
            return person_offsets.rows, item_sums

        def compute_regression_effect(
            main_effect: np.ndarray,
            deviation: np.ndarray,
            variance: np.ndarray,
            prior_variance: np.ndarray,
            rated_mask: np.ndarray,
        ) -> tuple[np.ndarray, np.ndarray, CommonPrior]:
            prior = CommonPrior.from_posteriors(main_effect, variance, rated_mask)
            if not optimizer.pooled:
                return allocate_float32(len(main_effect)), variance, prior
            return *prior.compute_regression_effect(main_effect, deviation, variance, float(prior_variance[0])), prior

        person_offsets, item_offsets, item_change = _backfit_main_effects(
            ratings, persons.factors, item_factors, compute_sharded_person_offsets
        )
        item_effect, item_variance, _ = compute_regression_effect(
            main_effect=items.mean[:, 0] + item_offsets,
            deviation=(items.mean - items.prior_mean)[:, 0],
            variance=items.variance[:, 0],
            prior_variance=item_prior.variance,
            rated_mask=optimizer.rating_counts[0] > 0,
        )
        person_offsets = (
            person_offsets - shards.map_reduce(PersonShard.average_item_offsets, item_change - item_effect).rows
        )
        person_effect, person_variance, person_prior = compute_regression_effect(
            main_effect=persons.ability + person_offsets,
            deviation=persons.ability - persons.ability_prior_mean,
            variance=persons.ability_variance,
            prior_variance=optimizer.ability_prior.variance,
            rated_mask=ratings.ratings_per_person > 0,
        )
        offsets = CenteringOffsets(person_offsets - person_effect, item_offsets - item_effect)
        return cls(offsets, person_effect, item_effect, person_variance, item_variance, person_prior)

    def compute_draw_offsets(
        self, ratings: ChunkedRatings, person_factors: np.ndarray, item_factors: np.ndarray
    ) -> CenteringOffsets:
        """Return the offsets for one posterior draw of the factors, with this solution's regression effects."""
        person_offsets, item_offsets, item_change = _backfit_main_effects(
            ratings,
            person_factors,
            item_factors,
            partial(compute_person_offsets, ratings, person_factors, item_factors),
        )
        person_offsets = person_offsets - average_item_offsets(ratings, item_change - self.item_regression_effect)
        return CenteringOffsets(
            person_offsets - self.person_regression_effect, item_offsets - self.item_regression_effect
        )


def _backfit_main_effects(
    ratings: ChunkedRatings,
    person_factors: np.ndarray,
    item_factors: np.ndarray,
    run_person_pass: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]],
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Run one backfitting iteration. Return the person offsets, the item offsets, and the item offsets' last change.

    Each item's offset starts at its low-rank term for the mean person. `run_person_pass` is `compute_person_offsets`
    as a function of the item offsets.
    """
    person_weights = (ratings.ratings_per_person / ratings.ratings_per_person.sum()).astype(np.float32)
    item_offsets = item_factors @ (person_weights @ person_factors)
    person_offsets, item_sums = run_person_pass(item_offsets)
    item_change = (item_sums / np.maximum(ratings.ratings_per_item, 1)).astype(np.float32)
    return person_offsets, item_offsets + item_change, item_change
