"""Statistics by facet (Facets' table 7): separation, reliability, the fixed chi-square test and rater agreement."""

import numpy as np
import polars as pl

from fastrater.errors import InputError
from fastrater.model.layout import Layout, compute_cell_keys
from fastrater.model.terms import Term
from fastrater.statistics.analysis import ResidualAnalysis
from fastrater.statistics.bias import estimate_group_shifts
from fastrater.statistics.columns import ReportingUnits, round_columns, round_p_values
from fastrater.statistics.residuals import ResidualBatch
from fastrater_kernels.statistics import AGREEMENT_SUM_NAMES, accumulate_agreement

_SEPARATION_COLUMNS = ("mean", "sd", "rmse", "true_sd", "separation", "strata", "reliability")
_MAX_SHRINKING_PRIOR_SD = 1.0  # measures with a fixed prior SD up to this are treated as shrunk


def build_facets_table(analysis: ResidualAnalysis) -> pl.DataFrame:
    """Return one row for each facet that has measures."""
    terms = analysis.measure_terms
    rows = [_compute_facet_statistics(analysis, term) for term in terms]

    def collect_columns(*names: str) -> dict[str, np.ndarray]:
        return {name: np.array([row.get(name, np.nan) for row in rows], float) for name in names}

    table = pl.DataFrame({"facet": [term.facets[0] for term in terms], "n": [row["n"] for row in rows]})
    return table.with_columns(
        **round_columns(**collect_columns(*_SEPARATION_COLUMNS, "chi_square", "df")),
        **round_p_values(**collect_columns("p")),
        **round_columns(**collect_columns("pairs", "agreement", "expected_agreement")),
    ).cast({"df": pl.Int64, "pairs": pl.Int64})


def build_agreement_table(analysis: ResidualAnalysis) -> pl.DataFrame:
    """Return each rater's number of rating pairs, and their observed and expected proportions of exact agreement."""
    if "rater" not in analysis.metadata.ids:
        raise InputError("Agreement is between raters, and these ratings have no rater column.")
    pair_count, agreement_count, expected_count = _compute_agreement_sums(analysis).T
    denominator = np.where(pair_count > 0, pair_count, np.nan)
    proportions = round_columns(
        agreement=agreement_count / denominator, expected_agreement=expected_count / denominator
    )
    return pl.DataFrame({"id": analysis.metadata.ids["rater"], "pairs": pair_count.astype(np.int64), **proportions})


def compute_term_separation(analysis: ResidualAnalysis, term: Term) -> dict[str, float]:
    """Return the count `n` and separation statistics of the non-extreme elements, without a pass over the ratings."""
    settings = analysis.metadata.settings
    is_included = analysis.find_non_extreme_elements(term)
    measure, standard_error = analysis.result.estimates[term.name][is_included, :2].astype(np.float64).T
    if not len(measure):
        return {"n": 0}
    units = ReportingUnits.from_settings(settings) if term.role == "location" else ReportingUnits()
    is_shrunk = settings.traits.has_priors and (term.is_sd_estimated or term.sd <= _MAX_SHRINKING_PRIOR_SD)
    separation = _compute_separation(units.mean + units.scale * measure, units.scale * standard_error, is_shrunk)
    return {"n": len(measure), **separation}


def _compute_facet_statistics(analysis: ResidualAnalysis, term: Term) -> dict[str, float]:
    """Return the values of one row of the facets table, omitting those that are undefined."""
    statistics = compute_term_separation(analysis, term)
    if not _has_dependent_ratings(analysis.metadata.layout):  # the test's standard errors assume independence
        is_included = analysis.find_non_extreme_elements(term)
        measure, standard_error = _estimate_unshrunk_measures(analysis, term)[:, is_included]
        statistics |= _compute_fixed_chi_square(measure, standard_error)
    if term.facets == ("rater",):
        statistics |= _compute_overall_agreement(analysis)
    return statistics


def _has_dependent_ratings(layout: Layout) -> bool:
    """Return whether the model already allows for dependence between the ratings of one performance.

    Auxiliary terms describe a stage after the link function, in which those ratings share one latent category.
    """
    return any(term.is_auxiliary for term in layout.terms)


