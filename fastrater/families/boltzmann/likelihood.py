"""The pseudo-likelihood of the Boltzmann-Rasch machine, conditional on fixed inputs of its hidden units.

Each facet's parameters are a table [element, (measure, weight)]. Lists of tables start with the persons and the
items, and the tables of any further facets have no weight column.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastrater.families.lowrank.link import compute_link_density
from fastrater.families.lowrank.newton import AdaptiveDiagonalNewton, compute_trust_radius
from fastrater.families.lowrank.passes import ChunkedRatings, allocate_float32
from fastrater_kernels.boltzmann import (
    DAMPINGS,
    GAIN_COUNT,
    INFORMATION,
    LOG_LIKELIHOOD,
    SCORE,
    SUMS_PER_ELEMENT,
    BoltzmannParameters,
    HiddenInputs,
    MixtureSums,
    MixtureWorkspace,
    run_mixture_pass,
    run_residual_pass,
)
from fastrater_kernels.lowrank.buffer import PersonBuffer
from fastrater_kernels.simd import LANE_COUNT

MEASURE, WEIGHT = range(2)  # the columns of a facet's table
GAIN_PRIOR_SD = np.array([1.0, *[10.0] * (GAIN_COUNT - 1)])


class GainDensity(NamedTuple):
    """The gains' log posterior and its derivatives."""

    log_density: float
    gradient: np.ndarray  # [gain]
    information: np.ndarray  # [gain, gain]: the ratings' summed outer products of gradients, plus the prior precision


@dataclass(frozen=True, eq=False)
class BoltzmannLikelihood:
    """The likelihood at one value of the parameters. Each method makes one pass over the ratings."""

    ratings: ChunkedRatings
    tables: list[np.ndarray]
    inputs: HiddenInputs
    gains: np.ndarray
    thresholds: np.ndarray

    def compute_element_sums(self, facet_index: int) -> np.ndarray:
        """Return the log-likelihood and its derivatives [element, SUMS_PER_ELEMENT]. Index 0 is person."""
        if facet_index == 0:
            return self._run_pass()[0]
        _, sums = self._run_pass(with_elements=True)
        return sums.elements.reshape(SUMS_PER_ELEMENT, -1).T[self.ratings.element_slices[facet_index - 1]]

    def compute_threshold_density(self) -> tuple[float, np.ndarray]:
        """Return the thresholds' log posterior and its gradient."""
        person_sums, sums = self._run_pass()
        log_likelihood = person_sums[:, LOG_LIKELIHOOD].sum()
        rating_count = len(self.ratings.store)
        return compute_link_density(
            self.thresholds, log_likelihood, sums.step_gradient, rating_count, normal_link=False
        )

    def compute_gain_density(self) -> GainDensity:
        """Return the gains' log posterior, its gradient and its information matrix."""
        person_sums, sums = self._run_pass(with_gains=True)
        derivatives = sums.gain_derivatives.reshape(-1, GAIN_COUNT)
        prior_gradient = -self.gains / GAIN_PRIOR_SD**2
        return GainDensity(
            log_density=person_sums[:, LOG_LIKELIHOOD].sum() + prior_gradient @ self.gains / 2,
            gradient=derivatives[-1] + prior_gradient,
            information=derivatives[:-1] + np.diag(GAIN_PRIOR_SD**-2),
        )

    def _run_pass(self, with_elements: bool = False, with_gains: bool = False) -> tuple[np.ndarray, MixtureSums]:
        """Return the sums by person [person, SUMS_PER_ELEMENT], and the other sums that were requested."""
        ratings = self.ratings
        parameters = _pack_parameters(self.tables)
        gains = self.gains.astype(np.float32)
        element_sum_count = SUMS_PER_ELEMENT * ratings.element_count if with_elements else 0
        gain_sum_count = GAIN_COUNT * (GAIN_COUNT + 1) if with_gains else 0
        person_sums = np.zeros((ratings.person_count, SUMS_PER_ELEMENT))

        def process_chunk(persons: np.ndarray, buffer: PersonBuffer) -> MixtureSums:
            workspace = MixtureWorkspace(
                person_sums=allocate_float32(SUMS_PER_ELEMENT, LANE_COUNT),
                step_gradient=allocate_float32(len(self.thresholds), LANE_COUNT),
                gain_derivatives=allocate_float32(gain_sum_count, LANE_COUNT),
                features=allocate_float32(GAIN_COUNT, LANE_COUNT),
            )
            sums = MixtureSums(np.zeros(element_sum_count), np.zeros(len(self.thresholds)), np.zeros(gain_sum_count))
            run_mixture_pass(
                ratings.arrays, persons, parameters, self.inputs, gains, buffer, workspace, person_sums, sums
            )
            return sums

        return person_sums, MixtureSums(*ratings.run_pass(process_chunk, link_parameters=self.thresholds))


