"""Predictive models: fitting time and held-out RMSE, against matrix factorisation libraries and `andrich`."""

import numpy as np

from bench import datasets
from bench.processes import run_adapter, run_command
from bench.tables import ResultTable

RANK = 32
RASCH_SVD_SETTINGS = {"task": "predict", "model": "rasch-svd", "rank": RANK}
LIBMF_SETTINGS = {  # the penalties are tuned on these data sets
    "10M": {"rank": RANK, "l2_penalty": 0.028},
    "100M": {"rank": RANK, "l2_penalty": 0.02},
}
LIBMF_EPOCH_COUNT = 16
PREDICTIVE_MODELS = ("pcm", "person-style", "rasch-svd", "svd", "knn", "knn-person", "boltzmann")


def measure_low_rank(table: ResultTable, quick: bool) -> None:
    """Compare `rasch-svd` by `em` with LIBMF. On 100M ratings, also measure prediction, peak memory and reading."""
    pair_count = 28_000 if quick else 2_800_000
    for size, min_speedup in (("10M", 3), ("100M", 5)):
        data_path = datasets.prepare_netflix(size, quick)
        result = run_adapter("fastrater", data_path, **RASCH_SVD_SETTINGS, method="em", pair_count=pair_count)
        libmf = run_adapter("libmf", data_path, **LIBMF_SETTINGS[size], epoch_count=LIBMF_EPOCH_COUNT)
        fit_seconds = result["from_arrays_seconds"]
        table.add_speedup(f"{size}: fit from arrays", fit_seconds, "LIBMF", libmf["seconds"], minimum=min_speedup)
        table.add_rmse(f"{size}: held-out RMSE", result["rmse"], "LIBMF", libmf["rmse"])
    table.add_ratio("100M: predicting 2.8M pairs", result["predict_seconds"], "fit", fit_seconds, " s", maximum=0.25)

    usage = run_command("fit", datasets.convert_to_parquet(data_path), "--model", "rasch-svd", "--rank", str(RANK))
    table.add_value("100M: peak memory of `fastrater fit` from Parquet", usage["peak_gigabytes"], " GB", maximum=2.5)

    label = "100M: reading the Netflix file format"
    with table.record_errors(label):
        warmup_directory = datasets.convert_to_netflix_files(datasets.prepare_netflix("100M", quick=True))
        data_directory = datasets.convert_to_netflix_files(data_path)
        result = run_adapter("fastrater", data_directory, task="read", warmup_path=str(warmup_directory))
        table.add_ratio(label, result["seconds"], "fit", fit_seconds, " s", maximum=2)


def measure_low_rank_mcmc(table: ResultTable, quick: bool) -> None:
    """Measure 100 sweeps of `rasch-svd` by `mcmc` on 100M ratings."""
    data_path = datasets.prepare_netflix("100M", quick)
    mcmc = run_adapter("fastrater", data_path, **RASCH_SVD_SETTINGS, method="mcmc", chains=1, warmup=20, draws=80)
    em = run_adapter("fastrater", data_path, **RASCH_SVD_SETTINGS, method="em")
    table.add_rmse("held-out RMSE", mcmc["rmse"], "`em`", em["rmse"])
    table.add_value("peak memory", mcmc["peak_gigabytes"], " GB", maximum=6)

    # The difference between two runs excludes LIBMF's initialisation.
    one_epoch = run_adapter("libmf", data_path, **LIBMF_SETTINGS["100M"], epoch_count=1)
    seven_epochs = run_adapter("libmf", data_path, **LIBMF_SETTINGS["100M"], epoch_count=7)
    epoch_seconds = (seven_epochs["seconds"] - one_epoch["seconds"]) / 6
    table.add_ratio("time per sweep", mcmc["sweep_seconds"], "LIBMF epoch", epoch_seconds, " s", maximum=3)


def measure_smurff(table: ResultTable, quick: bool) -> None:
    """Compare `rasch-svd` by `mcmc` with SMURFF on 10M ratings."""
    data_path = datasets.prepare_netflix("10M", quick)
    result = run_adapter("fastrater", data_path, **RASCH_SVD_SETTINGS, method="mcmc")
    smurff = run_adapter("smurff", data_path, rank=RANK, warmup=20, draws=80)
    table.add_speedup("fit from arrays", result["from_arrays_seconds"], "SMURFF", smurff["seconds"], minimum=5)
    table.add_rmse("held-out RMSE", result["rmse"], "SMURFF", smurff["rmse"])


def measure_movielens(table: ResultTable, quick: bool) -> None:
    """Compare `rasch-svd`, with its default settings, with myFM on MovieLens 100K."""
    data_path = datasets.prepare_movielens()
    result = run_adapter("fastrater", data_path, task="predict", model="rasch-svd", method="em")
    myfm = run_adapter("myfm", data_path, rank=RANK, sweep_count=10 if quick else 100)
    table.add_speedup("fit from arrays", result["from_arrays_seconds"], "myFM", myfm["seconds"], minimum=10)
    table.add_rmse("held-out RMSE", result["rmse"], "myFM", myfm["rmse"])


def measure_predictors(table: ResultTable, quick: bool) -> None:
    """Compare each model's held-out RMSE on real ratings with `andrich`'s, within one paired standard error."""
    for name, prepare_dataset in (("MovieLens", datasets.prepare_movielens), ("lectures", datasets.prepare_lectures)):
        data_path = prepare_dataset()
        andrich = run_adapter("fastrater", data_path, task="predict", model="andrich", method="em")
        for model in PREDICTIVE_MODELS:
            label = f"{name}: `{model}`"
            with table.record_errors(label):
                method = "mcmc" if model == "boltzmann" else "em"
                result = run_adapter("fastrater", data_path, task="predict", model=model, method=method)
                # The mean of `differences` is the difference in RMSE, since a^2 - b^2 = (a - b)(a + b).
                rmse_sum = result["rmse"] + andrich["rmse"]
                differences = (result["squared_errors"] - andrich["squared_errors"]) / rmse_sum
                paired_se = differences.std() / np.sqrt(differences.size)
                table.add_rmse(label, result["rmse"], "`andrich`", andrich["rmse"], tolerance=paired_se)
