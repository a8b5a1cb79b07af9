"""The transformation from the predictors' working parameters to the reported ones, which are centered and in logits."""

import numpy as np

from fastrater.families.lowrank.passes import ChunkedRatings
from fastrater.inference.result import build_normal_estimate
from fastrater.model.layout import Layout
from fastrater.ratings.text import sanitize_name


def compute_logit_scale(ratings: ChunkedRatings, link_parameters: np.ndarray) -> float:
    """Return the number of logits per unit of location.

    Under the normal link, log(P(k + 1) / P(k)) = (location - k - 1/2) / residual variance.
    """
    return float(np.exp(-link_parameters[0])) if ratings.normal_link else 1.0


def compute_threshold_means(thresholds: np.ndarray) -> np.ndarray:
    """Return the mean of the first k thresholds, for k = 0 to len(thresholds).

    An item whose highest category is k uses those thresholds, and its reported measure includes their mean.
    """
    return np.append(0, np.cumsum(thresholds) / np.arange(1, len(thresholds) + 1))


def compute_reported_parameters(
    layout: Layout, ratings: ChunkedRatings, measures: list[np.ndarray], link_parameters: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the identified parameters, by the names of the layout's terms.

    The persons' measures include the intercept, and an element without ratings is at its population's mean.

    Args:
        measures: [element] for each facet, persons first, as they are added to the location.
    """
    scale = compute_logit_scale(ratings, link_parameters)
    thresholds = scale * (np.arange(layout.threshold_count) + 0.5) if ratings.normal_link else link_parameters
    threshold_means = compute_threshold_means(thresholds)
    facet_effects = [scale * values.astype(np.float64) for values in measures]
    facet_effects[1] -= threshold_means[
        layout.threshold_count if ratings.max_categories is None else ratings.max_categories
    ]

    terms = {term.name: term for term in layout.terms}
    parameters = {}
    origin = 0.0
    for facet, effects in zip(ratings.all_facets, facet_effects, strict=True):
        term = terms[sanitize_name(facet)]
        rated_mask = layout.block_by_term[term].rated_mask
        mean = effects[rated_mask].mean()
        origin += mean
        parameters[term.name] = np.where(rated_mask, term.sign * (effects - mean), 0)
        if term.is_sd_estimated:
            parameters[f"{term.name}_sd"] = parameters[term.name][rated_mask].std(keepdims=True)
    parameters["person"] = parameters["person"] + origin
    parameters["person_mean"] = np.array([origin])

    if "thresholds" in terms:
        max_categories = layout.compute_max_categories(layout.block_by_term[terms["thresholds"]])[:, None]
        is_used = np.arange(layout.threshold_count) < max_categories
        parameters["thresholds"] = np.where(is_used, thresholds - threshold_means[max_categories], np.nan)
    return parameters


def compute_reported_draw(
    layout: Layout,
    ratings: ChunkedRatings,
    measures: list[np.ndarray],
    link_parameters: np.ndarray,
    rng: np.random.Generator,
) -> dict[str, np.ndarray]:
    """Return `compute_reported_parameters` for a draw, with each element without ratings drawn from its population."""
    parameters = compute_reported_parameters(layout, ratings, measures, link_parameters)
    for facet in ratings.all_facets:
        values = parameters[sanitize_name(facet)]
        rated_mask = ratings.store.count_ratings(facet) > 0
        values[~rated_mask] += values[rated_mask].std() * rng.standard_normal(np.count_nonzero(~rated_mask))
    return parameters


def add_standard_errors(
    ratings: ChunkedRatings, parameters: dict[str, np.ndarray], variances: list[np.ndarray], threshold_se: np.ndarray
) -> dict[str, np.ndarray]:
    """Return normal estimates [..., column] of the reported `parameters`.

    Args:
        variances: [element] for each facet, persons first. These posterior variances also widen the population SDs.
    """
    parameters = dict(parameters)
    standard_errors = {"thresholds": threshold_se}
    sd_names = set()  # their standard errors are on the log scale
    for facet, variance in zip(ratings.all_facets, variances, strict=True):
        name = sanitize_name(facet)
        rated_mask = ratings.store.count_ratings(facet) > 0
        rated_count = np.count_nonzero(rated_mask)
        population_sd = np.sqrt(parameters[name][rated_mask].var() + variance[rated_mask].mean())
        standard_errors[name] = np.where(rated_mask, np.sqrt(variance), population_sd)
        if facet == "person":
            standard_errors["person_mean"] = population_sd / np.sqrt(rated_count)
        if (sd_name := f"{name}_sd") in parameters:
            sd_names.add(sd_name)
            parameters[sd_name] = np.array([population_sd])
            standard_errors[sd_name] = np.sqrt([0.5 / rated_count])
    return {
        name: build_normal_estimate(values, np.where(np.isnan(values), np.nan, standard_errors[name]), name in sd_names)
        for name, values in parameters.items()
    }


def fill_unseen_elements(values: np.ndarray, rating_counts: np.ndarray, fill_value: float) -> np.ndarray:
    """Return `values` with `fill_value` for each element without ratings, and appended for the code -1."""
    return np.append(np.where(rating_counts > 0, values, fill_value), fill_value).astype(np.float32)
