"""Output of tables as an Excel workbook. Unlike a CSV file, it keeps an id such as 004512 as text in a spreadsheet."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

import polars as pl
from xlsxwriter import Workbook
from xlsxwriter.worksheet import Worksheet

from fastrater.errors import InputError
from fastrater.storage.files import write_atomically

MAX_SHEET_ROWS = 1_048_575  # Excel's limit, excluding the header
_MAX_SHEET_NAME_LENGTH = 28  # Excel's limit is 31, and a duplicate name gets a numeric suffix
_WORKBOOK_OPTIONS = {"constant_memory": True, "nan_inf_to_errors": True}


def write_sheets(tables: Sequence[tuple[str, pl.DataFrame]], path: Path) -> None:
    """Write a workbook atomically, with a worksheet for each (name, table) that has any columns."""
    for name, table in tables:
        if len(table) > MAX_SHEET_ROWS:
            raise InputError(
                f"The table '{name}' has {len(table):,} rows, and a worksheet holds at most {MAX_SHEET_ROWS:,}."
            )
    nonempty_tables = [(name, table) for name, table in tables if table.width]
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("wb") as file,
        Workbook(file, _WORKBOOK_OPTIONS) as workbook,
    ):
        for sheet_number, (name, table) in enumerate(nonempty_tables, 1):
            sheet_name = re.sub(r"[^\w -]", "_", name)[:_MAX_SHEET_NAME_LENGTH]
            if any(sheet.name.casefold() == sheet_name.casefold() for sheet in workbook.worksheets()):
                sheet_name = f"{sheet_name} {sheet_number}"
            _write_cells(workbook.add_worksheet(sheet_name), table)


def _write_cells(sheet: Worksheet, table: pl.DataFrame) -> None:
    """Write each column with the method for its type, so that no text is interpreted as a formula or a link."""
    table = table.cast({~(pl.selectors.numeric() | pl.selectors.boolean()): pl.String})
    writers_by_dtype: dict[pl.DataType, Callable[..., object]] = {
        pl.String(): sheet.write_string,
        pl.Boolean(): sheet.write_boolean,
    }
    writers = [writers_by_dtype.get(dtype, sheet.write_number) for dtype in table.dtypes]
    sheet.freeze_panes(1, 1)
    for column_index, header in enumerate(table.columns):
        sheet.write_string(0, column_index, header)
    for row_index, row in enumerate(table.iter_rows(), 1):
        for column_index, value in enumerate(row):
            if value is not None:
                writers[column_index](row_index, column_index, value)
