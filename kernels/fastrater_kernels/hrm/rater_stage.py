"""The rater stage of the hierarchical rater model: signal detection (Patz, Junker, Johnson and Mariano 2002).

    P(observed | ideal) is proportional to exp(-(observed - ideal + bias)^2 / (2 sd^2))

The normalising constant depends on the scale length, so tables are kept per rater scale: a (rater, scale length) pair.
A table's row is a cell, rater_scale * category_count + observed, and its column is the ideal category.
"""

import math
from typing import NamedTuple

import numpy as np

from fastrater_kernels.jit import helper, inlined, kernel

# The sums of one rater: the log-likelihood, its gradient with respect to (bias, log SD), and the 2 x 2 information
# in row-major order.
GRADIENT_SUM_COUNT = 3
INFORMATION_SUM_COUNT = 7
UNROLLED_THRESHOLD_COUNT = 4  # loops are also compiled with this constant bound, so that LLVM unrolls them
_MAX_INVERSE_SD = 20.0  # the rater is then almost exact, and larger log-likelihood ratios would lose float32 precision


class RatingIndices(NamedTuple):
    """The indices that link ratings to performances and to the rater tables."""

    performance: np.ndarray  # [rating]
    cell: np.ndarray  # [rating]
    reference_category: np.ndarray  # [performance]: the ideal category that its log-likelihoods are relative to


class RaterScales(NamedTuple):
    """The (rater, scale length) pairs, and the indices of the raters' parameters in `values`."""

    rater: np.ndarray  # [rater scale]
    max_category: np.ndarray  # [rater scale]
    value_offset: int  # the index of the first rater's (bias, log SD)
    log_sd_intercept_index: int  # -1 if the log SDs have no intercept


class PersonRange(NamedTuple):
    """Consecutive persons with their performances and ratings, as half-open index ranges."""

    rating_start: int
    rating_stop: int
    performance_start: int
    performance_stop: int
    person_start: int
    person_stop: int


class RaterStage(NamedTuple):
    """The rater stage's inputs for all ratings, and its tables."""

    ratings: RatingIndices
    scales: RaterScales
    all_persons: PersonRange
    log_probabilities: np.ndarray  # [cell, ideal]
    probabilities: np.ndarray  # [cell, ideal]
    confusion_counts: np.ndarray  # [cell, ideal]


@inlined
def _get_bias_and_inverse_sd(scales: RaterScales, values: np.ndarray, rater_scale: int) -> tuple[float, float]:
    bias_index = scales.value_offset + 2 * scales.rater[rater_scale]
    intercept = float(values[scales.log_sd_intercept_index]) if scales.log_sd_intercept_index >= 0 else 0.0
    log_sd = float(values[bias_index + 1]) + intercept
    return float(values[bias_index]), min(math.exp(-log_sd), _MAX_INVERSE_SD)


@kernel
def fill_rating_probabilities(
    scales: RaterScales, values: np.ndarray, log_probabilities: np.ndarray, probabilities: np.ndarray
) -> None:
    """Fill [cell, ideal] tables with P(observed | ideal) and its logarithm. Categories beyond a scale are not written.

    The weights come from a recurrence that starts at the modal category and needs two exponentials per column: on a
    normal density, each ratio of adjacent weights is exp(-1 / sd^2) times the previous ratio.
    """
    category_count = probabilities.shape[1]
    for rater_scale in range(len(scales.rater)):
        bias, inverse_sd = _get_bias_and_inverse_sd(scales, values, rater_scale)
        max_category = scales.max_category[rater_scale]
        first_cell = rater_scale * category_count
        precision = inverse_sd * inverse_sd
        ratio_decay = math.exp(-precision)
        for ideal in range(max_category + 1):
            center = ideal - bias
            mode = min(max(math.floor(center + 0.5), 0), max_category)
            probabilities[first_cell + mode, ideal] = 1.0
            normalizer = 1.0
            for direction in (-1, 1):
                weight = 1.0
                ratio = math.exp(-precision * max(direction * (mode - center) + 0.5, 0.0))
                stop = max_category + 1 if direction > 0 else -1
                for observed in range(mode + direction, stop, direction):
                    weight *= ratio
                    ratio *= ratio_decay
                    probabilities[first_cell + observed, ideal] = weight
                    normalizer += weight
            log_constant = 0.5 * precision * (mode - center) ** 2 - math.log(normalizer)
            for observed in range(max_category + 1):
                cell = first_cell + observed
                log_probabilities[cell, ideal] = log_constant - 0.5 * precision * (observed - center) ** 2
                probabilities[cell, ideal] *= 1 / normalizer


