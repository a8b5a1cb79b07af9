"""The report's diagnostic checks and its summary of the raters, worded for readers without statistical training.

docs/report.md lists the rules. The page is independent of the interface that wrote it, so its advice always names
command line options.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import polars as pl

from fastrater.reports.tables import ReportTables
from fastrater.reports.text import pluralize_facet
from fastrater.results.summary import DISPLACED_TITLE, summarize_annotations
from fastrater.results.tables import count_subsets, list_linking_ratings
from fastrater.results.text import format_id_list

type FindingLevel = Literal["problem", "caution", "good"]

_MIN_GOOD_RELIABILITY = 0.8
_MIN_MODERATE_RELIABILITY = 0.6
_MAX_INFIT = 1.5  # a mean square
_MAX_INFIT_Z = 3
_MAX_PERSON_MISFIT_PROPORTION = 0.05
_MAX_OTHER_MISFIT_PROPORTION = 0.01
_CAUTION_DESIGN_EFFECT = 1.3  # 95% intervals then cover 91%
_PROBLEM_DESIGN_EFFECT = 4  # intervals then have half the correct width
_MAX_DEPENDENCE_P_VALUE = 0.01
_SECOND_DIMENSION_EIGENVALUE = 2.0  # the residual variance of two items
_SECOND_DIMENSION_EIGENVALUE_RATIO = 1.25  # relative to the null eigenvalue
_MIN_CONTRAST_LOADING = 0.3
_MIN_RATINGS_PER_CATEGORY = 10
_MIN_RATINGS_FOR_ORDER_CHECK = 30  # per category
_DISORDER_TOLERANCE = 0.1  # in logits: the permitted decrease in average measure from one category to the next
_MAX_IDS_PER_SENTENCE = 5

_CONCLUSIONS: dict[FindingLevel, str] = {  # in descending order of seriousness
    "problem": "Do not use these measures as they stand.",
    "caution": "These measures can be used, with the cautions below.",
    "good": "These measures passed every check.",
}


@dataclass(frozen=True)
class Finding:
    """The result of one check."""

    level: FindingLevel
    headline: str
    detail: str
    option: str = ""  # suggested command line options, shown as code after `detail`


def collect_findings(tables: ReportTables) -> list[Finding]:
    """Run every check, and return the findings with the most serious first."""
    checks = (
        _check_convergence,
        _check_linking,
        _check_anchors,
        _check_reliability,
        _check_local_dependence,
        _check_element_fit,
        _check_dimensionality,
        _check_rating_scale,
    )
    findings = [finding for check in checks for finding in check(tables)]
    return sorted(findings, key=lambda finding: list(_CONCLUSIONS).index(finding.level))


def get_overall_conclusion(findings: Sequence[Finding]) -> str:
    """Return the one-sentence conclusion for `findings`, which are sorted as `collect_findings` returns them."""
    return _CONCLUSIONS[findings[0].level]


def summarize_raters(tables: ReportTables) -> list[str]:
    """Return sentences on the number of flagged raters, the range of severity, and inter-rater agreement."""
    if "rater" not in tables.measured_elements:
        if "rater" in tables.metadata.ids and "rater" not in tables.elements:
            return ["This model has no rater parameters. Fit mfrm to adjust for differences between raters."]
        return []
    raters = tables.measured_elements["rater"]
    if len(tables.rater_flags):
        flagged_count = tables.rater_flags["id"].n_unique()
        verb = "needs" if flagged_count == 1 else "need"
        sentences = [f"{flagged_count:,} of {len(raters):,} raters {verb} attention."]
    else:
        sentences = ["No rater is flagged as harsh, lenient, erratic, central or biased."]
    if "severity_points" in raters.columns and len(raters) > 1:
        sorted_raters = raters.sort("severity_points").select("id", "severity_points")
        most_lenient_id, min_severity = sorted_raters.row(0)
        most_severe_id, max_severity = sorted_raters.row(-1)
        sentences.append(
            f"The same work would get {max_severity - min_severity:.2f} points less from the most severe rater "
            f"({most_severe_id}) than from the most lenient ({most_lenient_id}). "
            "The measures and fair averages adjust for this; raw averages do not."
        )
    for row in tables.facets.drop_nulls("agreement").iter_rows(named=True):
        sentences.append(
            f"Two raters of the same work give the same score {row['agreement']:.0%} of the time, "
            f"where independent raters would do so {row['expected_agreement']:.0%} of the time."
        )
    return sentences


def _check_convergence(tables: ReportTables) -> Iterator[Finding]:
    result = tables.state.result
    if result.converged:
        yield Finding("good", "The estimates converged.", result.convergence_message)
    else:
        yield Finding("problem", "The estimates did not converge.", result.convergence_message)


def _check_linking(tables: ReportTables) -> Iterator[Finding]:
    result = tables.state.result
    if subset_counts := count_subsets(tables.metadata, result):
        splits = " and ".join(f"the {pluralize_facet(facet)} into {count:,}" for facet, count in subset_counts.items())
        linking_ratings = [
            ", ".join(f"{facet} {element_id}" for facet, element_id in rating.items())
            for rating in list_linking_ratings(tables.metadata, result)
        ]
        qualifier = "" if result.is_linking_complete else " such as these"
        yield Finding(
            "problem",
            "Some measures cannot be compared.",
            f"The design splits {splits} subsets that no ratings link. Compare measures only within a subset, which "
            f"the tables give. A few new ratings{qualifier} would link the subsets: ({'); ('.join(linking_ratings)}).",
        )
    elif tables.residual_analysis.non_person_facets:
        yield Finding("good", "The design is linked.", "Shared ratings put every measure on a common scale.")


def _check_anchors(tables: ReportTables) -> Iterator[Finding]:
    for title, text in summarize_annotations(tables.metadata, tables.state.result):
        if title == DISPLACED_TITLE:
            yield Finding("caution", "Some anchors disagree with these ratings.", f"They are displaced {text}.")


def _check_reliability(tables: ReportTables) -> Iterator[Finding]:
    reliability = tables.facets["reliability"][0]  # the first row is the person facet's
    if reliability is None:
        return
    detail = f"Reliability is {reliability:.2f}."
    if not len(_select_dependent_facets(tables)):  # otherwise the intervals are too narrow to quote
        persons = tables.measured_elements["person"]
        half_width = np.median((persons["fair_upper"] - persons["fair_lower"]).to_numpy()) / 2
        detail += f" A typical person's fair average has an uncertainty of {half_width:.2g} points either way."
    if reliability >= _MIN_GOOD_RELIABILITY:
        yield Finding("good", "The ratings distinguish the persons well.", detail)
    else:
        adverb = "only roughly" if reliability >= _MIN_MODERATE_RELIABILITY else "poorly"
        advice = "Persons with similar results could be in the wrong order; more ratings per person would help."
        yield Finding("caution", f"The ratings distinguish the persons {adverb}.", f"{detail} {advice}")


def _check_local_dependence(tables: ReportTables) -> Iterator[Finding]:
    """Report only the facet with the strongest dependence, because it often causes that of the others."""
    model = tables.metadata.model
    dependent_facets = _select_dependent_facets(tables)
    if len(dependent_facets):
        facet, design_effect = dependent_facets.select("facet", "design_effect").row(0)
        suggested_options = f'--location "{model.location} - person:{facet}"'
        if "rater" not in model.thresholds and "central" in tables.rater_flags.get_column("reason", default=[]):
            thresholds = f"{model.thresholds} + rater" if model.thresholds else "rater"
            suggested_options += f' --thresholds "{thresholds}"'
        model_advice = " as mfrm" if model.family else ""
        method_advice = "" if tables.metadata.settings.traits.has_priors else " by em"
        yield Finding(
            "problem" if design_effect >= _PROBLEM_DESIGN_EFFECT else "caution",
            "The persons' intervals are too narrow.",
            f"A person's ratings with the same {facet} are correlated, but this model treats them as independent. "
            f"To generalise to other {pluralize_facet(facet)} like these, the intervals should be about "
            f"{design_effect**0.5:.1f} times as wide. To correct them, fit again{model_advice}{method_advice} with",
            suggested_options,
        )
    elif len(tables.dependence):
        facets = " or ".join(tables.dependence["facet"])
        detail = f"A person's ratings with the same {facets} are no more similar than the model expects."
        yield Finding("good", "Ratings show no dependence that would make the intervals too narrow.", detail)


def _select_dependent_facets(tables: ReportTables) -> pl.DataFrame:
    """Return the rows of `tables.dependence` that are large, significant and not modelled, with the largest first."""
    modeled_facets = [
        facets[1] for facets in tables.metadata.model.location_signs if len(facets) == 2 and facets[0] == "person"
    ]
    return tables.dependence.filter(
        pl.col("design_effect") >= _CAUTION_DESIGN_EFFECT,
        pl.col("p") < _MAX_DEPENDENCE_P_VALUE,
        ~pl.col("facet").is_in(modeled_facets),
    ).sort("shared_sd", descending=True)


def _check_element_fit(tables: ReportTables) -> Iterator[Finding]:
    """Check each facet's infit. Raters are covered by `summarize_raters` instead."""
    rule = f"Infit is significantly above {_MAX_INFIT}"
    for facet, table in tables.measured_elements.items():
        if facet == "rater" or (facet != "person" and len(table) < 2):
            continue
        misfits = table.filter(pl.col("infit") > _MAX_INFIT, pl.col("infit_z") > _MAX_INFIT_Z)
        max_misfit_proportion = _MAX_PERSON_MISFIT_PROPORTION if facet == "person" else _MAX_OTHER_MISFIT_PROPORTION
        if len(misfits) > len(table) * max_misfit_proportion:
            misfit_ids = format_id_list(misfits.sort("infit", descending=True)["id"], _MAX_IDS_PER_SENTENCE)
            headline = f"Ratings are noisy for {len(misfits):,} of {len(table):,} {pluralize_facet(facet)}."
            yield Finding("caution", headline, f"{rule} for {misfit_ids}. See the unexpected ratings.")
        else:
            detail = f"{rule} for {len(misfits) or 'none'} of the {len(table):,}."
            yield Finding("good", f"The {pluralize_facet(facet)} fit the model.", detail)


