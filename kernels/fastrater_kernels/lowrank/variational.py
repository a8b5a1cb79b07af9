"""One pass of mean-field variational inference: a Newton step for each person, and the sums for the other updates."""

from typing import NamedTuple

import numpy as np

from fastrater_kernels.jit import helper, kernel
from fastrater_kernels.lowrank.buffer import (
    ACTIVE,
    OFFSET,
    PREFETCH_DISTANCE,
    PRODUCT,
    RESIDUAL,
    SCRATCH,
    VARIANCE,
    WEIGHT,
    PersonBuffer,
    RatingArrays,
    accumulate_pair_by_element,
    accumulate_step_gradients,
    evaluate_tile_likelihood,
    flush_lane_sums,
    gather_element_values,
    load_person_ratings,
    multiply_gathered_rows,
    sum_buffer_row,
    sum_gathered_rows,
    sum_weighted_squares,
)
from fastrater_kernels.simd import LANE_COUNT, load, prefetch, reduce_add, splat, sqrt, store

# Indices into `VariationalSums.totals`, which are sums over all ratings.
SHIFT_GRADIENT = 0  # for adding a constant to all locations
SCALE_GRADIENT = 1  # for multiplying all locations by a constant
LOCATION_SUM = 2
LOCATION_SQUARE_SUM = 3
PREDICTED_GAIN = 4  # in log density, from the persons' Newton steps
FIRST_STEP_GRADIENT = 5  # followed by those of the link's other steps

_GRADIENT, _RIDGE, _PRECONDITIONER, _DIRECTION, _STEP, _HESSIAN_PRODUCT = range(6)  # rows of `PersonBuffer.vectors`
_LOCATION_CHANGE = SCRATCH  # a row of `PersonBuffer.values`
_EPSILON = 1e-20


class PersonPosteriors(NamedTuple):
    """The persons' normal priors, and their independent normal posteriors, which a pass updates in place."""

    ability: np.ndarray  # [person]
    ability_variance: np.ndarray  # [person]
    ability_prior_mean: np.ndarray  # [person]
    ability_precision: float  # of the prior
    factors: np.ndarray  # [person, factor]
    factor_variance: np.ndarray  # [person, factor]
    factor_prior_mean: np.ndarray  # [person, factor]
    factor_precision: np.ndarray  # [factor], of the prior
    free_mask: np.ndarray  # [factor]: 1, or 0 for a fixed factor
    location_variance: np.ndarray  # [person]: the person's contribution to the variance of a location
    use_variance: float  # 1, or 0 for point estimates, which ignore the posterior variance


class ElementPosteriors(NamedTuple):
    """The posteriors of the elements of all facets other than person."""

    measure: np.ndarray  # [element], added to the location
    location_variance: np.ndarray  # [element]: the element's contribution to the variance of a location
    item_factors: np.ndarray  # [item, factor]
    item_factor_variance: np.ndarray  # [item, factor]


class VariationalSums(NamedTuple):
    """The sums over ratings from which the elements and the link are updated."""

    elements: np.ndarray  # [element, (score, information)]
    item_gradient: np.ndarray  # [item, factor]
    totals: np.ndarray  # [FIRST_STEP_GRADIENT + step]
    lane_sums: np.ndarray  # [FIRST_STEP_GRADIENT + step, lane]: the workspace for `totals`


@kernel
def run_variational_pass(
    ratings: RatingArrays,
    persons: np.ndarray,
    posteriors: PersonPosteriors,
    elements: ElementPosteriors,
    cg_iteration_count: int,
    trust_radius: float,
    buffer: PersonBuffer,
    sums: VariationalSums,
) -> None:
    """Take one Newton step on each person's ability and factors, and add the person's ratings to `sums`.

    Args:
        persons: the indices of the persons to update.
        cg_iteration_count: the number of conjugate gradient iterations that solve for each step.
        trust_radius: the largest root mean square change of a person's locations.
    """
    item_factors = elements.item_factors
    for person in persons:
        rating_count = load_person_ratings(ratings, person, buffer)
        factors = posteriors.factors[person]
        gather_element_values(elements.measure, buffer, rating_count, OFFSET)
        gather_element_values(elements.location_variance, buffer, rating_count, VARIANCE)
        multiply_gathered_rows(item_factors, buffer.codes[0], rating_count, factors, buffer.values[PRODUCT])

        ability = posteriors.ability[person]
        variance = posteriors.location_variance[person]
        _compute_expected_derivatives(ratings.normal_link, ability, variance, buffer, rating_count, sums.lane_sums)
        flush_lane_sums(sums.lane_sums, sums.totals)
        _compute_gradient_and_variances(posteriors, person, elements, buffer, rating_count)
        sums.totals[PREDICTED_GAIN] += _take_newton_step(
            posteriors, person, item_factors, cg_iteration_count, trust_radius, buffer, rating_count
        )

        accumulate_pair_by_element(buffer, rating_count, RESIDUAL, WEIGHT, sums.elements)
        factor_variance = posteriors.factor_variance[person]
        _accumulate_item_gradient(factors, factor_variance, item_factors, buffer, rating_count, sums.item_gradient)


