"""Flags for severe, lenient, erratic, central and biased raters. docs/report.md describes the criteria.

A flag requires both a minimum effect size and significance at a controlled false discovery rate.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from fastrater.statistics.analysis import ResidualAnalysis
from fastrater.statistics.averages import has_curves
from fastrater.statistics.bias import compute_q_values
from fastrater.statistics.element_fit import (
    ResidualSums,
    compute_infit_variance,
    compute_sum_of_squares,
    standardize_mean_square,
)

MIN_BIAS_LOGITS = 0.5
FALSE_DISCOVERY_RATE = 0.05  # controlled separately for each reason

_SEVERITY_OUTLIER_SDS = 3.0  # in robust SDs of the raters' severities
_MIN_SEVERITY_STEPS = 0.25  # in scale steps
_MIN_ERRATIC_INFIT_RATIO = 1.3  # relative to the typical rater's infit
_MAX_CENTRAL_SD_RATIO = 0.8  # the SD of a rater's scores, relative to a typical rater's on the same performances
_MIN_RATER_COUNT = 3  # to define a typical rater
_MIN_RATINGS_FOR_MEDIAN = 20  # per rater
_MAD_TO_SD = 1.4826  # for a normal distribution
_SCHEMA = {"id": pl.String, "reason": pl.String, "evidence": pl.String}


class _Flag(NamedTuple):
    rater_id: str
    reason: str
    evidence: str


def flag_raters(analysis: ResidualAnalysis, raters: pl.DataFrame, bias_tables: list[pl.DataFrame]) -> pl.DataFrame:
    """Return one row (`id`, `reason`, `evidence`) per flag, with the largest effect first within each test.

    Args:
        analysis: the fit's residual analysis.
        raters: the rater table, with its rows aligned with the element codes.
        bias_tables: bias tables whose first facet is the rater.
    """
    sums = _equalize_rater_terms(analysis).residual_sums["rater"]
    with np.errstate(divide="ignore", invalid="ignore"):
        flags = [
            *_flag_severity_outliers(analysis, raters),
            *_flag_erratic_raters(sums, raters["id"]),
            *_flag_central_raters(analysis, sums, raters["id"]),
        ]
    # Central tendency also appears as a bias toward every low-scoring element, so that bias is not reported.
    central_ids = {flag.rater_id for flag in flags if flag.reason == "central"}
    for bias_table in bias_tables:
        flags += [flag for flag in _flag_biased_raters(bias_table) if flag.rater_id not in central_ids]
    return pl.DataFrame(flags, _SCHEMA, orient="row")


def interleave_flags(flags: pl.DataFrame) -> pl.DataFrame:
    """Sort `flags` by their rank within each `reason`, so that the largest effect of every reason comes first."""
    return flags.sort(pl.int_range(pl.len()).over("reason"), maintain_order=True)


def select_notable_biases(bias_table: pl.DataFrame) -> pl.DataFrame:
    """Return the cells whose bias is significant and at least MIN_BIAS_LOGITS in size, largest first."""
    notable = bias_table.filter(pl.col("q") < FALSE_DISCOVERY_RATE, pl.col("bias").abs() >= MIN_BIAS_LOGITS)
    return notable.sort(pl.col("bias").abs(), descending=True, maintain_order=True)


def _equalize_rater_terms(analysis: ResidualAnalysis) -> ResidualAnalysis:
    """Return the analysis with every rater parameter except severity set to the raters' mean.

    Rater slopes and thresholds would otherwise absorb the inconsistency and central tendency that are to be detected.
    """
    layout = analysis.metadata.layout
    rater_terms = [term for term in layout.terms if term.facets == ("rater",) and term not in analysis.measure_terms]
    if not rater_terms:
        return analysis

    estimates = dict(analysis.result.estimates)
    for term in rater_terms:
        estimate = estimates[term.name].copy()
        max_categories = layout.compute_max_categories(layout.block_by_term[term])
        for max_category in np.unique(max_categories):
            has_scale_length = max_categories == max_category
            values = estimate[has_scale_length, ..., 0]
            mean = np.exp(np.log(values).mean()) if term.is_logarithmic else values.mean(axis=0)
            estimate[has_scale_length, ..., 0] = mean
        estimates[term.name] = estimate
    return replace(analysis, result=replace(analysis.result, estimates=estimates))


def _flag_severity_outliers(analysis: ResidualAnalysis, raters: pl.DataFrame) -> Iterator[_Flag]:
    """Flag outliers by the median absolute deviation. The measures adjust for ordinary differences in severity."""
    raters = raters.filter(pl.col("n") > 0).drop_nulls(["measure", "se"])
    if len(raters) < _MIN_RATER_COUNT:
        return
    scale_step = np.diff(analysis.scores).min()
    measure, standard_error = raters.select("measure", "se").to_numpy().T
    # The measures of raters without category curves are in scale steps, not logits.
    points = raters["severity_points"].to_numpy() if has_curves(analysis, "rater") else measure * scale_step
    points = points - np.median(points)
    deviation = np.abs(measure - np.median(measure))
    is_outlier = deviation > _SEVERITY_OUTLIER_SDS * _MAD_TO_SD * np.median(deviation)
    is_large = np.abs(points) >= _MIN_SEVERITY_STEPS * scale_step
    is_flagged = is_outlier & is_large & _is_significant(deviation / standard_error, tail_count=2)
    for index in _rank_flagged(deviation, is_flagged):
        reason, direction = ("harsh", "lower") if points[index] > 0 else ("lenient", "higher")
        evidence = f"scores {abs(points[index]):.2f} points {direction} than the typical rater"
        yield _Flag(raters["id"][index], reason, evidence)


def _flag_erratic_raters(sums: ResidualSums, ids: pl.Series) -> Iterator[_Flag]:
    """Flag raters whose infit is high relative to the typical rater's."""
    infit = sums["yy"] / sums["w"]
    ratio = infit / _compute_typical_ratio(infit, sums["n"])
    z = standardize_mean_square(ratio, compute_infit_variance(sums))
    for index in _rank_flagged(ratio, (ratio >= _MIN_ERRATIC_INFIT_RATIO) & _is_significant(z)):
        yield _Flag(ids[index], "erratic", f"scores are {ratio[index]:.1f} times as noisy as the typical rater's")


