"""nutpie's NUTS on the default `mfrm`: the PyMC equivalent of `numpyro_models.declare_pooled_mfrm`."""

from pathlib import Path

import numpy as np
import nutpie
import pymc as pm
import pytensor.tensor as pt

from bench.adapters.nuts_layout import (
    CHAIN_COUNT,
    build_contrast_matrix,
    build_dense_ratings,
    build_threshold_covariance,
)
from bench.adapters.protocol import AdapterResult, handle_invocation, load_columns


def sample_posterior(data_path: Path, warmup: int, draws: int) -> AdapterResult:
    """Return the draws [chain, draw, element] of `person`, `item` and `rater`."""
    ratings = build_dense_ratings(load_columns(data_path))
    with pm.Model() as model:
        person_sd = pm.LogNormal("person_sd", 0, 1)
        item_sd = pm.LogNormal("item_sd", -0.5, 1)
        rater_sd = pm.LogNormal("rater_sd", -0.5, 1)
        origin_sd = pt.sqrt(25 + item_sd**2 / ratings.item_count + rater_sd**2 / ratings.rater_count)
        origin = pm.Normal("origin", 0, origin_sd)
        person = pm.Normal("person", origin, person_sd, shape=ratings.person_count)
        item = pm.ZeroSumNormal("item", item_sd, shape=ratings.item_count)
        rater = pm.ZeroSumNormal("rater", rater_sd, shape=ratings.rater_count)
        whitened_contrasts = pm.Normal("whitened_contrasts", shape=ratings.threshold_count - 1)
        cholesky_factor = np.linalg.cholesky(build_threshold_covariance(ratings.threshold_count))
        thresholds = build_contrast_matrix(ratings.threshold_count) @ cholesky_factor @ whitened_contrasts
        threshold_sums = pt.cumsum(thresholds)

        location = person - rater[ratings.rater] - item[:, None, None]
        odds = pt.exp(location)
        coefficients = pt.exp(-threshold_sums)
        normalizer_minus_one = 0.0
        for index in reversed(range(ratings.threshold_count)):  # Horner's rule
            normalizer_minus_one = (normalizer_minus_one + coefficients[index]) * odds
        location_terms = ratings.is_rated * (ratings.score * location - pt.log1p(normalizer_minus_one))
        category_counts = np.bincount(ratings.score[ratings.is_rated])[1:]
        pm.Potential("ratings", location_terms.sum() - category_counts @ threshold_sums)

    compiled_model = nutpie.compile_pymc_model(model)
    trace = nutpie.sample(compiled_model, chains=CHAIN_COUNT, tune=warmup, draws=draws, seed=0, progress_bar=False)
    return {name: trace.posterior[name].values for name in ("person", "item", "rater")}


if __name__ == "__main__":
    handle_invocation(sample_posterior)
