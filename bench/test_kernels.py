"""Microbenchmarks of individual kernels, for tuning: `pytest bench`."""

from typing import Any

import numpy as np
import pytest

import fastrater as fr
from fastrater.fitting.preparation import build_model_data
from fastrater.inference.convergence import summarize_draws
from fastrater.inference.gibbs import GibbsSampler
from fastrater.inference.marginal_map.curvature import count_dense_blocks
from fastrater.inference.marginal_map.likelihood import MarginalLikelihood
from fastrater.inference.settings import Settings
from fastrater.model.data import ModelData
from fastrater.parallel import use_threads


@pytest.fixture(scope="module", params=["mfrm", "uto2016", "steps-success", "full"])
def ratings_and_fit(request: pytest.FixtureRequest) -> tuple[fr.Ratings, fr.Fit]:
    """Return a million simulated ratings, and the fit of the model that generated them."""
    ratings = fr.simulate(request.param, persons=25_000, items=20, raters=50, design="judge-pair")
    return ratings, fr.fit(ratings, request.param, method="em")


@pytest.fixture(scope="module")
def model_data(ratings_and_fit: tuple[fr.Ratings, fr.Fit]) -> ModelData:
    """Return the simulated ratings, bound to their model."""
    ratings, fit = ratings_and_fit
    return build_model_data(ratings, fit.model, Settings("em"), {})[1]


def test_gibbs_sweep_time(benchmark: Any, model_data: ModelData) -> None:
    sampler = GibbsSampler(model_data, Settings("mcmc", chain_count=1, warmup_sweep_count=20))
    state = sampler.build_initial_states()[0]
    with use_threads() as worker_count:
        sampler.advance_chain(0, state, range(21), 1, worker_count)
        draws = benchmark(sampler.advance_chain, 0, state, range(21, 22), 1, worker_count)
    assert np.isfinite(draws["person"]).all()


def test_marginal_likelihood_time(benchmark: Any, model_data: ModelData) -> None:
    likelihood = MarginalLikelihood(model_data)
    values = _compute_initial_values(likelihood, model_data)
    assert benchmark(likelihood.evaluate_likelihood, values, 1.0, select_rules=True)[0] < 0


def test_information_matrix_time(benchmark: Any, model_data: ModelData) -> None:
    likelihood = MarginalLikelihood(model_data)
    likelihood.evaluate_likelihood(_compute_initial_values(likelihood, model_data), 1.0, select_rules=True)
    assert benchmark(likelihood.compute_information, count_dense_blocks(model_data))[1].max() > 0


def test_prediction_time(benchmark: Any, ratings_and_fit: tuple[fr.Ratings, fr.Fit]) -> None:
    ratings, fit = ratings_and_fit
    assert len(benchmark(fit.predict, ratings)) == len(ratings)


def test_convergence_diagnostics_time(benchmark: Any) -> None:
    draws = np.random.default_rng(0).standard_normal((4, 500, 2_000), np.float32)
    assert np.median(benchmark(summarize_draws, draws)[:, -1]) > 1_500


def _compute_initial_values(likelihood: MarginalLikelihood, model_data: ModelData) -> np.ndarray:
    """Return the constrained values of the structural parameters at the optimiser's starting point."""
    parameters = likelihood.initialize_parameters()[model_data.layout.structural_slice]
    return model_data.parameterization.constrain(parameters)
