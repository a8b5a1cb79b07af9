"""Scoring: the measures of new persons, with all other parameters fixed at a fit's estimates."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from fastrater.errors import InputError
from fastrater.inference.jmle.extremes import compute_category_bounds, find_possible_categories
from fastrater.inference.jmle.measures import estimate_adjusted_measures
from fastrater.inference.marginal_map.likelihood import MarginalLikelihood
from fastrater.inference.metadata import FitMetadata
from fastrater.inference.result import build_normal_estimate
from fastrater.model.data import ModelData
from fastrater.model.layout import SCALE_LENGTH_FACET, Layout
from fastrater.model.prediction import UNSEEN, find_element_indices
from fastrater.ratings import MISSING, Ratings, Scale, Store
from fastrater.ratings.text import sanitize_name
from fastrater.results.prediction import build_standard_distribution, find_fit_indices
from fastrater.results.tables import MCMC_DIAGNOSTIC_COLUMNS, build_estimate_columns

# Each pass of adaptive quadrature starts from the previous modes. Three make a result independent of the other persons.
_QUADRATURE_PASS_COUNT = 3


def score_persons(
    metadata: FitMetadata,
    estimates: Mapping[str, np.ndarray],
    ratings: Ratings,
    likelihood_type: type[MarginalLikelihood] = MarginalLikelihood,
) -> pl.DataFrame:
    """Return a row for each person in `ratings`, in logits.

    The measure and standard error are the posterior mean and SD, or maximum likelihood estimates without priors.
    Any thresholds, slope or interactions of the person are fixed at the population's values.
    """
    fit_layout = metadata.layout
    fit_indices, store, max_categories = build_scoring_store(metadata, ratings)
    terms = tuple(term for term in fit_layout.terms if term.is_ability or "person" not in term.facets)
    model_data = ModelData.build(fit_layout.link, terms, store, max_categories)
    fit_values = build_standard_distribution(metadata, estimates).values
    structural_values = _gather_structural_values(fit_layout, fit_values, model_data.layout, fit_indices)

    if metadata.settings.traits.has_priors:
        columns = _estimate_posterior_measures(model_data, structural_values, estimates, likelihood_type)
    else:
        columns = _estimate_likelihood_measures(model_data, structural_values)
    return build_scores_table(ratings, store, fit_indices, columns)


def build_scoring_store(
    metadata: FitMetadata, ratings: Ratings
) -> tuple[dict[str, np.ndarray], Store, np.ndarray | None]:
    """Match new ratings to a fit's ids and scale, or raise InputError if a score is outside its item's scale.

    Returns:
        By facet other than the persons, each new id's index in the fit, or UNSEEN; the ratings on the fit's scale;
        and each new item's maximum category, or None if all items have the full scale.
    """
    layout = metadata.layout
    fit_indices = {
        facet: find_fit_indices(metadata, ratings, facet)
        for facet in metadata.ids
        if facet != "person" and (facet in metadata.model.facets or facet in ratings.facets)
    }
    store = ratings._build_store(map_categories_to_scale(metadata.scale, ratings), len(metadata.scale))
    if layout.item_max_categories is None:
        return fit_indices, store, None

    # UNSEEN is -1, so an unseen item has the full scale.
    max_categories = np.append(layout.item_max_categories, np.uint8(layout.threshold_count))[fit_indices["item"]]
    exceeds_maximum = store.columns["category"] > max_categories[store.columns["item"]]
    if exceeds_maximum.any():
        item = int(store.columns["item"][exceeds_maximum.argmax()])
        raise InputError(
            f"In the fit, the item '{ratings.facets['item'].ids[item]}' goes up to "
            f"{metadata.scale.labels[max_categories[item]]}, but {ratings.account.source} has a higher score for it."
        )
    return fit_indices, store, max_categories


def build_scores_table(
    ratings: Ratings, store: Store, fit_indices: Mapping[str, np.ndarray], estimate_columns: Mapping[str, pl.Series]
) -> pl.DataFrame:
    """Return the persons' ids, rating counts and estimates, and `unseen`: whether any rating has an unseen id."""
    has_unseen_id = np.zeros(store.sizes["person"], bool)
    for facet, indices in fit_indices.items():
        is_row_unseen = (indices == UNSEEN)[store.columns[facet]]
        has_unseen_id[store.columns["person"][is_row_unseen]] = True
    columns = {
        "id": ratings.facets["person"].ids,
        "n": store.count_ratings("person"),
        **estimate_columns,
        "unseen": has_unseen_id,
    }
    return pl.DataFrame(columns).drop(MCMC_DIAGNOSTIC_COLUMNS)