def compute_hidden_inputs(ratings: ChunkedRatings, tables: list[np.ndarray], thresholds: np.ndarray) -> HiddenInputs:
    """Return the residuals and their weighted sums, in one pass over the ratings."""
    parameters = _pack_parameters(tables)
    residuals = allocate_float32(len(ratings.store) + LANE_COUNT)
    person_sums = allocate_float32(ratings.person_count)

    def process_chunk(persons: np.ndarray, buffer: PersonBuffer) -> list[np.ndarray]:
        item_sums = np.zeros(ratings.item_count)
        run_residual_pass(ratings.arrays, persons, parameters, buffer, residuals, person_sums, item_sums)
        return [item_sums]

    (item_sums,) = ratings.run_pass(process_chunk, link_parameters=thresholds)
    return HiddenInputs(
        residuals=residuals,
        person_weights=parameters.person_weights,
        item_weights=parameters.item_weights,
        person_sums=person_sums,
        item_sums=item_sums.astype(np.float32),
        item_counts=ratings.ratings_per_item.astype(np.float32),
        in_sample=1.0,
    )


def compute_hidden_logits(
    ratings: ChunkedRatings, inputs: HiddenInputs, gains: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each person's and each item's contribution to the hidden unit's logit for a new rating."""
    person_gains, item_gains = np.split(gains[1:], 2)
    person_multipliers = (person_gains / np.add.outer(ratings.ratings_per_person, DAMPINGS)).sum(axis=1)
    item_multipliers = (item_gains / np.add.outer(inputs.item_counts, DAMPINGS)).sum(axis=1)
    return inputs.person_sums * person_multipliers, inputs.item_sums * item_multipliers


def take_fisher_scoring_step(
    table: np.ndarray,
    element_sums: np.ndarray,
    prior_mean: np.ndarray,
    prior_variance: np.ndarray,
    solver: AdaptiveDiagonalNewton,
    rating_variance: float,
) -> np.ndarray:
    """Move a facet's `table` toward its posterior mode, in place, and return its approximate posterior variances."""
    width = table.shape[1]
    variance = 1 / (element_sums[:, INFORMATION : INFORMATION + width] + 1 / prior_variance)
    gradient = element_sums[:, SCORE : SCORE + width] - (table - prior_mean) / prior_variance
    table += solver.compute_step(gradient, variance, np.ones(width), compute_trust_radius(rating_variance))
    return variance


def _pack_parameters(tables: list[np.ndarray]) -> BoltzmannParameters:
    return BoltzmannParameters(
        abilities=np.ascontiguousarray(tables[0][:, MEASURE], np.float32),
        measures=np.concatenate([table[:, MEASURE] for table in tables[1:]], dtype=np.float32),
        person_weights=np.ascontiguousarray(tables[0][:, WEIGHT], np.float32),
        item_weights=np.ascontiguousarray(tables[1][:, WEIGHT], np.float32),
    )
