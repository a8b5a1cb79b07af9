"""The comparison criteria, against ArviZ, NumPy references and numerical integration."""

import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, logsumexp, softmax
from scipy.stats import norm

import fastrater as fr
from fastrater.comparison.bridge_sampling import estimate_log_marginal_likelihood
from fastrater.comparison.criteria import _read_posterior_draws, count_parameters, count_uto_parameters
from fastrater.comparison.psis import compute_batch_criteria, compute_tail_length
from fastrater.families.registry import get_family
from fastrater.fitting.options import choose_model
from fastrater.fitting.preparation import build_model_data
from fastrater.inference.settings import Settings


@pytest.mark.parametrize("draw_count", [64, 224, 226, 1000, 2000])
def test_psis_matches_arviz(draw_count):
    with warnings.catch_warnings(action="ignore"):
        import arviz as az
    rng = np.random.default_rng(0)
    log_likelihood = (-1 - np.linspace(0.02, 1, 40) * rng.exponential(size=(draw_count, 40))).astype(np.float32)
    loo, _, _, pareto_k = compute_batch_criteria(log_likelihood)
    groups = {
        "posterior": {"x": rng.normal(size=(1, draw_count))},
        "log_likelihood": {"x": log_likelihood[None].astype(float)},
    }
    with warnings.catch_warnings(action="ignore"):
        expected = az.loo(az.from_dict(groups), pointwise=True, reff=1.0)
    np.testing.assert_allclose(pareto_k, expected.pareto_k, atol=1e-4)
    np.testing.assert_allclose(loo, expected.elpd_i, atol=1e-4)


@pytest.mark.parametrize(("draw_count", "expected"), [(4, 3), (8, 5), (64, 12), (225, 45), (1000, 94), (2000, 134)])
def test_tail_length_is_rounded_down_and_bounded(draw_count, expected):
    assert compute_tail_length(draw_count) == expected


@settings(max_examples=40)
@given(st.integers(0, 10**6), st.integers(8, 400), st.sampled_from([0, 1e-6, 0.1, 3, 200]))
def test_pointwise_criteria_match_definitions_and_bounds(seed, draw_count, sd):
    log_likelihood = -np.abs(np.random.default_rng(seed).normal(1, sd, (draw_count, 5))).astype(np.float32)
    loo, waic, lppd, pareto_k = compute_batch_criteria(log_likelihood)
    np.testing.assert_allclose(lppd, logsumexp(log_likelihood, axis=0) - np.log(draw_count), atol=1e-4, rtol=1e-5)
    np.testing.assert_allclose(waic, lppd - log_likelihood.var(axis=0, ddof=1), atol=1e-4, rtol=1e-4)
    assert np.isfinite(pareto_k).all()
    assert (loo >= log_likelihood.min(axis=0) - 1e-3).all()
    assert (loo <= log_likelihood.max(axis=0)).all()


def test_waic_matches_numpy_reference():
    ratings = fr.simulate(persons=40, items=3, raters=3)
    comparison = fr.compare(ratings, "mfrm", draws=300)
    fit = comparison.fits["mfrm"]
    person, item, rater = (fit.draws(name).reshape(1200, -1)[:, facet.codes] for name, facet in ratings.facets.items())
    logits = np.cumsum((person - item - rater)[..., None] - fit.draws("thresholds").reshape(1200, 1, 4), axis=2)
    probabilities = softmax(np.pad(logits, [(0, 0), (0, 0), (1, 0)]), axis=2)
    likelihood = probabilities[:, np.arange(len(ratings)), ratings.categories]
    expected = np.log(likelihood.mean(axis=0)).sum() - np.log(likelihood).var(axis=0, ddof=1).sum()
    assert comparison["waic"][0] == pytest.approx(expected, abs=0.01)
    assert comparison["loo"][0] == pytest.approx(expected, abs=1)


def compute_cell_mean_density(difference, log_sd, cell_width):
    """Return the density of two items' difference, averaged over a grid cell, which may be much wider than the SD."""
    sd = np.sqrt(2) * np.exp(log_sd)
    return (norm.cdf(difference + cell_width / 2, 0, sd) - norm.cdf(difference - cell_width / 2, 0, sd)) / cell_width


