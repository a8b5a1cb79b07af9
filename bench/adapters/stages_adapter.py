"""Time each stage of an analysis once, after a warm-up on the first rows.

`--baseline` runs this module against earlier commits, so it uses only fastrater's documented API.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
import polars as pl

import fastrater as fr
from bench.adapters.protocol import AdapterResult, handle_invocation
from bench.processes import create_temporary_directory

WARMUP_ROW_COUNT = 2_000


def time_stages(data_path: Path, read_options: dict[str, Any]) -> AdapterResult:
    """Return the seconds of each stage by name, and whether the fit `converged`. `data_path` is a Parquet file."""
    frame = pl.read_parquet(data_path)
    _run_analysis(frame.head(WARMUP_ROW_COUNT), read_options)
    fr.describe(fr.read(data_path, **read_options))  # large data use separate sorting and counting kernels
    return _run_analysis(frame, read_options)


def _run_analysis(frame: pl.DataFrame, read_options: dict[str, Any]) -> AdapterResult:
    seconds: dict[str, float] = {}

    @contextmanager
    def time_stage(name: str) -> Iterator[None]:
        start_time = time.perf_counter()
        yield
        seconds[name] = time.perf_counter() - start_time

    with create_temporary_directory() as directory:
        csv_path = Path(directory) / "ratings.csv"
        parquet_path = Path(directory) / "ratings.parquet"
        fit_path = Path(directory) / "fit.h5"
        frame.write_csv(csv_path)
        frame.write_parquet(parquet_path)
        pandas_frame = pd.DataFrame({column.name: column.to_numpy() for column in frame})

        for format_name, source in {"CSV": csv_path, "pandas": pandas_frame, "Parquet": parquet_path}.items():
            with time_stage(format_name):
                ratings = fr.read(source, **read_options)
        with time_stage("fit"):
            fit = fr.fit(ratings, method="em")
        with time_stage("tables"):
            str(fit)
            for name in fit.tables:
                fit.table(name).write_csv(csv_path)
        with time_stage("save, load"):
            fit.save(fit_path)
            fr.load(fit_path)
        with time_stage("predict"):
            fit.predictions(ratings)
        with time_stage("score"):
            fit.score(ratings)
        with time_stage("describe"):
            fr.describe(ratings)
        statistics = fit.statistics
        with time_stage("statistics"):
            statistics.facets()
            statistics.categories()
            statistics.unexpected()
            statistics.components()
        with time_stage("report"):
            fr.report(fr.load(fit_path), Path(directory) / "report.html")
    return seconds | {"converged": fit.converged}


if __name__ == "__main__":
    handle_invocation(time_stages)
