"""The marginal likelihood by adaptive quadrature: 32 equally spaced nodes on a window fitted to each ability.

Gauss-Hermite nodes about the mode are unsuitable. If a person's ideal categories almost agree, the posterior is nearly
uniform on an interval, and the curvature at the mode does not determine that interval's width. Each lane is one node.
"""

import math
from typing import NamedTuple

import numpy as np

from fastrater_kernels.design import KernelDesign
from fastrater_kernels.hrm.ideal import CategoryWeights, accumulate_step_gradients, multiply_scaled, sum_categories
from fastrater_kernels.hrm.rater_stage import UNROLLED_THRESHOLD_COUNT, PersonRange
from fastrater_kernels.jit import inlined, kernel
from fastrater_kernels.numerics import exp
from fastrater_kernels.simd import (
    LANE_COUNT,
    FloatVector,
    IntVector,
    MaskVector,
    bitcast,
    convert_to_float,
    get_lane_indices,
    reduce_add,
    reduce_min_max,
    splat,
    store,
    where,
)

INITIAL_WINDOW = (-4.8, 9.6 / (LANE_COUNT - 1))  # (first node, spacing), in units of the abilities' SD
_NEGLIGIBLE_WEIGHT = 2e-6  # a node with less posterior weight may be left outside the window
_MAX_END_WEIGHT = 1e-4  # more posterior weight on the first or last node widens the window
_MIN_OCCUPIED_NODE_COUNT = 19  # fewer nodes with non-negligible weight narrow the window
_MARGIN_NODES = 1.5  # on each side of a narrowed window
_MAX_WINDOW_ITERATIONS = 40


class WindowQuadrature(NamedTuple):
    """The inputs of `integrate_abilities`, and its per-person outputs."""

    task: np.ndarray  # [performance]
    category_logits: np.ndarray  # [task, category] at ability 0; very negative above the task's highest category
    category_likelihoods: np.ndarray  # [category, performance], from `fill_category_likelihoods`
    windows: np.ndarray  # [person, (first node, spacing)]; updated in place and reused by the next pass
    posterior_mean: np.ndarray  # [person]
    posterior_variance: np.ndarray  # [person]


@kernel
def integrate_abilities(
    design: KernelDesign,
    quadrature: WindowQuadrature,
    person_sd: float,
    persons: PersonRange,
    weight_table: np.ndarray,
    step_gradients: np.ndarray,
) -> float:
    """Return the marginal log-likelihood of `persons`, minus the log scale of the category likelihoods.

    Also fill their posterior moments and their part of the design's exceedance probabilities.

    Args:
        weight_table: workspace [1, category, node].
        step_gradients: [task, step]; the gradient with respect to each step's log odds is added to it.
    """
    if len(design.exceedance_probabilities) == UNROLLED_THRESHOLD_COUNT:
        return _integrate_persons(
            design, quadrature, person_sd, persons, weight_table, step_gradients, UNROLLED_THRESHOLD_COUNT
        )
    return _integrate_persons(
        design, quadrature, person_sd, persons, weight_table, step_gradients, len(design.exceedance_probabilities)
    )


