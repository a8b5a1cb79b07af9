"""Tables from any source, and the roles of their columns.

`SourceTable` holds a source's rows as a lazy frame. `ColumnMapping` detects the header row and each role's column.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Self

import polars as pl
from polars.exceptions import ColumnNotFoundError, PanicException, PolarsError, SchemaError

from fastrater.errors import InputError, format_option
from fastrater.ratings.encoding import EncodedColumn, factorize_batches, factorize_column, make_categorical_expression
from fastrater.ratings.limits import check_facets, check_table_size
from fastrater.ratings.text import (
    cast_to_text,
    check_column_type,
    format_values,
    normalize_label,
    quote_value,
    summarize_error,
)

ROW_NUMBER_COLUMN = "row_number"
ROWS_PER_BATCH = 1 << 22  # rows of one column that are held in memory unencoded
FACET_ROLES = ("person", "item", "rater")
ROLES = (*FACET_ROLES, "score")
HEADER_SEARCH_ROW_COUNT = 100

# The person, item and score headers of MovieLens' ratings.csv, and of RecBole's copy of it.
_MOVIELENS_HEADERS = [("userid", "movieid", "rating"), ("user_id:token", "item_id:token", "rating:float")]


def get_column_name(index: int) -> str:
    """Return a frame's name for a column. Headers cannot serve: they may be blank, repeated, or patterns to Polars."""
    return f"c{index}"


@dataclass(frozen=True)
class SourceTable:
    """A table from any source, which can name each row's location in that source.

    Attributes:
        name: the source's name, as messages show it.
        headers: the user's name of each column.
        frame: one column per header, named by `get_column_name`, and ROW_NUMBER_COLUMN.
        location_format: a template for a row's number, such as "on line {}".
    """

    name: str
    headers: list[str]
    frame: pl.LazyFrame
    location_format: str

    @classmethod
    def from_frame(cls, name: str, frame: pl.LazyFrame, location_format: str, first_row_number: int) -> Self:
        """Wrap a frame whose column names are the headers, and whose rows are numbered consecutively."""
        headers = frame.collect_schema().names()
        frame = frame.select(pl.nth(index).alias(get_column_name(index)) for index in range(len(headers)))
        return cls(name, headers, frame.with_row_index(ROW_NUMBER_COLUMN, first_row_number), location_format)

    def format_row_location(self, row: int) -> str:
        """Return the source location of the row with this index, such as "on line 3 of ratings.csv"."""
        return self._format_location(self.collect(self.frame.select(ROW_NUMBER_COLUMN).slice(row, 1)).item())

    def format_row_locations(self) -> list[str]:
        """Return the source location of every row."""
        row_numbers = self.collect(self.frame.select(ROW_NUMBER_COLUMN)).to_series()
        return [self._format_location(row_number) for row_number in row_numbers]

    def encode_columns(self, indices: Sequence[int]) -> list[EncodedColumn]:
        """Encode these columns. A long table is read by column and batch, so that memory stays near the codes' size."""
        row_count = self.collect(self.frame.select(pl.len())).item()
        check_table_size(row_count, len(indices))
        schema = self.frame.collect_schema()
        names = [get_column_name(index) for index in indices]
        for index, name in zip(indices, names, strict=True):
            check_column_type(self.headers[index], schema[name])

        if row_count <= ROWS_PER_BATCH:
            return [factorize_column(column) for column in self.collect(self.frame.select(names))]
        return [factorize_batches(self._read_batches(name, row_count)) for name in names]

    def to_text_frame(self) -> pl.DataFrame:
        """Return every column as strings, under its header. A repeated header gets its column number as a suffix."""
        frame = self.collect(self.frame.select(map(get_column_name, range(len(self.headers)))))
        columns: dict[str, pl.Series] = {}
        for number, (header, column) in enumerate(zip(self.headers, frame, strict=True), 1):
            unique_header = f"{header} ({number})" if header in columns else header
            columns[unique_header] = cast_to_text(column)
        return pl.DataFrame(columns)

    def collect(self, query: pl.LazyFrame) -> pl.DataFrame:
        """Execute a query on `frame`. Raise InputError if the source cannot be read."""
        with translate_read_errors(self.name):
            return query.collect(engine="streaming")

    def _format_location(self, row_number: int) -> str:
        return f"{self.location_format.format(row_number)} of {self.name}"

    def _read_batches(self, name: str, row_count: int) -> Iterator[pl.Series]:
        for start in range(0, row_count, ROWS_PER_BATCH):
            yield self.collect(self.frame.select(name).slice(start, ROWS_PER_BATCH)).to_series()


