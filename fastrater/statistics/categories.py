"""Category statistics (Facets' table 8): frequency, fit, and Andrich, Thurstone and half-point thresholds."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from fastrater.inference.metadata import FitMetadata
from fastrater.model.design import MAX_CATEGORY_COLUMN
from fastrater.statistics.analysis import ResidualAnalysis
from fastrater.statistics.columns import round_columns
from fastrater.statistics.curves import CategoryCurves, ReferenceConditions
from fastrater.statistics.residuals import ResidualBatch, Residuals
from fastrater_kernels.statistics import CATEGORY_SUM_NAMES, accumulate_category_sums

_MIN_MODAL_WIDTH = 1e-5  # in logits: a narrower modal interval is rounding error


@dataclass(frozen=True)
class _ThresholdSets:
    """The threshold sets of one facet, ordered by scale length and then by element."""

    facet: str | None  # None for the thresholds that all ratings share
    labels: pl.Series  # [set]
    curves: CategoryCurves  # at location 0


def build_categories_table(analysis: ResidualAnalysis) -> pl.DataFrame:
    """Return one row for each category of each threshold set."""
    return pl.concat(
        _build_category_rows(analysis.metadata, analysis.residuals, threshold_sets)
        for threshold_sets in _list_threshold_sets(analysis.metadata, analysis.reference_conditions)
    )


def compute_average_thresholds(analysis: ResidualAnalysis) -> dict[str, np.ndarray]:
    """Return `compute_category_thresholds` with all facets at their means, for the most frequent scale length."""
    _, curves = max(analysis.reference_conditions.build_curves(None), key=lambda component: component[0])
    return compute_category_thresholds(curves, np.arange(curves.max_categories[0] + 1))


def compute_category_thresholds(curves: CategoryCurves, categories: np.ndarray) -> dict[str, np.ndarray]:
    """Return the three thresholds and the modal interval of category k = categories[set] in each set of curves.

    `andrich` solves P(k) = P(k - 1), `thurstone` P(X >= k) = 1/2, and `half_point` E[X] = k - 1/2. Category k is the
    mode from `modal_from` to `modal_to`. Undefined values are NaN.

    Args:
        curves: one set for each entry of `categories`, or one set for all.
        categories: [set]. Consecutive runs from 0 to the highest category, each run for one scale.
    """
    curves = curves.with_location(np.zeros(len(categories)))
    crossings = [_find_crossings(curves[batch], categories[batch]) for batch in curves.split_into_batches()]
    andrich, thurstone, half_point, modal_from = np.concatenate(crossings, axis=1)
    # The entry after a highest category is a category 0, whose NaN leaves the interval unbounded above.
    modal_to = np.append(modal_from[1:], np.nan)
    is_never_modal = modal_to - modal_from < _MIN_MODAL_WIDTH
    return {
        "andrich": andrich,
        "thurstone": thurstone,
        "half_point": half_point,
        "modal_from": np.where(is_never_modal, np.nan, modal_from),
        "modal_to": np.where(is_never_modal, np.nan, modal_to),
    }


def _list_threshold_sets(metadata: FitMetadata, conditions: ReferenceConditions) -> list[_ThresholdSets]:
    """Return the sets of each facet that has thresholds, or else the shared set.

    Person-specific thresholds have too few ratings each to tabulate, so they count as shared.
    """
    layout = metadata.layout
    facets: list[str | None] = [
        term.facets[0]
        for term in layout.terms
        if term.role == "thresholds" and len(term.facets) == 1 and term.facets != ("person",)
    ]
    threshold_sets = []
    for facet in facets or [None]:
        curves_by_length = [curves for _, curves in conditions.build_curves(facet)]
        ids = pl.Series(["all"]) if facet is None else metadata.ids[facet]
        labels = ids
        if len(curves_by_length) > 1:
            max_labels = [metadata.scale.labels[curves.max_categories[0]] for curves in curves_by_length]
            labels = pl.concat([ids + f", up to {max_label}" for max_label in max_labels])
        slope = np.concatenate([np.broadcast_to(curves.slope, len(ids)) for curves in curves_by_length])
        thresholds = np.concatenate([curves.thresholds for curves in curves_by_length])
        all_curves = CategoryCurves(layout.link, np.zeros(1), slope, thresholds, conditions.adjustment)
        threshold_sets.append(_ThresholdSets(facet, labels, all_curves))
    return threshold_sets


def _compute_category_sums(residuals: Residuals, threshold_sets: _ThresholdSets) -> np.ndarray:
    """Return the sums in CATEGORY_SUM_NAMES, as [set, category, sum]."""
    facet = threshold_sets.facet
    max_categories = threshold_sets.curves.max_categories
    # An item has one scale length. Any other element has one set for each length.
    distinct_max_categories = max_categories[:1] if facet == "item" else np.unique(max_categories)
    element_count = len(max_categories) // len(distinct_max_categories)

    def accumulate_batch(batch: ResidualBatch, sums: np.ndarray) -> None:
        set_indices = np.zeros(len(batch), np.uint32) if facet is None else batch.get_codes(facet)
        if len(distinct_max_categories) > 1:
            length_indices = np.searchsorted(distinct_max_categories, batch.get_codes(MAX_CATEGORY_COLUMN))
            set_indices = (set_indices + length_indices * element_count).astype(np.uint32)
        accumulate_category_sums(
            set_indices, batch.category, batch.weight, batch.location, batch.category_probabilities, batch.moments, sums
        )

    shape = (len(max_categories), residuals.model_data.layout.threshold_count + 1, len(CATEGORY_SUM_NAMES))
    return residuals.accumulate_sums(accumulate_batch, [shape])[0]


def _build_category_rows(metadata: FitMetadata, residuals: Residuals, threshold_sets: _ThresholdSets) -> pl.DataFrame:
    """Return the rows of the categories table for one facet's threshold sets."""
    sums = _compute_category_sums(residuals, threshold_sets)
    set_indices, categories = np.nonzero(np.arange(sums.shape[1]) <= threshold_sets.curves.max_categories[:, None])
    row_sums = dict(zip(CATEGORY_SUM_NAMES, sums[set_indices, categories].T, strict=True))
    set_rating_counts = sums[..., 0].sum(axis=1)
    with np.errstate(divide="ignore", invalid="ignore"):
        fit_columns = round_columns(
            share=row_sums["n"] / set_rating_counts[set_indices],
            average_measure=row_sums["location"] / row_sums["n"],
            expected_measure=row_sums["expected location"] / row_sums["expected n"],
            outfit=np.where(row_sums["n"] > 0, row_sums["zz"] / row_sums["expected zz"], np.nan),
        )
    return pl.DataFrame({"by": [threshold_sets.facet or "all"] * len(categories)}).with_columns(
        group=threshold_sets.labels.gather(set_indices),
        score=pl.Series(metadata.scale.labels).gather(categories),
        n=pl.Series(np.rint(row_sums["n"]).astype(np.int64)),
        **fit_columns,
        **round_columns(**compute_category_thresholds(threshold_sets.curves[set_indices], categories)),
    )


