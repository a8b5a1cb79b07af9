"""Kernels of the residual statistics: each rating's probabilities and moments, and their sums by group.

These float32 arrays have a column for each rating of a batch, and are padded to a whole number of tiles:

    rating_parameters   [parameter, rating]: the location, the slope, the thresholds, and last the highest category
    probabilities       [category, rating]
    moments             [moment, rating]: the category's mean, variance and fourth central moment

One-dimensional arguments are [rating] unless stated otherwise.
"""

import numpy as np
from numba import float64

from fastrater_kernels.design import FIRST_THRESHOLD, LOCATION, SLOPE, KernelDesign
from fastrater_kernels.jit import inlined, kernel
from fastrater_kernels.links.buffer import THRESHOLD
from fastrater_kernels.links.dispatch import evaluate_link, prepare_link
from fastrater_kernels.links.probabilities import fill_category_probabilities
from fastrater_kernels.simd import LANE_COUNT, load, splat, store
from fastrater_kernels.tiles import gather_tile_parameters

MEAN_ROW, VARIANCE_ROW, FOURTH_MOMENT_ROW = range(3)  # of `moments`

# n is the weight, x the category, e its expectation, w its variance, c its fourth central moment, a the location,
# y = x - e and z = y / sqrt(w). Adjacent letters are a product. A sharded fit stores the sums in this order.
RESIDUAL_SUM_NAMES = ("n", "zz", "yy", "w", "c/ww", "c-ww", "x", "xx", "a", "aa", "ax", "e", "ee", "ae")
# Each pair is a sum over the ratings in one category, and its expectation under the model.
CATEGORY_SUM_NAMES = ("n", "expected n", "location", "expected location", "zz", "expected zz")
AGREEMENT_SUM_NAMES = ("pairs", "agreements", "expected agreements")

# The sums over one person's ratings with one element of another facet.
CELL_DTYPE = np.dtype(
    [
        ("person", np.uint32),
        ("element", np.uint32),
        ("rating_count", np.uint32),
        ("residual", np.float32),
        ("variance", np.float32),
    ]
)

_MIN_VARIANCE = 1e-9  # keeps standardised residuals finite


@kernel
def gather_rating_parameters(
    design: KernelDesign, values: np.ndarray, start: int, link_buffer: np.ndarray, rating_parameters: np.ndarray
) -> None:
    """Fill `rating_parameters` for the store's rows from `start` on, at the parameter vector `values`."""
    for row in range(0, rating_parameters.shape[1], LANE_COUNT):
        tile = gather_tile_parameters(design, values, len(design.blocks), start + row, link_buffer)
        store(rating_parameters, (LOCATION, row), tile.location)
        store(rating_parameters, (SLOPE, row), tile.slope)
        store(rating_parameters, (len(rating_parameters) - 1, row), tile.max_category)
        for step in range(link_buffer.shape[1]):
            store(rating_parameters, (FIRST_THRESHOLD + step, row), load(link_buffer, (THRESHOLD, step)))


@kernel
def fill_rating_probabilities(link: int, rating_parameters: np.ndarray, probabilities: np.ndarray) -> None:
    """Fill `probabilities` under the link function with index `link`."""
    for row in range(0, rating_parameters.shape[1], LANE_COUNT):
        location = load(rating_parameters, (LOCATION, row))
        slope = load(rating_parameters, (SLOPE, row))
        max_category = load(rating_parameters, (len(rating_parameters) - 1, row))
        thresholds = rating_parameters[FIRST_THRESHOLD:]
        fill_category_probabilities(link, location, slope, max_category, thresholds, probabilities, row)


@kernel
def fill_moments(probabilities: np.ndarray, moments: np.ndarray) -> None:
    """Fill `moments` with E = sum k P(k), sum (k - E)^2 P(k) and sum (k - E)^4 P(k)."""
    for row in range(0, probabilities.shape[1], LANE_COUNT):
        mean = splat(0)
        variance = splat(0)
        fourth_moment = splat(0)
        for category in range(len(probabilities)):
            mean += load(probabilities, (category, row)) * category
        for category in range(len(probabilities)):
            squared_deviation = (mean - category) * (mean - category)
            variance += load(probabilities, (category, row)) * squared_deviation
            fourth_moment += load(probabilities, (category, row)) * squared_deviation * squared_deviation
        store(moments, (MEAN_ROW, row), mean)
        store(moments, (VARIANCE_ROW, row), max(variance, _MIN_VARIANCE))
        store(moments, (FOURTH_MOMENT_ROW, row), fourth_moment)


@kernel
def fill_location_derivatives(
    link: int, rating_parameters: np.ndarray, categories: np.ndarray, link_buffer: np.ndarray, derivatives: np.ndarray
) -> None:
    """Fill `derivatives` [2, rating] with the log-likelihood's gradient and information with respect to the location.

    `categories` is float32, and padded like `rating_parameters`.
    """
    for row in range(0, rating_parameters.shape[1], LANE_COUNT):
        for step in range(link_buffer.shape[1]):
            store(link_buffer, (THRESHOLD, step), load(rating_parameters, (FIRST_THRESHOLD + step, row)))
        location = load(rating_parameters, (LOCATION, row))
        slope = load(rating_parameters, (SLOPE, row))
        max_category = load(rating_parameters, (len(rating_parameters) - 1, row))
        category = load(categories, row)
        prepare_link(link, slope, category, max_category, link_buffer)
        link_derivatives = evaluate_link(link, location, slope, category, max_category, link_buffer, False)
        store(derivatives, (0, row), slope * link_derivatives.score)
        store(derivatives, (1, row), slope * slope * link_derivatives.information)


