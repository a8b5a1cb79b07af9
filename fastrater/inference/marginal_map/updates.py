"""The updates that alternate with L-BFGS steps: of the prior SDs, the overall scale, and the location variances."""

from dataclasses import replace

import numpy as np

from fastrater.inference.marginal_map.likelihood import MarginalEvaluation, compute_root_mean_square
from fastrater.inference.marginal_map.posterior import MarginalPosterior
from fastrater.inference.marginal_map.variance_components import StepDamper, VarianceComponent

# Prior SDs are updated only within max(initial / iteration^2, minimum) logits of the mode.
_INITIAL_MODE_TOLERANCE = 50
_MIN_MODE_TOLERANCE = 0.005

_MIN_EFFECTIVE_LOCATIONS_PER_RATING = 0.01  # with fewer, the location variance correction is negligible
_MIN_RELATIVE_COUNT_CHANGE = 0.02  # of the effective number of locations, for the correction to be recomputed
_MAX_LOCATION_VARIANCE = 1.0  # squared logits
_MAX_CORRECTION_UPDATE_COUNT = 10


class VarianceComponentUpdater:
    """Updates the estimated prior SDs of the structural terms between L-BFGS steps.

    Optimizing them jointly with the parameters is ill-conditioned: the mode of a weakly determined term grows with the
    square of its SD, so the posterior has a narrow, curved ridge.

    Attributes:
        proposed_step: the last undamped step, as a parameter vector.
        is_deferred: whether that step was skipped.
    """

    def __init__(self, posterior: MarginalPosterior) -> None:
        self.variance_components = [
            component for component in posterior.variance_components if component.term.is_sd_estimated
        ]
        self.proposed_step = np.zeros(len(posterior.free_mask))
        self.is_deferred = False
        self._posterior = posterior
        self._has_started = False

    def update_log_sds(
        self, evaluation: MarginalEvaluation, step_to_mode: np.ndarray, iteration_count: int
    ) -> MarginalEvaluation:
        """Return `evaluation` with updated log SDs.

        The SDs are estimated from the parameters' mode, so the update is deferred while `step_to_mode` is long:
        at first relative to each SD, and then relative to a tolerance that decreases with `iteration_count`.
        """
        parameter_vector = evaluation.parameter_vector
        self._has_started |= all(
            3 * compute_root_mean_square(step_to_mode[component.parameter_indices])
            < np.exp(parameter_vector[component.log_sd_index])
            for component in self.variance_components
        )
        tolerance = max(_INITIAL_MODE_TOLERANCE / iteration_count**2, _MIN_MODE_TOLERANCE)
        self.is_deferred = not self._has_started or self._posterior.compute_step_norm(step_to_mode) > tolerance

        updated_vector = parameter_vector.copy()
        for component in self.variance_components:
            index = component.log_sd_index
            self.proposed_step[index] = component.compute_log_sd_step(parameter_vector, parameter_vector + step_to_mode)
            if not self.is_deferred:
                updated_vector[index] += component.damp_step(self.proposed_step[index])
        return replace(evaluation, parameter_vector=updated_vector)


