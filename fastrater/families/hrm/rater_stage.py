"""The rater stage: the likelihood of the ideal categories, and the raters' derivatives given their posterior."""

import numpy as np

from fastrater.families.hrm.performances import Performances, get_rater_block
from fastrater.model.design import allocate_aligned_zeros, allocate_tile_workspace
from fastrater.parallel import map_threads
from fastrater_kernels.hrm.ideal import fill_exceedance_probabilities
from fastrater_kernels.hrm.rater_stage import (
    GRADIENT_SUM_COUNT,
    INFORMATION_SUM_COUNT,
    PersonRange,
    RaterStage,
    accumulate_rater_derivatives,
    add_missing_information,
    fill_confusion_counts,
    fill_log_likelihood_ratios,
    fill_rating_probabilities,
    fill_scores,
)
from fastrater_kernels.links.buffer import LATENT_CATEGORY
from fastrater_kernels.simd import LANE_COUNT

_RATINGS_PER_RANGE = 1 << 16
_MAX_RANGE_COUNT = 32
_MAX_TOTAL_SUM_COUNT = 1 << 23  # over all ranges, each of which has its own accumulators


class RaterStageLikelihood:
    """The signal detection stage (Patz, Junker, Johnson and Mariano 2002), with the buffers of one evaluation.

    The methods build on one another's results, in this order: `evaluate_ratings`, `update_ideal_posterior`, and then
    the derivatives. An instance must not be shared between chains.

    Attributes:
        design: the performances' design, whose link sums over the ideal category.
        arrays: the index arrays and the [cell, ideal] tables, as the kernels take them.
        person_ranges: the units of parallel work. They do not depend on the thread count, so neither do the results.
    """

    def __init__(self, performances: Performances) -> None:
        self.performances = performances
        threshold_count = performances.layout.threshold_count
        category_count = threshold_count + 1
        # The kernels read whole vectors past the last row.
        padded_row_count = (len(performances) // LANE_COUNT + 2) * LANE_COUNT
        self.design = performances.model_data.design._replace(
            link=LATENT_CATEGORY,
            step_log_likelihood_ratios=allocate_aligned_zeros((threshold_count, padded_row_count), np.float32),
            exceedance_probabilities=allocate_aligned_zeros((threshold_count, padded_row_count), np.float32),
        )
        scales = performances.rater_scales
        tables = np.zeros((3, len(scales.rater) * category_count, category_count))
        (all_persons,) = performances.split_by_person(1)
        self.arrays = RaterStage(performances.rating_indices, scales, all_persons, *tables)

        sums_per_range = self.arrays.confusion_counts.size + len(performances.tasks) * threshold_count
        range_count = min(
            len(performances.ratings) // _RATINGS_PER_RANGE, _MAX_TOTAL_SUM_COUNT // sums_per_range, _MAX_RANGE_COUNT
        )
        self.person_ranges = performances.split_by_person(max(range_count, 1))
        self._rater_count = get_rater_block(performances.layout).element_count
        self._link_buffer = allocate_tile_workspace(threshold_count, 1).link_buffer[0]

    @property
    def exceedance_probabilities(self) -> np.ndarray:
        """The posterior probabilities P(ideal category > k), as a view [k, performance]."""
        return self.design.exceedance_probabilities[:, : len(self.performances)]

    def evaluate_ratings(self, values: np.ndarray) -> float:
        """Fill the design's log-likelihood ratios, and return the log-likelihood given the reference categories."""
        arrays = self.arrays
        fill_rating_probabilities(arrays.scales, values, arrays.log_probabilities, arrays.probabilities)

        def evaluate_range(persons: PersonRange) -> float:
            return fill_log_likelihood_ratios(
                arrays.ratings, arrays.log_probabilities, persons, self.design.step_log_likelihood_ratios
            )

        return sum(map_threads(evaluate_range, self.person_ranges))

    def update_ideal_posterior(self, values: np.ndarray) -> float:
        """Fill the exceedance probabilities given the abilities in `values`.

        Return the log-likelihood with the ideal categories summed out, minus the result of `evaluate_ratings`.
        """
        return fill_exceedance_probabilities(self.design, values, self._link_buffer)

    def compute_rater_derivatives(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the gradient [rater, 2] by (bias, log SD), and the complete-data information [rater, 2, 2].

        Only the information's lower triangle is set. The expected confusion counts in `arrays` are updated too.
        """
        ratings, scales, _, log_probabilities, probabilities, confusion_counts = self.arrays

        def count_range(persons: PersonRange) -> np.ndarray:
            counts = np.empty_like(confusion_counts)
            fill_confusion_counts(ratings, self.design.exceedance_probabilities, persons, counts)
            return counts

        confusion_counts[:] = sum(map_threads(count_range, self.person_ranges))
        sums = np.zeros((self._rater_count, INFORMATION_SUM_COUNT))
        accumulate_rater_derivatives(
            scales, values, log_probabilities, probabilities, confusion_counts, INFORMATION_SUM_COUNT, sums.ravel()
        )
        return sums[:, 1:GRADIENT_SUM_COUNT], sums[:, GRADIENT_SUM_COUNT:].reshape(-1, 2, 2)

    def compute_missing_information(self, values: np.ndarray) -> np.ndarray:
        """Return the lower triangle of the missing information [rater, 2, 2] (Louis 1982)."""
        arrays = self.arrays
        scores = np.zeros((*arrays.probabilities.shape, 2))
        fill_scores(arrays.scales, values, arrays.probabilities, scores)

        def sum_range(persons: PersonRange) -> np.ndarray:
            cell_information = np.zeros((len(scores), 2, 2))
            add_missing_information(
                arrays.ratings, scores, self.design.exceedance_probabilities, persons, cell_information
            )
            return cell_information.reshape(self._rater_count, -1, 2, 2).sum(axis=1)

        return np.sum(map_threads(sum_range, self.person_ranges), axis=0)
