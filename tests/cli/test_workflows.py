"""Sequences of commands, in which one's output is the next one's input."""

import gzip
import multiprocessing
import os

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import fastrater as fr
from commands import run_command
from fastrater.cli.options import get_default_output_directory

pytestmark = pytest.mark.usefixtures("working_directory")


@pytest.fixture
def long_frame(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return fr.simulate(persons=20, items=3, raters=3).frame()


def test_new_rows_may_be_wide_or_long(long_frame, capsys):
    long_frame.pivot("item", index=["person", "rater"], values="score").with_columns(total=99).write_csv("wide.csv")
    long_frame.write_csv("long.csv")
    fit = fr.fit("wide.csv", wide="item", ignore="total", method="em", out="fit")
    for name in ("wide.csv", "long.csv"):
        assert run_command(capsys, "predict", "fit", name, "--out", "out.csv")[0] == 0
        predicted = pl.read_csv("out.csv").sort("person", "item", "rater")["expected"]
        np.testing.assert_allclose(predicted, fit.predict(fr.read(long_frame)), atol=1e-6)
        assert_frame_equal(fit.score(name), fit.score(fr.read(long_frame)))


def test_new_rows_may_have_fitted_or_default_headers(long_frame):
    renamed = long_frame.rename({"person": "Student", "score": "Band"}).with_columns(pl.col("Band").replace(5, -9))
    fit = fr.fit(renamed, person="student", score="band", missing=-9, method="em")
    np.testing.assert_array_equal(fit.predict(renamed[:, ::-1]), fit.predict(long_frame))
    assert fit.score(renamed)["n"].sum() == (long_frame["score"] < 5).sum()


def test_missing_column_error_names_the_file(long_frame, capsys):
    fr.fit(long_frame, method="em", out="fit")
    long_frame.drop("rater").write_csv("new.csv")
    assert "new.csv has no column" in run_command(capsys, "predict", "fit", "new.csv", "--out", "out.csv")[2]


def test_escaped_formula_ids_round_trip_through_output_files(long_frame, capsys):
    long_frame.with_columns(rater="@" + pl.col("rater"), person="-p" + pl.col("person")).write_csv("long.csv")
    fit = fr.fit("long.csv", method="em", out="fit")
    run_command(capsys, "predict", "fit", "long.csv", "--out", "out.csv")
    assert pl.read_csv("out.csv")["rater"][0] == "'@1"
    np.testing.assert_array_equal(fit.predict("out.csv"), fit.predict("long.csv"))
    assert fr.fit("long.csv", method="em", anchors="fit/rater.csv").table("rater")["anchored"].to_list() == [True] * 3


@pytest.mark.parametrize("model", ["mfrm", "full", "hrm"])
def test_blank_id_is_excluded_from_tables(long_frame, model):
    absent = pl.DataFrame({"person": ["21", ""], "item": ["1", ""], "rater": ["", ""], "score": [None, None]})
    ratings = pl.concat([long_frame, absent])
    fit = fr.fit(ratings, model, method="em", cut=3)
    assert fit.table("rater")["id"].to_list() == ["1", "2", "3"]
    assert fit.table("person")["n"].to_list() == fit.score(ratings)["n"].to_list() == [9] * 20 + [0]
    assert "person 21, item 3, rater 3" in str(fit)
    assert_frame_equal(fit.decisions(3), fit.table("decisions"))
    assert "" not in fr.describe(ratings)["id"]


@pytest.mark.parametrize("id_variant", ["ann lee", "Ann Lee.", "Ann\N{NO-BREAK SPACE}Lee"])
def test_summary_lists_similar_ids(long_frame, id_variant):
    fit = fr.fit(long_frame.with_columns(pl.col("rater").replace({"1": "Ann Lee", "2": id_variant})), method="em")
    (line,) = [line for line in str(fit).splitlines() if line.startswith("Similar ids")]
    assert "'Ann Lee'" in line and repr(id_variant) in line and len(fit.table("rater")) == 3


def test_output_format_follows_file_extension(long_frame, capsys):
    for name in ("out.xlsx", "out.tsv.gz"):
        run_command(capsys, "simulate", "--persons", 20, "--items", 3, "--raters", 3, "--out", name)
        assert_frame_equal(fr.read(name).frame(), long_frame)
    assert pl.read_excel("out.xlsx").shape == long_frame.shape
    with gzip.open("out.tsv.gz") as file:
        assert file.readline() == b"person\titem\trater\tscore\n"


def test_output_table_cannot_replace_fit_or_directory(long_frame, capsys):
    fr.fit(long_frame, method="em", out="fit")
    assert [run_command(capsys, "simulate", "--out", name)[0] for name in ("fit/fit.h5", "fit", ".")] == [2, 2, 2]
    assert fr.load("fit").converged


def test_default_output_directory_strips_only_known_extensions():
    names = ["marks.2025.csv", "marks.2026.CSV.gz", "marks.2027", "marks", ".marks"]
    stems = ["marks.2025", "marks.2026", "marks.2027", "marks", ".marks"]
    assert [get_default_output_directory(name, "fit").name for name in names] == [f"{stem}-fit" for stem in stems]


def test_collection_options_are_stored_for_resume(long_frame):
    long_frame.write_csv("long.csv")
    fr.fit("long.csv", missing={"ABS"}, scale=np.arange(1, 6), draws=10, warmup=10, out="fit")
    assert fr.resume("fit", draws=20).draws("rater").shape == (4, 20, 3)


def test_item_top_declares_shorter_scales(long_frame, capsys):
    clipped_score = pl.when(item="2").then(pl.col("score").clip(1, 3)).otherwise("score")
    long_frame.with_columns(score=clipped_score).write_csv("long.csv")
    assert "up to 3: 2" in run_command(capsys, "fit", "long.csv", "--method", "em", "--item-top", "2=3")[1]
    probabilities = fr.load("long-fit").predictions(long_frame)["p_4"]
    assert ((probabilities == 0) == (long_frame["item"] == "2")).all()
    for max_scores, cause in [
        ({2: 2}, "are higher"),
        ({9: 3}, "not in"),
        ("2=1", "above the lowest"),
        ("3", "ITEM=SCORE"),
    ]:
        with pytest.raises(fr.InputError, match=cause):
            fr.fit("long.csv", method="em", item_top=max_scores)


def test_item_top_none_disables_inference():
    ratings = fr.simulate(persons=200, items=3).frame()
    ratings = ratings.with_columns(score=pl.when(item="2").then(pl.col("score").clip(1, 3)).otherwise("score"))
    assert fr.fit(ratings, method="em")._state.metadata.layout.item_max_categories.tolist() == [4, 2, 4]
    assert fr.fit(ratings, method="em", item_top="none")._state.metadata.layout.item_max_categories is None


def test_hrm_fits_small_data_without_items():
    person, rater = np.indices((6, 3)).reshape(2, -1)
    ratings = fr.Ratings.from_arrays(person=person, rater=rater, score=list("133112424214411323"))
    measures = fr.fit(ratings, "hrm", method="em").table("person")["measure"]
    assert measures.is_finite().all() and measures[2] > measures[1]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_worker_forked_after_fit_raises_input_error(long_frame):
    long_frame.write_csv("long.csv")
    fr.fit("long.csv", method="em")
    with multiprocessing.get_context("fork").Pool(1) as pool, pytest.raises(fr.InputError, match="spawn"):
        pool.apply_async(fr.fit, ["long.csv"]).get(60)


def test_version_option_prints_the_package_version(capsys):
    assert run_command(capsys, "--version")[:2] == (0, f"fastrater {fr.__version__}\n")
