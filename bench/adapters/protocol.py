"""The adapters' calling convention, and their shared functions for loading ratings and timing calls."""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

# Arrays [rating] by name: person and score, and optionally item, rater and the mask `test`. The values are typed
# as Any so that the dictionary can be unpacked into `Ratings.from_arrays`.
type Columns = dict[str, Any]
type AdapterResult = dict[str, Any]  # scalars and arrays

CORE_COUNT = os.cpu_count() or 1
NETFLIX_COLUMN_NAMES = {"u": "person", "i": "item", "r": "score"}
MAX_REPETITIONS = 5
REPETITION_BUDGET_SECONDS = 1


def handle_invocation(adapter: Callable[..., AdapterResult]) -> None:
    """Parse the command line `DATA_PATH OUTPUT.npz SETTINGS_JSON`, and save `adapter(data_path, **settings)`."""
    data_path, output_path, settings_json = sys.argv[1:]
    np.savez(output_path, **adapter(Path(data_path), **json.loads(settings_json)))


def load_columns(data_path: Path) -> Columns:
    """Load the ratings of an .npz file, without the generating parameters `true_*`."""
    with np.load(data_path) as arrays:
        return {NETFLIX_COLUMN_NAMES.get(name, name): arrays[name] for name in arrays if not name.startswith("true_")}


def split_train_test(columns: Columns) -> tuple[Columns, Columns]:
    """Return the training and the test ratings. `columns` is emptied, so that large data are not in memory twice."""
    is_test = columns.pop("test")
    test = {name: column[is_test] for name, column in columns.items()}
    train = {name: columns.pop(name)[~is_test] for name in test}
    return train, test


def reshape_by_person(columns: Columns, name: str) -> np.ndarray:
    """Return a column as [person, rating]. The rows must be in person order, with an equal count per person."""
    person_count = columns["person"][-1] + 1
    return columns[name].reshape(person_count, -1).astype(np.int64)


def time_call[Result](function: Callable[[], Result], setup: Callable[[], None] = lambda: None) -> tuple[Result, float]:
    """Return the result of `function` and its minimum wall time in seconds.

    Short timings are noisy, so the call is repeated up to MAX_REPETITIONS times while the total is under
    REPETITION_BUDGET_SECONDS. `setup` runs before each repetition, and is not timed.
    """
    durations: list[float] = []
    while len(durations) < MAX_REPETITIONS and sum(durations) < REPETITION_BUDGET_SECONDS:
        setup()
        start_time = time.perf_counter()
        result = function()
        durations.append(time.perf_counter() - start_time)
    return result, min(durations)


def compute_test_errors(predictions: np.ndarray, test: Columns) -> AdapterResult:
    """Return `rmse` and `squared_errors` [test rating], after clipping `predictions` to the rating scale."""
    score = test["score"]
    squared_errors = (np.clip(predictions, score.min(), score.max()).astype(np.float64) - score) ** 2
    return {"rmse": np.sqrt(squared_errors.mean()), "squared_errors": squared_errors}
