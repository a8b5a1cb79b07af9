"""The state of a Metropolis-within-Gibbs chain, its preallocated buffers, and the inputs of its steps."""

from typing import NamedTuple

import numpy as np

DISABLED_MOVE = -np.inf  # the log step size of a joint move that is skipped after warm-up


class GibbsState(NamedTuple):
    """Everything that a checkpoint holds. All fields after `log_sd` are adapted during warm-up."""

    parameters: np.ndarray  # [parameter], unconstrained
    log_sd: np.ndarray  # [term]: log prior SDs
    information: np.ndarray  # a width x width lower triangle per element, flat; a running average
    step_size: np.ndarray  # [element]; 1 is a Newton step
    ability_mean: np.ndarray  # [person]: a running mean
    ability_variance: np.ndarray  # [person]: a running variance
    move_log_step_size: np.ndarray  # [joint move]


class GibbsWorkspace(NamedTuple):
    """One chain's buffers. Those that are indexed by element or are `sums` belong to the block being updated."""

    values: np.ndarray  # the constrained parameters that the likelihood reads
    proposal: np.ndarray  # [parameter]
    whitened_step: np.ndarray  # [parameter]: L' (proposal - current), where L L' is the posterior precision
    log_density: np.ndarray  # [element], at the current parameters
    negative_log_proposal_density: np.ndarray  # [element]: -log q(proposal | current)
    log_likelihood: np.ndarray  # [element]
    precision: np.ndarray  # [term]: prior precisions
    subset_indices: np.ndarray  # [parameter], for joint moves
    sums: np.ndarray  # [chunk, element, sum], flat
    cholesky_buffer: np.ndarray  # [worker, row, slot]


class StepContext(NamedTuple):
    """The random key and the adaptation rates of one step."""

    key: np.uint64  # derived from the seed, chain, sweep and step
    adaptation_rate: float  # of the step sizes; 0 after warm-up
    information_weight: float  # of this sweep's information in the running average


class JointMoves(NamedTuple):
    """Moves of several terms at once. For a distance t, parameters x become x exp(log_scale t) + translation t."""

    log_scale: np.ndarray  # [move, term]
    translation: np.ndarray  # [move, term]
    min_step_size: np.ndarray  # [move]: a move whose adapted step size is smaller is disabled
    subset_counts: np.ndarray  # [move]: if above 1, the move translates one randomly chosen subset
