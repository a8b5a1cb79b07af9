"""Conversion of the score column to categories of a scale, and of the weight column to frequency weights."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import polars as pl

from fastrater.errors import InputError, format_option
from fastrater.ratings.blocks import gather_values, map_blocks, remap_codes
from fastrater.ratings.encoding import EncodedColumn
from fastrater.ratings.scale import (
    MAX_CATEGORIES,
    Scale,
    find_score_outliers,
    infer_coarsest_scale,
    parse_number,
    round_to_fraction,
)
from fastrater.ratings.text import format_values, normalize_label, normalize_text, quote_value, truncate_value
from fastrater_kernels.store import MISSING

_BLANK_SCORES = frozenset({"", ".", "na", "n/a", "#n/a", "<na>", "nan", "null"})
_MAX_DISTINCT_TEXTS = 4 * MAX_CATEGORIES  # one score can have several texts, such as 2 and 2.0
_MAX_TEXTS_WITHOUT_BINCOUNT = 24  # up to this, one comparison per text is faster than np.bincount
# Up to this many scores may be rows to predict, which need not cover a scale, so an outlier's error is deferred.
_MAX_SCORES_TO_DEFER_ERROR = 30
_MIN_NONZERO_WEIGHT = 1e-6
_MAX_WEIGHT = 1e6

type LocationFormatter = Callable[[int], str]  # row index -> a phrase such as "on line 3 of ratings.csv"
type _ScoreValue = Fraction | str  # a number, or a normalised label


class EncodedScores(NamedTuple):
    """The score column as categories. `categories` and `scale` are None if no row has a score."""

    categories: np.ndarray | None  # [row], MISSING where there is no score
    scale: Scale | None
    excluded_counts: dict[str, int]  # reason -> row count
    deferred_error: str | None = None  # an error message that applies if these rows are fitted, but not to prediction


def read_scores(
    column: EncodedColumn,
    scale: Scale | None,
    missing: Sequence[str],
    format_location: LocationFormatter,
    counts: Sequence[int] = (),
) -> EncodedScores:
    """Map each score to its category.

    Args:
        scale: the declared scale, or None to infer it.
        missing: the codes that mean "not rated".
        counts: the frequency of each of `column.values`, if the column has been reduced to one row per value.
    """
    score_column = _ScoreColumn.parse(column, format_location)
    missing_codes = {_parse_score(code): code for code in missing}
    declared_values = set() if scale is None else {_parse_score(label) for label in scale.labels}

    score_counts: Counter[_ScoreValue] = Counter()
    excluded_counts: Counter[str] = Counter()
    for value, count in zip(score_column.values, counts or score_column.count_rows(), strict=True):
        if value in missing_codes:
            excluded_counts[f"missing code {missing_codes[value]}"] += count
        elif value in _BLANK_SCORES and value not in declared_values:
            excluded_counts["no score"] += count
        else:
            score_counts[value] += count
    if not score_counts:
        return EncodedScores(None, None, dict(excluded_counts))

    deferred_error = None
    if scale is None:
        scale, deferred_error = _infer_scale(score_counts, score_column)
    category_by_value = _index_categories(scale)
    if off_scale_values := [value for value in score_counts if value not in category_by_value]:
        text, location = score_column.locate_first(off_scale_values)
        raise InputError(
            f"The score {quote_value(text)} {location} is not on the scale {scale}. "
            f"Correct it, exclude it with {_format_missing_option(text)}, or change {format_option('scale')}."
        )

    category_by_code = [category_by_value[value] if value in score_counts else MISSING for value in score_column.values]
    categories = remap_codes(column.codes, np.array(category_by_code, np.uint8))
    return EncodedScores(categories, scale, dict(sorted(excluded_counts.items())), deferred_error)


@dataclass(frozen=True)
class _ScoreColumn:
    """An encoded score column, with the text and the parsed value of each code."""

    column: EncodedColumn
    texts: list[str]
    values: list[_ScoreValue]
    format_location: LocationFormatter

    @classmethod
    def parse(cls, column: EncodedColumn, format_location: LocationFormatter) -> _ScoreColumn:
        """Parse each distinct cell of `column`."""
        if len(column.values) > _MAX_DISTINCT_TEXTS:
            raise _make_too_many_values_error(len(column.values))
        texts = normalize_text(column.values).to_list()
        return cls(column, texts, [_parse_score(text) for text in texts], format_location)

    def count_rows(self) -> list[int]:
        """Return the number of rows that have each code."""
        codes = self.column.codes
        code_count = len(self.texts)

        def count_block(rows: slice) -> np.ndarray:
            if code_count > _MAX_TEXTS_WITHOUT_BINCOUNT:
                return np.bincount(codes[rows], minlength=code_count)
            return np.array([np.count_nonzero(codes[rows] == code) for code in range(code_count)])

        return sum(map_blocks(count_block, len(codes)), np.zeros(code_count, np.int64)).tolist()

    def locate_first(self, target_values: Sequence[_ScoreValue]) -> tuple[str, str]:
        """Return the text and the source location of the first score that is among `target_values`."""
        row = self.column.find_first_row([code for code, value in enumerate(self.values) if value in target_values])
        return self.texts[self.column.codes[row]], self.format_location(row)


def _parse_score(text: str) -> _ScoreValue:
    label = normalize_label(text)
    number = parse_number({"false": "0", "true": "1"}.get(label, label))
    return label if number is None else number


def _index_categories(scale: Scale) -> dict[_ScoreValue, int]:
    if scale.has_text_labels:
        return {_parse_score(label): category for category, label in enumerate(scale.labels)}
    return {round_to_fraction(score): category for category, score in enumerate(scale.scores)}


def _infer_scale(score_counts: Counter[_ScoreValue], score_column: _ScoreColumn) -> tuple[Scale, str | None]:
    """Return the inferred scale, and the deferred error message if a short column has outliers."""
    number_counts = Counter({value: count for value, count in score_counts.items() if isinstance(value, Fraction)})
    if labels := [value for value in score_counts if isinstance(value, str)]:
        text, location = score_column.locate_first(labels)
        if number_counts:
            raise InputError(
                f"The score {quote_value(text)} {location} is not a number. "
                f"Correct it, or exclude it with {_format_missing_option(text)}."
            )
        raise InputError(
            f"The scores are words ({format_values(sorted(labels))}), first {location}. "
            f"Declare their order from lowest to highest, as in {format_option('scale', 'poor,fair,good')}."
        )

    scale = infer_coarsest_scale(number_counts)
    outliers = find_score_outliers(number_counts)
    if outliers is None:
        if scale is None:
            raise _make_too_many_values_error(len(number_counts))
        return scale, None

    text, location = score_column.locate_first(outliers.scores)
    message = (
        f"The score {text} {location} {outliers.reason}. Correct it, or exclude it with {_format_missing_option(text)}."
    )
    if scale is None:
        raise InputError(
            f"{message} No {format_option('scale')} of up to {MAX_CATEGORIES} categories contains it and the others."
        )
    message += f" To keep it, declare the scale: {format_option('scale', str(scale))}"
    if number_counts.total() > _MAX_SCORES_TO_DEFER_ERROR:
        raise InputError(message)
    return scale, message


def _format_missing_option(text: str) -> str:
    return format_option("missing", truncate_value(text))


def _make_too_many_values_error(value_count: int) -> InputError:
    return InputError(
        f"The scores have {value_count:,} distinct values, which no evenly spaced scale of up to {MAX_CATEGORIES} "
        f"categories contains. Round them to a coarser scale, or name another column with the {format_option('score')} "
        "option."
    )


class Weights(NamedTuple):
    """Frequency weights: a rating of weight 2 counts as two such ratings. Row n has the weight `values[codes[n]]`."""

    values: np.ndarray  # float32, ascending so that the codes are independent of the row order
    codes: np.ndarray  # [row]

    @classmethod
    def from_column(cls, column: EncodedColumn, categories: np.ndarray, format_location: LocationFormatter) -> Weights:
        """Parse and validate the weight column. An invalid weight is accepted, as 0, only in a row without a score."""
        cells = column.values
        if not cells.dtype.is_numeric():
            cells = normalize_text(cells).str.replace(",", ".")
        numbers = cells.cast(pl.Float64, strict=False).fill_null(np.nan).to_numpy()
        is_valid = (numbers == 0) | ((numbers >= np.float32(_MIN_NONZERO_WEIGHT)) & (numbers <= _MAX_WEIGHT))
        if not is_valid.all():
            is_invalid_row = gather_values(~is_valid, column.codes) & (categories != MISSING)
            if is_invalid_row.any():
                row = int(is_invalid_row.argmax())
                text = normalize_text(column.values)[int(column.codes[row])]
                raise InputError(
                    f"The weight {quote_value(text)} {format_location(row)} cannot be used. "
                    f"A weight is 0, or a number from {_MIN_NONZERO_WEIGHT:f} to {_MAX_WEIGHT:,.0f}."
                )
        values, lookup_table = np.unique(np.where(is_valid, numbers, 0).astype(np.float32), return_inverse=True)
        return cls(values, gather_values(lookup_table.astype(column.codes.dtype), column.codes))

    def exclude_zero_weights(self, scores: EncodedScores) -> EncodedScores:
        """Return `scores` with the ratings of weight 0 set to MISSING and counted as excluded."""
        assert scores.categories is not None
        is_excluded = gather_values(self.values == 0, self.codes) & (scores.categories != MISSING)
        excluded_count = int(np.count_nonzero(is_excluded))
        if not excluded_count:
            return scores
        categories = np.where(is_excluded, np.uint8(MISSING), scores.categories)
        return EncodedScores(
            categories, scores.scale, scores.excluded_counts | {"weight 0": excluded_count}, scores.deferred_error
        )
