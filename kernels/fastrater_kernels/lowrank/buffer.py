"""A cache-resident buffer of one person's ratings, and the operations that the predictors' kernels apply to it.

A kernel decodes a person's ratings once, and then iterates over them several times, in tiles of LANE_COUNT ratings.
"""

from typing import NamedTuple

import numpy as np

from fastrater_kernels.design import load_codes
from fastrater_kernels.jit import helper, inlined
from fastrater_kernels.links.adjacent import evaluate_adjacent_by_horner, prepare_adjacent
from fastrater_kernels.links.buffer import STEP_GRADIENT, THRESHOLD, LinkDerivatives
from fastrater_kernels.simd import (
    LANE_COUNT,
    FloatVector,
    add_adjacent_lanes,
    convert_to_float,
    gather,
    get_lane_indices,
    load,
    load_unsigned,
    prefetch,
    reduce_add,
    scatter_add,
    splat,
    store,
    where,
)

# The rows of `PersonBuffer.values`.
CATEGORY = 0  # the observed category
MAX_CATEGORY = 1
ACTIVE = 2  # 1 for a rating, and 0 in the inactive lanes of the last tile
OFFSET = 3  # the sum of the elements' measures
VARIANCE = 4  # the elements' contribution to the location's posterior variance
RESIDUAL = 5  # the log-likelihood's derivative with respect to the location
WEIGHT = 6  # its negated second derivative
PRODUCT = 7  # the low-rank term
SCRATCH = 8
VALUE_ROW_COUNT = 9

VECTOR_COUNT = 6  # the rows of `PersonBuffer.vectors`, which each kernel names for itself
PREFETCH_DISTANCE = 16  # in ratings


class RatingArrays(NamedTuple):
    """The store's arrays. Facet 0 is the one with factors, and all facets' elements are numbered in one sequence."""

    data: np.ndarray  # the bytes of all columns
    offsets: np.ndarray  # [person + 1]: each person's first row
    facet_columns: np.ndarray  # [facet, (byte offset, bytes per code, first element)]
    category_column: int  # byte offset
    max_categories: np.ndarray  # [item]; empty if every item has the full scale
    normal_link: bool  # normal errors on the scores, instead of the adjacent-category link


class PersonBuffer(NamedTuple):
    """The workspace of one thread, sized for the person with most ratings."""

    codes: np.ndarray  # [facet, rating]
    values: np.ndarray  # [VALUE_ROW_COUNT, rating]
    vectors: np.ndarray  # [VECTOR_COUNT, factor]
    link_buffer: np.ndarray  # its THRESHOLD row holds the thresholds, or the normal link's precision


@helper
def load_person_ratings(ratings: RatingArrays, person: int, buffer: PersonBuffer) -> int:
    """Fill the buffer's codes and its CATEGORY, MAX_CATEGORY and ACTIVE rows. Return the number of ratings."""
    columns = ratings.facet_columns
    first_row = ratings.offsets[person]
    rating_count = ratings.offsets[person + 1] - first_row
    for start in range(0, rating_count, LANE_COUNT):
        active = get_lane_indices() < rating_count - start
        for facet in range(len(columns)):
            codes = load_codes(ratings.data, columns[facet, 0], columns[facet, 1], first_row + start)
            store(buffer.codes, (facet, start), where(active, codes, 0) + columns[facet, 2])
        category = convert_to_float(load_unsigned(ratings.data, ratings.category_column + first_row + start, 8))
        if len(ratings.max_categories):
            max_category = gather(ratings.max_categories, 0, load(buffer.codes, (0, start)))
        else:
            max_category = splat(buffer.link_buffer.shape[1])
        store(buffer.values, (CATEGORY, start), where(active, category, 0))
        store(buffer.values, (MAX_CATEGORY, start), max_category)
        store(buffer.values, (ACTIVE, start), where(active, 1, 0))
    return rating_count


