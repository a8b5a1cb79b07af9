"""k-nearest-neighbor predictors on the residuals of Andrich's model.

The neighbors of a (person, item) pair are the most similar items that the person has rated or, by person, the most
similar persons who have rated the item. The location is offset by
gain * sum(weight * residual) / (sum(weight) + damping), so the offset shrinks where neighbors are few or dissimilar.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.sparse import csc_array, csr_array

from fastrater.families.base import Family
from fastrater.families.predictor import (
    PREDICTOR_CHAIN_COUNT,
    PREDICTOR_WARMUP_SWEEP_COUNT,
    get_paired_facet,
    validate_predictor,
)
from fastrater.families.standard import StandardPredictiveModel, sample_standard_truth
from fastrater.inference.estimators import MarginalMapEstimator
from fastrater.inference.metadata import FitMetadata
from fastrater.inference.protocols import RunContext
from fastrater.inference.result import EstimationResult
from fastrater.model.data import ModelData
from fastrater.model.prediction import PredictiveDistribution, StandardPredictiveDistribution
from fastrater.parallel import map_threads, use_threads
from fastrater.ratings import Store
from fastrater.ratings.blocks import split_range
from fastrater.results.prediction import build_standard_distribution
from fastrater_kernels.neighbors import NeighborWorkspace, SparseResiduals, compute_neighbor_sums

NEIGHBOR_COUNT = 40

_VALIDATION_PROPORTION = 0.1  # of the residual matrix's cells, held out to calibrate the gain and damping
_MAX_VALIDATION_CELL_COUNT = 20_000
_DAMPING_GRID = 2.0 ** np.arange(-8, 5)  # in units of the residuals' variance
_MIN_RESIDUAL_VARIANCE = 1e-6
_RATINGS_PER_BLOCK = 1 << 22
_TASK_COUNT = 16


@dataclass(frozen=True, eq=False)
class _Neighborhood:
    """The sparse matrix of residuals. Neighbors are columns, which are sorted by decreasing number of ratings."""

    residuals: csr_array  # [row, column]
    column_indices: np.ndarray  # [element of the neighbor facet]

    def compute_weighted_sums(self, columns: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return [pair, (sum of weighted residuals, sum of weights)]. Both are 0 for a pair with a negative index."""
        by_row = _convert_to_kernel_matrix(self.residuals)
        by_column = _convert_to_kernel_matrix(self.residuals.tocsc())
        column_count = len(self.column_indices)
        pair_order = np.flatnonzero(np.minimum(columns, rows) >= 0)
        pair_order = pair_order[np.argsort(columns[pair_order], kind="stable")]
        sums = np.zeros((len(columns), 2))

        def compute_block(block: slice) -> None:
            pairs = pair_order[block]
            workspace = NeighborWorkspace(
                np.zeros((column_count, 2), np.float32),
                np.zeros(column_count + 1, np.uint32),
                np.zeros((NEIGHBOR_COUNT, 2), np.float32),
            )
            block_sums = np.empty((len(pairs), 2))
            compute_neighbor_sums(
                by_column, by_row, columns[pairs].astype(np.int64), rows[pairs].astype(np.int64), workspace, block_sums
            )
            sums[pairs] = block_sums

        with use_threads():
            map_threads(compute_block, split_range(len(pair_order), len(pair_order) // _TASK_COUNT + 1))
        return sums


@dataclass(frozen=True)
class NeighborEstimator(MarginalMapEstimator):
    """The method "em" of the neighbor models. They have no likelihood, and so no other method."""

    by_person: bool  # the neighbors are persons rather than items

    def estimate(self, metadata: FitMetadata, model_data: ModelData, context: RunContext) -> EstimationResult:
        """Fit Andrich's model, and then calibrate the gain and damping on its residuals."""
        result = super().estimate(metadata, model_data, context)
        with result.time_stage("neighbours"):
            base_distribution = build_standard_distribution(metadata, result.estimates)
            neighborhood, variance = _build_neighborhood(metadata, model_data.store, base_distribution, self.by_person)
            if metadata.settings.convention == "paper":
                gain = 1.0
                damping = 1e-9
            else:
                gain, damping = _calibrate_gain_and_damping(neighborhood, np.random.default_rng(metadata.settings.seed))
        result.family_arrays = {"neighbours": np.array([gain / variance, damping * variance])}
        result.log_likelihood = None
        result.convergence_message += f" The mean residual of {NEIGHBOR_COUNT} neighbours has weight {gain:.2f}."
        return result


@dataclass(frozen=True, eq=False)
class NeighborPredictiveModel(StandardPredictiveModel):
    """Andrich's model, plus the neighbors' weighted residual in the location."""

    by_person: bool

    def build_distribution(self) -> PredictiveDistribution:
        """Return the distribution with gain * sum(weight * residual) / (sum(weight) + damping) added to locations."""
        assert self.training_data is not None
        base_distribution = build_standard_distribution(self.metadata, self.result.estimates)
        gain, damping = self.result.family_arrays["neighbours"]
        neighborhood, _ = _build_neighborhood(
            self.metadata, self.training_data.store, base_distribution, self.by_person
        )
        row_facet, neighbor_facet = _get_matrix_facets(self.metadata, self.by_person)

        def compute_offset(codes: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
            column_indices = np.append(neighborhood.column_indices, -1)[codes[neighbor_facet]]
            weighted_residual, weight = neighborhood.compute_weighted_sums(column_indices, codes[row_facet]).T
            return gain * weighted_residual / (weight + damping), np.zeros(len(weight))

        return replace(base_distribution, location_offset=compute_offset)


def _convert_to_kernel_matrix(matrix: csr_array | csc_array) -> SparseResiduals:
    return SparseResiduals(matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32, copy=False), matrix.data)


def _get_matrix_facets(metadata: FitMetadata, by_person: bool) -> tuple[str, str]:
    """Return the facets of the residual matrix's rows and columns. Neighbors are columns."""
    paired_facet = get_paired_facet(metadata.model)
    return (paired_facet, "person") if by_person else ("person", paired_facet)


def _build_neighborhood(
    metadata: FitMetadata, store: Store, base_distribution: StandardPredictiveDistribution, by_person: bool
) -> tuple[_Neighborhood, float]:
    """Return the residual matrix and the residuals' variance. A cell with several ratings has their mean residual."""
    residuals = np.empty(len(store), np.float32)
    categories = np.arange(len(metadata.scale), dtype=np.float32)
    for block in split_range(len(store), _RATINGS_PER_BLOCK):
        codes = {facet: store.columns[facet][block].astype(np.int32) for facet in metadata.ids}
        for rows, probabilities in base_distribution.iterate_probabilities(codes):
            expected = np.einsum("k,kn->n", categories, probabilities)
            residuals[block][rows] = store.columns["category"][block][rows] - expected
    row_facet, neighbor_facet = _get_matrix_facets(metadata, by_person)
    column_indices = np.argsort(np.argsort(-store.count_ratings(neighbor_facet), kind="stable")).astype(np.int32)
    cells = (store.columns[row_facet].astype(np.int32), column_indices[store.columns[neighbor_facet]])
    matrix = csr_array((residuals, cells), (store.sizes[row_facet], store.sizes[neighbor_facet]))
    if matrix.nnz < len(store):
        matrix.data /= csr_array((np.ones_like(residuals), cells), matrix.shape).data
    return _Neighborhood(matrix, column_indices), max(float(residuals.var()), _MIN_RESIDUAL_VARIANCE)


def _calibrate_gain_and_damping(neighborhood: _Neighborhood, rng: np.random.Generator) -> tuple[float, float]:
    """Return the gain and damping that best predict a random sample of the residuals, which are temporarily zeroed.

    For each damping in the grid, the gain is a non-negative ridge regression coefficient with a standard normal prior.
    """
    matrix = neighborhood.residuals
    cell_count = min(int(matrix.nnz * _VALIDATION_PROPORTION) + 1, _MAX_VALIDATION_CELL_COUNT)
    cells = rng.choice(matrix.nnz, cell_count, replace=False)
    held_out_residuals = matrix.data[cells].astype(float)
    variance = max(float(matrix.data.var()), _MIN_RESIDUAL_VARIANCE)

    rows = np.searchsorted(matrix.indptr, cells, "right") - 1
    matrix.data[cells] = 0
    weighted_residual, weight = neighborhood.compute_weighted_sums(matrix.indices[cells], rows).T
    matrix.data[cells] = held_out_residuals

    predictions = weighted_residual / (weight + variance * _DAMPING_GRID[:, None])  # [damping, cell]
    cross_products = np.maximum(predictions @ held_out_residuals, 0)
    penalized_squares = (predictions**2).sum(axis=1) + variance
    best_index = np.argmax(cross_products**2 / penalized_squares)
    return float(cross_products[best_index] / penalized_squares[best_index]), float(_DAMPING_GRID[best_index])


def _build_neighbor_family(by_person: bool) -> Family:
    return Family(
        estimators={"em": NeighborEstimator(by_person)},
        unsupported_method_reasons={"mcmc": "it has no likelihood"},
        build_predictive_model=partial(NeighborPredictiveModel, by_person=by_person),
        sample_truth=sample_standard_truth,
        validate=validate_predictor,
        default_method="em",
        default_chain_count=PREDICTOR_CHAIN_COUNT,
        default_warmup_sweep_count=PREDICTOR_WARMUP_SWEEP_COUNT,
    )


ITEM_NEIGHBOR_FAMILY = _build_neighbor_family(by_person=False)
PERSON_NEIGHBOR_FAMILY = _build_neighbor_family(by_person=True)
