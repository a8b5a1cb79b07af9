"""The prior interface agrees with SciPy's normal distribution, and the layout separates the latent block."""

import numpy as np
import pytest
from scipy.stats import norm

from random_models import build_full_model, build_random_model_data


@pytest.fixture
def model_data():
    return build_random_model_data(build_full_model("adjacent"), np.random.default_rng(0))


def test_structural_and_latent_slices_partition_values(model_data):
    layout = model_data.layout
    indices = np.arange(len(layout))
    structural = np.concatenate([block.get_view(indices).ravel() for block in layout.structural_blocks])
    np.testing.assert_array_equal(structural, indices[layout.structural_slice])
    np.testing.assert_array_equal(layout.latent_block.get_view(indices).ravel(), indices[layout.latent_slice])
    assert len(structural) == layout.structural_value_count == layout.latent_slice.start
    assert layout.block_by_term[layout.ability_term] is layout.latent_block


def test_log_density_and_gradient_match_normal_distribution(model_data):
    rng = np.random.default_rng(1)
    layout = model_data.layout
    prior = model_data.parameterization.prior
    log_sd = prior.log_sd + rng.normal(0, 0.3, (3, len(layout.terms)))
    parameters = prior.sample_parameters(log_sd, rng)
    sd = np.empty_like(parameters)
    for index, term in enumerate(layout.terms):
        layout.get_term_view(term, sd)[:] = np.exp(log_sd[:, index, None, None])

    free_mask = prior.free_mask
    expected_density = (norm.logpdf(parameters, prior.mean, sd) + np.log(2 * np.pi) / 2)[:, free_mask].sum(axis=1)
    np.testing.assert_allclose(prior.compute_log_density(parameters, log_sd), expected_density)
    np.testing.assert_allclose(prior.compute_log_density(parameters[:, free_mask], log_sd, free_mask), expected_density)
    np.testing.assert_allclose(
        prior.compute_gradient(parameters, log_sd), free_mask * (prior.mean - parameters) / sd**2
    )


def test_samples_have_prior_precision_and_keep_fixed_parameters(model_data):
    prior = model_data.parameterization.prior
    draws = prior.sample_parameters(np.tile(prior.log_sd, (20_000, 1)), np.random.default_rng(2))
    free_mask = prior.free_mask
    assert not free_mask.all()
    assert (draws == prior.mean)[:, ~free_mask].all()
    mean_squares = ((draws - prior.mean) ** 2).mean(axis=0)
    np.testing.assert_allclose(prior.compute_precision(prior.log_sd).multiply(mean_squares), free_mask, atol=0.05)
