"""The low-rank sampler's passes: an HMC transition for each person, and the likelihood sums for the other updates."""

import math
from typing import NamedTuple

import numpy as np

from fastrater_kernels.jit import helper, kernel
from fastrater_kernels.lowrank.buffer import (
    OFFSET,
    PRODUCT,
    RESIDUAL,
    SCRATCH,
    PersonBuffer,
    RatingArrays,
    accumulate_pair_by_element,
    accumulate_step_gradients,
    evaluate_tile_likelihood,
    flush_lane_sums,
    gather_element_values,
    load_person_ratings,
    multiply_gathered_rows,
    scatter_add_rows,
    sum_buffer_row,
    sum_gathered_rows,
)
from fastrater_kernels.numerics import derive_key, sample_normal, sample_uniform
from fastrater_kernels.simd import LANE_COUNT, load, reduce_add, splat, sqrt, store

_POSITION, _MOMENTUM, _GRADIENT, _STEP_SIZE = range(4)  # rows of `PersonBuffer.vectors`, for the factors
_LOG_LIKELIHOOD = SCRATCH  # a row of `PersonBuffer.values`


class PersonHmcState(NamedTuple):
    """The persons' positions, priors and diagonal mass matrices.

    A factor's mass is information[person] * item_mean_squares[factor] + factor_precision[factor].
    """

    ability: np.ndarray  # [person], updated in place
    ability_prior_mean: np.ndarray  # [person]
    ability_precision: float  # of the prior
    factors: np.ndarray  # [person, factor], updated in place
    factor_prior_mean: np.ndarray  # [person, factor]
    factor_precision: np.ndarray  # [factor], of the prior
    free_mask: np.ndarray  # [factor]: 1, or 0 for a fixed factor
    information: np.ndarray  # [person]: the Fisher information for the ability
    item_mean_squares: np.ndarray  # [factor]: of the item factors, over all ratings
    step_size: np.ndarray  # [person]
    acceptance_probability: np.ndarray  # [person], an output


class LikelihoodSums(NamedTuple):
    """The log-likelihood and its gradients with respect to the parameters that persons share."""

    elements: np.ndarray  # [element, (log-likelihood, score)]
    item_gradient: np.ndarray  # [item, factor]
    step_gradient: np.ndarray  # [step]
    lane_sums: np.ndarray  # [step, lane]: the workspace for `step_gradient`


@kernel
def run_person_hmc_steps(
    ratings: RatingArrays,
    persons: np.ndarray,
    state: PersonHmcState,
    measures: np.ndarray,
    item_factors: np.ndarray,
    key: np.uint64,
    leapfrog_step_count: int,
    buffer: PersonBuffer,
    sums: LikelihoodSums,
) -> None:
    """Run one Hamiltonian Monte Carlo transition on each person's ability and factors (Neal 2011).

    Also add the likelihood at the resulting positions to `sums`. For an accepted proposal the last leapfrog step has
    already evaluated it. `measures` is [element], and `item_factors` is [item, factor].
    """
    vectors = buffer.vectors
    width = len(state.factor_precision)
    for person in persons:
        rating_count = load_person_ratings(ratings, person, buffer)
        gather_element_values(measures, buffer, rating_count, OFFSET)
        person_key = derive_key(key, person)
        information = state.information[person]
        step_size = state.step_size[person]
        for factor in range(width):
            vectors[_MOMENTUM, factor] = sample_normal(person_key, factor) if state.free_mask[factor] else 0.0
        for column in range(0, width, LANE_COUNT):
            mass = load(state.item_mean_squares, column) * information + load(state.factor_precision, column)
            store(vectors, (_STEP_SIZE, column), load(state.free_mask, column) * step_size / sqrt(mass))
            store(vectors, (_POSITION, column), load(state.factors, (person, column)))
        ability = float(state.ability[person])
        ability_momentum = sample_normal(person_key, width)
        ability_step_size = step_size / math.sqrt(information + state.ability_precision)
        log_ratio = 0.0  # H_initial - H_final

        for leapfrog_step in range(leapfrog_step_count + 1):
            is_last = leapfrog_step == leapfrog_step_count
            lane_sums = sums.lane_sums[: len(sums.lane_sums) if is_last else 0]
            _evaluate_likelihood(
                ratings.normal_link, ability, vectors[_POSITION], item_factors, buffer, rating_count, lane_sums
            )
            log_density, ability_gradient = _evaluate_density(
                state, person, ability, item_factors, buffer, rating_count
            )
            if leapfrog_step == 0:
                log_ratio = _compute_kinetic_energy(vectors, ability_momentum) - log_density

            # Consecutive half steps of the momentum are merged into one full step.
            step_fraction = 1.0 if 0 < leapfrog_step < leapfrog_step_count else 0.5
            ability_momentum += step_fraction * ability_step_size * ability_gradient
            for column in range(0, width, LANE_COUNT):
                change = load(vectors, (_GRADIENT, column)) * load(vectors, (_STEP_SIZE, column)) * step_fraction
                store(vectors, (_MOMENTUM, column), load(vectors, (_MOMENTUM, column)) + change)
            if is_last:
                log_ratio += log_density - _compute_kinetic_energy(vectors, ability_momentum)
                break

            ability += ability_step_size * ability_momentum
            for column in range(0, width, LANE_COUNT):
                change = load(vectors, (_MOMENTUM, column)) * load(vectors, (_STEP_SIZE, column))
                store(vectors, (_POSITION, column), load(vectors, (_POSITION, column)) + change)

        acceptance_probability = math.exp(min(log_ratio, 0)) if math.isfinite(log_ratio) else 0.0
        state.acceptance_probability[person] = acceptance_probability
        if sample_uniform(person_key, width + 1) < acceptance_probability:
            state.ability[person] = ability
            for column in range(0, width, LANE_COUNT):
                store(state.factors, (person, column), load(vectors, (_POSITION, column)))
        else:
            for step in range(len(sums.lane_sums)):
                store(sums.lane_sums, step, splat(0))
            ability = float(state.ability[person])
            _evaluate_likelihood(
                ratings.normal_link, ability, state.factors[person], item_factors, buffer, rating_count, sums.lane_sums
            )
        _accumulate_gradients(state.factors[person], buffer, rating_count, sums)


