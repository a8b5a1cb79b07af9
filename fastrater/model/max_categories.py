"""Each item's highest category: declared, or inferred by distinguishing a shorter scale from unused high scores."""

import math
from collections.abc import Mapping

import numpy as np

from fastrater.errors import InputError, format_option
from fastrater.ratings.ratings import FitInput
from fastrater.ratings.scale import parse_number
from fastrater.ratings.text import OneOrMany, normalize_label, quote_value, to_string_list

MaxScoreOption = OneOrMany | Mapping[str, str | float]  # {item: score}, "item=score" or "none"

# The expected count of the next category above which its absence implies a shorter scale.
_MIN_MEDIAN_EXPECTED_COUNT = 10.0  # for the median of the items with the same highest observed category
_MIN_ITEM_EXPECTED_COUNT = 100.0  # for a single item


def parse_max_scores(item_top: MaxScoreOption) -> dict[str, str] | None:
    """Return each named item's maximum score as text, or None if the maximum scores are to be inferred."""
    if item_top is None:
        return None
    if isinstance(item_top, Mapping):
        return {str(item): str(score) for item, score in item_top.items()}
    max_scores = {}
    for entry in to_string_list(item_top):
        if entry == "none":
            continue
        item, _, score = entry.rpartition("=")
        if not item:
            raise InputError(f"{format_option('item_top')} takes ITEM=SCORE, or none, not {quote_value(score)}.")
        max_scores[item.strip()] = score.strip()
    return max_scores


def resolve_max_categories(ratings: FitInput, max_scores: Mapping[str, str] | None) -> np.ndarray | None:
    """Return each item's highest category [item], or None if all items have the full scale.

    Args:
        max_scores: the result of `parse_max_scores`. Items that it omits have the full scale.
    """
    option = format_option("item_top")
    if "item" not in ratings.facets:
        if max_scores:
            raise InputError(f"{option} names items, and {ratings.account.source} has no item column.")
        return None
    category_counts = ratings.store.count_by_category("item")
    scale = ratings.scale
    if max_scores is None or scale is None:
        return infer_max_categories(category_counts)

    max_categories = np.full(len(category_counts), len(scale) - 1, np.uint8)
    category_by_score = {_normalize_score(label): category for category, label in enumerate(scale.labels)}
    for item, score in max_scores.items():
        item_index = ratings.facets["item"].ids.index_of(item)
        max_category = category_by_score.get(_normalize_score(score))
        if item_index is None:
            raise InputError(f"{option} names the item {quote_value(item)}, which is not in {ratings.account.source}.")
        if not max_category:
            raise InputError(f"{option} needs a score of the scale {scale} above the lowest, not {quote_value(score)}.")
        if higher_count := category_counts[item_index, max_category + 1 :].sum():
            raise InputError(
                f"{option} sets the maximum score of {quote_value(item)} to {score}, "
                f"and {higher_count:,} of its ratings are higher."
            )
        max_categories[item_index] = max_category
    return max_categories if (max_categories < len(scale) - 1).any() else None


def infer_max_categories(category_counts: np.ndarray) -> np.ndarray | None:
    """Infer each item's highest category from counts n [item, category]. Return None if all have the full scale.

    On a shared scale, decay = n[k+1] n[k-1] / n[k]^2 is similar for all items. Its median over the items that exceed
    k predicts the next count of an item whose highest observed category is k, as n[k] min(decay n[k] / n[k-1], 1).
    A large prediction implies a shorter scale. Items with the same k are also tested together, by their median.
    """
    threshold_count = category_counts.shape[1] - 1
    max_categories = np.full(len(category_counts), threshold_count, np.uint8)
    observed_maxima = threshold_count - np.argmax(category_counts[:, ::-1] > 0, axis=1)
    for category in np.unique(observed_maxima[(observed_maxima > 0) & (observed_maxima < threshold_count)]):
        exceeds_category = observed_maxima > category
        if not exceeds_category.any():  # the highest categories of a declared scale are unused
            continue
        lower, middle, upper = (category_counts[exceeds_category, category + offset] + 0.5 for offset in (-1, 0, 1))
        decay = min(float(np.median(upper * lower / middle**2)), 1.0)

        is_candidate = observed_maxima == category
        last_counts = category_counts[is_candidate, category]
        previous_counts = category_counts[is_candidate, category - 1]
        expected_counts = last_counts * np.minimum(decay * last_counts / (previous_counts + 0.5), 1)
        expected_counts /= max(math.log10(len(category_counts) / 10), 1)  # a correction for multiple comparisons
        is_median_large = np.median(expected_counts) >= _MIN_MEDIAN_EXPECTED_COUNT
        is_shorter = is_median_large | (expected_counts >= _MIN_ITEM_EXPECTED_COUNT)
        max_categories[is_candidate] = np.where(is_shorter, category, threshold_count)
    return max_categories if (max_categories < threshold_count).any() else None


def _normalize_score(score: str) -> object:
    """Return a lookup key that is equal for equivalent texts, such as "3" and "3.0"."""
    number = parse_number(score)
    return normalize_label(score) if number is None else number
