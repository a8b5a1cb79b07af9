"""The entry points that read ratings from a file or a data frame.

`open_table` selects the reader: a file's format is detected from its first bytes, not from its name. `read` then
assigns roles to the table's columns, and encodes them as `Ratings`.
"""

import inspect
import os
from annotationlib import Format
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, TypedDict

import numpy as np
import polars as pl

from fastrater.errors import InputError, format_option
from fastrater.parallel import check_not_forked
from fastrater.ratings.blocks import map_blocks
from fastrater.ratings.formats import netflix
from fastrater.ratings.formats.delimited import read_delimited
from fastrater.ratings.formats.facets import is_specification, read_specification
from fastrater.ratings.formats.files import InputFile
from fastrater.ratings.formats.frames import convert_pandas_columns
from fastrater.ratings.input_summary import InputSummary
from fastrater.ratings.ratings import Ratings, build_ratings
from fastrater.ratings.scale import DeclaredScale
from fastrater.ratings.store import WEIGHT_COLUMN
from fastrater.ratings.table import (
    ColumnMapping,
    SourceTable,
    get_column_name,
    make_missing_column_error,
    translate_read_errors,
)
from fastrater.ratings.text import OneOrMany, to_string_list
from fastrater.ratings.wide import diagnose_non_score_column, unpivot_table
from fastrater_kernels.store import MISSING

_PARQUET_SIGNATURE = b"PAR1"
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # ZIP (.xlsx, .ods), and the older .xls


class PandasFrame(Protocol):
    """The attributes that identify a pandas data frame, so that pandas need not be imported."""

    @property
    def iloc(self) -> Any: ...

    @property
    def columns(self) -> Any: ...


# Users pass a path or a data frame. The last two types are sources that have already been opened.
type Source = str | os.PathLike[str] | pl.DataFrame | pl.LazyFrame | PandasFrame | InputFile | SourceTable


def open_source(source: Source) -> Source:
    """Open a file's path or "-" as an InputFile, which can be read repeatedly. Return any other source unchanged."""
    check_not_forked()
    if not isinstance(source, str | os.PathLike):
        return source
    path = os.fspath(source)
    with translate_read_errors(path):
        is_directory = path != "-" and Path(path).expanduser().is_dir()
        return source if is_directory else InputFile.from_path(path)


def open_table(source: Source, mapping: ColumnMapping, sheet: str | int | None) -> SourceTable:
    """Open `source` as a table. `mapping` serves to detect the header row and, if `sheet` is None, the worksheet."""
    if isinstance(source, SourceTable):
        return source
    source = open_source(source)
    if isinstance(source, InputFile):
        with translate_read_errors(source.name):
            return _open_file_table(source, mapping, sheet)
    if isinstance(source, pl.DataFrame | pl.LazyFrame):
        return _open_polars_table(source)
    if hasattr(source, "iloc") and hasattr(source, "columns"):
        return _open_pandas_table(source)
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"Ratings are read from a path or from a Polars or pandas data frame, not from a {type(source).__name__}. "
            "For arrays, use Ratings.from_arrays."
        )
    path = os.fspath(source)
    with translate_read_errors(path):
        return _open_directory_table(path, Path(path).expanduser())


def _open_polars_table(frame: pl.DataFrame | pl.LazyFrame) -> SourceTable:
    return SourceTable.from_frame("the data frame", frame.lazy(), "at index {}", first_row_number=0)


def _open_pandas_table(frame: Any) -> SourceTable:
    columns = convert_pandas_columns(frame)
    polars_frame = pl.DataFrame({get_column_name(index): column for index, (_, column) in enumerate(columns)})
    return replace(_open_polars_table(polars_frame), headers=[header for header, _ in columns])


def _open_parquet_table(name: str, content: Path | bytes | list[Path]) -> SourceTable:
    return SourceTable.from_frame(name, pl.scan_parquet(content, glob=False), "in row {}", first_row_number=1)


def _open_directory_table(name: str, directory: Path) -> SourceTable:
    if files := netflix.find_training_files(directory):
        return netflix.read_netflix(name, files)
    if part_paths := sorted(directory.absolute().glob("part*.parquet")):  # one table, as Spark and Dask write it
        return _open_parquet_table(name, part_paths)
    raise InputError(f"{name} is a directory without Netflix Prize files or Parquet parts. Name a file in it.")


def _open_file_table(file: InputFile, mapping: ColumnMapping, sheet: str | int | None) -> SourceTable:
    signature = file.read_head(4)
    if signature in _WORKBOOK_SIGNATURES:
        from fastrater.ratings.formats.excel import read_workbook  # lazy, because fastexcel is slow to import

        return read_workbook(file, mapping, sheet)
    if sheet is not None:
        raise InputError(f"{format_option('sheet', sheet)} applies to Excel workbooks, and {file.name} is not one.")
    if signature == _PARQUET_SIGNATURE:
        return _open_parquet_table(file.name, file.content)
    if netflix.is_netflix(file):
        return netflix.read_netflix(file.name, [file])
    return read_delimited(file, mapping)