class ScaleStep:
    """A Newton step along the scale invariance of a model with a free common slope, as in parameter expansion.

    Multiplying the locations, thresholds and their SDs by exp(log_scale), and dividing the common slope by it, changes
    the likelihood only through the abilities' prior. Steps at fixed SDs converge slowly in that direction.
    """

    def __init__(self, posterior: MarginalPosterior) -> None:
        model_data = posterior.likelihood.model_data
        layout = model_data.layout
        self._posterior = posterior
        self._damp_step = StepDamper()
        self._scale_exponents = np.zeros(len(posterior.free_mask))  # 1 where an entry is multiplied by the scale
        self._shift_direction = np.zeros(len(posterior.free_mask))  # -1 at the common log slope
        self._components: list[VarianceComponent] = []

        slope_intercept = layout.get_intercept_term("slope")
        if slope_intercept and not model_data.anchors:
            self._components = [
                component
                for component in posterior.variance_components
                if component.term.is_sd_estimated and component.term.role != "slope"
            ]
            is_scaled = np.array([term.role != "slope" for term in layout.terms])
            structural = layout.structural_slice
            self._scale_exponents[structural] = posterior.prior.expand_term_values(is_scaled, structural)
            layout.get_term_view(slope_intercept, self._shift_direction)[:] = -1

    def compute_log_scale(self, evaluation: MarginalEvaluation, gradient: np.ndarray) -> float:
        """Return the Newton step in the log scale, or 0 if no SD can scale. `gradient` is the log posterior's."""
        parameter_vector = evaluation.parameter_vector
        components = self._find_scalable_components(parameter_vector)
        if not components:
            return 0.0
        direction = self._scale_exponents * parameter_vector
        log_sd_derivative = sum(component.compute_log_sd_gradient(parameter_vector) for component in components)
        derivative = gradient @ (direction + self._shift_direction) + log_sd_derivative

        # A prior whose SD scales with its parameters adds no curvature.
        for component in self._components:
            direction[component.parameter_indices] = 0
        prior_precision = self._posterior.compute_prior_precision(parameter_vector)
        fixed_prior_curvature = 2 * float(prior_precision.compute_quadratic_form(direction))
        ability_curvature = 2 * evaluation.ability_sums.squared_data_weight_sum
        return derivative / (ability_curvature + fixed_prior_curvature + len(components) + 1)

    def apply_log_scale(self, parameter_vector: np.ndarray, log_scale: float) -> np.ndarray:
        """Return a new parameter vector, rescaled by the damped `log_scale`."""
        log_scale = self._damp_step(log_scale)
        log_sd_indices = [component.log_sd_index for component in self._find_scalable_components(parameter_vector)]
        rescaled = parameter_vector * np.exp(log_scale * self._scale_exponents) + log_scale * self._shift_direction
        rescaled[log_sd_indices] += log_scale
        return rescaled

    def _find_scalable_components(self, parameter_vector: np.ndarray) -> list[VarianceComponent]:
        return [component for component in self._components if not component.is_at_min_sd(parameter_vector)]


class LocationVarianceCorrection:
    """Makes the likelihood average over the posterior variance of the variance components' locations, at +-1 SD.

    With the locations at their modes, raters with ten ratings each would shrink the whole scale by a tenth.
    """

    def __init__(self, posterior: MarginalPosterior) -> None:
        self._posterior = posterior
        self._likelihood = posterior.likelihood
        self._effective_location_count = 0.0  # at the last update
        self._remaining_update_count = (
            _MAX_CORRECTION_UPDATE_COUNT if self._likelihood.supports_location_variance else 0
        )

    def update_variances(self, evaluation: MarginalEvaluation) -> bool:
        """Recompute the likelihood's `location_variance`, unless the change is negligible. Return whether it is new."""
        layout = self._likelihood.model_data.layout
        rating_count = len(self._likelihood.model_data.metadata)
        parameter_vector = evaluation.parameter_vector
        weights_by_component = {
            component: component.compute_data_weights(parameter_vector)
            for component in self._posterior.variance_components
            if component.term.role == "location"
        }
        effective_count = sum(data_weights.sum() for data_weights in weights_by_component.values())
        if (
            not self._remaining_update_count
            or effective_count < _MIN_EFFECTIVE_LOCATIONS_PER_RATING * rating_count
            or abs(1 - self._effective_location_count / effective_count) < _MIN_RELATIVE_COUNT_CHANGE
        ):
            return False

        # variance = data weight / (information per rating * the element's rating count), with the term's sign.
        variance = np.zeros(self._posterior.structural_value_count, np.float32)
        for component, data_weights in weights_by_component.items():
            term = component.term
            inverse_squared_slope = np.exp(-2 * component.mean_log_slope_weights @ parameter_vector)
            information_per_rating = evaluation.ability_sums.information / rating_count * inverse_squared_slope
            variance[component.parameter_indices] = term.sign * data_weights / information_per_rating
            element_rating_counts = layout.block_by_term[term].elements.category_counts.sum(axis=1)
            layout.get_term_view(term, variance)[:, 0] /= np.maximum(element_rating_counts, 1)
        self._likelihood.location_variance = np.clip(variance, -_MAX_LOCATION_VARIANCE, _MAX_LOCATION_VARIANCE)
        self._effective_location_count = effective_count
        self._remaining_update_count -= 1
        return True

    def evaluate_uncorrected(self, evaluation: MarginalEvaluation) -> MarginalEvaluation:
        """Remove the correction, and return the evaluation without it. Call this only after the optimization."""
        if not self._effective_location_count:
            return evaluation
        self._likelihood.location_variance = self._likelihood.location_variance[:0]
        return self._posterior.evaluate_likelihood(evaluation.parameter_vector, select_rules=False)
