"""A smooth transform that makes the cumulative link's thresholds ascending, so that estimators are unconstrained.

Each gap g between consecutive thresholds becomes softplus(8 g) / 8 + 1e-4, which differs from g by less than 0.003
for g >= 0.5 logits. The transform preserves the mean of the thresholds.
"""

import numpy as np

from fastrater_kernels.jit import helper, inlined
from fastrater_kernels.links.buffer import SOFTPLUS_DERIVATIVE_COMPLEMENT, THRESHOLD, THRESHOLD_GAP
from fastrater_kernels.numerics import log, logistic
from fastrater_kernels.simd import FloatVector, load, splat, store, where

SOFTPLUS_SHARPNESS = 8.0
MIN_THRESHOLD_GAP = 1e-4


@helper
def order_thresholds(max_category: FloatVector, buffer: np.ndarray) -> None:
    """Transform the THRESHOLD row in place, and fill the THRESHOLD_GAP and SOFTPLUS_DERIVATIVE_COMPLEMENT rows."""
    previous = load(buffer, (THRESHOLD, 0))
    offset = splat(0)  # the cumulative increase of the gaps
    offset_sum = splat(0)
    k = splat(1)
    for step in range(1, buffer.shape[1]):
        threshold = load(buffer, (THRESHOLD, step))
        _, derivative_complement, denominator = logistic((threshold - previous) * SOFTPLUS_SHARPNESS)
        # softplus(x) = max(x, 0) + log(1 + e^-|x|)
        smoothing = log(denominator) * (1 / SOFTPLUS_SHARPNESS) + MIN_THRESHOLD_GAP
        store(buffer, (THRESHOLD_GAP, step), max(threshold - previous, 0) + smoothing)
        offset += smoothing - min(threshold - previous, 0)
        offset_sum += where(k < max_category, offset, 0)
        store(buffer, (SOFTPLUS_DERIVATIVE_COMPLEMENT, step), where(k < max_category, derivative_complement, 0))
        store(buffer, (THRESHOLD, step), threshold + offset)
        previous = threshold
        k += 1
    _subtract_from_steps(buffer[THRESHOLD], offset_sum / max_category)


@helper
def apply_ordering_jvp(tangent: np.ndarray, max_category: FloatVector, buffer: np.ndarray) -> None:
    """Multiply `tangent` [step, lane] in place by the Jacobian of the last `order_thresholds` call on `buffer`."""
    previous = load(tangent, 0)
    offset = splat(0)
    offset_sum = splat(0)
    k = splat(1)
    for step in range(1, buffer.shape[1]):
        current = load(tangent, step)
        offset -= load(buffer, (SOFTPLUS_DERIVATIVE_COMPLEMENT, step)) * (current - previous)
        offset_sum += where(k < max_category, offset, 0)
        store(tangent, step, current + offset)
        previous = current
        k += 1
    _subtract_from_steps(tangent, offset_sum / max_category)


@helper
def apply_ordering_vjp(gradient: np.ndarray, max_category: FloatVector, buffer: np.ndarray) -> None:
    """Convert `gradient` [step, lane] in place from the ordered thresholds to the unconstrained ones.

    This multiplies by the transposed Jacobian of the last `order_thresholds` call on `buffer`.
    """
    step_count = buffer.shape[1]
    mean = splat(0)
    for step in range(step_count):
        mean += load(gradient, step)
    mean /= max_category

    centered_suffix_sum = splat(0)
    upper_gap_term = splat(0)
    k = splat(step_count - 1)
    for step in range(step_count - 1, 0, -1):
        step_gradient = load(gradient, step)
        centered_suffix_sum += where(k < max_category, step_gradient - mean, 0)
        lower_gap_term = load(buffer, (SOFTPLUS_DERIVATIVE_COMPLEMENT, step)) * centered_suffix_sum
        store(gradient, step, step_gradient + upper_gap_term - lower_gap_term)
        upper_gap_term = lower_gap_term
        k -= 1
    store(gradient, 0, load(gradient, 0) + upper_gap_term)


@inlined
def _subtract_from_steps(values: np.ndarray, offset: FloatVector) -> None:
    """Subtract `offset` from every step of `values` [step, lane]."""
    for step in range(len(values)):
        store(values, step, load(values, step) - offset)
