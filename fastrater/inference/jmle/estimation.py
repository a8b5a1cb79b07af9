"""The entry point of joint maximum likelihood estimation, with its centering constraints and standard errors."""

import numpy as np

from fastrater.inference.annotations import annotate_subsets
from fastrater.inference.jmle.extremes import ExtremeElements, compute_category_bounds, find_extremes
from fastrater.inference.jmle.measures import compute_model_standard_errors, estimate_adjusted_measures
from fastrater.inference.jmle.optimizer import JmleOptimizer
from fastrater.inference.result import ITERATION_LIMIT_MESSAGE, EstimationResult, build_normal_estimate
from fastrater.model.data import ModelData
from fastrater.model.identifiability import DesignNullSpace, build_null_space, find_subsets
from fastrater.model.likelihood import compute_element_sums
from fastrater.model.terms import Term
from fastrater.model.transforms import compute_threshold_mask
from fastrater.parallel import use_single_threaded_blas
from fastrater.progress import show_progress
from fastrater.ratings.blocks import gather_values

MAX_ITERATION_COUNT = 1_000

# It is stored in fit.h5, so it names no option in the syntax of Python or of the command line.
_DIVERGENCE_MESSAGE = (
    "The likelihood has no finite maximum, since one group of elements never scores below another. "
    "Use the mcmc or em method."
)


def estimate_jmle(model_data: ModelData, noncenter: str | None) -> EstimationResult:
    """Exclude the extreme elements, maximize the likelihood of the rest, center them, and then measure the extremes.

    Args:
        noncenter: the facet that is not centered. The default is the persons.
    """
    result = EstimationResult()
    with use_single_threaded_blas(), show_progress("Estimating", None) as report_progress:
        with result.time_stage("search"):
            extremes = find_extremes(model_data)
            included_data = model_data.select_rows(extremes.included_mask)
            extremes.category_usage.constrain_thresholds(included_data.parameterization)
            null_space = build_null_space(included_data)
            optimizer = JmleOptimizer(included_data, null_space)
            has_stopped = False
            while not has_stopped and optimizer.iteration_count < MAX_ITERATION_COUNT:
                has_stopped = optimizer.run_iteration()
                report_progress(optimizer.iteration_count)
            values = optimizer.values
            _center_measures(included_data, null_space, values, noncenter)

        with result.time_stage("errors"):
            standard_errors = np.concatenate(
                [
                    compute_model_standard_errors(compute_element_sums(included_data, values, block)).ravel()
                    for block in model_data.layout.blocks
                ]
            )
            _estimate_extreme_measures(model_data, extremes, values, standard_errors)
            result.estimates = _build_estimates(model_data, extremes, values, standard_errors)
            # An extreme element belongs to a subset, but does not connect subsets.
            linking_data = included_data
            if null_space.find_disconnected_facets():
                linking_data = model_data.select_rows(_find_linking_rows(model_data, extremes))
            if linking_data is not included_data:
                null_space = build_null_space(linking_data)
            annotate_subsets(result, linking_data, find_subsets(null_space))

    result.element_annotations |= {f"{term.file_stem}.extreme": mask for term, mask in extremes.mask_by_term.items()}
    result.converged = has_stopped and not optimizer.has_diverged
    result.sweep_count = optimizer.iteration_count
    result.log_likelihood = float(optimizer.log_likelihood)
    result.convergence_message = f"{result.sweep_count} iterations; joint log-likelihood {result.log_likelihood:,.3f}."
    if not result.converged:
        result.convergence_message += f" {_DIVERGENCE_MESSAGE if optimizer.has_diverged else ITERATION_LIMIT_MESSAGE}"
    return result


def _center_measures(
    model_data: ModelData, null_space: DesignNullSpace, values: np.ndarray, noncenter: str | None
) -> None:
    """Translate `values` in place, so that each facet has mean 0 in each subset, as far as design and anchors allow.

    The likelihood is unchanged. The first facet without anchors absorbs the translations, in this order of preference:
    `noncenter`, the persons, the raters, and the other facets from last to first.
    """
    if not null_space.facets:
        return
    layout = model_data.layout
    store = model_data.store
    free_mask = model_data.parameterization.free_mask
    terms = {term.facets[0]: term for term in layout.terms if term.role == "location"}
    measures = {facet: layout.get_term_view(term, values)[:, 0] for facet, term in terms.items()}
    rated_masks = {facet: store.count_ratings(facet) > 0 for facet in terms}
    anchored_masks = {facet: ~layout.get_term_view(term, free_mask)[:, 0] for facet, term in terms.items()}

    signed_measures = np.concatenate([terms[facet].sign * measures[facet] for facet in null_space.facets])
    element_count = len(signed_measures)
    group_indices = null_space.group_indices
    group_sizes = np.maximum(np.bincount(group_indices, null_space.rated_mask, element_count), 1)
    group_means = np.bincount(group_indices, signed_measures * null_space.rated_mask, element_count) / group_sizes
    anchored_groups = group_indices[np.concatenate([anchored_masks[facet] for facet in null_space.facets])]
    group_means[anchored_groups] = 0
    group_sizes[anchored_groups] = np.inf
    translation = null_space.project_onto_null_space(group_means, group_sizes)
    for facet, facet_slice in null_space.facet_slices.items():
        measures[facet] -= terms[facet].sign * translation[facet_slice] * rated_masks[facet]
    rated_persons = np.flatnonzero(rated_masks["person"])
    person_translation = translation[null_space.get_element_indices(store.offsets[rated_persons])].sum(axis=0)
    measures["person"][rated_persons] += person_translation

    candidates = [facet for facet in (noncenter, "person", "rater", *reversed(terms)) if facet and facet in terms]
    unanchored_facets = (facet for facet in candidates if not (anchored_masks[facet] & rated_masks[facet]).any())
    noncentered_facet = next(unanchored_facets, "person")
    if noncentered_facet != "person":
        is_anchored = anchored_masks["person"][rated_persons]
        if is_anchored.any():
            offset = person_translation[is_anchored].mean()
        else:
            offset = measures["person"][rated_persons].mean()
        measures["person"][rated_persons] -= offset
        measures[noncentered_facet] += terms[noncentered_facet].sign * offset * rated_masks[noncentered_facet]


