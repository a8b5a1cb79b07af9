"""Conversion of cells to text: normalised for comparison, or quoted for a one-line message."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

import polars as pl

from fastrater.errors import InputError

# The start of a text that a spreadsheet would evaluate as a formula. A signed number does not match.
FORMULA_PATTERN = r"([=@\t\r]|[-+].*[^-+0-9.,eE])"

_UNNORMALIZED_PATTERN = "^[ ']| $|[^ -~]"  # matches every text that normalisation could change
_MAX_VALUE_LENGTH = 60  # characters of one value in a message
_MAX_NAME_LENGTH = 60
_MAX_LISTED_VALUES = 12
_MAX_ERROR_LENGTH = 200

OneOrMany = str | float | Iterable[str | float] | None


def to_string_list(values: OneOrMany) -> list[str]:
    """Return the values of an option that accepts none, one or several, as a list of strings."""
    if values is None:
        return []
    if isinstance(values, str) or not isinstance(values, Iterable):
        return [str(values)]
    return [str(value) for value in values]


def check_column_type(name: str, dtype: pl.DataType) -> None:
    """Raise InputError if the column `name` has a type that cannot hold ids or scores."""
    if not _is_castable_to_string(dtype):
        raise InputError(f"The column '{name}' holds {dtype} values. Ids and scores must be text or numbers.")


def cast_to_text(values: pl.Series) -> pl.Series:
    """Cast to strings, with 7.0 as "7" and NaN as null, since pandas and Excel store integers and blanks as floats."""
    if values.dtype.is_float():
        integers = values.cast(pl.Int64, strict=False)
        is_integer = (integers == values).fill_null(False)
        return integers.cast(pl.String).zip_with(is_integer, values.fill_nan(None).cast(pl.String))
    if not _is_castable_to_string(values.dtype):
        return pl.Series([None if value is None else str(value) for value in values.to_list()], dtype=pl.String)
    return values.cast(pl.String)


def normalize_text(values: pl.Series) -> pl.Series:
    """Return the values as strings without padding, in Unicode form NFC, and with "" for null."""
    text = cast_to_text(values).fill_null("")
    if not text.str.contains(_UNNORMALIZED_PATTERN).any():
        return text
    text = text.str.replace(r'^\s+"(.*)"\s*$', "$1")  # a CSV parser keeps quotes that follow a space
    text = text.str.replace(f"^'{FORMULA_PATTERN}", "$1")  # the apostrophe that escapes a formula in a CSV file
    return text.str.strip_chars().str.normalize("NFC")


def normalize_label(text: str) -> str:
    """Return the key by which headers and labels are compared: in form NFC, stripped and case-folded."""
    return unicodedata.normalize("NFC", text).strip().casefold()


def sanitize_name(name: str) -> str:
    """Return a facet's name as it appears in file names and term names: truncated, with "_" for unsafe characters."""
    return re.sub(r"[^\w-]", "_", name)[:_MAX_NAME_LENGTH]


def truncate_value(text: str) -> str:
    """Shorten `text` to a length that suits a message."""
    return text if len(text) <= _MAX_VALUE_LENGTH else text[:_MAX_VALUE_LENGTH] + "..."


def quote_value(text: str) -> str:
    """Return `text` truncated, escaped and quoted, for a message."""
    return repr(truncate_value(text))


def format_values(texts: Sequence[str]) -> str:
    """Return the first `texts`, quoted and joined by commas, followed by a count of the others."""
    omitted_count = len(texts) - _MAX_LISTED_VALUES
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(map(quote_value, texts[:_MAX_LISTED_VALUES])) + suffix


def summarize_error(error: BaseException) -> str:
    """Return the first line of a library's error message, without a final full stop."""
    return str(error).strip().partition("\n")[0][:_MAX_ERROR_LENGTH].rstrip(".")


def _is_castable_to_string(dtype: pl.DataType) -> bool:
    return not (dtype.is_nested() or dtype in (pl.Object, pl.Binary, pl.Duration))