@helper
def gather_element_values(element_values: np.ndarray, buffer: PersonBuffer, rating_count: int, row: int) -> None:
    """Fill a buffer row with the sum of `element_values` [element] over each rating's elements."""
    for start in range(0, rating_count, LANE_COUNT):
        sums = splat(0)
        for facet in range(len(buffer.codes)):
            sums += gather(element_values, 0, load(buffer.codes, (facet, start)))
        store(buffer.values, (row, start), sums)


@helper
def accumulate_by_element(buffer: PersonBuffer, rating_count: int, row: int, sums: np.ndarray) -> None:
    """Add each rating's value in a buffer row to `sums` [element], for each of the rating's elements."""
    for facet in range(len(buffer.codes)):
        for start in range(0, rating_count, LANE_COUNT):
            codes = load(buffer.codes, (facet, start))
            scatter_add(sums, 0, codes, load(buffer.values, (row, start)), min(rating_count - start, LANE_COUNT))


@helper
def accumulate_pair_by_element(
    buffer: PersonBuffer, rating_count: int, first_row: int, second_row: int, sums: np.ndarray
) -> None:
    """Add two buffer rows to `sums` [element, 2], at the cost of one scatter."""
    for facet in range(len(buffer.codes)):
        for start in range(0, rating_count, LANE_COUNT):
            codes = load(buffer.codes, (facet, start))
            pair = load(buffer.values, (first_row, start)), load(buffer.values, (second_row, start))
            scatter_add(sums, 0, codes + codes, pair, min(rating_count - start, LANE_COUNT))


@inlined
def sum_buffer_row(buffer: PersonBuffer, rating_count: int, row: int) -> float:
    """Return the sum of a buffer row, whose inactive lanes must be 0."""
    sums = splat(0)
    for start in range(0, rating_count, LANE_COUNT):
        sums += load(buffer.values, (row, start))
    return reduce_add(sums)


@inlined
def evaluate_tile_likelihood(
    normal_link: bool, location: FloatVector, buffer: PersonBuffer, start: int, with_step_gradients: bool
) -> LinkDerivatives:
    """Return the log-likelihood and its derivatives for the tile that begins at `start`, with 0 in inactive lanes.

    The step gradients are left in the link buffer. The normal link has one: minus the gradient with respect to
    the log variance. Its log-likelihood omits the normalising constant.
    """
    category = load(buffer.values, (CATEGORY, start))
    active = load(buffer.values, (ACTIVE, start))
    link_buffer = buffer.link_buffer
    if normal_link:
        precision = load(link_buffer, (THRESHOLD, 0)) * active
        residual = category - location
        half_square = residual * residual * precision * 0.5
        store(link_buffer, (STEP_GRADIENT, 0), 0.5 - half_square)
        return LinkDerivatives(0 - half_square, residual * precision, precision)

    max_category = load(buffer.values, (MAX_CATEGORY, start))
    prepare_adjacent(splat(1), category, max_category, link_buffer)
    # Inactive lanes hold a previous person's values, which must not affect the link's choice of numerical path.
    masked_location = where(active > 0, location, 0)
    result = evaluate_adjacent_by_horner(
        masked_location, splat(1), category, max_category, link_buffer, with_step_gradients
    )
    return LinkDerivatives(result.log_likelihood * active, result.score * active, result.information * active)


@inlined
def accumulate_step_gradients(buffer: PersonBuffer, start: int, lane_sums: np.ndarray) -> None:
    """Add the step gradients that `evaluate_tile_likelihood` computed to `lane_sums` [step, lane]."""
    for step in range(len(lane_sums)):
        gradient = load(buffer.link_buffer, (STEP_GRADIENT, step)) * load(buffer.values, (ACTIVE, start))
        store(lane_sums, step, load(lane_sums, step) + gradient)


@inlined
def flush_lane_sums(lane_sums: np.ndarray, sums: np.ndarray) -> None:
    """Add float32 `lane_sums` [sum, lane] to float64 `sums` [sum] and reset them, before they lose precision."""
    for index in range(len(lane_sums)):
        sums[index] += reduce_add(load(lane_sums, index))
        store(lane_sums, index, splat(0))


