"""The hierarchical rater model's tables, predictions and input validation."""

import numpy as np
import polars as pl
import pytest

import fastrater as fr
import hrm_reference as reference


@pytest.fixture(scope="module")
def ratings() -> fr.Ratings:
    return fr.simulate("hrm", persons=400, items=4, raters=4, person_sd=1.5, seed=3)


@pytest.fixture(scope="module")
def fit(ratings: fr.Ratings) -> fr.Fit:
    return fr.fit(ratings, "hrm", method="em")


def get_probabilities(table: pl.DataFrame) -> np.ndarray:
    """Return the columns p_<score> as [row, score]."""
    return table.select("^p_.*$").to_numpy()


def simulate_edge_case(case: str) -> fr.Ratings:
    frame = fr.simulate("hrm", persons=40, items=3, raters=4, categories=2 if case == "two scores" else 5).frame()
    if case == "no item":
        frame = frame.filter(item="1").drop("item")
    if case == "degenerate elements":  # an unused score, a perfect person, a rater with one rating, an unrated person
        frame = frame.with_columns(score=pl.when(person="1").then(5).otherwise(pl.col("score").replace(2, 1)))
        extra_rows = [("2", "1", "single", 3), ("absent", "1", "1", None)]
        frame = frame.vstack(pl.DataFrame(extra_rows, frame.schema, orient="row"))
    if case == "extra facet":
        return fr.read(frame.with_columns(day=pl.col("rater").cast(int) % 2), facet="day")
    return fr.read(frame)


def test_simulated_ratings_have_model_variance_given_ideal_category(ratings: fr.Ratings):
    codes = {name: facet.codes.astype(int) for name, facet in ratings.facets.items()}
    ideal = ratings.truth["ideal"][codes["person"] * 4 + codes["item"]]
    tables = reference.compute_rating_probabilities(ratings.truth, codes["item"], codes["rater"])
    probabilities = tables[np.arange(len(ratings)), ideal]
    expected_mean = probabilities @ np.arange(5)
    expected_variance = probabilities @ np.arange(5) ** 2 - expected_mean**2
    squared_residuals = (ratings.categories - expected_mean) ** 2
    assert squared_residuals.mean() == pytest.approx(expected_variance.mean(), rel=0.06)


def test_ideal_table_probabilities_are_calibrated(ratings: fr.Ratings, fit: fr.Fit):
    table = fit.table("ideal")
    assert table.columns[:5] == ["id", "n", "measure", "se", "ideal"]
    probabilities = get_probabilities(table)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-4)
    accuracy = np.mean(table["ideal"].cast(int).to_numpy() == ratings.truth["ideal"] + 1)
    assert accuracy > 0.8
    assert accuracy == pytest.approx(probabilities.max(axis=1).mean(), abs=0.025)


def test_prediction_for_rated_performance_uses_ideal_posterior(fit: fr.Fit):
    new_rows = fr.Ratings.from_arrays(person=["7", "unseen", "7"], item=["2", "2", "2"], rater=["3", "3", "unseen"])
    predictions = fit.predictions(new_rows)
    probabilities = get_probabilities(predictions)
    parameters = {name: estimate[..., 0] for name, estimate in fit._state.result.estimates.items()}
    (ideal_posterior,) = get_probabilities(fit.table("ideal").filter(pl.col("id") == "7:2"))
    (rater_table,) = reference.compute_rating_probabilities(parameters, [1], [2])
    np.testing.assert_allclose(probabilities[0], ideal_posterior @ rater_table, atol=0.002)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-5)
    assert probabilities[1].max() < probabilities[0].max()
    assert predictions["unseen"].to_list() == [False, True, True]


def test_score_reproduces_fitted_measures(ratings: fr.Ratings, fit: fr.Fit):
    scored = fit.score(ratings.subset(ratings.facets["person"].codes < 20))
    np.testing.assert_allclose(scored["measure"][:20], fit.table("person")["measure"][:20], atol=0.01)


def test_save_and_load_preserve_tables_and_predictions(ratings: fr.Ratings, fit: fr.Fit, tmp_path):
    fit.save(tmp_path / "fit.h5")
    loaded = fr.load(tmp_path / "fit.h5")
    assert all(loaded.table(name).equals(fit.table(name)) for name in fit.tables)
    np.testing.assert_array_equal(loaded.predict(ratings), fit.predict(ratings))


@pytest.mark.parametrize("method", ["em", "mcmc"])
@pytest.mark.parametrize("convention", ["default", "paper"])
@pytest.mark.parametrize("case", ["no item", "two scores", "degenerate elements", "extra facet"])
def test_fit_converges_on_edge_cases(method, convention, case):
    ratings = simulate_edge_case(case)
    fit = fr.fit(ratings, "hrm", method=method, convention=convention)
    assert fit.converged
    assert fit.table("ideal")["n"].sum() == ratings.account.used
    assert np.isfinite(fit.predict(ratings)).all()
    rated_persons = fit.table("person").filter(pl.col("n") > 0)
    assert np.corrcoef(rated_persons["measure"], rated_persons["observed_average"])[0, 1] > 0.8


def test_missing_rater_column_raises_input_error(ratings: fr.Ratings):
    with pytest.raises(fr.InputError, match="raters"):
        fr.fit(ratings.frame().drop("rater"), "hrm")


def test_jmle_raises_input_error(ratings: fr.Ratings):
    with pytest.raises(fr.InputError, match="jmle"):
        fr.fit(ratings, "hrm", method="jmle")


def test_rater_tables_exceeding_memory_raise_input_error(monkeypatch):
    monkeypatch.setattr("fastrater.ratings.limits.get_free_memory", lambda: 10**9)
    rows = np.arange(20_000)
    ratings = fr.Ratings.from_arrays(person=rows // 4, rater=rows % 10_000, score=rows % 101)
    with pytest.raises(fr.InputError, match="10,000 raters with 101 categories"):
        fr.fit(ratings, "hrm", method="em")
