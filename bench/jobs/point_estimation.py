"""`em` against PyPI's `mirt`, and `jmle` against TAM: time and accuracy on simulated ratings."""

from pathlib import Path

import numpy as np

from bench import datasets
from bench.processes import run_adapter
from bench.tables import ResultTable

RMSE_TOLERANCE = 0.001  # logits


def measure_em(table: ResultTable, quick: bool) -> None:
    """Compare `mfrm` by `em` with `mirt`."""
    for size, min_speedup in (("M", 10), ("L", 50)):
        compare_with_mirt(table, size, datasets.prepare_simulated(size, quick), "mfrm", min_speedup)


def measure_item_models(table: ResultTable, quick: bool) -> None:
    """Compare the item models by `em` with `mirt`."""
    for model in ("pcm", "gpcm", "grm"):
        with table.record_errors(f"`{model}`"):
            data_path = datasets.prepare_simulated("100,000 x 20", quick)
            compare_with_mirt(table, f"`{model}`", data_path, model, min_speedup=10)


def measure_jmle(table: ResultTable, quick: bool) -> None:
    """Compare `pcm` by `jmle` with TAM's `tam.jml`."""
    data_path = datasets.prepare_simulated("100,000 x 20", quick)
    result = run_adapter("fastrater", data_path, task="estimate", model="pcm", method="jmle")
    tam = run_adapter("tam", data_path)
    table.add_speedup("time", result["seconds"], "TAM", tam["seconds"], minimum=10)
    table.add_value("SD of the differences from TAM's abilities", np.std(result["person"] - tam["person"]), " logits")


def compare_with_mirt(table: ResultTable, prefix: str, data_path: Path, model: str, min_speedup: float) -> None:
    """Add the speedup over `mirt`, and both programs' RMSEs against the generating measures."""
    result = run_adapter("fastrater", data_path, task="estimate", model=model, method="em")
    mirt = run_adapter("mirt", data_path, model=model)
    table.add_speedup(f"{prefix}: time", result["seconds"], "mirt", mirt["seconds"], minimum=min_speedup)
    with np.load(data_path) as arrays:
        for facet in ("person", "rater"):
            if facet not in mirt:
                continue
            # The programs identify the origin differently, so the RMSE is taken about the mean difference.
            true_measures = arrays[f"true_{facet}"]
            rmse = np.std(result[facet] - true_measures)
            mirt_rmse = np.std(mirt[facet] - true_measures)
            table.add_rmse(f"{prefix}: RMSE of {facet}s", rmse, "mirt", mirt_rmse, RMSE_TOLERANCE)
