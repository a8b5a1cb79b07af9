"""The likelihood of the Boltzmann-Rasch machine (Linacre, "Predicting Responses from Rasch Measures", eq. 16 to 21).

A binary hidden unit adds w = person weight + item weight to a rating's location. The location is defined midway
between the two states, and the hidden unit is summed out:

    P(category) = (1 - p) P(category | location - w / 2) + p P(category | location + w / 2)

where logit(p) = gains @ features. The features are 1, and damped means of the person's and the item's other residuals.
"""

from typing import NamedTuple

import numpy as np

from fastrater_kernels.jit import helper, inlined, kernel
from fastrater_kernels.links.buffer import HESSIAN_OPERAND, STEP_GRADIENT
from fastrater_kernels.lowrank.buffer import (
    ACTIVE,
    OFFSET,
    RESIDUAL,
    PersonBuffer,
    RatingArrays,
    accumulate_step_gradients,
    evaluate_tile_likelihood,
    flush_lane_sums,
    gather_element_values,
    load_person_ratings,
)
from fastrater_kernels.numerics import log, logistic
from fastrater_kernels.simd import LANE_COUNT, FloatVector, gather, load, reduce_add, scatter_add, store

DAMPINGS = (5.0, 100.0)  # added to the count that divides a sum. Each has a gain, so the data choose between them.
GAIN_COUNT = 5  # the hidden unit's bias, then one per damping for the person's sum and for the item's

# The sums that each person or element has. SCORE and INFORMATION are for its measure.
LOG_LIKELIHOOD, SCORE, WEIGHT_SCORE, INFORMATION, WEIGHT_INFORMATION = range(5)
SUMS_PER_ELEMENT = 5
_TILES_PER_FLUSH = 64  # limits the float32 rounding error of the sums over all ratings


class BoltzmannParameters(NamedTuple):
    """The parameters of the persons and of the other facets' elements."""

    abilities: np.ndarray  # [person]
    measures: np.ndarray  # [element], added to the location
    person_weights: np.ndarray  # [person]
    item_weights: np.ndarray  # [item]


class HiddenInputs(NamedTuple):
    """The inputs of the hidden units: residuals, their weighted sums, and the weights that were used."""

    residuals: np.ndarray  # [rating]
    person_weights: np.ndarray  # [person]
    item_weights: np.ndarray  # [item]
    person_sums: np.ndarray  # [person]: of residual * item weight
    item_sums: np.ndarray  # [item]: of residual * person weight
    item_counts: np.ndarray  # [item]
    in_sample: float  # 1 if `item_sums` and `item_counts` include these ratings, else 0


class MixtureSums(NamedTuple):
    """Sums over ratings. An empty array is not computed."""

    elements: np.ndarray  # [SUMS_PER_ELEMENT, element], flattened
    step_gradient: np.ndarray  # [step]
    gain_derivatives: np.ndarray  # [gain + 1, gain], flattened: the gradients' outer products, then the gradient


class MixtureWorkspace(NamedTuple):
    """Float32 accumulators [sum, lane], and the current tile's hidden-unit features [gain, lane]."""

    person_sums: np.ndarray
    step_gradient: np.ndarray
    gain_derivatives: np.ndarray
    features: np.ndarray


@kernel
def run_residual_pass(
    ratings: RatingArrays,
    persons: np.ndarray,
    parameters: BoltzmannParameters,
    buffer: PersonBuffer,
    residuals: np.ndarray,
    person_sums: np.ndarray,
    item_sums: np.ndarray,
) -> None:
    """Compute the residuals at the midway locations, and their weighted sums, as `HiddenInputs` defines them."""
    for person in persons:
        rating_count = load_person_ratings(ratings, person, buffer)
        gather_element_values(parameters.measures, buffer, rating_count, OFFSET)
        person_sum = 0.0
        for start in range(0, rating_count, LANE_COUNT):
            items = load(buffer.codes, (0, start))
            location = load(buffer.values, (OFFSET, start)) + parameters.abilities[person]
            residual = evaluate_tile_likelihood(False, location, buffer, start, False).score
            store(buffer.values, (RESIDUAL, start), residual)
            person_sum += reduce_add(residual * gather(parameters.item_weights, 0, items))
            weighted_residual = residual * parameters.person_weights[person]
            scatter_add(item_sums, 0, items, weighted_residual, min(rating_count - start, LANE_COUNT))
        person_sums[person] = person_sum
        first_row = ratings.offsets[person]
        for rating in range(rating_count):
            residuals[first_row + rating] = buffer.values[RESIDUAL, rating]


