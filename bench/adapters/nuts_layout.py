"""The data layout and parameterisation under which NUTS is fastest, shared by NumPyro and nutpie."""

from typing import NamedTuple

import numpy as np

from bench.adapters.protocol import Columns

CHAIN_COUNT = 2


class DenseRatings(NamedTuple):
    """Ratings as padded arrays, in which a slot holds one of a person's raters.

    Person and item parameters then broadcast. Only rater parameters need a gather, whose gradient is a slow scatter.
    """

    score: np.ndarray  # [item, slot, person], categories from 0
    is_rated: np.ndarray  # [item, slot, person], False in the padding
    rater: np.ndarray  # [slot, person]
    person_count: int
    item_count: int
    rater_count: int
    threshold_count: int


def build_dense_ratings(columns: Columns) -> DenseRatings:
    """Convert columns of ratings. Each person's raters fill the slots in ascending order."""
    person, item, rater = (columns[name].astype(np.int64) for name in ("person", "item", "rater"))
    person_count, item_count, rater_count = (int(column.max()) + 1 for column in (person, item, rater))
    pair_keys, pair_index = np.unique(person * rater_count + rater, return_inverse=True)
    slot = pair_index - np.searchsorted(pair_keys, person * rater_count)
    score = np.full((item_count, slot.max() + 1, person_count), -1)
    score[item, slot, person] = columns["score"] - columns["score"].min()
    slot_rater = np.zeros(score.shape[1:], np.int32)
    slot_rater[slot, person] = rater
    return DenseRatings(score.clip(0), score >= 0, slot_rater, person_count, item_count, rater_count, int(score.max()))


def build_contrast_matrix(size: int) -> np.ndarray:
    """Return an orthonormal basis [size, size - 1] of the zero-sum subspace.

    It maps size - 1 independent normals to the distribution of `size` normals minus their mean.
    """
    return np.linalg.eigh(np.eye(size) - 1 / size)[1][:, 1:]


def build_threshold_covariance(threshold_count: int) -> np.ndarray:
    """Return fastrater's default prior covariance of shared thresholds' contrasts: a linear trend plus noise."""
    linear_trend = np.linspace(-1, 1, threshold_count) @ build_contrast_matrix(threshold_count)
    return 2.5**2 * (np.eye(threshold_count - 1) + 4 * np.outer(linear_trend, linear_trend))
