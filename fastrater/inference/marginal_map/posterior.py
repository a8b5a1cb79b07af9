"""The objective of the marginal MAP estimator, and its Laplace approximation.

    log posterior = marginal log-likelihood + log prior - sum of log(1 + w sd^2) / 2

The sum is over the parameters of the variance components: see `variance_components`.
"""

import numpy as np

from fastrater.inference.marginal_map.curvature import InformationMatrix, LaplaceCovariance, count_dense_blocks
from fastrater.inference.marginal_map.likelihood import MarginalEvaluation, MarginalLikelihood, compute_root_mean_square
from fastrater.inference.marginal_map.variance_components import VarianceComponent
from fastrater.model.prior import PriorPrecision
from fastrater.model.terms import Term


class MarginalPosterior:
    """The log posterior of a parameter vector, with the abilities integrated out.

    Attributes:
        free_mask: the entries of a parameter vector that L-BFGS optimizes: the free structural parameters, and the
            abilities' log SD if it is estimated. `VarianceComponentUpdater` updates the other log SDs.
        ability_log_sd_index: the index of the abilities' log SD in a parameter vector.
        covariance: of the structural parameters, set by `update_covariance`.
    """

    def __init__(self, likelihood: MarginalLikelihood, flat_priors: bool) -> None:
        model_data = likelihood.model_data
        layout = model_data.layout
        self.likelihood = likelihood
        self.parameterization = model_data.parameterization
        self.prior = self.parameterization.prior
        self.structural_value_count = layout.structural_value_count
        self.ability_log_sd_index = self.structural_value_count + layout.terms.index(layout.ability_term)
        self.free_mask = np.append(
            self.parameterization.free_mask[layout.structural_slice],
            [term.is_sd_estimated and term.is_ability for term in layout.terms],
        )
        self._prior_mean = np.append(self.prior.mean[layout.structural_slice], self.prior.log_sd)
        self._log_sd_prior_precision = 0.0 if flat_priors else 1.0

        # Where the data precision w varies, log(1 + w sd^2) varies even under a fixed prior SD.
        has_slopes = any(term.role == "slope" for term in layout.terms)
        self.variance_components = [
            VarianceComponent(model_data, term_index, self.ability_log_sd_index)
            for term_index, term in enumerate(layout.terms)
            if term not in layout.latent_block.terms
            and (term.is_sd_estimated or (not flat_priors and _has_variable_precision(term, has_slopes)))
        ]

    def evaluate_likelihood(self, parameter_vector: np.ndarray, select_rules: bool) -> MarginalEvaluation:
        """Evaluate the marginal likelihood at `parameter_vector`, in one pass over the ratings."""
        values = self.parameterization.constrain(parameter_vector[: self.structural_value_count])
        person_sd = float(np.exp(parameter_vector[self.ability_log_sd_index]))
        log_likelihood, value_gradient = self.likelihood.evaluate_likelihood(values, person_sd, select_rules)
        ability_sums = self.likelihood.compute_ability_sums()

        gradient = np.zeros(len(parameter_vector))
        gradient[: self.structural_value_count] = self.parameterization.unconstrain_gradient(value_gradient)
        gradient[self.ability_log_sd_index] = ability_sums.log_sd_gradient
        return MarginalEvaluation(parameter_vector, log_likelihood, gradient, ability_sums)

    def update_covariance(
        self, information: InformationMatrix, hessian_evaluation: MarginalEvaluation, parameter_vector: np.ndarray
    ) -> None:
        """Recompute `covariance` and the variance components' data precisions.

        Args:
            information: computed at `hessian_evaluation`.
            parameter_vector: supplies the log prior SDs.
        """
        prior_precision = self.compute_prior_precision(parameter_vector).diagonal[: self.structural_value_count]
        self._covariance_prior_precision = prior_precision
        free_mask = self.free_mask[: self.structural_value_count]
        self.covariance = LaplaceCovariance(information, np.where(free_mask, prior_precision, np.inf))

        marginal_precision = np.maximum(1 / np.maximum(self.covariance.variance, 1e-300) - prior_precision, 0)
        for component in self.variance_components:
            conditional_precision = self.covariance.conditional_sd**-2 - prior_precision
            component.update_data_precision(marginal_precision, conditional_precision, hessian_evaluation)

    def compute_prior_precision(self, parameter_vector: np.ndarray) -> PriorPrecision:
        """Return the prior precision of the structural parameters and the log SDs, at this vector's log SDs."""
        log_sd = parameter_vector[self.structural_value_count :]
        precision = self.prior.compute_precision(log_sd, self.parameterization.layout.structural_slice)
        return precision.append_diagonal(self._log_sd_prior_precision * self.free_mask[self.structural_value_count :])

    def compute_log_density_and_gradient(self, evaluation: MarginalEvaluation) -> tuple[float, np.ndarray]:
        """Return the log posterior, up to a constant, and its gradient, which is 0 outside `free_mask`."""
        parameter_vector = evaluation.parameter_vector
        deviation = parameter_vector - self._prior_mean
        negative_prior_gradient = self.compute_prior_precision(parameter_vector).multiply(deviation)
        log_density = evaluation.log_likelihood - 0.5 * negative_prior_gradient @ deviation
        gradient = evaluation.gradient - negative_prior_gradient
        for component in self.variance_components:
            if component.log_precision_gradient.any():
                data_weights = component.compute_data_weights(parameter_vector)
                log_density += 0.5 * np.log(np.maximum(1 - data_weights, 1e-300)).sum()
                gradient -= data_weights.sum() * component.log_precision_gradient
        return log_density, gradient * self.free_mask

    def compute_newton_step(self, evaluation: MarginalEvaluation, gradient: np.ndarray) -> np.ndarray:
        """Return the approximate inverse Hessian times `gradient`.

        The covariance is rescaled diagonally for the change in prior precision since `update_covariance`, to which
        weakly determined parameters are sensitive.
        """
        structural = slice(self.structural_value_count)
        prior_precision = self.compute_prior_precision(evaluation.parameter_vector).diagonal[structural]
        precision_change = prior_precision - self._covariance_prior_precision
        scale = (1 + precision_change * self.covariance.conditional_sd**2) ** -0.5
        log_sd_precision = 1 + 2 * evaluation.ability_sums.squared_data_weight_sum

        step = np.zeros(len(gradient))
        step[structural] = scale * self.covariance.multiply(scale * gradient[structural])
        step[self.ability_log_sd_index] = gradient[self.ability_log_sd_index] / log_sd_precision
        return step * self.free_mask

    def compute_step_norm(self, step: np.ndarray) -> float:
        """Return max(each block's root mean square change in logits, |change in the abilities' log SD| / 2)."""
        value_step = self.parameterization.constrain(step[: self.structural_value_count])
        blocks = self.parameterization.layout.structural_blocks
        block_norms = [compute_root_mean_square(block.get_view(value_step)) for block in blocks]
        return max([abs(step[self.ability_log_sd_index]) / 2, *block_norms])

    def compute_log_sd_errors(self, evaluation: MarginalEvaluation) -> np.ndarray:
        """Return the standard error [term] of each log SD: 1 / sqrt(1 + 2 * sum of squared data weights)."""
        squared_weight_sums = np.zeros(len(self.free_mask))
        for component in self.variance_components:
            data_weights = component.compute_data_weights(evaluation.parameter_vector)
            squared_weight_sums[component.log_sd_index] = np.sum(data_weights**2)
        squared_weight_sums[self.ability_log_sd_index] = evaluation.ability_sums.squared_data_weight_sum
        return (1 + 2 * squared_weight_sums[self.structural_value_count :]) ** -0.5


