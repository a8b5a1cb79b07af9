"""The Metropolis-within-Gibbs sweep of every model in the general form.

A sweep draws exactly along the likelihood's translation invariances, updates the elements of each block, draws the
prior SDs, and runs the joint moves. Every random number is a function of the chain's key, the sweep and the step, so
the draws depend on neither the thread count nor the division of the sweeps into calls.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import int64, prange

from fastrater_kernels.design import KernelDesign, TileWorkspace, get_worker_tile_workspace
from fastrater_kernels.gibbs.elements import BlockUpdate, run_element_steps
from fastrater_kernels.gibbs.state import DISABLED_MOVE, GibbsState, GibbsWorkspace, JointMoves, StepContext
from fastrater_kernels.gibbs.terms import (
    accept_or_reject_joint_move,
    propose_joint_move,
    sample_move_distance,
    sample_prior_sds,
)
from fastrater_kernels.jit import helper, inlined, kernel, parallel_helper
from fastrater_kernels.likelihood import ALL_RATINGS, accumulate_derivatives
from fastrater_kernels.numerics import derive_key
from fastrater_kernels.prior import KernelPrior, TranslationSets, constrain_block, translate_parameter_sets

_EVALUATE_CURRENT, _PROPOSE, _EVALUATE_PROPOSAL, _ACCEPT = range(4)  # the phases of a block's update
_BURN_IN_SWEEP_COUNT = 12  # each of these replaces the information, instead of adding to its running average


class SamplerConfig(NamedTuple):
    """The settings of one chain."""

    block_order: np.ndarray  # the indices of the blocks to update
    translation_round_count: int  # per sweep, with the prior SDs drawn between rounds; neither reads the ratings
    key: np.uint64  # derived from the seed and the chain index
    warmup_sweep_count: int
    thin: int  # the thinning interval


class ChainArrays(NamedTuple):
    """The model, and one chain's state and buffers."""

    design: KernelDesign
    prior: KernelPrior
    state: GibbsState
    workspace: GibbsWorkspace
    tile_workspace: TileWorkspace


@kernel
def run_sweeps(
    chain: ChainArrays,
    translations: TranslationSets,
    moves: JointMoves,
    config: SamplerConfig,
    sweep_start: int,
    sweep_stop: int,
    draws: np.ndarray,
) -> int:
    """Run the sweeps in range(sweep_start, sweep_stop), write the retained ones to `draws`, and return their count.

    A row of `draws` holds the constrained values, followed by each term's log SD.
    """
    design, prior, state, workspace, tile_workspace = chain
    blocks = design.blocks
    draw_count = 0
    for index in range(len(state.parameters)):  # no proposal writes the fixed parameters
        workspace.proposal[index] = state.parameters[index]
    for sweep in range(sweep_start, sweep_stop):
        key = derive_key(config.key, sweep)
        adaptation_rate, information_weight = compute_adaptation_schedule(sweep, config.warmup_sweep_count)

        for round_index in range(config.translation_round_count):
            if round_index:
                sample_prior_sds(blocks, prior, state, workspace, derive_key(key, -2 * round_index))
            for term_index in range(len(prior.terms)):
                workspace.precision[term_index] = math.exp(-2 * state.log_sd[term_index])
            round_key = derive_key(derive_key(key, 0), round_index)
            translate_parameter_sets(prior, translations, workspace.precision, round_key, 1.0, state.parameters)
        for block_index in range(len(blocks)):
            constrain_block(prior, blocks[block_index], state.parameters, workspace.values)

        for block_index in config.block_order:
            block_context = StepContext(derive_key(key, 2 + block_index), adaptation_rate, information_weight)
            for phase in range(_EVALUATE_CURRENT, _ACCEPT + 1):
                _run_phase(design, prior, state, workspace, tile_workspace, phase, block_index, block_context)
        log_likelihood = _sum_and_clear(workspace.log_likelihood, blocks[config.block_order[-1]]["element_count"])
        sample_prior_sds(blocks, prior, state, workspace, derive_key(key, 1))

        context = StepContext(key, adaptation_rate, 0.0)
        is_warmup_end = sweep == config.warmup_sweep_count
        _run_joint_moves(chain, context, log_likelihood, moves, int64(0), context, 2 + len(blocks), is_warmup_end)

        if sweep >= config.warmup_sweep_count and (sweep + 1 - config.warmup_sweep_count) % config.thin == 0:
            _write_draw(workspace.values, state.log_sd, draws[draw_count])
            draw_count += 1
    return draw_count


@inlined
def compute_adaptation_schedule(sweep: int, warmup_sweep_count: int) -> tuple[float, float]:
    """Return a sweep's `adaptation_rate` and `information_weight` (see `StepContext`). Both are 0 after warm-up.

    After burn-in, the information is computed only in every fourth sweep.
    """
    if sweep >= warmup_sweep_count:
        return 0.0, 0.0
    adaptation_rate = 1 / math.sqrt(1 + sweep)
    if sweep < _BURN_IN_SWEEP_COUNT:
        return adaptation_rate, 1.0
    return adaptation_rate, 8 / sweep if sweep % 4 == 0 else 0.0


