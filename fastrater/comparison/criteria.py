"""One model's comparison criteria, from its posterior draws or its predictions of held-out ratings."""

import math
from dataclasses import dataclass

import numpy as np

from fastrater.comparison.cross_validation import HeldOutPredictions
from fastrater.comparison.psis import compute_pareto_k_threshold, compute_pointwise_criteria
from fastrater.families.registry import get_family
from fastrater.fitting.state import FitState
from fastrater.model.data import ModelData
from fastrater.model.likelihood import PointwiseLikelihood
from fastrater.model.terms import Term
from fastrater.model.transforms import reconstruct_values

_MAX_DRAW_COUNT = 2_000  # over all chains
_MIN_BRIDGE_DRAWS_PER_TERM = 10
_MAX_BRIDGE_STANDARD_ERROR = 0.9  # at 1, a single draw dominates the estimate

type Criteria = dict[str, float | None]  # by column of the comparison table


@dataclass(frozen=True, eq=False)
class Assessment:
    """A fitted model with its criteria."""

    state: FitState
    log_densities: np.ndarray  # [rating]: the log predictive densities, whose sum ranks the models
    criteria: Criteria
    converged: bool


def assess_posterior(state: FitState, model_data: ModelData, criterion: str) -> Assessment:
    """Compute all the criteria of a fit by MCMC. `criterion`, "loo" or "waic", selects the one that ranks it."""
    draws, log_sd = _read_posterior_draws(state)
    pointwise = compute_pointwise_criteria(_build_pointwise_likelihood(state, model_data, draws))
    criteria: Criteria = {
        "loo": pointwise.loo.sum(),
        "effective_parameters": (pointwise.lppd - pointwise.loo).sum(),
        "unreliable": int(np.count_nonzero(pointwise.pareto_k > compute_pareto_k_threshold(len(draws)))),
        "greatest_k": pointwise.pareto_k.max(),
        "waic": pointwise.waic.sum(),
    }
    if state.metadata.settings.convention == "paper":
        criteria |= _compute_uto_criteria(state, model_data, draws)
    else:
        criteria |= _compute_marginal_criteria(state, model_data, draws, log_sd)
    log_densities = pointwise.waic if criterion == "waic" else pointwise.loo
    return Assessment(state, log_densities, criteria, state.result.converged)


def assess_held_out_predictions(predictions: HeldOutPredictions) -> Assessment:
    """Compute the held-out criteria, and the AIC and BIC of the last split's fit if it has a likelihood."""
    state = predictions.state
    assert state is not None
    criteria: Criteria = {"log_loss": predictions.log_loss, "rmse": predictions.rmse}
    if state.result.log_likelihood is not None and state.training_data is not None:
        model_data = ModelData(state.metadata.layout, state.training_data.store)
        criteria |= _compute_information_criteria(model_data, state.result.log_likelihood)
    return Assessment(state, predictions.log_densities, criteria, predictions.converged)


def count_parameters(model_data: ModelData) -> int:
    """Return the number of identified parameters, with the abilities integrated out.

    The abilities' SD counts if it is estimated. The other terms' prior SDs do not.
    """
    layout = model_data.layout
    count_by_term: dict[Term, int] = {}
    for term in sorted(layout.terms, key=lambda term: len(term.facets)):
        free_mask = layout.get_term_view(term, model_data.parameterization.free_mask)
        free_count = int(np.count_nonzero(free_mask[layout.block_by_term[term].rated_mask]))
        # A term spans those of its role that are indexed by a subset of its facets, unless it has a fixed element.
        spanned_count = sum(
            count
            for other_term, count in count_by_term.items()
            if other_term.role == term.role and set(other_term.facets) < set(term.facets)
        )
        count_by_term[term] = free_count if term.is_first_rater_fixed else max(free_count - spanned_count, 0)
    return sum(term.is_sd_estimated if term.is_ability else count for term, count in count_by_term.items())


def count_uto_parameters(model_data: ModelData, ideal_rating_count: int) -> int:
    """Return the number of parameters as in Uto and Ueno's Table 8.

    It includes the abilities and ideal ratings, and subtracts 1 per item where each item's first rater is fixed.
    """
    layout = model_data.layout
    constraint_count = sum(
        layout.facet_sizes["item"] for term in layout.terms if term.is_first_rater_fixed and "item" in term.facets
    )
    return count_parameters(model_data) + _count_rated_persons(model_data) + ideal_rating_count - constraint_count


