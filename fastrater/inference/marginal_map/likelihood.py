"""The marginal likelihood, its gradient and its information. Each is computed by a pass over the ratings.

Each person's ability is integrated out by adaptive Gauss-Hermite quadrature (Liu and Pierce 1994):

    log L = sum over persons of log integral p(ratings | ability, values) N(ability; 0, person_sd^2) d ability
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from fastrater.inference.initialization import compute_moment_estimates
from fastrater.model.data import ModelData
from fastrater.model.design import allocate_aligned_zeros, allocate_tile_workspace
from fastrater.parallel import use_threads
from fastrater_kernels.curvature import CouplingWorkspace, CurvatureMatrices, PropagatedVariance, run_curvature_pass
from fastrater_kernels.design import KernelDesign
from fastrater_kernels.marginal import (
    NEWTON_FIELD_COUNT,
    PERSONS_PER_BATCH,
    AbilityPosteriors,
    QuadratureRules,
    QuadratureWorkspace,
    run_marginal_pass,
)
from fastrater_kernels.simd import LANE_COUNT

# Of an ability's posterior variance. A smaller propagated variance does not justify a pass over the ratings.
NEGLIGIBLE_VARIANCE_PROPORTION = 0.005

_NODE_COUNT_BY_MAX_POSTERIOR_SD = {0.15: 2, 0.3: 3, 0.5: 5, 0.7: 9, 1.0: 15, np.inf: 27}  # SDs in logits
_SUBSAMPLE_PERSONS_PER_ELEMENT = 2_500  # their information is within about 2% of that of all persons
_SUBSAMPLE_PERSONS_PER_CATEGORY = 100
_MAX_DENSE_ENTRY_COUNT = 1 << 24  # summed over the dense matrices of all chunks
_MAX_DENSE_ENTRIES_PER_RATING = 4  # with more, zeroing and summing the matrices would cost more than the pass


class AbilitySums(NamedTuple):
    """Sums over the persons of functions of their posterior moments."""

    log_sd_gradient: float  # the log-likelihood's derivative with respect to the abilities' log SD
    squared_data_weight_sum: float  # of (1 - posterior variance / prior variance)^2
    information: float  # of posterior precision - prior precision


@dataclass(frozen=True)
class MarginalEvaluation:
    """The marginal log-likelihood at a parameter vector. Of the log SDs, it depends only on the abilities'."""

    parameter_vector: np.ndarray
    log_likelihood: float
    gradient: np.ndarray  # with respect to `parameter_vector`
    ability_sums: AbilitySums


