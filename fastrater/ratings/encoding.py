"""Dictionary encoding of columns, so that parsing and normalisation process each distinct value once.

`factorize_column` encodes any column. `Facet` is an encoded column of ids, normalised and in natural order.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from fastrater.ratings.blocks import ROWS_PER_BLOCK, gather_values, map_blocks, remap_codes, select_code_dtype
from fastrater.ratings.text import normalize_text
from fastrater_kernels.natural_sort import fill_natural_keys
from fastrater_kernels.store import MISSING, encode_values, flag_used_values

# Integers are encoded through a lookup table if its size is within either limit, and by hashing otherwise.
_MAX_TABLE_SLOTS_PER_ROW = 4
_SMALL_TABLE_SIZE = 1 << 16


class EncodedColumn(NamedTuple):
    """A dictionary-encoded column: row n holds `values[codes[n]]`. Every value occurs, and integers are ascending."""

    values: pl.Series
    codes: np.ndarray  # [row]

    def find_first_row(self, target_codes: np.ndarray | list[int]) -> int:
        """Return the index of the first row whose code is among `target_codes`."""
        is_target = np.zeros(len(self.values), bool)
        is_target[target_codes] = True
        return int(gather_values(is_target, self.codes).argmax())


def factorize_column(column: pl.Series | np.ndarray) -> EncodedColumn:
    """Dictionary-encode a series, or a NumPy array of integers."""
    if isinstance(column, np.ndarray):
        return _factorize_integers(column) if len(column) else _factorize_by_hashing(pl.Series(column))
    column = categorize_text(column)
    if isinstance(column.dtype, pl.Categorical | pl.Enum):
        physical_values, codes = factorize_column(column.to_physical())
        return EncodedColumn(physical_values.cat.to(column.dtype).cast(pl.String), codes)
    if column.dtype.is_integer() and column.dtype != pl.Int128 and not column.has_nulls():
        return factorize_column(column.to_numpy())
    return _factorize_by_hashing(column)


def factorize_batches(batches: Iterable[pl.Series]) -> EncodedColumn:
    """Encode a column that is too long to hold unencoded: encode each batch, then merge the dictionaries."""
    encoded_batches = [factorize_column(batch) for batch in batches]
    values, remaining_tables = factorize_column(pl.concat([batch.values for batch in encoded_batches]))
    codes = np.empty(sum(len(batch.codes) for batch in encoded_batches), remaining_tables.dtype)
    remaining_codes = codes
    for batch in encoded_batches:
        lookup_table, remaining_tables = np.split(remaining_tables, [len(batch.values)])
        batch_codes, remaining_codes = np.split(remaining_codes, [len(batch.codes)])
        gather_values(lookup_table, batch.codes, batch_codes)
    return EncodedColumn(values, codes)


def categorize_text(column: pl.Series) -> pl.Series:
    """Cast a string column to Categorical. Return a column of any other type unchanged."""
    if column.dtype != pl.String:
        return column
    query = column.to_frame("text").lazy().select(make_categorical_expression("text"))
    return query.collect(engine="streaming").to_series()


def make_categorical_expression(name: str) -> pl.Expr:
    """Return the string column `name` as Categorical (4 bytes per row), with categories that no other column shares."""
    return pl.col(name).cast(pl.Categorical(pl.Categories.random()))


def _factorize_integers(column: np.ndarray) -> EncodedColumn:
    """Encode through a lookup table with one slot per integer up to the maximum, unless that table is too large."""
    row_count = len(column)
    unsigned = column.view(f"u{column.itemsize}")  # a negative value becomes a large one
    slot_count = 1 + int(max(map_blocks(lambda rows: unsigned[rows].max(), row_count)))
    if slot_count > max(_MAX_TABLE_SLOTS_PER_ROW * row_count, _SMALL_TABLE_SIZE):
        return _factorize_by_hashing(pl.Series(column))

    use_kernels = row_count > ROWS_PER_BLOCK  # a shorter column does not justify their compilation
    is_used = np.zeros(slot_count, bool)
    if use_kernels:
        map_blocks(lambda rows: flag_used_values(unsigned[rows], is_used), row_count)
    else:
        is_used[unsigned.astype(np.intp)] = True

    values = np.sort(np.flatnonzero(is_used).astype(column.dtype))
    lookup_table = np.zeros(slot_count, select_code_dtype(len(values)))
    lookup_table[values.view(unsigned.dtype)] = np.arange(len(values))
    if not use_kernels:
        return EncodedColumn(pl.Series(values), gather_values(lookup_table, unsigned))
    codes = np.empty(row_count, lookup_table.dtype)
    map_blocks(lambda rows: encode_values(unsigned[rows], lookup_table, codes[rows]), row_count)
    return EncodedColumn(pl.Series(values), codes)


def _factorize_by_hashing(column: pl.Series) -> EncodedColumn:
    values = column.unique().sort()
    rows = column.to_frame("value").lazy()
    dictionary = values.to_frame("value").lazy().with_row_index("code")
    joined = rows.join(dictionary, on="value", how="left", nulls_equal=True, maintain_order="left")
    codes = joined.select("code").collect(engine="streaming").to_series().to_numpy()
    return EncodedColumn(values, codes.astype(select_code_dtype(len(values))))


@dataclass(frozen=True, eq=False)
class Facet:
    """The elements of one facet, such as the raters, and the element of each rating.

    Attributes:
        ids: the elements' ids as strings, in natural order: r2 before r10.
        codes: [row], in the input's order. Row n belongs to `ids[codes[n]]`.
    """

    ids: pl.Series
    codes: np.ndarray

    @classmethod
    def from_column(cls, column: EncodedColumn) -> Facet:
        """Normalise and sort a column's values as ids, and merge those that become equal. A blank becomes the id ""."""
        if column.values.dtype.is_integer() and not column.values.has_nulls():
            return cls(column.values.cast(pl.String).alias("id"), column.codes)
        ids, order = _normalize_and_argsort_ids(column.values)
        sorted_ids = ids.gather(order).alias("id")
        is_first = sorted_ids.ne_missing(sorted_ids.shift())
        lookup_table = np.empty(len(order), select_code_dtype(int(is_first.sum())))
        lookup_table[order] = is_first.to_numpy().cumsum() - 1
        return cls(sorted_ids.filter(is_first), remap_codes(column.codes, lookup_table))

    def find_indices_in(self, reference_ids: pl.Series) -> np.ndarray:
        """Return the index of each of this facet's ids in `reference_ids`, such as a fit's, or -1 if it is absent."""
        if self.ids.equals(reference_ids):
            return np.arange(len(reference_ids))
        if 4 * len(self.ids) < len(reference_ids):  # filtering many reference ids is faster than hashing them
            indices = reference_ids.is_in(self.ids.implode()).arg_true()
        else:
            indices = pl.int_range(len(reference_ids), eager=True)
        candidates = reference_ids.gather(indices)
        return self.ids.replace_strict(candidates, indices, default=-1, return_dtype=pl.Int64).to_numpy()

    def find_first_blank_row(self, categories: np.ndarray | None) -> int | None:
        """Return the first row that has a score and a blank id, or None.

        A row without a score may have a blank id: an absent candidate has no rater.
        """
        is_blank = (self.ids == "").to_numpy()
        if categories is None or not is_blank.any():
            return None
        is_invalid = gather_values(is_blank, self.codes) & (categories != MISSING)
        return int(is_invalid.argmax()) if is_invalid.any() else None


