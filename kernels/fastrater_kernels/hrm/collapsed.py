"""The collapsed posterior: the ideal categories are summed out, and each ability is summed over a lattice.

A position holds the non-ability parameters, followed by the abilities' log SD. Parameters in logits are standardised,
that is, divided by the abilities' SD, and so are their terms' estimated prior SDs. The thresholds scale with the
abilities along a ridge of the posterior, and in these units the ridge is straight.

A standardised ability is one of 32 equally spaced nodes plus an offset. Conditional on the offsets, the sum over nodes
is exact, so a sampler that uses it is exact at any spacing. If the abilities' posteriors are wider than the spacing,
the offsets carry no information, so conditioning on them does not slow mixing. Each lane is one node.

Performances that differ only in their person share a task, and thus one table of category weights at the nodes.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import int64

from fastrater_kernels.design import KernelDesign, count_structural_blocks
from fastrater_kernels.hrm.ideal import (
    CategoryWeights,
    accumulate_step_gradients,
    fill_category_likelihoods,
    multiply_scaled,
    sum_categories,
)
from fastrater_kernels.hrm.rater_stage import (
    GRADIENT_SUM_COUNT,
    UNROLLED_THRESHOLD_COUNT,
    RaterStage,
    accumulate_rater_derivatives,
    evaluate_rater_stage,
    fill_confusion_counts,
)
from fastrater_kernels.jit import helper, inlined, kernel
from fastrater_kernels.numerics import exp, sample_uniform
from fastrater_kernels.prior import FIXED, KernelPrior, constrain_block
from fastrater_kernels.simd import (
    LANE_COUNT,
    FloatVector,
    convert_to_float,
    get_lane_indices,
    load,
    reduce_add,
    reduce_min_max,
    splat,
    store,
    where,
)

NODE_SPACING = 0.28  # in units of the abilities' SD
# The logits that an offset may add between the end categories. More would amplify weights that `exp` has truncated.
MAX_OFFSET_LOGITS = 25.0
CENTER_NODE = (LANE_COUNT - 1) / 2
_EXCLUDED_EXPONENT = -(1 << 28)  # keeps an excluded node out of the maximum exponent


class Lattice(NamedTuple):
    """The tasks, each person's offset, and the workspace of the sum over nodes."""

    task: np.ndarray  # [performance]
    max_category: np.ndarray  # [task]
    value_indices: np.ndarray  # [task, column]: the values that the task depends on
    loadings: np.ndarray  # [step, column]: each value's coefficient in the step's log odds
    offsets: np.ndarray  # [person], standardised
    node_posterior: np.ndarray  # [person, node]
    weight_table: np.ndarray  # [task, category, node]: category probabilities at offset 0, scaled to a maximum of 1
    step_gradients: np.ndarray  # [task, step, node]
    category_likelihoods: np.ndarray  # [category, performance]
    offset_factors: np.ndarray  # [category, person]: the exponential tilting of the weights by the person's offset


class CollapsedDensity(NamedTuple):
    """The inputs and workspace of `evaluate_collapsed_density`."""

    lattice: Lattice
    is_logit: np.ndarray  # [term], with a final False for fixed parameters
    prior_log_sd: np.ndarray  # [term]; standardised if it is estimated and the term is in logits
    prior_precision: np.ndarray  # [term], in the position's units
    parameters: np.ndarray  # [parameter]: the last position, unstandardised
    values: np.ndarray  # [value], at the last position
    value_gradient: np.ndarray  # [value], of the log-likelihood
    rater_sums: np.ndarray  # [rater * GRADIENT_SUM_COUNT]; zero between calls