@helper
def multiply_gathered_rows(
    table: np.ndarray, codes: np.ndarray, rating_count: int, vector: np.ndarray, products: np.ndarray
) -> None:
    """Set products[n] = table[codes[n]] @ vector, for whole tiles.

    A tree of pairwise sums reduces a tile's 32 rows together, which avoids a horizontal sum for each row.
    """
    for column in range(0, len(vector), LANE_COUNT):
        segment = load(vector, column)
        for start in range(0, rating_count, LANE_COUNT):
            low = add_adjacent_lanes(
                _reduce_eight_rows(table, codes, start, column, segment),
                _reduce_eight_rows(table, codes, start + 8, column, segment),
            )
            high = add_adjacent_lanes(
                _reduce_eight_rows(table, codes, start + 16, column, segment),
                _reduce_eight_rows(table, codes, start + 24, column, segment),
            )
            store(products, start, add_adjacent_lanes(low, high) + (load(products, start) if column else splat(0)))


@inlined
def _reduce_eight_rows(
    table: np.ndarray, codes: np.ndarray, start: int, column: int, segment: FloatVector
) -> FloatVector:
    low = add_adjacent_lanes(
        _reduce_two_rows(table, codes, start, column, segment),
        _reduce_two_rows(table, codes, start + 2, column, segment),
    )
    high = add_adjacent_lanes(
        _reduce_two_rows(table, codes, start + 4, column, segment),
        _reduce_two_rows(table, codes, start + 6, column, segment),
    )
    return add_adjacent_lanes(low, high)


@inlined
def _reduce_two_rows(
    table: np.ndarray, codes: np.ndarray, start: int, column: int, segment: FloatVector
) -> FloatVector:
    first = codes[np.uint64(start)]
    second = codes[np.uint64(start + 1)]
    return add_adjacent_lanes(load(table, (first, column)) * segment, load(table, (second, column)) * segment)


@helper
def sum_gathered_rows(
    table: np.ndarray, codes: np.ndarray, rating_count: int, weights: np.ndarray, out: np.ndarray
) -> None:
    """Set `out` to the sum over n of weights[n] * table[codes[n]]. Inactive lanes must have weight 0."""
    for column in range(0, len(out), LANE_COUNT):
        sum_0 = splat(0)
        sum_1 = splat(0)
        sum_2 = splat(0)
        sum_3 = splat(0)
        for rating in range(0, rating_count, 4):
            sum_0 += load(table, (codes[np.uint64(rating)], column)) * weights[np.uint64(rating)]
            sum_1 += load(table, (codes[np.uint64(rating + 1)], column)) * weights[np.uint64(rating + 1)]
            sum_2 += load(table, (codes[np.uint64(rating + 2)], column)) * weights[np.uint64(rating + 2)]
            sum_3 += load(table, (codes[np.uint64(rating + 3)], column)) * weights[np.uint64(rating + 3)]
        store(out, column, (sum_0 + sum_1) + (sum_2 + sum_3))


@helper
def scatter_add_rows(
    vector: np.ndarray, codes: np.ndarray, rating_count: int, weights: np.ndarray, table: np.ndarray
) -> None:
    """Add weights[n] * vector to table[codes[n]], for each rating n."""
    for column in range(0, len(vector), LANE_COUNT):
        segment = load(vector, column)
        for rating in range(rating_count):
            prefetch(table, (codes[rating + PREFETCH_DISTANCE], column))
            index = (codes[rating], column)
            store(table, index, load(table, index) + segment * weights[rating])


@helper
def sum_weighted_squares(vector: np.ndarray, weights: np.ndarray) -> float:
    """Return the sum of weights * vector^2. Both arrays are read up to the next multiple of LANE_COUNT."""
    sums = splat(0)
    for start in range(0, len(vector), LANE_COUNT):
        sums += load(vector, start) * load(vector, start) * load(weights, start)
    return reduce_add(sums)
