"""The cumulative, success and failure links, whose likelihoods are products of logistic factors."""

import numpy as np

from fastrater_kernels.jit import helper, inlined
from fastrater_kernels.links.buffer import (
    CUMULATIVE,
    FAILURE,
    GAP_FACTOR,
    GAP_FACTOR_LOG_DERIVATIVE,
    HESSIAN_COUPLING,
    HESSIAN_FACTOR,
    HESSIAN_OPERAND,
    HESSIAN_PRODUCT,
    LOG_ZERO,
    LOWER_THRESHOLD,
    STEP_GRADIENT,
    SUCCESS,
    THRESHOLD,
    THRESHOLD_GAP,
    UPPER_THRESHOLD,
    LinkDerivatives,
)
from fastrater_kernels.numerics import exp, log, logistic
from fastrater_kernels.simd import FloatVector, load, splat, store, where

_STEPS_PER_LOG = 64  # each denominator is at most 2, so a product of this many cannot overflow float32
_MIN_LOGIT_GAP = 1e-9
_MAX_SERIES_GAP = 0.06  # below this, 1 - e^-gap is computed by its Taylor series to avoid cancellation


@helper
def evaluate_sequential(
    link: int,
    location: FloatVector,
    slope: FloatVector,
    category: FloatVector,
    max_category: FloatVector,
    buffer: np.ndarray,
) -> LinkDerivatives:
    """Evaluate the success or the failure link (Linacre 2010), always with step derivatives.

    P(X = x) is a product of logistic(z_k) for each passed step and logistic(-z_k) for each failed step, among the
    steps that exist:

        success    logit P(X > k | X >= k) = z_k            passes every step k < x, and fails step x
        failure    logit P(X = k + 1 | X <= k + 1) = z_k    passes step x - 1, and fails every step k >= x
    """
    passed_start = splat(0) if link == SUCCESS else category - 1
    failed_stop = max_category if link == FAILURE else min(category + 1, max_category)
    log_likelihood = splat(0)
    score = splat(0)
    information = splat(0)
    denominator_product = splat(1)
    k = splat(0)
    for step in range(buffer.shape[1]):
        z = slope * (location - load(buffer, (THRESHOLD, step)))
        pass_probability, fail_probability, denominator = logistic(z)
        is_passed = (k >= passed_start) & (k < category)
        is_failed = (k >= category) & (k < failed_stop)
        # log logistic(z) = min(z, 0) - log(denominator)
        log_likelihood += min(where(is_passed, z, where(is_failed, 0 - z, 0)), 0)
        denominator_product *= where(is_passed | is_failed, denominator, 1)
        if step % _STEPS_PER_LOG == _STEPS_PER_LOG - 1:
            log_likelihood = log_likelihood - log(denominator_product)
            denominator_product = splat(1)
        step_gradient = where(is_passed, fail_probability, where(is_failed, 0 - pass_probability, 0))
        step_information = where(is_passed | is_failed, pass_probability * fail_probability, 0)
        store(buffer, (STEP_GRADIENT, step), step_gradient)
        store(buffer, (HESSIAN_FACTOR, step), step_information)
        score += step_gradient
        information += step_information
        k += 1
    return LinkDerivatives(log_likelihood - log(denominator_product), score, information)


