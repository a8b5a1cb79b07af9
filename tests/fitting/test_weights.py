"""Rating weights, from the input column to the likelihood."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import fastrater as fr
from fastrater.fitting.options import choose_model
from fastrater.fitting.preparation import build_model_data
from fastrater.inference.marginal_map.likelihood import MarginalLikelihood
from fastrater.inference.settings import Settings
from fastrater.model.likelihood import compute_element_sums


@pytest.fixture(scope="module")
def weighted(simulate_ratings):
    frame, _ = simulate_ratings()
    return frame.with_columns(w=np.random.default_rng(1).integers(0, 4, len(frame)))


@pytest.mark.parametrize(
    ("model", "method", "tolerance"),
    [
        ("mfrm", "jmle", 1e-4),
        (fr.Model("person - item - rater", thresholds="rater"), "jmle", 1e-4),
        ("mfrm", "em", 0.01),
        ("mfrm", "mcmc", 0.04),
    ],
)
def test_integer_weight_equals_repeated_ratings(weighted, model, method, tolerance):
    repeated = weighted[np.arange(len(weighted)).repeat(weighted["w"])]
    actual = fr.fit(weighted, model, method=method, weight="w")
    expected = fr.fit(repeated, model, method=method)
    for name in ("person", "item", "rater", "thresholds"):
        columns = ["measure", "se"] + (["observed_average", "infit", "outfit"] if name == "rater" else [])
        assert_allclose(actual.table(name)[columns], expected.table(name)[columns], atol=tolerance)


@pytest.mark.parametrize("model", ["uto2016", "gmfrm", "steps-success"])
def test_weighted_likelihood_and_derivatives_match_repeated_ratings(weighted, model):
    sums = []
    for ratings in (fr.read(weighted, weight="w"), fr.read(weighted[np.arange(len(weighted)).repeat(weighted["w"])])):
        model_data = build_model_data(ratings, choose_model(model, ratings), Settings("em"), {})[1]
        values = model_data.parameterization.constrain(
            np.random.default_rng(0).normal(model_data.parameterization.prior.mean, 0.2)
        )
        likelihood = MarginalLikelihood(model_data)
        marginal = likelihood.evaluate_likelihood(values[model_data.layout.structural_slice], 1.0, select_rules=True)
        by_element = [
            sums_of_block
            for block in model_data.layout.blocks
            for sums_of_block in compute_element_sums(model_data, values, block)
        ]
        sums.append([*marginal, *likelihood.compute_information(2), *by_element])
    for actual, expected in zip(*sums, strict=True):
        assert_allclose(actual, expected, rtol=1e-4, atol=1e-3)


def test_weights_are_saved_and_used_in_scoring(weighted, tmp_path):
    ratings = fr.read(weighted.with_columns(pl.col("w") / 2), weight="w")
    fit = fr.fit(ratings, method="jmle", out=tmp_path)
    assert fr.load(tmp_path).table("rater").equals(fit.table("rater"))
    assert_allclose(fit.score(ratings)["measure", "se"], fit.table("person")["measure", "se"], atol=1e-4)
    assert ratings.account.left_out == {"weight 0": (weighted["w"] == 0).sum()}


def test_weights_stay_aligned_with_rows(weighted):
    ratings = fr.read(weighted, weight="w")
    arrays = fr.Ratings.from_arrays(**weighted.reverse().rename({"w": "weight"}).to_dict())
    assert ratings.store.compute_fingerprint() == arrays.store.compute_fingerprint()
    assert ratings.subset(np.arange(10, 90)).store.weights.sum() == weighted["w"][10:90].sum()


def test_wide_table_weight_applies_to_whole_row():
    wide = pl.DataFrame({"person": [1, 2], "w": ["0,5", "2"], "a": [0, 1], "b": [1, 1]})
    assert fr.read(wide, wide="item", weight="w").store.weights.tolist() == [0.5, 0.5, 2, 2]


@pytest.mark.parametrize("invalid_weight", ["-1", "", "heavy", "inf", "NaN", "1e9"])
def test_invalid_weight_raises_input_error_with_line_number(tmp_path, invalid_weight):
    (tmp_path / "r.csv").write_text(f"person,score,w\n1,0,1\n2,,\n3,1,{invalid_weight}\n")
    with pytest.raises(fr.InputError, match=r"weight .* line 4"):
        fr.read(tmp_path / "r.csv", weight="w")
