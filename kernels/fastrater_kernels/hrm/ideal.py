"""Sums over each performance's latent ideal category: its likelihood, its posterior and their derivatives.

The prior of the ideal category is the partial credit model, and the rater stage supplies its likelihood, as the
design's log-likelihood ratios. The posterior is stored as the design's exceedance probabilities, P(ideal > k). Both are
[threshold, performance].
"""

from typing import NamedTuple

import numpy as np

from fastrater_kernels.design import KernelDesign
from fastrater_kernels.hrm.rater_stage import (
    PersonRange,
    RaterScales,
    RatingIndices,
    fill_log_likelihood_ratios,
    fill_rating_probabilities,
)
from fastrater_kernels.jit import inlined, kernel
from fastrater_kernels.links.adjacent import evaluate_adjacent
from fastrater_kernels.links.buffer import EXCEEDANCE_PROBABILITY, THRESHOLD
from fastrater_kernels.numerics import MANTISSA_BIT_COUNT, exp
from fastrater_kernels.simd import (
    LANE_COUNT,
    FloatVector,
    IntVector,
    bitcast,
    convert_to_float,
    get_lane_indices,
    load,
    load_unsigned,
    reduce_add,
    splat,
    store,
    where,
)
from fastrater_kernels.tiles import evaluate_weighted_link, gather_tile_parameters

_FLOAT32_ONE_BITS = 0x3F800000
_FLOAT32_MANTISSA_MASK = 0x007FFFFF


@kernel
def fill_exceedance_probabilities(design: KernelDesign, values: np.ndarray, link_buffer: np.ndarray) -> float:
    """Fill the design's exceedance probabilities given the abilities in `values`, with one performance per lane.

    Return the log-likelihood minus that of the reference categories.
    """
    row_count = design.person_offsets[-1]
    log_likelihood = 0.0
    for row in range(0, row_count, LANE_COUNT):
        tile = gather_tile_parameters(design, values, len(design.blocks), row, link_buffer)
        derivatives = evaluate_weighted_link(
            design.link, tile, tile.location, link_buffer, len(design.exceedance_probabilities) > 0
        )
        active_mask = get_lane_indices() < min(row_count - row, LANE_COUNT)
        log_likelihood += reduce_add(where(active_mask, derivatives.log_likelihood, 0))
        for threshold in range(len(design.exceedance_probabilities)):
            store(
                design.exceedance_probabilities,
                (threshold, row),
                load(link_buffer, (EXCEEDANCE_PROBABILITY, threshold)),
            )
    return log_likelihood


@kernel
def fill_conditional_log_likelihood(
    design: KernelDesign,
    ratings: RatingIndices,
    scales: RaterScales,
    persons: PersonRange,
    draws: np.ndarray,
    rater_tables: np.ndarray,
    log_ratios: np.ndarray,
    link_buffer: np.ndarray,
    log_likelihood: np.ndarray,
) -> None:
    """Fill log_likelihood[draw, rating of `persons`] with log P(rating | the other ratings of its performance).

    For any ideal category c, P(x | others) = P(x | c) P(c | others) / P(c | x, others). This uses c = x.

    Args:
        design: has one row per rating, and slopes of 1.
        draws: [draw, value].
        rater_tables: workspace [2, cell, ideal].
        log_ratios: workspace [threshold, performance].
    """
    log_probabilities = rater_tables[0]
    probabilities = rater_tables[1]
    threshold_count = link_buffer.shape[1]
    for draw in range(len(draws)):
        fill_rating_probabilities(scales, draws[draw], log_probabilities, probabilities)
        fill_log_likelihood_ratios(ratings, log_probabilities, persons, log_ratios)
        for row in range(persons.rating_start, persons.rating_stop, LANE_COUNT):
            tile = gather_tile_parameters(design, draws[draw], len(design.blocks), row, link_buffer)
            lane_count = min(persons.rating_stop - row, LANE_COUNT)
            column = row - persons.rating_start

            # The posterior of c is a partial credit model whose thresholds are lowered by the log-likelihood ratios.
            for threshold in range(threshold_count):
                for lane in range(lane_count):
                    link_buffer[THRESHOLD, threshold, lane] -= log_ratios[threshold, ratings.performance[row + lane]]
            with_rating = evaluate_adjacent(
                tile.location, tile.slope, tile.category, tile.max_category, link_buffer, False
            )

            for lane in range(lane_count):
                cell = ratings.cell[row + lane]
                log_likelihood[draw, column + lane] = log_probabilities[cell, cell % (threshold_count + 1)]
                for threshold in range(threshold_count):
                    log_ratio = log_probabilities[cell, threshold + 1] - log_probabilities[cell, threshold]
                    link_buffer[THRESHOLD, threshold, lane] += log_ratio
            without_rating = evaluate_adjacent(
                tile.location, tile.slope, tile.category, tile.max_category, link_buffer, False
            )

            log_numerator = load(log_likelihood, (draw, column)) + without_rating.log_likelihood
            store(log_likelihood, (draw, column), log_numerator - with_rating.log_likelihood)