@kernel
def accumulate_by_group(groups: np.ndarray, weights: np.ndarray, summands: np.ndarray, sums: np.ndarray) -> None:
    """Add weights[row] * summands[:, row] to sums[groups[row], :] for each rating."""
    for row in range(len(groups)):
        for index in range(len(summands)):
            sums[groups[row], index] += weights[row] * summands[index, row]


@kernel
def accumulate_residual_sums(
    elements: np.ndarray,
    categories: np.ndarray,
    weights: np.ndarray,
    locations: np.ndarray,
    moments: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Add each rating to `sums` [element, sum], in the order of RESIDUAL_SUM_NAMES."""
    for row in range(len(elements)):
        element = elements[row]
        weight = float64(weights[row])
        category = float64(categories[row])
        location = float64(locations[row])
        mean = float64(moments[MEAN_ROW, row])
        variance = float64(moments[VARIANCE_ROW, row])
        fourth_moment = float64(moments[FOURTH_MOMENT_ROW, row])
        squared_residual = (category - mean) * (category - mean)
        precision = 1 / variance
        summands = (
            1.0,
            squared_residual * precision,
            squared_residual,
            variance,
            fourth_moment * precision * precision,
            fourth_moment - variance * variance,
            category,
            category * category,
            location,
            location * location,
            location * category,
            mean,
            mean * mean,
            location * mean,
        )
        for index in range(len(summands)):
            sums[element, index] += weight * summands[index]


@kernel
def accumulate_category_sums(
    set_indices: np.ndarray,
    categories: np.ndarray,
    weights: np.ndarray,
    locations: np.ndarray,
    probabilities: np.ndarray,
    moments: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Add each rating to `sums` [threshold set, category, sum], in the order of CATEGORY_SUM_NAMES."""
    for row in range(len(set_indices)):
        set_index = set_indices[row]
        precision = 1 / moments[VARIANCE_ROW, row]
        for category in range(len(probabilities)):
            squared_z = (category - moments[MEAN_ROW, row]) ** 2 * precision
            # Offset 0 is the observed sum, of the observed category only. Offset 1 is the expected sum.
            for offset in range(1 if category != categories[row] else 0, 2):
                weight = weights[row] * (probabilities[category, row] if offset else 1.0)
                sums[set_index, category, offset] += weight
                sums[set_index, category, 2 + offset] += weight * locations[row]
                sums[set_index, category, 4 + offset] += weight * squared_z


@kernel
def accumulate_agreement(
    rows: np.ndarray,
    performances: np.ndarray,
    raters: np.ndarray,
    categories: np.ndarray,
    probabilities: np.ndarray,
    counts: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Add each rater's pairs with other raters of the same performance to `sums` [rater, AGREEMENT_SUM_NAMES].

    A rater with category counts r, in a performance with counts t, has sum_k r_k (t_k - r_k) agreements. So the time is
    linear in the number of ratings, not of pairs.

    `rows` lists the included ratings, sorted by performance and then by rater. `counts` is a workspace
    [performance or rater, observed or expected, category].
    """
    start = 0
    while start < len(rows):
        stop = _count_run_categories(rows, performances, start, len(rows), categories, probabilities, counts[0])
        rater_start = start
        while rater_start < stop:
            rater_stop = _count_run_categories(rows, raters, rater_start, stop, categories, probabilities, counts[1])
            rater = raters[rows[rater_start]]
            rating_count = rater_stop - rater_start
            sums[rater, 0] += rating_count * (stop - start - rating_count)
            for kind in range(2):
                for category in range(len(probabilities)):
                    rater_count = counts[1, kind, category]
                    sums[rater, 1 + kind] += rater_count * (counts[0, kind, category] - rater_count)
            rater_start = rater_stop
        start = stop


@kernel
def fill_cells(
    persons: np.ndarray,
    elements: np.ndarray,
    categories: np.ndarray,
    is_included: np.ndarray,
    moments: np.ndarray,
    last_cell_indices: np.ndarray,
    cells: np.ndarray,
) -> int:
    """Sum the included ratings, which are sorted by person, into zero-initialised `cells`. Return the cell count.

    `last_cell_indices` [element] caches the index of each element's latest cell. Entries are validated before use,
    so it needs no reset between batches.
    """
    cell_count = 0
    for row in range(len(persons)):
        if not is_included[row]:
            continue
        cell = cells[min(last_cell_indices[elements[row]], len(cells) - 1)]
        if cell["rating_count"] == 0 or cell["person"] != persons[row] or cell["element"] != elements[row]:
            cell = cells[cell_count]
            last_cell_indices[elements[row]] = cell_count
            cell["person"] = persons[row]
            cell["element"] = elements[row]
            cell_count += 1
        cell["rating_count"] += 1
        cell["residual"] += categories[row] - moments[MEAN_ROW, row]
        cell["variance"] += moments[VARIANCE_ROW, row]
    return cell_count


@inlined
def _count_run_categories(
    rows: np.ndarray,
    keys: np.ndarray,
    start: int,
    max_stop: int,
    categories: np.ndarray,
    probabilities: np.ndarray,
    counts: np.ndarray,
) -> int:
    """Fill `counts` [observed or expected, category] for the run of equal keys from rows[start]. Return its stop."""
    for category in range(len(probabilities)):
        counts[0, category] = 0
        counts[1, category] = 0
    stop = start
    while stop < max_stop and keys[rows[stop]] == keys[rows[start]]:
        counts[0, categories[rows[stop]]] += 1
        for category in range(len(probabilities)):
            counts[1, category] += probabilities[category, rows[stop]]
        stop += 1
    return stop