@kernel
def accumulate_likelihood_sums(
    ratings: RatingArrays,
    persons: np.ndarray,
    abilities: np.ndarray,
    person_factors: np.ndarray,
    measures: np.ndarray,
    item_factors: np.ndarray,
    buffer: PersonBuffer,
    sums: LikelihoodSums,
) -> None:
    """Add the log-likelihood of these persons' ratings, and its gradients, to `sums`."""
    for person in persons:
        rating_count = load_person_ratings(ratings, person, buffer)
        gather_element_values(measures, buffer, rating_count, OFFSET)
        ability = float(abilities[person])
        factors = person_factors[person]
        _evaluate_likelihood(ratings.normal_link, ability, factors, item_factors, buffer, rating_count, sums.lane_sums)
        _accumulate_gradients(factors, buffer, rating_count, sums)


@helper
def _compute_kinetic_energy(vectors: np.ndarray, ability_momentum: float) -> float:
    squares = splat(0)
    for column in range(0, vectors.shape[1], LANE_COUNT):
        squares += load(vectors, (_MOMENTUM, column)) * load(vectors, (_MOMENTUM, column))
    return (reduce_add(squares) + ability_momentum * ability_momentum) / 2


@helper
def _evaluate_likelihood(
    normal_link: bool,
    ability: float,
    factors: np.ndarray,
    item_factors: np.ndarray,
    buffer: PersonBuffer,
    rating_count: int,
    lane_sums: np.ndarray,
) -> None:
    """Fill the RESIDUAL and _LOG_LIKELIHOOD rows, and add the step gradients to `lane_sums` unless it is empty."""
    values = buffer.values
    multiply_gathered_rows(item_factors, buffer.codes[0], rating_count, factors, values[PRODUCT])
    for start in range(0, rating_count, LANE_COUNT):
        location = load(values, (OFFSET, start)) + load(values, (PRODUCT, start)) + ability
        derivatives = evaluate_tile_likelihood(normal_link, location, buffer, start, len(lane_sums) > 0)
        accumulate_step_gradients(buffer, start, lane_sums)
        store(values, (RESIDUAL, start), derivatives.score)
        store(values, (_LOG_LIKELIHOOD, start), derivatives.log_likelihood)


@helper
def _evaluate_density(
    state: PersonHmcState,
    person: int,
    ability: float,
    item_factors: np.ndarray,
    buffer: PersonBuffer,
    rating_count: int,
) -> tuple[float, float]:
    """Return the log posterior and its gradient for the ability, and store the factors' gradient in _GRADIENT.

    `_evaluate_likelihood` must have run at the same position.
    """
    vectors = buffer.vectors
    sum_gathered_rows(item_factors, buffer.codes[0], rating_count, buffer.values[RESIDUAL], vectors[_GRADIENT])
    squares = splat(0)
    for column in range(0, len(state.factor_precision), LANE_COUNT):
        deviation = load(vectors, (_POSITION, column)) - load(state.factor_prior_mean, (person, column))
        scaled_deviation = deviation * load(state.factor_precision, column)
        store(vectors, (_GRADIENT, column), load(vectors, (_GRADIENT, column)) - scaled_deviation)
        squares += scaled_deviation * deviation
    ability_deviation = ability - state.ability_prior_mean[person]
    log_prior = -(reduce_add(squares) + state.ability_precision * ability_deviation * ability_deviation) / 2
    ability_gradient = sum_buffer_row(buffer, rating_count, RESIDUAL) - state.ability_precision * ability_deviation
    return sum_buffer_row(buffer, rating_count, _LOG_LIKELIHOOD) + log_prior, ability_gradient


@helper
def _accumulate_gradients(factors: np.ndarray, buffer: PersonBuffer, rating_count: int, sums: LikelihoodSums) -> None:
    """Add the results of `_evaluate_likelihood` to `sums`."""
    flush_lane_sums(sums.lane_sums, sums.step_gradient)
    accumulate_pair_by_element(buffer, rating_count, _LOG_LIKELIHOOD, RESIDUAL, sums.elements)
    scatter_add_rows(factors, buffer.codes[0], rating_count, buffer.values[RESIDUAL], sums.item_gradient)
