"""The adjacent-category link, for an observed or a latent category.

log(P(X = k + 1) / P(X = k)) = z_k, so P(X = x) is proportional to exp(z_0 + ... + z_(x - 1)). This is the rating scale
model if thresholds are shared (Andrich 1978), and the partial credit model if they vary by item (Masters 1982).
The score is x - E[X], the information is Var[X], and the gradient with respect to z_k is [x > k] - P(X > k).
"""

import numpy as np

from fastrater_kernels.jit import helper, inlined
from fastrater_kernels.links.buffer import (
    CACHED_MAX_CATEGORY,
    CACHED_SLOPE,
    CACHED_THRESHOLD,
    CATEGORY_ODDS,
    HESSIAN_FACTOR,
    HESSIAN_OPERAND,
    HESSIAN_PRODUCT,
    LOG_ZERO,
    MAX_SAFE_LOGIT,
    OBSERVED_CATEGORY_ODDS,
    POSTERIOR_ROW_OFFSET,
    STEP_GRADIENT,
    STEP_LOG_LIKELIHOOD_RATIO,
    THRESHOLD,
    LinkDerivatives,
)
from fastrater_kernels.numerics import exp, log
from fastrater_kernels.simd import FloatVector, load, reduce_all, splat, store, where

_MAX_LOG_MAGNITUDE = 76.0  # the log of the largest float32, less a margin for sums


@inlined
def prepare_adjacent(slope: FloatVector, category: FloatVector, max_category: FloatVector, buffer: np.ndarray) -> None:
    """Compute the odds for `evaluate_adjacent_by_horner`, reusing the previous tile's if the inputs are equal."""
    is_cached = (slope == load(buffer, CACHED_SLOPE)) & (max_category == load(buffer, CACHED_MAX_CATEGORY))
    for step in range(buffer.shape[1]):
        is_cached = is_cached & (load(buffer, (THRESHOLD, step)) == load(buffer, (CACHED_THRESHOLD, step)))
    if not reduce_all(is_cached):
        _fill_category_odds(slope, max_category, buffer)

    observed_odds = splat(1)
    k = splat(1)
    for step in range(buffer.shape[1]):
        observed_odds = where(category == k, load(buffer, (CATEGORY_ODDS, step)), observed_odds)
        k += 1
    store(buffer, OBSERVED_CATEGORY_ODDS, observed_odds)


@inlined
def evaluate_adjacent_by_horner(
    location: FloatVector,
    slope: FloatVector,
    category: FloatVector,
    max_category: FloatVector,
    buffer: np.ndarray,
    with_step_derivatives: bool,
) -> LinkDerivatives:
    """Evaluate the adjacent link with a single exponential, after `prepare_adjacent`.

    The normalising constant is the polynomial Z(b) = sum_x odds_x b^x in b = exp(slope * location). Horner's rule
    gives Z, Z' and Z'' / 2 together. Then E[X] = b Z' / Z and E[X (X - 1)] = b^2 Z'' / Z. If any lane could overflow,
    the tile falls back to `evaluate_adjacent`.
    """
    step_count = buffer.shape[1]
    logit = slope * location
    if not reduce_all(max(logit, 0 - logit) < load(buffer, MAX_SAFE_LOGIT)):
        return evaluate_adjacent(location, slope, category, max_category, buffer, with_step_derivatives)

    base = exp(logit)
    tail_sum = splat(0)  # the terms of Z above `step`, divided by b^(step + 1)
    derivative = splat(0)
    half_second_derivative = splat(0)
    for step in range(step_count - 1, -1, -1):
        tail_sum = tail_sum * base + load(buffer, (CATEGORY_ODDS, step))
        half_second_derivative = half_second_derivative * base + derivative
        derivative = derivative * base + tail_sum
        if with_step_derivatives:
            store(buffer, (HESSIAN_FACTOR, step), tail_sum)
    inverse_normalizer = 1 / (tail_sum * base + 1)
    normalized_power = base * inverse_normalizer  # b^(k + 1) / Z
    k = splat(0)
    mean = derivative * normalized_power
    variance = 2 * half_second_derivative * base * normalized_power + mean * (1 - mean)

    for step in range(step_count if with_step_derivatives else 0):
        exceedance_probability = load(buffer, (HESSIAN_FACTOR, step)) * normalized_power
        store(buffer, (HESSIAN_FACTOR, step), exceedance_probability)
        store(buffer, (STEP_GRADIENT, step), where(k < category, 1, 0) - exceedance_probability)
        normalized_power = normalized_power * base
        k = k + 1
    # The odds' rounding error is the same for every rating, so it would accumulate. It cancels in this ratio, whose
    # numerator and denominator use the same rounded odds.
    log_likelihood = category * logit + log(load(buffer, OBSERVED_CATEGORY_ODDS) * inverse_normalizer)
    return LinkDerivatives(log_likelihood, category - mean, max(variance, 0))


