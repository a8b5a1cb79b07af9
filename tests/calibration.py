"""Simulation-based calibration (Talts et al. 2018).

If the true parameters are drawn from the prior, their ranks among a correct sampler's posterior draws are uniform.
"""

from collections import defaultdict
from dataclasses import replace

import numpy as np

import fastrater as fr
from fastrater.fitting.options import choose_model
from fastrater.inference.gibbs import GibbsSampler
from fastrater.inference.settings import Settings
from fastrater.model.data import ModelData
from fastrater.model.prediction import StandardPredictiveDistribution
from fastrater.model.terms import build_model_terms
from fastrater.model.transforms import compute_identified_parameters
from fastrater.ratings import Store

MAX_Z_SCORE = 4.0  # on the z-score; the seeds are fixed, and one test makes dozens of comparisons
_WARMUP_SWEEP_COUNT = 100
_DRAW_COUNT = 60
_THINNING_INTERVAL = 5


def compute_max_calibration_z_score(model_name, convention="default", replication_count=100, max_categories=None):
    """Return the largest |z| of any variable's mean rank or mean squared rank, and that variable's name."""
    category_count = 2 if model_name == "rasch" else 4
    design = fr.simulate(model_name, persons=8, items=3, categories=category_count, raters=3, design="judge-pair")
    model = choose_model(model_name, design)
    # Under the intercepts' default priors, which are wide, most simulated data sets would have only one score.
    terms = tuple(
        term if term.facets else replace(term, sd=0.5)
        for term in build_model_terms(model, convention, len(design.scale) - 1)
    )
    design_data = ModelData.build(model.link, terms, design.store, max_categories)
    parameterization = design_data.parameterization
    prior = parameterization.prior
    is_sd_estimated = [term.is_sd_estimated for term in terms]

    rng = np.random.default_rng(0)
    rank_moments = defaultdict(list)  # [replication, moment] for each variable; each has expectation 0
    for seed in range(replication_count):
        log_sd = prior.log_sd + rng.standard_normal(len(terms)) * is_sd_estimated
        values = parameterization.constrain(prior.sample_parameters(log_sd, rng))
        store = _simulate_store(design, design_data.layout, values, rng)
        draws = _sample_posterior(ModelData.build(model.link, terms, store, max_categories), seed)
        for name, true_values in compute_identified_parameters(design_data.layout, values, log_sd).items():
            is_sampled = draws[name].std(axis=0) > 1e-5
            if is_sampled.any():
                ranks = (draws[name] < true_values).sum(axis=0)[is_sampled]
                centered_ranks = (ranks + rng.random(len(ranks))) / (_DRAW_COUNT + 1) - 0.5  # uniform on +-0.5
                rank_moments[name].append([centered_ranks.mean(), (centered_ranks**2).mean() - 1 / 12])
    return max(
        (np.abs(np.mean(moments, axis=0) / np.std(moments, axis=0)).max() * replication_count**0.5, name)
        for name, moments in rank_moments.items()
    )


def _simulate_store(design, layout, values, rng):
    """Return the rows of `design`, with categories drawn from the model at `values`."""
    columns = {name: facet.codes for name, facet in design.facets.items()}
    codes = {name: column.astype(np.int32) for name, column in columns.items()}
    ((_, probabilities),) = StandardPredictiveDistribution(layout, values, {}).iterate_probabilities(codes)
    cdf = np.cumsum(probabilities, axis=0)
    categories = (cdf < cdf[-1] * rng.random(len(design))).sum(axis=0).astype(np.uint8)
    return Store.build(columns | {"category": categories}, design.store.sizes)


def _sample_posterior(model_data, seed):
    """Return one chain's thinned draws [draw, ...] of each variable."""
    settings = Settings("mcmc", seed=seed, chain_count=1, warmup_sweep_count=_WARMUP_SWEEP_COUNT)
    sampler = GibbsSampler(model_data, settings)
    sweeps = range(_WARMUP_SWEEP_COUNT + _DRAW_COUNT * _THINNING_INTERVAL)
    return sampler.advance_chain(0, sampler.build_initial_states()[0], sweeps, _THINNING_INTERVAL, 1)
