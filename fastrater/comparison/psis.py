"""Each rating's expected log predictive density, by Pareto-smoothed importance sampling (PSIS-LOO) and by WAIC.

The smoothing follows Vehtari, Simpson, Gelman, Yao and Gabry (2024), with Zhang and Stephens's (2009) estimator of the
tail, vectorized over ratings. `arviz_stats` computes the same values one rating at a time, in several times the CPU
time.
"""

import math
from typing import NamedTuple

import numpy as np

from fastrater.model.likelihood import PointwiseLikelihood
from fastrater.parallel import map_threads

_SHAPE_PRIOR_WEIGHT = 10  # the shape is shrunk toward 1/2 by this many pseudo-observations
_MIN_EXCEEDANCE = 1e-30
_MIN_TAIL_LENGTH = 5


class PointwiseCriteria(NamedTuple):
    """The criteria of each rating. Every field is [rating]."""

    loo: np.ndarray
    waic: np.ndarray  # lppd minus the posterior variance of the log-likelihood
    lppd: np.ndarray  # the log of the posterior mean likelihood
    pareto_k: np.ndarray


def compute_pointwise_criteria(likelihood: PointwiseLikelihood) -> PointwiseCriteria:
    """Return the criteria of all ratings, computed in parallel batches."""
    batch_criteria = map_threads(
        lambda batch: compute_batch_criteria(likelihood.compute_log_likelihood(batch)), likelihood.split_into_batches()
    )
    return PointwiseCriteria(*np.concatenate(batch_criteria, axis=1))


def compute_pareto_k_threshold(draw_count: int) -> float:
    """Return min(1 - 1 / log10(S), 0.7), the largest Pareto k at which an estimate from S draws is reliable."""
    return min(1 - 1 / math.log10(draw_count), 0.7)


def compute_tail_length(draw_count: int) -> int:
    """Return M = floor(min(S / 5, 3 sqrt(S))), the number of weights to smooth among S draws (Vehtari et al. 2024).

    M is at least 5, as in ArviZ, but always leaves one draw for the cutoff.
    """
    tail_length = min(draw_count // 5, math.isqrt(9 * draw_count))
    return min(max(tail_length, _MIN_TAIL_LENGTH), draw_count - 1)


def compute_batch_criteria(log_likelihood: np.ndarray) -> np.ndarray:
    """Return [field of PointwiseCriteria, rating] from `log_likelihood` [draw, rating].

    loo = log(sum(w p) / sum(w)), where p is the likelihood, and w is 1 / p with its largest values smoothed.
    """
    draw_count = len(log_likelihood)
    tail_length = compute_tail_length(draw_count)
    ordered = np.ascontiguousarray(log_likelihood.T)  # [rating, draw], with the smallest values first
    ordered.partition(tail_length, axis=1)
    ordered[:, :tail_length].sort(axis=1)
    minimum = ordered[:, :1].copy()
    maximum = ordered.max(axis=1, keepdims=True)
    lppd = maximum[:, 0] + np.log(np.exp(ordered - maximum).mean(axis=1), dtype=float)
    waic = lppd - ordered.var(axis=1, ddof=1)

    weights = np.exp(minimum - ordered)  # the largest is 1, and weight * likelihood = exp(minimum) at every draw
    cutoff = weights[:, tail_length : tail_length + 1]
    tail_weights = np.maximum(weights[:, tail_length - 1 :: -1], _MIN_EXCEEDANCE)
    pareto_k, smoothed_weights = _fit_generalized_pareto(np.maximum(tail_weights - cutoff, _MIN_EXCEEDANCE))
    smoothed_weights = np.minimum(smoothed_weights + cutoff, 1)
    total_weight = weights[:, tail_length:].sum(axis=1) + smoothed_weights.sum(axis=1)
    weighted_likelihood = draw_count - tail_length + (smoothed_weights / tail_weights).sum(axis=1)  # / exp(minimum)
    loo = minimum[:, 0] + np.log(weighted_likelihood / total_weight)
    return np.array([np.minimum(loo, maximum[:, 0]), waic, lppd, pareto_k])


def _fit_generalized_pareto(exceedances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit a generalized Pareto distribution to each ascending row of `exceedances` [rating, M].

    theta = -shape / scale is averaged over a grid, weighted by its profile likelihood (Zhang and Stephens 2009).

    Returns:
        The shape [rating], and the quantiles [rating, M] at the probabilities (i + 1/2) / M.
    """
    tail_length = exceedances.shape[1]
    maximum = exceedances[:, -1:]
    exceedances = exceedances / maximum
    first_quartile = exceedances[:, [int(tail_length / 4 + 0.5) - 1]]

    grid_size = 30 + int(math.sqrt(tail_length))
    grid_offsets = 1 - np.sqrt(grid_size / (np.arange(1, grid_size + 1, dtype=np.float32) - 0.5))
    theta_grid = 1 + grid_offsets / (3 * np.maximum(first_quartile, 1e-20))  # [rating, grid point]
    theta_grid[theta_grid == 0] = 1e-6
    shape_columns = [np.log1p(-column[:, None] * exceedances).mean(axis=1) for column in theta_grid.T]
    shape_grid = np.stack(shape_columns, axis=1).astype(float)
    profile_log_likelihood = tail_length * (np.log(-theta_grid / shape_grid) - shape_grid - 1)
    grid_weights = np.exp(profile_log_likelihood - profile_log_likelihood.max(axis=1, keepdims=True))
    theta = (theta_grid * grid_weights).sum(axis=1, keepdims=True) / grid_weights.sum(axis=1, keepdims=True)

    raw_shape = np.log1p(-theta * exceedances).mean(axis=1, keepdims=True)
    scale = -raw_shape / theta
    shape = (tail_length * raw_shape + _SHAPE_PRIOR_WEIGHT / 2) / (tail_length + _SHAPE_PRIOR_WEIGHT)
    exponential_quantiles = -np.log1p(-(np.arange(tail_length) + 0.5) / tail_length)
    return shape[:, 0], maximum * scale * np.expm1(np.minimum(shape * exponential_quantiles, 100)) / shape