@helper
def _compute_expected_derivatives(
    normal_link: bool,
    ability: float,
    person_variance: float,
    buffer: PersonBuffer,
    rating_count: int,
    lane_sums: np.ndarray,
) -> None:
    """Fill RESIDUAL, WEIGHT and `lane_sums` with expectations over each location's posterior.

    The expectation is the two-point Gauss-Hermite rule: the average at the mean plus and minus one SD.
    """
    values = buffer.values
    step_gradients = lane_sums[FIRST_STEP_GRADIENT:]
    shift_gradient = splat(0)
    scale_gradient = splat(0)
    location_sum = splat(0)
    location_square_sum = splat(0)
    for start in range(0, rating_count, LANE_COUNT):
        mean = load(values, (OFFSET, start)) + load(values, (PRODUCT, start)) + ability
        sd = sqrt(load(values, (VARIANCE, start)) + person_variance)
        residual = splat(0)
        weight = splat(0)
        for sign in (-1, 1):
            location = (mean + sd * sign) * load(values, (ACTIVE, start))
            derivatives = evaluate_tile_likelihood(normal_link, location, buffer, start, True)
            accumulate_step_gradients(buffer, start, step_gradients)
            residual += derivatives.score
            weight += derivatives.information
            scale_gradient += derivatives.score * location
            location_sum += location
            location_square_sum += location * location
        shift_gradient += residual
        store(values, (RESIDUAL, start), residual * 0.5)
        store(values, (WEIGHT, start), weight * 0.5)
    for step in range(len(step_gradients)):
        store(step_gradients, step, load(step_gradients, step) * 0.5)
    store(lane_sums, SHIFT_GRADIENT, shift_gradient * 0.5)
    store(lane_sums, SCALE_GRADIENT, scale_gradient * 0.5)
    store(lane_sums, LOCATION_SUM, location_sum * 0.5)
    store(lane_sums, LOCATION_SQUARE_SUM, location_square_sum * 0.5)


@helper
def _compute_gradient_and_variances(
    posteriors: PersonPosteriors, person: int, elements: ElementPosteriors, buffer: PersonBuffer, rating_count: int
) -> None:
    """Fill _GRADIENT, _RIDGE and _PRECONDITIONER for the person's factors, and update the posterior variances.

    The negated Hessian is V.T @ W @ V + diag(ridge), for the rated items' factors V and the ratings' weights W.
    The ridge is the prior precision plus the W-weighted sum of the item factors' variances.
    """
    items = buffer.codes[0]
    residuals = buffer.values[RESIDUAL]
    weights = buffer.values[WEIGHT]
    vectors = buffer.vectors
    information = sum_buffer_row(buffer, rating_count, WEIGHT)
    weighted_variance = 0.0  # the factors' contribution to the variance of each location, summed with weights W
    for column in range(0, len(posteriors.factor_precision), LANE_COUNT):
        gradient = splat(0)
        curvature = splat(0)
        variance_penalty = splat(0)
        for rating in range(rating_count):
            prefetch(elements.item_factor_variance, (items[rating + PREFETCH_DISTANCE], column))
            item_row = load(elements.item_factors, (items[rating], column))
            gradient += item_row * residuals[rating]
            curvature += item_row * weights[rating] * item_row
            variance_penalty += load(elements.item_factor_variance, (items[rating], column)) * weights[rating]
        factors = load(posteriors.factors, (person, column))
        precision = load(posteriors.factor_precision, column)
        deviation = factors - load(posteriors.factor_prior_mean, (person, column))
        variance = 1 / (curvature + variance_penalty + precision)
        store(posteriors.factor_variance, (person, column), variance * posteriors.use_variance)
        store(vectors, (_GRADIENT, column), gradient - variance_penalty * factors - precision * deviation)
        store(vectors, (_RIDGE, column), variance_penalty + precision)
        store(vectors, (_PRECONDITIONER, column), variance * load(posteriors.free_mask, column))
        weighted_variance += reduce_add(variance * (curvature + variance_penalty))
    posteriors.ability_variance[person] = 1 / (information + posteriors.ability_precision)
    location_variance = posteriors.ability_variance[person] + weighted_variance / (information + _EPSILON)
    posteriors.location_variance[person] = posteriors.use_variance * location_variance


