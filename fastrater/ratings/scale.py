"""The rating scale: parsed from a declaration, or inferred from the observed scores.

Scores are handled as fractions, so that the test for even spacing is exact.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

from fastrater.errors import InputError, format_option

MAX_CATEGORIES = 255  # a category is one byte, whose highest value marks a missing score

_MAX_DENOMINATOR = 10_000
_MAX_RARE_PROPORTION = 0.05  # of all ratings
_MIN_OUTLIER_GAP_STEPS = 4  # a single score this far from the others is an outlier at any frequency: 9 beside 1-5

_NUMBER_PATTERN = r"[-+]?(?:[0-9]{1,15}(?:[.,][0-9]{0,30})?|[.,][0-9]{1,30})(?:[eE][-+]?[0-9]{1,2})?"
_BOUND_PATTERN = r"\s*(-?[0-9]+(?:\.[0-9]+)?)\s*"
_RANGE_PATTERN = re.compile(rf"{_BOUND_PATTERN}(?:\.\.|-|\N{{EN DASH}}|to){_BOUND_PATTERN}(?::\s*([0-9./]+)\s*)?")


@dataclass(frozen=True)
class Scale:
    """An evenly spaced rating scale.

    Attributes:
        scores: each category's score. Text labels score 1, 2, 3 and so on.
        labels: each category's text, as the user writes it.
    """

    scores: tuple[float, ...]
    labels: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.scores)

    def __str__(self) -> str:
        """Return the scale in the syntax that `parse` accepts."""
        steps = {round(high - low, 9) for low, high in pairwise(self.scores)}
        if self.has_text_labels or len(steps) != 1:
            return ",".join(self.labels)
        return _format_range(self.scores[0], self.scores[-1], self.scores[1] - self.scores[0])

    @property
    def has_text_labels(self) -> bool:
        """Whether any label is not a number."""
        return any(parse_number(label) is None for label in self.labels)

    @classmethod
    def from_range(cls, lowest: Fraction, highest: Fraction, step: Fraction) -> Scale:
        """Return the scale from `lowest` to `highest` inclusive, in increments of `step`."""
        category_count = int((highest - lowest) / step) + 1
        _check_category_count(category_count, _format_range(lowest, highest, step))
        scores = tuple(float(lowest + category * step) for category in range(category_count))
        return cls(scores, tuple(map(format_number, scores)))

    @classmethod
    def parse(cls, declaration: DeclaredScale) -> Scale:
        """Parse "1-5", "0-9:0.5", "-2..2", "poor,fair,good", or a sequence of scores or labels in ascending order."""
        if isinstance(declaration, Scale):
            return declaration
        if isinstance(declaration, str) and (match := _RANGE_PATTERN.fullmatch(declaration)):
            return _parse_range(declaration, match[1], match[2], match[3] or "1")
        entries = declaration.split(",") if isinstance(declaration, str) else declaration
        return _parse_labels([str(entry).strip() for entry in entries] if isinstance(entries, Iterable) else [])


DeclaredScale = Scale | str | Sequence[str] | Sequence[float]


def parse_number(text: str) -> Fraction | None:
    """Parse a number with a decimal point or a decimal comma. Return None if `text` is not a number."""
    text = text.replace("\N{MINUS SIGN}", "-")
    if not re.fullmatch(_NUMBER_PATTERN, text):
        return None
    return round_to_fraction(float(text.replace(",", ".")))


def round_to_fraction(number: float) -> Fraction:
    """Return the nearest fraction with a small denominator, so that 0.1 + 0.2 equals 0.3."""
    return Fraction(int(number)) if number == int(number) else Fraction(number).limit_denominator(_MAX_DENOMINATOR)


def format_number(number: float | Fraction) -> str:
    """Format a score with up to 10 significant digits and no trailing zeros."""
    return f"{float(number):.10g}"


def _format_range(lowest: float | Fraction, highest: float | Fraction, step: float | Fraction) -> str:
    bounds = format_number(lowest) + (".." if lowest < 0 else "-") + format_number(highest)
    return bounds if step == 1 else f"{bounds}:{format_number(step)}"


def _parse_range(declaration: str, *number_texts: str) -> Scale:
    """Parse the texts of the lowest score, the highest score and the step."""
    try:
        lowest, highest, step = (round_to_fraction(float(Fraction(text))) for text in number_texts)
        step_count = (highest - lowest) / step
    except ValueError, ArithmeticError:
        step_count = Fraction(0)
    if step_count <= 0 or step_count.denominator != 1:
        raise InputError(
            f"{format_option('scale', declaration)} must increase from the lowest score to the highest "
            "in a whole number of steps, as in 1-5 or 0-9:0.5."
        )
    return Scale.from_range(lowest, highest, step)


def _parse_labels(labels: list[str]) -> Scale:
    declaration = ",".join(labels)
    has_duplicates = len({label.casefold() for label in labels}) < len(labels)
    if len(labels) < 2 or not all(labels) or has_duplicates:
        raise InputError(
            f"{format_option('scale', declaration)} is neither a range, such as 1-5, -2..2 or 0-9:0.5, "
            "nor distinct labels from lowest to highest, such as poor,fair,good."
        )
    _check_category_count(len(labels), f"{labels[0]} to {labels[-1]}")

    numbers = [number for label in labels if (number := parse_number(label)) is not None]
    if len(numbers) < len(labels):
        return Scale(tuple(float(category + 1) for category in range(len(labels))), tuple(labels))
    steps = {high - low for low, high in pairwise(numbers)}
    if len(steps) > 1 or min(steps) <= 0:
        raise InputError(
            f"{format_option('scale', declaration)} must increase in equal steps. Include the unused scores."
        )
    return Scale.from_range(numbers[0], numbers[-1], min(steps))


def _check_category_count(category_count: int, scale_description: str) -> None:
    if category_count > MAX_CATEGORIES:
        raise InputError(
            f"The scale {scale_description} has {category_count:,} categories, and the limit is {MAX_CATEGORIES}. "
            "Round the scores to a coarser scale."
        )


class ScoreOutliers(NamedTuple):
    """Scores that are probably typing errors or undeclared missing codes."""

    scores: list[Fraction]
    reason: str  # completes the sentence "The score 9 ..."


def infer_coarsest_scale(counts: Counter[Fraction]) -> Scale | None:
    """Return the coarsest evenly spaced scale that contains every score, or None if it has too many categories."""
    scores = sorted(counts)
    step = _compute_common_step(scores)
    if (scores[-1] - scores[0]) / step >= MAX_CATEGORIES:
        return None
    return Scale.from_range(scores[0], scores[-1], step)


def find_score_outliers(counts: Counter[Fraction]) -> ScoreOutliers | None:
    """Return the outliers found by the first of three rules that applies, from each score's frequency."""
    if len(counts) < 2:
        return None
    scores = sorted(counts)
    step = _compute_modal_step(scores, counts)
    return (
        _find_single_negative_score(scores)
        or _find_distant_scores(scores, counts, step)
        or _find_off_grid_scores(scores, counts, step)
    )


