"""Anchors from mappings, tables and earlier fits, and the reporting units."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import fastrater as fr

METHODS = ["jmle", "em", "mcmc"]
UNITS = {"umean": 50, "uscale": 10}


@pytest.mark.parametrize("method", METHODS)
def test_anchors_equate_free_elements_to_anchor_scale(simulate_ratings, method):
    frame, truth = simulate_ratings(persons=400, items=5, raters=6)
    expected = {"item": truth["item"] + 2, "rater": truth["rater"] - 1, "person": truth["person"] + 1}
    anchors = {facet: dict(enumerate(expected[facet][:2])) for facet in ("item", "rater")}
    fit = fr.fit(frame, method=method, anchors=anchors | {"thresholds": {1: -1.2, 2: 0.1, 3: 1.1}})
    assert fit.converged
    for facet in anchors:
        table = fit.table(facet)
        assert table["anchored"].to_list() == [True, True] + [False] * (len(table) - 2)
        assert_allclose(table["measure"][:2], expected[facet][:2], atol=1e-6)
        assert_allclose(table["measure"], expected[facet], atol=0.15)
        assert table["displacement"].abs().max() < 0.1
    assert_allclose(fit.table("thresholds")["measure"], [-1.2, 0.1, 1.1], atol=1e-6)
    assert fit.table("person")["measure"].mean() == pytest.approx(expected["person"].mean(), abs=0.1)


@pytest.mark.parametrize("method", METHODS)
def test_displacement_detects_drifted_anchor(simulate_ratings, method):
    frame, truth = simulate_ratings(persons=300, raters=10)
    anchors = truth["rater"] - 0.8 * (np.arange(10) == 3)
    fit = fr.fit(frame, method=method, anchors={"rater": dict(enumerate(anchors))})
    mean_drift = 0.08  # absorbed by the persons' mean
    assert_allclose(fit.table("rater")["displacement"], truth["rater"] - anchors - mean_drift, atol=0.15)
    assert "rater '3'" in next(line for line in repr(fit).splitlines() if line.startswith("Displaced"))


@pytest.mark.parametrize(
    ("model", "method"),
    [
        ("mfrm", "jmle"),
        ("pcm", "jmle"),
        ("pcm", "em"),
        ("gmfrm", "em"),
        ("uto2016", "em"),
        ("full", "em"),
        ("gpcm", "mcmc"),
    ],
)
def test_earlier_fit_anchors_all_terms_except_persons(simulate_ratings, model, method, tmp_path):
    frame, _ = simulate_ratings(persons=150)
    earlier_fit = fr.fit(frame, model, method=method, out=tmp_path, **UNITS)
    anchored_fit = fr.fit(frame, model, method=method, anchors=tmp_path / "fit.h5")
    for name in set(earlier_fit.tables) - {"person", "population"}:
        columns = [column for column in ("measure", "slope") if column in earlier_fit.table(name).columns]
        assert_allclose(anchored_fit.table(name)[columns], earlier_fit.table(name)[columns], atol=1e-3)
    tolerance = 0.001 if method == "jmle" else 1
    assert_allclose(anchored_fit.table("person")["measure"], earlier_fit.table("person")["measure"], atol=tolerance)


@pytest.mark.parametrize("model", ["mfrm", "pcm"])
def test_output_tables_are_valid_anchor_files(simulate_ratings, model, tmp_path):
    frame, _ = simulate_ratings(persons=200)
    score = pl.col("score")
    frame = frame.with_columns(score=pl.when(pl.col("item") == 0).then(score.clip(0, 2)).otherwise(score))
    earlier_fit = fr.fit(frame, model, method="em", out=tmp_path, **UNITS)
    anchor_paths = [tmp_path / "item.csv", tmp_path / "thresholds.csv"]
    anchored_fit = fr.fit(frame.filter(pl.col("person") < 150), model, method="em", anchors=anchor_paths, **UNITS)
    for name in ("item", "thresholds"):
        assert_allclose(anchored_fit.table(name)["measure"], earlier_fit.table(name)["measure"], atol=1e-4)


def test_anchor_on_selects_facets_of_earlier_fit(simulate_ratings):
    earlier_fit = fr.fit(simulate_ratings()[0], method="em")
    anchored_fit = fr.fit(
        simulate_ratings(seed=1)[0], method="em", anchors=earlier_fit, anchor_on=["item", "thresholds"]
    )
    assert anchored_fit.table("item")["anchored"].all()
    assert anchored_fit.table("thresholds")["anchored"].all()
    assert "anchored" not in anchored_fit.table("rater").columns
    assert anchored_fit.table("rater")["measure"].mean() == pytest.approx(0, abs=1e-5)


def test_extended_anchored_run_equals_uninterrupted_run(simulate_ratings, tmp_path):
    frame, _ = simulate_ratings()
    options = {"method": "mcmc", "anchors": {"item": {0: 1.0}}, "warmup": 20}
    fr.fit(frame, draws=20, out=tmp_path, **options)
    extended_fit = fr.resume(tmp_path, frame, draws=40)
    uninterrupted_fit = fr.fit(frame, draws=40, **options)
    assert extended_fit.table("item").equals(uninterrupted_fit.table("item"))


@pytest.mark.parametrize(
    ("csv_text", "message_pattern"),
    [
        ("facet,id,measure\nitem,0,hard\n", "'hard' on line 2"),
        ("facet,id,measure\nitem,0,1\nitem,0,2\n", "twice.* line 3"),
        ("facet,id,measure\nitem,0,500\n", "set umean and uscale"),
        ("facet,id,measure\njudge,0,1\n", "anchors for 'judge'"),
        ("facet,id,measure\nitem,spelling,1\n", "no ratings: 'spelling'"),
        ("facet,id,measure\nthresholds,1,-1\n", "complete sets"),
        ("facet,id,measure\n", "no anchor"),
        ("name,number\nitem,1\n", "columns facet, id and measure"),
    ],
)
def test_invalid_anchor_file_raises_input_error(simulate_ratings, tmp_path, csv_text, message_pattern):
    path = tmp_path / "anchors.csv"
    path.write_text(csv_text)
    with pytest.raises(fr.InputError, match=message_pattern):
        fr.fit(simulate_ratings()[0], method="em", anchors=path)


def test_reporting_units_change_only_measures(simulate_ratings):
    ratings = fr.read(simulate_ratings()[0])
    logit_fit = fr.fit(ratings, "gmfrm", method="em")
    scaled_fit = fr.fit(ratings, "gmfrm", method="em", **UNITS)
    measure_columns = ["measure", "lower", "upper"]
    for name, offset in (("person", 50), ("rater", 50), ("thresholds", 0)):
        logit_table = logit_fit.table(name)
        scaled_table = scaled_fit.table(name)
        assert_allclose(scaled_table[measure_columns], offset + 10 * logit_table[measure_columns].to_numpy(), atol=1e-4)
        assert_allclose(scaled_table["se"], 10 * logit_table["se"], atol=1e-4)
        assert logit_table.drop(*measure_columns, "se").equals(scaled_table.drop(*measure_columns, "se"))
    assert_allclose(scaled_fit.score(ratings)["measure"], 50 + 10 * logit_fit.score(ratings)["measure"], atol=1e-4)

    logit_values = dict(logit_fit.table("population")["id", "measure"].iter_rows())
    scaled_values = dict(scaled_fit.table("population")["id", "measure"].iter_rows())
    assert_allclose(
        [scaled_values["person_mean"], scaled_values["rater_sd"], scaled_values["slope"]],
        [50 + 10 * logit_values["person_mean"], 10 * logit_values["rater_sd"], logit_values["slope"]],
        atol=1e-4,
    )


def test_anchored_fair_averages_are_independent_of_new_rater_severity(simulate_ratings):
    frame, _ = simulate_ratings(persons=300, raters=6, rater_sd=1.0)
    raters_by_severity = fr.fit(frame, method="em").table("rater").sort("measure")["id"].cast(int).to_list()
    yearly_frames = [frame.filter(pl.col("rater").is_in(raters_by_severity[start : start + 4])) for start in range(3)]
    fits = [fr.fit(yearly_frames[0], method="em")]
    for yearly_frame in yearly_frames[1:]:
        fits.append(fr.fit(yearly_frame, method="em", anchors=fits[-1]))
    assert yearly_frames[2]["score"].mean() < yearly_frames[0]["score"].mean() - 0.2
    mean_fair_averages = [fit.table("person")["fair_average"].mean() for fit in fits]
    assert_allclose(mean_fair_averages, mean_fair_averages[0], atol=0.05)