@kernel
def evaluate_collapsed_density(
    design: KernelDesign,
    prior: KernelPrior,
    stage: RaterStage,
    density: CollapsedDensity,
    position: np.ndarray,
    gradient: np.ndarray,
) -> float:
    """Return the log posterior at `position`, up to a constant, and fill `gradient`.

    The result is NaN if an offset exceeds MAX_OFFSET_LOGITS, where the sum would be inexact.
    """
    person_sd = math.exp(position[-1])
    for index in range(len(position) - 1):
        density.parameters[index] = position[index] * (
            person_sd if density.is_logit[prior.term_indices[index]] else 1.0
        )
        density.value_gradient[index] = 0
    for block_index in range(count_structural_blocks(design)):
        constrain_block(prior, design.blocks[block_index], density.parameters, density.values)
    reference_log_likelihood = evaluate_rater_stage(stage, density.values, design.step_log_likelihood_ratios)
    relative_log_likelihood, log_sd_gradient = _sum_over_lattice(
        design, density.lattice, density.values, person_sd, density.value_gradient
    )

    _fill_rater_gradient(design, stage, density)
    for block_index in range(count_structural_blocks(design)):
        _apply_transposed_bases(prior, design.blocks[block_index], density.value_gradient, gradient)
    log_prior = _apply_prior(prior, density, position, log_sd_gradient, gradient)
    return reference_log_likelihood + relative_log_likelihood + log_prior


