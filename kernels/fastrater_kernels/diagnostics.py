"""Rank-normalised split R-hat and bulk ESS (Vehtari, Gelman, Simpson, Carpenter and Buerkner 2021).

They are kernels because a fit can have a million quantities. The tests compare them with ArviZ's.

A sort key is a uint64. Its high half is a float32 draw, encoded so that unsigned order equals numeric order, and its
low half is the draw's index.
"""

import math

import numpy as np

from fastrater_kernels.jit import helper, inlined, kernel, reduction_helper

MEAN, SD, LOWER, UPPER, RHAT, ESS = range(6)  # the columns of a summary
_SIGN_BIT = np.uint32(0x80000000)
_DRAW_INDEX_MASK = np.uint64(0xFFFFFFFF)


@kernel
def fill_sort_keys(draw_bits: np.ndarray, quantity_start: int, keys: np.ndarray) -> None:
    """Fill keys[quantity - quantity_start, draw] from float32 draws [draw, quantity] that are viewed as uint32."""
    for draw in range(len(draw_bits)):
        row = draw_bits[draw, quantity_start:]
        for quantity in range(len(keys)):
            bits = row[quantity]
            encoded = np.uint32(~bits) if bits > _SIGN_BIT else np.uint32(bits | _SIGN_BIT)
            keys[quantity, draw] = np.uint64(encoded) << np.uint64(32) | np.uint64(draw)


@kernel
def summarize_sorted_draws(
    keys: np.ndarray,
    split_count: int,
    score_table: np.ndarray,
    workspace: np.ndarray,
    folded_keys: np.ndarray,
    summaries: np.ndarray,
) -> None:
    """Fill summaries[quantity, column]. A constant or NaN quantity has NaN for its R-hat and ESS.

    Args:
        keys: [quantity, rank], sorted.
        split_count: the number of half-chains.
        score_table: entry a + b is the normal score of draws that are tied from rank a to rank b.
        workspace: a buffer [4, draw].
        folded_keys: a buffer [draw].
    """
    draw_count = keys.shape[1]
    sorted_draws = workspace[0]
    folded_draws = workspace[1]
    scores = workspace[2]
    split_means = workspace[3]
    for quantity in range(len(keys)):
        quantity_keys = keys[quantity]
        summary = summaries[quantity]
        for rank in range(draw_count):
            encoded = np.uint32(quantity_keys[rank] >> np.uint64(32))
            sorted_draws[rank] = np.uint32(encoded ^ _SIGN_BIT if encoded >= _SIGN_BIT else ~encoded).view(np.float32)
        summary[MEAN], summary[SD] = _compute_mean_and_sd(sorted_draws)
        summary[LOWER] = _compute_quantile(sorted_draws, 0.025)
        summary[UPPER] = _compute_quantile(sorted_draws, 0.975)
        if not sorted_draws[0] < sorted_draws[draw_count - 1]:
            summary[RHAT] = np.nan
            summary[ESS] = np.nan
            continue

        _fold_draws(sorted_draws, quantity_keys, folded_draws, folded_keys)
        _fill_normal_scores(folded_draws, folded_keys, score_table, scores)
        within_variance, pooled_variance = _center_splits(scores, split_count, split_means)
        folded_variance_ratio = pooled_variance / within_variance

        _fill_normal_scores(sorted_draws, quantity_keys, score_table, scores)
        within_variance, pooled_variance = _center_splits(scores, split_count, split_means)
        summary[RHAT] = math.sqrt(max(pooled_variance / within_variance, folded_variance_ratio))
        summary[ESS] = _compute_ess(scores, split_count, within_variance, pooled_variance)


@reduction_helper
def _compute_mean_and_sd(values: np.ndarray) -> tuple[float, float]:
    mean = 0.0
    for index in range(len(values)):
        mean += values[index]
    mean /= len(values)
    square_sum = 0.0
    for index in range(len(values)):
        square_sum += (values[index] - mean) * (values[index] - mean)
    return mean, math.sqrt(square_sum / (len(values) - 1))


@inlined
def _compute_quantile(sorted_draws: np.ndarray, probability: float) -> float:
    """Return the quantile by linear interpolation, as `np.quantile` does."""
    fractional_rank = probability * (len(sorted_draws) - 1)
    rank = int(fractional_rank)
    return sorted_draws[rank] + (fractional_rank - rank) * (sorted_draws[rank + 1] - sorted_draws[rank])


