"""Hamiltonian Monte Carlo on many conditionally independent rows at once, and its step-size adaptation.

One pass over the ratings evaluates the density of every row.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

type RowDensities = tuple[np.ndarray, np.ndarray]  # the log density [row] and its gradient [row, coordinate]

LEAPFROG_STEP_COUNT = 3
# In posterior SDs. Three such steps cover just over a quarter period of a normal target, which decorrelates draws.
MAX_STEP_SIZE = 0.6
INITIAL_STEP_SIZE = 0.75 * MAX_STEP_SIZE
_TARGET_ACCEPTANCE_PROBABILITY = 0.75


class HmcTransition(NamedTuple):
    """The result of one transition."""

    position: np.ndarray  # [row, coordinate]
    accepted: np.ndarray  # [row]
    acceptance_probability: np.ndarray  # [row]


def run_hmc_step(
    position: np.ndarray,
    step_size: np.ndarray,
    leapfrog_step_count: int,
    initial_density: RowDensities,
    evaluate_density: Callable[[np.ndarray], RowDensities],
    rng: np.random.Generator,
) -> HmcTransition:
    """Run one Hamiltonian Monte Carlo transition on each conditionally independent row (Neal 2011).

    A row is accepted with probability min(1, exp(H_initial - H_final)), where H = |momentum|^2 / 2 - log density.
    A NaN energy is a rejection.

    Args:
        position: [row, coordinate].
        step_size: [row, coordinate], already divided by sqrt(mass). 0 holds a coordinate fixed.
        initial_density: `evaluate_density(position)`, passed in to save a pass over the ratings.
        evaluate_density: returns the log density [row] and its gradient [row, coordinate].
    """
    momentum = rng.standard_normal(position.shape, np.float32) * (step_size > 0)
    log_density, gradient = initial_density
    initial_energy = _compute_kinetic_energy(momentum) - log_density

    proposal = position
    for _ in range(leapfrog_step_count):
        momentum = momentum + step_size * gradient / 2
        proposal = proposal + step_size * momentum
        log_density, gradient = evaluate_density(proposal)
        momentum = momentum + step_size * gradient / 2

    log_ratio = initial_energy + log_density - _compute_kinetic_energy(momentum)
    acceptance_probability = np.nan_to_num(np.exp(np.minimum(log_ratio, 0)))
    accepted = rng.random(len(position)) < acceptance_probability
    return HmcTransition(np.where(accepted[:, None], proposal, position), accepted, acceptance_probability)


def run_preconditioned_hmc_step(
    parameters: np.ndarray,
    basis: np.ndarray,
    step_size: np.ndarray,
    evaluate_density: Callable[[np.ndarray], tuple[float, np.ndarray]],
    adapt: bool,
    rng: np.random.Generator,
) -> bool:
    """Run a transition of one leapfrog step on a few parameters that all ratings share. Return True if accepted.

    Args:
        parameters: [parameter], updated in place.
        basis: [parameter, direction]. The posterior should be about standard normal in these directions.
        step_size: [1], updated in place if `adapt` is true.
        evaluate_density: returns the log density and its gradient. It is called at `parameters`, then at the proposal.
    """

    def compute_parameters(position: np.ndarray) -> np.ndarray:
        return (parameters + basis @ position[0]).astype(parameters.dtype)

    def evaluate_whitened_density(position: np.ndarray) -> RowDensities:
        log_density, gradient = evaluate_density(compute_parameters(position))
        return np.array([log_density]), (gradient @ basis)[None]

    origin = np.zeros((1, basis.shape[1]))
    initial_density = evaluate_whitened_density(origin)
    if not origin.size:
        return False
    jittered_step_size = np.full_like(origin, step_size * sample_step_size_jitter(rng))
    transition = run_hmc_step(origin, jittered_step_size, 1, initial_density, evaluate_whitened_density, rng)
    parameters[:] = compute_parameters(transition.position)
    if adapt:
        adapt_step_size(step_size, transition.acceptance_probability, 2 * MAX_STEP_SIZE)
    return bool(transition.accepted[0])


def adapt_step_size(
    step_size: np.ndarray, acceptance_probability: np.ndarray, max_step_size: float = MAX_STEP_SIZE
) -> None:
    """Multiply each step size, in place, by exp((acceptance probability - target) / 2), up to `max_step_size`."""
    multiplier = np.exp((acceptance_probability - _TARGET_ACCEPTANCE_PROBABILITY) / 2)
    step_size[:] = np.minimum(step_size * multiplier, max_step_size)


def sample_step_size_jitter(rng: np.random.Generator) -> float:
    """Return a random multiplier of the step size, which prevents periodic trajectories."""
    return rng.uniform(0.8, 1.1)


def _compute_kinetic_energy(momentum: np.ndarray) -> np.ndarray:
    return np.einsum("nk,nk->n", momentum, momentum, dtype=np.float64) / 2