def _find_crossings(curves: CategoryCurves, categories: np.ndarray) -> list[np.ndarray]:
    """Return the Andrich, Thurstone and half-point thresholds, and the lower limit of the modal interval."""
    all_categories = np.arange(curves.thresholds.shape[1] + 1, dtype=np.float32)
    category_column = all_categories[:, None]
    upper_indicator = (category_column >= categories).astype(np.float32)
    adjacent_contrast = (category_column == categories).astype(np.float32) - (category_column == categories - 1)

    def is_above_andrich(probabilities: np.ndarray) -> np.ndarray:
        difference = np.einsum("kn,kn->n", adjacent_contrast, probabilities)
        # At extreme locations both probabilities underflow to 0, and the median breaks the tie.
        return (difference > 0) | ((difference == 0) & is_above_thurstone(probabilities))

    def is_above_thurstone(probabilities: np.ndarray) -> np.ndarray:
        return np.einsum("kn,kn->n", upper_indicator, probabilities) > 0.5

    def is_above_half_point(probabilities: np.ndarray) -> np.ndarray:
        return np.einsum("k,kn->n", all_categories, probabilities) > categories - 0.5

    def is_mode_at_least_category(probabilities: np.ndarray) -> np.ndarray:
        upper_probabilities = probabilities * upper_indicator
        return upper_probabilities.max(axis=0) > (probabilities - upper_probabilities).max(axis=0)

    predicates = (is_above_andrich, is_above_thurstone, is_above_half_point, is_mode_at_least_category)
    return [curves.find_crossing_locations(predicate) for predicate in predicates]
