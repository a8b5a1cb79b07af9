"""The output and exit status of commands. Imports are lazy, so that --help loads no large library."""

from pathlib import Path
from typing import TYPE_CHECKING

from typer import Exit

if TYPE_CHECKING:
    import polars as pl

_NOT_CONVERGED_EXIT_CODE = 3


def check_output_path(output_path: Path | None, *input_paths: str | Path | None) -> None:
    """Raise InputError if writing `output_path` would overwrite one of `input_paths`. None is skipped."""
    from fastrater.storage.tables import check_not_input_path

    if output_path:
        check_not_input_path(output_path, [Path(path) for path in input_paths if path])


def print_and_save_table(table: pl.DataFrame, output_path: Path | None, decimals: int = 3) -> None:
    """Print `table`, and write it to `output_path` unless that is None."""
    from fastrater.results.text import format_table

    print(format_table(table, decimals))
    save_table(table, output_path)


def save_table(table: pl.DataFrame, output_path: Path | None) -> None:
    """Write `table` in the format that the suffix of `output_path` names, unless that is None."""
    from fastrater.storage.tables import write_table

    if output_path:
        write_table(table, output_path)


def exit_unless_converged(converged: bool) -> None:
    """Exit with status 3 if the estimation did not converge."""
    if not converged:
        raise Exit(_NOT_CONVERGED_EXIT_CODE)