def _check_dimensionality(tables: ReportTables) -> Iterator[Finding]:
    """Check the first principal component of the items' residuals."""
    if not len(tables.components):
        return
    component = tables.components.filter(component=1).sort("loading")
    eigenvalue = component["eigenvalue"][0]
    null_eigenvalue = component["by_chance"][0]
    detail = (
        f"The strongest pattern left in the residuals has an eigenvalue of {eigenvalue:.1f}; "
        f"random noise alone gives {null_eigenvalue:.1f}."
    )
    if eigenvalue >= max(_SECOND_DIMENSION_EIGENVALUE, _SECOND_DIMENSION_EIGENVALUE_RATIO * null_eigenvalue):
        positive_ids = component.filter(pl.col("loading") > _MIN_CONTRAST_LOADING)["id"].reverse()
        negative_ids = component.filter(pl.col("loading") < -_MIN_CONTRAST_LOADING)["id"]
        if len(positive_ids) and len(negative_ids):
            detail += (
                f" It contrasts {format_id_list(positive_ids, _MAX_IDS_PER_SENTENCE)}"
                f" with {format_id_list(negative_ids, _MAX_IDS_PER_SENTENCE)}."
            )
        yield Finding("caution", "The items may measure more than one thing.", detail)
    else:
        yield Finding("good", "The items seem to measure one thing.", detail)


