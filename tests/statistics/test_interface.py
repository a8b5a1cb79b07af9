"""Statistics through the public interface: persistence, threads, grouping columns and invalid options."""

import pickle

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import fastrater as fr
from fastrater.parallel import use_threads
from fastrater.statistics.averages import compute_fair_averages
from fastrater.statistics.residuals import Residuals
from statistics_reference import simulate_double_ratings


@pytest.fixture(scope="module")
def frame():
    return simulate_double_ratings(300, 8, seed=0).with_columns(language=pl.col("person") % 3, day=pl.col("item") // 2)


@pytest.fixture(scope="module")
def fit(frame):
    return fr.fit(frame, method="em")


def compute_bias_with_column_as_facet(frame, column):
    """Return the raters' bias by `column`, which is read as a facet but has no term in the model."""
    return fr.fit(frame, method="em", facet=column, location="person - item - rater").statistics.bias("rater", column)


def test_tables_and_statistics_are_unchanged_by_saving_and_pickling(frame, tmp_path):
    fit = fr.fit(frame, method="em", cut=3, out=tmp_path)
    for restored_fit in (fr.load(tmp_path), pickle.loads(pickle.dumps(fit))):
        for name in fit.tables:
            assert restored_fit.table(name).equals(fit.table(name))
            assert pl.read_csv(tmp_path / f"{name}.csv", schema=fit.table(name).schema).equals(fit.table(name))
        for name in ("facets", "categories", "unexpected", "agreement", "components", "dependence"):
            assert getattr(restored_fit.statistics, name)().equals(getattr(fit.statistics, name)())


def test_residuals_are_computed_on_demand_and_cached(frame, monkeypatch):
    pass_count = 0
    iterate_batches = Residuals.iterate_batches

    def count_pass(*args, **kwargs):
        nonlocal pass_count
        pass_count += 1
        return iterate_batches(*args, **kwargs)

    monkeypatch.setattr(Residuals, "iterate_batches", count_pass)
    fit = fr.fit(frame, method="em")
    assert pass_count == 0
    assert "residual_analysis" not in vars(fit._state)
    fit.table("rater")
    assert pass_count == 1
    assert "residual_analysis" in vars(fit._state)
    fit.table("person")
    assert pass_count == 1


def test_residual_sums_are_independent_of_thread_count_and_cover_all_batches():
    fit = fr.fit(simulate_double_ratings(40_000, 50, seed=0), method="em")
    with use_threads(1):
        serial_sums = pickle.loads(pickle.dumps(fit))._state.residual_analysis.residual_sums
    for facet, sums in fit._state.residual_analysis.residual_sums.items():
        assert all(np.array_equal(sums[name], serial_sums[facet][name]) for name in sums)
        assert np.array_equal(sums["n"], fit.table(facet)["n"])
    assert fit.statistics.facets()["pairs"].sum() == 40_000 * 4


@pytest.mark.parametrize(("column", "key_columns"), [("language", ["person"]), ("day", ["person", "item", "rater"])])
def test_bias_by_grouping_column_equals_bias_by_facet(fit, frame, column, key_columns, tmp_path):
    expected = compute_bias_with_column_as_facet(frame, column)
    assert fit.statistics.bias("rater", column, frame.select(*key_columns, column).unique()).equals(expected)

    frame.rename({"person": "speaker", "rater": "marker"}).write_csv(tmp_path / "ratings.csv")
    fit_from_file = fr.fit(tmp_path / "ratings.csv", method="em", person="speaker", rater="marker")
    assert fit_from_file.statistics.bias("marker", column).equals(expected)


def test_grouping_that_varies_within_cell_is_matched_by_scores(frame):
    repeated_frame = pl.concat([frame, frame.with_columns(day=pl.col("day") + 2, score=6 - pl.col("score"))])
    expected = compute_bias_with_column_as_facet(repeated_frame, "day")
    actual = fr.fit(repeated_frame, method="em").statistics.bias("rater", "day", repeated_frame)
    assert_allclose(actual.select("n", "bias"), expected.select("n", "bias"), atol=1e-3)


def test_invalid_grouping_raises_input_error(fit, frame):
    conflicting_frame = pl.concat([frame, frame.with_columns(language=pl.col("language") + 1)])
    for data, message in [
        (None, "pass the table that contains it as data"),
        (frame[8:], "8 ratings have no row"),
        (conflicting_frame, "differ in 'language'"),
    ]:
        with pytest.raises(fr.InputError, match=message):
            fit.statistics.bias("rater", "language", data)
    with pytest.raises(fr.InputError, match="two different"):
        fit.statistics.bias("rater", "Rater")


@pytest.mark.parametrize("cut", [1, 5, 9, "good", float("nan")])
def test_cut_score_outside_scale_raises_input_error(frame, cut):
    with pytest.raises(fr.InputError, match=r"^cut must be an average score"):
        fr.fit(frame, method="em", cut=cut)


def test_cut_score_accepts_label(fit, frame):
    labels = ["poor", "weak", "fair", "good", "fine"]
    labeled_frame = frame.with_columns(score=pl.Series(labels).gather(frame["score"] - 1))
    assert fr.fit(labeled_frame, method="em", scale=labels, cut="Fair").table("decisions").equals(fit.decisions(3))


def test_reporting_units_rescale_sd_but_not_reliability_or_fair_averages(fit, frame):
    scaled_fit = fr.fit(frame, method="em", umean=50, uscale=10)
    scaled_facets = scaled_fit.statistics.facets()
    logit_facets = fit.statistics.facets()
    assert scaled_facets["sd"].to_list() == pytest.approx(10 * logit_facets["sd"], abs=1e-4)
    assert scaled_facets["reliability"].equals(logit_facets["reliability"])
    expected = compute_fair_averages(fit._state.residual_analysis, np.array([1.0]))
    assert compute_fair_averages(scaled_fit._state.residual_analysis, np.array([60.0])) == pytest.approx(expected)


def test_html_summary_escapes_ids(frame):
    html = fr.fit(frame.with_columns(rater="<b>" + pl.col("rater")), method="em")._repr_html_()
    assert "&lt;b&gt;harsh" in html
    assert "<b>" not in html
    assert "Reliability" in html
    assert html.count("<tr>") < 80


def test_score_reproduces_fair_averages_of_fitted_persons(fit, frame):
    columns = ["fair_average", "fair_lower", "fair_upper"]
    scored_persons = fit.score(fr.read(frame[:80]))
    assert_allclose(scored_persons.select(columns), fit.table("person")[:10].select(columns), atol=0.03)


def test_predict_without_estimates_raises_input_error():
    ratings = fr.simulate()
    fit = fr.fit(ratings, method="em")
    fit._state.result.estimates["person"][:] = np.nan
    with pytest.raises(fr.InputError, match="no estimates"):
        fit.predict(ratings)
