"""The per-element results besides the estimates: subset labels, between-subset errors, and anchor displacements."""

import numpy as np

from fastrater.inference.result import Z_95, EstimationResult
from fastrater.model.data import ModelData
from fastrater.model.identifiability import (
    Subsets,
    build_null_space,
    compute_between_subset_errors,
    find_anchored_elements,
    find_subsets,
)
from fastrater.model.likelihood import ElementSums, compute_element_sums
from fastrater.model.shards import concatenate_parts, get_shards, split_by_person
from fastrater.model.terms import Term
from fastrater.model.transforms import reconstruct_values
from fastrater.ratings.text import sanitize_name

_INTERVAL_COLUMNS = slice(2, 4)  # "lower" and "upper" of ESTIMATE_COLUMNS


def annotate_elements(result: EstimationResult, model_data: ModelData) -> None:
    """Add the subsets, if `result` has none yet, and the displacements of anchors. Every fit ends with this."""
    if result.linking_ratings is None:
        annotate_subsets(result, model_data, find_subsets(build_null_space(model_data)))
    if model_data.anchors:
        _annotate_anchors(result, model_data)


def annotate_subsets(result: EstimationResult, model_data: ModelData, subsets: Subsets) -> None:
    """Add `subsets` to `result`, and widen its intervals by the between-subset standard error, in quadrature.

    The standard errors are unchanged, since they apply to comparisons within a subset.
    """
    result.linking_ratings = subsets.linking_ratings
    result.is_linking_complete = subsets.is_linking_complete
    measures_by_facet = {}
    for facet, labels in subsets.labels_by_facet.items():
        name = sanitize_name(facet)
        result.element_annotations[f"{name}.subset"] = labels
        if name in result.estimates:
            measures_by_facet[facet] = result.estimates[name][:, 0]
    if not measures_by_facet:
        return

    anchored_elements = find_anchored_elements(model_data)
    errors_by_facet = compute_between_subset_errors(model_data, subsets.labels_by_facet, measures_by_facet)
    for facet, subset_errors in errors_by_facet.items():
        name = sanitize_name(facet)
        subset_errors[anchored_elements.get(facet, [])] = 0
        result.element_annotations[f"{name}.subset_se"] = subset_errors
        estimate = result.estimates[name]
        measures = estimate[:, :1]
        half_widths = np.hypot(estimate[:, _INTERVAL_COLUMNS] - measures, Z_95 * subset_errors[:, None])
        estimate[:, _INTERVAL_COLUMNS] = measures + half_widths * [-1, 1]


def _annotate_anchors(result: EstimationResult, model_data: ModelData) -> None:
    """Add each anchor's displacement, gradient / information: its first Newton step if it alone were free."""
    layout = model_data.layout
    values = reconstruct_values(layout, {name: estimate[..., 0] for name, estimate in result.estimates.items()})
    for term, anchors in model_data.anchors.items():
        if term.role == "slope":
            continue
        block_index = layout.blocks.index(layout.block_by_term[term])
        slots = layout.get_term_slots(term)
        sums = get_shards(model_data).map_reduce(_compute_shard_sums, *split_by_person(model_data, values), block_index)
        information = sums.information[:, slots]
        displacement = sums.gradient[:, slots] / np.where(np.isnan(anchors) | (information <= 0), np.nan, information)
        shape = result.estimates[term.name].shape[:-1]
        result.element_annotations[f"{term.name}.anchored"] = ~np.isnan(anchors).reshape(shape)
        result.element_annotations[f"{term.name}.displacement"] = displacement.reshape(shape)


def _compute_shard_sums(
    shard: ModelData, shared_values: np.ndarray, person_values: dict[Term, np.ndarray], block_index: int
) -> ElementSums:
    values = concatenate_parts(shard.layout, shared_values, person_values)
    return compute_element_sums(shard, values, shard.layout.blocks[block_index])
