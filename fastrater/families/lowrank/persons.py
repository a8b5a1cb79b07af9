"""The sharded half of variational inference: everything that reads the ratings or the persons' posteriors."""

from collections.abc import Callable
from functools import partial
from operator import call
from typing import Any, NamedTuple

import numpy as np

from fastrater.families.lowrank.features import PersonFeatures, RegressionFeatures, Whitening
from fastrater.families.lowrank.passes import ChunkedRatings, allocate_float32, multiply_rows
from fastrater.families.lowrank.priors import PriorStatistics, RowPosteriors
from fastrater.model.shards import PersonRows
from fastrater.parallel import map_threads
from fastrater_kernels.lowrank.buffer import PersonBuffer
from fastrater_kernels.lowrank.centering import average_element_offsets, run_centering_pass
from fastrater_kernels.lowrank.variational import (
    FIRST_STEP_GRADIENT,
    ElementPosteriors,
    PersonPosteriors,
    VariationalSums,
    run_variational_pass,
)
from fastrater_kernels.simd import LANE_COUNT


class PassInputs(NamedTuple):
    """The global state that every shard needs for one pass."""

    stage: int
    elements: ElementPosteriors
    link_parameters: np.ndarray
    ability_coefficients: np.ndarray  # [raw feature, 1], of the prior mean
    ability_prior_variance: np.ndarray  # [1]
    factor_coefficients: np.ndarray  # [raw feature, factor], of the prior mean
    factor_prior_variance: np.ndarray  # [factor]
    free_mask: np.ndarray  # [factor]: 1, or 0 for a fixed factor
    pooled: bool  # false for point estimates
    cg_iteration_count: int
    trust_radius: float


class PassStatistics(NamedTuple):
    """The results of one pass. Every field is additive over shards."""

    sums: VariationalSums
    rating_count: int
    factor_moments: tuple[np.ndarray, float]  # as `RowPosteriors.sum_second_moments` returns them
    ability_statistics: PriorStatistics
    factor_statistics: PriorStatistics


class PersonEstimates(NamedTuple):
    """The final posteriors of all persons. Each field is indexed by person."""

    ability: np.ndarray
    ability_variance: np.ndarray
    ability_prior_mean: np.ndarray
    factors: np.ndarray
    location_variance: np.ndarray


class PersonShard:
    """The ratings and variational posteriors of one shard's persons.

    Args:
        first_stage: [person], the first stage that includes the person.
        sample_mask: [person], whether the priors are estimated from the person.
        width: the number of factors, padded to a multiple of LANE_COUNT.

    Attributes:
        location_variance: [person], the person's contribution to the posterior variance of a location.
    """

    def __init__(
        self,
        persons: PersonFeatures,
        first_stage: np.ndarray,
        sample_mask: np.ndarray,
        whitening: Whitening,
        width: int,
    ) -> None:
        self.ratings = persons.ratings
        self._first_stage = first_stage
        self._sample_mask = sample_mask
        self._stage = 0
        features = RegressionFeatures(persons.features, sample_mask & (first_stage == 0), whitening)
        self.abilities = RowPosteriors(features, 1)
        self.factors = RowPosteriors(features, width)
        self.location_variance = allocate_float32(self.ratings.person_count)

    @property
    def constants(self) -> tuple[object, ...]:
        """The large members that are never mutated, which a copy of this shard may share."""
        return self.ratings, self._first_stage, self._sample_mask, self.factors.features

    def initialize_abilities(self, mean: float, variance: float) -> None:
        """Give every ability the same posterior."""
        self.abilities.mean[:] = mean
        self.abilities.variance[:] = variance

    def update_persons(self, inputs: PassInputs) -> PassStatistics:
        """Take one Newton step for each person of the stage."""
        if inputs.stage > self._stage:
            self._start_stage(inputs.stage)
        persons = self._select_stage_persons()
        self.abilities.update_prior_mean(inputs.ability_coefficients, persons)
        self.factors.update_prior_mean(inputs.factor_coefficients, persons)
        posteriors = PersonPosteriors(
            ability=self.abilities.mean[:, 0],
            ability_variance=self.abilities.variance[:, 0],
            ability_prior_mean=self.abilities.prior_mean[:, 0],
            ability_precision=1 / float(inputs.ability_prior_variance[0]),
            factors=self.factors.mean,
            factor_variance=self.factors.variance,
            factor_prior_mean=self.factors.prior_mean,
            factor_precision=1 / inputs.factor_prior_variance,
            free_mask=inputs.free_mask,
            location_variance=self.location_variance,
            use_variance=float(inputs.pooled),
        )
        sums = update_person_posteriors(
            self.ratings,
            posteriors,
            inputs.elements,
            inputs.link_parameters,
            inputs.cg_iteration_count,
            inputs.trust_radius,
            self.ratings.split_into_chunks(persons),
        )

        tasks: list[Callable[[], Any]] = [
            partial(self.factors.compute_prior_statistics, inputs.factor_prior_variance),
            self.sum_factor_moments,
            partial(self.abilities.compute_prior_statistics, inputs.ability_prior_variance),
        ]
        factor_statistics, factor_moments, ability_statistics = map_threads(call, tasks)
        rating_count = int(self.ratings.ratings_per_person[persons].sum())
        return PassStatistics(sums, rating_count, factor_moments, ability_statistics, factor_statistics)

    def sum_factor_moments(self) -> tuple[np.ndarray, float]:
        """Return the factors' second moments summed over the sampled persons' ratings, and the number of those."""
        return self.factors.sum_second_moments(self.ratings.ratings_per_person)

    def compute_directional_curvatures(
        self, directions: list[np.ndarray], prior_variances: list[np.ndarray]
    ) -> list[np.ndarray]:
        """Return the curvature along the slopes' direction for the abilities, and for the factors if one is given."""
        posteriors = [self.abilities, self.factors][: len(directions)]
        return [
            posterior.compute_directional_curvature(direction, prior_variance)
            for posterior, direction, prior_variance in zip(posteriors, directions, prior_variances, strict=True)
        ]

    def transform_factors(self, matrix: np.ndarray) -> None:
        """Multiply each person's factor means by `matrix`. The next pass recomputes their variances."""
        multiply_rows(self.factors.mean, matrix.astype(np.float32), self.factors.mean, self._select_stage_persons())

    def rescale_abilities(self, scale: float, shift: float) -> None:
        """Replace each ability by ability * scale + shift."""
        self.abilities.rescale(scale)
        self.abilities.mean += np.float32(shift)
        self.location_variance *= np.float32(scale**2)

    def compute_person_offsets(
        self, item_factors: np.ndarray, item_offsets: np.ndarray
    ) -> tuple[PersonRows, np.ndarray]:
        """Call `compute_person_offsets` on this shard."""
        person_offsets, item_sums = compute_person_offsets(self.ratings, self.factors.mean, item_factors, item_offsets)
        return PersonRows(person_offsets), item_sums

    def average_item_offsets(self, item_offsets: np.ndarray) -> PersonRows:
        """Call `average_item_offsets` on this shard."""
        return PersonRows(average_item_offsets(self.ratings, item_offsets))

    def collect_estimates(self, ability_coefficients: np.ndarray) -> dict[str, PersonRows]:
        """Return the fields of `PersonEstimates`, given the final coefficients of the abilities' prior mean."""
        return {
            "ability": PersonRows(self.abilities.mean[:, 0]),
            "ability_variance": PersonRows(self.abilities.variance[:, 0]),
            "ability_prior_mean": PersonRows(self.abilities.features.raw @ ability_coefficients[:, 0]),
            "factors": PersonRows(self.factors.mean),
            "location_variance": PersonRows(self.location_variance),
        }

    def _select_stage_persons(self) -> np.ndarray:
        return np.flatnonzero(self._first_stage <= self._stage)

    def _start_stage(self, stage: int) -> None:
        """Extend the priors' sample to the persons that this stage adds."""
        sample_mask = self._sample_mask & (self._first_stage <= stage)
        features = RegressionFeatures(self.factors.features.raw, sample_mask, self.factors.features.whitening)
        self.abilities.features = features
        self.factors.features = features
        self._stage = stage


