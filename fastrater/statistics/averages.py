"""Observed and fair averages on the user's score scale, and pass/fail decisions at a cut score.

An element's fair average is its expected score with every other facet at its mean (see `ReferenceConditions`).
"""

from dataclasses import replace

import numpy as np
import polars as pl

from fastrater.errors import InputError, format_option
from fastrater.inference.metadata import FitMetadata
from fastrater.ratings import Scale
from fastrater.ratings.scale import parse_number
from fastrater.statistics.analysis import ResidualAnalysis
from fastrater.statistics.columns import DECIMAL_COUNT, ReportingUnits, round_columns
from fastrater.statistics.curves import compute_mixture_expected_score, find_boundaries_by_bisection

_MAX_CUT_LOCATION = 40.0  # in logits: the cut score's location is searched for within plus or minus this
_UNCERTAIN_PASS_PROBABILITIES = (0.05, 0.95)


def build_average_columns(analysis: ResidualAnalysis, facet: str) -> dict[str, pl.Series]:
    """Return the observed average, the fair average and the columns derived from it, for a facet's table."""
    columns = {"observed_average": _compute_observed_averages(analysis, facet)}
    if has_curves(analysis, facet):
        conditions = analysis.reference_conditions
        scores = analysis.scores
        fair_average = conditions.compute_expected_scores(facet, scores) * np.ones(len(analysis.metadata.ids[facet]))
        columns["fair_average"] = fair_average
        if facet == "person":
            measure, _, lower, upper = analysis.result.estimates["person"][:, :4].T
            columns["fair_lower"] = conditions.compute_expected_scores(facet, scores, lower - measure)
            columns["fair_upper"] = conditions.compute_expected_scores(facet, scores, upper - measure)
        if facet == "rater":
            columns["severity_points"] = conditions.compute_expected_scores(None, scores) - fair_average
    return round_columns(**columns)


def build_fair_average_columns(analysis: ResidualAnalysis, persons: pl.DataFrame) -> dict[str, pl.Series]:
    """Return the fair average columns of new persons, from their columns `measure`, `lower` and `upper`."""
    return round_columns(
        fair_average=compute_fair_averages(analysis, persons["measure"].to_numpy()),
        fair_lower=compute_fair_averages(analysis, persons["lower"].to_numpy()),
        fair_upper=compute_fair_averages(analysis, persons["upper"].to_numpy()),
    )


def compute_fair_averages(analysis: ResidualAnalysis, measures: np.ndarray) -> np.ndarray:
    """Return the fair averages of persons with these measures, which are in the reporting units."""
    location_offset = _center_person_measures(analysis, measures)
    return analysis.reference_conditions.compute_expected_scores(None, analysis.scores, location_offset)


def compute_probabilities_at_measures(
    analysis: ResidualAnalysis, measures: np.ndarray, facet: str | None = None, code: int = 0
) -> np.ndarray:
    """Return the category probabilities [category, measure] of persons with these measures, in the reporting units.

    `facet` is fixed at its element `code`, and every other facet at its mean. If `facet` is None, `code` must be 0.
    """
    location_offset = _center_person_measures(analysis, measures)
    weighted_probabilities = []
    for weight, facet_curves in analysis.reference_conditions.build_curves(facet):
        curves = facet_curves[[code]]
        probabilities = curves.with_location(curves.location + location_offset).compute_probabilities()
        weighted_probabilities.append(weight * probabilities)
    return np.sum(weighted_probabilities, axis=0)


def has_curves(analysis: ResidualAnalysis, facet: str) -> bool:
    """Return whether a term of `facet` enters the link function, so that its elements have category curves."""
    return any(facet in term.facets for term in analysis.metadata.layout.terms if not term.is_auxiliary)


def parse_cut_score(cut: str | float, scale: Scale) -> float:
    """Return the score for `cut`, which is a number or a label of the scale.

    It must be strictly between the lowest and highest scores, because a fair average reaches neither.
    """
    labels = [label.casefold() for label in scale.labels]
    text = str(cut).strip().casefold()
    score = scale.scores[labels.index(text)] if text in labels else parse_number(text)
    if score is None or not scale.scores[0] < score < scale.scores[-1]:
        raise InputError(
            f"{format_option('cut')} must be an average score strictly between the ends of the scale {scale}, "
            f"not {cut}."
        )
    return float(score)


def add_cut_score(metadata: FitMetadata, cut: str | float) -> FitMetadata:
    """Return a copy of `metadata` with the validated cut score in its settings."""
    if "decisions" in (facet.casefold() for facet in metadata.ids):
        raise InputError(
            f"With {format_option('cut', cut)}, the facet 'decisions' would share its name with a table. "
            "Rename the column."
        )
    return replace(metadata, settings=replace(metadata.settings, cut=parse_cut_score(cut, metadata.scale)))


