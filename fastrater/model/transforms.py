"""Transforms between the kernels' values and the reported quantities, and the conversion of anchors.

Quantities are identified and on their natural scales: slopes are exponentiated, and the cumulative link's thresholds
are ordered. They are keyed by `Term.name`, with the shape [..., element], or [..., element, threshold] for thresholds.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from fastrater.model.layout import Layout
from fastrater.model.terms import UNPOOLED_SD, Term
from fastrater_kernels.links.ordering import MIN_THRESHOLD_GAP, SOFTPLUS_SHARPNESS

_ANCHORED_TERM_SDS = {"location": UNPOOLED_SD, "slope": 1.0, "thresholds": 1.0}  # prior SDs, by role


def compute_identified_parameters(layout: Layout, values: np.ndarray, log_sd: np.ndarray) -> dict[str, np.ndarray]:
    """Return the reported quantities and estimated prior SDs, from `values` [..., value] and `log_sd` [..., term]."""
    quantities = {
        term.name: transform_to_natural_scale(layout, term, term_values)
        for term, term_values in apply_identification(layout, values).items()
    }
    prior_sds = {
        f"{term.name}_sd": np.exp(log_sd[..., [index]])
        for index, term in enumerate(layout.terms)
        if term.is_sd_estimated
    }
    return quantities | prior_sds


def apply_identification(layout: Layout, values: np.ndarray) -> dict[Term, np.ndarray]:
    """Return each term's values [..., element, slot], centered and with intercepts added as the term specifies.

    This is the linear part of `compute_identified_parameters`. `values` [..., value] may end after any block.
    """
    values_by_term = {
        term: layout.get_term_view(term, values)
        for term in layout.terms
        if layout.block_by_term[term].stop <= values.shape[-1]
    }
    for term, term_values in values_by_term.items():
        intercept = layout.get_intercept_term(term.role)
        if term.is_centered and intercept:
            mean = term_values.mean(axis=-2, keepdims=True, where=layout.block_by_term[term].rated_mask[:, None])
            values_by_term[term] = term_values - mean
            values_by_term[intercept] = values_by_term[intercept] + term.sign * mean
    return {
        term: term_values + get_included_intercept(layout, term, values_by_term)
        for term, term_values in values_by_term.items()
    }


def get_included_intercept(layout: Layout, term: Term, values_by_term: Mapping[Term, np.ndarray]) -> np.ndarray | float:
    """Return the intercept that is added to `term` for reporting, broadcastable to [..., element, slot], or else 0."""
    intercept = layout.get_intercept_term(term.role)
    if not term.includes_intercept or intercept is None:
        return 0.0
    if layout.block_by_term[intercept].element_count == 1:
        return values_by_term[intercept]
    # The shared thresholds have one element per scale length.
    intercept_elements = np.searchsorted(
        layout.compute_max_categories(layout.block_by_term[intercept]),
        layout.compute_max_categories(layout.block_by_term[term]),
    )
    return values_by_term[intercept].take(intercept_elements, axis=-2, mode="clip")


def transform_to_natural_scale(layout: Layout, term: Term, term_values: np.ndarray) -> np.ndarray:
    """Return a term's quantity from its values [..., element, slot]. Thresholds beyond an element's scale are NaN.

    The cumulative link orders thresholds by mapping each gap g to softplus(s g) / s + MIN_THRESHOLD_GAP, where s is
    SOFTPLUS_SHARPNESS.
    """
    if term.role != "thresholds":
        return np.exp(term_values[..., 0]) if term.is_logarithmic else term_values[..., 0]
    threshold_mask = compute_threshold_mask(layout, term)
    if layout.link == "cumulative":
        gaps = np.logaddexp(0, SOFTPLUS_SHARPNESS * np.diff(term_values)) / SOFTPLUS_SHARPNESS + MIN_THRESHOLD_GAP
        term_values = _replace_gaps(term_values, gaps, threshold_mask)
    return np.where(threshold_mask, term_values, np.nan)


def transform_from_natural_scale(layout: Layout, term: Term, quantity: np.ndarray) -> np.ndarray:
    """Invert `transform_to_natural_scale`. Thresholds beyond an element's scale become 0."""
    if term.role != "thresholds":
        return (np.log(quantity) if term.is_logarithmic else quantity)[..., None]
    threshold_mask = compute_threshold_mask(layout, term)
    thresholds = np.where(threshold_mask, quantity, 0).astype(np.float64)
    if layout.link == "cumulative":
        softplus_gaps = np.maximum(np.diff(thresholds) - MIN_THRESHOLD_GAP, 1e-9)
        gaps = softplus_gaps + np.log(-np.expm1(-SOFTPLUS_SHARPNESS * softplus_gaps)) / SOFTPLUS_SHARPNESS
        thresholds = _replace_gaps(thresholds, gaps, threshold_mask)
    return np.where(threshold_mask, thresholds, 0)


