"""Simultaneous Metropolis-Hastings steps for a block's elements, which share no rating and so are independent.

With G the gradient of the log posterior and H its information, the Newton proposal is normal with mean x + h G / H and
variance h (2 - h) / H. For a normal posterior it is always accepted: h = 1 is a Gibbs draw, and h > 1 over-relaxes
(Adler 1981), which accelerates the directions in which Gibbs sampling mixes slowly. Warm-up estimates H, and reduces
the step size h for elements with skewed posteriors.

The posterior of an ability with an extreme or nearly extreme score is too skewed for any h. The smaller its h, the more
often it gets an independence proposal instead, from a logistic distribution with its warm-up mean and variance.
"""

import math
from typing import NamedTuple

import numpy as np

from fastrater_kernels.gibbs.state import GibbsState, GibbsWorkspace, StepContext
from fastrater_kernels.jit import helper, inlined
from fastrater_kernels.likelihood import count_sums_per_element
from fastrater_kernels.numerics import derive_key, sample_normal, sample_uniform
from fastrater_kernels.prior import FIXED, KernelPrior, constrain_element

_MAX_STEP_SIZE = 1.4  # above it, the ESS of variances falls by more than that of means rises
# Of a quarter-length or independence proposal, either of which lets an element leave a steep tail.
_MIN_FALLBACK_PROBABILITY = 0.1
_MAX_INDEPENDENCE_PROBABILITY = 0.8
_LOGISTIC_SCALE = 0.65  # of the independence proposal, in posterior SDs; 0.55 would match the variance
_SCALAR_TARGET_ACCEPTANCE = 0.85
_VECTOR_TARGET_ACCEPTANCE = 0.65
_INDEPENDENCE_STEP = 0.0  # the step size that denotes an independence proposal
_FORCED_ACCEPTANCE_GAIN = 6.0  # per slot: warm-up accepts a larger gain in log density whatever the proposal ratio


class BlockUpdate(NamedTuple):
    """One worker's inputs for updating a block."""

    prior: KernelPrior
    state: GibbsState
    workspace: GibbsWorkspace
    context: StepContext
    accumulator_count: int  # the number of per-chunk copies in `workspace.sums`
    cholesky_buffer: np.ndarray  # [row, slot]: a Cholesky factor, then a whitened gradient, then a temporary row


@helper
def run_element_steps(
    update: BlockUpdate, block: np.void, is_accept_phase: bool, element_start: int, element_stop: int
) -> None:
    """Run one phase of the step for a range of elements: propose, or accept or reject.

    `workspace.sums` must hold the derivatives at the current parameters, or at the proposal in the accept phase. They
    are reset to 0.
    """
    if block["width"] == 1:  # a constant width lets LLVM remove the loops over slots
        _run_phase(update, block, 1, is_accept_phase, element_start, element_stop)
    else:
        _run_phase(update, block, block["width"], is_accept_phase, element_start, element_stop)


@inlined
def _run_phase(
    update: BlockUpdate, block: np.void, width: int, is_accept_phase: bool, element_start: int, element_stop: int
) -> None:
    context = update.context
    workspace = update.workspace
    with_information = context.information_weight > 0 and not is_accept_phase
    stride = count_sums_per_element(width, with_information)
    for element in range(element_start, element_stop):
        sums = workspace.sums[element * stride :]
        for chunk in range(1, update.accumulator_count):
            for index in range(stride):
                sums[index] += sums[chunk * block["element_count"] * stride + index]
                sums[chunk * block["element_count"] * stride + index] = 0
        if with_information:
            _update_information(update, block, width, element, sums)

        parameters = workspace.proposal if is_accept_phase else update.state.parameters
        log_density = sums[0] + _whiten_gradient(update, block, width, element, sums, parameters)
        key = derive_key(context.key, element)
        step_size = _choose_step_size(update, block, width, element, sample_uniform(key, 0))
        if is_accept_phase:
            _accept_or_reject(update, block, width, element, key, step_size, log_density, sums[0])
        else:
            workspace.log_density[element] = log_density
            workspace.log_likelihood[element] = sums[0]
            if step_size == _INDEPENDENCE_STEP:
                _propose_independent(update, block, element, sample_uniform(key, 2))
            else:
                _propose_newton_step(update, block, width, element, key, step_size)
            constrain_element(update.prior, block, width, element, workspace.proposal, workspace.values)
        for index in range(stride):
            sums[index] = 0


