"""The arrays that a variational solution stores in a fit, and the scoring of new persons from them.

Their keys are part of the file format:

    person_factors, item_factors    [element, factor]; their product is in logits
    person_offset, item_offset      [element], subtracted from that product
    person_doubt, item_doubt        [element + 1], the contribution to the low-rank term's posterior variance;
                                    the last entry is the term's total variance, for unseen elements
    shape                           the link parameters
    frozen_0, frozen_1, ...         [element + 1, (measure, location variance)], for each facet other than person
    frozen_traits, frozen_variance  [item + 1, factor], the item factors' posterior means and variances
    frozen_basis, frozen_offset     [item + 1, ...], the implicit features' basis and the centering offset
    frozen_prior, frozen_spread     [..., 1 + factor], the person priors' coefficients and variances, ability first
    frozen_constants                the rating variance, the origin, and the persons' common prior mean and variance

The frozen arrays are in the units of the location. Their last row is for unseen elements.
"""

from collections.abc import Mapping

import numpy as np

from fastrater.families.lowrank.centering import Centering, CommonPrior
from fastrater.families.lowrank.estimates import (
    add_standard_errors,
    compute_logit_scale,
    compute_reported_parameters,
    fill_unseen_elements,
)
from fastrater.families.lowrank.features import PersonFeatures
from fastrater.families.lowrank.newton import compute_trust_radius
from fastrater.families.lowrank.passes import ChunkedRatings, allocate_float32, pad_rows
from fastrater.families.lowrank.persons import PersonShard, compute_person_offsets, update_person_posteriors
from fastrater.families.lowrank.variational import VariationalOptimizer
from fastrater.model.layout import Layout
from fastrater_kernels.lowrank.variational import ElementPosteriors, PersonPosteriors

_SCORING_PASS_COUNT = 25  # fixed, so that a person's result does not depend on the batch
_SCORING_CG_ITERATIONS = 4


