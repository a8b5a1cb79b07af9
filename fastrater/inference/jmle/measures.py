"""Maximum likelihood measures of one facet's elements, given all other values."""

from collections.abc import Sequence

import numpy as np

from fastrater.inference.optimize import EXTREME_SCORE_ADJUSTMENT, solve_bracketed_newton
from fastrater.model.data import ModelData
from fastrater.model.likelihood import ElementSums, compute_element_sums
from fastrater.model.terms import Term


def solve_score_equations(
    model_data: ModelData,
    values: np.ndarray,
    term: Term,
    free_mask: np.ndarray,
    target_residual: np.ndarray | float = 0.0,
) -> Sequence[np.ndarray]:
    """Solve observed total - expected total = `target_residual` for the term's measures, in place in `values`.

    Only the elements of `free_mask` change. Return the information [element] and the log-likelihood [element].
    """
    layout = model_data.layout

    def compute_sums() -> Sequence[np.ndarray]:
        sums = compute_element_sums(model_data, values, layout.block_by_term[term])
        gradient = free_mask * (sums.gradient[:, 0] - term.sign * target_residual)
        return gradient, sums.information[:, 0], sums.log_likelihood

    return solve_bracketed_newton(layout.get_term_view(term, values)[:, 0], compute_sums)[1:]


def estimate_adjusted_measures(
    model_data: ModelData, values: np.ndarray, term: Term, min_category: np.ndarray, max_category: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Measure the term's rated elements in place in `values`. Return a mask of the extreme ones, and standard errors.

    An extreme total is moved inward by EXTREME_SCORE_ADJUSTMENT, or by half of its range if that is smaller.

    Args:
        min_category: [rating] or [1], the lowest category of each rating's scale.
        max_category: the highest. Categories outside these bounds are clipped.
    """
    block = model_data.layout.block_by_term[term]
    store = model_data.store
    codes = store.columns[block.column_name]
    categories = store.columns["category"].clip(min_category, max_category)
    weights = 1.0 if store.weights is None else store.weights
    points_above_min = np.bincount(codes, (categories - min_category) * weights, block.element_count)
    points_below_max = np.bincount(codes, (max_category - categories) * weights, block.element_count)
    adjustment = np.minimum(EXTREME_SCORE_ADJUSTMENT, (points_above_min + points_below_max) / 2)
    target_residual = adjustment * (points_below_max == 0) - adjustment * (points_above_min == 0)
    is_measurable = adjustment > 0

    clipped_data = ModelData(model_data.layout, store.with_columns({"category": categories}), model_data.anchors)
    solve_score_equations(clipped_data, values, term, is_measurable, target_residual)
    standard_errors = compute_model_standard_errors(compute_element_sums(clipped_data, values, block))
    return is_measurable & (points_above_min * points_below_max == 0), standard_errors[:, 0]


def compute_model_standard_errors(sums: ElementSums) -> np.ndarray:
    """Return 1 / sqrt(information), [element, slot], or NaN where there is no information."""
    return np.where(sums.information > 0, sums.information, np.nan) ** -0.5
