"""The information and the Laplace covariance, (information + prior precision)^-1, of the structural parameters.

Both are block diagonal. The leading, small blocks share one dense matrix. In each remaining block, every element has a
diagonal block [slot, slot], and the coupling between elements is ignored.
"""

import numpy as np
from scipy.linalg import lapack

from fastrater.inference.marginal_map.likelihood import MarginalLikelihood
from fastrater.model.data import ModelData
from fastrater.model.layout import Block

_MAX_DENSE_VALUE_COUNT = 2_000
_MAX_DENSE_PRODUCTS_PER_RATING = 1_000  # each person costs the square of the dense values that their ratings involve
_MIN_BUDGET_RATING_COUNT = 2_000_000  # smaller data get the budget of this many ratings
_RELATIVE_RIDGE = 1e-7  # of the diagonal, since float32 sums leave null directions slightly nonzero
_CHOLESKY_RELATIVE_RIDGES = (0, 1e-5, 1e-3, 1e-1, 10)  # tried in order until the factorization succeeds


class InformationMatrix:
    """The marginal likelihood's information about the unconstrained structural parameters, from one pass.

    Args:
        likelihood: the information is taken at its last evaluation.
        dense_block_count: the number of leading blocks in the dense matrix.
        subsample: whether to use a small sample of the persons. Each rating then contributes its block's mean
            information per rating to the diagonal blocks.

    Attributes:
        dense: [dense parameter, dense parameter].
        diagonal_blocks: [element, slot, slot], for each block outside the dense matrix.
    """

    def __init__(self, likelihood: MarginalLikelihood, dense_block_count: int, subsample: bool = False) -> None:
        parameterization = likelihood.model_data.parameterization
        dense, flat_blocks = likelihood.compute_information(dense_block_count, subsample)
        self.diagonal_blocks: dict[Block, np.ndarray] = {}
        stop = 0
        for block in likelihood.model_data.layout.structural_blocks:
            start = stop
            stop += block.element_count * block.width**2
            matrices = flat_blocks[start:stop].reshape(block.element_count, block.width, block.width)
            if block.stop <= len(dense):
                indices = block.get_view(np.arange(block.stop))
                dense[indices[:, :, None], indices[:, None, :]] += matrices
                continue
            if subsample:
                rating_counts = block.elements.category_counts.sum(axis=1)
                matrices = rating_counts[:, None, None] * (matrices.sum(axis=0) / rating_counts.sum())
            matrices = symmetrize_lower_triangle(matrices)
            if block.width > 1:
                for elements, basis in parameterization.iterate_bases(block):
                    matrices[elements] = basis.T @ matrices[elements] @ basis
            self.diagonal_blocks[block] = matrices

        # basis.T @ dense @ basis, one axis at a time.
        self.dense = parameterization.unconstrain_gradient(
            parameterization.unconstrain_gradient(symmetrize_lower_triangle(dense)).T.copy()
        )


class LaplaceCovariance:
    """The inverse of `information` + diag(`prior_precision`). An infinite precision marks a fixed parameter.

    Attributes:
        dense_factor: [dense parameter, dense parameter]. The dense covariance is dense_factor @ dense_factor.T.
        diagonal_blocks: the covariance [element, slot, slot], for each block outside the dense matrix.
        conditional_sd: [parameter], given all other parameters.
        variance: [parameter], the diagonal of the covariance.
    """

    def __init__(self, information: InformationMatrix, prior_precision: np.ndarray) -> None:
        free_mask = np.isfinite(prior_precision)
        dense_size = len(information.dense)
        dense_precision = _add_prior_precision(information.dense, prior_precision[:dense_size])
        self.dense_factor = _compute_inverse_cholesky_factor(dense_precision) * free_mask[:dense_size, None]
        precision_diagonals = [np.diagonal(dense_precision)]
        variances = [np.einsum("ij,ij->i", self.dense_factor, self.dense_factor)]

        self.diagonal_blocks: dict[Block, np.ndarray] = {}
        for block, block_information in information.diagonal_blocks.items():
            precision = _add_prior_precision(block_information, block.get_view(prior_precision))
            covariance = np.linalg.inv(precision) if block.width > 1 else 1 / precision
            covariance *= block.get_view(free_mask)[..., None]
            self.diagonal_blocks[block] = covariance
            precision_diagonals.append(np.diagonal(precision, axis1=1, axis2=2).ravel())
            variances.append(np.diagonal(covariance, axis1=1, axis2=2).ravel())
        self.conditional_sd = np.concatenate(precision_diagonals) ** -0.5
        self.variance = np.concatenate(variances)

    def multiply(self, vector: np.ndarray) -> np.ndarray:
        """Return covariance @ `vector`, [parameter]."""
        dense_product = self.dense_factor @ (vector[: len(self.dense_factor)] @ self.dense_factor)
        block_products = [
            np.einsum("eab,eb->ea", covariance, block.get_view(vector)).ravel()
            for block, covariance in self.diagonal_blocks.items()
        ]
        return np.concatenate([dense_product, *block_products])


def count_dense_blocks(model_data: ModelData) -> int:
    """Return how many leading blocks fit in the dense matrix, within the limits on its size and its cost."""
    rating_counts = np.diff(model_data.metadata.offsets)
    max_product_count = _MAX_DENSE_PRODUCTS_PER_RATING * max(rating_counts.sum(), _MIN_BUDGET_RATING_COUNT)
    dense_block_count = 0
    for block in model_data.layout.structural_blocks:
        values_per_person = np.minimum(rating_counts, block.element_count) * block.width
        if (
            block.is_nested_in_persons
            or block.stop > _MAX_DENSE_VALUE_COUNT
            or values_per_person @ values_per_person > max_product_count
        ):
            break
        dense_block_count += 1
    return dense_block_count


def symmetrize_lower_triangle(lower: np.ndarray) -> np.ndarray:
    """Return the symmetric matrices [..., n, n] that have the lower triangles of `lower`."""
    return np.where(np.tri(lower.shape[-1], dtype=bool), lower, lower.swapaxes(-1, -2))


def _add_prior_precision(information: np.ndarray, prior_precision: np.ndarray) -> np.ndarray:
    """Return the posterior precision [..., n, n], in which a fixed parameter is uncoupled and has prior precision 1."""
    free_mask = np.isfinite(prior_precision)
    diagonal = np.arange(prior_precision.shape[-1])
    precision = information * (free_mask[..., :, None] & free_mask[..., None, :])
    ridged_diagonal = np.abs(precision[..., diagonal, diagonal]) * (1 + _RELATIVE_RIDGE)
    precision[..., diagonal, diagonal] = ridged_diagonal + np.where(free_mask, prior_precision, 1)
    return precision


def _compute_inverse_cholesky_factor(matrix: np.ndarray) -> np.ndarray:
    """Return U^-1, where U.T @ U is `matrix` plus the smallest ridge that makes it positive definite."""
    if not len(matrix):
        return matrix
    for ridge in _CHOLESKY_RELATIVE_RIDGES:
        upper, error_code = lapack.dpotrf(matrix + np.diag(ridge * np.diagonal(matrix)) if ridge else matrix)
        if not error_code:
            break
    return lapack.dtrtri(upper, overwrite_c=True)[0]
