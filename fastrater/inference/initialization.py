"""Initial parameters for the estimators, from the elements' category counts."""

import numpy as np

from fastrater.model.data import ModelData
from fastrater.model.terms import Term

_PSEUDO_RATING_COUNT = 100  # added to an element's category counts, in the overall proportions
_MIN_EFFECT_VARIANCE_PROPORTION = 0.01  # of the score variance
_MIN_RESIDUAL_VARIANCE_PROPORTION = 0.4
_MIN_INITIAL_SLOPE = 0.3
_MAX_INITIAL_MEASURE = 3  # logits


def compute_initial_parameters(model_data: ModelData) -> np.ndarray:
    """Return the prior means, with thresholds and an origin that reproduce the observed category proportions."""
    layout = model_data.layout
    parameterization = model_data.parameterization
    values = parameterization.constrain(parameterization.prior.mean)
    threshold_intercept = layout.get_intercept_term("thresholds")
    location_intercept = layout.get_intercept_term("location")
    if threshold_intercept:
        block = layout.block_by_term[threshold_intercept]
        scales = list(zip(block.elements.category_counts, layout.compute_max_categories(block), strict=True))
    else:
        scales = [(layout.blocks[0].elements.category_counts.sum(axis=0), layout.threshold_count)]

    for element, (counts, max_category) in enumerate(scales):
        thresholds = _compute_empirical_thresholds(layout.link, counts[: max_category + 1] + 0.5)
        mean_threshold = thresholds.mean()
        if threshold_intercept:
            layout.get_term_view(threshold_intercept, values)[element, :max_category] = thresholds - mean_threshold
        if location_intercept:
            origin = layout.get_term_view(location_intercept, values)
            origin -= mean_threshold * counts.sum() / len(model_data.metadata)
    return parameterization.unconstrain(values)


def compute_moment_estimates(model_data: ModelData) -> np.ndarray:
    """Return method-of-moments parameters, as if the scores were normal and the facets fully crossed.

    If the items' scales differ in length, or the origin is fixed, return `compute_initial_parameters` instead.
    """
    layout = model_data.layout
    parameterization = model_data.parameterization
    parameters = compute_initial_parameters(model_data)
    if layout.item_max_categories is not None or not layout.get_intercept_term("location"):
        return parameters

    rating_count = len(model_data.metadata)
    proportions = layout.blocks[0].elements.category_counts.sum(axis=0) / rating_count  # [category]
    centered_scores = np.arange(layout.threshold_count + 1.0)
    centered_scores -= proportions @ centered_scores
    score_variance = float(proportions @ centered_scores**2)
    effects, explained_variance = _estimate_score_effects(model_data, centered_scores, score_variance)

    # Marginal logits are attenuated by the variance of the effects, so conditional ones are larger.
    residual_proportion = max(1 - explained_variance / score_variance, _MIN_RESIDUAL_VARIANCE_PROPORTION)
    if layout.link == "adjacent":
        disattenuation = 1 / residual_proportion
        logits_per_point = disattenuation / score_variance
    else:
        exceedance_proportions = 1 - np.cumsum(proportions)
        disattenuation = residual_proportion**-0.5
        logits_per_point = disattenuation / (exceedance_proportions @ (1 - exceedance_proportions))

    # A common slope absorbs the abilities' SD, so that the abilities have SD 1.
    slope_intercept = layout.get_intercept_term("slope")
    slope = max(logits_per_point * effects[layout.ability_term].std(), _MIN_INITIAL_SLOPE) if slope_intercept else 1.0
    values = parameterization.constrain(parameters)
    for role in ("location", "thresholds"):
        if intercept := layout.get_intercept_term(role):
            layout.get_term_view(intercept, values)[:] *= disattenuation / slope
    for term, effect in effects.items():
        measures = np.clip(effect * logits_per_point, -_MAX_INITIAL_MEASURE, _MAX_INITIAL_MEASURE)
        layout.get_term_view(term, values)[:, 0] = term.sign * measures / slope
    for term, block in layout.block_by_term.items():
        if term.role == "thresholds" and term.facets and not block.is_nested_in_persons:
            pseudo_counts = _PSEUDO_RATING_COUNT * proportions + 0.5
            mean_counts = proportions * rating_count / block.element_count
            deviations = _compute_empirical_thresholds(layout.link, block.elements.category_counts + pseudo_counts)
            deviations -= _compute_empirical_thresholds(layout.link, mean_counts + pseudo_counts)
            layout.get_term_view(term, values)[:] = (deviations - deviations.mean(axis=1, keepdims=True)) / slope
    if slope_intercept:
        layout.get_term_view(slope_intercept, values)[:] = np.log(slope)
    return parameterization.unconstrain(values)


def _estimate_score_effects(
    model_data: ModelData, centered_scores: np.ndarray, score_variance: float
) -> tuple[dict[Term, np.ndarray], float]:
    """Return each main effect's shrunken mean scores [element], and the sum of their one-way ANOVA variances."""
    effects = {}
    explained_variance = 0.0
    for term, block in model_data.layout.block_by_term.items():
        if term.role == "location" and len(term.facets) == 1:
            rating_counts = np.maximum(block.elements.category_counts @ np.ones(len(centered_scores)), 1)
            totals = block.elements.category_counts @ centered_scores
            excess_sum_of_squares = totals @ (totals / rating_counts) - score_variance * block.element_count
            effect_variance = max(
                excess_sum_of_squares / len(model_data.metadata), _MIN_EFFECT_VARIANCE_PROPORTION * score_variance
            )
            effects[term] = totals / (rating_counts + score_variance / effect_variance)
            explained_variance += float(effect_variance)
    return effects, explained_variance


def _compute_empirical_thresholds(link: str, counts: np.ndarray) -> np.ndarray:
    """Return the thresholds [..., threshold] at which `link` reproduces `counts` [..., category] at location 0."""
    cumulative = np.cumsum(counts, axis=-1)
    lower_counts = cumulative[..., :-1] if link in ("cumulative", "failure") else counts[..., :-1]
    upper_counts = cumulative[..., -1:] - cumulative[..., :-1] if link in ("cumulative", "success") else counts[..., 1:]
    return np.log(lower_counts / upper_counts)