class MarginalLikelihood:
    """The evaluator of the marginal likelihood. It stores the abilities' posterior moments between passes.

    Arguments and results are in terms of the constrained structural values, which exclude the abilities.

    Attributes:
        ability_mean: [person], the posterior mean at the last evaluation.
        ability_variance: [person], the posterior variance.
        location_variance: [structural value], the signed variances that `LocationVarianceCorrection` sets.
            It is empty without that correction.
    """

    supports_location_variance = True

    def __init__(self, model_data: ModelData) -> None:
        person_count = model_data.layout.latent_block.element_count
        self.model_data = model_data
        self.ability_mean, self.ability_variance, self._skew_correction = np.zeros((3, person_count))
        self.location_variance = np.zeros(0, np.float32)
        self._structural_value_count = model_data.layout.structural_value_count
        self._values = np.zeros(len(model_data.layout), np.float32)
        self._rules = _build_quadrature_rules()
        self._rule_indices = np.zeros(person_count, np.uint8)
        self._ability_precision = 1.0

    @functools.cached_property
    def design(self) -> KernelDesign:
        """The kernels' view of the ratings. It is lazy, since a cluster's coordinator has no rows."""
        return self.model_data.design

    def initialize_parameters(self) -> np.ndarray:
        """Return initial parameters, and store their abilities as the starting points of the persons' mode searches."""
        parameters = compute_moment_estimates(self.model_data)
        latent_slice = self.model_data.layout.latent_slice
        self._values[latent_slice] = parameters[latent_slice]
        return parameters

    def increase_quadrature_order(self) -> None:
        """Give each posterior the quadrature rule of a posterior with twice its SD."""
        self._rules = self._rules._replace(max_posterior_sd=self._rules.max_posterior_sd / 2)

    def enable_hessian_correction(self) -> bool:
        """Switch to a more accurate information, if a subclass has one. Return whether that changed anything."""
        return False

    def evaluate_likelihood(self, values: np.ndarray, person_sd: float, select_rules: bool) -> tuple[float, np.ndarray]:
        """Return the marginal log-likelihood and its gradient [structural value], and update the abilities' moments.

        Args:
            values: [structural value].
            person_sd: the abilities' prior SD.
            select_rules: whether to reselect each person's quadrature rule. Under fixed rules the result is smooth.
        """
        design = self.design
        layout = self.model_data.layout
        self._values[layout.structural_slice] = values
        self._ability_precision = person_sd**-2

        chunk_count = _count_chunks(design)
        shared_size = int(design.blocks[design.first_nested_block_index]["start"])
        log_likelihood = np.zeros(chunk_count)
        gradient = np.zeros((chunk_count - 1) * shared_size + self._structural_value_count)
        abilities = AbilityPosteriors(
            self.ability_mean,
            self.ability_variance,
            self._rule_indices,
            self._skew_correction,
            self.location_variance,
            self._ability_precision,
            select_rules,
        )
        with use_threads(chunk_count) as worker_count:
            workspace = _allocate_quadrature_workspace(self._rules.nodes.shape[1], worker_count)
            tile_workspace = allocate_tile_workspace(layout.threshold_count, worker_count)
            run_marginal_pass(
                design, self._values, abilities, self._rules, tile_workspace, workspace, log_likelihood, gradient
            )
        return float(log_likelihood.sum()), _sum_chunks(gradient, chunk_count, shared_size)

    def set_values(self, values: np.ndarray, ability_precision: float) -> Self:
        """Set the current values, including the abilities, without evaluating the likelihood."""
        self._values[:] = values
        self._ability_precision = ability_precision
        return self

    def compute_ability_sums(self) -> AbilitySums:
        """Return the sums of the abilities' posterior moments at the last evaluation."""
        mean = self.ability_mean
        variance = self.ability_variance
        precision = self._ability_precision
        return AbilitySums(
            log_sd_gradient=float(mean @ mean + variance.sum()) * precision - len(mean),
            squared_data_weight_sum=np.sum((1 - variance * precision) ** 2),
            information=np.maximum(1 / variance - precision, 1e-3).sum(),
        )

    def get_ability_moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the posterior mean [person] and variance [person] at the last evaluation."""
        return self.ability_mean, self.ability_variance

    def compute_information(self, dense_block_count: int, subsample: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Return the information about the structural values at the last evaluation, as lower triangles.

        The information is the sum of the two results: a dense matrix [value, value] for the first `dense_block_count`
        blocks, and each element's diagonal block [slot, slot], flattened and concatenated. It is estimated from a
        random sample of the persons if every element has enough persons in it. `subsample` waives that condition.
        """
        included_mask = _subsample_persons(self.model_data, ignore_element_counts=subsample)
        rating_counts = self.model_data.metadata.count_ratings("person")
        signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), len(self.location_variance))
        perturbation = signs * np.sqrt(np.abs(self.location_variance))
        dense, diagonal_blocks = self.compute_subsample_information(included_mask, dense_block_count, perturbation)
        scale = rating_counts.sum() / rating_counts[included_mask].sum()
        return scale * dense, scale * diagonal_blocks

    def compute_subsample_information(
        self, included_mask: np.ndarray, dense_block_count: int, perturbation: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the information from the persons of `included_mask`, in the form of `compute_information`.

        It is averaged over values - `perturbation` and values + `perturbation`, unless `perturbation` is empty.
        """
        design = self.design
        dense_size = self.model_data.layout.blocks[dense_block_count].start
        max_entry_count = min(_MAX_DENSE_ENTRIES_PER_RATING * len(self.model_data.store), _MAX_DENSE_ENTRY_COUNT)
        if _count_chunks(design) * dense_size**2 > max_entry_count:
            design = self.model_data.build_chunked_design(max(max_entry_count // dense_size**2, 2))

        chunk_count = _count_chunks(design)
        shared_size = int(design.blocks[design.first_nested_block_index]["matrix_start"])
        total_size = design.blocks[design.latent_block_index]["matrix_start"]
        dense = np.zeros((chunk_count, dense_size, dense_size))
        diagonal_blocks = np.zeros((chunk_count - 1) * shared_size + total_size)
        matrices = CurvatureMatrices(included_mask, dense_block_count, dense, diagonal_blocks)
        sigma_points = self._compute_sigma_points(perturbation)
        for values in sigma_points:
            self._run_curvature_pass(design, values, matrices, PropagatedVariance(np.zeros(0), np.zeros(0)))
        point_count = len(sigma_points)
        return dense.sum(axis=0) / point_count, _sum_chunks(diagonal_blocks, chunk_count, shared_size) / point_count

    def compute_propagated_variance(
        self, dense_block_count: int, covariance: np.ndarray, diagonal_blocks: np.ndarray, origin_covariance: np.ndarray
    ) -> np.ndarray:
        """Return the variance [person] that the structural values' covariance adds to each ability (the delta method).

        If it is negligible in a subsample of the persons, the other persons get the subsample's mean.

        Args:
            covariance: [dense value, dense value].
            diagonal_blocks: each element's covariance [slot, slot], flattened and concatenated; 0 in the dense blocks.
            origin_covariance: [dense value], the covariance with the origin of the persons' measures.
        """
        variance = np.zeros(len(self.ability_mean))
        output = PropagatedVariance(variance, origin_covariance)
        sample_mask = _subsample_persons(self.model_data, ignore_element_counts=False)
        dense = np.ascontiguousarray(covariance[None])
        matrices = CurvatureMatrices(sample_mask, dense_block_count, dense, diagonal_blocks)
        self._run_curvature_pass(self.design, self._values, matrices, output)
        if sample_mask.all() or (np.abs(variance) < NEGLIGIBLE_VARIANCE_PROPORTION * self.ability_variance).all():
            return np.where(sample_mask, variance, variance[sample_mask].mean())
        self._run_curvature_pass(self.design, self._values, matrices._replace(included_mask=~sample_mask), output)
        return variance

    def _compute_sigma_points(self, perturbation: np.ndarray) -> list[np.ndarray]:
        if not len(perturbation):
            return [self._values]
        perturbation = np.pad(perturbation, (0, len(self._values) - len(perturbation)))
        return [self._values - perturbation, self._values + perturbation]

    def _run_curvature_pass(
        self, design: KernelDesign, values: np.ndarray, matrices: CurvatureMatrices, variance: PropagatedVariance
    ) -> None:
        block_count = len(design.blocks)
        element_count = int(design.blocks[design.latent_block_index]["element_start"])
        buffer_formats = [  # the length and dtype of each field of CouplingWorkspace
            (self._structural_value_count, np.float64),
            (element_count, np.int32),
            (element_count + block_count, np.uint32),
            (block_count, np.int64),
            (matrices.dense.shape[1], np.uint32),
            (LANE_COUNT, np.int32),
        ]
        with use_threads(_count_chunks(design)) as worker_count:
            buffers = [
                allocate_aligned_zeros((worker_count, length + LANE_COUNT), dtype) for length, dtype in buffer_formats
            ]
            workspace = CouplingWorkspace(*buffers)
            tile_workspace = allocate_tile_workspace(self.model_data.layout.threshold_count, worker_count)
            run_curvature_pass(design, values, self._ability_precision, matrices, variance, tile_workspace, workspace)


def compute_root_mean_square(values: np.ndarray) -> float:
    """Return the root mean square of all entries, or 0 for an empty array."""
    return float(np.linalg.norm(values) / np.sqrt(max(values.size, 1)))


@functools.cache
def _build_quadrature_rules() -> QuadratureRules:
    """Return Gauss-Hermite rules [rule, node], with the weights divided by the weight function exp(-node^2 / 2)."""
    max_posterior_sds = np.array(list(_NODE_COUNT_BY_MAX_POSTERIOR_SD))
    node_counts = np.array(list(_NODE_COUNT_BY_MAX_POSTERIOR_SD.values()))
    nodes, log_weights = np.zeros((2, len(node_counts), node_counts.max()))
    for rule_index, node_count in enumerate(node_counts):
        rule_nodes, rule_weights = np.polynomial.hermite_e.hermegauss(node_count)
        nodes[rule_index, :node_count] = rule_nodes
        log_weights[rule_index, :node_count] = np.log(rule_weights) + rule_nodes**2 / 2
    return QuadratureRules(max_posterior_sds, node_counts, nodes, log_weights)


def _allocate_quadrature_workspace(max_node_count: int, worker_count: int) -> QuadratureWorkspace:
    buffer_formats = [  # the entries per person and the dtype of each field
        (NEWTON_FIELD_COUNT, np.float64),
        (1, np.float64),
        (max_node_count, np.float32),
        (max_node_count, np.float64),
        (max_node_count, np.float32),
    ]
    return QuadratureWorkspace(
        *(np.zeros((worker_count, entry_count * PERSONS_PER_BATCH), dtype) for entry_count, dtype in buffer_formats)
    )


def _subsample_persons(model_data: ModelData, ignore_element_counts: bool) -> np.ndarray:
    """Return a mask [person] of a random sample that is large enough to estimate the information.

    The sample has enough persons for every element and each of its categories, unless `ignore_element_counts`.
    If that requires more than half of the persons, it includes them all.
    """
    rating_counts = np.diff(model_data.metadata.offsets)
    person_count = len(rating_counts)
    blocks = [] if ignore_element_counts else model_data.layout.structural_blocks
    if any(block.is_nested_in_persons for block in blocks):
        return np.ones(person_count, bool)

    reduction_factor = person_count / _SUBSAMPLE_PERSONS_PER_ELEMENT
    for block in blocks:
        ratings_per_person = math.ceil(rating_counts.max() / block.element_count)
        person_counts = block.elements.category_counts / ratings_per_person  # [element, category]
        reduction_factor = min(reduction_factor, person_counts.sum(axis=1).min() / _SUBSAMPLE_PERSONS_PER_ELEMENT)
        if block.terms[-1].role == "thresholds":
            min_category_count = person_counts[person_counts > 0].min()
            reduction_factor = min(reduction_factor, min_category_count / _SUBSAMPLE_PERSONS_PER_CATEGORY)
    if reduction_factor < 2:
        return np.ones(person_count, bool)
    return np.random.default_rng(0).random(person_count) * reduction_factor < 1


def _count_chunks(design: KernelDesign) -> int:
    return len(design.chunk_boundaries) - 1


def _sum_chunks(accumulator: np.ndarray, chunk_count: int, shared_size: int) -> np.ndarray:
    """Sum the chunks' copies of the first `shared_size` entries. The rest are nested in persons, and have one copy."""
    nested_start = chunk_count * shared_size
    shared_sums = accumulator[:nested_start].reshape(chunk_count, shared_size).sum(axis=0)
    return np.concatenate([shared_sums, accumulator[nested_start:]])
