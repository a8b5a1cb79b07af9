"""Passes that extract the person and item main effects from the low-rank term."""

import numpy as np

from fastrater_kernels.jit import kernel
from fastrater_kernels.lowrank.buffer import (
    ACTIVE,
    OFFSET,
    PRODUCT,
    PersonBuffer,
    RatingArrays,
    accumulate_by_element,
    gather_element_values,
    load_person_ratings,
    multiply_gathered_rows,
    sum_buffer_row,
)
from fastrater_kernels.simd import LANE_COUNT, load, store


@kernel
def run_centering_pass(
    ratings: RatingArrays,
    persons: np.ndarray,
    person_factors: np.ndarray,
    item_factors: np.ndarray,
    element_offsets: np.ndarray,
    buffer: PersonBuffer,
    person_means: np.ndarray,
    element_sums: np.ndarray,
) -> None:
    """Run one backfitting pass on each rating's low-rank term minus its elements' offsets.

    Write each person's mean of that difference to `person_means` [person], and add the deviations from that mean to
    `element_sums` [element].
    """
    values = buffer.values
    for person in persons:
        rating_count = load_person_ratings(ratings, person, buffer)
        gather_element_values(element_offsets, buffer, rating_count, OFFSET)
        multiply_gathered_rows(item_factors, buffer.codes[0], rating_count, person_factors[person], values[PRODUCT])
        for start in range(0, rating_count, LANE_COUNT):
            difference = load(values, (PRODUCT, start)) - load(values, (OFFSET, start))
            store(values, (PRODUCT, start), difference * load(values, (ACTIVE, start)))
        person_means[person] = sum_buffer_row(buffer, rating_count, PRODUCT) / max(rating_count, 1)
        for start in range(0, rating_count, LANE_COUNT):
            store(values, (PRODUCT, start), load(values, (PRODUCT, start)) - person_means[person])
        accumulate_by_element(buffer, rating_count, PRODUCT, element_sums)


@kernel
def average_element_offsets(
    ratings: RatingArrays,
    persons: np.ndarray,
    element_offsets: np.ndarray,
    buffer: PersonBuffer,
    person_means: np.ndarray,
) -> None:
    """Write the mean of `element_offsets` [element] over each person's ratings to `person_means` [person]."""
    values = buffer.values
    for person in persons:
        rating_count = load_person_ratings(ratings, person, buffer)
        gather_element_values(element_offsets, buffer, rating_count, OFFSET)
        for start in range(0, rating_count, LANE_COUNT):
            store(values, (OFFSET, start), load(values, (OFFSET, start)) * load(values, (ACTIVE, start)))
        person_means[person] = sum_buffer_row(buffer, rating_count, OFFSET) / max(rating_count, 1)
