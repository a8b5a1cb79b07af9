"""The features on which the priors' means are regressed: implicit feedback from which person rated which item.

An element's raw features are 1, its log rating count, and its coordinates in a truncated SVD of the 0/1 incidence
matrix. The regression is estimated on a random sample of the elements, on which the features are whitened.
"""

from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from fastrater.families.lowrank.passes import ChunkedRatings, allocate_float32, multiply_rows, pad_rows
from fastrater.model.shards import PersonRows, Shards
from fastrater_kernels.lowrank.buffer import PersonBuffer
from fastrater_kernels.lowrank.features import run_incidence_pass

_FEATURE_COUNT = 64
_FIRST_SVD_FEATURE = 2  # after the intercept and the log count
_MAX_SVD_ITERATIONS = 4
_MAX_SVD_COST = 4_000_000  # ratings x iterations; with more ratings, one iteration finds the leading singular vectors
_MAX_SAMPLE_SIZE = 16_384  # the number of elements on which a regression is estimated


@dataclass(frozen=True, eq=False)
class PersonFeatures:
    """The ratings and raw features of some persons. A person's features depend on no other person's ratings."""

    ratings: ChunkedRatings
    features: np.ndarray  # [person, feature]
    item_sums: np.ndarray  # [item, feature]: of the scaled features of the persons who rated the item

    @classmethod
    def from_basis(cls, ratings: ChunkedRatings, basis: np.ndarray) -> PersonFeatures:
        """Project each person's rated items on `basis` [item, feature]. An empty basis gives only an intercept."""
        if not basis.size:
            return cls(ratings, make_intercept_features(ratings.person_count), basis)
        features, item_sums = _multiply_incidence_gram(ratings, np.ones(ratings.person_count, bool), pad_rows(basis))
        return cls(ratings, _set_count_features(features, ratings.ratings_per_person), item_sums)