@kernel
def fill_log_likelihood_ratios(
    ratings: RatingIndices, log_probabilities: np.ndarray, persons: PersonRange, log_ratios: np.ndarray
) -> float:
    """Fill log_ratios[k, performance] with log P(its ratings | ideal = k + 1) - log P(its ratings | ideal = k).

    Return the log-likelihood of the ratings given that each ideal category equals its reference category.
    """
    for threshold in range(len(log_ratios)):
        threshold_ratios = log_ratios[threshold, persons.performance_start : persons.performance_stop]
        for index in range(len(threshold_ratios)):
            threshold_ratios[index] = 0
    if len(log_ratios) == UNROLLED_THRESHOLD_COUNT:
        return _add_log_ratios(ratings, log_probabilities, persons, log_ratios, UNROLLED_THRESHOLD_COUNT)
    return _add_log_ratios(ratings, log_probabilities, persons, log_ratios, len(log_ratios))


@inlined
def _add_log_ratios(
    ratings: RatingIndices,
    log_probabilities: np.ndarray,
    persons: PersonRange,
    log_ratios: np.ndarray,
    threshold_count: int,
) -> float:
    log_likelihood = 0.0
    for rating in range(np.uint64(persons.rating_start), np.uint64(persons.rating_stop)):
        performance = ratings.performance[rating]
        cell = ratings.cell[rating]
        log_likelihood += log_probabilities[cell, ratings.reference_category[performance]]
        for threshold in range(threshold_count):
            log_ratio = log_probabilities[cell, threshold + 1] - log_probabilities[cell, threshold]
            log_ratios[threshold, performance] += np.float32(log_ratio)
    return log_likelihood


@helper
def evaluate_rater_stage(stage: RaterStage, values: np.ndarray, log_ratios: np.ndarray) -> float:
    """Refill the probability tables at `values`, and run `fill_log_likelihood_ratios` on all ratings."""
    fill_rating_probabilities(stage.scales, values, stage.log_probabilities, stage.probabilities)
    return fill_log_likelihood_ratios(stage.ratings, stage.log_probabilities, stage.all_persons, log_ratios)


@kernel
def fill_confusion_counts(
    ratings: RatingIndices, exceedance: np.ndarray, persons: PersonRange, confusion_counts: np.ndarray
) -> None:
    """Fill confusion_counts[cell, ideal] with expected counts, from exceedance[k, performance] = P(ideal > k)."""
    for cell in range(len(confusion_counts)):
        for ideal in range(confusion_counts.shape[1]):
            confusion_counts[cell, ideal] = 0
    if len(exceedance) == UNROLLED_THRESHOLD_COUNT:
        _add_confusion_counts(ratings, exceedance, persons, confusion_counts, UNROLLED_THRESHOLD_COUNT)
    else:
        _add_confusion_counts(ratings, exceedance, persons, confusion_counts, len(exceedance))


@inlined
def _add_confusion_counts(
    ratings: RatingIndices,
    exceedance: np.ndarray,
    persons: PersonRange,
    confusion_counts: np.ndarray,
    threshold_count: int,
) -> None:
    for rating in range(np.uint64(persons.rating_start), np.uint64(persons.rating_stop)):
        performance = ratings.performance[rating]
        cell = ratings.cell[rating]
        previous_exceedance = 1.0
        for ideal in range(threshold_count):
            current_exceedance = float(exceedance[ideal, performance])
            confusion_counts[cell, ideal] += previous_exceedance - current_exceedance
            previous_exceedance = current_exceedance
        confusion_counts[cell, threshold_count] += previous_exceedance