def test_bridge_sampling_matches_grid_integration():
    """For two dichotomous items under the default priors, integrate over both SDs and both items' easiness."""
    ratings = fr.simulate("rasch", persons=80, items=2, person_sd=1.5, seed=1)
    pattern_counts = np.bincount(ratings.categories.reshape(80, 2) @ [2, 1], minlength=4)
    easiness_grid, easiness_step = np.linspace(-5, 5, 161, retstep=True)
    log_sd_grid, log_sd_step = np.linspace(-5, 4.5, 58, retstep=True)
    ability_grid, ability_step = np.linspace(-6, 6, 201, retstep=True)

    mean_easiness = np.add.outer(easiness_grid, easiness_grid) / 2
    easiness_difference = np.subtract.outer(easiness_grid, easiness_grid)
    item_prior = sum(
        norm.pdf(item_log_sd, -0.5)
        * norm.pdf(mean_easiness, 0, np.sqrt(25 + np.exp(2 * item_log_sd) / 2))
        * compute_cell_mean_density(easiness_difference, item_log_sd, easiness_step)
        for item_log_sd in log_sd_grid
    )
    ability_weights = norm.pdf(ability_grid) * ability_step
    log_terms = []
    for person_log_sd in log_sd_grid:
        success_probability = expit(easiness_grid[:, None] + np.exp(person_log_sd) * ability_grid)
        outcomes = (1 - success_probability, success_probability)
        pattern_probabilities = [(first * ability_weights) @ second.T for first in outcomes for second in outcomes]
        log_likelihood = np.tensordot(pattern_counts, np.log(pattern_probabilities), 1)
        log_terms.append(logsumexp(log_likelihood, b=item_prior) + norm.logpdf(person_log_sd))
    expected = logsumexp(log_terms) + 2 * np.log(easiness_step * log_sd_step)

    comparison = fr.compare(ratings, "rasch")
    assert comparison["log_marginal_se"][0] < 0.05
    assert comparison["log_marginal"][0] == pytest.approx(expected, abs=3 * comparison["log_marginal_se"][0])


@pytest.mark.parametrize("model", ["mfrm", "uto2016", "hrm"])
def test_bridge_sampling_matches_prior_monte_carlo(model):
    """With so few ratings and the paper's narrow priors, the mean likelihood over prior draws is precise."""
    ratings = fr.simulate(model, persons=2, items=2, raters=2, categories=3, seed=5)
    fit = fr.fit(ratings, model, convention="paper", draws=1000)
    _, model_data = build_model_data(ratings, fit.model, fit._state.metadata.settings, {})
    family = get_family(fit.model)

    prior = model_data.parameterization.prior
    prior_draws = prior.sample_parameters(np.tile(prior.log_sd, (40_000, 1)), np.random.default_rng(0))
    values = model_data.parameterization.constrain(prior_draws).astype(np.float32)
    log_likelihoods = family.build_pointwise_likelihood(model_data, values).compute_joint_log_likelihood()
    expected = logsumexp(log_likelihoods) - np.log(len(values))
    expected_se = np.exp(log_likelihoods).std() / np.exp(log_likelihoods).mean() / np.sqrt(len(values))

    likelihood = family.build_marginal_likelihood(model_data)
    estimate, estimate_se = estimate_log_marginal_likelihood(likelihood, *_read_posterior_draws(fit._state), seed=0)
    assert estimate == pytest.approx(expected, abs=3.5 * np.hypot(estimate_se, expected_se))


@pytest.mark.parametrize(
    ("name", "expected_count", "expected_uto_count"),
    [("mfrm", 12, 42), ("patz1999", 45, 70), ("ueno2008", 29, 59), ("uto2016", 33, 63), ("hrm", 30, 210)],
)
def test_parameter_counts_match_uto_table_8(name, expected_count, expected_uto_count):
    ratings = fr.simulate(persons=30, items=5, raters=5)
    model = choose_model(name, ratings)
    _, paper_data = build_model_data(ratings, model, Settings("mcmc", "paper"), {})
    assert count_parameters(paper_data) == expected_count
    assert count_uto_parameters(paper_data, 150 if name == "hrm" else 0) == expected_uto_count

    _, default_data = build_model_data(ratings, model, Settings("mcmc", "default"), {})
    is_person_sd_estimated = name in ("mfrm", "hrm")
    assert count_parameters(default_data) == expected_count + is_person_sd_estimated
