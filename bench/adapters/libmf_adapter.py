"""LIBMF: matrix factorisation by parallel stochastic gradient descent."""

from pathlib import Path

import numpy as np
from libmf import mf

from bench.adapters.protocol import (
    CORE_COUNT,
    AdapterResult,
    compute_test_errors,
    handle_invocation,
    load_columns,
    split_train_test,
    time_call,
)


def factorize_ratings(data_path: Path, rank: int, epoch_count: int, l2_penalty: float) -> AdapterResult:
    """Return the test errors and the fit's `seconds`, which exclude converting the input."""
    train, test = split_train_test(load_columns(data_path))
    triples = np.stack([train.pop(name) for name in ("person", "item", "score")], axis=1, dtype=np.float32)
    penalties = {"lambda_p1": 0, "lambda_q1": 0, "lambda_p2": l2_penalty, "lambda_q2": l2_penalty}
    bin_count = max(20, 2 * CORE_COUNT + 1)
    model = mf.MF(k=rank, nr_iters=epoch_count, nr_threads=CORE_COUNT, nr_bins=bin_count, quiet=True, **penalties)
    _, seconds = time_call(lambda: model.fit(triples))
    pairs = np.stack([test["person"], test["item"]]).T  # `MF.predict` assumes Fortran order
    return compute_test_errors(model.predict(pairs), test) | {"seconds": seconds}


if __name__ == "__main__":
    handle_invocation(factorize_ratings)
