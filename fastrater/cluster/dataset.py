"""A Parquet data set as row ranges that workers read independently, and the first of two passes over it.

In this pass the workers collect the distinct ids and scores. The second pass is in `shuffle`.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from fastrater.cluster.workers import Workers
from fastrater.errors import InputError, format_option
from fastrater.ratings import InputSummary, Scale
from fastrater.ratings.encoding import EncodedColumn, Facet, factorize_column
from fastrater.ratings.scores import EncodedScores, read_scores
from fastrater.ratings.store import WEIGHT_COLUMN
from fastrater.ratings.table import ROLES, ColumnMapping, make_missing_column_error, translate_read_errors
from fastrater.ratings.text import check_column_type, to_string_list

ROWS_PER_PARTITION = 1 << 24  # the maximum for a row range, and the target maximum for a shard


@dataclass(frozen=True)
class RowRange:
    """Consecutive rows of one Parquet file."""

    path: Path
    start: int
    row_count: int
    schema: pl.Schema  # of the first file; other files may order their columns differently, or have all-null ones

    def read_column(self, column_index: int) -> EncodedColumn:
        """Read and factorize the column at `column_index` in `schema`."""
        with translate_read_errors(f"{self.path} on a worker"):
            table = _scan_file(self.path)
            name = self.schema.names()[column_index]
            expression = pl.nth(table.collect_schema().names().index(name)).cast(self.schema[name])
            column = table.select(expression).slice(self.start, self.row_count).collect().to_series()
        return factorize_column(column)

    def format_location(self, row: int) -> str:
        """Describe a row of this range for an error message."""
        return f"in row {self.start + row + 1} of {self.path}"


def list_row_ranges(source: object) -> list[RowRange]:
    """Return the row ranges of a Parquet file or a directory of part*.parquet files. Other sources have none."""
    if not isinstance(source, str | os.PathLike):
        return []
    with translate_read_errors(os.fspath(source)):
        files = _list_parquet_files(Path(source).expanduser().absolute())
        row_counts = {file: _scan_file(file).select(pl.len()).collect().item() for file in files}
        schemas = [_scan_file(file).collect_schema() for file in files]
    for file, schema in zip(files, schemas, strict=True):
        expected = schemas[0]
        if schema.keys() != expected.keys() or any(schema[name] not in (expected[name], pl.Null) for name in schema):
            raise InputError(f"The columns of {file} differ from those of {files[0]}, in their names or types.")
    return [
        RowRange(file, start, min(ROWS_PER_PARTITION, row_count - start), schemas[0])
        for file, row_count in row_counts.items()
        for start in range(0, row_count, ROWS_PER_PARTITION)
    ]


def _list_parquet_files(path: Path) -> list[Path]:
    if path.is_dir():
        return sorted(path.glob("part*.parquet"))
    if not path.is_file():
        return []
    with path.open("rb") as file:
        return [path] if file.read(4) == b"PAR1" else []


def _scan_file(path: Path) -> pl.LazyFrame:
    return pl.scan_parquet(path, glob=False)


_SUPPORTED_OPTIONS = (*ROLES, "weight", "facet", "missing", "scale")

type ValueTables = dict[str, pl.DataFrame]  # by facet and for "score": each distinct `value` with a `count` or `code`


@dataclass(frozen=True)
class DatasetScan:
    """The ids, scale and counts that `read` would return for a data set, without its rows."""

    row_ranges: list[RowRange]
    column_indices: dict[str, int]  # by facet, and for "score" and WEIGHT_COLUMN
    input_summary: InputSummary
    scale: Scale
    ids: dict[str, pl.Series]
    code_tables: ValueTables
    rows_per_person: np.ndarray


def scan_dataset(workers: Workers, source: str, row_ranges: list[RowRange], options: Mapping[str, Any]) -> DatasetScan:
    """Count the distinct values of each column on the workers, and infer the ids and the scale from them.

    Args:
        source: the data set's name in messages.
        options: keywords of `read`.
    """
    for name, value in options.items():
        if name not in _SUPPORTED_OPTIONS and value is not None:
            raise InputError(
                f"The {format_option(name)} option cannot be used in a sharded fit. "
                f"Omit the {format_option('scheduler')} option."
            )
    schema = row_ranges[0].schema
    headers = schema.names()
    column_indices = _select_columns(schema, source, options)
    counted_indices = {name: index for name, index in column_indices.items() if name != WEIGHT_COLUMN}
    futures = [workers.submit(_count_values, row_range, counted_indices) for row_range in row_ranges]
    tables = workers.reduce(_merge_value_counts, futures)

    facets = {
        name: Facet.from_column(factorize_column(table["value"])) for name, table in tables.items() if name != "score"
    }
    scores = _parse_scores(tables["score"], source, options)
    row_count = sum(row_range.row_count for row_range in row_ranges)
    used_count = row_count - sum(scores.excluded_counts.values())
    used_headers = {name: headers[index] for name, index in column_indices.items()}
    ignored_headers = [header for header in headers if header not in used_headers.values()]
    input_summary = InputSummary(
        source, row_count, used_count, scores.excluded_counts, None, used_headers, ignored_headers
    )
    if scores.deferred_error or scores.scale is None or scores.categories is None:
        raise InputError(scores.deferred_error or input_summary.format_no_scores_error())

    value_codes = {name: facet.codes for name, facet in facets.items()} | {"score": scores.categories}
    return DatasetScan(
        row_ranges,
        column_indices,
        input_summary,
        scores.scale,
        ids={name: facet.ids for name, facet in facets.items()},
        code_tables={name: tables[name].select("value", code=pl.Series(codes)) for name, codes in value_codes.items()},
        rows_per_person=np.bincount(value_codes["person"], tables["person"]["count"].to_numpy()),
    )


def _select_columns(schema: pl.Schema, source: str, options: Mapping[str, Any]) -> dict[str, int]:
    """Return the index of the column that serves each facet, the score and the weight."""
    headers = schema.names()
    roles = {role: options.get(role) for role in ROLES} | {WEIGHT_COLUMN: options.get("weight")}
    column_indices = ColumnMapping.from_options(roles, to_string_list(options.get("facet"))).resolve_indices(
        headers, source
    )
    if "score" not in column_indices:
        raise make_missing_column_error("score", headers, source, f" Name it with the {format_option('score')} option.")
    for index in column_indices.values():
        check_column_type(headers[index], schema[headers[index]])
    return column_indices


def _parse_scores(value_counts: pl.DataFrame, source: str, options: Mapping[str, Any]) -> EncodedScores:
    declared_scale = None if options.get("scale") is None else Scale.parse(options["scale"])
    missing_codes = to_string_list(options.get("missing"))
    column = factorize_column(value_counts["value"])
    counts = np.bincount(column.codes, value_counts["count"].to_numpy()).astype(np.int64).tolist()
    return read_scores(column, declared_scale, missing_codes, lambda _: f"in {source}", counts)


def _count_values(row_range: RowRange, column_indices: Mapping[str, int]) -> ValueTables:
    tables = {}
    for name, index in column_indices.items():
        column = row_range.read_column(index)
        tables[name] = pl.DataFrame({"value": column.values, "count": np.bincount(column.codes)})
    return tables


def _merge_value_counts(*partial_counts: ValueTables) -> ValueTables:
    return {
        name: pl.concat(tables[name] for tables in partial_counts).group_by("value").sum() for name in partial_counts[0]
    }
