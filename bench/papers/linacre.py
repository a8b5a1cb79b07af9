"""Held-out RMSE of the models that Linacre reports: unpooled, as he fitted them, and with fastrater's defaults."""

from pathlib import Path

import numpy as np

import fastrater as fr
from bench import datasets
from bench.adapters.protocol import load_columns, split_train_test
from bench.papers.experiment import ExperimentRun, format_markdown_table
from bench.papers.published import LINACRE_RMSE

CONVENTION_LABELS = {"paper": "unpooled", "default": "default"}


def build_sections(run: ExperimentRun) -> dict[str, str]:
    """Return the table of published and replicated RMSEs, keyed by its marker."""
    data_paths = {
        "MovieLens": datasets.prepare_movielens(),
        "Netflix-shaped": datasets.prepare_netflix("10M", run.quick),
    }
    columns = {}
    for name, data_path in data_paths.items():
        for convention, label in CONVENTION_LABELS.items():
            key = f"linacre-{data_path.stem}-{convention}"
            columns[f"{name}, {label}"] = run.load_or_compute(key, _evaluate_models, data_path, convention)
    rows = [
        [model if model == "mean" else f"`{model}`", published_rmse, *(column[model] for column in columns.values())]
        for model, published_rmse in LINACRE_RMSE.items()
    ]
    return {"linacre": format_markdown_table(["predictor", "published", *columns], rows)}


def _evaluate_models(run: ExperimentRun, data_path: Path, convention: str) -> dict[str, str]:
    """Return "RMSE ± standard error" by model.

    For `andrich` the standard error is that of its RMSE, and for any other model that of its paired difference from
    `andrich`. Both use the delta method: a - b = (a^2 - b^2) / (a + b).
    """
    train, test = split_train_test(load_columns(data_path))
    train_ratings = fr.Ratings.from_arrays(**train)
    test_ratings = fr.Ratings.from_arrays(**test)
    squared_errors = {"mean": (test["score"] - train["score"].mean()) ** 2}
    unconverged_models = set()
    for model in LINACRE_RMSE:
        if model == "mean":
            continue
        fit = fr.fit(train_ratings, model, method="em", convention=convention, threads=run.threads)
        squared_errors[model] = (test["score"] - fit.predict(test_ratings)) ** 2
        if not fit.converged:
            unconverged_models.add(model)

    andrich_rmse = np.sqrt(squared_errors["andrich"].mean())
    cells = {}
    for model, model_errors in squared_errors.items():
        rmse = np.sqrt(model_errors.mean())
        differences = model_errors if model == "andrich" else model_errors - squared_errors["andrich"]
        standard_error = differences.std() / (rmse + andrich_rmse) / np.sqrt(len(differences))
        suffix = " (not converged)" if model in unconverged_models else ""
        cells[model] = f"{rmse:.4f} ± {standard_error:.4f}{suffix}"
    return cells
