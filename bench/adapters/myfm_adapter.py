"""myFM: a Bayesian factorisation machine, with implicit-feedback features for both persons and items."""

from pathlib import Path

import myfm
import numpy as np
from scipy import sparse

from bench.adapters.protocol import (
    AdapterResult,
    Columns,
    compute_test_errors,
    handle_invocation,
    load_columns,
    split_train_test,
    time_call,
)


def sample_posterior(data_path: Path, rank: int, sweep_count: int) -> AdapterResult:
    """Return the test errors and the sampler's `seconds`."""
    columns = load_columns(data_path)
    person_count = columns["person"].max() + 1
    item_count = columns["item"].max() + 1
    train, test = split_train_test(columns)
    ones = np.ones(train["score"].size)
    incidence = sparse.csr_matrix((ones, (train["person"], train["item"])), (person_count, item_count))
    features = {"person": _build_features(incidence), "item": _build_features(incidence.T)}

    def build_blocks(ratings: Columns) -> list[myfm.RelationBlock]:
        return [myfm.RelationBlock(ratings[facet], features[facet]) for facet in features]

    def fit_model() -> myfm.MyFMRegressor:
        group_sizes = [person_count, item_count, item_count, person_count]
        regressor = myfm.MyFMRegressor(rank)
        return regressor.fit(None, train["score"], build_blocks(train), n_iter=sweep_count, group_shapes=group_sizes)

    model, seconds = time_call(fit_model)
    return compute_test_errors(model.predict(None, build_blocks(test)), test) | {"seconds": seconds}


def _build_features(incidence: sparse.spmatrix) -> sparse.csr_matrix:
    """Return [element, feature]: a one-hot indicator, followed by the element's row of `incidence` at unit norm."""
    rating_counts = np.asarray(incidence.sum(axis=1)).clip(1)
    return sparse.hstack([sparse.identity(incidence.shape[0]), incidence.multiply(rating_counts**-0.5)], format="csr")


if __name__ == "__main__":
    handle_invocation(sample_posterior)
