"""The public interface of the predictors' fits: prediction, scoring, storage and evaluation."""

import subprocess
import sys

import numpy as np
import polars as pl
import pytest

import fastrater as fr
from fastrater.storage.chains import ChainFile

parametrize_fits = pytest.mark.parametrize(
    ("model", "method"),
    [
        *((model, "em") for model in ("rasch-svd", "svd", "knn", "knn-person")),
        *((model, "mcmc") for model in ("rasch-svd", "svd", "boltzmann")),
    ],
)


def run_command(*arguments):
    process = subprocess.run([sys.executable, "-m", "fastrater", *map(str, arguments)], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


def get_probabilities(predictions):
    return predictions.select(pl.col("^p_.*$")).to_numpy()


def compute_rms(values):
    return np.sqrt(np.mean(values**2))


@parametrize_fits
def test_predictor_has_lower_rmse_than_andrich_and_similar_measures(movie_data, get_fit, model, method):
    _, held_out, true_means = movie_data
    fit = get_fit(model, method)
    baseline = get_fit("andrich")
    max_ratio = {"svd": 0.6, "rasch-svd": 0.6, "boltzmann": 0.95}.get(model, 0.8)
    baseline_rmse = compute_rms(baseline.predict(held_out) - true_means)
    assert compute_rms(fit.predict(held_out) - true_means) < max_ratio * baseline_rmse
    for facet in ("person", "item"):
        assert np.corrcoef(fit.table(facet)["measure"], baseline.table(facet)["measure"])[0, 1] > 0.95


@pytest.mark.parametrize("method", ["em", "mcmc"])
def test_probabilities_are_calibrated(movie_data, get_fit, method):
    probabilities = get_probabilities(get_fit("rasch-svd", method).predictions(movie_data.held_out))
    is_observed = movie_data.held_out.categories[:, None] == np.arange(5)
    bin_indices = np.digitize(probabilities, [0.05, 0.2, 0.5])
    for bin_index in range(4):
        bin_probabilities = probabilities[bin_indices == bin_index]
        count_sd = np.sqrt((bin_probabilities * (1 - bin_probabilities)).sum())
        assert abs(is_observed[bin_indices == bin_index].sum() - bin_probabilities.sum()) < 3.5 * count_sd


@parametrize_fits
def test_fit_round_trips_through_file(movie_data, get_fit, model, method, tmp_path):
    fit = get_fit(model, method)
    fit.save(tmp_path / "fit.h5")
    loaded = fr.load(tmp_path / "fit.h5")
    assert loaded.predictions(movie_data.held_out).equals(fit.predictions(movie_data.held_out))
    assert loaded.score(movie_data.held_out).equals(fit.score(movie_data.held_out))
    assert all(loaded.table(name).equals(fit.table(name)) for name in fit.tables)
    assert str(loaded) == str(fit)


@parametrize_fits
def test_predict_and_score_are_independent_of_batch(movie_data, get_fit, model, method):
    training, held_out, _ = movie_data
    fit = get_fit(model, method)
    np.testing.assert_allclose(fit.predict(held_out.subset(np.array([17]))), fit.predict(held_out)[17], atol=1e-6)

    batch_scores = fit.score(training)
    single_scores = fit.score(fr.read(training.frame().filter(person="12"), scale="0-4"))
    for column in ("measure", "se"):
        assert single_scores[column][0] == pytest.approx(batch_scores.filter(id="12")[column][0], abs=1e-5)
    z_scores = (batch_scores["measure"] - fit.table("person")["measure"]) / batch_scores["se"]
    assert z_scores.abs().median() < (0.1 if method == "em" else 0.6)


@parametrize_fits
def test_unseen_ids_are_flagged_and_have_larger_variance(get_fit, model, method):
    fit = get_fit(model, method)
    predictions = fit.predictions(
        fr.Ratings.from_arrays(person=["1", "1", "2", "new", "new"], item=["1", "new", "1", "1", "new"])
    )
    assert predictions["unseen"].to_list() == [False, True, False, True, True]

    probabilities = get_probabilities(predictions)
    training_categories = fit._state.training_data.store.columns["category"]
    assert predictions["expected"][4] == pytest.approx(training_categories.mean(), abs=0.1)
    variances = probabilities @ np.arange(5) ** 2 - predictions["expected"].to_numpy() ** 2
    assert variances[4] > variances[[0, 2]].max()
    if model != "svd":  # its probabilities are always a discretized normal distribution
        proportions = np.bincount(training_categories) / len(training_categories)
        np.testing.assert_allclose(probabilities[4], proportions, atol=0.04)


def test_predict_warns_if_most_ids_are_unseen(get_fit, capsys):
    get_fit("rasch-svd").predict(fr.Ratings.from_arrays(person=["p1", "p2", "3"], item=["1", "1", "1"]))
    assert "Most rows (67%) have a person" in capsys.readouterr().err


def test_low_rank_term_has_mean_and_variance_of_draws(movie_data, get_fit):
    fit = get_fit("rasch-svd", "mcmc")
    codes = {name: facet.codes[:50].astype(np.int32) for name, facet in movie_data.held_out.facets.items()}

    def read_draws(facet, name):
        return fit.draws(f"{facet}_{name}")[:, :, codes[facet]]

    products = (read_draws("person", "factors") * read_draws("item", "factors")).sum(axis=-1)
    terms = products - read_draws("person", "offset") - read_draws("item", "offset")
    expected = [terms.mean(axis=(0, 1)), terms.var(axis=(0, 1))]
    np.testing.assert_allclose(fit._state.distribution.location_offset(codes), expected, atol=1e-4)


@pytest.mark.parametrize("model", ["rasch-svd", "boltzmann"])
def test_resumed_fit_matches_uninterrupted_fit(movie_data, get_fit, model, tmp_path, monkeypatch):
    training, held_out, _ = movie_data
    commit = ChainFile.commit

    def commit_or_interrupt(chain_file, *arguments):
        if chain_file.sweep_count > 25:
            raise KeyboardInterrupt
        commit(chain_file, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("fastrater.inference.sampling._VALUES_PER_BATCH", 1)
        patch.setattr(ChainFile, "commit", commit_or_interrupt)
        fr.fit(training, model, method="mcmc", draws=40, out=tmp_path)
    resumed = fr.resume(tmp_path, training)
    expected = get_fit(model, "mcmc")
    np.testing.assert_array_equal(resumed.draws("prediction"), expected.draws("prediction"))
    np.testing.assert_array_equal(resumed.predict(held_out), expected.predict(held_out))


def test_top_returns_unrated_items_with_highest_predictions(movie_data, get_fit):
    fit = get_fit("rasch-svd")
    rated_items = movie_data.training.frame().filter(person="5")["item"].to_list()
    unrated_items = [str(item) for item in range(80) if str(item) not in rated_items]
    predictions = fit.predict(fr.Ratings.from_arrays(person=["5"] * len(unrated_items), item=unrated_items))
    expected_items = [unrated_items[index] for index in np.argsort(-predictions)[:4]]

    table = fit.top([5, "unknown"], 4)
    assert table.filter(person="5")["item"].to_list() == expected_items
    assert table["unseen"].to_list() == [False] * 4 + [True] * 4
    assert len(fit.top(5, 1000)) == len(unrated_items)
    assert len(fit.top(5, 1000, include_rated=True)) == 80


def test_evaluate_on_test_set_matches_numpy_reference(movie_data, get_fit):
    training, held_out, _ = movie_data
    table = fr.evaluate(training, "rasch-svd", test=held_out)
    assert table["model"].to_list() == ["mean", "andrich", "rasch-svd"]
    assert table["rmse"][0] == pytest.approx(compute_rms(held_out.categories - training.categories.mean()), abs=1e-5)
    for row in table[1:].iter_rows(named=True):
        predictions = get_fit(row["model"]).predictions(held_out)
        errors = predictions["expected"].to_numpy() - held_out.categories
        observed_probabilities = get_probabilities(predictions)[range(len(held_out)), held_out.categories]
        expected = (compute_rms(errors), np.abs(errors).mean(), -np.log(observed_probabilities).mean())
        assert (row["rmse"], row["mae"], row["log_loss"]) == pytest.approx(expected, abs=1e-5)
    assert table["gain"][2] == pytest.approx(table["rmse"][1] - table["rmse"][2], abs=1e-5)


def test_evaluate_splits_depend_on_seed_but_not_row_order(movie_data):
    training = movie_data.training
    table = fr.evaluate(training, "svd", seed=4)
    assert table["n"][0] == round(len(training) / 10)
    assert table.equals(fr.evaluate(training.subset(np.arange(len(training))[::-1]), "svd", seed=4))
    assert not table.equals(fr.evaluate(training, "svd", seed=5))
    assert fr.evaluate(training, "svd", folds=3)["n"].to_list() == [len(training)] * 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"share": 1.0}, "^share=1.0 must hold out"),
        ({"folds": 1}, "^folds must be"),
        ({"share": 0.2, "folds": 3}, "share and folds each select"),
        ({"models": "knn", "rank": 2}, "^rank=2 applies only to low-rank"),
    ],
)
def test_invalid_evaluate_option_raises_input_error(movie_data, options, message):
    with pytest.raises(fr.InputError, match=message):
        fr.evaluate(movie_data.training, **options)


