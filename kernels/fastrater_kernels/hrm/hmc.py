"""Hamiltonian Monte Carlo on the collapsed posterior, with a dense mass matrix (Neal 2011).

The likelihood changes little if all rater biases and all ideal categories increase together, or if all logits are
rescaled. Gibbs steps that condition on the ideal categories, the abilities or the thresholds mix slowly along those
ridges, so this step updates all non-ability parameters jointly.
"""

import math
from typing import NamedTuple

import numpy as np

from fastrater_kernels.gibbs.state import StepContext
from fastrater_kernels.gibbs.sweeps import ChainArrays
from fastrater_kernels.hrm.collapsed import CollapsedDensity, evaluate_collapsed_density, sample_abilities, set_offsets
from fastrater_kernels.hrm.rater_stage import RaterStage
from fastrater_kernels.jit import helper, reduction_helper
from fastrater_kernels.numerics import derive_key, sample_normal, sample_uniform
from fastrater_kernels.prior import FIXED

_TRAJECTORY_LENGTH = 1.8  # slightly above pi / 2, at which successive draws from a standard normal are uncorrelated
_MAX_LEAPFROG_STEP_COUNT = 8
_TARGET_ACCEPTANCE = 0.8


class HmcMetric(NamedTuple):
    """The mass matrix, which is dense over directions.

    A direction is one coordinate of the position, or one slot of all elements of a large block. Coordinates that share
    a direction also have a momentum each, with a diagonal mass.
    """

    direction_index: np.ndarray  # [coordinate]; -1 for a fixed coordinate
    diagonal_information: np.ndarray  # [coordinate]; -1 unless the coordinate shares its direction
    dense_information: np.ndarray  # [direction, direction], without the priors whose SD is estimated
    has_estimated_sds: bool  # whether those priors exist, so that the mass matrix changes between steps


class HmcWorkspace(NamedTuple):
    """The buffers of one trajectory."""

    position: np.ndarray  # [coordinate]
    gradient: np.ndarray  # [coordinate]
    diagonal_scale: np.ndarray  # [coordinate]: 1 / sqrt(diagonal mass), or 0
    momentum: np.ndarray  # [direction], followed by [coordinate]; whitened
    cholesky_factor: np.ndarray  # [direction, direction], lower; all 0 until first computed
    direction_buffer: np.ndarray  # [direction]


@helper
def run_collapsed_hmc_step(
    chain: ChainArrays,
    stage: RaterStage,
    density: CollapsedDensity,
    metric: HmcMetric,
    workspace: HmcWorkspace,
    log_step_size: np.ndarray,
    context: StepContext,
) -> None:
    """Run one HMC transition, and on acceptance resample the abilities given the new position.

    It is accepted with probability min(1, exp(H_initial - H_final)), where H = |momentum|^2 / 2 - log density. A NaN
    energy is a rejection. Only `chain.state` is updated: the caller must recompute the chain's values.

    Args:
        log_step_size: [1]; adapted in place by stochastic approximation during warm-up.
    """
    design = chain.design
    prior = chain.prior
    state = chain.state
    position = workspace.position
    momentum = workspace.momentum
    parameter_count = len(position) - 1
    abilities = state.parameters[parameter_count:]

    position[parameter_count] = state.log_sd[prior.term_indices[parameter_count]]
    person_sd = math.exp(position[parameter_count])
    for index in range(parameter_count):
        position[index] = state.parameters[index] / (person_sd if density.is_logit[prior.term_indices[index]] else 1.0)
    for term_index in range(len(prior.terms)):
        is_standardized = density.is_logit[term_index] and prior.terms[term_index]["is_sd_estimated"]
        log_unit = position[parameter_count] if is_standardized else 0.0
        density.prior_log_sd[term_index] = state.log_sd[term_index] - log_unit
    set_offsets(density.lattice, abilities, person_sd)
    log_density = evaluate_collapsed_density(design, prior, stage, density, position, workspace.gradient)
    if math.isnan(log_density):
        return

    if metric.has_estimated_sds or workspace.cholesky_factor[0, 0] == 0:
        _factorize_mass_matrix(chain, density, metric, workspace)
    for index in range(len(momentum)):
        momentum[index] = sample_normal(context.key, 3 + index)
    initial_energy = _compute_kinetic_energy(momentum) - log_density

    step_size = math.exp(log_step_size[0]) * (0.8 + 0.4 * sample_uniform(context.key, 0))
    leapfrog_step_count = min(math.ceil(_TRAJECTORY_LENGTH / step_size), _MAX_LEAPFROG_STEP_COUNT)
    for _ in range(leapfrog_step_count):
        _update_momentum(metric, workspace, step_size / 2)
        _update_position(metric, workspace, step_size)
        log_density = evaluate_collapsed_density(design, prior, stage, density, position, workspace.gradient)
        if math.isnan(log_density):
            break
        _update_momentum(metric, workspace, step_size / 2)

    log_ratio = initial_energy + log_density - _compute_kinetic_energy(momentum)
    acceptance_probability = 0.0 if math.isnan(log_ratio) else math.exp(min(log_ratio, 0.0))
    log_step_size[0] = min(
        log_step_size[0] + context.adaptation_rate * (acceptance_probability - _TARGET_ACCEPTANCE), 0.0
    )
    if sample_uniform(context.key, 1) >= acceptance_probability:
        return

    for index in range(parameter_count):
        state.parameters[index] = density.parameters[index]
    for term_index in range(len(prior.terms)):
        if density.is_logit[term_index] and prior.terms[term_index]["is_sd_estimated"]:
            state.log_sd[term_index] = density.prior_log_sd[term_index] + position[parameter_count]
    sample_abilities(density.lattice, math.exp(position[parameter_count]), derive_key(context.key, 2), abilities)