@helper
def evaluate_adjacent(
    location: FloatVector,
    slope: FloatVector,
    category: FloatVector,
    max_category: FloatVector,
    buffer: np.ndarray,
    with_step_derivatives: bool,
) -> LinkDerivatives:
    """Evaluate the adjacent link by log-sum-exp, with one exponential per category.

    This is stable for any location and number of categories, and does not need `prepare_adjacent`.
    """
    step_count = buffer.shape[1]
    logit = splat(0)
    max_logit = splat(0)
    observed_logit = splat(0)
    k = splat(0)
    for step in range(step_count):
        logit = where(k < max_category, logit + slope * (location - load(buffer, (THRESHOLD, step))), LOG_ZERO)
        store(buffer, (HESSIAN_FACTOR, step), logit)
        k += 1
        max_logit = max(max_logit, logit)
        observed_logit = where(category == k, logit, observed_logit)

    # Moments are taken about the observed category, to avoid cancellation in float32.
    zero_category_mass = exp(0 - max_logit)
    tail_mass = splat(0)
    first_moment = zero_category_mass * category
    second_moment = zero_category_mass * category * category
    residual = category - k
    for step in range(step_count - 1, -1, -1):
        mass = exp(load(buffer, (HESSIAN_FACTOR, step)) - max_logit)
        tail_mass += mass
        store(buffer, (HESSIAN_FACTOR, step), tail_mass)
        first_moment += mass * residual
        second_moment += mass * residual * residual
        residual += 1
    inverse_normalizer = 1 / (tail_mass + zero_category_mass)

    if with_step_derivatives:
        k = splat(0)
        for step in range(step_count):
            exceedance_probability = load(buffer, (HESSIAN_FACTOR, step)) * inverse_normalizer
            store(buffer, (HESSIAN_FACTOR, step), exceedance_probability)
            store(buffer, (STEP_GRADIENT, step), where(k < category, 1, 0) - exceedance_probability)
            k += 1
    score = first_moment * inverse_normalizer
    log_likelihood = observed_logit - max_logit + log(inverse_normalizer)
    return LinkDerivatives(log_likelihood, score, max(second_moment * inverse_normalizer - score * score, 0))


@helper
def evaluate_latent_category(
    location: FloatVector,
    slope: FloatVector,
    category: FloatVector,
    max_category: FloatVector,
    buffer: np.ndarray,
    with_step_derivatives: bool,
) -> LinkDerivatives:
    """Evaluate log(sum_x P(X = x) L(x) / L(category)): the adjacent link with its category marginalised out.

    L is the likelihood of the latent category, given as log(L(k + 1) / L(k)) in the STEP_LOG_LIKELIHOOD_RATIO row.
    The posterior of X is an adjacent link too, with thresholds lowered by those ratios / slope. By Bayes' rule, the
    result is log prior(category) - log posterior(category). The information is clipped at 0.
    """
    posterior_buffer = buffer[POSTERIOR_ROW_OFFSET:]
    for step in range(buffer.shape[1]):
        threshold = load(buffer, (THRESHOLD, step))
        log_ratio = load(buffer, (STEP_LOG_LIKELIHOOD_RATIO, step))
        store(posterior_buffer, (THRESHOLD, step), threshold - log_ratio / slope)
    prior = evaluate_adjacent_by_horner(location, slope, category, max_category, buffer, with_step_derivatives)
    posterior = evaluate_adjacent(location, slope, category, max_category, posterior_buffer, with_step_derivatives)
    for step in range(buffer.shape[1] if with_step_derivatives else 0):
        gradient = load(buffer, (STEP_GRADIENT, step)) - load(posterior_buffer, (STEP_GRADIENT, step))
        store(buffer, (STEP_GRADIENT, step), gradient)
    information = max(prior.information - posterior.information, 0)
    return LinkDerivatives(prior.log_likelihood - posterior.log_likelihood, prior.score - posterior.score, information)


@inlined
def compute_adjacent_hessian_entry(buffer: np.ndarray, lower_step: int, upper_step: int) -> FloatVector:
    """Return the negated Hessian's entry P(X > upper_step) (1 - P(X > lower_step)), for lower_step <= upper_step."""
    return load(buffer, (HESSIAN_FACTOR, upper_step)) * (1 - load(buffer, (HESSIAN_FACTOR, lower_step)))


@inlined
def multiply_adjacent_hessian(buffer: np.ndarray, operand_buffer: np.ndarray) -> None:
    """Multiply the HESSIAN_OPERAND row v of `operand_buffer` by the negated Hessian, into HESSIAN_PRODUCT of `buffer`.

    The negated Hessian is the covariance of the indicators [X > k]. With p_k = P(X > k) from the HESSIAN_FACTOR row
    of `buffer`, entry k of the product is p_k (sum_(j <= k) v_j - p @ v) + sum_(j > k) p_j v_j.
    """
    suffix_sum = splat(0)
    for step in range(operand_buffer.shape[1]):
        suffix_sum += load(buffer, (HESSIAN_FACTOR, step)) * load(operand_buffer, (HESSIAN_OPERAND, step))
    prefix_sum = 0 - suffix_sum
    for step in range(operand_buffer.shape[1]):
        exceedance_probability = load(buffer, (HESSIAN_FACTOR, step))
        operand = load(operand_buffer, (HESSIAN_OPERAND, step))
        prefix_sum += operand
        suffix_sum -= exceedance_probability * operand
        store(buffer, (HESSIAN_PRODUCT, step), exceedance_probability * prefix_sum + suffix_sum)


@inlined
def _fill_category_odds(slope: FloatVector, max_category: FloatVector, buffer: np.ndarray) -> None:
    """Fill the CATEGORY_ODDS row, its cache keys, and the bound on |slope * location| that prevents overflow."""
    log_odds = splat(0)
    max_abs_log_odds = splat(0)
    k = splat(0)
    for step in range(buffer.shape[1]):
        threshold = load(buffer, (THRESHOLD, step))
        log_odds -= slope * threshold
        max_abs_log_odds = max(max_abs_log_odds, max(log_odds, 0 - log_odds))
        store(buffer, (CATEGORY_ODDS, step), where(k < max_category, exp(log_odds), 0))
        store(buffer, (CACHED_THRESHOLD, step), threshold)
        k += 1
    store(buffer, CACHED_SLOPE, slope)
    store(buffer, CACHED_MAX_CATEGORY, max_category)
    store(buffer, MAX_SAFE_LOGIT, (_MAX_LOG_MAGNITUDE - 2 * max_abs_log_odds) * (1 / max(buffer.shape[1], 2)))
