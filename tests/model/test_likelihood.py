"""The kernels' log-likelihood and its derivatives agree with the NumPy reference."""

import numba
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize_scalar

import fastrater as fr
from fastrater.fitting.preparation import build_model_data
from fastrater.inference.marginal_map.likelihood import MarginalLikelihood
from fastrater.inference.settings import Settings
from fastrater.model.design import allocate_tile_workspace
from fastrater.model.invariances import build_translation_sets, find_translation_invariances
from fastrater.model.prediction import StandardPredictiveDistribution
from fastrater.model.specification import LINKS
from fastrater.model.transforms import compute_identified_parameters, reconstruct_values
from fastrater_kernels.design import TileWorkspace
from fastrater_kernels.likelihood import accumulate_derivatives
from random_models import build_full_model, build_random_model_data, sample_values
from reference import (
    MODELS,
    compute_log_probabilities,
    compute_marginal_log_likelihood,
    compute_numerical_gradient,
    compute_rating_log_likelihoods,
    order_thresholds,
)


@numba.njit
def _accumulate_first_chunk(design, values, block_index, workspace, sums):
    # The constants True and 0 are computed at run time, so that Numba does not specialise on literal types.
    accumulate_derivatives(design, values, block_index, block_index >= 0, block_index * 0, workspace, sums)


def compute_block_sums(model_data, values, block):
    """Return the kernels' log-likelihood [element], gradient [element, slot] and information [element, slot, slot]."""
    layout = model_data.layout
    width = block.width
    sums = np.zeros((block.element_count, 1 + width + width**2))
    workspace = TileWorkspace(*(buffer[0] for buffer in allocate_tile_workspace(layout.threshold_count, 1)))
    block_index = layout.blocks.index(block)
    _accumulate_first_chunk(model_data.design, values.astype(np.float32), block_index, workspace, sums.ravel())
    return sums[:, 0], sums[:, 1 : 1 + width], sums[:, 1 + width :].reshape(-1, width, width)


def set_intercept(layout, values, role, intercept):
    layout.get_term_view(layout.get_intercept_term(role), values)[:] = intercept


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize(("category_count", "max_categories"), [(2, None), (5, None), (6, (1, 3, 5))])
def test_log_likelihood_and_gradient_match_reference(link, category_count, max_categories):
    rng = np.random.default_rng(category_count)
    model_data = build_random_model_data(build_full_model(link), rng, category_count, max_categories)
    layout = model_data.layout
    values = sample_values(model_data, rng)

    log_likelihoods = compute_block_sums(model_data, values, layout.latent_block)[0]
    expected = np.bincount(model_data.store.columns["person"], compute_rating_log_likelihoods(model_data, values))
    np.testing.assert_allclose(log_likelihoods, expected, rtol=2e-4)

    gradient = np.concatenate([compute_block_sums(model_data, values, block)[1].ravel() for block in layout.blocks])
    expected = compute_numerical_gradient(lambda point: compute_rating_log_likelihoods(model_data, point).sum(), values)
    np.testing.assert_allclose(gradient, expected, rtol=2e-3, atol=5e-3)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(2, 14), st.floats(-45, 45), st.floats(0, 12))