class ReadOptions(TypedDict, total=False):
    """The keywords that other functions pass on to `read`, which documents them."""

    person: str | None
    item: str | None
    rater: str | None
    score: str | None
    weight: str | None
    facet: OneOrMany
    missing: OneOrMany
    scale: DeclaredScale | None
    wide: str | None
    ignore: OneOrMany
    sheet: str | int | None
    probe: Source | None


def check_read_keywords(function: Callable[..., object], keywords: Iterable[str]) -> None:
    """Raise TypeError, as Python would for `function`, if one of its extra `keywords` is not in `ReadOptions`."""
    for keyword in keywords:
        if keyword in ReadOptions.__optional_keys__:
            continue
        from difflib import get_close_matches

        parameters = inspect.signature(function, annotation_format=Format.STRING).parameters
        valid_keywords = [name for name, parameter in parameters.items() if parameter.kind != parameter.VAR_KEYWORD]
        matches = get_close_matches(keyword, [*valid_keywords, *ReadOptions.__optional_keys__], n=1)
        suggestion = f". Did you mean '{matches[0]}'?" if matches else ""
        raise TypeError(f"{function.__qualname__}() got an unexpected keyword argument '{keyword}'{suggestion}")


def read(
    source: Source,
    *,
    person: str | None = None,
    item: str | None = None,
    rater: str | None = None,
    score: str | None = None,
    weight: str | None = None,
    facet: OneOrMany = (),
    missing: OneOrMany = (),
    scale: DeclaredScale | None = None,
    wide: str | None = None,
    ignore: OneOrMany = (),
    sheet: str | int | None = None,
    probe: Source | None = None,
    scored: bool = True,
) -> Ratings:
    """Read ratings from a file or a data frame.

    The format is detected from the content: CSV, TSV, Excel, OpenDocument, Parquet, Netflix Prize, MovieLens or a
    Facets specification, optionally compressed with gzip. Headers match in any letter case. A Facets specification
    also supplies the model, and `person`, `item` and `rater` then select its facets by name or number.

    Args:
        source: a path, "-" for standard input, or a Polars or pandas data frame. A path may be a directory of Parquet
            parts or of Netflix Prize files.
        person: the header of the column of who or what is rated. By default "person".
        item: the header of the column of tasks or criteria. By default "item", if there is such a column.
        rater: the header of the column of raters. By default "rater", if there is such a column.
        score: the header of the column of scores. By default "score".
        weight: the header of a column of weights. A rating of weight 2 counts as two such ratings.
        facet: the header of an additional facet, or a list of them.
        missing: a score that means "not rated", or a list of them. Blank cells and "NA" are always missing.
        scale: a range such as "1-5", "0-9:0.5" or "-2..2", or the labels in ascending order, such as "poor,fair,good"
            or a list. By default, the coarsest evenly spaced scale that contains every score.
        wide: "item" or "rater", for a table with one column per item or per rater.
        ignore: the header of a wide table's column that holds no scores, or a list of them.
        sheet: a workbook's sheet, by name or by number from 1. Required only if several sheets hold ratings.
        probe: a file or data frame of person-item pairs. Their ratings are excluded, and returned as `Ratings.probe`.
        scored: False to read rows to predict, whose scores and weights are ignored.

    Returns:
        The ratings, in the input's row order. Their `account` counts the rows that were used and excluded.

    Raises:
        InputError: if the source cannot be read, a column is absent, or a score is invalid. An error that matters only
            for fitting, such as the absence of scores, is deferred until `Ratings.store` is accessed.

    Example:
        ratings = fastrater.read("essays.xlsx", person="student", rater="marker", missing=["ABS", -9])
    """
    source = open_source(source)
    roles = {"person": person, "item": item, "rater": rater}
    if isinstance(source, InputFile) and is_specification(source):
        table_options = {"score": score, "weight": weight, "wide": wide, "sheet": sheet, "probe": probe}
        for name, value in table_options.items():
            if value is not None:
                raise InputError(
                    f"The {format_option(name)} option is for tables, and {source.name} is a Facets specification."
                )
        ratings = read_specification(source, roles, to_string_list(missing), scale)
        if absent_facets := [name for name in to_string_list(facet) if name not in ratings.facets]:
            raise make_missing_column_error(absent_facets[0], list(ratings.facets), source.name)
        return ratings

    if scored:
        roles |= {"score": score, WEIGHT_COLUMN: weight}
    mapping = ColumnMapping.from_options(roles, to_string_list(facet))
    table, ignored_headers = _open_long_table(source, mapping, wide, ignore, sheet)
    indices = mapping.resolve_indices(table.headers, table.name)
    if not scored:
        indices.pop("score", None)
    ignored_headers += [header for index, header in enumerate(table.headers) if index not in indices.values()]

    columns = dict(zip(indices, table.encode_columns(list(indices.values())), strict=True))
    summary = InputSummary(
        source=table.name,
        read=len(columns["person"].codes),
        used=0,
        columns={role: table.headers[index] for role, index in indices.items()},
        ignored=ignored_headers,
    )
    ratings = build_ratings(columns, summary, table.format_row_location, scale, missing)
    if wide is not None and scale is None:
        ratings = replace(ratings, _deferred_error=ratings._deferred_error or diagnose_non_score_column(ratings, wide))
    if probe is not None:
        ratings = _hold_out_probe(ratings, read(probe, person=person, item=item, scored=False))
    return ratings


