"""Tables 6 to 9 of Uto and Ueno (2018), for public data sets or a user's ratings file."""

from pathlib import Path

import polars as pl

import fastrater as fr
from bench.papers.experiment import PAPER_MODELS, ExperimentRun, format_markdown_table
from bench.paths import find_public_file
from fastrater.simulation.judge_pairs import evaluate_reduced_panels

_DATASET_NAMES = ("sirt_ratings1", "immer11_mammograms")
_MAX_DOCUMENTED_ROW_COUNT = 12  # of Tables 6 and 7, in docs/papers.md


def build_sections(run: ExperimentRun) -> dict[str, str]:
    """Return the Markdown tables of each available public data set, by name. A quick run uses only the first."""
    return {
        name: run.load_or_compute(f"real-{name}-{run.replication_count}", _build_documented_tables, path)
        for name in _DATASET_NAMES[: 1 if run.quick else None]
        if (path := find_public_file(f"raters/{name}.csv"))
    }


def build_tables(path: Path, run: ExperimentRun, max_row_count: int | None = None) -> str:
    """Return the Markdown of Tables 6 to 9 for the ratings at `path`. `max_row_count` truncates Tables 6 and 7."""
    ratings = fr.read(path)
    comparison = fr.compare(ratings, list(PAPER_MODELS), convention="paper", threads=run.threads)
    criteria = comparison.table.select(
        "model", "parameters", "aic", "waic", "bic", "log_marginal", "difference_se", "converged"
    ).rename({"log_marginal": "ml", "difference_se": "SE of WAIC difference"})
    judge_pair_errors = evaluate_reduced_panels(comparison.fits.values(), ratings, 2, run.replication_count, 0)
    tables = {
        "Tables 6 and 7": _format_table(fr.describe(ratings, convention="paper")[:max_row_count], 2),
        "Table 8": _format_table(criteria, 1),
        "Table 9": _format_table(judge_pair_errors.drop("replications"), 3),
    }
    return "\n\n".join(f"{title}, for {path.name}:\n\n{table}" for title, table in tables.items())


def _build_documented_tables(run: ExperimentRun, path: Path) -> str:
    """Return the tables for the ratings at `path`, truncated for the documentation."""
    return build_tables(path, run, _MAX_DOCUMENTED_ROW_COUNT)


def _format_table(table: pl.DataFrame, decimals: int) -> str:
    """Return `table` as Markdown, with floats rounded to `decimals` and nulls as empty cells."""

    def format_cell(value: object) -> str:
        if value is None:
            return ""
        return f"{value:.{decimals}f}" if isinstance(value, float) else str(value)

    return format_markdown_table(table.columns, (list(map(format_cell, row)) for row in table.iter_rows()))
