"""Excel and OpenDocument workbooks."""

from dataclasses import replace

import fastexcel
import polars as pl

from fastrater.errors import InputError, format_option
from fastrater.ratings.formats.files import InputFile
from fastrater.ratings.table import HEADER_SEARCH_ROW_COUNT, ColumnMapping, TextTable, translate_read_errors
from fastrater.ratings.text import format_values, normalize_label, quote_value


def read_workbook(file: InputFile, mapping: ColumnMapping, sheet: str | int | None) -> TextTable:
    """Read `sheet` or, if it is None, the sheet whose header row has the most expected headers."""
    with translate_read_errors(file.name, fastexcel.FastExcelError), file.open() as stream:
        workbook = fastexcel.read_excel(stream.read())
        sheet_names = workbook.sheet_names
        if sheet is not None:
            sheet_names = [_find_sheet(str(sheet), sheet_names, file.name)]
        frames = {
            name: workbook.load_sheet(name, header_row=None, skip_rows=0, dtypes="string").to_polars()
            for name in sheet_names
        }

    tables = {
        name: _build_sheet_table(file.name, name, frame, mapping)
        for name, frame in frames.items()
        if not frame.is_empty()
    }
    if not tables:
        raise InputError(f"There are no rows in {file.name}: {'it' if sheet is None else 'that sheet'} is empty.")

    match_counts = {name: mapping.score_header_row(table.headers)[0] for name, table in tables.items()}
    max_match_count = max(match_counts.values())
    best_names = [name for name, count in match_counts.items() if count == max_match_count]
    if len(best_names) > 1 and max_match_count > 0:
        raise InputError(
            f"Several sheets of {file.name} hold ratings: {format_values(best_names)}. "
            f"Choose one, as in {format_option('sheet', best_names[0])}."
        )
    return max((tables[name] for name in best_names), key=lambda table: len(table.headers))


def _find_sheet(sheet: str, sheet_names: list[str], source_name: str) -> str:
    """Return the name of the sheet that `sheet` selects: by name in any letter case, or else by number from 1."""
    names_by_number = {str(number): name for number, name in enumerate(sheet_names, 1)}
    names_by_label = {normalize_label(name): name for name in sheet_names}
    name = (names_by_number | names_by_label).get(normalize_label(sheet))
    if name is None:
        raise InputError(
            f"There is no sheet {quote_value(sheet)} in {source_name}. Its sheets are {format_values(sheet_names)}."
        )
    return name


def _build_sheet_table(source_name: str, sheet_name: str, cells: pl.DataFrame, mapping: ColumnMapping) -> TextTable:
    first_rows = cells.head(HEADER_SEARCH_ROW_COUNT).fill_null("").rows()
    header_index = mapping.find_header_row(first_rows)
    frame = cells.slice(header_index + 1).lazy()
    escaped_name = sheet_name.replace("{", "{{").replace("}", "}}")
    location_format = f"in row {{}} of the sheet '{escaped_name}'"
    table = TextTable.from_frame(source_name, frame, location_format, first_row_number=header_index + 2)
    table = replace(table, headers=list(first_rows[header_index]))
    return table.drop_empty_rows_and_columns(first_rows[header_index:])
