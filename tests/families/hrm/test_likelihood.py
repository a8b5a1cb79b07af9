"""The hierarchical rater model's likelihoods and gradients, against the NumPy reference."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax
from scipy.stats import norm

import fastrater as fr
import hrm_reference as reference
from fastrater.families.hrm.collapsed import CollapsedPosterior
from fastrater.families.hrm.marginal import HrmMarginalLikelihood
from fastrater.families.hrm.performances import Performances
from fastrater.families.hrm.prediction import HrmPointwiseLikelihood
from fastrater.fitting.options import choose_model
from fastrater.model.data import ModelData
from fastrater.model.terms import build_model_terms
from fastrater.model.transforms import compute_identified_parameters
from fastrater_kernels.hrm.collapsed import NODE_SPACING

DIFFERENCE_STEP = 1e-4


def simulate_model_data(
    seed: int, category_count: int, has_mixed_lengths: bool, convention: str = "default", person_count: int = 40
) -> tuple[ModelData, np.ndarray]:
    """Return an incomplete design with simulated ratings, and random values near the prior mean."""
    rng = np.random.default_rng(seed)
    ratings = fr.simulate("hrm", persons=person_count, items=3, raters=4, categories=category_count, seed=seed)
    ratings = ratings.subset(rng.random(len(ratings)) < 0.7)
    max_categories = None
    if has_mixed_lengths:
        max_categories = np.array([category_count - 2, category_count - 1, category_count - 1], np.uint8)
        ratings = ratings.with_categories(np.minimum(ratings.categories, max_categories[ratings.facets["item"].codes]))
    terms = build_model_terms(choose_model("hrm", ratings), convention, category_count - 1)
    model_data = ModelData.build("adjacent", terms, ratings.store, max_categories)
    parameterization = model_data.parameterization
    parameters = parameterization.prior.mean + parameterization.free_mask * rng.normal(0, 0.3, len(model_data.layout))
    return model_data, parameterization.constrain(parameters).astype(np.float32)


def compute_central_difference(function, point, direction):
    step = DIFFERENCE_STEP * direction
    return (function(point + step) - function(point - step)) / (2 * DIFFERENCE_STEP)


@settings(max_examples=20)
@given(st.integers(0, 10**6), st.integers(3, 9), st.booleans(), st.sampled_from(["default", "paper"]))
def test_joint_and_pointwise_likelihoods_match_reference(seed, category_count, has_mixed_lengths, convention):
    model_data, values = simulate_model_data(seed, category_count, has_mixed_lengths, convention)
    columns = model_data.store.columns
    parameters = compute_identified_parameters(model_data.layout, values, model_data.parameterization.prior.log_sd)
    joint, rating_likelihoods = reference.compute_joint_probabilities(parameters, columns, parameters["person"])
    _, _, performance = reference.find_performances(columns)
    with_rating = joint[performance].sum(axis=1)
    without_rating = (joint[performance] / rating_likelihoods).sum(axis=1)

    pointwise = HrmPointwiseLikelihood(model_data, values[None])
    assert pointwise.compute_joint_log_likelihood()[0] == pytest.approx(np.log(joint.sum(axis=1)).sum(), rel=1e-5)
    actual = np.concatenate([pointwise.compute_log_likelihood(rows)[0] for rows in pointwise.split_into_batches()])
    np.testing.assert_allclose(actual, np.log(with_rating / without_rating), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(("has_mixed_lengths", "person_sd"), [(False, 1.2), (True, 1.2), (False, 8)])
def test_marginal_likelihood_and_gradient_match_dense_grid(has_mixed_lengths, person_sd):
    """With person_sd = 8 the abilities' posteriors are nearly uniform on an interval."""
    model_data, values = simulate_model_data(1, 5, has_mixed_lengths, person_count=15)
    layout = model_data.layout
    parameterization = model_data.parameterization
    layout.get_term_view(layout.get_intercept_term("thresholds"), values)[:] += (person_sd - 1.2) * np.linspace(
        -1, 1, 4
    )
    nodes = np.linspace(-6, 6, 81)
    weights = softmax(-(nodes**2) / 2)

    def integrate_on_grid(point):
        all_values = np.pad(parameterization.constrain(point), (0, layout.latent_block.element_count))
        parameters = compute_identified_parameters(layout, all_values, parameterization.prior.log_sd)
        log_likelihoods = [
            reference.compute_person_log_likelihoods(parameters, model_data.store.columns, abilities)
            for abilities in parameters["person"] + person_sd * nodes[:, None]
        ]
        return np.log(weights @ np.exp(log_likelihoods)).sum()

    point = parameterization.unconstrain(values)[layout.structural_slice]
    log_likelihood, value_gradient = HrmMarginalLikelihood(model_data).evaluate_likelihood(
        parameterization.constrain(point), person_sd, True
    )
    assert log_likelihood == pytest.approx(integrate_on_grid(point), abs=0.01)
    is_free = parameterization.free_mask[layout.structural_slice]
    expected = [compute_central_difference(integrate_on_grid, point, axis) for axis in np.eye(len(point))[is_free]]
    np.testing.assert_allclose(parameterization.unconstrain_gradient(value_gradient)[is_free], expected, atol=0.02)