def _flag_central_raters(analysis: ResidualAnalysis, sums: ResidualSums, ids: pl.Series) -> Iterator[_Flag]:
    """Flag raters whose ratio of observed to expected score variance is low relative to the typical rater's."""
    if len(analysis.scores) < 3:  # no middle category
        return
    rating_count = sums["n"]
    explained_sum_of_squares = compute_sum_of_squares(sums, "e")
    expected_sum_of_squares = explained_sum_of_squares + sums["w"] * (1 - 1 / rating_count)
    ratio = compute_sum_of_squares(sums, "x") / expected_sum_of_squares
    ratio /= _compute_typical_ratio(ratio, rating_count)
    sum_of_squares_variance = sums["c-ww"] + 4 * explained_sum_of_squares * sums["w"] / rating_count
    z = standardize_mean_square(ratio, sum_of_squares_variance / expected_sum_of_squares**2)

    category_counts = analysis.get_category_counts("rater")
    labels = analysis.metadata.scale.labels
    listed_category_count = 2 if len(labels) > 3 else 1
    for index in _rank_flagged(-ratio, (ratio <= _MAX_CENTRAL_SD_RATIO**2) & _is_significant(-z)):
        counts = category_counts[index]
        categories = sorted(category for category in np.argsort(-counts)[:listed_category_count] if counts[category])
        proportion = counts[categories].sum() / counts.sum()
        evidence = (
            f"{proportion:.0%} of scores are {' or '.join(labels[category] for category in categories)}; "
            f"their SD is {ratio[index] ** 0.5:.0%} of a typical rater's"
        )
        yield _Flag(ids[index], "central", evidence)


def _flag_biased_raters(bias_table: pl.DataFrame) -> Iterator[_Flag]:
    """Flag only each rater's largest bias, because one biased cell induces opposite biases in the rater's others."""
    bonferroni_p_value = (pl.col("p").min() * pl.col("p").count()).clip(0, 1)
    raters = bias_table.group_by("id", maintain_order=True).agg(bonferroni_p_value)
    significant_raters = raters.filter(compute_q_values(raters["p"].to_numpy()) < FALSE_DISCOVERY_RATE)
    cells = select_notable_biases(bias_table).join(significant_raters, "id", "semi", maintain_order="left")
    for cell in cells.unique("id", keep="first", maintain_order=True).iter_rows(named=True):
        points = cell["observed_average"] - cell["expected_average"]
        direction = "higher" if points > 0 else "lower"
        element = f"{cell['with_facet']} {cell['with_id']}"
        yield _Flag(cell["id"], "biased", f"scores {abs(points):.2f} points {direction} than expected with {element}")


def _compute_typical_ratio(ratio: np.ndarray, rating_count: np.ndarray) -> float:
    """Return the raters' median ratio, the reference because estimation lowers all ratios by a common factor.

    With few ratings per rater the ratios are skewed and their median is too low, so the weighted mean replaces it.
    """
    is_valid = np.isfinite(ratio) & (rating_count > 0)
    if is_valid.sum() < _MIN_RATER_COUNT:
        return 1.0
    if np.median(rating_count[is_valid]) >= _MIN_RATINGS_FOR_MEDIAN:
        return float(np.median(ratio[is_valid]))
    return float(np.average(ratio[is_valid], weights=rating_count[is_valid]))


def _is_significant(z: np.ndarray, tail_count: int = 1) -> np.ndarray:
    """Return which standard normal statistics are significantly high at the false discovery rate."""
    from scipy.special import ndtr

    return compute_q_values(tail_count * ndtr(-z)) < FALSE_DISCOVERY_RATE


def _rank_flagged(effect_size: np.ndarray, is_flagged: np.ndarray) -> list[int]:
    """Return the indices of the flagged raters, in descending order of `effect_size`."""
    indices = np.flatnonzero(is_flagged)
    return indices[np.argsort(-effect_size[indices], kind="stable")].tolist()
