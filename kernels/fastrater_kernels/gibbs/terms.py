"""Steps that update whole terms: slice sampling of the prior SDs, and joint Metropolis moves of several terms."""

import math

import numpy as np
from numba import int64

from fastrater_kernels.gibbs.state import GibbsState, GibbsWorkspace, JointMoves, StepContext
from fastrater_kernels.jit import helper, inlined
from fastrater_kernels.numerics import derive_key, sample_normal, sample_uniform
from fastrater_kernels.prior import FIXED, KernelPrior, constrain_block

_ALL_SUBSETS = -1  # as a subset index
_SLICE_WIDTH = 8.0  # in log SD
_MAX_SLICE_VARIATE_COUNT = 100  # the log SD is unchanged if no candidate is accepted by then
_TARGET_ACCEPTANCE = 0.3  # of a joint move


@helper
def sample_prior_sds(
    blocks: np.ndarray, prior: KernelPrior, state: GibbsState, workspace: GibbsWorkspace, key: np.uint64
) -> None:
    """Draw each estimated log SD given its term's parameters, by slice sampling with shrinkage (Neal 2003)."""
    for term_index in range(len(prior.terms)):
        term = prior.terms[term_index]
        if not term["is_sd_estimated"]:
            continue
        term_key = derive_key(key, term_index)
        current_log_sd = state.log_sd[term_index]
        free_count, square_sum, _ = _transform_term(
            blocks, prior, term_index, 1.0, 0.0, int64(_ALL_SUBSETS), state, workspace
        )
        current_log_prior = _compute_log_prior(term, current_log_sd, free_count, square_sum)
        slice_level = current_log_prior + math.log(sample_uniform(term_key, 0))
        lower = current_log_sd - _SLICE_WIDTH * sample_uniform(term_key, 1)
        upper = lower + _SLICE_WIDTH
        for counter in range(2, _MAX_SLICE_VARIATE_COUNT):
            log_sd = lower + (upper - lower) * sample_uniform(term_key, counter)
            if _compute_log_prior(term, log_sd, free_count, square_sum) > slice_level:
                state.log_sd[term_index] = log_sd
                break
            if log_sd < current_log_sd:
                lower = log_sd
            else:
                upper = log_sd


@inlined
def sample_move_distance(state: GibbsState, move: int, key: np.uint64) -> float:
    """Draw a distance near plus or minus the move's step size: a Bactrian proposal (Yang and Rodriguez 2013).

    Each proposal costs a pass over the ratings, which a distance near 0 would waste.
    """
    magnitude = 0.95 + 0.3 * sample_normal(key, 0)
    return math.exp(state.move_log_step_size[move]) * (magnitude if sample_uniform(key, 1) < 0.5 else -magnitude)


@helper
def propose_joint_move(
    blocks: np.ndarray,
    prior: KernelPrior,
    moves: JointMoves,
    move: int,
    distance: float,
    state: GibbsState,
    workspace: GibbsWorkspace,
    key: np.uint64,
) -> float:
    """Write the move to `workspace.proposal` and `.values`, and return the log prior ratio plus the log Jacobian."""
    subset_count = moves.subset_counts[move]
    subset = int(sample_uniform(key, 3) * subset_count) if subset_count > 1 else _ALL_SUBSETS
    log_ratio = 0.0
    for term_index in range(len(prior.terms)):
        term = prior.terms[term_index]
        if _is_block_moved(prior, moves, move, term["block_index"]):
            log_scale = moves.log_scale[move, term_index] * distance
            translation = moves.translation[move, term_index] * distance
            free_count, square_sum, proposed_square_sum = _transform_term(
                blocks, prior, term_index, math.exp(log_scale), translation, subset, state, workspace
            )
            log_sd = state.log_sd[term_index]
            proposed_log_sd = log_sd + log_scale * term["is_sd_estimated"]
            log_ratio += free_count * log_scale - _compute_log_prior(term, log_sd, free_count, square_sum)
            log_ratio += _compute_log_prior(term, proposed_log_sd, free_count, proposed_square_sum)
    for block_index in range(len(blocks)):
        if _is_block_moved(prior, moves, move, block_index):
            constrain_block(prior, blocks[block_index], workspace.proposal, workspace.values)
    return log_ratio


@helper
def accept_or_reject_joint_move(
    blocks: np.ndarray,
    prior: KernelPrior,
    moves: JointMoves,
    move: int,
    distance: float,
    log_ratio: float,
    state: GibbsState,
    workspace: GibbsWorkspace,
    context: StepContext,
) -> bool:
    """Accept the proposal with probability min(1, exp(log_ratio)), adapt the step size, and return the decision."""
    accepted = math.log(sample_uniform(context.key, 2)) < log_ratio
    for block_index in range(len(blocks)):
        if not _is_block_moved(prior, moves, move, block_index):
            continue
        block = blocks[block_index]
        if accepted:
            proposal = workspace.proposal[block["start"] :]
            parameters = state.parameters[block["start"] :]
            for index in range(block["element_count"] * block["width"]):
                parameters[index] = proposal[index]
        else:
            constrain_block(prior, block, state.parameters, workspace.values)
    if accepted:
        for term_index in range(len(prior.terms)):
            log_scale = moves.log_scale[move, term_index] * distance
            state.log_sd[term_index] += log_scale * prior.terms[term_index]["is_sd_estimated"]
    state.move_log_step_size[move] += context.adaptation_rate * (accepted - _TARGET_ACCEPTANCE)
    return accepted


@helper
def _transform_term(
    blocks: np.ndarray,
    prior: KernelPrior,
    term_index: int,
    scale: float,
    translation: float,
    subset: int,
    state: GibbsState,
    workspace: GibbsWorkspace,
) -> tuple[int, float, float]:
    """Write x * scale + translation to `workspace.proposal` for a term's free parameters x. Only `subset` translates.

    Return their count, and their sums of squared deviations from the prior mean before and after the transform.
    """
    term = prior.terms[term_index]
    block = blocks[term["block_index"]]
    free_count = 0
    square_sum = 0.0
    proposed_square_sum = 0.0
    for slot in range(term["first_slot"], term["first_slot"] + term["slot_count"]):
        offset = np.uint64(block["start"] + slot)
        for element in range(block["element_count"]):
            index = offset + np.uint64(element * block["width"])
            if prior.term_indices[index] != FIXED:
                current = state.parameters[index]
                is_translated = subset == _ALL_SUBSETS or workspace.subset_indices[index] == subset
                proposed = current * scale + (translation if is_translated else 0.0)
                workspace.proposal[index] = proposed
                free_count += 1
                square_sum += (current - prior.mean[index]) * (current - prior.mean[index])
                proposed_square_sum += (proposed - prior.mean[index]) * (proposed - prior.mean[index])
    return free_count, square_sum, proposed_square_sum


@inlined
def _compute_log_prior(term: np.void, log_sd: float, free_count: int, square_sum: float) -> float:
    """Return the log density of a term's normal parameters and of its log SD, which is N(term["log_sd"], 1)."""
    deviation = log_sd - term["log_sd"]
    return -free_count * log_sd - 0.5 * square_sum * math.exp(-2 * log_sd) - 0.5 * deviation * deviation


@inlined
def _is_block_moved(prior: KernelPrior, moves: JointMoves, move: int, block_index: int) -> bool:
    """Return whether the move scales or translates any term of the block."""
    for term_index in range(len(prior.terms)):
        if prior.terms[term_index]["block_index"] == block_index and (
            moves.log_scale[move, term_index] or moves.translation[move, term_index]
        ):
            return True
    return False