@inlined
def _update_information(update: BlockUpdate, block: np.void, width: int, element: int, sums: np.ndarray) -> None:
    """Add basis' @ information @ basis, this sweep's unconstrained information, to the element's running average."""
    basis = update.prior.bases[update.prior.basis_indices[block["element_start"] + element]]
    average = update.state.information[block["matrix_start"] + element * width * width :]
    weight = update.context.information_weight
    product_row = update.cholesky_buffer[width]  # one row of basis' @ information
    for slot in range(width):
        for i in range(width):
            product_row[i] = 0
            for j in range(width):
                product_row[i] += basis[j, slot] * sums[1 + width + max(i, j) * width + min(i, j)]
        for column in range(slot + 1):
            entry = 0.0
            for i in range(width):
                entry += product_row[i] * basis[i, column]
            average[slot * width + column] += weight * (entry - average[slot * width + column])


@inlined
def _whiten_gradient(
    update: BlockUpdate, block: np.void, width: int, element: int, sums: np.ndarray, parameters: np.ndarray
) -> float:
    """Factor H = L L' and solve L u = G in `cholesky_buffer`, and return the element's log prior at `parameters`.

    The diagonal of L is stored inverted. A fixed slot has u = 0 and a unit row of L.
    """
    prior = update.prior
    factor = update.cholesky_buffer
    whitened_gradient = update.cholesky_buffer[width]
    basis = prior.bases[prior.basis_indices[block["element_start"] + element]]
    information = update.state.information[block["matrix_start"] + element * width * width :]
    offset = block["start"] + element * width
    log_prior = 0.0
    for slot in range(width):
        term_index = prior.term_indices[offset + slot]
        if term_index == FIXED:
            for column in range(slot):
                factor[slot, column] = 0
            factor[slot, slot] = 1
            whitened_gradient[slot] = 0
            continue

        precision = update.workspace.precision[term_index]
        deviation = parameters[offset + slot] - prior.mean[offset + slot]
        log_prior -= 0.5 * precision * deviation * deviation
        gradient = -precision * deviation
        diagonal = information[slot * width + slot] + precision
        for value_slot in range(width):
            gradient += basis[value_slot, slot] * sums[1 + value_slot]
        for column in range(slot):
            entry = 0.0 if prior.term_indices[offset + column] == FIXED else information[slot * width + column]
            for earlier_column in range(column):
                entry -= factor[slot, earlier_column] * factor[column, earlier_column]
            entry *= factor[column, column]
            factor[slot, column] = entry
            diagonal -= entry * entry
            gradient -= entry * whitened_gradient[column]
        factor[slot, slot] = 1 / math.sqrt(max(diagonal, precision))
        whitened_gradient[slot] = gradient * factor[slot, slot]
    return log_prior


@inlined
def _has_independence_proposal(block: np.void, width: int) -> bool:
    """Return whether the block is latent and scalar, as the univariate logistic proposal requires."""
    return width == 1 and block["is_latent"] != 0


@inlined
def _choose_step_size(update: BlockUpdate, block: np.void, width: int, element: int, variate: float) -> float:
    """Return the step size, or _INDEPENDENCE_STEP, that a uniform `variate` selects. Both phases get the same one."""
    step_size = update.state.step_size[block["element_start"] + element]
    if not _has_independence_proposal(block, width):
        return step_size / 4 if variate < _MIN_FALLBACK_PROBABILITY else step_size
    probability = min(max(2 * (_MAX_STEP_SIZE - step_size), _MIN_FALLBACK_PROBABILITY), _MAX_INDEPENDENCE_PROBABILITY)
    return _INDEPENDENCE_STEP if variate < probability and update.state.ability_variance[element] > 0 else step_size


@helper
def _propose_independent(update: BlockUpdate, block: np.void, element: int, variate: float) -> None:
    """Propose an ability from the logistic distribution, by inverting its CDF at a uniform `variate`.

    The reverse density is already known, so `negative_log_proposal_density` receives the whole log proposal ratio.
    """
    state = update.state
    workspace = update.workspace
    index = block["start"] + element
    if update.prior.term_indices[index] == FIXED:
        workspace.negative_log_proposal_density[element] = 0
        return
    mean = state.ability_mean[element]
    scale = _LOGISTIC_SCALE * max(math.sqrt(state.ability_variance[element]), update.cholesky_buffer[0, 0])
    workspace.proposal[index] = mean + scale * math.log(variate / (1 - variate))
    current_distance = abs(state.parameters[index] - mean) / scale
    forward_density = variate * (1 - variate)
    log_denominator = math.log((1 + math.exp(-current_distance)) ** 2 * forward_density)
    workspace.negative_log_proposal_density[element] = -current_distance - log_denominator