def _count_rated_persons(model_data: ModelData) -> int:
    return int(model_data.layout.latent_block.rated_mask.sum())


def _build_pointwise_likelihood(state: FitState, model_data: ModelData, draws: np.ndarray) -> PointwiseLikelihood:
    family = get_family(state.metadata.model)
    assert family.build_pointwise_likelihood is not None
    return family.build_pointwise_likelihood(model_data, draws)


def _read_posterior_draws(state: FitState) -> tuple[np.ndarray, np.ndarray]:
    """Return the values [draw, value] and log SDs [draw, term], thinned and with the chains interleaved."""
    reader = state.draws
    assert reader is not None
    layout = state.metadata.layout
    thin = -(-reader.count_draws() // _MAX_DRAW_COUNT)

    def read_variable(name: str) -> np.ndarray:
        variable = np.atleast_3d(reader.read_variable(name, slice(None, None, thin))).swapaxes(0, 1)
        return variable.reshape(-1, *variable.shape[2:])

    draws = reconstruct_values(layout, {term.name: read_variable(term.name) for term in layout.terms})
    prior_sds = [
        read_variable(f"{term.name}_sd") if term.is_sd_estimated else np.full((len(draws), 1), term.sd)
        for term in layout.terms
    ]
    return draws, np.log(np.concatenate(prior_sds, axis=1, dtype=float))


def _compute_information_criteria(model_data: ModelData, log_likelihood: float) -> Criteria:
    """Return AIC = 2 k - 2 log L and BIC = k log(persons) - 2 log L, where L has the abilities integrated out."""
    parameter_count = count_parameters(model_data)
    return {
        "parameters": parameter_count,
        "log_likelihood": log_likelihood,
        "aic": 2 * parameter_count - 2 * log_likelihood,
        "bic": math.log(_count_rated_persons(model_data)) * parameter_count - 2 * log_likelihood,
    }


def _compute_marginal_criteria(
    state: FitState, model_data: ModelData, draws: np.ndarray, log_sd: np.ndarray
) -> Criteria:
    """Return AIC and BIC at the posterior means, and the log marginal likelihood if bridge sampling is reliable."""
    from fastrater.comparison.bridge_sampling import estimate_log_marginal_likelihood, supports_bridge_sampling

    family = get_family(state.metadata.model)
    assert family.build_marginal_likelihood is not None
    likelihood = family.build_marginal_likelihood(model_data)
    layout = model_data.layout
    person_sd = math.exp(log_sd[:, layout.terms.index(layout.ability_term)].mean())
    mean_values = draws[:, layout.structural_slice].mean(axis=0)
    log_likelihood = likelihood.evaluate_likelihood(mean_values, person_sd, select_rules=True)[0]
    criteria = _compute_information_criteria(model_data, log_likelihood)

    if supports_bridge_sampling(likelihood) and len(draws) >= _MIN_BRIDGE_DRAWS_PER_TERM * len(layout.terms):
        seed = state.metadata.settings.seed
        estimate, standard_error = estimate_log_marginal_likelihood(likelihood, draws, log_sd, seed)
        if standard_error < _MAX_BRIDGE_STANDARD_ERROR:
            return criteria | {"log_marginal": estimate, "log_marginal_se": standard_error}
    return criteria | {"log_marginal": None, "log_marginal_se": None}


def _compute_uto_criteria(state: FitState, model_data: ModelData, draws: np.ndarray) -> Criteria:
    """Return Uto and Ueno's AIC = log L - k, BIC = log L - k log(persons) / 2, and harmonic mean estimate.

    L is the likelihood at the posterior means, including those of the abilities. Larger values are better.
    """
    from fastrater.comparison.bridge_sampling import compute_harmonic_mean_estimate

    posterior_means = {name: estimate[..., 0] for name, estimate in state.result.estimates.items()}
    mean_values = reconstruct_values(model_data.layout, posterior_means)
    likelihood = _build_pointwise_likelihood(state, model_data, np.vstack([mean_values, draws]))
    log_likelihoods = likelihood.compute_joint_log_likelihood()
    parameter_count = count_uto_parameters(model_data, len(state.result.family_arrays.get("keys", ())))
    return {
        "parameters": parameter_count,
        "log_likelihood": log_likelihoods[0],
        "aic": log_likelihoods[0] - parameter_count,
        "bic": log_likelihoods[0] - math.log(_count_rated_persons(model_data)) / 2 * parameter_count,
        "log_marginal": compute_harmonic_mean_estimate(log_likelihoods[1:]),
    }
