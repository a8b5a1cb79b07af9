"""The entry point of the marginal MAP estimator, and the standard errors at the mode."""

import numpy as np

from fastrater.inference.marginal_map.likelihood import NEGLIGIBLE_VARIANCE_PROPORTION, MarginalLikelihood
from fastrater.inference.marginal_map.optimizer import MarginalMapOptimizer
from fastrater.inference.result import ITERATION_LIMIT_MESSAGE, EstimationResult, build_normal_estimate
from fastrater.model.data import ModelData
from fastrater.model.terms import Term
from fastrater.model.transforms import apply_identification, get_included_intercept, transform_to_natural_scale
from fastrater.parallel import use_single_threaded_blas
from fastrater.progress import show_progress

MAX_ITERATION_COUNT = 300


def estimate_marginal_map(
    model_data: ModelData, flat_priors: bool, likelihood: MarginalLikelihood | None = None
) -> EstimationResult:
    """Maximize the marginal posterior, and return the estimates with standard errors from the Laplace approximation.

    Args:
        flat_priors: whether to maximize the marginal likelihood alone.
        likelihood: replaces the standard family's evaluator.
    """
    result = EstimationResult()
    likelihood = likelihood or MarginalLikelihood(model_data)
    if flat_priors:  # users then compare the log-likelihood with that of other programs
        likelihood.increase_quadrature_order()

    with use_single_threaded_blas(), show_progress("Estimating", None) as report_progress:
        with result.time_stage("search"):
            optimizer = MarginalMapOptimizer(likelihood, flat_priors)
            while not result.converged and optimizer.iteration_count < MAX_ITERATION_COUNT:
                result.converged = optimizer.run_iteration()
                result.sweep_count = optimizer.iteration_count
                report_progress(result.sweep_count)
        with result.time_stage("errors"):
            result.estimates = _compute_estimates(optimizer)
            uncorrected = optimizer.variance_correction.evaluate_uncorrected(optimizer.evaluation)
            result.log_likelihood = uncorrected.log_likelihood

    message = f"{result.sweep_count} iterations; marginal log-likelihood {result.log_likelihood:,.2f}."
    result.convergence_message = message if result.converged else f"{message} {ITERATION_LIMIT_MESSAGE}"
    return result


def _compute_estimates(optimizer: MarginalMapOptimizer) -> dict[str, np.ndarray]:
    """Return the estimates [..., column] of every term and every estimated prior SD."""
    layout = optimizer.model_data.layout
    posterior = optimizer.posterior
    parameter_vector = optimizer.evaluation.parameter_vector
    ability_mean, ability_variance = posterior.likelihood.get_ability_moments()
    values = np.append(posterior.parameterization.constrain(parameter_vector[layout.structural_slice]), ability_mean)
    values_by_term = apply_identification(layout, values)
    variance_by_term = _compute_variances(optimizer, ability_variance)

    estimates = {}
    for term, term_values in values_by_term.items():
        measure = transform_to_natural_scale(layout, term, term_values)
        standard_error = np.where(np.isnan(measure), np.nan, np.sqrt(variance_by_term[term]).reshape(measure.shape))
        estimates[term.name] = build_normal_estimate(measure, standard_error, term.is_logarithmic)

    log_sd = parameter_vector[layout.structural_value_count :]
    log_sd_errors = posterior.compute_log_sd_errors(optimizer.evaluation)
    for index, term in enumerate(layout.terms):
        if term.is_sd_estimated:
            prior_sd = np.exp(log_sd[[index]])
            estimates[f"{term.name}_sd"] = build_normal_estimate(prior_sd, log_sd_errors[[index]], logarithmic=True)
    return estimates