@kernel
def accumulate_rater_derivatives(
    scales: RaterScales,
    values: np.ndarray,
    log_probabilities: np.ndarray,
    probabilities: np.ndarray,
    confusion_counts: np.ndarray,
    sums_per_rater: int,
    sums: np.ndarray,
) -> None:
    """Add each rater's complete-data log-likelihood, gradient and Fisher information to the flat sums[rater, sum].

    With z = (observed - ideal + bias) / sd, the score is (E[z] - z) / sd for the bias and z^2 - E[z^2] for the log SD.
    Only the information's lower triangle is written, and only if `sums_per_rater` is INFORMATION_SUM_COUNT.
    """
    category_count = probabilities.shape[1]
    for rater_scale in range(len(scales.rater)):
        bias, inverse_sd = _get_bias_and_inverse_sd(scales, values, rater_scale)
        rater_sums = sums[scales.rater[rater_scale] * sums_per_rater :]
        first_cell = rater_scale * category_count
        max_category = scales.max_category[rater_scale]
        for ideal in range(max_category + 1):
            mean_z, mean_square_z = _compute_moments(probabilities[first_cell:], max_category, ideal, bias, inverse_sd)
            ideal_count = 0.0
            bias_information = 0.0
            cross_information = 0.0
            log_sd_information = 0.0
            for observed in range(max_category + 1):
                cell = first_cell + observed
                count = confusion_counts[cell, ideal]
                z = (observed - ideal + bias) * inverse_sd
                bias_score = (mean_z - z) * inverse_sd
                log_sd_score = z * z - mean_square_z
                rater_sums[0] += count * log_probabilities[cell, ideal]
                rater_sums[1] += count * bias_score
                rater_sums[2] += count * log_sd_score * (inverse_sd < _MAX_INVERSE_SD)
                ideal_count += count
                bias_information += probabilities[cell, ideal] * bias_score * bias_score
                cross_information += probabilities[cell, ideal] * bias_score * log_sd_score
                log_sd_information += probabilities[cell, ideal] * log_sd_score * log_sd_score
            if sums_per_rater == INFORMATION_SUM_COUNT:
                rater_sums[3] += ideal_count * bias_information
                rater_sums[5] += ideal_count * cross_information
                rater_sums[6] += ideal_count * log_sd_information


@helper
def _compute_moments(
    probabilities: np.ndarray, max_category: int, ideal: int, bias: float, inverse_sd: float
) -> tuple[float, float]:
    """Return E[z] and E[z^2] given the ideal category, from one rater scale's probabilities[observed, ideal]."""
    mean_z = 0.0
    mean_square_z = 0.0
    for observed in range(max_category + 1):
        z = (observed - ideal + bias) * inverse_sd
        mean_z += probabilities[observed, ideal] * z
        mean_square_z += probabilities[observed, ideal] * z * z
    return mean_z, mean_square_z


@kernel
def fill_scores(scales: RaterScales, values: np.ndarray, probabilities: np.ndarray, scores: np.ndarray) -> None:
    """Fill scores[cell, ideal, 2] with the gradient of log P(observed | ideal) with respect to (bias, log SD)."""
    for rater_scale in range(len(scales.rater)):
        bias, inverse_sd = _get_bias_and_inverse_sd(scales, values, rater_scale)
        first_cell = rater_scale * probabilities.shape[1]
        max_category = scales.max_category[rater_scale]
        for ideal in range(max_category + 1):
            mean_z, mean_square_z = _compute_moments(probabilities[first_cell:], max_category, ideal, bias, inverse_sd)
            for observed in range(max_category + 1):
                z = (observed - ideal + bias) * inverse_sd
                scores[first_cell + observed, ideal, 0] = (mean_z - z) * inverse_sd
                scores[first_cell + observed, ideal, 1] = z * z - mean_square_z


@kernel
def add_missing_information(
    ratings: RatingIndices, scores: np.ndarray, exceedance: np.ndarray, persons: PersonRange, information: np.ndarray
) -> None:
    """Add each rating's missing information (Louis 1982) to the lower triangle of information[cell, 2, 2].

    It is the covariance of scores[cell, ideal, 2] over the posterior of the ideal category.
    """
    category_count = len(exceedance) + 1
    for rating in range(persons.rating_start, persons.rating_stop):
        performance = ratings.performance[rating]
        cell = ratings.cell[rating]
        previous_exceedance = 1.0
        bias_mean = 0.0
        log_sd_mean = 0.0
        bias_moment = 0.0
        cross_moment = 0.0
        log_sd_moment = 0.0
        for ideal in range(category_count):
            current_exceedance = exceedance[ideal, performance] if ideal < len(exceedance) else 0.0
            probability = previous_exceedance - current_exceedance
            previous_exceedance = current_exceedance
            bias_score = scores[cell, ideal, 0]
            log_sd_score = scores[cell, ideal, 1]
            bias_mean += probability * bias_score
            log_sd_mean += probability * log_sd_score
            bias_moment += probability * bias_score * bias_score
            cross_moment += probability * bias_score * log_sd_score
            log_sd_moment += probability * log_sd_score * log_sd_score
        information[cell, 0, 0] += bias_moment - bias_mean * bias_mean
        information[cell, 1, 0] += cross_moment - bias_mean * log_sd_mean
        information[cell, 1, 1] += log_sd_moment - log_sd_mean * log_sd_mean
