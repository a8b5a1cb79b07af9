"""The Gibbs sweep of the hierarchical rater model.

Each sweep runs, in order:

1. an HMC step on the collapsed posterior;
2. the joint moves that change rater parameters, with the ideal categories summed out;
3. a Metropolis step for each rater, given sampled ideal categories;
4. a preconditioned Crank-Nicolson step for each ability;
5. the standard sweep, with one row per performance.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import int64

from fastrater_kernels.design import get_latent_block
from fastrater_kernels.gibbs.elements import BlockUpdate, run_element_steps
from fastrater_kernels.gibbs.state import JointMoves, StepContext
from fastrater_kernels.gibbs.sweeps import (
    ChainArrays,
    SamplerConfig,
    build_joint_move_loop,
    compute_adaptation_schedule,
    run_sweeps,
)
from fastrater_kernels.hrm.collapsed import CollapsedDensity
from fastrater_kernels.hrm.hmc import HmcMetric, HmcWorkspace, run_collapsed_hmc_step
from fastrater_kernels.hrm.ideal import fill_exceedance_probabilities
from fastrater_kernels.hrm.rater_stage import (
    RaterStage,
    accumulate_rater_derivatives,
    evaluate_rater_stage,
    fill_confusion_counts,
    fill_rating_probabilities,
)
from fastrater_kernels.jit import helper, kernel
from fastrater_kernels.likelihood import count_sums_per_element
from fastrater_kernels.numerics import derive_key, sample_normal, sample_uniform
from fastrater_kernels.prior import TranslationSets, constrain_block
from fastrater_kernels.simd import LANE_COUNT
from fastrater_kernels.tiles import (
    accumulate_by_element,
    evaluate_weighted_link,
    gather_tile_parameters,
    load_tile_elements,
)

_HRM_KEY_COUNTER = -2  # derives this module's random keys from a sweep's key
_MIN_PCN_STEP_SIZE = 0.1  # the maximum, 1, is an independent draw from the prior


class HrmSweepInputs(NamedTuple):
    """The inputs of a sweep that the standard sweep does not have."""

    stage: RaterStage
    rater_block_index: int
    all_moves: JointMoves  # the standard sweep's joint moves, followed by those that change rater parameters
    density: CollapsedDensity
    metric: HmcMetric
    hmc_workspace: HmcWorkspace


@kernel
def run_hrm_sweeps(
    chain: ChainArrays,
    translations: TranslationSets,
    standard_moves: JointMoves,
    inputs: HrmSweepInputs,
    config: SamplerConfig,
    sweep_start: int,
    sweep_stop: int,
    draws: np.ndarray,
) -> int:
    """Run the sweeps in range(sweep_start, sweep_stop), write the retained ones to `draws`, and return their count.

    The rater stage is recomputed before each use, so the draws do not depend on how sweeps are split into batches.
    """
    design, prior, state, workspace, _ = chain
    stage, rater_block_index, all_moves, density, metric, hmc_workspace = inputs
    # The HMC step size is stored after those of the joint moves.
    log_step_size = state.move_log_step_size[len(all_moves.log_scale) :]
    draw_count = int64(0)
    for sweep in range(sweep_start, sweep_stop):
        key = derive_key(derive_key(config.key, sweep), _HRM_KEY_COUNTER)
        adaptation_rate, information_weight = compute_adaptation_schedule(sweep, config.warmup_sweep_count)
        hmc_context = StepContext(derive_key(key, 3), adaptation_rate, 0.0)
        run_collapsed_hmc_step(chain, stage, density, metric, hmc_workspace, log_step_size, hmc_context)
        for index in range(len(state.parameters)):
            workspace.proposal[index] = state.parameters[index]
        for block_index in range(len(design.blocks)):
            constrain_block(prior, design.blocks[block_index], state.parameters, workspace.values)

        last_move_rejected = _run_rater_moves(
            chain,
            stage,
            _compute_log_likelihood(chain, stage),
            all_moves,
            len(standard_moves.log_scale),
            StepContext(key, adaptation_rate, 0.0),
            int64(4),
            sweep == config.warmup_sweep_count,
        )
        if last_move_rejected:  # the rater tables and exceedance probabilities are those of the proposal
            _compute_log_likelihood(chain, stage)
        for term_index in range(len(prior.terms)):
            workspace.precision[term_index] = math.exp(-2 * state.log_sd[term_index])

        _sample_confusion_counts(chain, stage, derive_key(key, 0))
        _update_raters(
            chain, stage, rater_block_index, StepContext(derive_key(key, 1), adaptation_rate, information_weight)
        )
        evaluate_rater_stage(stage, workspace.values, design.step_log_likelihood_ratios)
        _run_pcn_step(chain, derive_key(key, 2))
        draw_count += run_sweeps(chain, translations, standard_moves, config, sweep, sweep + 1, draws[draw_count:])
    return draw_count


@helper
def _compute_log_likelihood(chain: ChainArrays, stage: RaterStage) -> float:
    """Return the log-likelihood with the ideal categories summed out, and fill their exceedance probabilities."""
    values = chain.workspace.values
    reference_log_likelihood = evaluate_rater_stage(stage, values, chain.design.step_log_likelihood_ratios)
    return reference_log_likelihood + fill_exceedance_probabilities(
        chain.design, values, chain.tile_workspace.link_buffer[0]
    )


_run_rater_moves = build_joint_move_loop(_compute_log_likelihood)


@helper
def _sample_confusion_counts(chain: ChainArrays, stage: RaterStage, key: np.uint64) -> None:
    """Sample each ideal category, as 0 or 1 in the exceedance probabilities, and fill the confusion counts.

    Given the ideal categories the raters are independent. Summing them out would couple the raters of a performance.
    """
    exceedance = chain.design.exceedance_probabilities
    for performance in range(stage.all_persons.performance_stop):
        variate = sample_uniform(key, performance)
        for threshold in range(len(exceedance)):
            exceedance[threshold, performance] = variate < exceedance[threshold, performance]
    fill_confusion_counts(stage.ratings, exceedance, stage.all_persons, stage.confusion_counts)


@helper
def _update_raters(chain: ChainArrays, stage: RaterStage, block_index: int, context: StepContext) -> None:
    """Propose, and then accept or reject, each rater's (bias, log SD) given the confusion counts."""
    block = chain.design.blocks[block_index]
    workspace = chain.workspace
    _, scales, _, log_probabilities, probabilities, confusion_counts = stage
    update = BlockUpdate(chain.prior, chain.state, workspace, context, int64(1), workspace.cholesky_buffer[0])
    for phase in range(2):
        is_accept_phase = phase == 1
        if is_accept_phase:
            fill_rating_probabilities(scales, workspace.values, log_probabilities, probabilities)
        sums_per_rater = count_sums_per_element(block["width"], context.information_weight > 0 and not is_accept_phase)
        accumulate_rater_derivatives(
            scales, workspace.values, log_probabilities, probabilities, confusion_counts, sums_per_rater, workspace.sums
        )
        run_element_steps(update, block, is_accept_phase, int64(0), block["element_count"])