def _check_rating_scale(tables: ReportTables) -> Iterator[Finding]:
    """Check for rare and disordered categories. Rater-specific scales are covered by the rater flags instead."""
    categories = tables.categories.filter(pl.col("by") != "rater")
    if not len(categories) or len(tables.metadata.scale) < 3:
        return
    score_counts = categories.group_by("score", maintain_order=True).agg(pl.col("n").sum())
    rare_scores = score_counts.filter(pl.col("n") < _MIN_RATINGS_PER_CATEGORY)["score"]
    frequent_categories = categories.filter(pl.col("n") >= _MIN_RATINGS_FOR_ORDER_CHECK)
    is_disordered = pl.col("average_measure").diff().over("by", "group") < -_DISORDER_TOLERANCE
    disordered_scores = frequent_categories.filter(is_disordered)["score"].unique(maintain_order=True)

    sentences = []
    if len(rare_scores):
        score_list = format_id_list(rare_scores, _MAX_IDS_PER_SENTENCE)
        sentences.append(f"Fewer than {_MIN_RATINGS_PER_CATEGORY} ratings have the score {score_list}.")
    if len(disordered_scores):
        score_list = format_id_list(disordered_scores, _MAX_IDS_PER_SENTENCE)
        sentences.append(f"The score {score_list} goes to weaker work than the score below it.")
    if sentences:
        sentences.append("Consider merging such a score with an adjacent one.")
        yield Finding("caution", "Part of the rating scale does not work well.", " ".join(sentences))
    else:
        detail = "Every score is in use, and higher scores go to stronger work."
        yield Finding("good", "The rating scale works.", detail)
