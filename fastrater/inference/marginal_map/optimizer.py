"""Maximization of the marginal posterior by L-BFGS, preconditioned by the Laplace covariance."""

import math
from collections import deque
from functools import partial

import numpy as np

from fastrater.inference.marginal_map.likelihood import MarginalLikelihood
from fastrater.inference.marginal_map.posterior import LaplaceApproximation, MarginalPosterior
from fastrater.inference.marginal_map.updates import LocationVarianceCorrection, ScaleStep, VarianceComponentUpdater
from fastrater.inference.optimize import Iterate, compute_lbfgs_direction, run_line_search
from fastrater.model.invariances import build_translation_sets, find_translation_invariances
from fastrater_kernels.prior import translate_parameter_sets

_RELATIVE_TOLERANCE = 0.05  # standard errors
_ABSOLUTE_TOLERANCE = 1e-3  # logits; it grows in proportion to the abilities' SD above 2
_NEAR_CONVERGENCE_FACTOR = 5  # times those tolerances
_LARGE_RATING_COUNT = 2_000_000  # above it, the first Hessian is subsampled and the tolerances are never tightened

_MAX_STEP = 1.5  # logits
_MAX_LOG_STEP = 0.5  # of a log slope or a log SD
_MIN_INITIAL_SD = 0.2

_INITIAL_REFRESH_DISTANCE = 0.15  # logits, over which the information changes appreciably
_REFRESH_GROWTH_FACTOR = 1.05  # per iteration. Refreshes perturb the objective, so their frequency must decrease
_LOG_SD_REFRESH_FACTOR = 3  # times the refresh distance, since Newton steps allow for changes in the log SDs
_FINAL_REFRESH_DISTANCE = 0.06  # logits; the standard errors change by about a third of that

_HISTORY_LENGTH = 10
_MAX_LINE_SEARCH_EVALUATIONS = 8
_RELATIVE_QUADRATURE_ERROR = 1e-4  # of the log posterior


