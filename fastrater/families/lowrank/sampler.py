"""HMC within Gibbs for the low-rank models.

A sweep draws the priors from their conjugate conditionals, and then updates the persons, the link and each other
facet by Hamiltonian Monte Carlo. The variational solution gives the initial state and the mass matrices.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastrater.families.lowrank.centering import Centering
from fastrater.families.lowrank.estimates import compute_logit_scale, compute_reported_draw
from fastrater.families.lowrank.features import RegressionFeatures
from fastrater.families.lowrank.link import compute_link_density
from fastrater.families.lowrank.passes import ROWS_PER_TASK, allocate_float32, multiply_rows, pad_rows
from fastrater.families.lowrank.priors import Population, compute_data_precision, sample_prior_variance
from fastrater.families.lowrank.variational import VariationalOptimizer
from fastrater.inference.hmc import (
    INITIAL_STEP_SIZE,
    LEAPFROG_STEP_COUNT,
    RowDensities,
    adapt_step_size,
    run_hmc_step,
    run_preconditioned_hmc_step,
    sample_step_size_jitter,
)
from fastrater.inference.sampling import PREDICTION_VARIABLE, MonitoredSampler
from fastrater.inference.settings import Settings
from fastrater.model.data import ModelData
from fastrater.model.shards import LocalShards
from fastrater.parallel import map_threads
from fastrater.ratings.blocks import split_range
from fastrater_kernels.lowrank.buffer import PersonBuffer
from fastrater_kernels.lowrank.hmc import (
    LikelihoodSums,
    PersonHmcState,
    accumulate_likelihood_sums,
    run_person_hmc_steps,
)
from fastrater_kernels.simd import LANE_COUNT

# A link update costs one pass over the ratings, and so does each leapfrog step of a facet.
_LINK_UPDATE_PROBABILITY = 0.5  # in each sweep after warm-up
_FACET_LEAPFROG_STEP_COUNT = 2


class PopulationState(NamedTuple):
    """One population's part of a chain's state. The prior's slopes are not stored, since each sweep redraws them."""

    values: np.ndarray  # [element, column]
    prior_variance: np.ndarray  # [column]
    step_size: np.ndarray  # [element]; unused for factors, which share the step size of the element's measure


class LowRankState(NamedTuple):
    """Named views of a chain's flat state array. The order of the fields is the checkpoint's layout."""

    person_factors: PopulationState
    item_factors: PopulationState
    abilities: PopulationState
    measures: list[PopulationState]  # of each facet other than person
    link_parameters: np.ndarray
    link_step_size: np.ndarray  # [1]

    @property
    def populations(self) -> list[PopulationState]:
        """The states of all populations, in stored order."""
        return [self.person_factors, self.item_factors, self.abilities, *self.measures]


@dataclass(frozen=True)
class SweepContext:
    """The constants that all sweeps share, computed from the variational solution."""

    optimizer: VariationalOptimizer
    populations: list[Population]  # in the order of `LowRankState.populations`
    slope_covariance_roots: list[np.ndarray]  # for each, R [column, slope, slope] with R.T @ R = inv(gram + penalty)
    person_information: np.ndarray  # [person]: the Fisher information for the ability
    element_information: list[np.ndarray]  # [element], for each facet other than person
    link_basis: np.ndarray

    @classmethod
    def from_optimizer(cls, optimizer: VariationalOptimizer) -> SweepContext:
        """Compute the constants from the final state of `optimizer`."""
        assert isinstance(optimizer.person_shards, LocalShards)  # chains are never sharded
        persons = optimizer.person_shards.state
        measures = [Population(optimizer.ability_prior, persons.abilities), *optimizer.measures]
        populations = [Population(optimizer.person_factor_prior, persons.factors), optimizer.item_factors, *measures]
        person_information, *element_information = (
            compute_data_precision(posterior.variance[:, 0], prior.variance) for prior, posterior in measures
        )

        grams = {posterior.features: _compute_whitened_gram(posterior.features) for _, posterior in measures}
        roots = []
        for prior, posterior in populations:
            precision = grams[posterior.features] + prior.penalty.T[:, :, None] * np.eye(len(prior.slopes))
            roots.append(np.linalg.inv(np.linalg.cholesky(precision)))
        link_basis = optimizer.compute_link_basis()
        return cls(optimizer, populations, roots, person_information, element_information, link_basis)