class TextTable(SourceTable):
    """A table from a text file or a worksheet: every cell is a string, and rows or columns may be empty."""

    def drop_empty_rows_and_columns(self, sample_rows: Sequence[Sequence[str]]) -> TextTable:
        """Drop the empty rows, and the columns that have no header and are empty in `sample_rows`."""
        rows = [self.headers, *sample_rows]
        nonempty_indices = {index for row in rows for index, cell in enumerate(row) if cell.strip()}
        indices = sorted(index for index in nonempty_indices if index < len(self.headers))
        headers = [self.headers[index].strip() or f"column {index + 1}" for index in indices]
        columns = [
            pl.col(get_column_name(old_index)).alias(get_column_name(new_index))
            for new_index, old_index in enumerate(indices)
        ]
        is_nonempty_row = pl.any_horizontal(pl.exclude(ROW_NUMBER_COLUMN).str.strip_chars() != "")
        return replace(
            self, headers=headers, frame=self.frame.filter(is_nonempty_row).select(ROW_NUMBER_COLUMN, *columns)
        )

    def encode_columns(self, indices: Sequence[int]) -> list[EncodedColumn]:
        """Encode these columns in one pass over the text."""
        columns = [make_categorical_expression(get_column_name(index)) for index in indices]
        frame = self.collect(self.frame.select(columns))
        check_table_size(len(frame), len(indices))
        return [factorize_column(frame.drop_in_place(name)) for name in frame.columns]


@contextmanager
def translate_read_errors(source_name: str, *extra_error_types: type[Exception]) -> Iterator[None]:
    """Convert errors of the operating system, of Polars and of `extra_error_types` to InputError."""
    error_types: tuple[type[BaseException], ...] = (OSError, PolarsError, PanicException, *extra_error_types)
    try:
        yield
    except (SchemaError, ColumnNotFoundError) as error:
        cause = f"its parts differ in their columns ({summarize_error(error)})"
        raise InputError(f"Cannot read {source_name}: {cause}.") from None
    except error_types as error:
        cause = getattr(error, "strerror", "") or f"it is damaged, truncated or not a table ({summarize_error(error)})"
        raise InputError(f"Cannot read {source_name}: {cause}.") from None


@dataclass(frozen=True)
class ColumnMapping:
    """The headers that the user specified. A role without one is looked up under its default header."""

    headers_by_role: dict[str, str]  # an additional facet is its own role

    @classmethod
    def from_options(cls, roles: Mapping[str, object], facets: Sequence[str]) -> ColumnMapping:
        """Build the mapping from each role's header (None if unspecified) and the headers of additional facets."""
        headers_by_role = {role: str(header) for role, header in roles.items() if header is not None}
        additional_facets = [
            name
            for name in dict.fromkeys(facets)
            if normalize_label(name) not in FACET_ROLES or normalize_label(name) in headers_by_role
        ]
        check_facets([*FACET_ROLES, *additional_facets])
        return cls(headers_by_role | {name: name for name in additional_facets})

    def score_header_row(self, row: Sequence[str]) -> tuple[int, int]:
        """Return a key that ranks candidate header rows: the counts of expected headers and of non-blank cells."""
        cells = {normalize_label(cell) for cell in row} - {""}
        expected_headers = [*_get_default_headers(row).values(), *self.headers_by_role.values()]
        match_count = len(cells & {normalize_label(header) for header in expected_headers})
        return match_count, sum(bool(cell.strip()) for cell in row)

    def find_header_row(self, rows: Sequence[Sequence[str]]) -> int:
        """Return the index of the first row with the highest `score_header_row`. The rows above it are a title."""
        return max(range(len(rows)), key=lambda index: self.score_header_row(rows[index]))

    def resolve_indices(self, headers: Sequence[str], source_name: str) -> dict[str, int]:
        """Return each role's index in `headers`: person, item and rater first, then the other roles."""
        indices: dict[str, int] = {}
        for role, header in self.headers_by_role.items():
            index = find_column(header, headers, source_name)
            if index is None:
                raise make_missing_column_error(header, headers, source_name)
            if index in indices.values():
                raise InputError(
                    f"The column {quote_value(header)} is named twice in the options. It can have only one role."
                )
            indices[role] = index

        for role, header in _get_default_headers(headers).items():
            index = None if role in indices else find_column(header, headers, source_name)
            if index is not None and index not in indices.values():
                indices[role] = index

        if "person" not in indices:
            advice = f" Name the column of those who were rated with the {format_option('person')} option."
            raise make_missing_column_error("person", headers, source_name, advice)
        return {role: indices[role] for role in FACET_ROLES if role in indices} | indices


def find_column(name: str, headers: Sequence[str], source_name: str) -> int | None:
    """Return the index of the header `name`, or None. Letter case matters only among headers that differ only in it."""
    matches = [index for index, header in enumerate(headers) if normalize_label(header) == normalize_label(name)]
    exact_matches = [index for index in matches if headers[index] == name]
    best_matches = exact_matches or matches
    if len(best_matches) > 1:
        raise InputError(
            f"There are {len(matches)} columns called {quote_value(name)} in {source_name}. Rename all but one."
        )
    return best_matches[0] if best_matches else None


def make_missing_column_error(name: str, headers: Sequence[str], source_name: str, advice: str = "") -> InputError:
    """Return the error for a column that is not among `headers`. `advice` is appended, so it starts with a space."""
    return InputError(
        f"There is no column {quote_value(name)} in {source_name}. Its columns are {format_values(headers)}.{advice}"
    )


def _get_default_headers(headers: Sequence[str]) -> dict[str, str]:
    """Return each role's default header: the role's name, or MovieLens' name if `headers` are those of MovieLens."""
    default_headers = {role: role for role in ROLES}
    labels = {normalize_label(header) for header in headers}
    for person, item, score in _MOVIELENS_HEADERS:
        if "person" not in labels and labels >= {person, item}:
            return default_headers | {"person": person, "item": item, "score": score}
    return default_headers
