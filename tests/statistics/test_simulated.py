"""Statistics compared with the true parameters and effects of simulated ratings."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import fastrater as fr
from fastrater.inference.result import build_normal_estimate
from fastrater.reports.findings import collect_findings
from fastrater.reports.tables import ReportTables
from statistics_reference import simulate_double_ratings

INTERACTION_LOCATION = "person - item - rater - person:item"


def build_report_tables(fit):
    return ReportTables.from_fit(fit, (), None, None)


def list_suggested_options(fit):
    return [finding.option for finding in collect_findings(build_report_tables(fit)) if finding.option]


@pytest.mark.parametrize(("model", "rater_count"), [("mfrm", 4), ("uto2016", 4), ("steps-success", 0)])
def test_mean_squares_have_null_distribution_at_true_parameters(model, rater_count):
    ratings = fr.simulate(model, persons=2000, items=10, raters=rater_count)
    fit = fr.fit(ratings, model, method="em")
    true_estimates = {name: build_normal_estimate(values, 0 * values) for name, values in ratings.truth.items()}
    persons = replace(fit._state, result=replace(fit._state.result, estimates=true_estimates)).get_table("person")
    for name in ("infit", "outfit"):
        assert persons[name].mean() == pytest.approx(1, abs=0.03)
        assert persons[f"{name}_z"].mean() == pytest.approx(0, abs=0.08)
        assert persons[f"{name}_z"].std() == pytest.approx(1, abs=0.08)


def test_reliability_of_shrunk_measures_is_squared_correlation_with_true_abilities():
    ratings = fr.simulate("andrich", persons=5000, items=3)
    fit = fr.fit(ratings, method="em")
    true_abilities = ratings.truth["person"]
    correlation = np.corrcoef(true_abilities, fit.table("person")["measure"])[0, 1]
    person_row = fit.statistics.facets().row(0, named=True)
    assert person_row["reliability"] == pytest.approx(correlation**2, abs=0.02)
    assert person_row["true_sd"] == pytest.approx(true_abilities.std(), abs=0.05)


@pytest.mark.parametrize(
    ("model", "method"), [("mfrm", "em"), ("mfrm", "jmle"), ("uto2016", "em"), ("gmfrm", "em"), ("full", "em")]
)
def test_aberrant_raters_are_flagged_with_correct_reason(model, method):
    flags = build_report_tables(fr.fit(simulate_double_ratings(1000, 20, seed=0), model, method=method)).rater_flags
    expected_reasons = {"harsh", "erratic", "central"}
    if model != "full":  # whose item-by-rater term absorbs the bias
        expected_reasons.add("biased")
    assert {(reason, reason) for reason in expected_reasons} <= set(flags.select("id", "reason").rows())
    assert flags.filter(pl.col("id").str.starts_with("r"))["id"].n_unique() <= 1


@pytest.mark.parametrize("person_count", [3000, 40_000])
def test_rater_flag_false_positive_rate_is_at_most_1_percent(person_count):
    tables = build_report_tables(
        fr.fit(simulate_double_ratings(person_count, 1000, seed=1, has_aberrant_raters=False), method="em")
    )
    assert tables.rater_flags["id"].n_unique() <= 10
    assert {finding.level for finding in collect_findings(tables)} == {"good"}


def test_components_detect_second_dimension_in_sparse_data():
    first_dimension = fr.simulate("andrich", persons=2000, items=10, seed=0).frame()
    second_dimension = fr.simulate("andrich", persons=2000, items=10, seed=1).frame()
    frame = pl.concat([first_dimension, second_dimension.with_columns(item="b" + pl.col("item"))])
    tables = build_report_tables(fr.fit(frame.sample(fraction=0.6, seed=0), method="em"))
    first_component = tables.components.filter(component=1)
    assert (first_component["id"].str.starts_with("b") == (first_component["loading"] > 0)).n_unique() == 1
    assert "The items may measure more than one thing." in [finding.headline for finding in collect_findings(tables)]


def test_interaction_term_restores_interval_coverage_under_local_dependence():
    def check_coverage(fit, true_abilities):
        lower, upper = fit.table("person").select("lower", "upper").to_numpy().T
        return (lower < true_abilities) & (true_abilities < upper)

    main_effects_coverage = []
    interaction_coverage = []
    variance_ratios = []
    for seed in range(15):
        ratings = fr.simulate(fr.Model(INTERACTION_LOCATION), persons=30, items=60, raters=24, seed=seed)
        true_abilities = ratings.truth["person"]
        main_effects_fit = fr.fit(ratings, method="em")
        interaction_fit = fr.fit(ratings, method="em", location=INTERACTION_LOCATION)
        main_effects_coverage.extend(check_coverage(main_effects_fit, true_abilities))
        interaction_coverage.extend(check_coverage(interaction_fit, true_abilities))

        # Omitting the interaction also attenuates the measures, so errors are residuals of a regression on the truth.
        measure, standard_error = main_effects_fit.table("person").select("measure", "se").to_numpy().T
        chi_square = np.polyfit(true_abilities, measure, 1, w=1 / standard_error, full=True)[1][0]
        design_effect = main_effects_fit.statistics.dependence().filter(facet="item")["design_effect"][0]
        variance_ratios.append(chi_square / (len(measure) - 2) / design_effect)

    assert 0.92 <= np.mean(interaction_coverage) <= 0.98
    assert np.mean(main_effects_coverage) < 0.85
    assert np.mean(variance_ratios) ** 0.5 == pytest.approx(1, abs=0.1)
    assert list_suggested_options(main_effects_fit) == [f'--location "{INTERACTION_LOCATION}"']
    assert list_suggested_options(interaction_fit) == []


@pytest.mark.parametrize("model", ["rasch-svd", "svd"])
def test_low_rank_residuals_include_factor_term(model):
    ratings = fr.simulate("rasch-svd", persons=300, items=200, raters=0, rank=2)
    fit = fr.fit(ratings, model, rank=2)
    batches = fit._state.residual_analysis.residuals.iterate_batches()
    expected_scores = np.concatenate([batch.expected for batch in batches]) + 1
    assert np.abs(expected_scores - fit.predict(ratings)).mean() < 0.02  # predictions also average over uncertainty
    if model == "svd":  # which is linear in the scores
        items = fit.table("item")
        assert (items["fair_average"] - items["observed_average"]).abs().max() < 0.05
