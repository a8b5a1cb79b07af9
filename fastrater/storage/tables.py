"""Output of tables as CSV, TSV, Parquet or Excel files."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import polars as pl

from fastrater.errors import InputError, format_option
from fastrater.ratings.text import FORMULA_PATTERN
from fastrater.storage.files import write_atomically

_LEADING_FORMULA_PATTERN = f"^{FORMULA_PATTERN}"
_GZIP_OPTIONS: dict[str, Any] = {"compression": "gzip", "compression_level": 3, "check_extension": False}


def write_table(table: pl.DataFrame, path: Path) -> None:
    """Write a table atomically, as Excel, Parquet or TSV by the extension of `path`, and otherwise as CSV.

    CSV and TSV are compressed if `path` ends in .gz.
    """
    file_name = path.name.lower()
    if file_name.endswith((".h5", ".xls", ".ods")) or path.is_dir():
        raise InputError(f"A table cannot be written to {path}. Name a .csv, .tsv, .parquet or .xlsx file.")
    if file_name.endswith(".xlsx"):
        from fastrater.storage.workbooks import write_sheets

        write_sheets([("table", table)], path)
        return
    with write_atomically(path) as temporary_path:
        if file_name.endswith(".parquet"):
            table.write_parquet(temporary_path)
        else:
            separator = "\t" if file_name.endswith((".tsv", ".tsv.gz")) else ","
            write_csv(table, temporary_path, separator, compress=file_name.endswith(".gz"))


def write_csv(table: pl.DataFrame, path: Path, separator: str = ",", compress: bool = False) -> None:
    """Write a delimited text file.

    Text that a spreadsheet would evaluate as a formula is escaped with a leading apostrophe, which `read` removes.
    """
    escaped_headers = pl.Series(table.columns, dtype=pl.String).str.replace(_LEADING_FORMULA_PATTERN, "'$1")
    escaped_text = pl.selectors.string().str.replace(_LEADING_FORMULA_PATTERN, "'$1")
    table = table.with_columns(escaped_text).rename(dict(zip(table.columns, escaped_headers, strict=True)))
    with path.open("wb") as file:
        table.write_csv(file, separator=separator, **(_GZIP_OPTIONS if compress else {}))


def check_not_input_path(output_path: Path, input_paths: Iterable[Path]) -> None:
    """Raise InputError if `output_path` is one of `input_paths`, in which a directory denotes its fit.h5."""
    for input_path in input_paths:
        file_path = input_path / "fit.h5" if input_path.is_dir() else input_path
        if output_path.exists() and file_path.exists() and output_path.samefile(file_path):
            raise InputError(
                f"Writing {output_path} would overwrite the input. Pass another path as {format_option('out')}."
            )
