"""Information matrices by finite differences of gradients.

The analytic information treats the raters as independent of the other parameters. Differences capture the coupling.
"""

from collections.abc import Callable

import numpy as np

from fastrater.model.layout import Layout

_DIFFERENCE_STEP = 0.02  # the largest change of any coordinate
_RANK_TOLERANCE = 1e-5  # smaller eigenvalues of an information matrix with unit diagonal are rounding error
_MIN_RELATIVE_EIGENVALUE = 1e-3  # of the updated information, relative to the approximation


def assign_directions(layout: Layout, is_free: np.ndarray, max_separate_count: float) -> np.ndarray:
    """Return each parameter's index among the directions of differentiation, or -1 if it is fixed.

    A parameter has its own direction if its block ends within the first `max_separate_count` parameters. In any later
    block but the abilities', one direction per slot is shared by all elements.
    """
    group = np.arange(len(is_free))
    for block in layout.structural_blocks:
        if max_separate_count < block.stop <= len(is_free):
            block.get_view(group)[:] = block.get_view(group)[0]
    direction_index = np.full(len(is_free), -1)
    direction_index[is_free] = np.unique(group[is_free], return_inverse=True)[1]
    return direction_index


def compute_directional_derivative(
    function: Callable[[np.ndarray], np.ndarray], point: np.ndarray, direction: np.ndarray
) -> np.ndarray:
    """Return the central difference of `function` at `point` along `direction`, which is zero-padded if shorter."""
    step_size = _DIFFERENCE_STEP / np.abs(direction).max()
    step = np.pad(step_size * direction, (0, len(point) - len(direction)))
    return (function(point + step) - function(point - step)) / (2 * step_size)


def make_positive_definite(information: np.ndarray, min_eigenvalue: float = 0.0) -> np.ndarray:
    """Return the symmetrized matrix with each eigenvalue replaced by max(|eigenvalue|, min_eigenvalue).

    The observed information is the complete minus the missing information, and can be indefinite with few ratings.
    """
    eigenvalues, eigenvectors = np.linalg.eigh((information + information.T) / 2)
    return (eigenvectors * np.maximum(np.abs(eigenvalues), min_eigenvalue)) @ eigenvectors.T


def apply_block_bfgs_update(
    approximation: np.ndarray, directions: np.ndarray, multiply_information: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Return the block BFGS update of an approximate information matrix B, which is exact along `directions`.

    With S a B-orthonormal basis of the directions (as rows) and Y = S @ information, the update is
    B - (S B)' (S B) + Y' (Y S')^-1 Y. The eigenvalues of Y S' are bounded below, so that it stays positive definite.

    Args:
        approximation: B, [value, value].
        directions: [direction, value]; may be linearly dependent.
        multiply_information: multiplies one direction by the true information.
    """
    squared_norms = np.abs(np.einsum("di,di->d", directions @ approximation, directions))
    directions = directions / np.sqrt(squared_norms + 1e-9)[:, None]
    eigenvalues, eigenvectors = np.linalg.eigh(directions @ approximation @ directions.T)
    is_independent = eigenvalues > _RANK_TOLERANCE
    basis = (eigenvectors[:, is_independent] / np.sqrt(eigenvalues[is_independent])).T @ directions

    approximate_products = basis @ approximation
    exact_products = np.array([multiply_information(direction) for direction in basis])
    projected = exact_products @ basis.T
    eigenvalues, eigenvectors = np.linalg.eigh((projected + projected.T) / 2)
    eigenvalues = np.maximum(eigenvalues, _MIN_RELATIVE_EIGENVALUE)
    damping = (eigenvectors * eigenvalues) @ eigenvectors.T - projected
    damped_products = eigenvectors.T @ (exact_products + damping @ approximate_products)
    return (
        approximation
        - approximate_products.T @ approximate_products
        + damped_products.T @ (damped_products / eigenvalues[:, None])
    )
