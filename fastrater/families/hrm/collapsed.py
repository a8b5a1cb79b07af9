"""The collapsed posterior, with the ideal categories and abilities summed out, and its mass matrix for HMC."""

import math

import numpy as np

from fastrater.families.hrm.curvature import assign_directions, compute_directional_derivative, make_positive_definite
from fastrater.families.hrm.performances import Performances, get_logit_term_mask, get_rater_block
from fastrater.families.hrm.rater_stage import RaterStageLikelihood
from fastrater.model.design import allocate_aligned_zeros
from fastrater_kernels.hrm.collapsed import (
    CENTER_NODE,
    NODE_SPACING,
    CollapsedDensity,
    Lattice,
    evaluate_collapsed_density,
)
from fastrater_kernels.hrm.hmc import HmcMetric
from fastrater_kernels.hrm.rater_stage import GRADIENT_SUM_COUNT
from fastrater_kernels.simd import LANE_COUNT

_INVERSE_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
_INFORMATION_PER_RATING = 0.5  # an order of magnitude, for any parameter
_DIRECTION_COUNT_RANGE = (64, 320)  # the limit grows with the ratings: each sweep factorizes the dense mass matrix
_MIN_METRIC_EIGENVALUE = 1e-6


class CollapsedPosterior:
    """The posterior as a function of a position: the non-ability parameters, followed by the abilities' log SD.

    In a position, parameters in logits are standardized: divided by the abilities' SD. The other terms' estimated
    prior SDs are conditioned on. An instance holds buffers, and must not be shared between chains.

    Attributes:
        is_logit: [parameter], whether it is standardized.
        is_free: [coordinate], whether it is estimated.
        density: the arrays that the kernels take.
    """

    def __init__(self, performances: Performances) -> None:
        layout = performances.layout
        parameterization = performances.model_data.parameterization
        self.performances = performances
        self.rater_stage = RaterStageLikelihood(performances)
        self.parameter_count = layout.structural_value_count
        self._kernel_prior = parameterization.build_kernel_prior()

        is_logit_term = get_logit_term_mask(layout)
        self.is_logit = parameterization.prior.expand_term_values(is_logit_term, layout.structural_slice)
        self.is_free = np.append(
            parameterization.free_mask[layout.structural_slice], layout.ability_term.is_sd_estimated
        )
        self.density = CollapsedDensity(
            lattice=_allocate_lattice(performances, self.rater_stage.design.step_log_likelihood_ratios.shape[1]),
            is_logit=np.append(is_logit_term, False),
            prior_log_sd=parameterization.prior.log_sd.copy(),
            prior_precision=np.zeros(len(layout.terms)),
            parameters=np.zeros(self.parameter_count),
            values=np.zeros(self.parameter_count, np.float32),
            value_gradient=np.zeros(self.parameter_count),
            rater_sums=np.zeros(GRADIENT_SUM_COUNT * get_rater_block(layout).element_count),
        )

    def evaluate(self, position: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the log density, up to a constant, and its gradient [coordinate]."""
        stage = self.rater_stage
        gradient = np.zeros(len(position))
        log_density = evaluate_collapsed_density(
            stage.design, self._kernel_prior, stage.arrays, self.density, position, gradient
        )
        return log_density, gradient

    def unstandardize(self, position: np.ndarray) -> np.ndarray:
        """Return the non-ability parameters at `position`, in their original units."""
        return position[:-1] * np.where(self.is_logit, np.exp(position[-1]), 1)

    def compute_ability_means(self, position: np.ndarray) -> np.ndarray:
        """Return each ability's posterior mean given `position`, in logits."""
        self.evaluate(position)
        lattice = self.density.lattice
        nodes = (np.arange(LANE_COUNT) - CENTER_NODE) * NODE_SPACING
        offsets = lattice.offsets[: len(lattice.node_posterior)]
        return np.exp(position[-1]) * (np.einsum("pn,n->p", lattice.node_posterior, nodes) + offsets)

    def compute_estimated_prior_precision(self) -> np.ndarray:
        """Return each coordinate's prior precision if its term's SD is estimated, and otherwise 0."""
        layout = self.performances.layout
        log_sd = np.where([term.is_sd_estimated for term in layout.terms], self.density.prior_log_sd, np.inf)
        precision = self.performances.model_data.parameterization.prior.compute_precision(
            log_sd, layout.structural_slice
        )
        return np.append(precision.diagonal, 0)

    def approximate_diagonal_information(self) -> np.ndarray:
        """Return each coordinate's information to an order of magnitude, from its element's rating count."""
        information = np.ones(len(self.is_free))
        for block in self.performances.layout.structural_blocks:
            rating_counts = block.elements.category_counts.sum(axis=1, keepdims=True)
            block.get_view(information)[:] += _INFORMATION_PER_RATING * rating_counts
        return information

    def compute_metric(self, position: np.ndarray) -> HmcMetric:
        """Return the HMC mass matrix: the negative Hessian at `position`, by finite differences of the gradient.

        Priors with an estimated SD are left out, because each HMC step adds their current precision.
        """
        max_separate_count = np.clip((500 * len(self.performances.ratings)) ** (1 / 3), *_DIRECTION_COUNT_RANGE)
        direction_index = assign_directions(self.performances.layout, self.is_free, max_separate_count)
        free_directions = direction_index[self.is_free]
        prior_precision = self.compute_estimated_prior_precision()

        def compute_gradient(point: np.ndarray) -> np.ndarray:
            return self.evaluate(point)[1] + prior_precision * point

        direction_count = direction_index.max() + 1
        information = np.zeros((direction_count, direction_count))
        for direction in range(direction_count):
            product = -compute_directional_derivative(compute_gradient, position, direction_index == direction)
            information[direction] = np.bincount(free_directions, product[self.is_free])

        shares_direction = self.is_free & (np.bincount(free_directions)[direction_index] > 1)
        return HmcMetric(
            direction_index=direction_index,
            diagonal_information=np.where(shares_direction, self.approximate_diagonal_information(), -1),
            dense_information=make_positive_definite(information, _MIN_METRIC_EIGENVALUE),
            has_estimated_sds=bool(prior_precision.any()),
        )


def _allocate_lattice(performances: Performances, padded_row_count: int) -> Lattice:
    """Return a lattice whose offsets are a low-discrepancy sequence. A chain replaces them before each HMC step."""
    tasks = performances.tasks
    threshold_count = performances.layout.threshold_count
    category_count = threshold_count + 1
    person_count = performances.layout.latent_block.element_count
    padded_person_count = math.ceil(person_count / LANE_COUNT) * LANE_COUNT
    offsets = (np.arange(padded_person_count) * _INVERSE_GOLDEN_RATIO % 1 - 0.5) * NODE_SPACING
    return Lattice(
        task=tasks.task_index,
        max_category=tasks.max_category,
        value_indices=tasks.value_indices,
        loadings=tasks.loadings,
        offsets=offsets.astype(np.float32),
        node_posterior=allocate_aligned_zeros((person_count, LANE_COUNT), np.float32),
        weight_table=allocate_aligned_zeros((len(tasks), category_count, LANE_COUNT), np.float32),
        step_gradients=allocate_aligned_zeros((len(tasks), threshold_count, LANE_COUNT), np.float32),
        category_likelihoods=allocate_aligned_zeros((category_count, padded_row_count), np.float32),
        offset_factors=allocate_aligned_zeros((category_count, padded_person_count), np.float32),
    )
