"""Conversion of wide tables, which have one column per item or per rater, to one row per rating."""

import numpy as np
import polars as pl

from fastrater.errors import InputError, format_option
from fastrater.ratings.encoding import categorize_text
from fastrater.ratings.limits import check_table_size
from fastrater.ratings.ratings import Ratings
from fastrater.ratings.table import (
    ROW_NUMBER_COLUMN,
    ColumnMapping,
    SourceTable,
    find_column,
    get_column_name,
    make_missing_column_error,
)
from fastrater.ratings.text import cast_to_text, format_values, quote_value, truncate_value
from fastrater_kernels.store import MISSING


def unpivot_table(
    table: SourceTable, mapping: ColumnMapping, facet: str, ignore: list[str]
) -> tuple[SourceTable, list[str]]:
    """Return a table with one row per score cell, in row-major order, and the headers of the ignored columns.

    The id columns keep their headers. The other headers become the column `facet`, and their cells the column "score".
    """
    if facet not in ("item", "rater"):
        raise InputError(
            f"{format_option('wide')} takes item or rater, whichever has a column each, not {quote_value(str(facet))}."
        )
    indices_by_role = mapping.resolve_indices(table.headers, table.name)
    if conflicts := [table.headers[indices_by_role[role]] for role in (facet, "score") if role in indices_by_role]:
        raise InputError(
            f"{format_option('wide', facet)} means one column per {facet}, but {table.name} has the column "
            f"{format_values(conflicts)}. Omit {format_option('wide', facet)}, or rename that column."
        )

    ignored_indices = []
    for header in ignore:
        index = find_column(header, table.headers, table.name)
        if index is None:
            raise make_missing_column_error(header, table.headers, table.name)
        ignored_indices.append(index)

    id_indices = list(indices_by_role.values())
    non_score_indices = {*id_indices, *ignored_indices}
    score_indices = [index for index in range(len(table.headers)) if index not in non_score_indices]
    if not score_indices:
        raise InputError(f"There are no columns of scores in {table.name}, only {format_values(table.headers)}.")

    headers = [*(table.headers[index] for index in id_indices), facet, "score"]
    frame = _unpivot_frame(table, id_indices, score_indices)
    long_table = _UnpivotedTable(table.name, headers, frame, table.location_format)
    return long_table, [table.headers[index] for index in ignored_indices]


def diagnose_non_score_column(ratings: Ratings, facet: str) -> str | None:
    """Return an error message if a wide table's column seems to hold a total, an age or a row number, or else None.

    Such a column has more than twice as many distinct scores as the upper quartile of the columns.
    """
    if ratings.categories is None:
        return None
    columns = ratings.facets[facet]
    is_used = np.zeros((len(columns.ids), MISSING + 1), bool)  # [column, category]
    is_used[columns.codes, ratings.categories] = True
    distinct_counts = is_used[:, :MISSING].sum(axis=1)
    typical_count = max(np.quantile(distinct_counts[distinct_counts > 0], 0.75, method="lower"), 2)
    if distinct_counts.max() <= 2 * typical_count:
        return None
    header = columns.ids[int(distinct_counts.argmax())]
    return (
        f"The column {quote_value(header)} of {ratings.account.source} has {distinct_counts.max()} distinct values, "
        f"and most have at most {typical_count}. "
        f"If it holds no ratings, exclude it with {format_option('ignore', truncate_value(header))}. "
        f"If it does, declare the scale: {format_option('scale', str(ratings.scale))}"
    )


def _unpivot_frame(table: SourceTable, id_indices: list[int], score_indices: list[int]) -> pl.LazyFrame:
    """Return the id columns, each cell's header, its score and its row number, for every cell of `score_indices`."""
    wide_frame = table.collect(table.frame)
    cell_count = len(wide_frame) * len(score_indices)
    check_table_size(cell_count, len(id_indices) + 2)
    cells = pl.int_range(cell_count, dtype=pl.UInt32, eager=True)
    cell_rows = cells // len(score_indices)
    cell_columns = cells % len(score_indices)

    headers = categorize_text(pl.Series([table.headers[index] for index in score_indices])).gather(cell_columns)
    scores = categorize_text(_concatenate_columns([wide_frame[get_column_name(index)] for index in score_indices]))
    scores = scores.gather(cell_columns * len(wide_frame) + cell_rows)
    ids = [categorize_text(wide_frame[get_column_name(index)]).gather(cell_rows) for index in id_indices]
    frame = pl.LazyFrame({get_column_name(index): column for index, column in enumerate([*ids, headers, scores])})
    return frame.with_columns(wide_frame[ROW_NUMBER_COLUMN].gather(cell_rows))


def _concatenate_columns(columns: list[pl.Series]) -> pl.Series:
    """Concatenate the columns, as strings unless they all have the same numeric type."""
    has_one_numeric_type = len({column.dtype for column in columns}) == 1 and columns[0].dtype.is_numeric()
    return pl.concat(columns if has_one_numeric_type else [cast_to_text(column) for column in columns])


class _UnpivotedTable(SourceTable):
    """A table whose rows are the cells of a wide table. Its last two columns are the cell's header and score."""

    def format_row_location(self, row: int) -> str:
        """Return the cell's source location, including its column."""
        header = self.collect(self.frame.select(get_column_name(len(self.headers) - 2)).slice(row, 1)).item()
        advice = f"the {format_option('ignore')} option excludes a column"
        return f"{super().format_row_location(row)} (column {quote_value(header)}; {advice})"