def exclude_extreme_ratings(metadata: FitMetadata, annotations: Mapping[str, np.ndarray], ratings: Ratings) -> Ratings:
    """Mark the ratings of extreme raters and items as missing, as jmle does, unless the person has no other."""
    is_excluded = np.zeros(len(ratings), bool)
    for facet in metadata.ids:
        is_extreme = annotations.get(f"{sanitize_name(facet)}.extreme")
        if facet != "person" and is_extreme is not None and is_extreme.any():
            is_new_element_extreme = np.append(is_extreme, False)[find_fit_indices(metadata, ratings, facet)]
            is_excluded |= is_new_element_extreme[ratings.facets[facet].codes]
    if not is_excluded.any() or ratings.categories is None:
        return ratings
    persons = ratings.facets["person"].codes
    is_excluded &= np.isin(persons, persons[~is_excluded & (ratings.categories != MISSING)])
    return ratings.with_categories(np.where(is_excluded, MISSING, ratings.categories))


def map_categories_to_scale(scale: Scale, ratings: Ratings) -> np.ndarray:
    """Return each rating's category on `scale`, or MISSING. Raise InputError for a score that is not on `scale`."""
    source = ratings.account.source
    if ratings.categories is None or ratings.scale is None or not ratings.account.used:
        raise InputError(ratings._deferred_error or f"There are no scores in {source}.")
    category_map = np.full(MISSING + 1, MISSING, np.uint8)
    for category in np.flatnonzero(np.bincount(ratings.categories)[:MISSING]):
        label = ratings.scale.labels[category]
        if label not in scale.labels:
            raise InputError(f"{source} has the score {label}, and the fit's scale is {scale}.")
        category_map[category] = scale.labels.index(label)
    return category_map[ratings.categories]


def _gather_structural_values(
    fit_layout: Layout, fit_values: np.ndarray, layout: Layout, fit_indices: Mapping[str, np.ndarray]
) -> np.ndarray:
    """Return the fit's values for the structural terms of `layout`. An unseen element's values are 0."""
    values = np.zeros(layout.structural_value_count)
    for term in layout.terms:
        if term.is_ability:
            continue
        fit_codes = {
            facet: codes if facet == SCALE_LENGTH_FACET else fit_indices[facet][codes]
            for facet, codes in layout.compute_facet_codes(layout.block_by_term[term]).items()
        }
        fit_elements = find_element_indices(fit_layout, fit_layout.block_by_term[term], fit_codes)
        padded_values = np.pad(fit_layout.get_term_view(term, fit_values), [(0, 1), (0, 0)])
        layout.get_term_view(term, values)[:] = padded_values[fit_elements]
    return values


def _estimate_posterior_measures(
    model_data: ModelData,
    structural_values: np.ndarray,
    estimates: Mapping[str, np.ndarray],
    likelihood_type: type[MarginalLikelihood],
) -> dict[str, pl.Series]:
    """Return the columns of the persons' posterior means and SDs, with the fit's population as their prior."""
    ability_term = model_data.layout.ability_term
    person_sd = estimates["person_sd"][0, 0] if ability_term.is_sd_estimated else ability_term.sd
    person_mean = estimates["person_mean"][0, 0] if "person_mean" in estimates else 0.0
    likelihood = likelihood_type(model_data)
    for _ in range(_QUADRATURE_PASS_COUNT):
        likelihood.evaluate_likelihood(structural_values, float(person_sd), select_rules=True)
    measure = person_mean + likelihood.ability_mean
    return build_estimate_columns(build_normal_estimate(measure, np.sqrt(likelihood.ability_variance)))


def _estimate_likelihood_measures(model_data: ModelData, structural_values: np.ndarray) -> dict[str, pl.Series]:
    """Return the columns of the persons' maximum likelihood measures, with jmle's adjustment of extreme scores."""
    layout = model_data.layout
    values = np.append(structural_values, np.zeros(layout.latent_block.element_count))
    category_bounds = compute_category_bounds(model_data, find_possible_categories(layout, values))
    is_extreme, se = estimate_adjusted_measures(model_data, values, layout.ability_term, *category_bounds)
    measure = np.where(np.isnan(se), np.nan, values[layout.latent_slice])
    return build_estimate_columns(build_normal_estimate(measure, se)) | {"extreme": pl.Series(is_extreme)}