def update_person_posteriors(
    ratings: ChunkedRatings,
    posteriors: PersonPosteriors,
    elements: ElementPosteriors,
    link_parameters: np.ndarray,
    cg_iteration_count: int,
    trust_radius: float,
    chunks: list[np.ndarray] | None = None,
) -> VariationalSums:
    """Run one variational pass over `chunks`, or over all persons. Update `posteriors` in place and return the sums."""
    width = len(posteriors.factor_precision)
    total_count = FIRST_STEP_GRADIENT + len(link_parameters)

    def process_chunk(persons: np.ndarray, buffer: PersonBuffer) -> VariationalSums:
        sums = VariationalSums(
            elements=np.zeros((ratings.element_count, 2)),
            item_gradient=allocate_float32(ratings.item_count, width),
            totals=np.zeros(total_count),
            lane_sums=allocate_float32(total_count, LANE_COUNT),
        )
        run_variational_pass(
            ratings.arrays, persons, posteriors, elements, cg_iteration_count, trust_radius, buffer, sums
        )
        return sums

    return VariationalSums(*ratings.run_pass(process_chunk, chunks, width=width, link_parameters=link_parameters))


def compute_person_offsets(
    ratings: ChunkedRatings, person_factors: np.ndarray, item_factors: np.ndarray, item_offsets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each person's mean of the low-rank term minus `item_offsets`, and each item's sum of the remainder."""
    element_offsets = _extend_to_elements(ratings, item_offsets)
    person_offsets = allocate_float32(ratings.person_count)

    def process_chunk(persons: np.ndarray, buffer: PersonBuffer) -> list[np.ndarray]:
        element_sums = np.zeros(ratings.element_count)
        run_centering_pass(
            ratings.arrays, persons, person_factors, item_factors, element_offsets, buffer, person_offsets, element_sums
        )
        return [element_sums]

    return person_offsets, ratings.run_pass(process_chunk)[0][: ratings.item_count]


def average_item_offsets(ratings: ChunkedRatings, item_offsets: np.ndarray) -> np.ndarray:
    """Return the mean of `item_offsets` [item] over each person's ratings."""
    element_offsets = _extend_to_elements(ratings, item_offsets)
    means = allocate_float32(ratings.person_count)
    ratings.run_pass(
        lambda persons, buffer: average_element_offsets(ratings.arrays, persons, element_offsets, buffer, means)
    )
    return means


def _extend_to_elements(ratings: ChunkedRatings, item_values: np.ndarray) -> np.ndarray:
    element_values = allocate_float32(ratings.element_count)
    element_values[: ratings.item_count] = item_values
    return element_values
