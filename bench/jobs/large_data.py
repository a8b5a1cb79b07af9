"""Measurement models on 10 to 100 million ratings: time, peak memory and thread scaling."""

from pathlib import Path
from typing import Any

from bench import datasets
from bench.adapters.protocol import CORE_COUNT
from bench.processes import run_adapter, run_command
from bench.tables import ResultTable, format_value

RATER_MODELS = ("patz1999", "ueno2008", "uto2016", "hrm", "gmfrm", "full")
ITEM_MODELS = ("rasch", "andrich", "grouped", "pcm", "person-style", "gpcm", "grm", "steps-success", "steps-failure")
EM_SETTINGS = {"task": "estimate", "method": "em"}
ANDRICH_MCMC_SETTINGS = {"task": "sample", "model": "andrich", "return_draws": False}


def measure_large_em(table: ResultTable, quick: bool) -> None:
    """Measure `andrich` by `em` on 100M ratings: the fit, its speedup on two threads, sorting and peak memory."""
    data_path = datasets.prepare_netflix("100M", quick)
    serial = run_adapter("fastrater", data_path, **EM_SETTINGS, model="andrich", threads=1)
    parallel = run_adapter("fastrater", data_path, **EM_SETTINGS, model="andrich", threads=2)
    numpy_seconds = run_adapter("numpy", data_path)["seconds"]
    table.add_ratio("fit from arrays", parallel["from_arrays_seconds"], "NumPy pass", numpy_seconds, " s", maximum=6)
    table.add_speedup("fit on two threads", parallel["seconds"], "one thread", serial["seconds"], minimum=1.7)

    store_seconds = run_adapter("fastrater", datasets.convert_to_item_order(data_path), task="store")["seconds"]
    label = "building the store from item order, with non-contiguous ids"
    table.add_ratio(label, store_seconds, "NumPy pass", numpy_seconds, " s", maximum=3)

    usage = run_command("fit", datasets.convert_to_parquet(data_path), "--model", "andrich", "--method", "em")
    table.add_value("peak memory of `fastrater fit` from Parquet", usage["peak_gigabytes"], " GB", maximum=2.5)


def measure_large_mcmc(table: ResultTable, quick: bool) -> None:
    """Measure `andrich` by `mcmc`: a sweep's speedup on two threads on 10M ratings, and a whole fit on 100M."""
    data_path = datasets.prepare_netflix("10M", quick)
    # With one chain, any speedup comes from parallelism within a pass over the ratings.
    settings = ANDRICH_MCMC_SETTINGS | {"chains": 1, "warmup": 20, "draws": 20}
    serial_seconds = run_adapter("fastrater", data_path, **settings, threads=1)["sweep_seconds"]
    parallel_seconds = run_adapter("fastrater", data_path, **settings, threads=2)["sweep_seconds"]
    table.add_speedup("10M: time per sweep on two threads", parallel_seconds, "one thread", serial_seconds, minimum=1.7)

    data_path = datasets.prepare_netflix("100M", quick)
    result = run_adapter("fastrater", data_path, **ANDRICH_MCMC_SETTINGS, chains=2, warmup=30, draws=200)
    numpy_seconds = run_adapter("numpy", data_path)["seconds"]
    table.add_ratio("100M: time per sweep", result["sweep_seconds"], "NumPy pass", numpy_seconds, " s", maximum=1.5)
    table.add_value("100M: two chains of 200 draws, with diagnostics", result["seconds"], " s")
    table.add_value("100M: peak memory", result["peak_gigabytes"], " GB", maximum=4)


def measure_catalogue(table: ResultTable, quick: bool) -> None:
    """Time every measurement model by `em` on 10M ratings, and the two with the most thresholds on 100M."""
    data_path = datasets.prepare_simulated("XL", quick)
    mfrm_seconds = run_adapter("fastrater", data_path, **EM_SETTINGS, model="mfrm")["seconds"]
    for model in RATER_MODELS + ITEM_MODELS:
        label = f"XL: `{model}`"
        with table.record_errors(label):
            excluded_column = "rater" if model in ITEM_MODELS else ""
            result = run_adapter("fastrater", data_path, **EM_SETTINGS, model=model, excluded_column=excluded_column)
            table.add_ratio(label, result["seconds"], "`mfrm`", mfrm_seconds, " s", maximum=10)

    for model in ("pcm", "person-style"):
        label = f"100M: `{model}`"
        with table.record_errors(label):
            result = run_adapter("fastrater", datasets.prepare_netflix("100M", quick), **EM_SETTINGS, model=model)
            table.add_value(label, result["seconds"], " s")


def measure_threads(table: ResultTable, quick: bool) -> None:
    """Time several workloads on 1, 2, 4 ... threads, up to the core count."""
    thread_counts = [2**exponent for exponent in range(CORE_COUNT.bit_length())]
    netflix_path = datasets.prepare_netflix("100M", quick)
    extra_large_path = datasets.prepare_simulated("XL", quick)
    item_data_path = datasets.prepare_simulated("100,000 x 20", quick)
    short_chain_options = {"method": "mcmc", "chains": 1, "warmup": 10, "draws": 10}
    workloads: list[tuple[str, Path, dict[str, Any]]] = [
        ("building the store, 100M", netflix_path, {}),
        ("`andrich` by `em`, 100M", netflix_path, {"model": "andrich"}),
        ("`rasch-svd` by `em`, 100M", netflix_path, {"model": "rasch-svd"}),
        ("`mfrm` by `em`, XL", extra_large_path, {"method": "em"}),
        ("`gpcm` by `em`, 100,000 x 20", item_data_path, {"model": "gpcm", "method": "em"}),
        ("`mfrm`, one chain of 20 sweeps, XL", extra_large_path, short_chain_options),
        ("`mfrm`, four chains to convergence, M", datasets.prepare_simulated("M", quick), {"method": "mcmc"}),
    ]
    table.start_table("threads", *map(str, thread_counts), "speedup")
    for label, data_path, fit_options in workloads:
        with table.record_errors(label):
            result = run_adapter("fastrater", data_path, task="scaling", thread_counts=thread_counts, **fit_options)
            durations = result["seconds"]
            cells = [format_value(seconds, " s") for seconds in durations]
            table.add_row(label, *cells, format_value(durations[0] / durations[-1], "x"))