def build_joint_move_loop[Inputs](
    compute_log_likelihood: Callable[[ChainArrays, Inputs], float],
) -> Callable[[ChainArrays, Inputs, float, JointMoves, int, StepContext, int, bool], bool]:
    """Return a compiled helper that runs one Metropolis step for each joint move, under this likelihood.

    `compute_log_likelihood` is a compiled helper that evaluates the chain's current values. It is bound by a closure,
    because Numba cannot reliably cache a kernel that passes a function as an argument.
    """

    @helper
    def run_joint_moves(
        chain: ChainArrays,
        likelihood_inputs: Inputs,
        log_likelihood: float,
        moves: JointMoves,
        first_move: int,
        context: StepContext,
        key_offset: int,
        is_warmup_end: bool,
    ) -> bool:
        """Run the moves from `first_move` on, and return whether the last one that was proposed was rejected.

        Args:
            log_likelihood: at the chain's current values.
            key_offset: move i derives its random key from `context.key` and key_offset + i.
            is_warmup_end: whether to disable, for all later sweeps, the moves whose adapted step is too small.
        """
        design, prior, state, workspace, _ = chain
        blocks = design.blocks
        accepted = True
        for move in range(first_move, len(moves.log_scale)):
            if is_warmup_end and math.exp(state.move_log_step_size[move]) < moves.min_step_size[move]:
                state.move_log_step_size[move] = DISABLED_MOVE
            if state.move_log_step_size[move] == DISABLED_MOVE:
                continue
            move_context = StepContext(derive_key(context.key, key_offset + move), context.adaptation_rate, 0.0)
            distance = sample_move_distance(state, move, move_context.key)
            log_ratio = propose_joint_move(blocks, prior, moves, move, distance, state, workspace, move_context.key)
            proposed_log_likelihood = compute_log_likelihood(chain, likelihood_inputs)
            log_ratio += proposed_log_likelihood - log_likelihood
            accepted = accept_or_reject_joint_move(
                blocks, prior, moves, move, distance, log_ratio, state, workspace, move_context
            )
            if accepted:
                log_likelihood = proposed_log_likelihood
        return not accepted

    return run_joint_moves


@helper
def _compute_log_likelihood(chain: ChainArrays, context: StepContext) -> float:
    """Return the log-likelihood of all ratings at the chain's current values."""
    design, prior, state, workspace, tile_workspace = chain
    _run_phase(design, prior, state, workspace, tile_workspace, int64(_EVALUATE_PROPOSAL), int64(ALL_RATINGS), context)
    return _sum_and_clear(workspace.sums, len(design.chunk_boundaries) - 1)


_run_joint_moves = build_joint_move_loop(_compute_log_likelihood)


@parallel_helper
def _run_phase(
    design: KernelDesign,
    prior: KernelPrior,
    state: GibbsState,
    workspace: GibbsWorkspace,
    tile_workspace: TileWorkspace,
    phase: int,
    block_index: int,
    context: StepContext,
) -> None:
    """Run one phase of a block's update on all workers.

    A single worker bypasses Numba's thread pool, so that several chains can run concurrently. The fields of
    `ChainArrays` are separate arguments because `prange` captures only tuples that are arguments and are not nested.
    """
    worker_count = len(tile_workspace.link_buffer)
    if worker_count == 1:
        _run_worker(ChainArrays(design, prior, state, workspace, tile_workspace), phase, block_index, context, int64(0))
    else:
        for worker in prange(worker_count):
            _run_worker(
                ChainArrays(design, prior, state, workspace, tile_workspace), phase, block_index, context, int64(worker)
            )


@helper
def _run_worker(chain: ChainArrays, phase: int, block_index: int, context: StepContext, worker: int) -> None:
    """Run one worker's part of a phase: its chunks of ratings in an evaluation, and otherwise its range of elements."""
    design, prior, state, workspace, tile_workspaces = chain
    worker_count = len(tile_workspaces.link_buffer)
    chunk_count = len(design.chunk_boundaries) - 1
    if phase != _PROPOSE and phase != _ACCEPT:
        tile_workspace = get_worker_tile_workspace(tile_workspaces, worker)
        with_information = phase == _EVALUATE_CURRENT and context.information_weight > 0
        for chunk in range(worker, chunk_count, worker_count):
            accumulate_derivatives(
                design, workspace.values, block_index, with_information, chunk, tile_workspace, workspace.sums
            )
    else:
        block = design.blocks[block_index]
        accumulator_count = 1 if block["is_nested_in_persons"] else chunk_count
        update = BlockUpdate(prior, state, workspace, context, accumulator_count, workspace.cholesky_buffer[worker])
        element_start = block["element_count"] * worker // worker_count
        element_stop = block["element_count"] * (worker + 1) // worker_count
        run_element_steps(update, block, phase == _ACCEPT, element_start, element_stop)


@inlined
def _sum_and_clear(accumulators: np.ndarray, count: int) -> float:
    """Return the sum of accumulators[:count], and reset them to 0."""
    total = 0.0
    for index in range(count):
        total += accumulators[index]
        accumulators[index] = 0
    return total


@inlined
def _write_draw(values: np.ndarray, log_sd: np.ndarray, draw: np.ndarray) -> None:
    for index in range(len(values)):
        draw[index] = values[index]
    for term_index in range(len(log_sd)):
        draw[len(values) + term_index] = log_sd[term_index]