@helper
def _fill_rater_gradient(design: KernelDesign, stage: RaterStage, density: CollapsedDensity) -> None:
    """Fill the raters' entries of `value_gradient` with the expected complete-data gradient (Fisher's identity)."""
    ratings, scales, all_persons, log_probabilities, probabilities, confusion_counts = stage
    sums = density.rater_sums
    fill_confusion_counts(ratings, design.exceedance_probabilities, all_persons, confusion_counts)
    accumulate_rater_derivatives(
        scales, density.values, log_probabilities, probabilities, confusion_counts, int64(GRADIENT_SUM_COUNT), sums
    )
    for rater in range(len(sums) // GRADIENT_SUM_COUNT):
        rater_sums = sums[rater * GRADIENT_SUM_COUNT :]
        bias_index = scales.value_offset + 2 * rater
        density.value_gradient[bias_index] = rater_sums[1]
        density.value_gradient[bias_index + 1] = rater_sums[2]
        if scales.log_sd_intercept_index >= 0:
            density.value_gradient[scales.log_sd_intercept_index] += rater_sums[2]
        for index in range(GRADIENT_SUM_COUNT):
            rater_sums[index] = 0


@helper
def _apply_transposed_bases(
    prior: KernelPrior, block: np.void, value_gradient: np.ndarray, gradient: np.ndarray
) -> None:
    """Convert a block's gradient with respect to its values into that with respect to its parameters."""
    for element in range(block["element_count"]):
        start = block["start"] + element * block["width"]
        basis = prior.basis_indices[block["element_start"] + element]
        for slot in range(block["width"]):
            gradient[start + slot] = 0
            for value_slot in range(block["width"]):
                gradient[start + slot] += prior.bases[basis, value_slot, slot] * value_gradient[start + value_slot]


@helper
def _apply_prior(
    prior: KernelPrior, density: CollapsedDensity, position: np.ndarray, log_sd_gradient: float, gradient: np.ndarray
) -> float:
    """Return the log prior of `position`, with the Jacobian of the standardisation.

    On entry, `gradient` is that of the log-likelihood with respect to the parameters. On exit, it is that of the log
    posterior with respect to the position.
    """
    parameter_count = len(position) - 1
    person_log_sd = position[parameter_count]
    person_sd = math.exp(person_log_sd)
    log_prior = 0.0
    for term_index in range(len(prior.terms)):
        term = prior.terms[term_index]
        term_log_sd = density.prior_log_sd[term_index]
        if density.is_logit[term_index] and term["is_sd_estimated"]:
            deviation = term_log_sd + person_log_sd - term["log_sd"]
            log_prior -= 0.5 * deviation * deviation
            log_sd_gradient -= deviation
        elif density.is_logit[term_index]:
            term_log_sd -= person_log_sd
        density.prior_precision[term_index] = math.exp(-2 * term_log_sd)

    for index in range(parameter_count):
        term_index = prior.term_indices[index]
        if term_index == FIXED:
            gradient[index] = 0
            continue
        deviation = position[index] - prior.mean[index]  # logits have prior mean 0, so the unit does not matter
        penalty_gradient = density.prior_precision[term_index] * deviation
        log_prior -= 0.5 * penalty_gradient * deviation
        if density.is_logit[term_index]:
            log_sd_gradient += gradient[index] * density.parameters[index]
            gradient[index] *= person_sd
            if not prior.terms[term_index]["is_sd_estimated"]:
                log_prior += person_log_sd
                log_sd_gradient = log_sd_gradient + 1 - penalty_gradient * deviation
        gradient[index] -= penalty_gradient

    person_term = prior.terms[prior.term_indices[parameter_count]]
    gradient[parameter_count] = log_sd_gradient if person_term["is_sd_estimated"] else 0.0
    return log_prior


@helper
def set_offsets(lattice: Lattice, abilities: np.ndarray, person_sd: float) -> None:
    """Set each person's offset to the standardised ability minus its nearest node."""
    for person in range(len(abilities)):
        standardized = abilities[person] / person_sd
        node = min(max(math.floor(standardized / NODE_SPACING + CENTER_NODE + 0.5), 0), LANE_COUNT - 1)
        lattice.offsets[person] = standardized - (node - CENTER_NODE) * NODE_SPACING


@helper
def sample_abilities(lattice: Lattice, person_sd: float, key: np.uint64, abilities: np.ndarray) -> None:
    """Fill `abilities` by inverse transform sampling from the node posteriors of the last density evaluation."""
    for person in range(len(abilities)):
        posterior = lattice.node_posterior[person]
        remaining_mass = sample_uniform(key, person) * reduce_add(load(posterior, 0))
        node = 0
        while node < LANE_COUNT and remaining_mass > posterior[node]:
            remaining_mass -= posterior[node]
            node += 1
        if node == LANE_COUNT:  # rounding error: use the last node with substantial weight
            node = reduce_min_max(where(load(posterior, 0) > 0.5 / LANE_COUNT, get_lane_indices(), 0))[1]
        abilities[person] = ((node - CENTER_NODE) * NODE_SPACING + lattice.offsets[person]) * person_sd


@helper
def _sum_over_lattice(
    design: KernelDesign, lattice: Lattice, values: np.ndarray, person_sd: float, value_gradient: np.ndarray
) -> tuple[float, float]:
    """Return the log-likelihood minus that of the reference categories, and its derivative.

    The derivative is with respect to the abilities' log SD. The design's log-likelihood ratios must be current. Add to
    `value_gradient`, and fill the node posteriors and the design's exceedance probabilities.
    """
    if not _fill_offset_factors(lattice, person_sd):
        return math.nan, 0.0
    _fill_weight_table(lattice, values, _get_nodes() * person_sd)
    log_scale = fill_category_likelihoods(design, lattice.category_likelihoods)
    threshold_count = len(design.exceedance_probabilities)
    if threshold_count == UNROLLED_THRESHOLD_COUNT:
        log_likelihood, sd_gradient = _sum_over_persons(design, lattice, UNROLLED_THRESHOLD_COUNT)
    else:
        log_likelihood, sd_gradient = _sum_over_persons(design, lattice, threshold_count)
    for task in range(len(lattice.max_category)):
        for step in range(lattice.max_category[task]):
            step_gradient = reduce_add(load(lattice.step_gradients, (task, step)))
            for column in range(lattice.value_indices.shape[1]):
                value_gradient[lattice.value_indices[task, column]] += step_gradient * lattice.loadings[step, column]
    return log_scale + log_likelihood, sd_gradient * person_sd


@inlined
def _get_nodes() -> FloatVector:
    return (convert_to_float(get_lane_indices()) - CENTER_NODE) * NODE_SPACING


@helper
def _fill_offset_factors(lattice: Lattice, person_sd: float) -> bool:
    """Fill `offset_factors`, and return whether every offset is within MAX_OFFSET_LOGITS."""
    threshold_count = len(lattice.offset_factors) - 1
    max_squared_offset = splat(0)
    for person in range(0, len(lattice.offsets), LANE_COUNT):
        offset = load(lattice.offsets, person) * person_sd
        max_squared_offset = max(max_squared_offset, offset * offset)
        for category in range(threshold_count + 1):
            store(lattice.offset_factors, (category, person), exp(offset * (category - threshold_count / 2)))
    return reduce_add(where(max_squared_offset <= (MAX_OFFSET_LOGITS / threshold_count) ** 2, 0, 1)) == 0


@helper
def _fill_weight_table(lattice: Lattice, values: np.ndarray, abilities: FloatVector) -> None:
    """Fill `weight_table` by the partial credit model, and clear `step_gradients`."""
    table = lattice.weight_table
    for task in range(len(table)):
        logit = splat(0)
        max_logit = splat(0)
        store(table, (task, 0), logit)
        for step in range(lattice.max_category[task]):
            log_odds = 0.0
            for column in range(lattice.value_indices.shape[1]):
                log_odds += values[lattice.value_indices[task, column]] * lattice.loadings[step, column]
            logit += abilities + log_odds
            max_logit = max(max_logit, logit)
            store(table, (task, step + 1), logit)
            store(lattice.step_gradients, (task, step), splat(0))
        for category in range(lattice.max_category[task] + 1):
            store(table, (task, category), exp(load(table, (task, category)) - max_logit))


@inlined
def _sum_over_persons(design: KernelDesign, lattice: Lattice, threshold_count: int) -> tuple[float, float]:
    """Return the scaled log-likelihood and its derivative with respect to the abilities' SD.

    The loops are separate so that the processor can overlap the long dependency chains of consecutive persons.
    """
    person_count = np.uint64(len(design.person_offsets) - 1)
    log_likelihood = 0.0
    for person in range(person_count):
        log_likelihood += _fill_node_posterior(design, lattice, threshold_count, person)
    sd_gradient = splat(0)
    for person in range(person_count):
        ability_score = _accumulate_person_gradients(design, lattice, threshold_count, person)
        sd_gradient += ability_score * (_get_nodes() + lattice.offsets[person])
    return log_likelihood, float(reduce_add(sd_gradient))


@inlined
def _get_row_range(design: KernelDesign, person: int) -> tuple[np.uint64, np.uint64]:
    return np.uint64(design.person_offsets[person]), np.uint64(design.person_offsets[person + np.uint64(1)])


@inlined
def _fill_node_posterior(design: KernelDesign, lattice: Lattice, threshold_count: int, person: int) -> float:
    """Fill the person's posterior over the nodes, and return its log normaliser.

    An offset larger than half the spacing comes from an ability outside the lattice, and admits only the end node.
    """
    offset = lattice.offsets[person]
    nodes = _get_nodes()
    node_bound = -CENTER_NODE if abs(offset) <= NODE_SPACING / 2 else (CENTER_NODE - 0.5) * NODE_SPACING
    is_admissible = nodes * math.copysign(1, offset) > node_bound
    mantissa = splat(1)
    exponent = where(is_admissible, get_lane_indices() * 0, _EXCLUDED_EXPONENT)
    row_start, row_stop = _get_row_range(design, person)
    for row in range(row_start, row_stop):
        weights = CategoryWeights(lattice.weight_table, lattice.task[row], lattice.offset_factors, person)
        prior_mass, joint_mass = sum_categories(weights, lattice.category_likelihoods, row, threshold_count)
        mantissa, exponent = multiply_scaled(mantissa, exponent, joint_mass / prior_mass)

    abilities = nodes + offset
    max_exponent = reduce_min_max(exponent)[1]
    logit = convert_to_float(exponent - max_exponent) * math.log(2) - abilities * abilities * 0.5
    weight = where(is_admissible, exp(logit) * mantissa, 0)
    normalizer = reduce_add(weight)
    store(lattice.node_posterior, person, weight * (1 / normalizer))
    return max_exponent * math.log(2) + math.log(normalizer)


@inlined
def _accumulate_person_gradients(
    design: KernelDesign, lattice: Lattice, threshold_count: int, person: int
) -> FloatVector:
    """Run `accumulate_step_gradients` on the person's rows. Return the ability's score times each node's posterior."""
    posterior = load(lattice.node_posterior, person)
    ability_score = splat(0)
    row_start, row_stop = _get_row_range(design, person)
    for row in range(row_start, row_stop):
        task = lattice.task[row]
        ability_score = accumulate_step_gradients(
            CategoryWeights(lattice.weight_table, task, lattice.offset_factors, person),
            lattice.category_likelihoods,
            row,
            threshold_count,
            posterior,
            design.exceedance_probabilities,
            task,
            lattice.step_gradients,
            ability_score,
        )
    return ability_score
