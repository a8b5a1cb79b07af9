"""Generate synthetic ratings with the Netflix Prize's shape: python -m bench.netflix_data COUNT SEED OUT.npz

The latent response of person u to item i is

    bias[u] + bias[i] + factors[u] @ factors[i] + noise_sd[u] * N(0, 1),

and the score is 1 plus the number of that person's four thresholds that it exceeds. The benchmark results depend on
the order of the random draws and of the floating-point operations; a test pins both with a digest.
"""

import argparse
import math
from pathlib import Path
from typing import NamedTuple

import numba
import numpy as np

NETFLIX_RATING_COUNT = 100_480_507
NETFLIX_PERSON_COUNT = 480_189
NETFLIX_ITEM_COUNT = 17_770
MEDIAN_RATINGS_PER_PERSON = 96
MEAN_RATINGS_PER_PERSON = 209
SCORE_PROBABILITIES = np.array([4.6, 10.1, 28.7, 33.6, 23.1]) / 100.1

FACTOR_COUNT = 20
PERSON_BIAS_SD = 0.42
ITEM_BIAS_SD = 0.38
INTERACTION_SD = 0.49
MEDIAN_NOISE_SD = 0.67
NOISE_LOGNORMAL_SIGMA = 0.25
THRESHOLD_SD = 0.10
TEST_FRACTION = 0.02

MIN_RATING_COUNT = 20_000  # much smaller designs have fewer person-item pairs than ratings
_QUANTILE_SAMPLE_SIZE = 1_000_000
_CHUNK_SIZE = 1 << 20


class SyntheticRatings(NamedTuple):
    """Ratings sorted by person, with each person-item pair at most once."""

    person: np.ndarray  # [rating], int32
    item: np.ndarray  # [rating], int32
    score: np.ndarray  # [rating], int8, 1 to 5
    is_test: np.ndarray  # [rating], bool
    expected_score: np.ndarray  # [test rating], under the generating parameters


def generate_ratings(rating_count: int, seed: int) -> SyntheticRatings:
    """Simulate `rating_count` ratings. Persons scale linearly with it, and items with its square root."""
    if rating_count < MIN_RATING_COUNT:
        raise ValueError(f"rating_count must be at least {MIN_RATING_COUNT}, got {rating_count}")
    rng = np.random.default_rng(seed)
    person_count = round(NETFLIX_PERSON_COUNT * rating_count / NETFLIX_RATING_COUNT)
    item_count = round(NETFLIX_ITEM_COUNT * math.sqrt(rating_count / NETFLIX_RATING_COUNT))

    row_counts = _sample_row_counts(rng, rating_count, person_count, item_count)
    popularity = rng.standard_normal(item_count)
    person = np.arange(person_count, dtype=np.int32).repeat(row_counts)
    item = _sample_items(rng, row_counts, np.exp(2.2 * popularity.clip(-1.5, 2.6)))

    latent_mean = _sample_latent_means(rng, person, item, person_count, popularity)
    noise_sd = MEDIAN_NOISE_SD * rng.lognormal(0, NOISE_LOGNORMAL_SIGMA, person_count)

    def sample_responses(rows: np.ndarray | slice) -> np.ndarray:
        row_sd = noise_sd[person[rows]]
        return latent_mean[rows] + row_sd * rng.standard_normal(row_sd.size)

    # The mean thresholds are the quantiles of the latent response that reproduce SCORE_PROBABILITIES.
    responses = sample_responses(rng.integers(rating_count, size=_QUANTILE_SAMPLE_SIZE))
    mean_thresholds = np.quantile(responses, np.cumsum(SCORE_PROBABILITIES[:-1]))
    thresholds = mean_thresholds + THRESHOLD_SD * rng.standard_normal((person_count, mean_thresholds.size))
    thresholds.sort(axis=1)

    score = np.empty(rating_count, np.int8)
    for start in range(0, rating_count, _CHUNK_SIZE):
        chunk = slice(start, start + _CHUNK_SIZE)
        score[chunk] = 1 + np.count_nonzero(sample_responses(chunk)[:, None] > thresholds[person[chunk]], axis=1)

    is_test = rng.random(rating_count, dtype=np.float32) < TEST_FRACTION
    test_person = person[is_test]
    expected_score = _compute_expected_scores(latent_mean[is_test], noise_sd[test_person], thresholds[test_person])
    return SyntheticRatings(person, item, score, is_test, expected_score)


def _sample_row_counts(rng: np.random.Generator, rating_count: int, person_count: int, item_count: int) -> np.ndarray:
    """Return each person's number of ratings: log-normal, within [1, item_count], and summing to `rating_count`."""
    log_sd = math.sqrt(2 * math.log(MEAN_RATINGS_PER_PERSON / MEDIAN_RATINGS_PER_PERSON))
    activity = rng.lognormal(math.log(MEDIAN_RATINGS_PER_PERSON), log_sd, person_count)
    for _ in range(30):  # fixed-point iteration for the scale factor, since clipping changes the sum
        activity *= rating_count / activity.clip(1, item_count).sum()
    row_counts = activity.clip(1, item_count).astype(np.int64)
    remainder = rating_count - row_counts.sum()
    unsaturated_persons = np.flatnonzero(row_counts < item_count)
    row_counts[rng.choice(unsaturated_persons, remainder, replace=False)] += 1
    return row_counts


