"""Maximization routines: the direction and line search of L-BFGS, and a vectorized, bracketed Newton method."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

EXTREME_SCORE_ADJUSTMENT = 0.3  # score points by which an extreme total is moved inward, to give it a finite measure

_NEWTON_STEP_TOLERANCE = 1e-3  # logits; the error after a step is about the square of its length
_MAX_NEWTON_STEP = 2.0  # logits
_MAX_NEWTON_ITERATION_COUNT = 100


class Iterate(NamedTuple):
    """A parameter vector, with the objective and its gradient there."""

    position: np.ndarray  # [parameter]
    objective: float
    gradient: np.ndarray  # [parameter]


def compute_lbfgs_direction(
    gradient: np.ndarray,
    history: Iterable[tuple[np.ndarray, np.ndarray]],
    apply_preconditioner: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    """Return the L-BFGS ascent direction H @ gradient (Nocedal and Wright 2006, algorithm 7.4).

    SciPy's L-BFGS-B accepts no initial inverse Hessian, so it cannot replace this.

    Args:
        gradient: [parameter], of the objective that is maximized.
        history: pairs (s, y), oldest first, with s = x_new - x_old and y = gradient_old - gradient_new.
            Pairs with s @ y <= 0 violate the curvature condition and are skipped.
        apply_preconditioner: multiplies by the initial inverse Hessian, and returns a new array.
    """
    pairs = [(s, y, curvature) for s, y in history if (curvature := s @ y) > 0]
    alphas = []
    for s, y, curvature in reversed(pairs):
        alphas.append(s @ gradient / curvature)
        gradient = gradient - alphas[-1] * y

    direction = apply_preconditioner(gradient)
    for (s, y, curvature), alpha in zip(pairs, reversed(alphas), strict=True):
        direction += (alpha - y @ direction / curvature) * s
    return direction


def run_line_search(
    evaluate_objective: Callable[[np.ndarray], Iterate],
    start: Iterate,
    step: np.ndarray,
    *,
    min_increase: float,
    max_decrease: float,
    max_evaluation_count: int,
) -> Iterate:
    """Halve `step` until the objective increases, and return the last iterate that was evaluated.

    Near the maximum, rounding or quadrature error exceeds the change in the objective. A change between
    -`max_decrease` and `min_increase` is therefore estimated by the trapezoid rule on the gradients,
    (gradient_old + gradient_new) @ (x_new - x_old) / 2, which is exact for a quadratic.

    Args:
        evaluate_objective: may adjust its argument, and returns the iterate at the adjusted position.
        step: [parameter], the first step to try.
    """
    for _ in range(max_evaluation_count):
        trial = evaluate_objective(start.position + step)
        increase = trial.objective - start.objective
        if increase >= min_increase:
            break
        if increase > -max_decrease and (start.gradient + trial.gradient) @ (trial.position - start.position) > 0:
            break
        step = step / 2
    return trial


def solve_bracketed_newton(
    measures: np.ndarray, compute_sums: Callable[[], Sequence[np.ndarray]]
) -> Sequence[np.ndarray]:
    """Maximize many independent concave functions of one variable by Newton's method, safeguarded by bisection.

    Return the result of the last `compute_sums`, which precedes a final step within the tolerance.

    Args:
        measures: [element], the initial values, which are updated in place.
        compute_sums: returns the gradient [element] and the information [element] at the current `measures`,
            followed by any other arrays that the caller needs.
    """
    lower_bounds = np.full(len(measures), -np.inf)
    upper_bounds = np.full(len(measures), np.inf)
    for _ in range(_MAX_NEWTON_ITERATION_COUNT):
        sums = compute_sums()
        gradient, information = sums[:2]
        step = gradient / np.maximum(information, 1e-12)
        active = np.flatnonzero(np.abs(step) > _NEWTON_STEP_TOLERANCE)
        if active.size:
            current = measures[active]
            is_increasing = step[active] > 0
            lower_bounds[active[is_increasing]] = current[is_increasing]
            upper_bounds[active[~is_increasing]] = current[~is_increasing]
            lower = lower_bounds[active]
            upper = upper_bounds[active]
            proposal = current + step[active].clip(-_MAX_NEWTON_STEP, _MAX_NEWTON_STEP)
            step[active] = np.where((lower < proposal) & (proposal < upper), proposal, (lower + upper) / 2) - current
        measures += step
        if not active.size:
            break
    return sums