def test_quadrature_window_adapts_to_narrow_posterior():
    ratings = fr.simulate("hrm", persons=2, items=3000, raters=2, person_sd=2)
    model_data = ModelData.build(
        "adjacent", build_model_terms(choose_model("hrm", ratings), "paper", 4), ratings.store, None
    )
    prior = model_data.parameterization.prior
    values = model_data.parameterization.constrain(prior.mean)
    likelihood = HrmMarginalLikelihood(model_data)
    likelihood.evaluate_likelihood(values[model_data.layout.structural_slice], 1.0, True)

    parameters = compute_identified_parameters(model_data.layout, values, prior.log_sd)
    nodes = likelihood.ability_mean + np.linspace(-0.2, 0.2, 41)[:, None]
    log_likelihoods = [reference.compute_person_log_likelihoods(parameters, ratings.store.columns, x) for x in nodes]
    weights = softmax(log_likelihoods - nodes**2 / 2, axis=0)
    np.testing.assert_allclose(likelihood.ability_mean, (weights * nodes).sum(axis=0), atol=1e-3)
    np.testing.assert_allclose(
        likelihood.ability_variance, (weights * (nodes - likelihood.ability_mean) ** 2).sum(axis=0), rtol=0.01
    )


@settings(max_examples=10)
@given(st.integers(0, 10**6), st.integers(3, 7), st.booleans(), st.sampled_from(["default", "paper"]))
def test_collapsed_density_and_gradient_match_direct_lattice_sum(seed, category_count, has_mixed_lengths, convention):
    person_count = 12
    model_data, _ = simulate_model_data(seed, category_count, has_mixed_lengths, convention, person_count)
    layout = model_data.layout
    parameterization = model_data.parameterization
    prior = parameterization.prior
    structural = layout.structural_slice
    posterior = CollapsedPosterior(Performances.from_model_data(model_data))
    rng = np.random.default_rng(seed)
    offsets = posterior.density.lattice.offsets
    offsets[:] = rng.uniform(-0.499, 0.499, len(offsets)) * NODE_SPACING
    # Put one ability above the last node, so that only that node is admissible. It is the highest scorer's: the lowest
    # scores would have a likelihood below e^-40 there, where the kernels truncate it.
    columns = model_data.store.columns
    rating_counts = np.bincount(columns["person"], minlength=person_count)
    top_person = np.argmax(np.bincount(columns["person"], columns["category"], person_count) / rating_counts.clip(1))
    offsets[top_person] = 0.4
    nodes = (np.arange(32)[:, None] - 15.5) * NODE_SPACING + offsets[:person_count]
    node_prior = norm.pdf(nodes)
    node_prior[:-1, top_person] = 0
    has_standardized_sd = np.array([term.is_sd_estimated and not term.is_auxiliary for term in layout.terms])

    def compute_expected_log_density(position):
        point = posterior.unstandardize(position)
        log_sd = prior.log_sd + position[-1] * has_standardized_sd
        parameters = compute_identified_parameters(
            layout, np.pad(parameterization.constrain(point), (0, person_count)), log_sd
        )
        log_likelihoods = [
            reference.compute_person_log_likelihoods(parameters, columns, abilities)
            for abilities in parameters["person"] + np.exp(position[-1]) * nodes
        ]
        log_likelihood = np.log((node_prior * np.exp(log_likelihoods)).sum(axis=0)).sum()
        prior_sd = prior.expand_term_values(np.exp(log_sd), structural, fixed_value=1)
        log_prior = norm.logpdf(point, prior.mean[structural], prior_sd)[parameterization.free_mask[structural]].sum()
        log_hyperprior = norm.logpdf(log_sd - prior.log_sd).sum()
        log_jacobian = position[-1] * posterior.is_logit.sum()
        return log_likelihood + log_prior + log_hyperprior + log_jacobian

    position, other_position, direction = posterior.is_free * rng.normal(0, 0.3, (3, len(posterior.is_free)))
    log_density, gradient = posterior.evaluate(position)
    other_log_density, _ = posterior.evaluate(other_position)
    expected_difference = compute_expected_log_density(position) - compute_expected_log_density(other_position)
    assert log_density - other_log_density == pytest.approx(expected_difference, abs=2e-3)
    expected_derivative = compute_central_difference(compute_expected_log_density, position, direction)
    assert gradient @ direction == pytest.approx(expected_derivative, abs=2e-3)


@pytest.mark.xfail(
    reason="The first offset, -NODE_SPACING / 2, rounds outward in float32, which confines that person to the lowest"
    " node. It affects the initial states and the mass matrix, but not the sampler's stationary distribution.",
    raises=AssertionError,
    strict=True,
)
def test_initial_offsets_admit_all_nodes():
    model_data, _ = simulate_model_data(0, 5, has_mixed_lengths=False)
    offsets = CollapsedPosterior(Performances.from_model_data(model_data)).density.lattice.offsets
    assert float(np.abs(offsets).max()) <= NODE_SPACING / 2