@numba.njit
def _sample_items(rng: np.random.Generator, row_counts: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return `row_counts[person]` distinct items for each person, by weighted sampling without replacement."""
    item_count = len(weights)
    cumulative_weights = weights.cumsum()
    is_selected = np.zeros(item_count, np.bool_)
    items = np.empty(row_counts.sum(), np.int32)
    start = 0
    for row_count in row_counts:
        selection = items[start : start + row_count]
        start += row_count
        if row_count > item_count // 8:
            # Most draws would be duplicates. The smallest Exp(1) / weight keys have the same distribution.
            keys = rng.standard_exponential(item_count) / weights
            for index, item in enumerate(keys.argsort()[:row_count]):
                selection[index] = item
            continue
        selected_count = 0
        while selected_count < row_count:
            candidate = np.searchsorted(cumulative_weights, rng.random() * cumulative_weights[-1])
            if not is_selected[candidate]:
                is_selected[candidate] = True
                selection[selected_count] = candidate
                selected_count += 1
        for selected_item in selection:
            is_selected[selected_item] = False
    return items


def _sample_latent_means(
    rng: np.random.Generator, person: np.ndarray, item: np.ndarray, person_count: int, popularity: np.ndarray
) -> np.ndarray:
    """Draw the biases and factors, and return each rating's mean latent response as float32.

    Factor k has a variance proportional to 1 / k. An item's bias is correlated with its `popularity`.
    """
    factor_scales = np.arange(1, FACTOR_COUNT + 1) ** -0.5
    person_factors = rng.standard_normal((person_count, FACTOR_COUNT)) * factor_scales
    person_factors = person_factors * INTERACTION_SD / np.linalg.norm(factor_scales)
    item_factors = rng.standard_normal((popularity.size, FACTOR_COUNT))
    person_bias = PERSON_BIAS_SD * rng.standard_normal(person_count)
    item_bias = ITEM_BIAS_SD * (0.3 * popularity + 0.98 * rng.standard_normal(popularity.size))

    latent_mean = np.empty(person.size, np.float32)
    for start in range(0, person.size, _CHUNK_SIZE):
        chunk = slice(start, start + _CHUNK_SIZE)
        totals = person_bias[person[chunk]] + item_bias[item[chunk]]
        _add_interactions(totals, person[chunk], item[chunk], person_factors, item_factors)
        latent_mean[chunk] = totals
    return latent_mean


@numba.njit
def _add_interactions(
    totals: np.ndarray, person: np.ndarray, item: np.ndarray, person_factors: np.ndarray, item_factors: np.ndarray
) -> None:
    """Add each row's dot product to `totals` in factor order, so that rounding does not depend on the BLAS."""
    for row in range(totals.size):
        for factor in range(FACTOR_COUNT):
            totals[row] += person_factors[person[row], factor] * item_factors[item[row], factor]


def _compute_expected_scores(latent_mean: np.ndarray, noise_sd: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Return E[score] = 1 + sum_k P(response > thresholds[row, k]) for each row."""
    standardized = (thresholds - latent_mean[:, None]) / noise_sd[:, None]
    survival = np.vectorize(math.erfc, otypes=[float])(standardized / math.sqrt(2)) / 2
    return 1 + survival.sum(axis=1)


def main() -> None:
    """Write the ratings to an .npz file, and print their counts and the reference RMSEs."""
    parser = argparse.ArgumentParser(prog="python -m bench.netflix_data", description="Generate Netflix-shaped data.")
    parser.add_argument("count", type=float, help=f"number of ratings, at least {MIN_RATING_COUNT}; 1e7 is accepted")
    parser.add_argument("seed", type=int)
    parser.add_argument("output", type=Path, help=".npz file with the arrays u (person), i (item), r (score) and test")
    arguments = parser.parse_args()
    try:
        ratings = generate_ratings(int(arguments.count), arguments.seed)
    except (ValueError, OverflowError) as error:
        parser.error(str(error))
    np.savez(arguments.output, u=ratings.person, i=ratings.item, r=ratings.score, test=ratings.is_test)
    test_score = ratings.score[ratings.is_test]
    print(f"{ratings.score.size:,} ratings, {ratings.person.max() + 1:,} persons, {ratings.item.max() + 1:,} items")
    print(f"Test RMSE of the mean score: {test_score.std():.4f}")
    print(f"Test RMSE of the generating model: {math.sqrt(np.mean((test_score - ratings.expected_score) ** 2)):.4f}")


if __name__ == "__main__":
    main()
