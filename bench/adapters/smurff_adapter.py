"""SMURFF: Bayesian matrix factorisation by Gibbs sampling."""

from pathlib import Path

import numpy as np
import smurff
from scipy import sparse

from bench.adapters.protocol import (
    CORE_COUNT,
    AdapterResult,
    Columns,
    compute_test_errors,
    handle_invocation,
    load_columns,
    split_train_test,
    time_call,
)

NOISE_PRECISION = 1.6  # about 1 / the minimum attainable mean squared error


def sample_posterior(data_path: Path, rank: int, warmup: int, draws: int) -> AdapterResult:
    """Return the test errors and the sampler's `seconds`. SMURFF predicts while sampling, so they include that."""
    columns = load_columns(data_path)
    shape = (columns["person"].max() + 1, columns["item"].max() + 1)
    train, test = split_train_test(columns)
    mean_score = train["score"].mean()

    def build_centered_matrix(ratings: Columns) -> sparse.coo_matrix:
        return sparse.coo_matrix((ratings["score"] - mean_score, (ratings["person"], ratings["item"])), shape)

    sampler = smurff.TrainSession(
        num_latent=rank, burnin=warmup, nsamples=draws, num_threads=CORE_COUNT, seed=0, verbose=0
    )
    noise = smurff.FixedNoise(NOISE_PRECISION)
    sampler.addTrainAndTest(build_centered_matrix(train), build_centered_matrix(test), noise)
    predictions, seconds = time_call(sampler.run)
    mean_by_pair = {tuple(prediction.coords): prediction.pred_avg for prediction in predictions}
    centered_predictions = np.array([mean_by_pair[pair] for pair in zip(test["person"], test["item"], strict=True)])
    return compute_test_errors(mean_score + centered_predictions, test) | {"seconds": seconds}


if __name__ == "__main__":
    handle_invocation(sample_posterior)