class LowRankSampler(MonitoredSampler):
    """The sampler of a low-rank model, started from the variational solution in `optimizer`."""

    def __init__(self, model_data: ModelData, settings: Settings, optimizer: VariationalOptimizer) -> None:
        super().__init__(model_data, settings, optimizer.ratings.all_facets)
        self._optimizer = optimizer
        self._context = SweepContext.from_optimizer(optimizer)
        self._centering = Centering.from_optimizer(optimizer, optimizer.collect_person_estimates())
        self._shapes = [posterior.mean.shape for _, posterior in self._context.populations]
        sizes = [size for row_count, width in self._shapes for size in (row_count * width, width, row_count)]
        self._state_offsets = np.cumsum([*sizes, len(optimizer.link_parameters), 1])

    def sample_initial_state(self, rng: np.random.Generator) -> np.ndarray:
        """Return a flat state drawn from the variational posterior."""
        flat_state = np.full(self._state_offsets[-1], INITIAL_STEP_SIZE, np.float32)  # all else is overwritten
        state = self._view_state(flat_state)
        for population, (prior, posterior) in zip(state.populations, self._context.populations, strict=True):
            noise = rng.standard_normal(posterior.mean.shape, np.float32) * np.sqrt(posterior.variance)
            population.values[:] = posterior.mean + noise * self._optimizer.free_mask[: len(prior.variance)]
            population.prior_variance[:] = prior.variance
        state.link_parameters[:] = self._optimizer.link_parameters
        return flat_state

    def run_sweep(self, flat_state: np.ndarray, adapt: bool, rng: np.random.Generator) -> None:
        """Run one sweep on `flat_state`, in place. If `adapt` is true, also adapt the step sizes."""
        _LowRankSweep(self._context, self._view_state(flat_state), adapt, rng).update_state()

    def extract_draw(self, flat_state: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Return the variables that are stored for one draw."""
        state = self._view_state(flat_state)
        ratings = self._optimizer.ratings
        rank = self._optimizer.rank
        person_factors = state.person_factors.values
        item_factors = state.item_factors.values
        measures = [population.values[:, 0] for population in (state.abilities, *state.measures)]
        offsets = self._centering.compute_draw_offsets(ratings, person_factors, item_factors)
        scale = compute_logit_scale(ratings, state.link_parameters)

        persons, items, *_ = self.monitored_codes
        low_rank_term = (person_factors[persons] * item_factors[items]).sum(axis=1)
        main_effects = sum(values[codes] for values, codes in zip(measures, self.monitored_codes, strict=True))
        centered_measures = offsets.add_to_measures(measures)
        return compute_reported_draw(self.layout, ratings, centered_measures, state.link_parameters, rng) | {
            "person_factors": person_factors[:, :rank].copy(),
            "item_factors": item_factors[:, :rank] * scale,
            "person_offset": offsets.person * scale,
            "item_offset": offsets.item * scale,
            PREDICTION_VARIABLE: low_rank_term + main_effects,
        }

    def _view_state(self, flat_state: np.ndarray) -> LowRankState:
        views = iter(np.split(flat_state, self._state_offsets[:-1]))
        person_factors, item_factors, abilities, *measures = [
            PopulationState(next(views).reshape(shape), next(views), next(views)) for shape in self._shapes
        ]
        link_parameters, link_step_size = views
        return LowRankState(person_factors, item_factors, abilities, measures, link_parameters, link_step_size)


class _LowRankSweep:
    """One sweep, in place on `state`. The constructor draws the priors, and `update_state` all other parameters."""

    def __init__(self, context: SweepContext, state: LowRankState, adapt: bool, rng: np.random.Generator) -> None:
        self._context = context
        self._state = state
        self._adapt = adapt
        self._rng = rng
        self._ratings = context.optimizer.ratings
        self._free_mask = context.optimizer.free_mask

        prior_means = list(
            map(self._sample_prior, state.populations, context.populations, context.slope_covariance_roots, strict=True)
        )
        self._person_factor_prior_mean, self._item_factor_prior_mean, self._ability_prior_mean = prior_means[:3]
        self._measure_prior_means = prior_means[3:]

        # Copies in the kernels' layout, which `_update_facet` keeps equal to the state.
        self._item_factors = pad_rows(state.item_factors.values)
        self._measures = np.concatenate([population.values[:, 0] for population in state.measures])
        self._jitter = np.float32(sample_step_size_jitter(rng))

    def update_state(self) -> None:
        """Update the persons, the link and each other facet, reusing the likelihood sums up to the items' update."""
        sums = self._update_persons()
        if self._adapt or self._rng.random() < _LINK_UPDATE_PROBABILITY:
            sums = self._update_link(sums)
        self._update_facet(0, sums)
        for facet_index in range(1, len(self._ratings.facets)):
            self._update_facet(facet_index, self._compute_sums(self._item_factors, self._state.link_parameters))

    def _sample_prior(self, state: PopulationState, population: Population, root: np.ndarray) -> np.ndarray:
        """Draw the prior's slopes and then its variance, which is stored in `state`. Return the prior means."""
        prior, posterior = population
        raw_features = posterior.features.raw
        whitening = posterior.features.whitening.matrix
        raw_products = _sum_row_blocks(lambda rows: state.values[rows].T @ raw_features[rows], len(raw_features))
        feature_products = raw_products @ whitening  # [column, slope]
        noise = self._rng.standard_normal(feature_products.shape) * np.sqrt(state.prior_variance[:, None])
        slopes = np.einsum("kij,ki->jk", root, np.einsum("kij,kj->ki", root, feature_products) + noise)
        means = multiply_rows(
            raw_features, (whitening @ slopes).astype(np.float32), allocate_float32(*state.values.shape)
        )

        # The person factors' variance is fixed: only its product with the item factors' variance is identified.
        if prior is not self._context.optimizer.person_factor_prior:
            deviations = state.values - means
            slope_squares = (prior.penalty.astype(float) * slopes**2).sum(axis=0)
            sum_of_squares = np.einsum("nk,nk->k", deviations, deviations) + slope_squares
            value_count = len(means) + len(slopes)
            state.prior_variance[:] = sample_prior_variance(sum_of_squares, value_count, prior.variance, self._rng)
        return means

    def _update_persons(self) -> LikelihoodSums:
        """Run an HMC transition for each person, and return the likelihood sums at the new state."""
        ratings = self._ratings
        abilities = self._state.abilities
        factors = self._state.person_factors
        hmc_state = PersonHmcState(
            ability=abilities.values[:, 0],
            ability_prior_mean=self._ability_prior_mean[:, 0],
            ability_precision=1 / float(abilities.prior_variance[0]),
            factors=factors.values,
            factor_prior_mean=self._person_factor_prior_mean,
            factor_precision=1 / factors.prior_variance,
            free_mask=self._free_mask,
            information=self._context.person_information,
            item_mean_squares=_compute_mean_squares(self._item_factors, self._context.optimizer.rating_counts[0]),
            step_size=abilities.step_size * self._jitter,
            acceptance_probability=allocate_float32(ratings.person_count),
        )
        key = self._rng.integers(2**64, dtype=np.uint64)
        measures = self._measures
        item_factors = self._item_factors

        def process_chunk(persons: np.ndarray, buffer: PersonBuffer) -> LikelihoodSums:
            sums = self._allocate_sums()
            run_person_hmc_steps(
                ratings.arrays, persons, hmc_state, measures, item_factors, key, LEAPFROG_STEP_COUNT, buffer, sums
            )
            return sums

        sums = ratings.run_pass(process_chunk, width=len(self._free_mask), link_parameters=self._state.link_parameters)
        if self._adapt:
            adapt_step_size(abilities.step_size, hmc_state.acceptance_probability)
        return LikelihoodSums(*sums)

    def _update_link(self, initial_sums: LikelihoodSums) -> LikelihoodSums:
        """Run an HMC transition for the link parameters, and return the likelihood sums at the new state."""
        ratings = self._ratings
        state = self._state
        trajectory_sums: list[LikelihoodSums] = []

        def evaluate_density(link_parameters: np.ndarray) -> tuple[float, np.ndarray]:
            sums = self._compute_sums(self._item_factors, link_parameters) if trajectory_sums else initial_sums
            trajectory_sums.append(sums)
            log_likelihood = sums.elements[: ratings.item_count, 0].sum()
            return compute_link_density(
                link_parameters, log_likelihood, sums.step_gradient, len(ratings.store), ratings.normal_link
            )

        basis = self._context.link_basis
        accepted = run_preconditioned_hmc_step(
            state.link_parameters, basis, state.link_step_size, evaluate_density, self._adapt, self._rng
        )
        return trajectory_sums[-1] if accepted else initial_sums

    def _update_facet(self, facet_index: int, initial_sums: LikelihoodSums) -> None:
        """Run an HMC transition for each element. Its position is its measure, followed for an item by its factors."""
        state = self._state
        measures = state.measures[facet_index]
        elements = self._ratings.element_slices[facet_index]
        has_factors = facet_index == 0
        width = len(self._free_mask) if has_factors else 0

        def stack_columns(measure_column: np.ndarray, factor_columns: np.ndarray) -> np.ndarray:
            columns = [measure_column, factor_columns] if has_factors else [measure_column]
            return np.column_stack(columns).astype(np.float32, copy=False)

        prior_mean = stack_columns(self._measure_prior_means[facet_index], self._item_factor_prior_mean)
        prior_precision = 1 / np.append(measures.prior_variance, state.item_factors.prior_variance[:width])

        def compute_density(position: np.ndarray, sums: LikelihoodSums) -> RowDensities:
            deviation = position - prior_mean
            scaled_deviation = deviation * prior_precision
            log_prior = -np.einsum("nk,nk->n", scaled_deviation, deviation) / 2
            log_likelihood, measure_score = sums.elements[elements].T
            return log_likelihood + log_prior, stack_columns(measure_score, sums.item_gradient) - scaled_deviation

        def evaluate_density(position: np.ndarray) -> RowDensities:
            self._measures[elements] = position[:, 0]
            item_factors = pad_rows(position[:, 1:]) if has_factors else self._item_factors
            return compute_density(position, self._compute_sums(item_factors, state.link_parameters))

        mean_squares = _compute_mean_squares(state.person_factors.values[:, :width], self._ratings.ratings_per_person)
        mass = np.outer(self._context.element_information[facet_index], np.insert(mean_squares, 0, 1)) + prior_precision
        free_mask = np.insert(self._free_mask[:width], 0, 1)
        step_size = np.outer(measures.step_size * self._jitter, free_mask) / np.sqrt(mass)
        position = stack_columns(measures.values, self._item_factors)
        initial_density = compute_density(position, initial_sums)
        position, _, acceptance_probability = run_hmc_step(
            position, step_size, _FACET_LEAPFROG_STEP_COUNT, initial_density, evaluate_density, self._rng
        )

        measures.values[:, 0] = position[:, 0]
        self._measures[elements] = position[:, 0]
        if has_factors:
            state.item_factors.values[:] = position[:, 1:]
            self._item_factors[:] = position[:, 1:]
        if self._adapt:
            adapt_step_size(measures.step_size, acceptance_probability)

    def _compute_sums(self, item_factors: np.ndarray, link_parameters: np.ndarray) -> LikelihoodSums:
        ratings = self._ratings
        abilities = self._state.abilities.values[:, 0]
        person_factors = self._state.person_factors.values

        def process_chunk(persons: np.ndarray, buffer: PersonBuffer) -> LikelihoodSums:
            sums = self._allocate_sums()
            accumulate_likelihood_sums(
                ratings.arrays, persons, abilities, person_factors, self._measures, item_factors, buffer, sums
            )
            return sums

        width = len(self._free_mask)
        return LikelihoodSums(*ratings.run_pass(process_chunk, width=width, link_parameters=link_parameters))

    def _allocate_sums(self) -> LikelihoodSums:
        step_count = len(self._state.link_parameters)
        return LikelihoodSums(
            elements=np.zeros((self._ratings.element_count, 2)),
            item_gradient=allocate_float32(*self._item_factors.shape),
            step_gradient=np.zeros(step_count),
            lane_sums=allocate_float32(step_count, LANE_COUNT),
        )


def _compute_whitened_gram(features: RegressionFeatures) -> np.ndarray:
    """Return the Gram matrix of the whitened features over all elements, sampled or not."""

    def compute_block_gram(rows: slice) -> np.ndarray:
        whitened = (features.raw[rows] @ features.whitening.matrix).astype(float)
        return whitened.T @ whitened

    return _sum_row_blocks(compute_block_gram, len(features.raw))


def _compute_mean_squares(factors: np.ndarray, rating_counts: np.ndarray) -> np.ndarray:
    """Return the mean square [factor] of `factors` [element, factor] over the ratings."""
    weights = (rating_counts / rating_counts.sum()).astype(np.float32)
    return _sum_row_blocks(lambda rows: weights[rows] @ factors[rows] ** 2, len(factors)).astype(np.float32)


def _sum_row_blocks(compute_block: Callable[[slice], np.ndarray], row_count: int) -> np.ndarray:
    return np.sum(map_threads(compute_block, split_range(row_count, ROWS_PER_TASK)), axis=0, dtype=float)