def _normalize_and_argsort_ids(values: pl.Series) -> tuple[pl.Series, np.ndarray]:
    """Return the values as ids, and the indices that sort them: integers by value, then the rest in natural order."""
    if values.dtype == pl.String:
        integers = values.cast(pl.Int64, strict=False)
        if integers.cast(pl.String).equals(values):  # canonical integers need no normalisation
            return values.fill_null(""), integers.arg_sort(nulls_last=True).to_numpy()

    ids = _strip_float_suffix(normalize_text(values))
    natural_keys = pl.concat(map_blocks(lambda rows: _compute_natural_keys(ids[rows]), len(ids)))
    keys = pl.DataFrame({"number": ids.cast(pl.Int128, strict=False), "natural": natural_keys, "id": ids})
    keys = keys.with_row_index()
    # Sort by text, then stably by number. One sort on all three keys takes three times as long.
    text_order = keys.select(pl.arg_sort_by("natural", "id")).to_series()
    sorted_by_text = keys.select("index", "number")[text_order]
    return ids, sorted_by_text.sort("number", nulls_last=True, maintain_order=True)["index"].to_numpy()


def _strip_float_suffix(ids: pl.Series) -> pl.Series:
    """Remove ".0" if every id is an integer that was saved as a float. Ids such as 1.0, 1.1, 1.2 are unchanged."""
    return ids.str.strip_suffix(".0") if ids.str.contains(r"^(-?[0-9]+\.0)?$").all() else ids


def _compute_natural_keys(ids: pl.Series) -> pl.Series:
    """Return each id's natural sort key. The kernel receives all ids in one buffer, separated by NUL."""
    joined_ids = ids.str.replace_all("\0", "\1", literal=True).str.join("\0").item()
    text = np.frombuffer(joined_ids.encode(), np.uint8)
    keys = np.empty(3 * len(text), np.uint8)
    joined_keys = keys[: fill_natural_keys(text, keys)].tobytes().decode()
    return pl.Series([joined_keys]).str.split("\0").explode()