class MarginalMapOptimizer:
    """The state of the optimization, which `run_iteration` advances.

    Attributes:
        evaluation: the current parameter vector, and the marginal likelihood there.
    """

    def __init__(self, likelihood: MarginalLikelihood, flat_priors: bool) -> None:
        model_data = likelihood.model_data
        layout = model_data.layout
        self.model_data = model_data
        self.posterior = MarginalPosterior(likelihood, flat_priors)
        self.variance_correction = LocationVarianceCorrection(self.posterior)
        self.translation_invariances = find_translation_invariances(model_data)
        self.iteration_count = 0
        self._scale_step = ScaleStep(self.posterior)
        self._sd_updater = VarianceComponentUpdater(self.posterior)
        self._kernel_prior = model_data.parameterization.build_kernel_prior()

        structural_invariances = [
            invariance
            for invariance in self.translation_invariances
            if not any(term.is_ability for term in invariance.terms)
        ]
        self._translation_sets = build_translation_sets(structural_invariances)
        max_step_by_term = [_MAX_LOG_STEP if term.is_logarithmic else _MAX_STEP for term in layout.terms]
        self._max_steps = self.posterior.prior.expand_term_values(
            np.array(max_step_by_term, np.float32), layout.structural_slice, fixed_value=_MAX_STEP
        )
        # L-BFGS pairs (s, y). y excludes the prior's part, which changes with the prior SDs.
        self._history: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=_HISTORY_LENGTH)

        self.evaluation = self.posterior.evaluate_likelihood(self._compute_initial_vector(), select_rules=True)
        is_large = len(model_data.metadata) > _LARGE_RATING_COUNT
        self.approximation = LaplaceApproximation(self.posterior, self.evaluation, subsample=is_large)

    def run_iteration(self) -> bool:
        """Run one iteration, and return whether the estimates have converged.

        It updates the prior SDs, and then does the first of these that is needed: a scale step, an update of the
        location variances, an L-BFGS step, or a last refresh of the covariance.
        """
        posterior = self.posterior
        self.iteration_count += 1
        # The Hessian at the initial values serves for one step only, so iteration 2 always replaces it.
        max_distance = -1 if self.iteration_count == 2 else self._refresh_distance
        self.approximation.update_hessian_if_stale(self.evaluation, max_distance)
        if self._sd_updater.variance_components:
            _, gradient = posterior.compute_log_density_and_gradient(self.evaluation)
            step_to_mode = self._limit_step(self._compute_direction(gradient))
            self.evaluation = self._sd_updater.update_log_sds(self.evaluation, step_to_mode, self.iteration_count)
        self.approximation.update_prior_if_stale(self.evaluation, _LOG_SD_REFRESH_FACTOR * self._refresh_distance)

        parameter_vector = self.evaluation.parameter_vector
        log_posterior, gradient = posterior.compute_log_density_and_gradient(self.evaluation)
        step = self._compute_direction(gradient)
        log_scale = self._scale_step.compute_log_scale(self.evaluation, gradient)
        total_step_norm = self._compute_scaled_norm(step + self._sd_updater.proposed_step)
        if abs(log_scale) > max(posterior.compute_step_norm(step), _NEAR_CONVERGENCE_FACTOR * _ABSOLUTE_TOLERANCE):
            limited_log_scale = np.clip(log_scale, -_MAX_LOG_STEP, _MAX_LOG_STEP)
            rescaled = self._scale_step.apply_log_scale(parameter_vector, limited_log_scale)
            is_long_step = abs(log_scale) > self._refresh_distance
            self.evaluation = posterior.evaluate_likelihood(rescaled, select_rules=is_long_step)
        elif total_step_norm < _NEAR_CONVERGENCE_FACTOR and self.variance_correction.update_variances(self.evaluation):
            self.evaluation = posterior.evaluate_likelihood(parameter_vector, select_rules=True)
            self.approximation.update_hessian(self.evaluation)
        elif (
            self._compute_scaled_norm(step) >= self._scaled_norm_tolerance
            or self.iteration_count == 1
            or self._sd_updater.is_deferred
        ):
            self._take_step(self._limit_step(step), log_posterior, gradient)
        elif total_step_norm < self._scaled_norm_tolerance:
            return not self._refresh_covariance()
        return False

    @property
    def _refresh_distance(self) -> float:
        """The distance, in logits, beyond which the Hessian and the quadrature rules are stale."""
        return _INITIAL_REFRESH_DISTANCE * _REFRESH_GROWTH_FACTOR**self.iteration_count

    @property
    def _scaled_norm_tolerance(self) -> float:
        """The tolerance of `_compute_scaled_norm`. It increases with the rating and iteration counts, up to 1.

        A tight tolerance is affordable for small data, whose passes are fast.
        """
        size_tolerance = math.sqrt(len(self.model_data.metadata) / _LARGE_RATING_COUNT)
        iteration_tolerance = _REFRESH_GROWTH_FACTOR ** (2 * self.iteration_count) / 100
        return min(max(size_tolerance, iteration_tolerance), 1)

    def _compute_initial_vector(self) -> np.ndarray:
        """Return the initial parameter vector. An estimated SD of locations starts at their sample SD."""
        layout = self.model_data.layout
        parameters = self.posterior.likelihood.initialize_parameters()
        sample_sds = [
            layout.get_term_view(term, parameters).std() if term.is_sd_estimated and term.role == "location" else 0
            for term in layout.terms
        ]
        log_sd = np.where(sample_sds, np.log(np.maximum(sample_sds, _MIN_INITIAL_SD)), self.posterior.prior.log_sd)
        return self._optimize_translations(np.append(parameters[layout.structural_slice], log_sd))

    def _refresh_covariance(self) -> bool:
        """Make the covariance accurate enough for standard errors, and return whether that changed it."""
        if self.posterior.likelihood.enable_hessian_correction():
            self._history.clear()
            self.approximation.update_hessian(self.evaluation)
            return True
        if self.approximation.update_hessian_if_stale(self.evaluation, _FINAL_REFRESH_DISTANCE):
            return True
        return self.approximation.update_prior_if_stale(self.evaluation, _FINAL_REFRESH_DISTANCE)

    def _compute_scaled_norm(self, step: np.ndarray) -> float:
        """Return the maximum of |step| / max(relative tolerance * standard error, absolute tolerance)."""
        posterior = self.posterior
        log_sd_errors = posterior.compute_log_sd_errors(self.evaluation)
        standard_errors = np.append(posterior.covariance.conditional_sd, log_sd_errors)
        person_sd = math.exp(self.evaluation.parameter_vector[posterior.ability_log_sd_index])
        absolute_tolerance = _ABSOLUTE_TOLERANCE * max(person_sd / 2, 1)
        return (np.abs(step) / np.maximum(_RELATIVE_TOLERANCE * standard_errors, absolute_tolerance)).max()

    def _compute_direction(self, gradient: np.ndarray) -> np.ndarray:
        """Return the L-BFGS direction under the current prior SDs, plus the optimal translations."""
        parameter_vector = self.evaluation.parameter_vector
        prior_precision = self.posterior.compute_prior_precision(parameter_vector)
        history = ((s, likelihood_y + prior_precision.multiply(s)) for s, likelihood_y in self._history)
        apply_preconditioner = partial(self.posterior.compute_newton_step, self.evaluation)
        direction = compute_lbfgs_direction(gradient, history, apply_preconditioner)
        return self._optimize_translations(parameter_vector + direction) - parameter_vector

    def _limit_step(self, step: np.ndarray) -> np.ndarray:
        """Return `step` shortened to the maximum step sizes.

        The dense parameters are correlated, so they share one factor. Each other element may be shortened further.
        """
        structural_count = self.posterior.structural_value_count
        covariance = self.posterior.covariance
        limit_ratios = np.abs(self.model_data.parameterization.constrain(step[:structural_count])) / self._max_steps
        dense_ratio = limit_ratios[: len(covariance.dense_factor)].max(initial=1)
        log_sd_ratio = np.abs(step[structural_count:]).max() / _MAX_LOG_STEP
        shared_divisor = max(dense_ratio, log_sd_ratio)

        step = step / shared_divisor
        for block in covariance.diagonal_blocks:
            element_ratios = block.get_view(limit_ratios).max(axis=1, keepdims=True)
            block.get_view(step)[:] /= np.maximum(element_ratios / shared_divisor, 1)
        return step

    def _optimize_translations(self, parameter_vector: np.ndarray) -> np.ndarray:
        """Maximize the prior along the likelihood's translation invariances, in place, and return the vector."""
        precision_by_term = np.exp(-2 * parameter_vector[self.posterior.structural_value_count :])
        translate_parameter_sets(
            self._kernel_prior, self._translation_sets, precision_by_term, np.uint64(0), 0.0, parameter_vector
        )
        return parameter_vector

    def _take_step(self, step: np.ndarray, log_posterior: float, gradient: np.ndarray) -> None:
        """Update `evaluation` by a line search along `step`, and update the L-BFGS history."""
        posterior = self.posterior
        is_long_step = posterior.compute_step_norm(step) > self._refresh_distance

        def evaluate_objective(position: np.ndarray) -> Iterate:
            position = self._optimize_translations(position)
            self.evaluation = posterior.evaluate_likelihood(position, select_rules=is_long_step)
            return Iterate(position, *posterior.compute_log_density_and_gradient(self.evaluation))

        start = Iterate(self.evaluation.parameter_vector, log_posterior, gradient)
        end = run_line_search(
            evaluate_objective,
            start,
            step,
            min_increase=0.0,
            max_decrease=_RELATIVE_QUADRATURE_ERROR * abs(log_posterior),
            max_evaluation_count=_MAX_LINE_SEARCH_EVALUATIONS,
        )
        if is_long_step:
            self._history.clear()
        displacement = end.position - start.position
        prior_precision = posterior.compute_prior_precision(start.position)
        self._history.append((displacement, gradient - end.gradient - prior_precision.multiply(displacement)))
