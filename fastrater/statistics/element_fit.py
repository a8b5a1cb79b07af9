"""Fit statistics by element: infit and outfit (Wright and Masters 1982), and the point-measure correlation.

All are functions of the sums in RESIDUAL_SUM_NAMES. Their keys use x for a rating's category, e for its expectation,
w for its variance, c for its fourth central moment, a for its location, y = x - e and z = y / sqrt(w).
"""

from collections.abc import Mapping, Sequence

import numpy as np

from fastrater.ratings.text import sanitize_name
from fastrater.statistics.residuals import ResidualBatch, Residuals
from fastrater_kernels.statistics import RESIDUAL_SUM_NAMES, accumulate_residual_sums

_MIN_VARIANCE = 1e-9  # a smaller variance is rounding error
_MAX_MEAN_SQUARE_VARIANCE = 2

type ResidualSums = Mapping[str, np.ndarray]  # an array [element] for each of RESIDUAL_SUM_NAMES


def compute_residual_sums(residuals: Residuals, facets: Sequence[str]) -> dict[str, ResidualSums]:
    """Return the sums by element for `facets` and for the persons, from one pass over the ratings."""
    ordered_facets = [*(facet for facet in facets if facet != "person"), "person"]
    facet_sizes = residuals.model_data.layout.facet_sizes
    shapes: list[tuple[int, ...]] = [(facet_sizes[facet], len(RESIDUAL_SUM_NAMES)) for facet in ordered_facets]

    def accumulate_batch(batch: ResidualBatch, *sum_arrays: np.ndarray) -> None:
        for facet, sums in zip(ordered_facets, sum_arrays, strict=True):
            codes = batch.get_codes(facet)
            accumulate_residual_sums(codes, batch.category, batch.weight, batch.location, batch.moments, sums)

    sum_arrays = residuals.accumulate_sums(accumulate_batch, shapes[:-1], person_sums_shape=shapes[-1])
    return {facet: unpack_residual_sums(sums) for facet, sums in zip(ordered_facets, sum_arrays, strict=True)}


def unpack_residual_sums(sum_array: np.ndarray) -> ResidualSums:
    """Return the columns of an array [element, sum] by name."""
    return dict(zip(RESIDUAL_SUM_NAMES, sum_array.T, strict=True))


def get_sums_array_name(facet: str) -> str:
    """Return the key in `family_arrays` under which a sharded fit stores the facet's sums [element, sum]."""
    return f"sums_{sanitize_name(facet)}"


def compute_fit_statistics(sums: ResidualSums) -> dict[str, np.ndarray]:
    """Return the fit columns of a facet's table, with NaN where a statistic is undefined.

    Infit is sum y^2 / sum w, and outfit is the mean of z^2. The point-measure correlation is that of x and a.
    """
    rating_count = sums["n"]
    with np.errstate(divide="ignore", invalid="ignore"):
        infit = sums["yy"] / sums["w"]
        outfit = sums["zz"] / rating_count
        outfit_variance = sums["c/ww"] / rating_count**2 - 1 / rating_count
        return {
            "infit": infit,
            "infit_z": standardize_mean_square(infit, compute_infit_variance(sums)),
            "outfit": outfit,
            "outfit_z": standardize_mean_square(outfit, outfit_variance),
            "point_measure": _correlate_with_location(sums, "x", compute_sum_of_squares(sums, "x")),
            "point_measure_expected": _correlate_with_location(
                sums, "e", compute_sum_of_squares(sums, "e") + sums["w"]
            ),
        }


def compute_infit_variance(sums: ResidualSums) -> np.ndarray:
    """Return the infit's variance under the model: sum(c - w^2) / (sum w)^2."""
    return sums["c-ww"] / sums["w"] ** 2


def standardize_mean_square(mean_square: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Return z = (MS^(1/3) - 1) 3 / q + q / 3, where q^2 is `variance` capped at 2 (Wilson and Hilferty 1931)."""
    sd = np.sqrt(np.minimum(np.where(variance > _MIN_VARIANCE, variance, np.nan), _MAX_MEAN_SQUARE_VARIANCE))
    return (np.cbrt(mean_square) - 1) * 3 / sd + sd / 3


def compute_sum_of_squares(sums: ResidualSums, variable: str) -> np.ndarray:
    """Return the sum of squares of `variable` ("x", "e" or "a") about each element's mean."""
    return np.maximum(_compute_centered_product(sums, variable, variable), 0)


def _compute_centered_product(sums: ResidualSums, first: str, second: str) -> np.ndarray:
    return sums[first + second] - sums[first] * sums[second] / sums["n"]


def _correlate_with_location(sums: ResidualSums, variable: str, sum_of_squares: np.ndarray) -> np.ndarray:
    """Return the correlation of the location with `variable`, given the latter's centred sum of squares."""
    location_sum_of_squares = compute_sum_of_squares(sums, "a")
    correlation = _compute_centered_product(sums, "a", variable) / np.sqrt(location_sum_of_squares * sum_of_squares)
    is_defined = np.minimum(location_sum_of_squares, sum_of_squares) > _MIN_VARIANCE * sums["n"]
    return np.where(is_defined, np.clip(correlation, -1, 1), np.nan)
