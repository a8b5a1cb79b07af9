"""Products with the 0/1 person-by-item incidence matrix, for its truncated SVD."""

import numpy as np

from fastrater_kernels.jit import kernel
from fastrater_kernels.lowrank.buffer import (
    ACTIVE,
    PersonBuffer,
    RatingArrays,
    load_person_ratings,
    scatter_add_rows,
    sum_gathered_rows,
)
from fastrater_kernels.simd import LANE_COUNT, load, store


@kernel
def run_incidence_pass(
    ratings: RatingArrays,
    persons: np.ndarray,
    basis: np.ndarray,
    buffer: PersonBuffer,
    person_features: np.ndarray,
    item_sums: np.ndarray,
) -> None:
    """Set person_features = A @ basis, and add A.T @ person_features to `item_sums`.

    A is the incidence matrix, with each person's row divided by the square root of their rating count.
    `basis` and `item_sums` are [item, feature], and `person_features` is [person, feature].
    """
    items = buffer.codes[0]
    active = buffer.values[ACTIVE]
    scaled_features = buffer.vectors[0]
    for person in persons:
        rating_count = load_person_ratings(ratings, person, buffer)
        features = person_features[person]
        sum_gathered_rows(basis, items, rating_count, active, features)
        scale = 1 / np.sqrt(max(rating_count, 1))
        for column in range(0, len(features), LANE_COUNT):
            store(features, column, load(features, column) * scale)
            store(scaled_features, column, load(features, column) * scale)
        scatter_add_rows(scaled_features, items, rating_count, active, item_sums)
