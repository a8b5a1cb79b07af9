"""CSV and TSV files. This module detects the dialect and the header, and diagnoses errors. Polars parses the rows."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import polars as pl

from fastrater.errors import InputError
from fastrater.ratings.formats.files import InputFile
from fastrater.ratings.table import (
    HEADER_SEARCH_ROW_COUNT,
    ROW_NUMBER_COLUMN,
    ColumnMapping,
    TextTable,
    get_column_name,
)

_SEPARATORS = ",;\t|"
_SAMPLE_BYTE_COUNT = 1 << 20  # inspected at each end of the file
_MAX_MULTILINE_RECORD_LENGTH = 1 << 16  # beyond this, an open quotation mark is taken to be unmatched

_QUOTED_CELL_TEMPLATE = r'(?:^|(?<={separator})) *"(?:[^"]|"")*"(?={separator}|\s*$)'
# A row of MovieLens' u.data (tabs) or ratings.dat (::). These files have no header.
_MOVIELENS_ROW_PATTERN = re.compile(r"\d+(\t|::)\d+\1\d(?:\.\d)?\1\d{9,10}\s*")


class _Dialect(NamedTuple):
    """How a file's rows are delimited, and where they start."""

    separator: str
    newline: str
    headers: list[str]
    skipped_line_count: int  # the title and the header


def read_delimited(file: InputFile, mapping: ColumnMapping) -> TextTable:
    """Open a delimited text file as a lazy table, after validating its first lines and its last line."""
    head = file.read_head(_SAMPLE_BYTE_COUNT)
    newline = "\r" if head.count(b"\r") > 2 * head.count(b"\n") else "\n"
    lines = list(islice(_read_lines(file, newline), HEADER_SEARCH_ROW_COUNT))
    dialect = _detect_dialect(lines, newline, mapping)
    if not any(header.strip() for header in dialect.headers):
        raise InputError(f"There are no rows in {file.name}: it is empty.")

    sample_rows = [cells for _, cells in _parse_records(lines[dialect.skipped_line_count :], dialect.separator)]
    if any(_has_extra_cells(cells, dialect) for cells in sample_rows) or _is_last_line_truncated(file, dialect):
        raise _find_syntax_error(file, dialect) or InputError(
            f"The last line of {file.name} has too few cells: the file is truncated, or ends in a note. "
            "Save or copy it again, or delete that line."
        )

    column_count = max(map(len, [dialect.headers, *sample_rows]))
    frame = pl.scan_csv(
        file.content,
        has_header=False,
        separator=dialect.separator,
        eol_char=newline,
        skip_lines=dialect.skipped_line_count,
        schema={get_column_name(index): pl.String for index in range(column_count)},
        missing_columns="insert",
        raise_if_empty=False,
        glob=False,
    )
    # A quoted cell can contain line breaks. Polars evaluates these expressions only if a message needs a line number.
    line_counts = 1 + pl.sum_horizontal(pl.all().str.count_matches(newline, literal=True)).cast(pl.Int64)
    line_numbers = line_counts.cum_sum() - line_counts + dialect.skipped_line_count + 1
    frame = frame.with_columns(line_numbers.alias(ROW_NUMBER_COLUMN))
    table = _DelimitedTable(file.name, dialect.headers, frame, "on line {}", file, dialect)
    return table.drop_empty_rows_and_columns(sample_rows)


@dataclass(frozen=True)
class _DelimitedTable(TextTable):
    """A text table that can rescan its file to locate a syntax error."""

    file: InputFile
    dialect: _Dialect

    def collect(self, query: pl.LazyFrame) -> pl.DataFrame:
        """Execute a query. If parsing fails, find the invalid line, which Polars does not report."""
        try:
            return super().collect(query)
        except InputError as error:
            raise _find_syntax_error(self.file, self.dialect) or error from None


