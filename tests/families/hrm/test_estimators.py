"""Calibration, coverage and convergence of the hierarchical rater model's estimators."""

from collections import defaultdict

import numpy as np
import pytest

import fastrater as fr
import hrm_reference as reference
from fastrater.families.hrm.sampler import HrmSampler
from fastrater.fitting.options import choose_model
from fastrater.inference.convergence import summarize_draws
from fastrater.inference.settings import Settings
from fastrater.model.data import ModelData
from fastrater.model.terms import build_model_terms
from fastrater.model.transforms import compute_identified_parameters

WARMUP_SWEEP_COUNT = 100
DRAW_COUNT = 30
THINNING_INTERVAL = 10


@pytest.mark.parametrize(("convention", "shares_directions"), [("default", False), ("paper", False), ("default", True)])
def test_sampler_passes_simulation_based_calibration(convention, shares_directions, monkeypatch):
    """The rank of a prior draw among the posterior draws is uniform: test its first two moments."""
    if shares_directions:  # use the mass matrix of large data, with one direction per slot of a block
        monkeypatch.setattr("fastrater.families.hrm.collapsed._DIRECTION_COUNT_RANGE", (0, 0))
    rng = np.random.default_rng(0)
    design = fr.simulate("hrm", persons=10, items=2, raters=3, categories=4)
    terms = build_model_terms(choose_model("hrm", design), convention, 3)
    design_data = ModelData.build("adjacent", terms, design.store, None)
    prior = design_data.parameterization.prior
    sweeps = range(WARMUP_SWEEP_COUNT + DRAW_COUNT * THINNING_INTERVAL)

    moment_errors = defaultdict(list)
    for seed in range(200):
        log_sd = prior.log_sd + rng.standard_normal(len(terms)) * [term.is_sd_estimated for term in terms]
        truth = compute_identified_parameters(
            design_data.layout, design_data.parameterization.constrain(prior.sample_parameters(log_sd, rng)), log_sd
        )
        categories = reference.sample_ratings(truth, design.store.columns, rng).astype(np.uint8)
        model_data = ModelData.build("adjacent", terms, design.store.with_columns({"category": categories}), None)
        sampler = HrmSampler(model_data, Settings("mcmc", convention, seed, 1, WARMUP_SWEEP_COUNT))
        draws = sampler.advance_chain(0, sampler.build_initial_states()[0], sweeps, THINNING_INTERVAL, 1)
        for name, true_value in truth.items():
            rank = (draws[name] < true_value).sum(axis=0) + rng.random(true_value.shape)
            scaled_rank = 2 * rank / (DRAW_COUNT + 1) - 1  # uniform on (-1, 1)
            moment_errors[name].append([scaled_rank.mean(), np.mean(scaled_rank**2) - 1 / 3])

    z_scores = {
        name: np.abs(np.mean(errors, axis=0) / np.std(errors, axis=0)).max() * len(errors) ** 0.5
        for name, errors in moment_errors.items()
    }
    assert max(z_scores.values()) < 3.5, z_scores


EM_UNDERCOVERS = pytest.mark.xfail(
    reason="On small sparse data em's 95% intervals cover 89% of rater biases and 91% of rater SDs (docs/models.md).",
    raises=AssertionError,
    strict=True,
)


@pytest.mark.parametrize(
    ("method", "design", "person_count", "rater_count"),
    [
        ("mcmc", "complete", 60, 6),
        ("mcmc", "judge-pair", 60, 6),
        ("em", "complete", 60, 6),
        pytest.param("em", "judge-pair", 60, 6, marks=EM_UNDERCOVERS),
        ("em", "complete", 300, 12),
        ("em", "judge-pair", 300, 12),
    ],
)
def test_intervals_have_nominal_coverage(method, design, person_count, rater_count):
    options = {"chains": 1, "draws": 300} if method == "mcmc" else {}
    proportions = {"person": [], "rater": [], "rater_spread": [], "item_thresholds": []}
    for seed in range(100 if method == "em" else 50):
        ratings = fr.simulate(
            "hrm", persons=person_count, items=4, raters=rater_count, design=design, person_sd=1.5, seed=seed
        )
        fit = fr.fit(ratings, "hrm", method=method, **options)
        for name in proportions:
            lower = fit._state.result.estimates[name][..., 2]
            upper = fit._state.result.estimates[name][..., 3]
            proportions[name].append(np.mean((lower < ratings.truth[name]) & (ratings.truth[name] < upper)))
    coverage = {name: np.mean(replications) for name, replications in proportions.items()}
    assert all(0.92 <= proportion <= 0.98 for proportion in coverage.values()), coverage


