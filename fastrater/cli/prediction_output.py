"""The output of `fastrater predict`: columns appended to the input rows, or a Netflix Prize submission."""

from pathlib import Path
from typing import Any

import polars as pl

from fastrater.fitting.interface import Fit, get_fit_state
from fastrater.ratings import read, read_table, submission
from fastrater.results.prediction import open_with_fit_options
from fastrater.storage.files import write_atomically


def append_predictions(fit: Fit, input_path: str, read_options: dict[str, Any]) -> pl.DataFrame:
    """Return the rows of `input_path` with the columns of `Fit.predictions`.

    An input column that has the name of a prediction column gets the suffix `_given`.
    """
    source, column_options = open_with_fit_options(get_fit_state(fit).metadata, input_path, read_options, scored=False)
    predictions = fit.predictions(source, **column_options)
    rows = read_table(source, **column_options)
    rows = rows.rename({name: f"{name}_given" for name in rows.columns if name in predictions.columns})
    return rows.hstack(predictions.with_columns(pl.selectors.float().cast(pl.Float64).round(8)))


def write_submission(fit: Fit, qualifying_path: str, output_path: Path) -> int:
    """Write the expected score for each row of a qualifying.txt, and return the number of predictions."""
    expected_scores = fit.predict(read(qualifying_path, scored=False))
    with write_atomically(output_path) as temporary_path:
        temporary_path.write_bytes(submission(qualifying_path, expected_scores).encode())
    return len(expected_scores)