@helper
def _factorize_mass_matrix(
    chain: ChainArrays, density: CollapsedDensity, metric: HmcMetric, workspace: HmcWorkspace
) -> None:
    """Fill `cholesky_factor` and `diagonal_scale` from the metric plus the current estimated prior precisions.

    Those precisions are constant along a trajectory, so the mass matrix may depend on them.
    """
    prior = chain.prior
    factor = workspace.cholesky_factor
    direction_precision = workspace.direction_buffer
    for direction in range(len(factor)):
        direction_precision[direction] = 0
    for index in range(len(workspace.position) - 1):
        term_index = prior.term_indices[index]
        if term_index != FIXED:
            precision = density.prior_precision[term_index] if prior.terms[term_index]["is_sd_estimated"] else 0.0
            direction_precision[metric.direction_index[index]] += precision
            information = metric.diagonal_information[index]
            workspace.diagonal_scale[index] = 1 / math.sqrt(information + precision) if information > 0 else 0.0

    for row in range(len(factor)):
        factor_row = factor[row]
        for column in range(row):
            residual = metric.dense_information[row, column] - _compute_dot(factor_row, factor[column], column)
            factor_row[column] = residual / factor[column, column]
        diagonal = metric.dense_information[row, row] + direction_precision[row]
        factor_row[row] = math.sqrt(diagonal - _compute_dot(factor_row, factor_row, row))


@helper
def _update_momentum(metric: HmcMetric, workspace: HmcWorkspace, step_size: float) -> None:
    """Add step_size * L^-1 @ gradient to the momentum, by forward substitution with the Cholesky factor L."""
    factor = workspace.cholesky_factor
    force = workspace.direction_buffer
    direction_count = len(factor)
    for direction in range(direction_count):
        force[direction] = 0
    for index in range(len(workspace.position)):
        if metric.direction_index[index] >= 0:
            gradient = workspace.gradient[index]
            force[metric.direction_index[index]] += gradient
            workspace.momentum[direction_count + index] += step_size * workspace.diagonal_scale[index] * gradient
    for row in range(direction_count):
        force[row] = (force[row] - _compute_dot(factor[row], force, row)) / factor[row, row]
        workspace.momentum[row] += step_size * force[row]


@helper
def _update_position(metric: HmcMetric, workspace: HmcWorkspace, step_size: float) -> None:
    """Add step_size * L^-T @ momentum to the position, by back substitution with the Cholesky factor L."""
    factor = workspace.cholesky_factor
    velocity = workspace.direction_buffer
    direction_count = len(factor)
    for direction in range(direction_count):
        velocity[direction] = workspace.momentum[direction]
    for row in range(direction_count - 1, -1, -1):
        factor_row = factor[row]
        row_velocity = velocity[row] / factor[row, row]
        velocity[row] = row_velocity
        for column in range(row):
            velocity[column] -= factor_row[column] * row_velocity
    for index in range(len(workspace.position)):
        if metric.direction_index[index] >= 0:
            diagonal_velocity = workspace.diagonal_scale[index] * workspace.momentum[direction_count + index]
            workspace.position[index] += step_size * (velocity[metric.direction_index[index]] + diagonal_velocity)


@helper
def _compute_kinetic_energy(momentum: np.ndarray) -> float:
    return 0.5 * _compute_dot(momentum, momentum, len(momentum))


@reduction_helper
def _compute_dot(left: np.ndarray, right: np.ndarray, length: int) -> float:
    """Return left[:length] @ right[:length]."""
    result = 0.0
    for index in range(length):
        result += left[index] * right[index]
    return result