def write_netflix_file(path, frame, row_format):
    lines = []
    for movie in frame.partition_by("item", maintain_order=True):
        lines.append(f"{movie['item'][0]}:")
        lines.extend(row_format.format(**row) for row in movie.iter_rows(named=True))
    path.write_text("".join(f"{line}\n" for line in lines))


def test_commands_produce_submission_from_netflix_files(movie_data, tmp_path):
    training, held_out = (
        ratings.frame().with_columns(pl.all().cast(int) + 1).sort("item")
        for ratings in (movie_data.training, movie_data.held_out)
    )
    probe_path = tmp_path / "probe.txt"
    qualifying_path = tmp_path / "qualifying.txt"
    submission_path = tmp_path / "submission.txt"
    fit_directory = tmp_path / "fit"
    all_ratings = pl.concat([training, held_out]).sort("item")
    write_netflix_file(tmp_path / "combined_data_1.txt", all_ratings, "{person},{score},2005-09-06")
    write_netflix_file(probe_path, held_out, "{person}")
    write_netflix_file(qualifying_path, held_out, "{person},2005-12-19")

    run_command("fit", tmp_path, "--probe", probe_path, "--model", "rasch-svd", "--rank", 8, "--out", fit_directory)
    run_command("predict", fit_directory, qualifying_path, "--submission", "--out", submission_path)
    lines = submission_path.read_text().split()
    expected_headers = [line if ":" in line else "" for line in qualifying_path.read_text().split()]
    assert [line if ":" in line else "" for line in lines] == expected_headers

    errors = np.array([float(line) for line in lines if ":" not in line]) - held_out["score"].to_numpy()
    evaluation_output = run_command("evaluate", tmp_path, "--probe", probe_path, "--rank", 8)
    assert f"{compute_rms(errors):.4f}" in evaluation_output.splitlines()[-1]
    assert len(run_command("top", fit_directory, "--person", 7, "--n", 3).splitlines()) == 4


