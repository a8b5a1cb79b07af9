"""Searches for the posterior mode in standardized units, from which the estimators start.

The raters' errors explain part of the ratings' noise, so the ideal categories follow the abilities closely, and the
abilities' SD can exceed 7 logits. The thresholds scale with that SD along a curved ridge, on which Newton steps
converge slowly. With logits divided by the SD the ridge is straight, and L-BFGS-B (Byrd, Lu, Nocedal and Zhu 1995)
converges quickly. Each estimator searches its own approximation of the posterior.

This module imports SciPy's optimizers, which is slow, so import it only when a search is needed.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from scipy.optimize import minimize

from fastrater.families.hrm.performances import get_logit_term_mask
from fastrater.model.data import ModelData
from fastrater_kernels.hrm.collapsed import MAX_OFFSET_LOGITS, NODE_SPACING

if TYPE_CHECKING:  # neither estimator should load the other's kernels
    from fastrater.families.hrm.collapsed import CollapsedPosterior
    from fastrater.inference.marginal_map.likelihood import MarginalLikelihood

_MIN_PERSON_LOG_SD = -1.5
_MAX_COLLAPSED_PERSON_LOG_SD = 3.0
_MAX_SUBSPACE_PERSON_LOG_SD = 2.7
_MAX_SUBSPACE_COEFFICIENT = 3.0
_MIN_INITIAL_PERSON_SD = 0.3
_SUBSAMPLE_RATING_COUNT = 200_000


def find_collapsed_mode(posterior: CollapsedPosterior, parameters: np.ndarray) -> np.ndarray:
    """Return the position of the collapsed posterior's mode, searching over all coordinates.

    The other terms' estimated SDs are held at their prior medians.

    Args:
        parameters: the starting point, on the scale where the abilities' SD is 1.
    """
    performances = posterior.performances
    estimates_person_sd = posterior.is_free[-1]
    max_exact_log_sd = math.log(MAX_OFFSET_LOGITS / (NODE_SPACING * performances.layout.threshold_count))
    max_log_sd = min(_MAX_COLLAPSED_PERSON_LOG_SD, max_exact_log_sd)
    origin = np.append(parameters[: posterior.parameter_count], min(max_log_sd, 0) * estimates_person_sd)

    # The search runs in units of an approximate posterior SD. A scale of 0 holds a coordinate fixed.
    precision = posterior.approximate_diagonal_information() + posterior.compute_estimated_prior_precision()
    scale = posterior.is_free / np.sqrt(precision)
    scale[-1] = estimates_person_sd * 3 / math.sqrt(len(posterior.density.lattice.offsets))
    bounds = np.full((len(origin), 2), [-np.inf, np.inf])
    if estimates_person_sd:
        bounds[-1] = (np.array([_MIN_PERSON_LOG_SD, max_log_sd]) - origin[-1]) / scale[-1]

    def evaluate_objective(displacement: np.ndarray) -> tuple[float, np.ndarray]:
        log_density, gradient = posterior.evaluate(origin + scale * displacement)
        return log_density, scale * gradient

    tolerance = 1e-3 / len(performances.ratings)
    displacement = _maximize_objective(
        evaluate_objective, np.zeros(len(origin)), bounds, tolerance, max_evaluation_count=150, history_size=30
    )
    return origin + scale * displacement


def find_subspace_mode(
    model_data: ModelData, parameters: np.ndarray, build_likelihood: Callable[[ModelData], MarginalLikelihood]
) -> np.ndarray:
    """Return the parameters at the marginal posterior's mode within a small subspace, on a subsample of persons.

    A point of the search is the abilities' log SD, followed by the coefficients of `_build_subspace_basis`. Priors
    with an estimated SD are treated as flat. The abilities in the result are placeholders that have the estimated SD.

    Args:
        model_data: has one row per rating.
        parameters: the starting point, including the abilities.
        build_likelihood: returns the marginal likelihood of the subsample.
    """
    layout = model_data.layout
    parameterization = model_data.parameterization
    parameter_count = layout.structural_value_count
    person_stride = math.ceil(len(model_data.store) / _SUBSAMPLE_RATING_COUNT)
    subsample = model_data
    if person_stride > 1:
        subsample = model_data.select_rows(model_data.store.columns["person"].astype(np.int64) % person_stride == 0)
    rating_count = len(subsample.store)
    if not rating_count:
        return parameters

    likelihood = build_likelihood(subsample)
    basis = _build_subspace_basis(model_data, parameters)
    initial_sd = max(parameters[parameter_count:].std(), _MIN_INITIAL_PERSON_SD)
    is_logit = parameterization.prior.expand_term_values(get_logit_term_mask(layout), layout.structural_slice)
    term_precision = np.array([0 if term.is_sd_estimated else term.sd**-2 for term in layout.terms])
    term_precision = term_precision / person_stride  # the prior is tempered to match the subsample
    prior_precision = parameterization.prior.expand_term_values(term_precision, layout.structural_slice)

    def expand_point(point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the non-ability parameters, and the factor by which each was rescaled."""
        scale = np.where(is_logit, np.exp(point[0]) / initial_sd, 1)
        return scale * (parameters[:parameter_count] + point[1:] @ basis), scale

    def evaluate_objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the log posterior per rating, and its gradient by the point."""
        log_sd = point[0]
        candidate, scale = expand_point(point)
        log_likelihood, value_gradient = likelihood.evaluate_likelihood(
            parameterization.constrain(candidate), float(np.exp(log_sd)), select_rules=True
        )
        deviation = candidate - parameterization.prior.mean[:parameter_count]
        penalty_gradient = prior_precision * deviation
        log_posterior = log_likelihood - (penalty_gradient @ deviation + log_sd**2 / person_stride) / 2
        gradient = parameterization.unconstrain_gradient(value_gradient) - penalty_gradient
        log_sd_gradient = likelihood.compute_ability_sums().log_sd_gradient - log_sd / person_stride
        log_sd_gradient += gradient[is_logit] @ candidate[is_logit]
        point_gradient = np.append(log_sd_gradient, basis @ (scale * gradient))
        return log_posterior / rating_count, point_gradient / rating_count

    initial_point = np.append(np.log(initial_sd), np.zeros(len(basis)))
    bounds = np.full((len(initial_point), 2), [-_MAX_SUBSPACE_COEFFICIENT, _MAX_SUBSPACE_COEFFICIENT])
    bounds[0] = (_MIN_PERSON_LOG_SD, _MAX_SUBSPACE_PERSON_LOG_SD)
    mode = _maximize_objective(
        evaluate_objective, initial_point, bounds, tolerance=1e-7, max_evaluation_count=50, history_size=20
    )
    abilities = np.resize([1.0, -1.0], len(parameters) - parameter_count) * np.exp(mode[0])
    return np.append(expand_point(mode)[0], abilities)


def _build_subspace_basis(model_data: ModelData, parameters: np.ndarray) -> np.ndarray:
    """Return the search directions [direction, non-ability parameter].

    They change each parameter that all ratings share, rescale each facet's locations or biases, and add a constant to
    all rater biases.
    """
    layout = model_data.layout
    indices = np.arange(len(layout))
    directions = []
    for term in layout.terms:
        term_indices = layout.get_term_view(term, indices).ravel()
        if not term.facets:
            directions += [indices == index for index in term_indices if model_data.parameterization.free_mask[index]]
        elif term.role_properties.is_measure and not term.is_ability:
            directions.append(np.isin(indices, term_indices) * parameters)
        if term.role == "shift":
            directions.append(np.isin(indices, term_indices[layout.block_by_term[term].rated_mask]))
    return np.array(directions, float)[:, : layout.structural_value_count]


def _maximize_objective(
    evaluate_objective: Callable[[np.ndarray], tuple[float, np.ndarray]],
    initial_point: np.ndarray,
    bounds: np.ndarray,
    tolerance: float,
    max_evaluation_count: int,
    history_size: int,
) -> np.ndarray:
    """Return the best point that L-BFGS-B reaches, whether or not it converges: it is only a starting point.

    Args:
        evaluate_objective: returns the objective and its gradient.
        bounds: [coordinate, (lower, upper)].
        tolerance: on the relative change of the objective.
    """

    def evaluate_negative(point: np.ndarray) -> tuple[float, np.ndarray]:
        objective, gradient = evaluate_objective(point)
        return -objective, -gradient

    options = {"maxfun": max_evaluation_count, "ftol": tolerance, "maxcor": history_size}
    return minimize(evaluate_negative, initial_point, jac=True, method="L-BFGS-B", bounds=bounds, options=options).x