@inlined
def _propose_newton_step(
    update: BlockUpdate, block: np.void, width: int, element: int, key: np.uint64, step_size: float
) -> None:
    """Propose x + d, solving L' d = h u + sqrt(h (2 - h)) noise by back substitution."""
    workspace = update.workspace
    factor = update.cholesky_buffer
    whitened_gradient = update.cholesky_buffer[width]
    displacement = update.cholesky_buffer[-1]
    offset = block["start"] + element * width
    noise_sd = math.sqrt(step_size * (2 - step_size))
    negative_log_density = 0.0
    for slot in range(width - 1, -1, -1):
        noise = 0.0 if update.prior.term_indices[offset + slot] == FIXED else sample_normal(key, 2 + slot)
        negative_log_density += 0.5 * noise * noise
        residual = step_size * whitened_gradient[slot] + noise_sd * noise
        workspace.whitened_step[offset + slot] = residual
        for later_slot in range(slot + 1, width):
            residual -= factor[later_slot, slot] * displacement[later_slot]
        displacement[slot] = residual * factor[slot, slot]
        workspace.proposal[offset + slot] = update.state.parameters[offset + slot] + displacement[slot]
    workspace.negative_log_proposal_density[element] = negative_log_density


@inlined
def _accept_or_reject(
    update: BlockUpdate,
    block: np.void,
    width: int,
    element: int,
    key: np.uint64,
    step_size: float,
    log_density: float,
    log_likelihood: float,
) -> None:
    """Apply the Metropolis-Hastings test, given the proposal's `log_density` and `log_likelihood`. NaN is rejected."""
    state = update.state
    workspace = update.workspace
    is_warmup = update.context.adaptation_rate > 0
    offset = block["start"] + element * width
    reverse_squared_norm = 0.0
    for slot in range(width):
        reverse_noise = workspace.whitened_step[offset + slot] + step_size * update.cholesky_buffer[width, slot]
        reverse_squared_norm += reverse_noise * reverse_noise
    gain = log_density - workspace.log_density[element]
    log_proposal_ratio = workspace.negative_log_proposal_density[element]
    if step_size != _INDEPENDENCE_STEP:
        log_proposal_ratio -= reverse_squared_norm / (2 * step_size * (2 - step_size))
    log_ratio = gain + log_proposal_ratio
    if is_warmup and gain > _FORCED_ACCEPTANCE_GAIN * width:
        log_ratio = 0.0

    acceptance_probability = 1.0 if log_ratio >= 0 else math.exp(log_ratio) if log_ratio < 0 else 0.0
    if sample_uniform(key, 1) < acceptance_probability:
        workspace.log_likelihood[element] = log_likelihood
        for slot in range(width):
            state.parameters[offset + slot] = workspace.proposal[offset + slot]
    else:
        constrain_element(update.prior, block, width, element, state.parameters, workspace.values)
    if is_warmup:
        _adapt_proposal(update, block, width, element, step_size, acceptance_probability)


@helper
def _adapt_proposal(
    update: BlockUpdate, block: np.void, width: int, element: int, step_size: float, acceptance_probability: float
) -> None:
    """Adapt the step size toward the target acceptance rate, and update an ability's running mean and variance."""
    state = update.state
    rate = update.context.adaptation_rate
    if step_size != _INDEPENDENCE_STEP:
        index = block["element_start"] + element
        error = acceptance_probability - (_SCALAR_TARGET_ACCEPTANCE if width == 1 else _VECTOR_TARGET_ACCEPTANCE)
        state.step_size[index] = min(state.step_size[index] * (1 + rate * error), _MAX_STEP_SIZE)
    if _has_independence_proposal(block, width):
        weight = min(3 * rate * rate, 1.0)  # 3 / (1 + sweep), which discounts the first sweeps
        ability = state.parameters[block["start"] + element]
        state.ability_mean[element] += weight * (ability - state.ability_mean[element])
        deviation = ability - state.ability_mean[element]
        state.ability_variance[element] += weight * (deviation * deviation - state.ability_variance[element])
