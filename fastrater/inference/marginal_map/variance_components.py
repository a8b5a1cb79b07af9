"""Estimation of a term's prior SD, with its parameters integrated out by Laplace's method (MacKay 1992).

Integrating out a parameter with data precision w, under a prior SD `sd`, subtracts log(1 + w sd^2) / 2 from the log
posterior. Without that penalty the mode is at sd = 0. Since w grows with the square of the mean slope (in general,
with the terms of the role's `scale_role`), the penalty shrinks that slope too. Where persons are nested in the
elements, w is limited by the abilities' SD instead.
"""

import numpy as np

from fastrater.inference.marginal_map.likelihood import MarginalEvaluation
from fastrater.model.data import ModelData

_MIN_LOG_SD = np.log(0.02)  # below it, a term's effect is negligible
_MAX_LOG_SD_STEP = 0.7
_GRID_POINT_COUNT = 200


class StepDamper:
    """Scales a sequence of steps by a gain of at most 1, which decreases while they oscillate."""

    def __init__(self) -> None:
        self._gain = 1.0
        self._previous_step = 0.0

    def __call__(self, step: float) -> float:
        """Update the gain, and return the damped step."""
        is_oscillating = step * self._previous_step < 0 and abs(step) > abs(self._previous_step) / 2
        self._gain = min(self._gain * (0.5 if is_oscillating else 1.3), 1)
        self._previous_step = step
        return self._gain * step


class VarianceComponent:
    """A term whose parameters are integrated out, each as if it were independent of the others.

    Attributes:
        parameter_indices: the indices of the term's free parameters in a parameter vector.
        log_sd_index: the index of its log SD.
        mean_log_slope_weights: its dot product with a parameter vector is the mean log slope, or the analogous
            mean for the term's `scale_role`.
        log_precision_gradient: the gradient of log(w) / 2 with respect to the parameter vector.
    """

    def __init__(self, model_data: ModelData, term_index: int, ability_log_sd_index: int) -> None:
        layout = model_data.layout
        prior = model_data.parameterization.prior
        self.term = layout.terms[term_index]
        self.parameter_indices = prior.find_free_parameters(self.term)
        self.log_sd_index = layout.structural_value_count + term_index
        self.damp_step = StepDamper()  # the mode is only predicted, and a weakly determined SD amplifies the error
        self._ability_log_sd_index = ability_log_sd_index
        self._person_count = layout.latent_block.element_count
        self._prior_mean = prior.mean[self.parameter_indices]
        self._prior_log_sd = prior.log_sd[term_index]

        properties = self.term.role_properties
        self.mean_log_slope_weights = np.zeros(layout.structural_value_count + len(layout.terms))
        for term in layout.terms:
            if term.role == properties.scale_role:
                proportions = model_data.compute_weight_proportions(layout.block_by_term[term])
                layout.get_term_view(term, self.mean_log_slope_weights)[:, 0] = properties.scale_exponent * proportions

    def update_data_precision(
        self, marginal_precision: np.ndarray, conditional_precision: np.ndarray, hessian_evaluation: MarginalEvaluation
    ) -> None:
        """Store w, and the gradient by which it is extrapolated from `hessian_evaluation`.

        Args:
            marginal_precision: [structural parameter], the data precision with the other parameters integrated out.
            conditional_precision: [structural parameter], the data precision given the other parameters.
        """
        parameter_vector = hessian_evaluation.parameter_vector
        self._data_precision = marginal_precision[self.parameter_indices]
        ability_sd_elasticity = 0.0  # -d log(w) / d log(ability variance)
        if self.term.role == "location":
            information = hessian_evaluation.ability_sums.information
            prior_precision = self._person_count * np.exp(-2 * parameter_vector[self._ability_log_sd_index])
            relative_loss = information / max(conditional_precision[self.parameter_indices].sum(), 1e-30) - 1
            elasticity = relative_loss * prior_precision / (information + prior_precision)
            ability_sd_elasticity = float(np.clip(elasticity, 0, 1))
        self.log_precision_gradient = (1 - ability_sd_elasticity) * self.mean_log_slope_weights
        self.log_precision_gradient[self._ability_log_sd_index] = -ability_sd_elasticity
        self._log_scale_at_hessian_update = self.log_precision_gradient @ parameter_vector

    def compute_data_weights(self, parameter_vector: np.ndarray) -> np.ndarray:
        """Return w sd^2 / (1 + w sd^2) for each of the term's parameters: 1 minus its shrinkage factor.

        Their sum is the effective number of parameters. w is extrapolated log-linearly from the last Hessian update.
        """
        log_sd = parameter_vector[self.log_sd_index]
        log_scale = self.log_precision_gradient @ parameter_vector
        precision_ratio = self._data_precision * np.exp(2 * (log_sd + log_scale - self._log_scale_at_hessian_update))
        return precision_ratio / (1 + precision_ratio)

    def is_at_min_sd(self, parameter_vector: np.ndarray) -> bool:
        """Return whether the term's SD is at its lower bound."""
        return parameter_vector[self.log_sd_index] < _MIN_LOG_SD + 1e-6

    def compute_log_sd_gradient(self, parameter_vector: np.ndarray) -> float:
        """Return the log posterior's derivative with respect to the term's log SD."""
        return float(self._predict_log_sd_gradients(parameter_vector, parameter_vector, np.zeros(1))[0])

    def compute_log_sd_step(self, parameter_vector: np.ndarray, mode: np.ndarray) -> float:
        """Return the bounded step to the nearest maximum in the log SD. `mode` is the mode under the current SD."""
        grids = np.linspace(0, _MAX_LOG_SD_STEP, _GRID_POINT_COUNT) * [[1], [-1]]
        gradients_above, gradients_below = self._predict_log_sd_gradients(parameter_vector, mode, grids)
        steps, derivatives = (grids[0], gradients_above) if gradients_above[0] > 0 else (grids[1], -gradients_below)
        step_to_root = float(np.interp(0, -np.minimum.accumulate(derivatives), steps))
        return max(step_to_root, min(_MIN_LOG_SD - parameter_vector[self.log_sd_index], 0))

    def _predict_log_sd_gradients(
        self, parameter_vector: np.ndarray, mode: np.ndarray, log_sd_steps: np.ndarray
    ) -> np.ndarray:
        """Return the derivative after each step, with `mode` rescaled as if all data weights were equal."""
        data_weights = self.compute_data_weights(parameter_vector)
        log_sd = parameter_vector[self.log_sd_index]
        effective_count = data_weights.sum()
        sum_of_squares = np.sum((mode[self.parameter_indices] - self._prior_mean) ** 2) * np.exp(-2 * log_sd)
        typical_weight = data_weights @ data_weights / max(effective_count, 1e-30)
        shrinkage_ratio = 1 / (1 + typical_weight * np.expm1(2 * log_sd_steps))
        gradients = np.exp(2 * log_sd_steps) * shrinkage_ratio * (sum_of_squares * shrinkage_ratio - effective_count)
        return gradients - (log_sd + log_sd_steps - self._prior_log_sd)
