"""Scoring of new persons, with the Boltzmann-Rasch machine fixed at its posterior means.

The keys of the stored arrays are part of the file format:

    frozen_0, frozen_1, ...  [element + 1, (measure, weight)], for each facet other than person
    frozen_heard             [(weighted residual sum, rating count), item + 1], the items' hidden-unit inputs
    frozen_prior             [(mean, variance), (ability, weight)], of the persons
    frozen_unit              [1], 1 / the Fisher information of one rating
    gains, shape             the gains and the thresholds

The last element of each facet stands for unseen elements.
"""

from collections.abc import Mapping

import numpy as np

from fastrater.families.boltzmann.likelihood import (
    MEASURE,
    BoltzmannLikelihood,
    compute_hidden_inputs,
    take_fisher_scoring_step,
)
from fastrater.families.lowrank.estimates import compute_threshold_means, fill_unseen_elements
from fastrater.families.lowrank.newton import AdaptiveDiagonalNewton
from fastrater.families.lowrank.passes import ChunkedRatings
from fastrater.model.layout import Layout
from fastrater.ratings.text import sanitize_name

_SCORING_ITERATION_COUNT = 40  # fixed, so that a person's result does not depend on the batch


def freeze_model(
    layout: Layout, ratings: ChunkedRatings, estimates: Mapping[str, np.ndarray], rating_variance: float
) -> dict[str, np.ndarray]:
    """Return the arrays that the module's docstring lists, from the posterior summaries in `estimates`."""
    means = {name: estimate[..., 0] for name, estimate in estimates.items()}
    signs = {term.name: term.sign for term in layout.terms}
    thresholds = means["thresholds"][-1] if "thresholds" in means else np.zeros(1)
    item_measures, *other_measures = (signs[name] * means[name] for name in map(sanitize_name, ratings.facets))
    max_categories = len(thresholds) if ratings.max_categories is None else ratings.max_categories
    item_measures = item_measures + compute_threshold_means(thresholds)[max_categories]
    tables = [
        np.column_stack([means["person"], means["person_weight"]]),
        np.column_stack([item_measures, means["item_weight"]]),
        *(measures[:, None] for measures in other_measures),
    ]
    inputs = compute_hidden_inputs(ratings, tables, thresholds)

    def compute_second_moment(name: str) -> float:
        mean_and_sd = estimates[name][ratings.ratings_per_person > 0, :2].astype(float)
        return (mean_and_sd**2).sum(axis=1).mean()

    prior_mean = np.append(means["person_mean"], 0)
    second_moments = np.array([compute_second_moment("person"), compute_second_moment("person_weight")])
    arrays = {}
    for facet_index, (facet, table) in enumerate(zip(ratings.facets, tables[1:], strict=True)):
        counts = ratings.store.count_ratings(facet)
        arrays[f"frozen_{facet_index}"] = np.column_stack(
            [fill_unseen_elements(column, counts, 0) for column in table.T]
        )
    return arrays | {
        "frozen_heard": np.pad([inputs.item_sums, inputs.item_counts], [(0, 0), (0, 1)]),
        "frozen_prior": np.array([prior_mean, np.maximum(second_moments - prior_mean**2, 1e-6)]),
        "frozen_unit": np.array([rating_variance]),
        "gains": means["gains"],
        "shape": thresholds,
    }


def score_boltzmann_persons(
    arrays: Mapping[str, np.ndarray], ratings: ChunkedRatings, fit_indices: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return new persons' measures and standard errors, by Fisher scoring on each person's ability and weight.

    Args:
        arrays: the fit's stored arrays.
        fit_indices: for each facet other than person, each new element's index in the fit, or -1 if it is unseen.
    """
    prior_mean, prior_variance = arrays["frozen_prior"]
    thresholds = arrays["shape"]
    (rating_variance,) = arrays["frozen_unit"]
    item_sums, item_counts = arrays["frozen_heard"].take(fit_indices[0], axis=1)
    person_table = np.tile(prior_mean, (ratings.person_count, 1))
    tables = [person_table, *(arrays[f"frozen_{facet_index}"][codes] for facet_index, codes in enumerate(fit_indices))]

    solver = AdaptiveDiagonalNewton(*person_table.shape)
    for _ in range(_SCORING_ITERATION_COUNT):
        inputs = compute_hidden_inputs(ratings, tables, thresholds)
        inputs = inputs._replace(item_sums=item_sums, item_counts=item_counts, in_sample=0.0)
        sums = BoltzmannLikelihood(ratings, tables, inputs, arrays["gains"], thresholds).compute_element_sums(0)
        variance = take_fisher_scoring_step(person_table, sums, prior_mean, prior_variance, solver, rating_variance)
    return person_table[:, MEASURE], np.sqrt(variance[:, MEASURE])
