"""Conversion of arrays, lists and pandas objects to columns, without importing pandas or requiring pyarrow."""

from typing import Any

import numpy as np
import polars as pl

from fastrater.errors import InputError
from fastrater.ratings.encoding import categorize_text
from fastrater.ratings.text import check_column_type


def as_column(name: str, values: Any) -> pl.Series | np.ndarray:
    """Convert a one-dimensional array-like to a Polars series. Integer arrays stay NumPy arrays, without a copy."""
    if isinstance(values, pl.Series):
        check_column_type(name, values.dtype)
        return values
    is_pandas = hasattr(values, "isna")
    if is_pandas and not (isinstance(values.dtype, np.dtype) and values.dtype.kind in "iufb"):
        return _convert_pandas_series(values)

    # Without the object type, NumPy would convert the numbers of a mixed list to strings by its own rules.
    array = np.array(values, object) if isinstance(values, list | tuple) else np.asanyarray(values)
    if array.ndim != 1:
        raise InputError(f"'{name}' must be one-dimensional, with one entry per rating. Its shape is {array.shape}.")
    if isinstance(array, np.ma.MaskedArray):
        masked_rows = np.flatnonzero(np.ma.getmaskarray(array))
        return pl.Series(as_column(name, array.data)).scatter(masked_rows, None)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype.kind in "iu":
        return array
    return pl.Series(array) if array.dtype.kind in "fbU" else _convert_objects(array)


def convert_pandas_columns(frame: Any) -> list[tuple[str, pl.Series]]:
    """Return the header and the values of each column of a pandas data frame. Named index levels count as columns."""
    levels = [frame.index.get_level_values(index) for index, name in enumerate(frame.index.names) if name is not None]
    index_columns = [(level.name, level) for level in levels if level.name not in frame.columns]
    columns = [*index_columns, *frame.items()]
    return [(str(header), pl.Series(as_column(str(header), values))) for header, values in columns]


def _convert_pandas_series(values: Any) -> pl.Series:
    try:
        codes, unique_values = values.factorize()
    except TypeError:  # unhashable values such as lists, in a column that is probably ignored
        return _convert_objects(np.asarray(values))
    # A missing value has the code -1, which selects the appended null.
    dictionary = _convert_objects(np.asarray(unique_values, object)).extend_constant(None, 1)
    return categorize_text(dictionary).gather(codes)


def _convert_objects(array: np.ndarray) -> pl.Series:
    """Return an Int64 series if every value is an integer that fits, and otherwise a string series."""
    values = array.tolist() if array.dtype == object else list(array)
    types = set(map(type, values)) - {type(None)}
    if types == {int}:
        integers = pl.Series(values, dtype=pl.Int64, strict=False)
        if integers.null_count() == 0:
            return integers
    return pl.Series(values if types == {str} else list(map(_format_object, values)), dtype=pl.String)


def _format_object(value: object) -> str | None:
    if isinstance(value, float | np.floating):
        return None if np.isnan(value) else str(value).removesuffix(".0")
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return None if value is None else str(value)
