"""Network traffic and memory of sharded fits on two local workers, for docs/large-data.md: `python -m bench.shards`.

Traffic is every byte sent on the loopback interface, so no other process should use it. Memory is peak resident set
size.
"""

import math
import resource
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager
from itertools import pairwise
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import polars as pl
import psutil
from distributed import Client

import fastrater as fr
from bench import datasets
from bench.adapters.protocol import load_columns
from bench.processes import create_temporary_directory
from fastrater.cluster.remote import RemoteShards
from fastrater.model.shards import ShardedStore

PART_COUNT = 5
WARMUP_ROW_COUNT = 300_000
WARMUP_FILE_NAME = "warmup.parquet"

type Metrics = dict[str, float]  # by row label


def main() -> None:
    """Fit each model in a single process and on a cluster, and print the metrics as Markdown table rows."""
    dataset_paths = {
        "mfrm": datasets.prepare_simulated("XL", quick=False),
        "rasch-svd": datasets.prepare_netflix("10M", quick=False),
    }
    for model, dataset_path in dataset_paths.items():
        with create_temporary_directory() as directory_name:
            directory = Path(directory_name)
            _run_in_subprocess(_write_parquet_parts, dataset_path, directory)
            local_estimates, local_metrics = _run_in_subprocess(_fit_locally, directory, model)
            distributed_estimates, distributed_metrics = _run_in_subprocess(_fit_on_cluster, directory, model)
        max_difference = np.abs(distributed_estimates - local_estimates).max()
        print(f"\n{model}: measures and standard errors differ by at most {max_difference:.1g} logits")
        for label, value in (distributed_metrics | local_metrics).items():
            print(f"| {label} | {value:,.4g} |")


def _run_in_subprocess[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """Return `function(*arguments)` from a newly spawned process, which has its own peak memory."""
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()


def _write_parquet_parts(dataset_path: Path, directory: Path) -> None:
    """Write the warm-up file and PART_COUNT parts. Rows are shuffled, so that each person spans all parts."""
    frame = pl.DataFrame(load_columns(dataset_path)).drop("test", strict=False)
    frame.head(WARMUP_ROW_COUNT).write_parquet(directory / WARMUP_FILE_NAME)
    rows_per_part = math.ceil(len(frame) / PART_COUNT)
    for index, part in enumerate(frame.sample(fraction=1, shuffle=True, seed=0).iter_slices(rows_per_part)):
        part.write_parquet(directory / f"part-{index}.parquet")


def _fit_locally(directory: Path, model: str) -> tuple[np.ndarray, Metrics]:
    """Return the estimates and the peak memory of a fit without a cluster."""
    estimates = _flatten_estimates(fr.fit(directory, model, method="em"))
    return estimates, {"peak memory of a single process without a cluster, MB": _get_peak_memory_mb()}


def _fit_on_cluster(directory: Path, model: str) -> tuple[np.ndarray, Metrics]:
    """Return the estimates, traffic and peak memory of a fit on two workers, after a fit that loads the kernels."""
    shuffle_traffic: list[float] = []  # cumulative MB, after the shuffle
    pass_traffic: list[float] = []  # cumulative MB, after each pass
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as client:
        fr.fit(directory / WARMUP_FILE_NAME, model, method="em", scheduler=client, threads=1)
        baseline_memory = max(client.run(_get_peak_memory_mb).values())
        baseline_traffic = _get_traffic_mb()
        with (
            _record_traffic(ShardedStore, ShardedStore.from_shards.__name__, shuffle_traffic),
            _record_traffic(RemoteShards, RemoteShards.update_reduce.__name__, pass_traffic),
        ):
            fit = fr.fit(directory, model, method="em", scheduler=client, threads=1)
        return _flatten_estimates(fit), {
            "number of passes": len(pass_traffic),
            "traffic to scan, shuffle and count, MB": shuffle_traffic[0] - baseline_traffic,
            "traffic per pass, MB": min(after - before for before, after in pairwise(pass_traffic)),
            "traffic after the last pass, MB": _get_traffic_mb() - pass_traffic[-1],
            "total traffic after the shuffle, MB": _get_traffic_mb() - shuffle_traffic[0],
            "peak memory per worker, MB": max(client.run(_get_peak_memory_mb).values()),
            "peak memory per worker before the fit, MB": baseline_memory,
            "peak memory of the client, including the scheduler, MB": _get_peak_memory_mb(),
        }


def _record_traffic(owner: type, method_name: str, readings: list[float]) -> AbstractContextManager[Any]:
    """Return a patch that appends the cumulative traffic to `readings` after each call of the method."""
    original_method = getattr(owner, method_name)

    def call_and_record(*arguments: Any) -> Any:
        result = original_method(*arguments)
        readings.append(_get_traffic_mb())
        return result

    return patch.object(owner, method_name, call_and_record)


def _flatten_estimates(fit: fr.Fit) -> np.ndarray:
    """Return every estimate and standard error of `fit` in one vector."""
    return np.concatenate([estimate[..., :2].ravel() for estimate in fit._state.result.estimates.values()])


def _get_traffic_mb() -> float:
    """Return the cumulative megabytes sent on the loopback interface."""
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent / 1e6


def _get_peak_memory_mb() -> float:
    """Return the peak resident set size of this process."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


if __name__ == "__main__":
    main()
