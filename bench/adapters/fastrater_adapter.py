"""fastrater's Python API. A warm-up call compiles and loads the kernels before any timing.

`--baseline` runs this module against earlier commits, so it uses only fastrater's documented API.
"""

from collections.abc import Callable
from copy import copy
from pathlib import Path
from typing import Any

import h5py
import numba
import numpy as np
import polars as pl

import fastrater as fr
from bench.adapters.protocol import (
    AdapterResult,
    Columns,
    compute_test_errors,
    handle_invocation,
    load_columns,
    split_train_test,
    time_call,
)
from bench.processes import create_temporary_directory

WARMUP_ROW_COUNT = 250_000


def estimate_measures(data_path: Path, excluded_column: str = "", **fit_options: Any) -> AdapterResult:
    """Return the fit's timings, and the measures `person` and `rater` in id order.

    For the model `grouped` the items form two groups, and for `rasch` the scores are dichotomised at their median.
    """
    columns = _load_ratings(data_path)
    columns.pop(excluded_column, None)
    if fit_options["model"] == "grouped":
        columns["group"] = columns["item"] % 2
    if fit_options["model"] == "rasch":
        columns["score"] = (columns["score"] > np.median(columns["score"])).astype(np.int8)
    facets = columns.keys() & {"person", "rater"}
    fit, timings = _time_fit(columns, fit_options)
    return timings | {facet: fit.table(facet).sort(pl.col("id").cast(int))["measure"].to_numpy() for facet in facets}


def sample_posterior(data_path: Path, return_draws: bool = True, **fit_options: Any) -> AdapterResult:
    """Fit by MCMC and save `fit.h5`. Return the timings, and the draws [chain, draw, ...] read back from that file."""
    fit, timings = _time_fit(_load_ratings(data_path), fit_options | {"method": "mcmc"})
    with create_temporary_directory() as directory:
        fit_path = Path(directory) / "fit.h5"
        fit.save(fit_path)
        with h5py.File(fit_path) as file:
            variables = file["posterior"].items() if return_draws else ()
            return timings | {name: draws[()] for name, draws in variables if draws.ndim > 1}


def predict_test_ratings(data_path: Path, pair_count: int = 0, **fit_options: Any) -> AdapterResult:
    """Return the fit's timings and its test errors.

    With a `pair_count`, `predict_seconds` is the time from arrays of that many random (person, item) pairs to their
    predictions.
    """
    train, test = split_train_test(load_columns(data_path))
    fit, timings = _time_fit(train, fit_options)
    result = timings | compute_test_errors(fit.predict(fr.Ratings.from_arrays(**test)), test)
    if pair_count:
        rng = np.random.default_rng(0)
        pairs: Columns = {facet: rng.choice(test[facet], pair_count) for facet in ("person", "item")}
        _, result["predict_seconds"] = time_call(lambda: fit.predict(fr.Ratings.from_arrays(**pairs)))
    return result


def time_statistics(data_path: Path) -> AdapterResult:
    """Time an `em` fit, its tables (`table_seconds`), and its tables with all statistics (`statistics_seconds`)."""
    ratings = fr.Ratings.from_arrays(**_load_ratings(data_path))
    fit, timings = _time_fit(_load_ratings(data_path), {"method": "em"})

    def refit() -> None:
        """Replace the fit, because it caches its tables and statistics."""
        nonlocal fit
        fit = fr.fit(ratings, method="em", seed=0)

    def compute_tables() -> None:
        for name in fit.tables:
            fit.table(name)

    def compute_all_statistics() -> None:
        compute_tables()
        fit.statistics.facets()
        fit.statistics.categories()
        fit.statistics.unexpected()
        fit.statistics.bias("rater", "item")
        fit.statistics.components()

    compute_all_statistics()  # loads the kernels
    _, table_seconds = time_call(compute_tables, setup=refit)
    _, statistics_seconds = time_call(compute_all_statistics, setup=refit)
    return timings | {"table_seconds": table_seconds, "statistics_seconds": statistics_seconds}


def time_thread_scaling(data_path: Path, thread_counts: list[int], **fit_options: Any) -> AdapterResult:
    """Return `seconds` [thread count] from arrays to a fit, or to the sorted store if there are no `fit_options`."""
    columns = _load_ratings(data_path)

    def run_workload() -> object:
        ratings = fr.Ratings.from_arrays(**columns)
        return fr.fit(ratings, **fit_options) if fit_options else ratings.store

    run_workload()  # loads the kernels
    seconds = []
    for thread_count in thread_counts:
        numba.set_num_threads(thread_count)
        seconds.append(time_call(run_workload)[1])
    return {"seconds": seconds}


def time_store(data_path: Path) -> AdapterResult:
    """Return the `seconds` from arrays to the sorted store."""
    columns = _load_ratings(data_path)
    _ = fr.Ratings.from_arrays(**_select_warmup_rows(columns)).store
    _, seconds = time_call(lambda: fr.Ratings.from_arrays(**columns).store)
    return {"seconds": seconds}


def time_read(data_path: Path, warmup_path: str) -> AdapterResult:
    """Return the `seconds` of `fr.read(data_path)`. `warmup_path` is a small data set in the same format."""
    fr.read(warmup_path)
    _, seconds = time_call(lambda: fr.read(data_path))
    return {"seconds": seconds}


def _time_fit(columns: Columns, fit_options: dict[str, Any]) -> tuple[fr.Fit, AdapterResult]:
    """Return the fit, with its `seconds`, `from_arrays_seconds` and, for MCMC, `sweep_seconds`.

    `columns` is emptied, so that the fit's peak memory excludes the caller's arrays.
    """
    is_mcmc = fit_options["method"] == "mcmc"
    warmup_options: dict[str, Any] = fit_options | ({"warmup": 10, "draws": 10} if is_mcmc else {})
    fr.fit(fr.Ratings.from_arrays(**_select_warmup_rows(columns)), seed=0, **warmup_options)

    ratings, conversion_seconds = time_call(lambda: fr.Ratings.from_arrays(**columns))
    columns.clear()
    # Ratings caches its sorted store, so each repetition fits a shallow copy, and includes the sort.
    fit, seconds = time_call(lambda: fr.fit(copy(ratings), seed=0, **fit_options))
    if not fit.converged and fit_options.get("draws") is None:
        raise RuntimeError(f"the fit with options {fit_options} did not converge")
    timings = {"seconds": seconds, "from_arrays_seconds": conversion_seconds + seconds}
    if is_mcmc:
        timings["sweep_seconds"] = fit.timings["sampling"] / fit.sweeps
    return fit, timings


def _select_warmup_rows(columns: Columns) -> Columns:
    """Return a subset that needs the same kernels: the first persons whole, and a strided sample of the other rows."""
    stride = 1 + columns["score"].size // WARMUP_ROW_COUNT
    return {
        name: np.append(column[:WARMUP_ROW_COUNT], column[WARMUP_ROW_COUNT::stride]) for name, column in columns.items()
    }


def _load_ratings(data_path: Path) -> Columns:
    """Load all the ratings, without the test mask."""
    return {name: column for name, column in load_columns(data_path).items() if name != "test"}


TASKS: dict[str, Callable[..., AdapterResult]] = {
    "estimate": estimate_measures,
    "sample": sample_posterior,
    "predict": predict_test_ratings,
    "statistics": time_statistics,
    "scaling": time_thread_scaling,
    "store": time_store,
    "read": time_read,
}

if __name__ == "__main__":
    handle_invocation(lambda data_path, task, **settings: TASKS[task](data_path, **settings))