def compute_pass_probabilities(analysis: ResidualAnalysis, cut: float) -> pl.Series:
    """Return the probability that each person's fair average exceeds `cut`, assuming normal measurement error.

    It is Phi((location - cut location) / SE), where the fair average equals `cut` at the cut location.
    """
    from scipy.special import ndtr

    mixture = analysis.reference_conditions.build_curves("person")
    mixture_at_origin = [(weight, curves.with_location(np.zeros(1))) for weight, curves in mixture]
    set_count = max(curves.set_count for _, curves in mixture_at_origin)  # 1 unless persons have slopes or thresholds
    bound = np.full(set_count, _MAX_CUT_LOCATION)

    def is_passing(location: np.ndarray) -> np.ndarray:
        return compute_mixture_expected_score(mixture_at_origin, analysis.scores, location) >= cut

    cut_location = find_boundaries_by_bisection(is_passing, -bound, bound)
    result = analysis.result
    standard_error = np.hypot(result.estimates["person"][:, 1], result.element_annotations.get("person.subset_se", 0.0))
    _, person_curves = mixture[0]  # all components have the same locations
    with np.errstate(divide="ignore"):
        probability = ndtr((person_curves.location - cut_location) / standard_error)
    return round_columns(probability=probability)["probability"].alias("p_above_cut")


def select_changed_decisions(persons: pl.DataFrame, cut: float) -> pl.DataFrame:
    """Return the persons whose fair and observed averages are on opposite sides of `cut`, most certain first."""

    def format_decision(column: str) -> pl.Expr:
        return pl.when(_is_passing(column, cut)).then(pl.lit("pass")).otherwise(pl.lit("fail"))

    columns = ["id", "n", "observed_average", "fair_average", "fair_lower", "fair_upper", "p_above_cut"]
    decisions = persons.filter(pl.col("n") > 0).select(
        *columns, raw_result=format_decision("observed_average"), fair_result=format_decision("fair_average")
    )
    changed = decisions.filter(pl.col("raw_result") != pl.col("fair_result"))
    return changed.sort((pl.col("p_above_cut") - 0.5).abs(), descending=True, maintain_order=True)


def summarize_decisions(persons: pl.DataFrame, cut: float) -> str:
    """Return the summary's sentences on the numbers of passing, uncertain and changed decisions."""
    changed_results = select_changed_decisions(persons, cut)["fair_result"]
    rated_persons = persons.filter(pl.col("n") > 0)
    pass_count = rated_persons.select(_is_passing("fair_average", cut).sum()).item()
    uncertain_count = rated_persons["p_above_cut"].is_between(*_UNCERTAIN_PASS_PROBABILITIES).sum()
    return (
        f"{pass_count:,} of {len(rated_persons):,} pass on their fair average, and {uncertain_count:,} are too close "
        f"to call. Against their raw average, {(changed_results == 'pass').sum():,} gain a pass and "
        f"{(changed_results == 'fail').sum():,} lose one."
    )


def _is_passing(column: str, cut: float) -> pl.Expr:
    """Return whether an average is at least `cut`, which is rounded like the column so that equality passes."""
    return pl.col(column) >= round(cut, DECIMAL_COUNT)


def _compute_observed_averages(analysis: ResidualAnalysis, facet: str) -> np.ndarray:
    """Return each element's weighted mean score, or NaN if it has no ratings."""
    scores = analysis.scores
    if analysis.training_data is None:
        sums = analysis.residual_sums[facet]
        mean_category = sums["x"] / np.where(sums["n"] > 0, sums["n"], np.nan)
        return np.interp(mean_category, np.arange(len(scores)), scores)

    store = analysis.store
    counts = analysis.get_category_counts(facet)
    if store.weights is None:
        score_sums = counts @ scores
        weight_sums = counts.sum(axis=1)
    else:
        score_sums = np.bincount(store.columns[facet], store.weights * scores[store.columns["category"]], len(counts))
        weight_sums = np.bincount(store.columns[facet], store.weights, len(counts))
    return score_sums / np.where(weight_sums > 0, weight_sums, np.nan)


def _center_person_measures(analysis: ResidualAnalysis, measures: np.ndarray) -> np.ndarray:
    """Convert `measures` from the reporting units to logits, relative to the mean of the non-extreme persons."""
    is_included = analysis.find_non_extreme_elements(analysis.measure_terms[0])
    abilities = analysis.result.estimates["person"][is_included, 0].astype(np.float64)
    mean_ability = abilities.sum() / max(len(abilities), 1)
    return ReportingUnits.from_settings(analysis.metadata.settings).to_logits("person", measures) - mean_ability