def test_low_rank_models_have_lower_rmse_than_andrich_on_insteval(require_public_file):
    table = fr.evaluate(require_public_file("raters/insteval.csv"), "rasch-svd,svd")[2:]
    assert (table["gain"] > table["gain_se"]).all()


@pytest.mark.parametrize("category_count", [2, 4])
def test_boltzmann_recovers_simulated_rater_measures(category_count):
    ratings = fr.simulate("boltzmann", persons=100, items=10, raters=6, categories=category_count, design="judge-pair")
    raters = fr.fit(ratings, "boltzmann", draws=40).table("rater")
    assert ((raters["measure"].to_numpy() - ratings.truth["rater"]) / raters["se"]).abs().max() < 3.5


@pytest.mark.parametrize("model", ["rasch-svd", "svd", "boltzmann"])
@pytest.mark.parametrize("design", [(1, 5, 5), (5, 1, 1), (6, 4, 4), (300, 200, 1)])
def test_mcmc_estimates_are_finite_with_few_ratings(simulate_low_rank, model, design):
    ratings, _ = simulate_low_rank(*design, seed=1)
    fit = fr.fit(ratings, model, method="mcmc", draws=8)
    assert np.isfinite(fit.predict(ratings)).all()
    assert fit.table("person")["measure"].abs().max() < 30


def test_boltzmann_gain_proposals_are_accepted():
    fit = fr.fit(fr.simulate("boltzmann", persons=300, items=60, raters=0), "boltzmann", draws=60)
    acceptance_rates = (np.diff(fit.draws("gains")[..., 0]) != 0).mean(axis=1)
    assert (acceptance_rates > 0.3).all()
