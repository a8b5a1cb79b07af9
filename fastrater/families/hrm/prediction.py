"""The hierarchical rater model's predictive distribution of new ratings, and its pointwise log-likelihood."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fastrater.families.hrm.performances import (
    Performances,
    build_performance_block,
    build_rater_scales,
    find_scale_lengths,
    get_performance_facets,
    get_rater_block,
)
from fastrater.families.hrm.rater_stage import RaterStageLikelihood
from fastrater.model.layout import Layout
from fastrater.model.likelihood import CELLS_PER_BATCH, PointwiseLikelihood
from fastrater.model.prediction import StandardPredictiveDistribution, find_element_indices, sample_categories
from fastrater_kernels.hrm.ideal import fill_conditional_log_likelihood
from fastrater_kernels.hrm.rater_stage import PersonRange, fill_rating_probabilities


@dataclass(frozen=True, eq=False)
class HrmPredictiveDistribution:
    """The distribution of a new rating: P(observed) = sum over ideal of P(ideal) P(observed | ideal, rater).

    P(ideal) is the posterior if the performance has been rated, and otherwise that of the partial credit model.
    """

    ideal_prior: StandardPredictiveDistribution
    performance_keys: np.ndarray  # [rated performance]
    ideal_posterior: np.ndarray  # [category, rated performance]
    bias_variance: np.ndarray | float = 0.0  # [rater + 1]; the last is an unseen rater's

    def iterate_probabilities(self, codes: Mapping[str, np.ndarray]) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield each batch's rows and their probabilities [category, row], given each facet's codes."""
        layout = self.ideal_prior.layout
        performance_block = build_performance_block(layout, self.performance_keys)
        lengths = find_scale_lengths(layout)
        rater_tables = self._compute_rater_tables()
        for rows, prior in self.ideal_prior.iterate_probabilities(codes):
            batch_codes = {facet: column[rows] for facet, column in codes.items()}
            performance_index = find_element_indices(layout, performance_block, batch_codes)
            is_rated = performance_index < len(self.performance_keys)
            ideal_probabilities = np.where(
                is_rated, self.ideal_posterior.take(performance_index, 1, mode="clip"), prior
            )

            rater_scale_index = find_element_indices(layout, get_rater_block(layout), batch_codes) * len(lengths)
            if layout.item_max_categories is not None:
                item_length_index = np.searchsorted(
                    lengths, np.append(layout.item_max_categories, layout.threshold_count)
                )
                rater_scale_index = rater_scale_index + item_length_index[batch_codes["item"]]
            probabilities = np.zeros_like(ideal_probabilities)
            for ideal_probability, table in zip(ideal_probabilities, rater_tables, strict=True):
                probabilities += ideal_probability * table.take(rater_scale_index, axis=1)
            yield rows, probabilities

    def _compute_rater_tables(self) -> np.ndarray:
        """Return P(observed | ideal) as [ideal, observed, rater scale], including an unseen rater's scales.

        The posterior variance of a rater's bias is added to the variance of their noise.
        """
        layout = self.ideal_prior.layout
        values = self.ideal_prior.values
        category_count = layout.threshold_count + 1
        rater_values = np.pad(get_rater_block(layout).get_view(values), [(0, 1), (0, 0)])
        intercept_term = layout.get_intercept_term("spread")
        log_sd = rater_values[:, 1] + (layout.get_term_view(intercept_term, values)[0] if intercept_term else 0)
        rater_values[:, 1] = np.log(np.exp(2 * log_sd) + self.bias_variance) / 2

        scales = build_rater_scales(layout, len(rater_values), value_offset=0)
        log_probabilities, probabilities = np.zeros((2, len(scales.rater) * category_count, category_count))
        fill_rating_probabilities(scales, rater_values.ravel(), log_probabilities, probabilities)
        return np.ascontiguousarray(probabilities.reshape(-1, category_count, category_count).T, np.float32)


def sample_ideal_categories(
    layout: Layout, values: np.ndarray, rng: np.random.Generator
) -> tuple[HrmPredictiveDistribution, np.ndarray]:
    """Sample an ideal category for every combination of the performance facets, for simulation.

    Return the distribution of ratings given those categories, and the categories [performance].
    """
    keys = np.arange(math.prod(layout.facet_sizes[facet] for facet in get_performance_facets(layout)))
    codes = layout.compute_facet_codes(build_performance_block(layout, keys)) | {"rater": np.zeros_like(keys)}
    ideal_prior = StandardPredictiveDistribution(layout, values, {})
    ideal = sample_categories(ideal_prior.iterate_probabilities(codes), len(keys), rng)
    indicators = ideal == np.arange(layout.threshold_count + 1)[:, None]
    return HrmPredictiveDistribution(ideal_prior, keys, indicators.astype(np.float32)), ideal


class HrmPointwiseLikelihood(PointwiseLikelihood):
    """Each rating's log-likelihood conditional on the other ratings of its performance.

    With the ideal category summed out those ratings are dependent, so the terms do not sum to the joint log-likelihood.
    """

    def split_into_batches(self) -> list[slice]:
        """Return consecutive slices of the ratings, each of which holds whole persons."""
        return [slice(persons.rating_start, persons.rating_stop) for persons in self._person_ranges.values()]

    def compute_joint_log_likelihood(self) -> np.ndarray:
        """Return the log-likelihood of all ratings at each draw."""
        stage = RaterStageLikelihood(self._performances)
        return np.array([stage.evaluate_ratings(draw) + stage.update_ideal_posterior(draw) for draw in self.draws])

    def _fill_log_likelihood(self, rows: slice, link_buffer: np.ndarray, log_likelihood: np.ndarray) -> None:
        performances = self._performances
        scales = performances.rater_scales
        threshold_count = self.model_data.layout.threshold_count
        category_count = threshold_count + 1
        rater_tables = np.zeros((2, len(scales.rater) * category_count, category_count))
        log_ratios = np.empty((threshold_count, len(performances)), np.float32)  # only this range's columns are touched
        fill_conditional_log_likelihood(
            self.model_data.design,
            performances.rating_indices,
            scales,
            self._person_ranges[rows.start],
            self.draws,
            rater_tables,
            log_ratios,
            link_buffer,
            log_likelihood,
        )

    @cached_property
    def _performances(self) -> Performances:
        return Performances.from_model_data(self.model_data)

    @cached_property
    def _person_ranges(self) -> dict[int, PersonRange]:
        """The ranges that have ratings, by the index of their first rating."""
        range_count = len(self.model_data.store) * len(self.draws) // CELLS_PER_BATCH + 1
        ranges = self._performances.split_by_person(range_count)
        return {persons.rating_start: persons for persons in ranges if persons.rating_stop > persons.rating_start}
