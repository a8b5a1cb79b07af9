"""The Gibbs sampler's calibration and reproducibility, the stopping rule, and the convergence diagnostics."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastrater as fr
import reference
from calibration import MAX_Z_SCORE, compute_max_calibration_z_score
from fastrater.inference import sampling
from fastrater.inference.convergence import check_parameter_convergence, summarize_draws
from fastrater.inference.result import ESTIMATE_COLUMNS


@pytest.mark.parametrize("model", reference.MODELS)
def test_sampler_is_calibrated(model):
    z_score, variable_name = compute_max_calibration_z_score(model, replication_count=400 if model == "mfrm" else 100)
    assert z_score < MAX_Z_SCORE, variable_name


@pytest.mark.parametrize("model", ["mfrm", "patz1999", "ueno2008", "uto2016"])
def test_sampler_is_calibrated_under_paper_convention(model):
    z_score, variable_name = compute_max_calibration_z_score(model, "paper")
    assert z_score < MAX_Z_SCORE, variable_name


@pytest.mark.parametrize("model", ["ueno2008", "full"])
def test_sampler_is_calibrated_with_unequal_scale_lengths(model):
    z_score, variable_name = compute_max_calibration_z_score(model, max_categories=np.array([1, 2, 3], np.uint8))
    assert z_score < MAX_Z_SCORE, variable_name


@pytest.mark.parametrize("min_rating_count", [1, 10**9], ids=["parallel-passes", "parallel-chains"])
def test_sampler_is_independent_of_thread_count(min_rating_count, monkeypatch):
    monkeypatch.setattr(sampling, "_MIN_RATINGS_FOR_PARALLEL_PASS", min_rating_count)
    ratings = fr.simulate("full", persons=3000)
    serial_fit = fr.fit(ratings, "full", threads=1, chains=2, warmup=8, draws=8)
    parallel_fit = fr.fit(ratings, "full", threads=2, chains=2, warmup=8, draws=8)
    for name in ("person", "rater_slope", "item_thresholds"):
        np.testing.assert_array_equal(parallel_fit.draws(name), serial_fit.draws(name))


def test_draws_depend_on_seed_but_not_on_row_order():
    frame = fr.simulate().frame()
    shuffled_frame = frame.sample(fraction=1, shuffle=True, seed=1)
    draws = fr.fit(frame, draws=20, seed=0).draws("rater")
    np.testing.assert_array_equal(fr.fit(shuffled_frame, draws=20, seed=0).draws("rater"), draws)
    assert not np.isin(fr.fit(frame, draws=20, seed=1).draws("rater"), draws).any()


def test_default_run_is_extended_until_converged(monkeypatch):
    monkeypatch.setattr(sampling, "INITIAL_DRAW_COUNT", 20)
    fit = fr.fit(fr.simulate(design="judge-pair", person_sd=3))
    assert fit.converged
    assert fit.draws("person").shape[1] > 20
    for name in ("person", "item", "rater", "thresholds", "population"):
        assert fit.table(name)["ess"].min() >= 400
        assert fit.table(name)["rhat"].max() <= 1.01


def test_run_at_iteration_limit_equals_thinned_fixed_length_run(monkeypatch):
    ratings = fr.simulate()
    fixed_length_fit = fr.fit(ratings, draws=80)
    monkeypatch.setattr(sampling, "INITIAL_DRAW_COUNT", 10)
    monkeypatch.setattr(sampling, "MAX_DRAW_COUNT", 20)
    monkeypatch.setattr(sampling, "MAX_THINNING_INTERVAL", 4)
    fit = fr.fit(ratings)
    assert not fit.converged
    assert "The iteration limit was reached" in " ".join(str(fit).split())
    assert "The iteration limit was reached" not in " ".join(str(fixed_length_fit).split())
    np.testing.assert_array_equal(fit.draws("person"), fixed_length_fit.draws("person")[:, 3::4])


@pytest.mark.parametrize(
    ("element_count", "outlier_count", "outlier_rhat", "expected"),
    [(5000, 10, 1.015, True), (5000, 11, 1.015, False), (5000, 1, 1.05, False), (100, 1, 1.015, False)],
)
def test_convergence_allows_one_mild_rhat_outlier_per_500_elements(
    element_count, outlier_count, outlier_rhat, expected
):
    summaries = np.tile([0, 1, -2, 2, 1.0, 900], (element_count, 1))
    summaries[:outlier_count, ESTIMATE_COLUMNS.index("rhat")] = outlier_rhat
    converged, _ = check_parameter_convergence({"person": summaries})
    assert converged == expected


@settings(max_examples=30)
@given(
    chain_count=st.integers(2, 4),
    split_length=st.integers(10, 200),
    autocorrelation=st.floats(-0.7, 0.95),
    rejection_probability=st.floats(0, 0.6),
    seed=st.integers(0, 2**32),
)
def test_summaries_match_arviz(chain_count, split_length, autocorrelation, rejection_probability, seed):
    import arviz

    rng = np.random.default_rng(seed)
    draws = rng.standard_normal((chain_count, 2 * split_length)).astype(np.float32)
    for index in range(1, 2 * split_length):
        proposals = draws[:, index] + np.float32(autocorrelation) * draws[:, index - 1]
        is_rejected = rng.random(chain_count) < rejection_probability
        draws[:, index] = np.where(is_rejected, draws[:, index - 1], proposals)
    float64_draws = draws.astype(float)
    expected = [
        float64_draws.mean(),
        float64_draws.std(ddof=1),
        *np.quantile(float64_draws, [0.025, 0.975]),
        arviz.rhat(float64_draws),
        arviz.ess(float64_draws),
    ]
    np.testing.assert_allclose(summarize_draws(draws)[0], np.array(expected, float), rtol=1e-4, atol=1e-6)
