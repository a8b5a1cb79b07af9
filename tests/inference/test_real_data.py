"""Fits of public data, against published results, and of the edge cases that real data contain."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import logsumexp

import fastrater as fr
import reference

RATER_DATASETS = [
    "sirt_ratings1",
    "sirt_ratings3",
    "immer01a",
    "immer09_reviews",
    "immer11_mammograms",
    "insteval",
    "ptam3",
    "tam_cqc04",
]


def get_population_measures(fit):
    return dict(fit.table("population").select("id", "measure").iter_rows())


def test_lsat_matches_ltm(require_public_file):
    path = require_public_file("classic/lsat6.csv")
    fit = fr.fit(path, slope="1", flat_priors=True)
    population = get_population_measures(fit)
    difficulties = fit.table("item")["measure"] - population["person_mean"]
    assert_allclose(difficulties, [-3.6153, -1.3224, -0.3176, -1.7301, -2.7802], atol=0.02)
    assert population["slope"] == pytest.approx(0.7551, abs=0.02)
    assert fit.log_likelihood == pytest.approx(-2466.938, abs=0.1)
    rasch_fit = fr.fit(path, "rasch", flat_priors=True)
    assert get_population_measures(rasch_fit)["person_sd"] == pytest.approx(0.7551, abs=0.02)


def test_science_matches_mirt(require_public_file):
    """mirt's slope of 2.204 for Future is not the maximum. With it fixed, BFGS reproduces mirt's other slopes."""
    path = require_public_file("classic/mirt_science.csv")
    published_slopes = np.array([0.865, 0.841, 2.204, 0.724])
    items = ["Comfort", "Work", "Future", "Benefit"]
    future_index = items.index("Future")
    other_published_slopes = np.delete(published_slopes, future_index)
    categories = pl.read_csv(path).pivot("item", index="person", values="score").select(items).to_numpy() - 1
    nodes = np.linspace(-6, 6, 61)

    def compute_loss(parameters):
        logits = parameters[:4, None, None] * (nodes[:, None] - parameters[4:].reshape(4, 1, 3))
        log_likelihoods = reference.compute_log_probabilities("adjacent", logits)[range(4), :, categories].sum(axis=1)
        return -logsumexp(log_likelihoods - nodes**2 / 2 - logsumexp(-(nodes**2) / 2), axis=1).sum()

    def compute_constrained_loss(parameters):
        return compute_loss(np.insert(parameters, future_index, published_slopes[future_index]))

    optimum = minimize(compute_loss, np.r_[np.ones(4), np.zeros(12)])
    constrained_optimum = minimize(compute_constrained_loss, np.delete(optimum.x, future_index))
    assert_allclose(constrained_optimum.x[:3], other_published_slopes, atol=0.001)
    assert optimum.fun < constrained_optimum.fun

    fit = fr.fit(path, "gpcm", flat_priors=True)
    slopes = np.array([fit.table("item").filter(id=item)["slope"].item() for item in items])
    assert_allclose(slopes, optimum.x[:4], atol=0.003)
    assert_allclose(np.delete(slopes, future_index), other_published_slopes, atol=0.02)
    assert fit.log_likelihood == pytest.approx(-1612.683, abs=0.1)


@pytest.mark.parametrize("dataset", RATER_DATASETS)
def test_em_converges_in_every_rater_model(require_public_file, dataset):
    ratings = fr.read(require_public_file(f"raters/{dataset}.csv"))
    assert [model for model in reference.RATER_MODELS if not fr.fit(ratings, model, method="em").converged] == []


@pytest.mark.parametrize("model", reference.RATER_MODELS)
def test_em_matches_mcmc_on_essay_ratings(require_public_file, model):
    path = require_public_file("raters/sirt_ratings1.csv")
    mcmc_fit = fr.fit(path, model, method="mcmc")
    em_fit = fr.fit(path, model, method="em")
    assert mcmc_fit.converged
    assert np.corrcoef(mcmc_fit.table("person")["measure"], em_fit.table("person")["measure"])[0, 1] > 0.99
    assert_allclose(em_fit.table("rater")["se"], mcmc_fit.table("rater")["se"], rtol=0.25)


@pytest.mark.parametrize("dataset", ["ptam3", "sirt_ratings3"])
def test_item_scale_lengths_are_inferred(require_public_file, dataset):
    ratings = fr.read(require_public_file(f"raters/{dataset}.csv"))
    max_scores = dict(ratings.frame().group_by("item").agg(pl.col("score").max()).iter_rows())
    fit = fr.fit(ratings, "pcm", method="em")
    assert dict(fit.table("thresholds").group_by("group").len().iter_rows()) == max_scores


@pytest.fixture(scope="module")
def edge_case_ratings():
    """Two scale lengths, an unused score, a rater with one rating, a rater with one score, and two extreme persons."""
    score = pl.col("score")
    frame = fr.simulate(persons=80, items=4, raters=3, categories=6, seed=3).frame()
    frame = frame.with_columns(score=pl.when(score == 2).then(1).otherwise(score))
    frame = frame.with_columns(score=pl.when(person="1").then(6).when(person="2").then(1).otherwise(score))
    additional_rows = [("3", "1", "once", 4), *((str(person), "2", "flat", 3) for person in range(10, 20))]
    frame = pl.concat([frame, pl.DataFrame(additional_rows, frame.schema, orient="row")])
    return fr.read(frame.with_columns(score=pl.when(item="4").then(score.clip(1, 4)).otherwise(score)))


@pytest.mark.parametrize("method", ["em", "mcmc"])
@pytest.mark.parametrize("model", [model for model in reference.MODELS if model != "rasch"])
def test_fit_converges_on_edge_cases(edge_case_ratings, model, method):
    fit = fr.fit(edge_case_ratings, model, method=method)
    assert fit.converged
    assert fit._state.metadata.layout.item_max_categories.tolist() == [5, 5, 5, 3]
    for table_name in fit.tables:
        assert np.isfinite(fit.table(table_name).select("measure", "se").to_numpy()).all()
    measures = fit.table("person")["measure"]
    assert (measures.arg_max(), measures.arg_min()) == (0, 1)
    predictions = fit.predictions(edge_case_ratings).filter(edge_case_ratings.frame()["item"] == "4")
    assert predictions["p_5"].sum() == 0
    assert predictions["p_2"].mean() < 0.02


@pytest.mark.parametrize("method", ["em", "mcmc"])
def test_fit_converges_with_100_categories(method):
    rng = np.random.default_rng(0)
    persons, raters = np.divmod(np.arange(600), 4)
    abilities = rng.standard_normal(150)
    scores = np.clip(np.rint(50 + 15 * abilities[persons] - 4 * (raters - 1.5) + 7 * rng.standard_normal(600)), 0, 99)
    fit = fr.fit(fr.Ratings.from_arrays(person=persons, rater=raters, score=scores, scale="0-99"), method=method)
    assert fit.converged
    assert np.corrcoef(fit.table("person")["measure"], abilities)[0, 1] > 0.95
    assert fit.table("rater")["measure"].is_sorted()
