"""The hierarchical rater model's marginal likelihood, with the ideal categories and the abilities integrated out."""

from typing import NamedTuple

import numpy as np

from fastrater.families.hrm.curvature import (
    apply_block_bfgs_update,
    assign_directions,
    compute_directional_derivative,
    make_positive_definite,
)
from fastrater.families.hrm.initialization import compute_initial_hrm_parameters
from fastrater.families.hrm.performances import Performances, get_rater_block
from fastrater.families.hrm.rater_stage import RaterStageLikelihood
from fastrater.inference.initialization import compute_moment_estimates
from fastrater.inference.marginal_map.curvature import symmetrize_lower_triangle
from fastrater.inference.marginal_map.likelihood import MarginalLikelihood
from fastrater.model.data import ModelData
from fastrater.model.design import allocate_aligned_zeros
from fastrater.model.layout import Block
from fastrater.parallel import map_threads
from fastrater_kernels.curvature import CurvatureMatrices, PropagatedVariance
from fastrater_kernels.design import KernelDesign
from fastrater_kernels.hrm.ideal import fill_category_likelihoods
from fastrater_kernels.hrm.quadrature import INITIAL_WINDOW, WindowQuadrature, integrate_abilities
from fastrater_kernels.hrm.rater_stage import PersonRange
from fastrater_kernels.simd import LANE_COUNT

_MIN_OBSERVED_FRACTION = 0.05  # of a rater's complete-data information
_POOLING_RATING_COUNT = 50  # at this count, a rater's fraction of missing information and the pooled one weigh equally
_MAX_DIFFERENCED_VALUE_COUNT = 320  # values that are differenced one at a time
_MAX_DIFFERENCING_COST = 20_000_000  # those values times the ratings


class _LogSdInformation(NamedTuple):
    """The information's row for the abilities' log SD."""

    cross: np.ndarray  # [dense value]
    diagonal: float