def _estimate_extreme_measures(
    model_data: ModelData, extremes: ExtremeElements, values: np.ndarray, standard_errors: np.ndarray
) -> None:
    """Write the extreme elements' adjusted measures to `values` and `standard_errors`.

    Each is measured from the ratings in which it is the only element without a measure. If no such rating is left,
    the first pending term is measured from all of its ratings.
    """
    layout = model_data.layout
    pending_masks = {term: mask.copy() for term, mask in extremes.mask_by_term.items() if mask.any()}
    excluded_data = model_data.select_rows(~extremes.included_mask) if pending_masks else model_data
    extremes.category_usage.restore_degenerate_scales()
    while pending_masks := {term: mask for term, mask in pending_masks.items() if mask.any()}:
        row_masks = _gather_row_masks(excluded_data, pending_masks)
        is_usable = np.stack(list(row_masks.values())).sum(axis=0) == 1
        terms = list(pending_masks)
        if not is_usable.any():
            is_usable[:] = True
            terms = terms[:1]
        for term in terms:
            row_mask = row_masks[term] & is_usable
            if not row_mask.any():
                continue
            term_data = excluded_data.select_rows(row_mask)
            is_measured = term_data.store.count_ratings(term.facets[0]) > 0
            category_bounds = compute_category_bounds(term_data, extremes.category_usage.used_mask)
            _, term_errors = estimate_adjusted_measures(term_data, values, term, *category_bounds)
            layout.get_term_view(term, standard_errors)[is_measured, 0] = term_errors[is_measured]
            pending_masks[term] &= ~is_measured


def _find_linking_rows(model_data: ModelData, extremes: ExtremeElements) -> np.ndarray:
    """Return a mask [rating] of the included ratings, and of one rating for each extreme element.

    That rating, the one with the fewest extreme elements, assigns the element to a subset without connecting subsets.
    """
    linking_mask = extremes.included_mask.copy()
    row_masks = _gather_row_masks(model_data, extremes.mask_by_term)
    extreme_counts = np.stack(list(row_masks.values())).astype(np.uint8).sum(axis=0)
    for term, row_mask in row_masks.items():
        candidate_rows = np.flatnonzero(row_mask)[np.argsort(extreme_counts[row_mask], kind="stable")]
        _, first_indices = np.unique(model_data.store.columns[term.facets[0]][candidate_rows], return_index=True)
        linking_mask[candidate_rows[first_indices]] = True
    return linking_mask


def _gather_row_masks(model_data: ModelData, element_masks: dict[Term, np.ndarray]) -> dict[Term, np.ndarray]:
    """Convert each term's mask [element] to a mask [rating]."""
    columns = model_data.store.columns
    return {term: gather_values(mask, columns[term.facets[0]]) for term, mask in element_masks.items()}


def _build_estimates(
    model_data: ModelData, extremes: ExtremeElements, values: np.ndarray, standard_errors: np.ndarray
) -> dict[str, np.ndarray]:
    """Return each term's estimates [..., column].

    An element without ratings gets its facet's mean and SD. An anchored threshold has standard error 0, and one that
    could not be estimated has NaN.
    """
    layout = model_data.layout
    estimates = {}
    for term, block in layout.block_by_term.items():
        measure = layout.get_term_view(term, values)
        standard_error = layout.get_term_view(term, standard_errors)
        anchors = model_data.anchors.get(term)
        is_anchored = np.zeros(measure.shape, bool) if anchors is None else ~np.isnan(anchors)
        if term.role == "location":
            measure = measure[:, 0]
            standard_error = standard_error[:, 0]
            nonextreme_measures = measure[block.rated_mask & ~extremes.mask_by_term[term]]
            measure[~block.rated_mask & ~is_anchored[:, 0]] = nonextreme_measures.mean()
            standard_error[np.isnan(standard_error)] = nonextreme_measures.std()
        else:
            is_estimated = extremes.category_usage.find_finite_thresholds()
            standard_error = np.where(is_anchored, 0, np.where(is_estimated, standard_error, np.nan))
            measure = np.where(compute_threshold_mask(layout, term), measure, np.nan)
        estimates[term.name] = build_normal_estimate(measure, standard_error)
    return estimates
