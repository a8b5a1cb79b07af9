"""The data lines of a Facets specification as arrays, matched to its labels and its models."""

import math
import re
from array import array
from dataclasses import dataclass
from functools import cache
from typing import cast

import numpy as np
import polars as pl

from fastrater.errors import InputError, format_option
from fastrater.ratings.formats.facets.lexer import Line, parse_range
from fastrater.ratings.formats.facets.parser import FacetLabels, Specification
from fastrater.ratings.text import normalize_text, quote_value, truncate_value

NO_SCORE = -1
NO_MODEL = -1

_BLANK_SCORES = ("", ".")
_MAX_SCORE_DIGITS = 9
_PLAIN_LINE_PATTERN = re.compile("[-0-9.,]+")
_SPACED_DASH_PATTERN = re.compile(r"(?<=\d) ?- (?=\d)")


@dataclass(frozen=True)
class Observations:
    """One entry per score in the data. A line with a range of elements gives several."""

    element_numbers: np.ndarray  # [position, observation]
    scores: np.ndarray  # [observation], NO_SCORE where missing
    weights: np.ndarray  # [observation]
    lines: list[Line]
    line_indices: np.ndarray  # [observation], into `lines`

    def get_line(self, observation: int) -> Line:
        """Return the data line that contains the observation with this index."""
        return self.lines[self.line_indices[observation]]


def read_observations(specification: Specification, missing: list[str]) -> Observations:
    """Parse the data lines: an optional weight `Rn`, an element or a range per position, and then the scores.

    Args:
        missing: codes that mean "not rated", in addition to those of the specification.
    """
    missing_codes = {*_BLANK_SCORES, *missing, *specification.missing_codes}
    implicit_ranges = [specification.implicit_elements.get(position) for position in range(specification.facet_count)]
    parse_cached_range = cache(parse_range)
    parse_cached_score = cache(lambda text: NO_SCORE if text in missing_codes else _parse_score(text))

    lines: list[Line] = []
    line_records = array("q")  # per line: each position's first element, the score count, and the range's position
    line_weights = array("d")
    scores = array("q")
    for line in specification.data_lines:
        if line.text == "*":
            continue
        fields = _split_data_line(line)
        has_weight = fields[0][:1] in ("R", "r")
        line_weights.append(line.parse_float(fields.pop(0)[1:], 1.0, minimum=0) if has_weight else 1.0)

        max_score_count = 1
        range_position = 0
        range_count = 0
        for position, implicit_range in enumerate(implicit_ranges):
            elements = implicit_range or (parse_cached_range(fields.pop(0)) if fields else None)
            if elements is None:
                raise line.make_error(
                    "each facet needs an element's number, or a range such as 1-5, before the scores."
                )
            if len(elements) > 1:
                max_score_count = len(elements)
                range_position = position
                range_count += 1
            line_records.append(elements.start)
        if range_count > 1 or any(fields[max_score_count:]):
            raise line.make_error(
                "a line has an element of each facet, at most one of them a range, and a score for each."
            )

        line_scores = list(map(parse_cached_score, fields[:max_score_count]))
        if None in line_scores:
            text = fields[line_scores.index(None)]
            raise line.make_error(
                f"the score {quote_value(text)} is not a whole number from 0. "
                f"If it means missing, pass {format_option('missing', truncate_value(text))}."
            )
        line_records.extend((len(line_scores), range_position))
        scores.extend(cast(list[int], line_scores))
        lines.append(line)
    if not scores:
        raise InputError(f"There are no rows of ratings in {specification.file.name}: `Data =` has none.")

    element_numbers, line_indices = _expand_ranges(np.array(line_records).reshape(len(lines), -1))
    return Observations(element_numbers, np.array(scores), np.array(line_weights)[line_indices], lines, line_indices)


def _expand_ranges(line_records: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the element numbers [position, observation] and the line indices [observation].

    Args:
        line_records: [line, position + 2]: each position's first element, the score count, and the range's position.
    """
    score_counts, range_positions = line_records[:, -2:].T
    line_indices = np.arange(len(line_records)).repeat(score_counts)
    element_numbers = line_records[line_indices, :-2].T.copy()
    observations = np.arange(len(line_indices))
    line_starts = np.cumsum(score_counts) - score_counts
    element_numbers[range_positions[line_indices], observations] += observations - line_starts[line_indices]
    return element_numbers, line_indices


def _split_data_line(line: Line) -> list[str]:
    """Split a data line into fields. Spaces are separators too, except within a range."""
    if _PLAIN_LINE_PATTERN.fullmatch(line.text):  # fast path for long, generated files
        return line.text.split(",")
    return [part for field in line.split_fields() for part in _SPACED_DASH_PATTERN.sub("-", field).split() or [""]]


def _parse_score(text: str) -> int | None:
    return int(text) if text.isascii() and text.isdigit() and len(text) <= _MAX_SCORE_DIGITS else None


@dataclass(frozen=True)
class ObservedElements:
    """The elements of one facet that occur in the data, with their attributes from `Labels`."""

    codes: np.ndarray  # [observation], the index of its element
    ids: pl.Series  # [element]
    is_listed: np.ndarray  # [element], whether `Labels` includes it
    values: np.ndarray  # [element], NaN if absent
    weights: np.ndarray  # [element]

    @classmethod
    def from_labels(cls, labels: FacetLabels, element_numbers: np.ndarray) -> ObservedElements:
        """Match each observation's element number to `labels`. A later line overrides only the fields that it has.

        An id is the element's label, or its number if it has none. If labels repeat, ids are "number label".
        """
        numbers, codes = np.unique(element_numbers, return_inverse=True)
        names = numbers.astype(str).astype(object)
        is_listed = np.zeros(len(numbers), bool)
        values = np.full(len(numbers), np.nan)
        weights = np.ones(len(numbers))
        for statement in labels.elements:
            elements = slice(*np.searchsorted(numbers, [statement.numbers.start, statement.numbers.stop]))
            is_listed[elements] = True
            if statement.label:
                names[elements] = statement.label
            if not math.isnan(statement.value):
                values[elements] = statement.value
            if not math.isnan(statement.weight):
                weights[elements] = statement.weight

        ids = normalize_text(pl.Series(names.tolist(), dtype=pl.String))
        if ids.str.strip_suffix(".0").is_duplicated().any():
            number_texts = pl.Series(numbers).cast(pl.String)
            ids = number_texts.zip_with(ids == number_texts, number_texts + " " + ids)
        return cls(codes, ids, is_listed, values, weights)


def match_models(specification: Specification, observations: Observations) -> np.ndarray:
    """Return the index of the first model that each observation matches, or NO_MODEL."""
    model_indices = np.full(len(observations.scores), NO_MODEL)
    for index, model in enumerate(specification.models):
        is_match = model_indices == NO_MODEL
        for numbers, element_range in zip(observations.element_numbers, model.element_ranges, strict=True):
            if element_range is not None:
                is_match &= (numbers >= element_range.start) & (numbers < element_range.stop)
        model_indices[is_match] = index
    return model_indices