@kernel
def run_mixture_pass(
    ratings: RatingArrays,
    persons: np.ndarray,
    parameters: BoltzmannParameters,
    inputs: HiddenInputs,
    gains: np.ndarray,
    buffer: PersonBuffer,
    workspace: MixtureWorkspace,
    person_sums: np.ndarray,
    sums: MixtureSums,
) -> None:
    """Add the log-likelihood and its derivatives to `person_sums` [person, SUMS_PER_ELEMENT] and to `sums`."""
    element_count = len(sums.elements) // SUMS_PER_ELEMENT
    tile_count = 0
    for person in persons:
        rating_count = load_person_ratings(ratings, person, buffer)
        gather_element_values(parameters.measures, buffer, rating_count, OFFSET)
        for start in range(0, rating_count, LANE_COUNT):
            row = ratings.offsets[person] + start
            _compute_hidden_features(inputs, person, rating_count, row, buffer, start, workspace.features)
            derivatives = _evaluate_mixture(parameters, person, gains, buffer, start, workspace)
            active_count = min(rating_count - start, LANE_COUNT)
            for index in range(SUMS_PER_ELEMENT):
                store(workspace.person_sums, index, load(workspace.person_sums, index) + derivatives[index])
                for facet in range(len(buffer.codes) if element_count else 0):
                    codes = load(buffer.codes, (facet, start))
                    scatter_add(sums.elements, index * element_count, codes, derivatives[index], active_count)
            tile_count += 1
            if tile_count % _TILES_PER_FLUSH == 0:
                _flush_shared_sums(workspace, sums)
        flush_lane_sums(workspace.person_sums, person_sums[person])
    _flush_shared_sums(workspace, sums)


@helper
def _flush_shared_sums(workspace: MixtureWorkspace, sums: MixtureSums) -> None:
    flush_lane_sums(workspace.step_gradient, sums.step_gradient)
    flush_lane_sums(workspace.gain_derivatives, sums.gain_derivatives)


@helper
def _compute_hidden_features(
    inputs: HiddenInputs,
    person: int,
    rating_count: int,
    row: int,
    buffer: PersonBuffer,
    start: int,
    features: np.ndarray,
) -> None:
    """Fill `features` [gain, lane]. Each sum excludes the rating itself, which would leak into its prediction."""
    items = load(buffer.codes, (0, start))
    active = load(buffer.values, (ACTIVE, start))
    residual = load(inputs.residuals, row) * active
    person_sum = inputs.person_sums[person] - residual * gather(inputs.item_weights, 0, items)
    item_sum = gather(inputs.item_sums, 0, items) - residual * (inputs.person_weights[person] * inputs.in_sample)
    item_count = gather(inputs.item_counts, 0, items) - inputs.in_sample
    store(features, 0, active)
    for index in range(len(DAMPINGS)):
        store(features, 1 + index, person_sum / (rating_count - 1 + DAMPINGS[index]))
        store(features, 1 + len(DAMPINGS) + index, item_sum / (item_count + DAMPINGS[index]))


@inlined
def _compute_softplus(logit: FloatVector, denominator: FloatVector) -> FloatVector:
    """Return log(1 + exp(logit)), given denominator = 1 + exp(-|logit|)."""
    return max(logit, 0) + log(denominator)


@helper
def _evaluate_mixture(
    parameters: BoltzmannParameters,
    person: int,
    gains: np.ndarray,
    buffer: PersonBuffer,
    start: int,
    workspace: MixtureWorkspace,
) -> tuple[FloatVector, ...]:
    """Return one tile's SUMS_PER_ELEMENT terms, and add its step and gain derivatives to `workspace`."""
    link_buffer = buffer.link_buffer
    features = workspace.features
    active = load(buffer.values, (ACTIVE, start))
    location = load(buffer.values, (OFFSET, start)) + parameters.abilities[person]
    item_weights = gather(parameters.item_weights, 0, load(buffer.codes, (0, start)))
    half_weight = (item_weights + parameters.person_weights[person]) * 0.5
    prior_logit = active * 0
    for index in range(GAIN_COUNT):
        prior_logit += load(features, index) * gains[index]

    off = evaluate_tile_likelihood(False, location - half_weight, buffer, start, True)
    for step in range(link_buffer.shape[1]):  # save the step gradients, which the next evaluation overwrites
        store(link_buffer, (HESSIAN_OPERAND, step), load(link_buffer, (STEP_GRADIENT, step)))
    on = evaluate_tile_likelihood(False, location + half_weight, buffer, start, True)
    posterior_logit = prior_logit + on.log_likelihood - off.log_likelihood
    prior_on, _, prior_denominator = logistic(prior_logit)
    posterior_on, posterior_off, posterior_denominator = logistic(posterior_logit)
    for step in range(link_buffer.shape[1]):
        on_gradient = load(link_buffer, (STEP_GRADIENT, step))
        off_gradient = load(link_buffer, (HESSIAN_OPERAND, step))
        store(link_buffer, (STEP_GRADIENT, step), on_gradient * posterior_on + off_gradient * posterior_off)
    accumulate_step_gradients(buffer, start, workspace.step_gradient)

    hidden_residual = (posterior_on - prior_on) * active  # the log-likelihood's derivative in `prior_logit`
    gain_derivatives = workspace.gain_derivatives
    for row in range(len(gain_derivatives) // GAIN_COUNT):
        multiplier = hidden_residual * hidden_residual * load(features, row) if row < GAIN_COUNT else hidden_residual
        for column in range(GAIN_COUNT):
            index = row * GAIN_COUNT + column
            store(gain_derivatives, index, load(gain_derivatives, index) + multiplier * load(features, column))

    posterior_softplus = _compute_softplus(posterior_logit, posterior_denominator)
    prior_softplus = _compute_softplus(prior_logit, prior_denominator)
    log_likelihood = (off.log_likelihood + posterior_softplus - prior_softplus) * active
    score = posterior_on * on.score + posterior_off * off.score
    weight_score = (posterior_on * on.score - posterior_off * off.score) * 0.5
    information = posterior_on * on.information + posterior_off * off.information
    return log_likelihood, score, weight_score, information, weight_score * weight_score