@kernel
def fill_category_likelihoods(design: KernelDesign, likelihoods: np.ndarray) -> float:
    """Fill likelihoods[ideal, performance] with P(its ratings | ideal), divided by its maximum over `ideal`.

    `exp` raises ratios below e^-40 to that value, which matters only at abilities that the ratings strongly contradict.
    Return the sum of the log maxima, minus the log-likelihood of the reference categories.
    """
    row_count = design.person_offsets[-1]
    log_scale = 0.0
    for row in range(0, row_count, LANE_COUNT):
        reference_category = convert_to_float(load_unsigned(design.data, design.category_column + row, 8))
        max_category = splat(len(design.step_log_likelihood_ratios))
        if design.max_category_column >= 0:
            max_category = convert_to_float(load_unsigned(design.data, design.max_category_column + row, 8))
        logit = splat(0)
        max_logit = splat(0)
        reference_logit = splat(0)
        store(likelihoods, (0, row), logit)
        for threshold in range(len(design.step_log_likelihood_ratios)):
            logit += where(max_category > threshold, load(design.step_log_likelihood_ratios, (threshold, row)), 0)
            max_logit = max(max_logit, logit)
            reference_logit = where(reference_category == threshold + 1, logit, reference_logit)
            store(likelihoods, (threshold + 1, row), logit)
        for ideal in range(len(likelihoods)):
            store(likelihoods, (ideal, row), exp(load(likelihoods, (ideal, row)) - max_logit))
        active_mask = get_lane_indices() < min(row_count - row, LANE_COUNT)
        log_scale += reduce_add(where(active_mask, max_logit - reference_logit, 0))
    return log_scale


class CategoryWeights(NamedTuple):
    """The unnormalised prior probabilities of one performance's ideal categories, with one ability node per lane.

    The weight of a category is table[table_row, category] * offset_factors[category, person].
    """

    table: np.ndarray  # [table row, category, node]
    table_row: int
    offset_factors: np.ndarray | None  # [category, person]; None if the table is already at the person's nodes
    person: int


@inlined
def _get_offset_factor(offset_factors: np.ndarray | None, category: int, person: int) -> np.float32:
    """Return the scalar factor, not the weight: a product is fused with a sum only within one function."""
    if offset_factors is None:  # resolved at compile time, and LLVM then removes the multiplication by 1
        return np.float32(1)
    return offset_factors[category, person]


@inlined
def sum_categories(
    weights: CategoryWeights, likelihoods: np.ndarray, row: int, threshold_count: int
) -> tuple[FloatVector, FloatVector]:
    """Return the sums over categories of the weights, and of weight * likelihoods[category, row], at each node.

    The second divided by the first is the scaled likelihood of the performance's ratings given the ability.
    """
    table, table_row, offset_factors, person = weights
    prior_mass = load(table, (table_row, 0)) * _get_offset_factor(offset_factors, 0, person)
    joint_mass = prior_mass * likelihoods[0, row]
    for threshold in range(threshold_count):
        weight = load(table, (table_row, threshold + 1)) * _get_offset_factor(offset_factors, threshold + 1, person)
        prior_mass += weight
        joint_mass += weight * likelihoods[threshold + 1, row]
    return prior_mass, joint_mass


@inlined
def accumulate_step_gradients(
    weights: CategoryWeights,
    likelihoods: np.ndarray,
    row: int,
    threshold_count: int,
    node_posterior: FloatVector,
    exceedance: np.ndarray,
    task: int,
    step_gradients: np.ndarray,
    ability_score: FloatVector,
) -> FloatVector:
    """Fill exceedance[:, row], and add the performance's gradient to step_gradients[task].

    At a node, the derivative with respect to step k's log odds is P(ideal > k | ratings) - P(ideal > k). Nodes are
    weighted by `node_posterior`. Return `ability_score` plus the sum over steps, which is the weighted derivative with
    respect to the ability.

    Args:
        step_gradients: [task, step], or [task, step, node] to defer the sum over nodes to the caller.
    """
    table, table_row, offset_factors, person = weights
    prior_mass, joint_mass = sum_categories(weights, likelihoods, row, threshold_count)
    prior_scale = node_posterior / prior_mass
    joint_scale = node_posterior / joint_mass
    node_exceedance = splat(0)
    gradient = splat(0)
    for step in range(threshold_count - 1, -1, -1):
        weight = load(table, (table_row, step + 1)) * _get_offset_factor(offset_factors, step + 1, person)
        category_posterior = weight * likelihoods[step + 1, row] * joint_scale
        node_exceedance += category_posterior
        gradient += category_posterior - weight * prior_scale
        ability_score += gradient
        exceedance[step, row] = reduce_add(node_exceedance)
        if step_gradients.ndim == 2:  # resolved at compile time
            step_gradients[task, step] += reduce_add(gradient)
        else:
            store(step_gradients, (task, step), load(step_gradients, (task, step)) + gradient)
    return ability_score


@inlined
def multiply_scaled(mantissa: FloatVector, exponent: IntVector, factor: FloatVector) -> tuple[FloatVector, IntVector]:
    """Return mantissa * 2^exponent * factor as a new (mantissa in [1, 2), exponent).

    A long product in this form does not underflow, and needs no logarithm per factor.
    """
    bits = bitcast(mantissa * factor)
    new_mantissa = bitcast((bits & _FLOAT32_MANTISSA_MASK) | _FLOAT32_ONE_BITS)
    return new_mantissa, exponent + ((bits - _FLOAT32_ONE_BITS) >> MANTISSA_BIT_COUNT)