class LaplaceApproximation:
    """Updates a posterior's covariance only when it is stale, since each Hessian costs a pass over the ratings.

    Every `evaluation` that is passed to it must be the likelihood's most recent one.

    Args:
        subsample: whether the first Hessian may be subsampled. That saves time only if some block is not dense.
    """

    def __init__(self, posterior: MarginalPosterior, evaluation: MarginalEvaluation, subsample: bool) -> None:
        model_data = posterior.likelihood.model_data
        self._posterior = posterior
        self.dense_block_count = count_dense_blocks(model_data)
        has_diagonal_blocks = self.dense_block_count < len(model_data.layout.structural_blocks)
        self.update_hessian(evaluation, subsample and has_diagonal_blocks)

    def update_hessian(self, evaluation: MarginalEvaluation, subsample: bool = False) -> None:
        """Recompute the information and the covariance."""
        self._information = InformationMatrix(self._posterior.likelihood, self.dense_block_count, subsample)
        self._hessian_evaluation = evaluation
        self._update_covariance(evaluation)

    def update_hessian_if_stale(self, evaluation: MarginalEvaluation, max_distance: float) -> bool:
        """Update the Hessian if the parameters changed by more than `max_distance` logits. Return True if updated."""
        displacement = evaluation.parameter_vector - self._hessian_evaluation.parameter_vector
        is_stale = self._posterior.compute_step_norm(displacement) > max_distance
        if is_stale:
            self.update_hessian(evaluation)
        return is_stale

    def update_prior_if_stale(self, evaluation: MarginalEvaluation, max_log_sd_change: float) -> bool:
        """Update the covariance if a log SD changed by more than `max_log_sd_change`. Return True if updated.

        The stored information is reused, so this needs no pass over the ratings.
        """
        change = np.abs(evaluation.parameter_vector - self._covariance_parameter_vector)
        is_stale = bool(change[self._posterior.structural_value_count :].max() > max_log_sd_change)
        if is_stale:
            self._update_covariance(evaluation)
        return is_stale

    def _update_covariance(self, evaluation: MarginalEvaluation) -> None:
        self._covariance_parameter_vector = evaluation.parameter_vector
        self._posterior.update_covariance(self._information, self._hessian_evaluation, evaluation.parameter_vector)


def _has_variable_precision(term: Term, has_slopes: bool) -> bool:
    """Return whether other parameters can rescale the likelihood's precision for this term."""
    properties = term.role_properties
    return (has_slopes and bool(term.facets)) or (properties.is_auxiliary and properties.scale_role is not None)