def _read_lines(file: InputFile, newline: str) -> Iterator[str]:
    """Yield the decoded lines. Raise InputError at the first that is not UTF-8."""
    with io.TextIOWrapper(file.open(), encoding="utf-8-sig", errors="surrogateescape", newline=newline) as stream:
        for line_number, line in enumerate(stream, 1):
            if re.search("[\udc80-\udcff]", line) or (line_number == 1 and "\0" in line):
                raise InputError(
                    f"Line {line_number} of {file.name} is not UTF-8 text: it has another encoding, or is not a table. "
                    "Save it as 'CSV UTF-8' or as an Excel workbook."
                )
            yield line


def _parse_records(lines: Iterable[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each record's last line number and its cells, up to the first syntax error."""
    reader = csv.reader((line.replace("\r", "") for line in lines), delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            yield reader.line_num, cells
    except csv.Error:
        return


def _detect_dialect(lines: list[str], newline: str, mapping: ColumnMapping) -> _Dialect:
    """Choose the separator and the record that together best match the expected header."""
    if lines and (match := _MOVIELENS_ROW_PATTERN.fullmatch(lines[0])):
        separator = match[1][0]  # "::" is parsed as two separators around an empty column
        headers = match[1].join(["userId", "movieId", "rating", "timestamp"]).split(separator)
        return _Dialect(separator, newline, headers, 0)

    candidates = [
        _Dialect(separator, newline, cells, line_number)
        for separator in _SEPARATORS
        for line_number, cells in _parse_records(lines, separator)
    ]
    if not candidates:
        return _Dialect(",", newline, [], 0)
    return candidates[mapping.find_header_row([candidate.headers for candidate in candidates])]


def _has_extra_cells(cells: list[str], dialect: _Dialect) -> bool:
    return any(cell.strip() for cell in cells[len(dialect.headers) :])


def _is_last_line_truncated(file: InputFile, dialect: _Dialect) -> bool:
    """Return whether the last line ends before its last cell. Polars would read the absent cells as blank."""
    tail = file.read_tail(_SAMPLE_BYTE_COUNT).decode(errors="replace")
    last_line = tail.rstrip("\r\n ").rpartition(dialect.newline)[2]
    ends_multiline_cell = last_line.count('"') % 2 == 1
    if ends_multiline_cell or not last_line.strip():
        return False
    cell_count = last_line.count(dialect.separator) + 1
    expected_cell_count = max(number for number, header in enumerate(dialect.headers, 1) if header.strip())
    return cell_count < expected_cell_count and (cell_count == 1 or not tail.endswith(dialect.newline))


def _find_syntax_error(file: InputFile, dialect: _Dialect) -> InputError | None:
    """Return the error for the first record with extra cells or invalid quoting. This scans the file in Python."""
    quoted_cell_pattern = re.compile(_QUOTED_CELL_TEMPLATE.format(separator=re.escape(dialect.separator)))
    numbered_lines = enumerate(_read_lines(file, dialect.newline), 1)
    record = ""
    record_line_number = 0
    for line_number, line in islice(numbered_lines, dialect.skipped_line_count, None):
        if not record:
            record_line_number = line_number
        record += line
        if record.count('"') % 2 and len(record) < _MAX_MULTILINE_RECORD_LENGTH:
            continue
        unquoted_record = quoted_cell_pattern.sub("x", record)
        if '"' in unquoted_record:
            break
        cells = unquoted_record.split(dialect.separator)
        if _has_extra_cells(cells, dialect):
            return InputError(
                f"Line {record_line_number} of {file.name} has {len(cells)} cells, and the header has "
                f"{len(dialect.headers)}. Put quotes around any cell that contains {dialect.separator!r}, "
                "or give every column a header."
            )
        record = ""

    if not record:
        return None
    return InputError(
        f"Line {record_line_number} of {file.name} has a quotation mark that does not enclose a whole cell, "
        'or the file is truncated. Remove the mark, or write it twice in a quoted cell, as in "5"" disk".'
    )