def _compute_common_step(scores: list[Fraction]) -> Fraction:
    """Return the greatest common divisor of the differences between sorted `scores`, or 1 for a single score."""
    denominator = math.lcm(*(score.denominator for score in scores))
    numerator = math.gcd(*(int((score - scores[0]) * denominator) for score in scores))
    return Fraction(numerator or denominator, denominator)


def _compute_modal_step(scores: list[Fraction], counts: Counter[Fraction]) -> Fraction:
    """Return the commonest gap between adjacent scores, with each pair weighted by its smaller count."""
    weight_by_gap: Counter[Fraction] = Counter()
    for low, high in pairwise(scores):
        weight_by_gap[high - low] += min(counts[low], counts[high])
    return max(weight_by_gap, key=lambda gap: (weight_by_gap[gap], -gap))


def _find_single_negative_score(scores: list[Fraction]) -> ScoreOutliers | None:
    # A symmetric scale such as -2, 0, 2 is accepted, but not -1, 0, 1, because -1 is a common missing code.
    is_symmetric = scores[0] == -scores[-1] and scores[0] != -1
    if scores[0] < 0 <= scores[1] and not is_symmetric:
        return ScoreOutliers(scores[:1], "is the only negative score")
    return None


def _find_distant_scores(scores: list[Fraction], counts: Counter[Fraction], step: Fraction) -> ScoreOutliers | None:
    """Find scores beyond a gap that exceeds `step` and is at least as wide as the range of the other scores."""
    for split_index in range(1, len(scores)):
        gap = scores[split_index] - scores[split_index - 1]
        if gap <= step:
            continue
        lower_scores = scores[:split_index]
        upper_scores = scores[split_index:]
        for outliers, inliers in (upper_scores, lower_scores), (lower_scores, upper_scores):
            if len(inliers) < 2 or gap < inliers[-1] - inliers[0]:
                continue
            is_isolated = len(outliers) == 1 and gap >= _MIN_OUTLIER_GAP_STEPS * min(step, inliers[1] - inliers[0])
            if is_isolated or _are_rare(outliers, counts):
                bounds = f"{format_number(inliers[0])} to {format_number(inliers[-1])}"
                return ScoreOutliers(outliers, f"lies far from the other scores, which range from {bounds}")
    return None


def _find_off_grid_scores(scores: list[Fraction], counts: Counter[Fraction], step: Fraction) -> ScoreOutliers | None:
    """Find rare scores off the grid of `step` through the mode, unless they occupy most points of a finer grid."""
    mode = max(scores, key=counts.__getitem__)
    off_grid_scores = [score for score in scores if (score - mode) % step]
    if not off_grid_scores or not _are_rare(off_grid_scores, counts):
        return None
    score_range = scores[-1] - scores[0]
    finer_point_count = score_range / _compute_common_step(scores) - score_range // step
    if len(off_grid_scores) > finer_point_count / 2:
        return None
    return ScoreOutliers(off_grid_scores, f"falls between the other scores, which have steps of {format_number(step)}")


def _are_rare(scores: list[Fraction], counts: Counter[Fraction]) -> bool:
    return sum(counts[score] for score in scores) <= max(_MAX_RARE_PROPORTION * counts.total(), 1)
