"""`compare`: its choice of models and criterion, its ranking, and its output."""

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

import fastrater as fr
from fastrater.cli import app
from fastrater.comparison.candidates import select_candidates

SHORT_CHAINS = {"chains": 2, "draws": 250}


def shorten_first_item_scale(frame):
    return frame.with_columns(score=pl.when(item="1").then(pl.col("score").clip(None, 4)).otherwise("score"))


@pytest.mark.parametrize(
    ("bias", "expected_model", "expected_effect"),
    [
        ("A", "gmfrm", "raters differ in consistency"),
        ("C", "gmfrm", "raters differ in their use of the scale"),
        ("E", "patz1999", "severity changes from item to item"),
    ],
)
def test_compare_identifies_simulated_rater_effect(bias, expected_model, expected_effect):
    comparison = fr.compare(fr.simulate(bias=bias, seed=1), "mfrm,patz1999,gmfrm", **SHORT_CHAINS)
    assert comparison.best == expected_model
    assert expected_effect in comparison.verdict


def test_compare_reports_no_rater_effect_for_mfrm_data():
    comparison = fr.compare(fr.simulate(seed=1), ["mfrm", "gmfrm"], **SHORT_CHAINS)
    assert "Nothing here shows" in comparison.verdict
    assert "suggests" not in comparison.verdict


def test_loo_matches_cross_validation_for_mfrm_and_hrm():
    """With ten raters per performance, holding out a tenth of the ratings loses little information."""
    ratings = fr.simulate("hrm", persons=60, items=4, raters=10, seed=2)
    loo = fr.compare(ratings, "mfrm,hrm", **SHORT_CHAINS)
    held_out = fr.compare(ratings, "mfrm,hrm", criterion="held-out")
    assert loo.best == held_out.best == "hrm"
    assert held_out._rating_count == len(ratings)
    np.testing.assert_allclose(held_out["elpd"], loo["elpd"], rtol=0.025)


def test_compare_evaluates_one_fold_of_large_data():
    comparison = fr.compare(fr.simulate("gpcm", persons=6000, items=10), "andrich,gpcm")
    assert (comparison._criterion, comparison._rating_count, comparison.best) == ("held-out", 6000, "gpcm")
    assert comparison["log_loss"][0] == pytest.approx(-comparison["elpd"][0] / 6000, abs=1e-5)


@pytest.mark.parametrize("criterion", ["loo", "held-out"])
def test_compare_is_independent_of_thread_count_and_row_order(criterion):
    ratings = fr.simulate(persons=30, items=3)
    shuffled_ratings = ratings.subset(np.random.default_rng(0).permutation(len(ratings)))
    options = {"criterion": criterion, "chains": 1, "draws": 100}
    expected = fr.compare(ratings, "mfrm,hrm", threads=1, **options)
    assert fr.compare(shuffled_ratings, "mfrm,hrm", **options).table.equals(expected.table)


def test_paper_criteria_are_on_log_likelihood_scale():
    row = fr.compare(fr.simulate(persons=30), "mfrm", convention="paper", **SHORT_CHAINS).table.row(0, named=True)
    assert row["aic"] == pytest.approx(row["log_likelihood"] - 42)
    assert row["bic"] == pytest.approx(row["log_likelihood"] - 21 * np.log(30))
    assert row["elpd"] == row["waic"] < row["log_marginal"] < row["log_likelihood"]


@pytest.mark.parametrize(
    ("design", "dropped_columns", "expected_names"),
    [
        ({}, [], "mfrm patz1999 ueno2008 uto2016 hrm gmfrm full"),
        ({"items": 1}, ["item"], "mfrm ueno2008 uto2016 hrm gmfrm"),
        ({"raters": 0}, [], "andrich pcm person-style gpcm grm"),
        ({"raters": 0, "categories": 2}, [], "rasch gpcm"),
    ],
)
def test_default_candidates_depend_on_facets(design, dropped_columns, expected_names):
    ratings = fr.read(fr.simulate(**design).frame().drop(dropped_columns))
    assert [model.name for model in select_candidates(ratings, None, "default")] == expected_names.split()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"models": "mfrm,nothing"}, "nothing"),
        ({"models": "mfrm,mfrm"}, "twice"),
        ({"models": ","}, "no model"),
        ({"criterion": "aic"}, "Choose from"),
        ({"criterion": "loo", "method": "em"}, 'needs method="mcmc"'),
        ({"criterion": "loo", "models": "mfrm,rasch-svd"}, "rasch-svd lacks"),
    ],
)
def test_invalid_compare_option_raises_input_error(options, message):
    with pytest.raises(fr.InputError, match=message):
        fr.compare(fr.simulate(persons=10), **options)


@pytest.mark.parametrize("name", ["compare", "evaluate"])
def test_misspelled_keyword_raises_type_error(name):
    with pytest.raises(TypeError, match=rf"{name}\(\) got an unexpected keyword argument 'methd'"):
        getattr(fr, name)(fr.simulate(persons=10), methd="em")


def test_compare_command_writes_table_and_overwrites_only_comparisons(tmp_path):
    table_path = tmp_path / "comparison.csv"
    fr.simulate(persons=40).frame().write_csv(tmp_path / "ratings.csv")
    command = ["compare", str(tmp_path / "ratings.csv"), "--models", "uto2016,mfrm", "--out", str(tmp_path)]
    result = CliRunner().invoke(app, command)
    table = pl.read_csv(table_path)
    assert result.exit_code == 0
    assert f"{table['model'][0]} predicts these ratings best" in result.stdout
    assert table.columns[0] == "model"
    assert table["elpd"].is_sorted(descending=True)
    assert CliRunner().invoke(app, [*command, "--draws", "20"]).exit_code == 3

    table_path.write_text("unrelated\n")
    assert isinstance(CliRunner().invoke(app, command).exception, fr.InputError)
    assert table_path.read_text() == "unrelated\n"


@pytest.mark.parametrize("criterion", ["loo", "held-out"])
def test_compare_passes_item_top_and_rank_to_fits(criterion):
    frame = shorten_first_item_scale(fr.simulate("andrich", persons=30, items=3).frame())
    for item_top, expected_max_categories in [("1=4", [3, 4, 4]), ("none", None)]:
        comparison = fr.compare(frame, "andrich", criterion=criterion, item_top=item_top, chains=1, draws=50)
        layout = comparison.fits["andrich"]._state.metadata.layout
        np.testing.assert_array_equal(layout.item_max_categories, expected_max_categories)
    assert fr.compare(frame, "andrich,rasch-svd", rank=2).fits["rasch-svd"].model.rank == 2


def test_evaluate_matches_compare_on_same_folds():
    frame = shorten_first_item_scale(fr.simulate("pcm", persons=40, items=4).frame())
    columns = ["model", "log_loss", "rmse"]
    log_losses = {}
    for item_top in ("1=4", "none"):
        options = {"method": "em", "item_top": item_top, "seed": 3}
        evaluation_table = fr.evaluate(frame, "pcm", folds=10, **options).select(columns)[1:]
        comparison_table = fr.compare(frame, "andrich,pcm", **options).table.select(columns)
        assert evaluation_table.equals(comparison_table.sort("model"))
        log_losses[item_top] = comparison_table["log_loss"][0]
    assert log_losses["1=4"] < log_losses["none"]