def extract_solution(
    layout: Layout, optimizer: VariationalOptimizer
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Return the estimates, and the arrays that the module's docstring lists, from the final state of `optimizer`."""
    ratings = optimizer.ratings
    persons = optimizer.collect_person_estimates()
    centering = Centering.from_optimizer(optimizer, persons)
    facet_posteriors = [population.posterior for population in optimizer.measures]
    scale = compute_logit_scale(ratings, optimizer.link_parameters)

    fitted_measures = [persons.ability, *(posterior.mean[:, 0] for posterior in facet_posteriors)]
    measures = centering.offsets.add_to_measures(fitted_measures)
    variances = [centering.person_variance, centering.item_variance]
    variances += [posterior.variance[:, 0] for posterior in facet_posteriors[1:]]
    parameters = compute_reported_parameters(layout, ratings, measures, optimizer.link_parameters)
    link_basis = optimizer.compute_link_basis()
    if ratings.normal_link:  # the thresholds are proportional to 1 / the residual variance
        threshold_se = np.abs(parameters.get("thresholds", 0)) * link_basis[0]
    else:
        threshold_se = np.linalg.norm(link_basis, axis=1)
    estimates = add_standard_errors(ratings, parameters, [variance * scale**2 for variance in variances], threshold_se)

    item_factors = optimizer.item_factors.posterior
    person_moments = np.divide(*optimizer.person_shards.map_reduce(PersonShard.sum_factor_moments))
    low_rank_variance = np.sum(person_moments * optimizer.compute_item_moments())
    person_term_variance = np.maximum(persons.location_variance - persons.ability_variance, 0)
    item_term_variance = item_factors.variance @ optimizer.person_mean_squares
    origin = (parameters["person"] - scale * measures[0])[ratings.ratings_per_person > 0].mean()
    common_prior = centering.person_prior
    return estimates, _freeze_model(optimizer, centering.offsets.item, low_rank_variance) | {
        "person_factors": persons.factors,
        "item_factors": item_factors.mean * scale,
        "person_offset": centering.offsets.person * scale,
        "item_offset": centering.offsets.item * scale,
        "person_doubt": np.append(person_term_variance, np.float32(low_rank_variance)) * scale**2,
        "item_doubt": np.append(item_term_variance, np.float32(low_rank_variance)) * scale**2,
        "frozen_constants": np.array([optimizer.rating_variance, origin, common_prior.mean, common_prior.variance]),
        "shape": optimizer.link_parameters,
    }


def _freeze_model(
    optimizer: VariationalOptimizer, item_offsets: np.ndarray, low_rank_variance: float
) -> dict[str, np.ndarray]:
    """Return the frozen arrays. An unseen or unrated element has its population's mean and variance, and no factors."""
    elements = optimizer.collect_element_posteriors()
    arrays = {}
    for facet_index, (rows, counts) in enumerate(
        zip(optimizer.ratings.element_slices, optimizer.rating_counts, strict=True)
    ):
        measure = elements.measure[rows]
        variance = elements.location_variance[rows]
        main_effects = (measure if facet_index else measure + item_offsets)[counts > 0]
        unseen_variance = main_effects.var() + variance[counts > 0].mean() + (0 if facet_index else low_rank_variance)
        columns = (
            fill_unseen_elements(measure, counts, main_effects.mean()),
            fill_unseen_elements(variance, counts, optimizer.pooled * unseen_variance),
        )
        arrays[f"frozen_{facet_index}"] = np.column_stack(columns)

    rated_mask = np.append(optimizer.rating_counts[0] > 0, False)[:, None]

    def zero_unseen_items(table: np.ndarray) -> np.ndarray:
        return np.pad(table, [(0, 1), (0, 0)]) * rated_mask

    return arrays | {
        "frozen_traits": zero_unseen_items(elements.item_factors),
        "frozen_variance": zero_unseen_items(elements.item_factor_variance),
        "frozen_basis": zero_unseen_items(optimizer.feature_basis),
        "frozen_offset": zero_unseen_items(item_offsets[:, None]),
        "frozen_prior": np.hstack([optimizer.ability_prior.coefficients, optimizer.person_factor_prior.coefficients]),
        "frozen_spread": np.append(optimizer.ability_prior.variance, optimizer.person_factor_prior.variance),
    }


def score_low_rank_persons(
    rank: int, arrays: Mapping[str, np.ndarray], ratings: ChunkedRatings, fit_indices: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return new persons' measures and standard errors, with all other parameters fixed at the fit's.

    Args:
        arrays: the fit's stored arrays.
        fit_indices: for each facet other than person, each new element's index in the fit, or -1 if it is unseen.
    """
    items = fit_indices[0]
    measures = np.concatenate([arrays[f"frozen_{facet_index}"][codes] for facet_index, codes in enumerate(fit_indices)])
    elements = ElementPosteriors(
        measure=measures[:, 0].copy(),
        location_variance=measures[:, 1].copy(),
        item_factors=pad_rows(arrays["frozen_traits"][items]),
        item_factor_variance=pad_rows(arrays["frozen_variance"][items]),
    )
    feature_basis = arrays["frozen_basis"][items]
    pooled = feature_basis.shape[1] > 0
    width = arrays["frozen_traits"].shape[1]
    features = PersonFeatures.from_basis(ratings, feature_basis).features
    prior_mean = (features @ arrays["frozen_prior"].astype(float)).astype(np.float32)
    prior_precision = 1 / arrays["frozen_spread"]
    persons = PersonPosteriors(
        ability=prior_mean[:, 0].copy(),
        ability_variance=allocate_float32(ratings.person_count),
        ability_prior_mean=prior_mean[:, 0].copy(),
        ability_precision=float(prior_precision[0]),
        factors=pad_rows(prior_mean[:, 1:]),
        factor_variance=allocate_float32(ratings.person_count, width),
        factor_prior_mean=pad_rows(prior_mean[:, 1:]),
        factor_precision=prior_precision[1:],
        free_mask=(np.arange(width) < rank).astype(np.float32),
        location_variance=allocate_float32(ratings.person_count),
        use_variance=float(pooled),
    )

    rating_variance, origin, common_mean, common_variance = arrays["frozen_constants"]
    link_parameters = arrays["shape"]
    trust_radius = compute_trust_radius(rating_variance)
    for _ in range(_SCORING_PASS_COUNT):
        update_person_posteriors(ratings, persons, elements, link_parameters, _SCORING_CG_ITERATIONS, trust_radius)

    item_offsets = arrays["frozen_offset"][items, 0]
    person_offsets, _ = compute_person_offsets(ratings, persons.factors, elements.item_factors, item_offsets)
    measure = persons.ability + person_offsets
    variance = persons.ability_variance
    if pooled:
        regression_effect, variance = CommonPrior(common_mean, common_variance).compute_regression_effect(
            measure, persons.ability - persons.ability_prior_mean, variance, 1 / persons.ability_precision
        )
        measure = measure - regression_effect
    scale = compute_logit_scale(ratings, link_parameters)
    return scale * measure.astype(float) + origin, scale * np.sqrt(variance)