def _compute_separation(measure: np.ndarray, standard_error: np.ndarray, is_shrunk: bool) -> dict[str, float]:
    """Return the statistics in _SEPARATION_COLUMNS (Wright and Masters 1982).

    The true variance is var(measure) + mean(SE^2) for shrunk measures, and var(measure) - mean(SE^2) for others.
    """
    error_variance = np.mean(standard_error**2)
    signal_variance = measure.var() if is_shrunk else max(measure.var() - error_variance, 0)
    with np.errstate(divide="ignore", invalid="ignore"):
        separation = np.sqrt(signal_variance / error_variance)
        return {
            "mean": measure.mean(),
            "sd": measure.std(),
            "rmse": np.sqrt(error_variance),
            "true_sd": np.sqrt(signal_variance + error_variance if is_shrunk else signal_variance),
            "separation": separation,
            "strata": (4 * separation + 1) / 3,
            "reliability": signal_variance / (signal_variance + error_variance),
        }


def _compute_fixed_chi_square(measure: np.ndarray, standard_error: np.ndarray) -> dict[str, float]:
    """Test that all unshrunk measures d are equal, by sum w (d - weighted mean of d)^2 with w = 1 / SE^2."""
    from scipy.special import chdtrc

    if len(measure) < 2:
        return {}
    precision = standard_error**-2.0
    chi_square = precision @ (measure - np.average(measure, weights=precision)) ** 2
    degrees_of_freedom = len(measure) - 1
    return {"chi_square": chi_square, "df": degrees_of_freedom, "p": chdtrc(degrees_of_freedom, chi_square)}


def _estimate_unshrunk_measures(analysis: ResidualAnalysis, term: Term) -> np.ndarray:
    """Return the maximum likelihood measures and standard errors [2, element], with all other parameters fixed."""
    estimate = analysis.result.estimates[term.name][:, :2].astype(np.float64).T
    if not analysis.metadata.settings.traits.has_priors:
        return estimate
    shifts = estimate_group_shifts(analysis.residuals, lambda batch: batch.get_codes(term.facets[0]), estimate.shape[1])
    return np.stack([estimate[0] + term.sign * shifts.shift, shifts.standard_error])


def _compute_overall_agreement(analysis: ResidualAnalysis) -> dict[str, float]:
    """Return the agreement columns over all raters, or nothing if there are no pairs."""
    pair_count, agreement_count, expected_count = _compute_agreement_sums(analysis).sum(axis=0)
    if not pair_count:
        return {}
    return {
        "pairs": pair_count / 2,  # each pair was counted for both of its raters
        "agreement": agreement_count / pair_count,
        "expected_agreement": expected_count / pair_count,
    }


def _compute_agreement_sums(analysis: ResidualAnalysis) -> np.ndarray:
    """Return AGREEMENT_SUM_NAMES [rater, sum] over the pairs of ratings of one performance by different raters.

    A performance is a combination of the item and all of the model's facets except the rater.
    """
    metadata = analysis.metadata
    layout = metadata.layout
    key_facets = [facet for facet in metadata.ids if facet in ("item", *metadata.model.facets) and facet != "rater"]
    key_sizes = [layout.facet_sizes[facet] for facet in key_facets]

    def accumulate_batch(batch: ResidualBatch, sums: np.ndarray) -> None:
        performances = compute_cell_keys([batch.get_codes(facet) for facet in key_facets], key_sizes)
        rows = np.argsort(performances, kind="stable")  # preserves the store's rater order within a performance
        rows = rows[batch.weight[rows] > 0]
        workspace = np.empty((2, 2, layout.threshold_count + 1))
        raters = batch.get_codes("rater")
        accumulate_agreement(rows, performances, raters, batch.category, batch.category_probabilities, workspace, sums)

    shape = (layout.facet_sizes["rater"], len(AGREEMENT_SUM_NAMES))
    return analysis.residuals.accumulate_sums(accumulate_batch, [shape], align_to_persons=True)[0]