def _compute_variances(optimizer: MarginalMapOptimizer, ability_variance: np.ndarray) -> dict[Term, np.ndarray]:
    """Return the posterior variance [element, slot] of each term's identified values."""
    model_data = optimizer.model_data
    layout = model_data.layout
    parameterization = model_data.parameterization
    covariance = optimizer.posterior.covariance
    dense_block_count = optimizer.approximation.dense_block_count

    # The dense values' covariance is factor.T @ factor. Identification is linear, so it applies to each row.
    factor = parameterization.constrain(covariance.dense_factor.T.copy())
    factor_by_term = apply_identification(layout, factor)
    variance_by_term = {term: np.einsum("des,des->es", rows, rows) for term, rows in factor_by_term.items()}

    value_variance = np.zeros(len(layout))  # what the dense covariance omits
    flat_blocks = [np.zeros(block.element_count * block.width**2) for block in layout.blocks[:dense_block_count]]
    for block, parameter_covariance in covariance.diagonal_blocks.items():
        matrices = parameter_covariance.copy()
        if block.width > 1:
            for elements, basis in parameterization.iterate_bases(block):
                matrices[elements] = basis @ matrices[elements] @ basis.T
        block.get_view(value_variance)[:] = np.diagonal(matrices, axis1=1, axis2=2)
        flat_blocks.append(matrices.ravel())

    total_ability_variance = layout.get_term_view(layout.ability_term, value_variance)[:, 0]
    total_ability_variance += ability_variance
    # These two ratios approximate the propagated variance, as a proportion of an ability's variance.
    max_dense_variance = max((variance.max() for variance in variance_by_term.values()), default=0)
    dense_proportion = max_dense_variance / np.quantile(ability_variance, 0.05)
    diagonal_value_count = sum(block.element_count * block.width for block in covariance.diagonal_blocks)
    diagonal_proportion = diagonal_value_count / len(model_data.metadata)
    if max(dense_proportion, diagonal_proportion) > NEGLIGIBLE_VARIANCE_PROPORTION:
        origin_term = layout.get_intercept_term("location")
        origin_covariance = factor_by_term[origin_term][:, 0, 0] @ factor if origin_term else np.zeros(len(factor))
        total_ability_variance += optimizer.posterior.likelihood.compute_propagated_variance(
            dense_block_count, factor.T @ factor, np.concatenate([[], *flat_blocks]), origin_covariance
        )
    _add_between_subset_variance(optimizer, value_variance)

    for term in layout.terms:
        intercept_variance = 0.0 if term in factor_by_term else get_included_intercept(layout, term, variance_by_term)
        variance = variance_by_term.get(term, 0.0) + layout.get_term_view(term, value_variance) + intercept_variance
        variance_by_term[term] = np.maximum(variance, 0)
    return variance_by_term


def _add_between_subset_variance(optimizer: MarginalMapOptimizer, value_variance: np.ndarray) -> None:
    """Add the variance of each disconnected subset's translation to its members' `value_variance`, in place.

    Only the priors determine such a translation, and per-element diagonal blocks cannot represent it.
    """
    layout = optimizer.model_data.layout
    posterior = optimizer.posterior
    log_sd = optimizer.evaluation.parameter_vector[layout.structural_value_count :]
    for invariance in optimizer.translation_invariances:
        has_diagonal_blocks = any(
            layout.block_by_term[term] in posterior.covariance.diagonal_blocks for term in invariance.terms
        )
        if invariance.terms[0].role == "location" and invariance.subset_count > 1 and has_diagonal_blocks:
            is_in_free_set = invariance.free_sets >= 0
            parameter_indices = invariance.parameter_indices[is_in_free_set]
            set_indices = invariance.free_sets[is_in_free_set]
            prior_precision = posterior.prior.compute_precision(log_sd, parameter_indices).diagonal
            set_precision = np.bincount(set_indices, prior_precision)
            # The diagonal block of a set's only structural parameter already includes this variance.
            structural_counts = np.bincount(set_indices, parameter_indices < layout.structural_value_count)
            value_variance[parameter_indices] += (structural_counts[set_indices] > 1) / set_precision[set_indices]
