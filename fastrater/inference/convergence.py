"""Posterior summaries with R-hat and ESS, and the convergence criterion for a model's parameters."""

import functools
import math
from collections.abc import Mapping
from statistics import NormalDist
from typing import TYPE_CHECKING

import numpy as np

from fastrater.inference.result import ESTIMATE_COLUMNS
from fastrater.parallel import map_threads
from fastrater_kernels.diagnostics import ESS, RHAT, fill_sort_keys, summarize_sorted_draws

if TYPE_CHECKING:
    import h5py

MIN_ESS = 400
MAX_RHAT = 1.01
# Monte Carlo error alone puts a few of many elements above MAX_RHAT. One in this many may be, up to the second limit.
_ELEMENTS_PER_RHAT_OUTLIER = 500
_MAX_OUTLIER_RHAT = 1.03
_VALUES_PER_READ = 1 << 20
_VALUES_PER_SORT = 1 << 16  # their keys fit in cache
_MIN_QUANTITIES_PER_SORT = 16


def summarize_draws(draws: np.ndarray | h5py.Dataset) -> np.ndarray:
    """Return the summaries [element, ..., column] of draws [chain, draw, element, ...], read in slices of elements.

    The columns are ESTIMATE_COLUMNS. Draws [chain, draw] count as one element.
    """
    if draws.ndim == 2:
        return _summarize_array(draws[:])
    element_count = draws.shape[2]
    elements_per_read = max(_VALUES_PER_READ * element_count // math.prod(draws.shape), 1)

    def summarize_slice(start: int) -> np.ndarray:
        return _summarize_array(draws[:, :, start : start + elements_per_read])

    return np.concatenate(map_threads(summarize_slice, range(0, element_count, elements_per_read)))


def check_parameter_convergence(estimates: Mapping[str, np.ndarray]) -> tuple[bool, str]:
    """Return whether every variable has converged, and a message with the minimum ESS and the maximum R-hat.

    Args:
        estimates: each variable's `summarize_draws`. Constant elements, whose ESS is NaN, are ignored.
    """
    converged = True
    min_ess = (math.inf, "")  # with the variable's name
    max_rhat = (0.0, "")
    for name, summary in estimates.items():
        is_sampled = ~np.isnan(summary[..., ESS])
        ess = summary[..., ESS][is_sampled]
        rhat = summary[..., RHAT][is_sampled]
        if len(ess):
            has_few_outliers = np.count_nonzero(rhat > MAX_RHAT) <= len(rhat) // _ELEMENTS_PER_RHAT_OUTLIER
            converged &= bool(has_few_outliers and rhat.max() <= _MAX_OUTLIER_RHAT and ess.min() >= MIN_ESS)
            min_ess = min(min_ess, (ess.min(), name))
            max_rhat = max(max_rhat, (rhat.max(), name))
    return converged, f"minimum ESS {min_ess[0]:,.0f} ({min_ess[1]}), maximum R-hat {max_rhat[0]:.3f} ({max_rhat[1]})"


def _summarize_array(draws: np.ndarray) -> np.ndarray:
    """Return the summaries [..., column] of draws [chain, draw, ...] that are in memory."""
    chain_count, chain_length, *element_shape = draws.shape
    if chain_length % 2:  # split R-hat needs half-chains of equal length
        draws = np.delete(draws, chain_length // 2, axis=1)
    draw_count = chain_count * draws.shape[1]
    draw_bits = np.ascontiguousarray(draws, np.float32).reshape(draw_count, -1).view(np.uint32)
    summaries = np.empty((draw_bits.shape[1], len(ESTIMATE_COLUMNS)), np.float32)
    score_table = _build_normal_score_table(draw_count)
    workspace = np.empty((4, draw_count))
    folded_keys = np.empty(draw_count, np.uint64)
    batch_size = max(_VALUES_PER_SORT // draw_count, _MIN_QUANTITIES_PER_SORT)
    for start in range(0, len(summaries), batch_size):
        batch_summaries = summaries[start : start + batch_size]
        keys = np.empty((len(batch_summaries), draw_count), np.uint64)
        fill_sort_keys(draw_bits, start, keys)
        keys.sort()
        summarize_sorted_draws(keys, 2 * chain_count, score_table, workspace, folded_keys, batch_summaries)
    return summaries.reshape(*(element_shape or [1]), -1)


@functools.lru_cache(maxsize=4)
def _build_normal_score_table(draw_count: int) -> np.ndarray:
    """Return Phi^-1((rank - 3/8) / (draw_count + 1/4)) for the ranks 1, 1.5, ..., draw_count (Blom 1958)."""
    ranks = np.arange(2 * draw_count - 1) / 2 + 1
    probabilities = (ranks - 3 / 8) / (draw_count + 1 / 4)
    return np.array([*map(NormalDist().inv_cdf, probabilities.tolist())])
