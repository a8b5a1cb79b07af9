"""Dispatch on the link at run time, so that one compiled kernel serves every link."""

import numpy as np

from fastrater_kernels.jit import helper, inlined
from fastrater_kernels.links.adjacent import (
    evaluate_adjacent_by_horner,
    evaluate_latent_category,
    multiply_adjacent_hessian,
    prepare_adjacent,
)
from fastrater_kernels.links.buffer import (
    ADJACENT,
    CUMULATIVE,
    HESSIAN_PRODUCT,
    LATENT_CATEGORY,
    POSTERIOR_ROW_OFFSET,
    LinkDerivatives,
)
from fastrater_kernels.links.logistic import (
    evaluate_cumulative,
    evaluate_sequential,
    multiply_logistic_hessian,
    prepare_cumulative,
)
from fastrater_kernels.simd import FloatVector, load, store


@inlined
def prepare_link(
    link: int, slope: FloatVector, category: FloatVector, max_category: FloatVector, buffer: np.ndarray
) -> None:
    """Precompute the part of `evaluate_link` that is independent of the location, from the thresholds in `buffer`."""
    if link == CUMULATIVE:
        prepare_cumulative(slope, category, max_category, buffer)
    elif link in (ADJACENT, LATENT_CATEGORY):
        prepare_adjacent(slope, category, max_category, buffer)


@inlined
def evaluate_link(
    link: int,
    location: FloatVector,
    slope: FloatVector,
    category: FloatVector,
    max_category: FloatVector,
    buffer: np.ndarray,
    with_step_derivatives: bool,
) -> LinkDerivatives:
    """Return the log-likelihood of `category` and its derivatives. `prepare_link` must be called first.

    If `with_step_derivatives` is true, also fill the STEP_GRADIENT row and the rows that `multiply_hessian` reads.
    """
    if link == ADJACENT:
        return evaluate_adjacent_by_horner(location, slope, category, max_category, buffer, with_step_derivatives)
    if link == CUMULATIVE:
        return evaluate_cumulative(location, slope, category, max_category, buffer, with_step_derivatives)
    if link == LATENT_CATEGORY:
        return evaluate_latent_category(location, slope, category, max_category, buffer, with_step_derivatives)
    return evaluate_sequential(link, location, slope, category, max_category, buffer)


@helper
def multiply_hessian(link: int, buffer: np.ndarray) -> None:
    """Set the HESSIAN_PRODUCT row to the negated Hessian in z times the HESSIAN_OPERAND row, in O(steps) time."""
    if link not in (ADJACENT, LATENT_CATEGORY):
        multiply_logistic_hessian(link, buffer)
        return
    multiply_adjacent_hessian(buffer, buffer)
    if link == LATENT_CATEGORY:
        multiply_adjacent_hessian(buffer[POSTERIOR_ROW_OFFSET:], buffer)
        for step in range(buffer.shape[1]):
            prior_product = load(buffer, (HESSIAN_PRODUCT, step))
            posterior_product = load(buffer, (POSTERIOR_ROW_OFFSET + HESSIAN_PRODUCT, step))
            store(buffer, (HESSIAN_PRODUCT, step), prior_product - posterior_product)