@helper
def _run_pcn_step(chain: ChainArrays, key: np.uint64) -> None:
    """Run a preconditioned Crank-Nicolson step for each ability (Cotter, Roberts, Stuart and White 2013).

    The proposal sqrt(1 - step_size^2) * ability + step_size * N(0, sd^2) is reversible under the prior, so the
    acceptance ratio is the likelihood ratio. It needs no gradient. If a person's ideal categories almost agree, the
    thresholds are far apart and the posterior is nearly uniform on an interval, where Newton proposals mix poorly.
    """
    design, prior, state, workspace, _ = chain
    ability_start = get_latent_block(design)["start"]
    person_count = get_latent_block(design)["element_count"]
    person_sd = math.exp(state.log_sd[prior.term_indices[ability_start]])
    proposals = workspace.whitened_step  # both buffers are free outside the block updates
    log_ratios = workspace.log_density

    for person in range(person_count):
        log_ratios[person] = 0
    _add_person_log_likelihoods(chain, -1.0, log_ratios)
    for person in range(person_count):
        index = ability_start + person
        person_key = derive_key(key, person)
        step_size = _MIN_PCN_STEP_SIZE + (1 - _MIN_PCN_STEP_SIZE) * sample_uniform(person_key, 0) ** 2
        innovation = step_size * person_sd * sample_normal(person_key, 2)
        proposal = math.sqrt(1 - step_size * step_size) * state.parameters[index] + innovation
        proposals[index] = proposal
        workspace.values[index] = proposal
    _add_person_log_likelihoods(chain, 1.0, log_ratios)

    for person in range(person_count):
        index = ability_start + person
        if log_ratios[person] > 0 or sample_uniform(derive_key(key, person), 1) < math.exp(log_ratios[person]):
            state.parameters[index] = proposals[index]
        workspace.values[index] = state.parameters[index]


@helper
def _add_person_log_likelihoods(chain: ChainArrays, sign: float, sums: np.ndarray) -> None:
    """Add `sign` times each person's log-likelihood to sums[person]."""
    design = chain.design
    link_buffer = chain.tile_workspace.link_buffer[0]
    row_count = design.person_offsets[-1]
    for row in range(0, row_count, LANE_COUNT):
        tile = gather_tile_parameters(design, chain.workspace.values, len(design.blocks), row, link_buffer)
        log_likelihood = evaluate_weighted_link(design.link, tile, tile.location, link_buffer, False).log_likelihood
        accumulate_by_element(
            sums, 0, 1, load_tile_elements(design.data, get_latent_block(design), row, row_count), log_likelihood * sign
        )
