"""Initial parameters for both estimators, by multi-start EM on the rater stage alone.

Increasing every ideal category and every rater's bias by one changes the likelihood only at the ends of the scale.
Each such offset is a local mode that an estimator would not leave, so the plausible offsets are compared first.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastrater.families.hrm.performances import find_scale_lengths, get_rater_block
from fastrater.families.hrm.rater_stage import RaterStageLikelihood
from fastrater.inference.initialization import compute_initial_parameters
from fastrater.model.data import ModelData
from fastrater.model.design import MAX_CATEGORY_COLUMN

_ITERATION_COUNT = 12
_SINGLE_OFFSET_ITERATION_COUNT = 3
_MAX_OFFSET_Z = 3.0  # in prior standard errors of the raters' mean bias
_MAX_OFFSET = 2.0  # in categories
_MAX_STEP_SIZE = 0.3  # on scales of up to five categories; proportionally more on longer ones
_CATEGORY_PSEUDOCOUNT = 0.5


class _RaterStageFit(NamedTuple):
    log_posterior: float
    rater_values: np.ndarray  # [rater, (bias, log SD)]
    median_ideal: np.ndarray  # [performance]


def compute_initial_hrm_parameters(
    rater_stage: RaterStageLikelihood,
    initialize_standard_model: Callable[[ModelData], np.ndarray] = compute_initial_parameters,
) -> np.ndarray:
    """Return initial parameters, including the abilities, from the bias offset with the highest posterior.

    Args:
        initialize_standard_model: returns initial parameters for the partial credit model. It is given the median
            ideal categories as observed ratings.
    """
    layout = rater_stage.performances.layout
    raters = get_rater_block(layout)
    prior_offset_bound = _MAX_OFFSET_Z * raters.terms[0].sd / math.sqrt(raters.rated_mask.sum())
    max_offset_in_half_categories = math.floor(2 * min(prior_offset_bound, layout.threshold_count / 2, _MAX_OFFSET))
    offsets = np.arange(-max_offset_in_half_categories, max_offset_in_half_categories + 1) / 2
    iteration_count = _ITERATION_COUNT if len(offsets) > 1 else _SINGLE_OFFSET_ITERATION_COUNT
    fits = (_fit_rater_stage(rater_stage, offset, iteration_count) for offset in offsets)
    _, rater_values, median_ideal = max(fits, key=lambda fit: fit.log_posterior)

    imputed_store = rater_stage.performances.model_data.store.with_columns({"category": median_ideal})
    parameters = initialize_standard_model(
        ModelData.build(layout.link, layout.terms, imputed_store, layout.item_max_categories)
    )
    if intercept_term := layout.get_intercept_term("spread"):
        mean_log_sd = rater_values[raters.rated_mask, 1].mean()
        rater_values[:, 1] = np.where(raters.rated_mask, rater_values[:, 1] - mean_log_sd, 0)
        layout.get_term_view(intercept_term, parameters)[:] += mean_log_sd
    raters.get_view(parameters)[:] = rater_values
    return parameters


def _fit_rater_stage(rater_stage: RaterStageLikelihood, initial_bias: float, iteration_count: int) -> _RaterStageFit:
    """Run EM for the raters, with one unconstrained distribution of ideal categories per scale length.

    The M-step for the raters is one clipped Fisher scoring step with the diagonal of the information.
    """
    performances = rater_stage.performances
    layout = performances.layout
    raters = get_rater_block(layout)
    lengths = find_scale_lengths(layout)
    category_count = layout.threshold_count + 1
    max_step_size = _MAX_STEP_SIZE * max(layout.threshold_count / 4, 1)
    prior_precision = np.array([term.sd**-2 for term in raters.terms])

    values = np.zeros(len(layout), np.float32)  # at 0 the partial credit model is uniform over the categories
    if intercept_term := layout.get_intercept_term("spread"):
        layout.get_term_view(intercept_term, values)[:] = intercept_term.mean
    rater_values = raters.get_view(values)
    rater_values[raters.rated_mask, 0] = initial_bias
    log_proportions = np.zeros((len(lengths), category_count), np.float32)

    length_index = np.zeros(1, np.int64)  # broadcasts over the performances
    if len(lengths) > 1:
        length_index = np.searchsorted(lengths, performances.model_data.store.columns[MAX_CATEGORY_COLUMN])
    reference_cells = length_index * category_count + performances.rating_indices.reference_category
    reference_counts = np.bincount(reference_cells, minlength=log_proportions.size)

    for _ in range(iteration_count):
        log_posterior = rater_stage.evaluate_ratings(values) + reference_counts @ log_proportions.ravel()
        log_posterior -= 0.5 * (rater_values**2 @ prior_precision).sum()
        log_ratios = rater_stage.design.step_log_likelihood_ratios[:, : len(performances)]
        log_ratios += np.diff(log_proportions).T[:, length_index]
        log_posterior += rater_stage.update_ideal_posterior(values)

        gradient, information = rater_stage.compute_rater_derivatives(values)
        precision = np.diagonal(information, axis1=1, axis2=2) + prior_precision
        step = (gradient - prior_precision * rater_values) / precision
        rater_values += np.clip(step, -max_step_size, max_step_size)
        confusion_counts = rater_stage.arrays.confusion_counts.reshape(-1, len(lengths), category_count, category_count)
        ideal_counts = confusion_counts.sum(axis=(0, 2)) + _CATEGORY_PSEUDOCOUNT
        log_proportions[:] = np.log(ideal_counts / ideal_counts.sum(axis=1, keepdims=True))

    median_ideal = (rater_stage.exceedance_probabilities > 0.5).sum(axis=0, dtype=np.uint8)
    return _RaterStageFit(float(log_posterior), rater_values, median_ideal)