@helper
def _fold_draws(sorted_draws: np.ndarray, keys: np.ndarray, folded_draws: np.ndarray, folded_keys: np.ndarray) -> None:
    """Fill `folded_draws` with the sorted |draw - median|, and `folded_keys` in that order, merging from both ends."""
    median = _compute_quantile(sorted_draws, 0.5)
    low = np.uint64(0)
    high = np.uint64(len(sorted_draws) - 1)
    for rank in range(len(sorted_draws) - 1, -1, -1):
        low_distance = median - sorted_draws[low]
        high_distance = sorted_draws[high] - median
        is_low_farther = np.uint64(low_distance > high_distance)
        folded_draws[np.uint64(rank)] = max(low_distance, high_distance)
        folded_keys[np.uint64(rank)] = keys[high - is_low_farther * (high - low)]
        low += is_low_farther
        high -= np.uint64(1) - is_low_farther


@helper
def _fill_normal_scores(
    sorted_draws: np.ndarray, keys: np.ndarray, score_table: np.ndarray, scores: np.ndarray
) -> None:
    """Fill scores[draw] with the normal score of each draw's average rank.

    Rejected proposals make ties frequent and unpredictable, so both loops are branch-free. The first stores the lowest
    rank of each draw's tie group in `scores`, and the second finds the highest.
    """
    draw_count = len(sorted_draws)
    first_rank = 0
    for rank in range(draw_count):
        first_rank = first_rank if sorted_draws[rank] == sorted_draws[np.uint64(first_rank)] else rank
        scores[keys[rank] & _DRAW_INDEX_MASK] = first_rank
    last_rank = draw_count - 1
    for rank in range(draw_count - 1, -1, -1):
        last_rank = last_rank if sorted_draws[np.uint64(rank)] == sorted_draws[np.uint64(last_rank)] else rank
        draw = keys[np.uint64(rank)] & _DRAW_INDEX_MASK
        scores[draw] = score_table[np.uint64(scores[draw]) + np.uint64(last_rank)]


@reduction_helper
def _center_splits(scores: np.ndarray, split_count: int, split_means: np.ndarray) -> tuple[float, float]:
    """Centre each half-chain in place, and return W and (n - 1) / n W + B / n: the within and the pooled variance."""
    split_length = len(scores) // split_count
    within_variance = 0.0
    for split in range(split_count):
        split_scores = scores[split * split_length : (split + 1) * split_length]
        mean, sd = _compute_mean_and_sd(split_scores)
        split_means[split] = mean
        within_variance += sd * sd / split_count
        for index in range(split_length):
            split_scores[index] -= mean
    _, between_sd = _compute_mean_and_sd(split_means[:split_count])
    return within_variance, within_variance * (split_length - 1) / split_length + between_sd**2


@helper
def _compute_ess(scores: np.ndarray, split_count: int, within_variance: float, pooled_variance: float) -> float:
    """Return the ESS of centred half-chains by the initial monotone sequence estimator (Geyer 1992).

    It adds pairs of consecutive autocorrelations while they are positive, limiting each pair to the preceding one.
    """
    draw_count = len(scores)
    autocorrelation_time = -1.0
    min_pair_sum = np.inf
    lag = 1
    even_correlation = 1.0
    pair_sum = even_correlation + _compute_autocorrelation(scores, split_count, 1, within_variance, pooled_variance)
    while pair_sum > 0 and lag < draw_count // split_count - 3:
        min_pair_sum = min(min_pair_sum, pair_sum)
        autocorrelation_time += 2 * min_pair_sum
        even_correlation = _compute_autocorrelation(scores, split_count, lag + 1, within_variance, pooled_variance)
        odd_correlation = _compute_autocorrelation(scores, split_count, lag + 2, within_variance, pooled_variance)
        pair_sum = even_correlation + odd_correlation
        lag += 2
    autocorrelation_time += even_correlation if even_correlation > 0 or pair_sum >= 0 else 0.0
    return draw_count / max(autocorrelation_time, 1 / math.log10(draw_count))


@reduction_helper
def _compute_autocorrelation(
    scores: np.ndarray, split_count: int, lag: int, within_variance: float, pooled_variance: float
) -> float:
    """Return 1 - (within_variance - mean autocovariance at `lag`) / pooled_variance, for centred half-chains."""
    split_length = len(scores) // split_count
    product_sum = 0.0
    for split in range(split_count):
        split_scores = scores[split * split_length :]
        lagged_scores = scores[split * split_length + lag :]
        for index in range(split_length - lag):
            product_sum += split_scores[index] * lagged_scores[index]
    return 1 - (within_variance - product_sum / len(scores)) / pooled_variance
