"""SVD, Linacre's equation 11: the low-rank model on the scores themselves, with normal errors.

Measures are divided by the residual variance, which converts them to logits: under a normal distribution, the log odds
of adjacent scores are linear in mean / variance.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from fastrater.families.lowrank.family import LowRankPredictiveModel, build_low_rank_family
from fastrater.families.lowrank.passes import allocate_float32, round_up_to_lanes
from fastrater.model.prediction import PredictiveDistribution
from fastrater.results.prediction import build_standard_distribution
from fastrater.statistics.curves import Adjustment, ReferenceConditions
from fastrater_kernels.design import LOCATION
from fastrater_kernels.links.buffer import LINK_BUFFER_ROW_COUNT
from fastrater_kernels.lowrank.prediction import compute_discrete_normal_probabilities
from fastrater_kernels.simd import LANE_COUNT

_ROWS_PER_BLOCK = 1 << 16
_LOCATION_GRID = np.sinh(np.linspace(-8, 8, 801))  # in categories from the middle of the scale
_SCALE_MARGIN = 0.05  # in categories; a mean at either end of the scale would give other scores a probability of 0


@dataclass(frozen=True, eq=False)
class DiscreteNormalDistribution:
    """A discretized normal distribution of the category, whose variance includes the location's uncertainty."""

    predictive_model: LowRankPredictiveModel

    def iterate_probabilities(self, codes: Mapping[str, np.ndarray]) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield each block of rows with its probabilities [category, row]."""
        layout = self.predictive_model.metadata.layout
        residual_variance = np.exp(self.predictive_model.result.family_arrays["shape"][0])
        location, location_variance = self._compute_locations(codes)
        if layout.item_max_categories is None:
            max_categories = np.full(len(location), layout.threshold_count)
        else:
            max_categories = np.append(layout.item_max_categories, layout.threshold_count)[codes["item"]]
        mean = _compute_mean_category(location, residual_variance, max_categories)
        variance = residual_variance + location_variance * residual_variance**2

        workspace = allocate_float32(LINK_BUFFER_ROW_COUNT, layout.threshold_count, LANE_COUNT)
        for start in range(0, len(mean), _ROWS_PER_BLOCK):
            rows = slice(start, start + _ROWS_PER_BLOCK)
            row_count = min(len(mean) - start, _ROWS_PER_BLOCK)
            inputs = np.ones((3, round_up_to_lanes(row_count)), np.float32)
            inputs[:, :row_count] = [mean[rows], variance[rows], max_categories[rows]]
            probabilities = allocate_float32(layout.threshold_count + 1, inputs.shape[1])
            compute_discrete_normal_probabilities(inputs[0], inputs[1], inputs[2], workspace, probabilities)
            yield rows, probabilities[:, :row_count]

    def _compute_locations(self, codes: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Return the posterior mean [row] and variance [row] of the low-rank term plus the declared location terms."""
        metadata = self.predictive_model.metadata
        layout = metadata.layout
        base_distribution = build_standard_distribution(metadata, self.predictive_model.result.estimates)
        location, variance = self.predictive_model.compute_low_rank_term(codes)
        for term, block in layout.block_by_term.items():
            if term.role == "location":
                elements = codes[term.facets[0]] if term.facets else 0
                term_values = np.append(layout.get_term_view(term, base_distribution.values), 0)  # 0 for unseen ids
                location = location + term.sign * term_values[elements]
                variance = variance + (base_distribution.location_variances[block][elements] if term.facets else 0)
        return location, variance


class SvdPredictiveModel(LowRankPredictiveModel):
    """The low-rank model with normal errors on the scores."""

    normal_link = True

    def build_distribution(self) -> PredictiveDistribution:
        """Return the discretized normal distribution of the score."""
        return DiscreteNormalDistribution(self)

    def build_adjustment(self) -> Adjustment:
        """Return the adjustment that adds the low-rank term, and then maps locations to the adjacent link's scale."""
        layout = self.metadata.layout
        residual_variance = float(np.exp(self.result.family_arrays["shape"][0]))
        point_estimates = {name: estimate[..., 0] for name, estimate in self.result.estimates.items()}
        conditions = ReferenceConditions(layout, point_estimates, {}, Adjustment())
        categories = np.arange(layout.threshold_count + 1)
        expected_categories = {}
        for _, curves in conditions.build_curves(None):
            grid_curves = curves.with_location(_LOCATION_GRID / residual_variance)
            expected_categories[int(curves.max_categories[0])] = grid_curves.compute_expected_scores(categories)
        return _NormalLinkAdjustment(super().build_adjustment(), residual_variance, expected_categories)


@dataclass(frozen=True)
class _NormalLinkAdjustment(Adjustment):
    """The conversion of locations from the normal link, whose mean is linear in them, to the adjacent link."""

    low_rank_adjustment: Adjustment
    residual_variance: float
    expected_categories: dict[int, np.ndarray]  # by maximum category: the adjacent link's means at _LOCATION_GRID

    def apply(self, codes: Mapping[str, np.ndarray], rating_parameters: np.ndarray) -> None:
        """Add the low-rank term to each rating's location."""
        self.low_rank_adjustment.apply(codes, rating_parameters)

    def transform_locations(self, rating_parameters: np.ndarray) -> None:
        """Replace each location by the one at which the adjacent link has the same mean category."""
        locations = rating_parameters[LOCATION]
        max_categories = rating_parameters[-1]
        for max_category, grid_means in self.expected_categories.items():
            means = _compute_mean_category(locations, self.residual_variance, max_category)
            adjacent_locations = np.interp(means, grid_means, _LOCATION_GRID / self.residual_variance)
            np.copyto(locations, adjacent_locations, where=max_categories == max_category)


def _compute_mean_category(
    location: np.ndarray, residual_variance: float, max_category: np.ndarray | int
) -> np.ndarray:
    return np.clip(location * residual_variance + max_category / 2, _SCALE_MARGIN, max_category - _SCALE_MARGIN)


SVD_FAMILY = build_low_rank_family(SvdPredictiveModel)