def reconstruct_values(layout: Layout, quantities: Mapping[str, np.ndarray]) -> np.ndarray:
    """Invert `compute_identified_parameters`: return float32 values [..., value] with the same likelihood."""
    values_by_term = {term: transform_from_natural_scale(layout, term, quantities[term.name]) for term in layout.terms}
    values = np.zeros((*values_by_term[layout.terms[0]].shape[:-2], len(layout)), np.float32)
    for term, term_values in values_by_term.items():
        layout.get_term_view(term, values)[:] = term_values - get_included_intercept(layout, term, values_by_term)
    return values


def adapt_terms_to_anchors(terms: tuple[Term, ...], anchored_names: Collection[str]) -> tuple[Term, ...]:
    """Return the terms with the constraints that anchors replace removed.

    An anchored term is neither centered nor pooled, since either would bias its free elements toward the anchors' mean.
    Anchored slopes identify the scale, so the ability SD is then estimated.
    """
    has_anchored_slopes = any(term.role == "slope" and term.name in anchored_names for term in terms)

    def adapt_term(term: Term) -> Term:
        if term.name in anchored_names and term.is_sd_estimated and len(term.facets) == 1:
            return replace(term, is_centered=False, is_sd_estimated=False, sd=_ANCHORED_TERM_SDS[term.role])
        if has_anchored_slopes and term.is_ability:
            return replace(term, is_sd_estimated=True)
        if has_anchored_slopes and term.role == "slope":
            return replace(term, is_centered=False)
        return term

    return tuple(map(adapt_term, terms))


def compute_anchor_values(layout: Layout, quantities: Mapping[Term, np.ndarray]) -> dict[Term, np.ndarray]:
    """Convert anchors from reported quantities to values. Both are [element, slot], with NaN for free elements.

    A quantity that includes its intercept is constant only if the intercept is. So an intercept without an anchor is
    fixed at the mean of the anchored elements with its scale length.
    """
    values_by_term = {}
    for term, quantity in quantities.items():
        filled_quantity = np.nan_to_num(quantity if term.role == "thresholds" else quantity[:, 0], nan=1.0)
        term_values = transform_from_natural_scale(layout, term, filled_quantity)
        values_by_term[term] = np.where(np.isnan(quantity[:, :1]), np.nan, term_values)

    for term in quantities:
        intercept = layout.get_intercept_term(term.role)
        if not term.includes_intercept or intercept is None:
            continue
        term_values = values_by_term[term]
        is_anchored = ~np.isnan(term_values[:, 0])
        max_categories = layout.compute_max_categories(layout.block_by_term[term])
        intercept_block = layout.block_by_term[intercept]
        intercept_values = values_by_term.setdefault(
            intercept, np.full((intercept_block.element_count, term_values.shape[1]), np.nan)
        )
        for row, max_category in zip(intercept_values, layout.compute_max_categories(intercept_block), strict=True):
            is_included = is_anchored & ((max_categories == max_category) | (len(intercept_values) == 1))
            if np.isnan(row[0]) and is_included.any():
                row[:] = term_values[is_included].mean(axis=0)

    return {
        term: term_values - get_included_intercept(layout, term, values_by_term)
        for term, term_values in values_by_term.items()
    }


def compute_threshold_mask(layout: Layout, term: Term) -> np.ndarray:
    """Return whether each threshold exists on each element's scale, as [element, threshold]."""
    return np.arange(layout.threshold_count) < layout.compute_max_categories(layout.block_by_term[term])[:, None]


def _replace_gaps(thresholds: np.ndarray, gaps: np.ndarray, threshold_mask: np.ndarray) -> np.ndarray:
    """Return thresholds whose differences are `gaps`, and whose mean over `threshold_mask` is unchanged."""
    cumulative_gaps = np.concatenate([np.zeros_like(gaps[..., :1]), np.cumsum(gaps, axis=-1)], axis=-1)
    return cumulative_gaps + (thresholds - cumulative_gaps).mean(axis=-1, keepdims=True, where=threshold_mask)