@helper
def prepare_cumulative(
    slope: FloatVector, category: FloatVector, max_category: FloatVector, buffer: np.ndarray
) -> None:
    """Select the two thresholds that bound `category`, and compute the gap factor of `evaluate_cumulative`."""
    lower_threshold = load(buffer, (THRESHOLD, 0))
    upper_threshold = load(buffer, (THRESHOLD, 0))
    gap = splat(1)
    k = splat(1)
    for step in range(1, buffer.shape[1]):
        threshold = load(buffer, (THRESHOLD, step))
        lower_threshold = where(k < category, threshold, lower_threshold)
        upper_threshold = where(category == k, threshold, upper_threshold)
        gap = where(category == k, load(buffer, (THRESHOLD_GAP, step)), gap)
        k += 1

    gap = max(gap * slope, _MIN_LOGIT_GAP)
    exp_negative_gap = exp(0 - gap)
    gap_factor = where(
        gap < _MAX_SERIES_GAP, gap * (1 - gap * (1 / 2 - gap * (1 / 6 - gap * (1 / 24)))), 1 - exp_negative_gap
    )
    is_interior = (category > 0) & (category < max_category)
    store(buffer, LOWER_THRESHOLD, lower_threshold)
    store(buffer, UPPER_THRESHOLD, upper_threshold)
    store(buffer, GAP_FACTOR, where(is_interior, gap_factor, 1))
    store(buffer, GAP_FACTOR_LOG_DERIVATIVE, where(is_interior, exp_negative_gap / gap_factor, 0))


@inlined
def evaluate_cumulative(
    location: FloatVector,
    slope: FloatVector,
    category: FloatVector,
    max_category: FloatVector,
    buffer: np.ndarray,
    with_step_derivatives: bool,
) -> LinkDerivatives:
    """Evaluate the graded response link, logit P(X > k) = z_k (Samejima 1969), after `prepare_cumulative`.

    With a = z_(x - 1) and b = z_x, P(X = x) = logistic(a) - logistic(b) = logistic(a) logistic(-b) (1 - e^(b - a)).
    The last factor, the gap factor, is independent of the location.
    """
    lower_logit = where(category > 0, slope * (location - load(buffer, LOWER_THRESHOLD)), -LOG_ZERO)  # a
    upper_logit = where(category < max_category, slope * (load(buffer, UPPER_THRESHOLD) - location), -LOG_ZERO)  # -b
    p_at_least, p_below, lower_denominator = logistic(lower_logit)  # P(X >= x), P(X < x)
    p_at_most, p_above, upper_denominator = logistic(upper_logit)  # P(X <= x), P(X > x)
    if with_step_derivatives:
        gap_gradient = load(buffer, GAP_FACTOR_LOG_DERIVATIVE)
        k = splat(0)
        for step in range(buffer.shape[1]):
            is_lower = category == k + 1
            is_upper = category == k
            gradient = where(is_lower, p_below + gap_gradient, where(is_upper, 0 - p_above - gap_gradient, 0))
            store(buffer, (STEP_GRADIENT, step), gradient)
            diagonal = where(is_lower, p_at_least * p_below, where(is_upper, p_at_most * p_above, 0))
            store(buffer, (HESSIAN_FACTOR, step), diagonal)
            store(buffer, (HESSIAN_COUPLING, step), where(is_upper, gap_gradient * (1 + gap_gradient), 0))
            k += 1
    log_likelihood = (
        min(lower_logit, 0)
        + min(upper_logit, 0)
        + log(load(buffer, GAP_FACTOR) / (lower_denominator * upper_denominator))
    )
    return LinkDerivatives(log_likelihood, p_below - p_above, p_at_least * p_below + p_at_most * p_above)


@inlined
def multiply_logistic_hessian(link: int, buffer: np.ndarray) -> None:
    """Implement `multiply_hessian` for a Hessian that is diagonal, or tridiagonal for the cumulative link."""
    for step in range(buffer.shape[1]):
        product = load(buffer, (HESSIAN_FACTOR, step)) * load(buffer, (HESSIAN_OPERAND, step))
        if link == CUMULATIVE and step > 0:
            operand_difference = load(buffer, (HESSIAN_OPERAND, step)) - load(buffer, (HESSIAN_OPERAND, step - 1))
            coupling_term = load(buffer, (HESSIAN_COUPLING, step)) * operand_difference
            store(buffer, (HESSIAN_PRODUCT, step - 1), load(buffer, (HESSIAN_PRODUCT, step - 1)) - coupling_term)
            product += coupling_term
        store(buffer, (HESSIAN_PRODUCT, step), product)