@dataclass(frozen=True, eq=False)
class ImplicitFeatures:
    """The raw features of all persons and items."""

    basis: np.ndarray  # [item, feature]
    persons: Shards[PersonFeatures]
    items: np.ndarray  # [item, feature]

    @classmethod
    def from_svd(
        cls, ratings: ChunkedRatings, shards: Shards[ChunkedRatings], person_mask: np.ndarray, rng: np.random.Generator
    ) -> ImplicitFeatures:
        """Compute the basis from the persons of `person_mask`, and then the features of all persons and items.

        The method is randomized subspace iteration (Halko, Martinsson and Tropp 2011).
        """
        counts = ratings.ratings_per_item
        # Without these weights, the most rated items would dominate the basis.
        item_weights = np.maximum(counts, 1).astype(np.float32)[:, None] ** -0.25

        def compute_basis(item_sums: np.ndarray) -> np.ndarray:
            return pad_rows(_orthonormalize(item_sums * item_weights) * item_weights)

        rating_count = ratings.ratings_per_person[person_mask].sum()
        basis = compute_basis(rng.standard_normal((ratings.item_count, _FEATURE_COUNT), np.float32))
        for _ in range(np.clip(_MAX_SVD_COST // rating_count, 1, _MAX_SVD_ITERATIONS)):
            basis = compute_basis(shards.map_reduce(_compute_item_sums, PersonRows(person_mask), basis))

        persons = shards.map(PersonFeatures.from_basis, basis)
        items = persons.map_reduce(attrgetter("item_sums")) / np.sqrt(np.maximum(counts, 1), dtype=np.float32)[:, None]
        return cls(basis, persons, _set_count_features(items, counts))

    @classmethod
    def make_intercept_only(cls, ratings: ChunkedRatings, shards: Shards[ChunkedRatings]) -> ImplicitFeatures:
        """Return the features of a model without implicit feedback."""
        basis = allocate_float32(ratings.item_count, 0)
        return cls(basis, shards.map(PersonFeatures.from_basis, basis), make_intercept_features(ratings.item_count))


@dataclass(frozen=True, eq=False)
class Whitening:
    """A map from raw features to columns that are orthonormal on the sample.

    The columns are the intercept, the log count, and then the other features' principal components, largest first.
    """

    matrix: np.ndarray  # [raw feature, column]
    singular_values: np.ndarray  # [column, 1], relative to the group's largest; they scale the slopes' prior variance
    sample_size: int

    @classmethod
    def from_gram(cls, gram: np.ndarray, sample_size: int) -> Whitening:
        """Orthonormalize the three groups of features in turn, given their Gram matrix on the sample.

        A group keeps at most one column per 8 sampled elements, and the intercept is always kept.
        """
        matrix = np.zeros((len(gram), 0))
        singular_values: list[float] = []
        for group in np.split(np.eye(len(gram)), [1, _FIRST_SVD_FEATURE], axis=1):
            tolerance = 1e-6 * np.trace(group.T @ gram @ group)
            orthogonal = group - matrix @ (matrix.T @ gram @ group)
            eigenvalues, eigenvectors = np.linalg.eigh(orthogonal.T @ gram @ orthogonal)
            max_column_count = sample_size // 8 + (not singular_values)
            selected = np.flatnonzero(eigenvalues > tolerance)[::-1][:max_column_count]
            eigenvalues = eigenvalues[selected]
            matrix = np.hstack([matrix, orthogonal @ eigenvectors[:, selected] / np.sqrt(eigenvalues)])
            singular_values.extend(np.sqrt(eigenvalues / eigenvalues.max(initial=0)))
        return cls(matrix.astype(np.float32), np.array(singular_values, np.float32)[:, None], sample_size)


class RegressionFeatures:
    """The raw features of some elements, and the whitened features of those among them that are in the sample.

    Attributes:
        raw: [element, raw feature].
        whitened: [sampled element, column]. `whitened_squares` is its square.
    """

    def __init__(self, raw: np.ndarray, sample_mask: np.ndarray, whitening: Whitening) -> None:
        self.raw = raw
        self.whitening = whitening
        self._sample_indices = np.flatnonzero(sample_mask)
        self.whitened = allocate_float32(len(self._sample_indices), len(whitening.singular_values))
        multiply_rows(self.take_sample(raw), whitening.matrix, self.whitened)
        self.whitened_squares = self.whitened**2

    @classmethod
    def from_facet(cls, raw: np.ndarray, rating_counts: np.ndarray, rng: np.random.Generator) -> RegressionFeatures:
        """Sample a whole facet's rated elements, and whiten the features on that sample."""
        sample_mask = make_sample_mask(rng.permutation(np.flatnonzero(rating_counts)), len(rating_counts))
        return cls(raw, sample_mask, Whitening.from_gram(*compute_sample_gram(raw, sample_mask)))

    def take_sample(self, rows: np.ndarray) -> np.ndarray:
        """Return a copy of the sampled elements' rows."""
        return rows.take(self._sample_indices, axis=0)


def make_intercept_features(element_count: int) -> np.ndarray:
    """Return a single column of ones."""
    return np.ones((element_count, 1), np.float32)


def make_sample_mask(shuffled_elements: np.ndarray, element_count: int) -> np.ndarray:
    """Return the mask [element] of the regression's sample, which is a prefix of `shuffled_elements`."""
    sample_mask = np.zeros(element_count, bool)
    sample_mask[shuffled_elements[:_MAX_SAMPLE_SIZE]] = True
    return sample_mask


def compute_sample_gram(raw: np.ndarray, sample_mask: np.ndarray) -> tuple[np.ndarray, int]:
    """Return the Gram matrix of the sample's raw features, and the sample size. Both are additive over shards."""
    sample = raw[sample_mask].astype(np.float64)
    return sample.T @ sample, len(sample)


def _compute_item_sums(ratings: ChunkedRatings, person_mask: np.ndarray, basis: np.ndarray) -> np.ndarray:
    return _multiply_incidence_gram(ratings, person_mask, basis)[1]


def _multiply_incidence_gram(
    ratings: ChunkedRatings, person_mask: np.ndarray, basis: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return A @ basis and A.T @ A @ basis, where A is the masked persons' incidence matrix with rows of norm 1."""
    person_features = allocate_float32(ratings.person_count, _FEATURE_COUNT)

    def process_chunk(persons: np.ndarray, buffer: PersonBuffer) -> list[np.ndarray]:
        item_sums = allocate_float32(ratings.item_count, _FEATURE_COUNT)
        run_incidence_pass(ratings.arrays, persons, basis, buffer, person_features, item_sums)
        return [item_sums]

    chunks = ratings.split_into_chunks(np.flatnonzero(person_mask))
    return person_features, ratings.run_pass(process_chunk, chunks, width=_FEATURE_COUNT)[0]


def _orthonormalize(matrix: np.ndarray) -> np.ndarray:
    """Return the left singular vectors, by ascending singular value. Those below the numerical rank are 0."""
    matrix = matrix.astype(np.float64)
    eigenvalues, eigenvectors = np.linalg.eigh(matrix.T @ matrix)
    singular_values = np.sqrt(np.where(eigenvalues > 1e-9 * eigenvalues[-1], eigenvalues, np.inf))
    return matrix @ (eigenvectors / singular_values)


def _set_count_features(features: np.ndarray, rating_counts: np.ndarray) -> np.ndarray:
    """Overwrite the first two SVD features (smallest singular values) with 1 and the log count. Return `features`."""
    features[:, 0] = 1
    features[:, 1] = np.log1p(rating_counts)
    return features