@pytest.mark.parametrize("method", ["em", "mcmc"])
def test_fit_recovers_common_rater_bias_of_one_category(method):
    design = fr.simulate("hrm", persons=150, items=4, raters=3, person_sd=2, seed=2)
    truth = design.truth | {"rater": np.array([0.9, 1.1, 1.0]), "rater_spread": np.full(3, 0.45)}
    codes = {name: facet.codes for name, facet in design.facets.items()}
    ratings = design.with_categories(reference.sample_ratings(truth, codes, np.random.default_rng(0)))
    options = {"draws": 200} if method == "mcmc" else {}
    fit = fr.fit(ratings, "hrm", method=method, convention="paper", **options)
    np.testing.assert_allclose(fit.table("rater")["measure"], truth["rater"], atol=0.15)


def test_draws_are_independent_of_thread_count_and_resumption(tmp_path):
    ratings = fr.simulate("hrm", persons=30, design="judge-pair")
    uninterrupted = fr.fit(ratings, "hrm", draws=60, warmup=30, threads=1)
    fr.fit(ratings, "hrm", draws=20, warmup=30, threads=2, out=tmp_path)
    resumed = fr.resume(tmp_path, ratings, draws=60)
    for name in ("person", "rater", "rater_spread"):
        np.testing.assert_array_equal(resumed.draws(name), uninterrupted.draws(name))
    assert resumed.table("ideal").equals(uninterrupted.table("ideal"))


@pytest.mark.parametrize(
    "name",
    [
        "sirt_ratings1",
        "sirt_ratings3",
        "immer01a",
        "immer09_reviews",
        "immer11_mammograms",
        "ptam3",
        "tam_cqc04",
        "insteval",
    ],
)
def test_em_converges_on_public_data(require_public_file, name):
    fit = fr.fit(require_public_file(f"raters/{name}.csv"), "hrm", method="em")
    assert fit.converged
    assert fit.table("rater")["spread"].is_between(0.2, 4).all()


def test_em_converges_with_three_ratings_per_rater():
    frame = fr.simulate("mfrm", persons=150, items=4, raters=400, design="judge-pair").frame()
    frame = frame.with_columns(rater=np.random.default_rng(0).integers(400, size=len(frame)))
    fit = fr.fit(frame, "hrm", method="em")
    assert fit._state.result.sweep_count < 80


def test_em_and_mcmc_agree_on_mixed_scale_lengths(require_public_file):
    ratings = fr.read(require_public_file("raters/sirt_ratings3.csv"))
    em_fit = fr.fit(ratings, "hrm", method="em")
    mcmc_fit = fr.fit(ratings, "hrm", method="mcmc")
    assert mcmc_fit.converged
    for name in ("person", "rater", "ideal"):
        assert np.corrcoef(em_fit.table(name)["measure"], mcmc_fit.table(name)["measure"])[0, 1] > 0.99


@pytest.mark.parametrize("convention", ["default", "paper"])
def test_mean_rater_bias_mixes_under_misspecified_model(convention):
    ratings = fr.simulate("mfrm", persons=1200, items=4, raters=20, design="judge-pair")
    fit = fr.fit(ratings, "hrm", convention=convention, chains=2, warmup=100, draws=200)
    mean_bias = fit.draws("rater").mean(axis=2)
    last_threshold = fit.draws("item_thresholds")[:, :, 0, -1]
    for draws in (mean_bias, last_threshold):
        *_, rhat, ess = summarize_draws(draws)[0]
        assert rhat < 1.05
        assert ess > 100