@helper
def _take_newton_step(
    posteriors: PersonPosteriors,
    person: int,
    item_factors: np.ndarray,
    cg_iteration_count: int,
    trust_radius: float,
    buffer: PersonBuffer,
    rating_count: int,
) -> float:
    """Update the person's means, correct RESIDUAL to first order, and return the predicted gain in log density.

    The step is solved by conjugate gradients with a diagonal preconditioner. The factors' coordinates are in the
    buffer's vectors, and the ability is one more coordinate, in scalars.
    """
    items = buffer.codes[0]
    values = buffer.values
    vectors = buffer.vectors
    width = len(posteriors.factor_precision)
    ability_precision = posteriors.ability_precision
    ability_variance = posteriors.ability_variance[person]
    ability_deviation = posteriors.ability[person] - posteriors.ability_prior_mean[person]
    ability_gradient = sum_buffer_row(buffer, rating_count, RESIDUAL) - ability_precision * ability_deviation
    ability_direction = 0.0
    ability_step = 0.0
    gain = 0.0
    previous_squared_norm = np.inf
    for column in range(0, width, LANE_COUNT):
        store(vectors, (_DIRECTION, column), splat(0))
        store(vectors, (_STEP, column), splat(0))
    for start in range(0, rating_count, LANE_COUNT):
        store(values, (_LOCATION_CHANGE, start), splat(0))

    for iteration in range(cg_iteration_count):
        factor_squared_norm = sum_weighted_squares(vectors[_GRADIENT], vectors[_PRECONDITIONER])
        squared_norm = ability_gradient * ability_gradient * ability_variance + factor_squared_norm
        if squared_norm < 1e-12:
            break
        beta = squared_norm / previous_squared_norm
        previous_squared_norm = squared_norm
        ability_direction = ability_gradient * ability_variance + beta * ability_direction
        for column in range(0, width, LANE_COUNT):
            preconditioned = load(vectors, (_GRADIENT, column)) * load(vectors, (_PRECONDITIONER, column))
            store(vectors, (_DIRECTION, column), preconditioned + load(vectors, (_DIRECTION, column)) * beta)

        multiply_gathered_rows(item_factors, items, rating_count, vectors[_DIRECTION], values[PRODUCT])
        curvature = splat(0)
        for start in range(0, rating_count, LANE_COUNT):
            location_direction = load(values, (PRODUCT, start)) + ability_direction
            curvature += location_direction * location_direction * load(values, (WEIGHT, start))
        ridge_curvature = sum_weighted_squares(vectors[_DIRECTION], vectors[_RIDGE])
        alpha = squared_norm / (reduce_add(curvature) + ability_precision * ability_direction**2 + ridge_curvature)

        ability_step += alpha * ability_direction
        gain += alpha * squared_norm / 2
        for column in range(0, width, LANE_COUNT):
            step = load(vectors, (_STEP, column)) + load(vectors, (_DIRECTION, column)) * alpha
            store(vectors, (_STEP, column), step)
        for start in range(0, rating_count, LANE_COUNT):
            location_direction = (load(values, (PRODUCT, start)) + ability_direction) * load(values, (ACTIVE, start))
            location_change = load(values, (_LOCATION_CHANGE, start)) + location_direction * alpha
            store(values, (_LOCATION_CHANGE, start), location_change)
            store(values, (PRODUCT, start), location_direction * load(values, (WEIGHT, start)))

        if iteration + 1 < cg_iteration_count:
            weighted_sum = sum_buffer_row(buffer, rating_count, PRODUCT)
            ability_gradient -= alpha * (weighted_sum + ability_precision * ability_direction)
            sum_gathered_rows(item_factors, items, rating_count, values[PRODUCT], vectors[_HESSIAN_PRODUCT])
            for column in range(0, width, LANE_COUNT):
                ridge_product = load(vectors, (_RIDGE, column)) * load(vectors, (_DIRECTION, column))
                gradient_change = (load(vectors, (_HESSIAN_PRODUCT, column)) + ridge_product) * alpha
                store(vectors, (_GRADIENT, column), load(vectors, (_GRADIENT, column)) - gradient_change)

    square_sum = sum_weighted_squares(values[_LOCATION_CHANGE, :rating_count], values[ACTIVE, :rating_count])
    rms_change = np.sqrt(square_sum / max(rating_count, 1))
    step_fraction = min(trust_radius / (rms_change + _EPSILON), 1.0)
    posteriors.ability[person] += step_fraction * ability_step
    for column in range(0, width, LANE_COUNT):
        step = load(vectors, (_STEP, column)) * step_fraction
        store(posteriors.factors, (person, column), load(posteriors.factors, (person, column)) + step)
    for start in range(0, rating_count, LANE_COUNT):
        residual_change = load(values, (_LOCATION_CHANGE, start)) * load(values, (WEIGHT, start)) * step_fraction
        store(values, (RESIDUAL, start), load(values, (RESIDUAL, start)) - residual_change)
    return gain


@helper
def _accumulate_item_gradient(
    factors: np.ndarray,
    factor_variance: np.ndarray,
    item_factors: np.ndarray,
    buffer: PersonBuffer,
    rating_count: int,
    item_gradient: np.ndarray,
) -> None:
    """Add residual * factors - weight * factor_variance * item_factors to each rated item's gradient."""
    items = buffer.codes[0]
    residuals = buffer.values[RESIDUAL]
    weights = buffer.values[WEIGHT]
    for column in range(0, len(factors), LANE_COUNT):
        mean = load(factors, column)
        variance = load(factor_variance, column)
        for rating in range(rating_count):
            index = (items[rating], column)
            prefetch(item_gradient, (items[rating + PREFETCH_DISTANCE], column))
            penalty = variance * weights[rating] * load(item_factors, index)
            store(item_gradient, index, load(item_gradient, index) + mean * residuals[rating] - penalty)
