"""Structure in the residuals: local dependence among a person's ratings, and principal components.

Both use cells. A cell holds the sums over one person's ratings with one element of another facet.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import polars as pl

from fastrater.statistics.columns import round_columns
from fastrater.statistics.residuals import Residuals
from fastrater_kernels.statistics import CELL_DTYPE, fill_cells

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_MAX_SAMPLED_RATINGS = 4_000_000  # larger data are reduced to a systematic sample of the persons
_MIN_SAMPLED_PERSONS = 200
_MIN_MEAN_RATINGS_PER_CELL = 1.1  # below this, a cell's effect is confounded with the ratings' noise
_MIN_EXPECTED_SUM_OF_SQUARES = 1e-3  # below this, every person has a single cell
_MAX_DENSE_COLUMN_COUNT = 200  # above this, the Lanczos method replaces the dense eigendecomposition


class LocalDependence(NamedTuple):
    """The estimate and test of a random effect that the ratings in a cell share."""

    shared_sd: float  # in logits at slope 1
    design_effect: float  # the factor by which it inflates the error variance of the median person's measure
    p_value: float


def compute_cell_residuals(residuals: Residuals, facets: Sequence[str]) -> dict[str, np.ndarray]:
    """Return each facet's cells as an array of CELL_DTYPE, in order of person."""
    facet_sizes = residuals.model_data.layout.facet_sizes
    reduction_factor = -(-len(residuals.model_data.store) // _MAX_SAMPLED_RATINGS)
    person_stride = max(min(reduction_factor, facet_sizes["person"] // _MIN_SAMPLED_PERSONS), 1)
    last_cell_indices = {facet: np.zeros(facet_sizes[facet], np.int64) for facet in facets}
    cell_batches: dict[str, list[np.ndarray]] = {facet: [] for facet in facets}
    for batch in residuals.iterate_batches(align_to_persons=True):
        persons = batch.get_codes("person")
        is_included = (batch.weight > 0) & (persons % person_stride == 0)
        for facet in facets:
            elements = batch.get_codes(facet)
            cells = np.zeros(len(batch), CELL_DTYPE)
            cell_count = fill_cells(
                persons, elements, batch.category, is_included, batch.moments, last_cell_indices[facet], cells
            )
            cell_batches[facet].append(cells[:cell_count].copy())
    return {facet: np.concatenate(batches) for facet, batches in cell_batches.items()}


def estimate_local_dependence(cells: np.ndarray) -> LocalDependence | None:
    """Estimate the variance of a cell-level random effect by the method of moments.

    A cell has residual y, model variance w, and leverage h = w / (its person's sum of w). The statistic
    S = sum (y - h * (the person's sum of y))^2 has expectation sum v under independence, with v = w (1 - h). The
    estimate is (S - sum v) / sum(v w), and the test is a chi-square with Satterthwaite's degrees of freedom.

    Return None if the effect is not identified, because cells have single ratings or persons have single cells.
    """
    from scipy.special import chdtrc

    if not len(cells) or cells["rating_count"].mean() < _MIN_MEAN_RATINGS_PER_CELL:
        return None
    _, persons = _factorize_codes(cells["person"])
    residual = cells["residual"].astype(np.float64)
    variance = cells["variance"].astype(np.float64)
    person_variance = np.bincount(persons, variance)
    leverage = variance / person_variance[persons]
    null_variance = variance * (1 - leverage)
    expected_sum_of_squares = null_variance.sum()
    if expected_sum_of_squares < _MIN_EXPECTED_SUM_OF_SQUARES:
        return None

    sum_of_squares = np.sum((residual - leverage * np.bincount(persons, residual)[persons]) ** 2)
    shared_variance = max(sum_of_squares - expected_sum_of_squares, 0) / (null_variance @ variance)
    has_repeated_ratings = np.bincount(persons, cells["rating_count"] > 1) > 0
    mean_cell_information = np.bincount(persons, variance * variance) / person_variance
    design_effect = 1 + shared_variance * np.median(mean_cell_information[has_repeated_ratings])

    satterthwaite_df = expected_sum_of_squares**2 / (null_variance @ null_variance)
    degrees_of_freedom = min(len(cells) - persons.max() - 1, satterthwaite_df)
    p_value = chdtrc(degrees_of_freedom, degrees_of_freedom * sum_of_squares / expected_sum_of_squares)
    return LocalDependence(shared_variance**0.5, design_effect, p_value)


def build_components_table(cells: np.ndarray, ids: pl.Series, component_count: int) -> pl.DataFrame:
    """Return the loadings of a facet's elements on the principal components of the standardised residuals.

    The matrix [person, element] is sparse, with each column centred and scaled to unit norm. On complete data its
    Gram matrix is the residual correlation matrix. Each component's largest loading is made positive.
    """
    from scipy.sparse import csr_array

    elements, columns = _factorize_codes(cells["element"])
    persons, rows = _factorize_codes(cells["person"])
    z = cells["residual"] / np.sqrt(cells["variance"])
    z = z - (np.bincount(columns, z) / np.bincount(columns))[columns]
    z /= np.sqrt(np.maximum(np.bincount(columns, z * z), 1e-12))[columns]

    component_count = min(component_count, len(elements) - 1)
    eigenvalues = np.zeros(0)
    eigenvectors = np.zeros((len(elements), 0))
    null_eigenvalue = 0.0
    if component_count > 0 and z.any():
        rng = np.random.default_rng(0)
        eigenvalues, eigenvectors = _compute_gram_eigenpairs(csr_array((z, (rows, columns))), component_count, rng)
        largest_entries = eigenvectors[np.abs(eigenvectors).argmax(axis=0), np.arange(component_count)]
        eigenvectors = eigenvectors * np.sign(largest_entries)
        # Random signs remove the correlations but keep the sparsity pattern. Each estimated ability takes one degree
        # of freedom from the cells, which inflates the observed eigenvalues, so the reference is inflated to match.
        randomized_matrix = csr_array((z * rng.choice([-1.0, 1.0], len(z)), (rows, columns)))
        randomized_eigenvalues, _ = _compute_gram_eigenpairs(randomized_matrix, 1, rng)
        null_eigenvalue = randomized_eigenvalues[0] * len(z) / max(len(z) - len(persons), 1)

    component_indices, element_indices = np.indices(eigenvectors.T.shape).reshape(2, -1)
    numeric_columns = round_columns(
        loading=(eigenvectors * np.sqrt(eigenvalues)).T.ravel(),
        eigenvalue=eigenvalues[component_indices],
        by_chance=np.full(len(component_indices), null_eigenvalue),
    )
    row_ids = ids.gather(elements[element_indices])
    return pl.DataFrame({"component": component_indices + 1, "id": row_ids, **numeric_columns})


def _compute_gram_eigenpairs(
    matrix: csr_array, component_count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the largest eigenvalues of matrix.T @ matrix, descending, and their eigenvectors [column, component]."""
    from scipy.sparse.linalg import LinearOperator, eigsh

    column_count = matrix.shape[1]
    if column_count <= _MAX_DENSE_COLUMN_COUNT:
        eigenvalues, eigenvectors = np.linalg.eigh((matrix.T @ matrix).toarray())
    else:
        gram = LinearOperator((column_count, column_count), lambda vector: matrix.T @ (matrix @ vector), dtype=float)
        eigenvalues, eigenvectors = eigsh(gram, component_count, v0=rng.standard_normal(column_count), tol=1e-4)
    return np.maximum(eigenvalues[::-1][:component_count], 0), eigenvectors[:, ::-1][:, :component_count]


def _factorize_codes(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted distinct codes and each code's index among them, in linear time."""
    is_present = np.bincount(codes) > 0
    return np.flatnonzero(is_present), (np.cumsum(is_present) - 1)[codes]