@inlined
def _integrate_persons(
    design: KernelDesign,
    quadrature: WindowQuadrature,
    person_sd: float,
    persons: PersonRange,
    weight_table: np.ndarray,
    step_gradients: np.ndarray,
    threshold_count: int,
) -> float:
    likelihoods = quadrature.category_likelihoods
    weights = CategoryWeights(weight_table, 0, None, 0)
    log_likelihood = 0.0
    for person in range(persons.person_start, persons.person_stop):
        row_start = np.uint64(design.person_offsets[person])
        row_stop = np.uint64(design.person_offsets[person + 1])
        window = quadrature.windows[person]
        for iteration in range(_MAX_WINDOW_ITERATIONS):
            nodes = convert_to_float(get_lane_indices()) * window[1] + window[0]
            abilities = nodes * person_sd
            mantissa = splat(1)
            exponent = get_lane_indices() * 0
            for row in range(row_start, row_stop):
                _fill_weight_table(quadrature, row, abilities, weight_table, threshold_count)
                prior_mass, joint_mass = sum_categories(weights, likelihoods, row, threshold_count)
                mantissa, exponent = multiply_scaled(mantissa, exponent, joint_mass / prior_mass)
            posterior, log_normalizer = _normalize_posterior(mantissa, exponent, nodes)
            if iteration == _MAX_WINDOW_ITERATIONS - 1 or not _adapt_window(window, posterior):
                break
        log_likelihood += log_normalizer + math.log(window[1] / math.sqrt(2 * math.pi))
        mean = reduce_add(posterior * abilities)
        quadrature.posterior_mean[person] = mean
        quadrature.posterior_variance[person] = reduce_add(posterior * (abilities - mean) * (abilities - mean))

        for row in range(row_start, row_stop):
            _fill_weight_table(quadrature, row, abilities, weight_table, threshold_count)
            task = quadrature.task[row]
            accumulate_step_gradients(
                weights,
                likelihoods,
                row,
                threshold_count,
                posterior,
                design.exceedance_probabilities,
                task,
                step_gradients,
                splat(0),
            )
    return log_likelihood


@inlined
def _fill_weight_table(
    quadrature: WindowQuadrature, row: int, abilities: FloatVector, weight_table: np.ndarray, threshold_count: int
) -> None:
    """Fill weight_table[0, category] with the performance's partial credit probabilities, scaled to a maximum of 1."""
    task = quadrature.task[row]
    max_logit = splat(0)
    for category in range(1, threshold_count + 1):
        max_logit = max(max_logit, abilities * category + quadrature.category_logits[task, category])
    for category in range(threshold_count + 1):
        logit = abilities * category + quadrature.category_logits[task, category]
        store(weight_table, (0, category), exp(logit - max_logit))


@inlined
def _normalize_posterior(mantissa: FloatVector, exponent: IntVector, nodes: FloatVector) -> tuple[FloatVector, float]:
    """Return the nodes' posterior weights and log normaliser, for the likelihood mantissa * 2^exponent."""
    max_exponent = reduce_min_max(exponent)[1]
    logit = convert_to_float(exponent - max_exponent) * math.log(2) - nodes * nodes * 0.5
    # 1 - logit is positive, and positive floats have the same order as their bit patterns.
    max_logit = 1 - np.int32(reduce_min_max(bitcast(1 - logit))[0]).view(np.float32)
    weight = exp(logit - max_logit) * mantissa
    normalizer = reduce_add(weight)
    return weight * (1 / normalizer), max_exponent * math.log(2) + max_logit + math.log(normalizer)


@inlined
def _adapt_window(window: np.ndarray, posterior: FloatVector) -> bool:
    """Widen a window that truncates the posterior, or narrow one that is mostly empty. Return whether it changed."""
    lower, upper = _find_lane_range(posterior > _MAX_END_WEIGHT)
    if lower == 0 or upper == LANE_COUNT - 1:
        lower = -LANE_COUNT / 2 * (lower == 0)
        upper = LANE_COUNT - 1 + LANE_COUNT / 2 * (upper == LANE_COUNT - 1)
    else:
        lower, upper = _find_lane_range(posterior > _NEGLIGIBLE_WEIGHT)
        if upper - lower >= _MIN_OCCUPIED_NODE_COUNT - 1:
            return False
        lower -= _MARGIN_NODES
        upper += _MARGIN_NODES
    window[0] += lower * window[1]
    window[1] *= (upper - lower) / (LANE_COUNT - 1)
    return True


@inlined
def _find_lane_range(mask: MaskVector) -> tuple[float, float]:
    """Return the first and the last lane in which `mask` is set."""
    first_lane = reduce_min_max(where(mask, get_lane_indices(), LANE_COUNT))[0]
    last_lane = reduce_min_max(where(mask, get_lane_indices(), 0))[1]
    return float(first_lane), float(last_lane)