class HrmMarginalLikelihood(MarginalLikelihood):
    """The marginal likelihood, its gradient and its information. The gradient is exact up to quadrature error.

    The base class supplies the information of a partial credit model on the performances, and the raters' information
    is added to it. Near convergence, finite differences add the coupling between the two.

    Args:
        model_data: has one row per rating.
        marginalize_person_sd: whether the corrected information allows for the uncertainty of the abilities' SD.

    Attributes:
        person_log_sd_se: the standard error of the abilities' log SD, set when the propagated variance is computed.
    """

    supports_location_variance = False

    def __init__(self, model_data: ModelData, marginalize_person_sd: bool = False) -> None:
        performances = Performances.from_model_data(model_data)
        self.rater_stage = RaterStageLikelihood(performances)
        super().__init__(performances.model_data)
        self.design = self.rater_stage.design
        self.person_log_sd_se: float | None = None

        layout = model_data.layout
        intercept_term = layout.get_intercept_term("spread")
        self._rater_block = get_rater_block(layout)
        self._log_sd_intercept_block = layout.block_by_term[intercept_term] if intercept_term else None
        self._windows = np.tile(np.array(INITIAL_WINDOW, np.float32), (len(self.ability_mean), 1))
        self._category_likelihoods = allocate_aligned_zeros(
            (layout.threshold_count + 1, self.design.step_log_likelihood_ratios.shape[1]), np.float32
        )
        self._marginalizes_person_sd = marginalize_person_sd
        self._uses_finite_differences = False
        self._raters_are_dense = True  # updated each time the information is computed
        self._log_sd_information: _LogSdInformation | None = None

    def initialize_parameters(self) -> np.ndarray:
        """Return initial parameters, rescaled to the abilities' SD if that is estimated."""
        from fastrater.families.hrm.mode import find_subspace_mode  # SciPy's optimizers are slow to import

        parameters = compute_initial_hrm_parameters(self.rater_stage, compute_moment_estimates)
        layout = self.model_data.layout
        if not layout.ability_term.is_sd_estimated:
            return parameters
        return find_subspace_mode(
            ModelData(layout, self.rater_stage.performances.ratings), parameters, HrmMarginalLikelihood
        )

    def enable_hessian_correction(self) -> bool:
        """Enable the finite-difference correction if the raters are in the dense matrix. Return whether that is new."""
        was_enabled = self._uses_finite_differences
        self._uses_finite_differences = self._raters_are_dense
        return self._uses_finite_differences and not was_enabled

    def evaluate_likelihood(self, values: np.ndarray, person_sd: float, select_rules: bool) -> tuple[float, np.ndarray]:
        """Return the marginal log-likelihood and its gradient by the values.

        The quadrature windows adapt in every pass, so the request to select rules is ignored.
        """
        self._current_point = np.append(values, np.log(person_sd))
        return self._evaluate_point(self._current_point)

    def compute_information(self, dense_block_count: int, subsample: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Return the information at the current point: the dense matrix, and the flat per-element diagonal blocks.

        Until the finite-difference correction is enabled, the raters are treated as independent.
        """
        dense, diagonal_blocks = super().compute_information(dense_block_count, subsample)
        dense = self._move_blocks_to_dense(dense, diagonal_blocks, dense_block_count)
        is_nonzero = dense.any(axis=0)
        nonzero_submatrix = np.ix_(is_nonzero, is_nonzero)
        dense[nonzero_submatrix] = make_positive_definite(dense[nonzero_submatrix])

        raters = self._rater_block
        intercept = self._log_sd_intercept_block
        rater_information = self._compute_rater_information()
        self._get_diagonal_blocks(diagonal_blocks, raters)[:] = rater_information
        if intercept:
            self._get_diagonal_blocks(diagonal_blocks, intercept)[:] = rater_information[:, 1, 1].sum()
        self._raters_are_dense = raters.stop <= len(dense)
        if not self._raters_are_dense:
            return dense, diagonal_blocks

        if intercept:
            indices = raters.get_view(np.arange(raters.stop))
            dense[np.maximum(indices, intercept.start), np.minimum(indices, intercept.start)] = rater_information[:, 1]
        if self._uses_finite_differences:
            dense = self._correct_information(self._move_blocks_to_dense(dense, diagonal_blocks, dense_block_count))
        return dense, diagonal_blocks

    def compute_propagated_variance(
        self, dense_block_count: int, covariance: np.ndarray, diagonal_blocks: np.ndarray, origin_covariance: np.ndarray
    ) -> np.ndarray:
        """Return the variance that the other values' covariance adds to each ability, by the delta method.

        The base class cannot compute how the abilities depend on the raters' mean bias. That rank-one component of the
        covariance is therefore removed, and propagated by finite differences.
        """
        raters = self._rater_block
        if raters.stop > len(covariance):
            return super().compute_propagated_variance(
                dense_block_count, covariance, diagonal_blocks, origin_covariance
            )
        if self._log_sd_information is not None:
            cross, diagonal = self._log_sd_information
            self.person_log_sd_se = float(np.sqrt(1 / diagonal + cross @ covariance @ cross / diagonal**2))

        bias_indices = raters.get_view(np.arange(raters.stop))[raters.rated_mask, 0]
        inverse_sd = covariance[np.ix_(bias_indices, bias_indices)].sum() ** -0.5  # of the sum of the biases
        direction = covariance[:, bias_indices].sum(axis=1) * inverse_sd
        origin_derivative = origin_covariance[bias_indices].sum() * inverse_sd
        ability_derivative = compute_directional_derivative(self._compute_ability_means, self._current_point, direction)
        self._evaluate_point(self._current_point)

        residual_variance = super().compute_propagated_variance(
            dense_block_count,
            covariance - np.outer(direction, direction),
            diagonal_blocks,
            origin_covariance - origin_derivative * direction,
        )
        return residual_variance + ability_derivative * (ability_derivative + 2 * origin_derivative)

    def _run_curvature_pass(
        self, design: KernelDesign, values: np.ndarray, matrices: CurvatureMatrices, variance: PropagatedVariance
    ) -> None:
        """Run the base class's pass with the chunks of `design`, but the link that sums over ideal categories."""
        super()._run_curvature_pass(
            self.design._replace(chunk_boundaries=design.chunk_boundaries), values, matrices, variance
        )

    def _evaluate_point(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the log-likelihood and its gradient at `point`: the values, followed by the abilities' log SD.

        This overwrites all posteriors, but not `_current_point`. Evaluate that point again to restore them.
        """
        values = point[:-1].astype(np.float32)
        person_sd = float(np.exp(point[-1]))
        tasks = self.rater_stage.performances.tasks
        threshold_count = self.model_data.layout.threshold_count
        log_scale = self.rater_stage.evaluate_ratings(values)
        log_scale += fill_category_likelihoods(self.design, self._category_likelihoods)
        quadrature = WindowQuadrature(
            task=tasks.task_index,
            category_logits=tasks.compute_category_logits(values),
            category_likelihoods=self._category_likelihoods,
            windows=self._windows,
            posterior_mean=self.ability_mean,
            posterior_variance=self.ability_variance,
        )

        def integrate_range(persons: PersonRange) -> tuple[float, np.ndarray]:
            weight_table = allocate_aligned_zeros((1, threshold_count + 1, LANE_COUNT), np.float32)
            gradients = np.zeros((len(tasks), threshold_count))
            return integrate_abilities(self.design, quadrature, person_sd, persons, weight_table, gradients), gradients

        log_likelihoods, step_gradients = zip(
            *map_threads(integrate_range, self.rater_stage.person_ranges), strict=True
        )
        gradient = tasks.compute_value_gradient(np.sum(step_gradients, axis=0), len(values))
        self.set_values(np.append(values, self.ability_mean), person_sd**-2)
        rater_gradient, self._complete_information = self.rater_stage.compute_rater_derivatives(values)
        self._rater_block.get_view(gradient)[:] = rater_gradient
        if self._log_sd_intercept_block:
            gradient[self._log_sd_intercept_block.start] = rater_gradient[:, 1].sum()
        return log_scale + sum(log_likelihoods), gradient

    def _compute_point_gradient(self, point: np.ndarray) -> np.ndarray:
        _, value_gradient = self._evaluate_point(point)
        return np.append(value_gradient, self.compute_ability_sums().log_sd_gradient)

    def _compute_ability_means(self, point: np.ndarray) -> np.ndarray:
        self._evaluate_point(point)
        return self.ability_mean.copy()

    def _get_diagonal_blocks(self, diagonal_blocks: np.ndarray, block: Block) -> np.ndarray:
        """Return a block's part of the flat `diagonal_blocks`, as a view [element, slot, slot]."""
        start = self.design.blocks[self.model_data.layout.blocks.index(block)]["matrix_start"]
        stop = start + block.element_count * block.width**2
        return diagonal_blocks[start:stop].reshape(block.element_count, block.width, block.width)

    def _move_blocks_to_dense(
        self, dense: np.ndarray, diagonal_blocks: np.ndarray, dense_block_count: int
    ) -> np.ndarray:
        """Move the dense blocks' per-element matrices into the lower triangle `dense`, and return it symmetrized."""
        for block in self.model_data.layout.blocks[:dense_block_count]:
            indices = block.get_view(np.arange(block.stop))
            matrices = self._get_diagonal_blocks(diagonal_blocks, block)
            dense[indices[:, :, None], indices[:, None, :]] += matrices
            matrices[:] = 0
        return symmetrize_lower_triangle(dense)

    def _compute_rater_information(self) -> np.ndarray:
        """Return the observed information [rater, 2, 2]: the complete-data information times its observed fraction.

        The missing fraction is that of Louis (1982). It is noisy for a rater with few ratings, so it is shrunk toward
        the fraction of all raters.
        """
        complete = symmetrize_lower_triangle(self._complete_information)
        complete_diagonal = np.diagonal(complete, axis1=1, axis2=2)
        missing_diagonal = np.diagonal(self.rater_stage.compute_missing_information(self._values), axis1=1, axis2=2)
        rating_counts = self._rater_block.elements.category_counts.sum(axis=1, keepdims=True)
        data_weight = rating_counts / (rating_counts + _POOLING_RATING_COUNT)
        rater_component = data_weight * missing_diagonal / (complete_diagonal + 1e-9)
        pooled_component = (1 - data_weight) * missing_diagonal.sum(axis=0) / (complete_diagonal.sum(axis=0) + 1e-9)
        scale = np.sqrt(np.maximum(1 - (rater_component + pooled_component), _MIN_OBSERVED_FRACTION))
        return complete * scale[:, :, None] * scale[:, None, :]

    def _correct_information(self, approximation: np.ndarray) -> np.ndarray:
        """Return the dense information after a block BFGS update from finite differences of the gradient.

        The thresholds scale with the abilities' SD, which latent categories determine poorly. If that SD is
        marginalized, the update targets the Schur complement, so that the standard errors include its uncertainty.
        """
        layout = self.model_data.layout
        parameterization = self.model_data.parameterization
        point = self._current_point
        size = len(approximation)
        log_sd_information = _LogSdInformation(np.zeros(size), 1.0)
        if layout.ability_term.is_sd_estimated and self._marginalizes_person_sd:
            log_sd_direction = np.arange(len(point)) == len(point) - 1
            row = -compute_directional_derivative(self._compute_point_gradient, point, log_sd_direction)
            log_sd_information = _LogSdInformation(row[:size], max(row[-1], 0) + 1)  # its prior precision is 1
            self._log_sd_information = log_sd_information
        cross, diagonal = log_sd_information

        def multiply_information(direction: np.ndarray) -> np.ndarray:
            product = -compute_directional_derivative(self._compute_point_gradient, point, direction)[:size]
            return product - direction @ cross * cross / diagonal

        rating_count = len(self.rater_stage.performances.ratings)
        max_separate_count = min(_MAX_DIFFERENCING_COST / rating_count, _MAX_DIFFERENCED_VALUE_COUNT)
        direction_index = assign_directions(layout, parameterization.free_mask[:size], max_separate_count)
        indicators = np.arange(direction_index.max() + 1)[:, None] == direction_index
        directions = parameterization.constrain(indicators.astype(float))
        information = apply_block_bfgs_update(approximation, directions, multiply_information)
        self._evaluate_point(point)
        return information
