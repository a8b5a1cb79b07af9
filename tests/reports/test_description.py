"""Test `describe` against NumPy on complete designs, and its invariants on sparse ones."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import fastrater as fr
from fastrater.cli import app


def test_describe_matches_numpy_on_complete_design():
    simulation = fr.simulate(persons=30, items=4, raters=3)
    scores = simulation.categories.reshape(30, 4, 3) + 1.0  # [person, item, rater]
    table = fr.describe(simulation)
    for facet, axis in [("item", 1), ("rater", 2)]:
        for index, row in enumerate(table.filter(facet=facet).iter_rows(named=True)):
            element_scores = scores.take(index, axis)
            rest_scores = scores.sum(axis) - element_scores
            correlation = np.corrcoef(element_scores.ravel(), rest_scores.ravel())[0, 1]
            assert row["average"] == pytest.approx(element_scores.mean(), abs=1e-6)
            assert row["item_rest"] == pytest.approx(correlation, abs=1e-6)
            assert row["rate_2"] == pytest.approx(100 * np.mean(element_scores == 2), abs=1e-6)
            assert row["mean_3"] == (pytest.approx(element_scores[:, 2].mean(), abs=1e-6) if facet == "rater" else None)
    np.testing.assert_allclose(fr.describe(simulation, convention="paper")["average"], table["average"] - 1, atol=2e-6)


@settings(max_examples=25)
@given(st.integers(0, 1000), st.sampled_from([[], ["item"], ["rater"], ["item", "rater"]]), st.floats(0.1, 1))
def test_describe_totals_match_ratings_on_any_design(seed, dropped_columns, fraction):
    frame = fr.simulate(persons=12, seed=seed).frame().sample(fraction=fraction, seed=seed).drop(dropped_columns)
    table = fr.describe(frame)
    for facet_table in table.partition_by("facet"):
        assert facet_table["n"].sum() == len(frame)
        assert facet_table["n"] @ facet_table["average"] == pytest.approx(frame["score"].sum(), abs=1e-3)
    np.testing.assert_allclose(table.select(pl.sum_horizontal("^rate_.*$")), 100, atol=1e-4)
    assert table["item_rest"].drop_nulls().is_between(-1, 1).all()


def test_describe_rejects_misspelt_keyword():
    with pytest.raises(TypeError, match=r"describe\(\).*'thread'.*'threads'"):
        fr.describe(fr.simulate(persons=2), thread=1)


def test_describe_command_prints_table_escapes_formulas_and_protects_input(tmp_path):
    input_path = tmp_path / "ratings.csv"
    output_path = tmp_path / "table.csv"
    fr.simulate().frame().with_columns(pl.col("rater").replace("1", "=1+1")).write_csv(input_path)
    result = CliRunner().invoke(app, ["describe", str(input_path), "--out", str(output_path)])
    assert "item_rest" in result.stdout
    assert "'=1+1" in pl.read_csv(output_path, infer_schema=False)["id"]

    result = CliRunner().invoke(app, ["describe", str(input_path), "--out", str(input_path)])
    assert isinstance(result.exception, fr.InputError)
