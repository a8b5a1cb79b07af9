"""The prior, the constraining transform, and updates along directions that leave the likelihood invariant.

Estimators update `parameters`, which are unconstrained, with independent normal priors. Each element's basis maps them
linearly to the constrained `values` that the likelihood reads, and so encodes every constraint.
"""

import math
from typing import NamedTuple

import numpy as np

from fastrater_kernels.jit import helper, inlined, kernel
from fastrater_kernels.numerics import sample_normal

FIXED = -1  # the entry of `KernelPrior.term_indices` for a parameter that is not estimated

TERM_DTYPE = np.dtype(
    [
        ("block_index", np.int64),
        ("first_slot", np.int64),
        ("slot_count", np.int64),
        ("log_sd", np.float64),  # the log prior SD or, if that is estimated, the mean of its normal hyperprior of SD 1
        ("is_sd_estimated", np.int64),
    ]
)


class KernelPrior(NamedTuple):
    """Independent normal priors with one SD per term, and the bases of the constraining transform."""

    terms: np.ndarray  # [term], of TERM_DTYPE
    term_indices: np.ndarray  # [parameter]
    mean: np.ndarray  # [parameter]
    basis_indices: np.ndarray  # [element]
    bases: np.ndarray  # [basis, slot, slot]


class TranslationSets(NamedTuple):
    """Sets of parameters whose joint translation leaves every rating's likelihood unchanged, in CSR format."""

    offsets: np.ndarray  # [set + 1]: each set's first member
    parameter_indices: np.ndarray  # [member]
    signs: np.ndarray  # [member]: the direction of the translation, +1 or -1


@inlined
def constrain_element(
    prior: KernelPrior, block: np.void, width: int, element: int, parameters: np.ndarray, values: np.ndarray
) -> None:
    """Set one element's `values` to basis @ `parameters`. Without thresholds, the basis is the identity."""
    start = block["start"] + element * width
    if not block["has_thresholds"]:
        for slot in range(width):
            values[start + slot] = parameters[start + slot]
        return
    basis = prior.bases[prior.basis_indices[block["element_start"] + element]]
    for slot in range(width):
        value = 0.0
        for column in range(width):
            value += basis[slot, column] * parameters[start + column]
        values[start + slot] = value


@helper
def constrain_block(prior: KernelPrior, block: np.void, parameters: np.ndarray, values: np.ndarray) -> None:
    """Compute the `values` of every element of `block` from `parameters`."""
    if block["has_thresholds"]:
        for element in range(block["element_count"]):
            constrain_element(prior, block, block["width"], element, parameters, values)
        return
    block_parameters = parameters[block["start"] :]
    block_values = values[block["start"] :]
    for index in range(block["element_count"] * block["width"]):
        block_values[index] = block_parameters[index]


@kernel
def translate_parameter_sets(
    prior: KernelPrior,
    translation_sets: TranslationSets,
    term_precisions: np.ndarray,
    key: np.uint64,
    noise_scale: float,
    parameters: np.ndarray,
) -> None:
    """Translate each set in place, by a generalised Gibbs step (Liu and Sabatti 2000) or to its conditional mode.

    Only the prior depends on the translation t, so t ~ Normal(g / p, variance 1 / p). Over the set's members,
    p = sum(precision) and g = sum(precision * sign * (mean - parameter)).

    Args:
        term_precisions: [term], 1 / prior SD^2.
        noise_scale: 1 for an exact draw, or 0 for the mode.
    """
    for set_index in range(len(translation_sets.offsets) - 1):
        start = translation_sets.offsets[set_index]
        stop = translation_sets.offsets[set_index + 1]
        parameter_indices = translation_sets.parameter_indices[start:stop]
        signs = translation_sets.signs[start:stop]

        gradient = 0.0
        total_precision = 0.0
        for member in range(len(parameter_indices)):
            index = parameter_indices[member]
            precision = term_precisions[prior.term_indices[index]]
            total_precision += precision
            gradient += precision * signs[member] * (prior.mean[index] - parameters[index])

        noise = noise_scale * sample_normal(key, set_index) / math.sqrt(total_precision)
        translation = gradient / total_precision + noise
        for member in range(len(parameter_indices)):
            parameters[parameter_indices[member]] += signs[member] * translation