def as_ratings(source: Ratings | Source, read_options: Mapping[str, Any]) -> Ratings:
    """Return `source` if it is already `Ratings`, and otherwise read it with `read_options`."""
    if not isinstance(source, Ratings):
        return read(source, **read_options)
    if read_options:
        raise InputError(f"'{next(iter(read_options))}' is not an option for ratings that have already been read.")
    return source


def read_table(
    source: Source,
    *,
    person: str | None = None,
    item: str | None = None,
    rater: str | None = None,
    facet: OneOrMany = (),
    wide: str | None = None,
    ignore: OneOrMany = (),
    sheet: str | int | None = None,
) -> pl.DataFrame:
    """Return the rows that `read` finds, in the same order, with every column as strings. A wide table is unpivoted.

    The keywords are those of `read`. It accepts the result, so a source that can be read only once, such as standard
    input, can serve both functions.
    """
    source = open_source(source)
    if is_specification(source):
        return read(source, person=person, item=item, rater=rater).frame().cast(pl.String)
    mapping = ColumnMapping.from_options({"person": person, "item": item, "rater": rater}, to_string_list(facet))
    table, _ = _open_long_table(source, mapping, wide, ignore, sheet)
    return table.to_text_frame()


def _open_long_table(
    source: Source, mapping: ColumnMapping, wide: str | None, ignore: OneOrMany, sheet: str | int | None
) -> tuple[SourceTable, list[str]]:
    """Return a table with one row per rating, and the headers that `ignore` removed from a wide table."""
    table = open_table(source, mapping, sheet)
    if wide is None:
        return table, []
    return unpivot_table(table, mapping, wide, to_string_list(ignore))


def _hold_out_probe(ratings: Ratings, probe: Ratings) -> Ratings:
    """Move the ratings of the person-item pairs in `probe` to `Ratings.probe`, as for the Netflix Prize's probe.txt."""
    if ratings.categories is None or "item" not in ratings.facets or "item" not in probe.facets:
        raise InputError(
            f"{format_option('probe')} needs ratings with persons, items and scores, and a file of person-item pairs."
        )
    rows = _find_probe_rows(ratings, probe)
    held_out = ratings.subset(rows)
    held_out_count = held_out.account.used
    if not held_out_count:
        raise InputError(f"No pair in {probe.account.source} has a rating in {ratings.account.source}.")

    categories = ratings.categories.copy()
    categories[rows] = MISSING
    summary = replace(
        ratings.account,
        used=ratings.account.used - held_out_count,
        left_out=ratings.account.left_out | {"in the probe set": held_out_count},
    )
    return replace(ratings, categories=categories, account=summary, probe=held_out)


def _find_probe_rows(ratings: Ratings, probe: Ratings) -> np.ndarray:
    """Return the rows of `ratings` whose pair is in `probe`. A pair's key is item * person count + person."""
    person = ratings.facets["person"]
    item = ratings.facets["item"]
    probe_persons = probe.facets["person"].find_indices_in(person.ids)[probe.facets["person"].codes]
    probe_items = probe.facets["item"].find_indices_in(item.ids)[probe.facets["item"].codes]
    is_known_pair = (probe_persons >= 0) & (probe_items >= 0)
    probe_keys = np.sort((probe_items * len(person.ids) + probe_persons)[is_known_pair])

    def search_block(rows: slice) -> np.ndarray:
        keys = item.codes[rows].astype(np.int64) * len(person.ids) + person.codes[rows]
        # Few probe keys lie in a block's range if the rows are ordered by item, as the Netflix Prize's are.
        start, stop = np.searchsorted(probe_keys, [keys.min(), keys.max() + 1])
        is_in_probe = pl.Series(keys).is_in(pl.Series(probe_keys[start:stop]).implode())
        return rows.start + is_in_probe.arg_true().to_numpy().astype(np.int64)

    return np.concatenate(map_blocks(search_block, len(ratings)))
