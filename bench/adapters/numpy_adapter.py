"""The reference time for large data: a "NumPy pass", which sums the scores by person and by item."""

from pathlib import Path

import numpy as np

from bench.adapters.protocol import AdapterResult, handle_invocation, load_columns, time_call


def time_numpy_pass(data_path: Path) -> AdapterResult:
    """Return the `seconds` of the two `np.bincount` calls."""
    columns = load_columns(data_path)

    def sum_scores() -> list[np.ndarray]:
        return [np.bincount(columns[facet], columns["score"]) for facet in ("person", "item")]

    sum_scores()  # the first call also incurs page faults
    _, seconds = time_call(sum_scores)
    return {"seconds": seconds}


if __name__ == "__main__":
    handle_invocation(time_numpy_pass)
