"""HMC within Gibbs for the Boltzmann-Rasch machine, and its initialization.

A sweep updates the thresholds, the gains and each facet in turn. The hidden units' inputs are computed once, at the
start of the sweep. Fisher scoring gives the initial values and the mass matrices.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastrater.families.boltzmann.likelihood import (
    MEASURE,
    WEIGHT,
    BoltzmannLikelihood,
    compute_hidden_inputs,
    compute_hidden_logits,
    take_fisher_scoring_step,
)
from fastrater.families.lowrank.estimates import compute_reported_draw
from fastrater.families.lowrank.link import LocationDistribution, compute_link_basis, initialize_link
from fastrater.families.lowrank.newton import AdaptiveDiagonalNewton
from fastrater.families.lowrank.passes import ChunkedRatings
from fastrater.families.lowrank.priors import compute_data_precision, sample_prior_variance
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
from fastrater.model.terms import UNPOOLED_SD
from fastrater_kernels.boltzmann import DAMPINGS, GAIN_COUNT, LOG_LIKELIHOOD, SCORE

_ANDRICH_ITERATION_COUNT = 5
_POWER_ITERATION_COUNT = 10
_MIXTURE_ITERATION_COUNT = 6


class BoltzmannState(NamedTuple):
    """Named views of a chain's flat state array.

    The checkpoint's layout is the first four fields, and then each facet's table followed by its step sizes.
    """

    thresholds: np.ndarray
    gains: np.ndarray
    threshold_step_size: np.ndarray  # [1]
    gain_step_size: np.ndarray  # [1]
    tables: list[np.ndarray]  # [element, (measure, weight)] for each facet, persons first
    step_sizes: list[np.ndarray]  # [element] for each facet


class BoltzmannSampler(MonitoredSampler):
    """The sampler of the Boltzmann-Rasch machine."""

    def __init__(self, model_data: ModelData, settings: Settings, initialization: BoltzmannInitialization) -> None:
        super().__init__(model_data, settings, initialization.ratings.all_facets)
        self.initialization = initialization
        self.ratings = initialization.ratings
        self._threshold_basis = initialization.compute_threshold_basis()
        facet_sizes = [size for table in initialization.tables for size in (table.size, len(table))]
        self._state_offsets = np.cumsum([len(initialization.thresholds), GAIN_COUNT, 1, 1, *facet_sizes])

    def sample_initial_state(self, rng: np.random.Generator) -> np.ndarray:
        """Return a flat state drawn from a normal approximation at the initial values."""
        flat_state = np.full(self._state_offsets[-1], INITIAL_STEP_SIZE)  # all but the step sizes is overwritten
        state = self._view_state(flat_state)
        state.thresholds[:] = self.initialization.thresholds
        state.gains[:] = self.initialization.gains
        for table, mean, variance in zip(
            state.tables, self.initialization.tables, self.initialization.variances, strict=True
        ):
            table[:] = rng.normal(mean, np.sqrt(variance))
        return flat_state

    def run_sweep(self, flat_state: np.ndarray, adapt: bool, rng: np.random.Generator) -> None:
        """Run one sweep on `flat_state`, in place. If `adapt` is true, also adapt the step sizes."""
        state = self._view_state(flat_state)
        inputs = compute_hidden_inputs(self.ratings, state.tables, state.thresholds)
        likelihood = BoltzmannLikelihood(self.ratings, state.tables, inputs, state.gains, state.thresholds)

        def evaluate_threshold_density(thresholds: np.ndarray) -> tuple[float, np.ndarray]:
            return replace(likelihood, thresholds=thresholds).compute_threshold_density()

        def evaluate_gain_density(gains: np.ndarray) -> tuple[float, np.ndarray]:
            density = replace(likelihood, gains=gains).compute_gain_density()
            return density.log_density, density.gradient

        run_preconditioned_hmc_step(
            state.thresholds, self._threshold_basis, state.threshold_step_size, evaluate_threshold_density, adapt, rng
        )
        # The gains' information grows with the weights, so a basis from the initial values would make steps too long.
        gain_basis = np.linalg.cholesky(np.linalg.inv(likelihood.compute_gain_density().information))
        run_preconditioned_hmc_step(state.gains, gain_basis, state.gain_step_size, evaluate_gain_density, adapt, rng)
        for facet_index, step_size in enumerate(state.step_sizes):
            acceptance_probability = self._update_facet(likelihood, facet_index, step_size, rng)
            if adapt:
                adapt_step_size(step_size, acceptance_probability)

    def extract_draw(self, flat_state: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Return the variables that are stored for one draw."""
        state = self._view_state(flat_state)
        inputs = compute_hidden_inputs(self.ratings, state.tables, state.thresholds)
        person_logits, item_logits = compute_hidden_logits(self.ratings, inputs, state.gains)
        measures = [table[:, MEASURE] for table in state.tables]
        person_weights = state.tables[0][:, WEIGHT]
        item_weights = state.tables[1][:, WEIGHT]

        persons, items, *_ = self.monitored_codes
        hidden_logit = state.gains[0] + person_logits[persons] + item_logits[items]
        centered_probability = np.tanh(hidden_logit / 2) / 2  # logistic(hidden_logit) - 1/2
        main_effects = sum(values[codes] for values, codes in zip(measures, self.monitored_codes, strict=True))
        return compute_reported_draw(self.layout, self.ratings, measures, state.thresholds, rng) | {
            "person_weight": person_weights.copy(),
            "item_weight": item_weights.copy(),
            "person_drive": person_logits,
            "item_drive": item_logits,
            "gains": state.gains.copy(),
            PREDICTION_VARIABLE: centered_probability * (person_weights[persons] + item_weights[items]) + main_effects,
        }

    def _sample_prior(
        self, table: np.ndarray, is_person: bool, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Draw the prior mean and variance of each column. Only the abilities' mean is free: it is the origin."""
        element_count, width = table.shape
        mean = np.zeros(width)
        variance = self.initialization.prior_variance[:width]
        if is_person:
            mean[MEASURE] = table[:, MEASURE].mean()
        if self.settings.convention != "paper":
            sum_of_squares = ((table - mean) ** 2).sum(axis=0)
            variance = sample_prior_variance(sum_of_squares, element_count - is_person, variance / 2, rng)
        if is_person:
            mean[MEASURE] = rng.normal(mean[MEASURE], np.sqrt(variance[MEASURE] / element_count))
        return mean, variance

    def _update_facet(
        self, likelihood: BoltzmannLikelihood, facet_index: int, step_size: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Draw the facet's prior and update its table in place. Return each element's HMC acceptance probability."""
        table = likelihood.tables[facet_index]
        width = table.shape[1]
        prior_mean, prior_variance = self._sample_prior(table, facet_index == 0, rng)

        def evaluate_density(position: np.ndarray) -> RowDensities:
            tables = likelihood.tables.copy()
            tables[facet_index] = position
            sums = replace(likelihood, tables=tables).compute_element_sums(facet_index)
            deviation = position - prior_mean
            scaled_deviation = deviation / prior_variance
            log_density = sums[:, LOG_LIKELIHOOD] - (scaled_deviation * deviation).sum(axis=1) / 2
            return log_density, sums[:, SCORE : SCORE + width] - scaled_deviation

        log_density, gradient = evaluate_density(table)
        if width > WEIGHT:  # a weight's two modes are far apart, so a Metropolis step proposes the opposite sign
            flipped_log_density, flipped_gradient = evaluate_density(table * [1, -1])
            accepted = np.log(rng.random(len(table))) < flipped_log_density - log_density
            table[accepted, WEIGHT] *= -1
            log_density = np.where(accepted, flipped_log_density, log_density)
            gradient = np.where(accepted[:, None], flipped_gradient, gradient)

        information = compute_data_precision(
            self.initialization.variances[facet_index], self.initialization.prior_variance[:width]
        )
        mass = information + 1 / prior_variance
        scaled_step_size = step_size[:, None] * sample_step_size_jitter(rng) / np.sqrt(mass)
        transition = run_hmc_step(
            table, scaled_step_size, LEAPFROG_STEP_COUNT, (log_density, gradient), evaluate_density, rng
        )
        table[:] = transition.position
        return transition.acceptance_probability

    def _view_state(self, flat_state: np.ndarray) -> BoltzmannState:
        views = np.split(flat_state, self._state_offsets[:-1])
        thresholds, gains, threshold_step_size, gain_step_size, *facet_views = views
        tables = [
            view.reshape(table.shape) for view, table in zip(facet_views[::2], self.initialization.tables, strict=True)
        ]
        return BoltzmannState(thresholds, gains, threshold_step_size, gain_step_size, tables, facet_views[1::2])


class BoltzmannInitialization:
    """The chains' initial values and posterior variances, from a few iterations of Fisher scoring.

    The iterations stop early because the mode overfits: a weight's likelihood has a local maximum on each side
    of 0, and the higher one fits noise.

    Attributes:
        tables, variances: [element, (measure, weight)] for each facet, persons first.
        prior_variance: of a measure and of a weight.
        rating_variance: 1 / the Fisher information of one rating.
    """

    def __init__(self, ratings: ChunkedRatings, pooled: bool, rng: np.random.Generator) -> None:
        self.ratings = ratings
        self._rating_counts = [ratings.ratings_per_person, *map(ratings.store.count_ratings, ratings.facets)]
        link = initialize_link(ratings.ratings_per_category, normal_link=False)
        self.thresholds = link.parameters
        self.rating_variance = link.rating_variance
        self._person_mean = link.location
        self.gains = np.zeros(GAIN_COUNT)
        self.prior_variance = np.array([self.rating_variance / 2] * 2 if pooled else [UNPOOLED_SD**2, 1])
        self.tables = [
            np.zeros((len(counts), 2 if facet_index < 2 else 1))
            for facet_index, counts in enumerate(self._rating_counts)
        ]
        self.tables[0][:, MEASURE] = self._person_mean
        self.variances = [np.zeros_like(table) for table in self.tables]
        self._newton_solvers = [AdaptiveDiagonalNewton(*table.shape) for table in self.tables]

        for _ in range(_ANDRICH_ITERATION_COUNT):  # while all weights are 0, the machine is Andrich's model
            self._run_iteration()
        self._initialize_weights(rng)
        for _ in range(_MIXTURE_ITERATION_COUNT):
            self._run_iteration()

    def compute_threshold_basis(self) -> np.ndarray:
        """Return a square root [threshold, direction] of the thresholds' conditional covariance."""
        facets = list(zip(self.tables, self._rating_counts, strict=True))
        mean = sum(np.average(table[:, MEASURE], weights=counts) for table, counts in facets)
        variance = sum(float(np.cov(table[:, MEASURE], fweights=counts, ddof=0)) for table, counts in facets)
        locations = LocationDistribution(len(self.ratings.store), mean, variance + 1e-6)
        return compute_link_basis(self.thresholds, locations, normal_link=False)

    def _initialize_weights(self, rng: np.random.Generator) -> None:
        """Set the weights to the residuals' first singular vectors, which maximize the hidden units' inputs.

        The method is power iteration, alternating between the persons and the items.
        """
        self.tables[1][:, WEIGHT] = rng.standard_normal(self.ratings.item_count)
        damping = np.sqrt(np.prod(DAMPINGS))
        for facet_index in [0, 1] * _POWER_ITERATION_COUNT:
            inputs = compute_hidden_inputs(self.ratings, self.tables, self.thresholds)
            weights = (inputs.item_sums if facet_index else inputs.person_sums) / (
                self._rating_counts[facet_index] + damping
            )
            root_mean_square = np.sqrt(np.mean(weights**2))
            self.tables[facet_index][:, WEIGHT] = (
                weights * np.sqrt(self.rating_variance) / (2 * root_mean_square + 1e-9)
            )

    def _run_iteration(self) -> None:
        """Update the thresholds, the gains and each facet in place, so that `likelihood` reads each new value."""
        inputs = compute_hidden_inputs(self.ratings, self.tables, self.thresholds)
        likelihood = BoltzmannLikelihood(self.ratings, self.tables, inputs, self.gains, self.thresholds)
        gain_density = likelihood.compute_gain_density()
        _, threshold_gradient = likelihood.compute_threshold_density()
        basis = self.compute_threshold_basis()
        threshold_step = basis @ (basis.T @ threshold_gradient)
        self.thresholds += threshold_step / max(1, 2 * np.abs(threshold_step).max())
        self.gains += np.linalg.solve(gain_density.information, gain_density.gradient) / 2

        for facet_index, (table, solver) in enumerate(zip(self.tables, self._newton_solvers, strict=True)):
            width = table.shape[1]
            prior_mean = np.array([0 if facet_index else self._person_mean, 0])[:width]
            sums = likelihood.compute_element_sums(facet_index)
            self.variances[facet_index] = take_fisher_scoring_step(
                table, sums, prior_mean, self.prior_variance[:width], solver, self.rating_variance
            )