def test_adjacent_link_is_accurate_inside_and_outside_its_fast_path(category_count, location, threshold_sd):
    rng = np.random.default_rng(category_count)
    model_data = build_random_model_data(fr.Model("person - item"), rng, category_count)
    layout = model_data.layout
    values = sample_values(model_data, rng)
    set_intercept(layout, values, "location", np.float32(location))
    if category_count > 2:
        set_intercept(layout, values, "thresholds", rng.normal(0, threshold_sd, category_count - 1).astype(np.float32))

    log_likelihoods = compute_block_sums(model_data, values, layout.latent_block)[0]
    expected = np.bincount(model_data.store.columns["person"], compute_rating_log_likelihoods(model_data, values))
    np.testing.assert_allclose(log_likelihoods, expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize(
    ("category_count", "location"), [(5, 200), (5, -200), (100, 0), (100, 30), (100, -30), (200, 1)]
)
def test_likelihood_is_accurate_for_extreme_locations_and_long_scales(link, category_count, location):
    rng = np.random.default_rng(1)
    model_data = build_random_model_data(fr.Model("person - item", "1", link=link), rng, category_count)
    layout = model_data.layout
    values = np.zeros(len(layout))
    set_intercept(layout, values, "location", location)
    set_intercept(layout, values, "slope", 0.5)
    set_intercept(layout, values, "thresholds", np.linspace(-8, 8, category_count - 1, dtype=np.float32))

    def compute_reference(location_offset):
        is_location_intercept = np.arange(len(values)) == 0
        return compute_rating_log_likelihoods(model_data, values + location_offset * is_location_intercept).sum()

    log_likelihood, gradient, information = compute_block_sums(model_data, values, layout.blocks[0])
    np.testing.assert_allclose(log_likelihood[0], compute_reference(0), rtol=1e-5)
    np.testing.assert_allclose(gradient[0, 0], (compute_reference(1e-4) - compute_reference(-1e-4)) / 2e-4, rtol=1e-4)
    assert np.isfinite(information).all()


@pytest.mark.parametrize("link", LINKS)
def test_information_matches_gauss_newton_hessian(link):
    """The Gauss-Newton Hessian is that of the log-likelihood with z linearised in the parameters."""
    rng = np.random.default_rng(2)
    model_data = build_random_model_data(fr.Model("person - item", "1", link=link), rng, 5)
    layout = model_data.layout
    store = model_data.store
    values = sample_values(model_data, rng)
    intercepts = values[:6]  # the location, the log slope and four thresholds
    abilities = layout.latent_block.get_view(values)[store.columns["person"]]
    difficulties = layout.blocks[1].get_view(values)[store.columns["item"]]

    def compute_z(point):
        thresholds = order_thresholds(point[2:]) if link == "cumulative" else point[2:]
        return np.exp(point[1]) * (point[0] + (abilities - difficulties) - thresholds)

    jacobian = compute_numerical_gradient(compute_z, intercepts)

    def compute_linearized_log_likelihood(step):
        z = compute_z(intercepts) + np.tensordot(step, jacobian, 1)
        return compute_log_probabilities(link, z)[np.arange(len(store)), store.columns["category"]].sum()

    hessian = compute_numerical_gradient(
        lambda step: compute_numerical_gradient(compute_linearized_log_likelihood, step, 1e-4), np.zeros(6), 1e-4
    )
    information = compute_block_sums(model_data, values, layout.blocks[0])[2][0]
    scale = np.sqrt(np.outer(hessian.diagonal(), hessian.diagonal()))
    np.testing.assert_allclose(information / scale, np.tril(-hessian) / scale, atol=1e-4)


@pytest.mark.parametrize("link", LINKS)
def test_marginal_likelihood_and_gradient_match_dense_grid(link):
    rng = np.random.default_rng(3)
    model_data = build_random_model_data(fr.Model("person - item", "item", "item", link), rng, 3, person_count=30)
    values = sample_values(model_data, rng)
    structural_values = values[model_data.layout.structural_slice]
    likelihood = MarginalLikelihood(model_data)
    log_likelihood, gradient = likelihood.evaluate_likelihood(structural_values, 1.5, select_rules=True)

    def compute_reference(point):
        return compute_marginal_log_likelihood(model_data, np.r_[point, values[len(point) :]], 1.5)

    assert log_likelihood == pytest.approx(compute_reference(structural_values), abs=0.01)
    directions = rng.standard_normal((4, len(structural_values)))
    expected = compute_numerical_gradient(
        lambda step: compute_reference(structural_values + step @ directions), np.zeros(4)
    )
    np.testing.assert_allclose(directions @ gradient, expected, rtol=0.005, atol=0.02)


@settings(max_examples=40)
@given(st.sampled_from(LINKS), st.integers(2, 12), st.floats(0.01, 1.5), st.integers(0, 2**32))
def test_predicted_probabilities_sum_to_one_and_match_likelihood(link, category_count, sd, seed):
    rng = np.random.default_rng(seed)
    model_data = build_random_model_data(fr.Model("person - item - rater", "item", "rater", link), rng, category_count)
    store = model_data.store
    values = sample_values(model_data, rng, sd)
    codes = {name: store.columns[name].astype(np.int32) for name in ("person", "item", "rater")}
    ((_, probabilities),) = StandardPredictiveDistribution(model_data.layout, values, {}).iterate_probabilities(codes)

    np.testing.assert_allclose(probabilities.sum(axis=0), 1, atol=2e-5)
    likelihoods = probabilities[store.columns["category"], np.arange(len(store))]
    np.testing.assert_allclose(likelihoods, np.exp(compute_rating_log_likelihoods(model_data, values)), atol=5e-5)


@pytest.mark.parametrize("model", [model for model in MODELS if model != "rasch"])
@pytest.mark.parametrize("max_categories", [None, (1, 2, 3)])
def test_translations_and_identification_preserve_likelihood(model, max_categories):
    rng = np.random.default_rng(4)
    model_data = build_random_model_data(model, rng, max_categories=max_categories)
    layout = model_data.layout
    parameterization = model_data.parameterization
    values = sample_values(model_data, rng, 0.15)
    expected = compute_rating_log_likelihoods(model_data, values)

    sets = build_translation_sets(find_translation_invariances(model_data))
    distances = np.repeat(rng.standard_normal(len(sets.offsets) - 1), np.diff(sets.offsets))
    translation = np.zeros(len(values))
    np.add.at(translation, sets.parameter_indices, sets.signs * distances)
    assert translation.any()
    translated_values = values + parameterization.constrain(translation)
    np.testing.assert_allclose(compute_rating_log_likelihoods(model_data, translated_values), expected)

    quantities = compute_identified_parameters(layout, values, parameterization.prior.log_sd)
    reconstructed_values = reconstruct_values(layout, quantities).astype(float)
    np.testing.assert_allclose(compute_rating_log_likelihoods(model_data, reconstructed_values), expected, atol=1e-4)


def test_two_node_quadrature_matches_dense_grid():
    """With 150 ratings per person, the posterior SDs are small enough to select the two-node rule."""
    ratings = fr.simulate("andrich", persons=12, items=150)
    model_data = build_model_data(ratings, fr.Model(), Settings("em"), {})[1]
    likelihood = MarginalLikelihood(model_data)
    values = model_data.parameterization.constrain(likelihood.initialize_parameters())
    structural_values = values[model_data.layout.structural_slice]
    for _ in range(3):
        log_likelihood, gradient = likelihood.evaluate_likelihood(structural_values, 1.0, select_rules=True)
    assert np.median(likelihood.ability_variance) < 0.15**2

    def compute_reference(intercepts):
        return compute_marginal_log_likelihood(model_data, np.r_[intercepts, values[5:]], 1.0, node_count=281)

    assert log_likelihood == pytest.approx(compute_reference(values[:5]), abs=0.02)
    np.testing.assert_allclose(gradient[:5], compute_numerical_gradient(compute_reference, values[:5]), atol=0.05)


def test_ability_mode_accounts_for_location_variance():
    """With 20,000 ratings, the posterior mean is the mode of the log-likelihood averaged over location +-1 SD."""
    ratings = fr.simulate("andrich", persons=2, items=20_000, person_sd=2, seed=3)
    model_data = build_model_data(ratings, fr.Model(), Settings("em"), {})[1]
    layout = model_data.layout
    likelihood = MarginalLikelihood(model_data)
    values = model_data.parameterization.constrain(likelihood.initialize_parameters())
    likelihood.location_variance = np.zeros(layout.structural_value_count, np.float32)
    layout.blocks[1].get_view(likelihood.location_variance)[:] = -1.0  # the kernels multiply by the items' sign
    likelihood.evaluate_likelihood(values[layout.structural_slice], 1.0, select_rules=True)
    is_first_person = model_data.store.columns["person"] == 0

    def compute_negative_log_posterior(ability):
        log_likelihoods = [
            compute_rating_log_likelihoods(model_data, values, ability + offset)[is_first_person].sum()
            for offset in (-1, 1)
        ]
        return ability**2 / 2 - np.mean(log_likelihoods)

    assert likelihood.ability_mean[0] == pytest.approx(minimize_scalar(compute_negative_log_posterior).x, abs=1e-3)
