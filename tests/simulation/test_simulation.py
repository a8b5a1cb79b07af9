"""Test rating designs, contamination rules, parameter recovery and the judge-pair experiment."""

import math

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import fastrater as fr
from fastrater.cli import app
from fastrater.simulation.designs import DESIGNS, generate_design


def run_command(command_line):
    result = CliRunner().invoke(app, command_line.split())
    assert result.exit_code == 0, result.output
    return result.stdout


def compute_mean_posterior_variance(ratings):
    return (fr.fit(ratings, method="em").table("person")["se"] ** 2).mean()


@settings(max_examples=60)
@given(st.sampled_from(DESIGNS[1:]), st.integers(1, 30), st.integers(1, 20), st.integers(2, 20), st.data())
def test_sparse_designs_assign_distinct_raters(design, person_count, item_count, rater_count, data):
    panel_size = data.draw(st.integers(1, rater_count))
    items_per_person = data.draw(st.integers(1, item_count))
    rng = np.random.default_rng(0)
    columns = generate_design(design, person_count, item_count, rater_count, panel_size, items_per_person, rng)
    frame = pl.DataFrame(columns)
    assert not frame.is_duplicated().any()
    assert frame["item"].is_between(1, item_count).all()
    assert frame["rater"].is_between(1, rater_count).all()
    performances = frame.group_by("person", "item").len()
    is_linking_person = (performances["person"] <= math.ceil(person_count / 10)) & (design == "linked")
    assert len(performances) == person_count * items_per_person
    assert (performances["len"] == np.where(is_linking_person, rater_count, panel_size)).all()


def test_judge_pair_design_assigns_raters_uniformly():
    columns = generate_design("judge-pair", 10_000, 2, 20, 3, None, np.random.default_rng(0))
    np.testing.assert_allclose(np.bincount(columns["rater"])[1:], 3000, atol=4 * 3000**0.5)


@pytest.mark.parametrize(("rule", "axes"), [("A", (0, 1)), ("B", (0, 2)), ("C", (0, 1)), ("D", (0, 2)), ("E", (0,))])
def test_contamination_rule_changes_expected_proportion(rule, axes):
    original = fr.simulate(persons=400).categories.reshape(400, 5, 5)  # [person, item, rater]
    contaminated = fr.simulate(persons=400, bias=rule).categories.reshape(400, 5, 5)
    is_changed = original != contaminated
    proportions = is_changed.mean(axis=axes)
    assert np.mean(proportions > 0) == pytest.approx(0.6)
    assert proportions.max() <= 0.7
    if rule in "AB":  # the random score equals the original with probability 0.2
        np.testing.assert_allclose(proportions[proportions > 0], 0.7 * 0.8, atol=0.03)
    if rule in "CD":
        assert len(np.unique(contaminated[is_changed])) == 2
    if rule == "E":
        assert len(np.unique(np.sign(contaminated.astype(int) - original)[is_changed])) == 1


def test_recovery_error_matches_standard_errors():
    metrics = fr.recover(persons=80, replications=25).filter(quantity="person").row(0, named=True)
    mean_standard_error = fr.fit(fr.simulate(persons=80), method="em").table("person")["se"].mean()
    assert metrics["rmse"] == pytest.approx(mean_standard_error, rel=0.1)
    assert metrics["mae"] == pytest.approx(metrics["rmse"] * np.sqrt(2 / np.pi), rel=0.05)
    assert abs(metrics["bias"]) < 3 * metrics["bias_se"]
    assert abs(metrics["coverage"] - 0.95) < 0.02


def test_recovery_by_another_model_reports_only_equated_abilities():
    assert fr.recover(fitted="gmfrm", replications=2)["quantity"].to_list() == ["person_equated"]


def test_judge_pairs_rmse_matches_change_in_posterior_variance():
    """Posterior means are a martingale, so the variance of their change is the decrease in posterior variance."""
    complete = fr.simulate(persons=400, raters=6)
    paired = fr.simulate(persons=400, raters=6, design="judge-pair")
    variance_decrease = compute_mean_posterior_variance(paired) - compute_mean_posterior_variance(complete)
    rmse = {panel: fr.judge_pairs(complete, "mfrm", panel=panel, replications=5)["rmse"][0] for panel in (2, 4)}
    assert rmse[2] == pytest.approx(variance_decrease**0.5, rel=0.1)
    assert rmse[4] < 0.6 * rmse[2]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fr.simulate(panel=2), "panel=2, choose another design"),
        (lambda: fr.simulate(design="judge-pair", panel=6), "^panel must"),
        (lambda: fr.simulate(items_each=6), "^items_each must"),
        (lambda: fr.simulate(bias="G"), "^bias cannot"),
        (lambda: fr.simulate("pcm", bias="A"), 'bias="A" needs raters'),
        (lambda: fr.recover(replications=1), "^replications must"),
        (lambda: fr.judge_pairs(fr.simulate(design="judge-pair")), "panel=2 would drop nothing"),
        (lambda: fr.judge_pairs(fr.simulate("pcm")), "have none"),
    ],
)
def test_invalid_design_raises_input_error(call, message):
    with pytest.raises(fr.InputError, match=message):
        call()


def test_judge_pairs_rejects_misspelt_keyword():
    with pytest.raises(TypeError, match=r"judge_pairs\(\).*'panle'.*'panel'"):
        fr.judge_pairs(fr.simulate(persons=2), panle=3)


def test_commands_forward_their_options(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_command("simulate --out no_raters.csv --raters 0 --persons 7")
    assert pl.read_csv("no_raters.csv").shape == (35, 3)
    run_command("simulate --out rotating.csv --design rotating --panel 3 --bias F --seed 4")
    expected = fr.simulate(design="rotating", panel=3, bias="F", seed=4)
    assert pl.read_csv("rotating.csv")["score"].equals(expected.frame()["score"])
    assert "relative_rmse" in run_command("judge-pairs rotating.csv --models mfrm --replications 2")
    run_command("recover --replications 2 --persons 20 --out table.csv")
    assert pl.read_csv("table.csv")["replications"].unique().to_list() == [2]


@pytest.mark.parametrize("options", [{"model": "rasch"}, {"model": "grouped", "categories": 255}, {"bias": "F"}])
def test_integer_frame_writes_same_csv_as_frame(options):
    simulation = fr.simulate(persons=12, **options)
    assert simulation.to_integer_frame().write_csv() == simulation.frame().write_csv()
