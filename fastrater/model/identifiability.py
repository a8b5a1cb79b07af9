"""The identifiability of measures: the null space of the design matrix, and the subsets that it implies.

A null vector changes the measures without changing any rating's location. The persons are eliminated by taking
*contrasts*: two ratings of one person constrain a null vector to have equal sums over their other elements. A contrast
whose ratings differ in only one facet merges two elements into a *group*, on which every null vector is constant.
Union-find resolves most designs within their first rows, and least squares resolves the remaining contrasts.

A *subset* is a maximal set of one facet's elements whose differences in measure are identified.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import pairwise

import numpy as np

from fastrater.model.data import ModelData
from fastrater.model.invariances import compress_paths
from fastrater.model.shards import PersonRows, get_shards, reduce_results
from fastrater.ratings.blocks import ROWS_PER_BLOCK, map_blocks
from fastrater.ratings.store import StoreMetadata
from fastrater_kernels.union_find import union_components

NULL_VECTOR_TOLERANCE = 1e-6  # for the equality of two components; those of a random null vector are of order 1
MAX_LINKING_RATING_COUNT = 5
_TEST_VECTOR_COUNT = 3  # random null vectors in which two elements must be equal to be merged
_INITIAL_BLOCK_ROW_COUNT = 1 << 13
_MAX_MERGE_ITERATION_COUNT = 8
# Rows to scan before the first least squares solve, which converges slowly with about one contrast per element.
_MIN_ROWS_PER_ELEMENT = 4


class DesignNullSpace:
    """The null space of the design matrix of main effects, with the persons eliminated.

    The elements of all facets other than person share one range of indices.

    Attributes:
        facets: the facet names, without person.
        facet_slices: each facet's range of element indices.
        rated_mask: [element], whether it has ratings.
        group_indices: [element], the index of the first element of its group.
    """

    def __init__(self, store: StoreMetadata, facets: Sequence[str], anchored_codes: Mapping[str, np.ndarray]) -> None:
        """Scan the ratings. `anchored_codes` holds each facet's anchored elements, which form one group."""
        self.store = store
        self.facets = [name for name in facets if name != "person"]
        offsets = np.cumsum([0, *(store.sizes[name] for name in self.facets)]).tolist()
        self.facet_slices = {name: slice(*bounds) for name, bounds in zip(self.facets, pairwise(offsets), strict=True)}
        self.rated_mask = np.concatenate([np.zeros(0, bool), *(store.count_ratings(name) > 0 for name in self.facets)])
        self.group_indices = np.arange(offsets[-1])
        self._contrasts = np.zeros((2, len(self.facets), 0), np.int64)  # [side, facet, contrast]: unresolved ones
        self._rng = np.random.default_rng(0)
        self._add_anchor_constraints(anchored_codes)
        self._scan_ratings()

    def find_disconnected_facets(self) -> list[str]:
        """Return the facets whose rated elements are in more than one group. A linked design has none."""
        rated_groups = {
            name: self.group_indices[elements][self.rated_mask[elements]]
            for name, elements in self.facet_slices.items()
        }
        return [name for name, groups in rated_groups.items() if (groups != groups[:1]).any()]

    def get_element_indices(self, rows: np.ndarray) -> np.ndarray:
        """Return the element indices [facet, row] of these rows of the store's linking columns."""
        indices = [
            self.store.linking_columns[name][rows].astype(np.int64) + elements.start
            for name, elements in self.facet_slices.items()
        ]
        return np.array(indices, np.int64).reshape(len(self.facets), len(rows))

    def find_first_rows(self, persons: np.ndarray) -> np.ndarray:
        """Return each person's first row in the linking columns, which for sharded ratings hold only a sample."""
        person_column = self.store.linking_columns["person"]
        return np.searchsorted(person_column, persons.astype(person_column.dtype))

    def sample_null_vectors(self, vector_count: int) -> np.ndarray:
        """Draw null vectors [vector, element]. Two elements are comparable if and only if they are equal in all."""
        weights = 1 + np.bincount(self._contrasts.ravel(), minlength=len(self.group_indices))
        normal_vectors = self._rng.normal(size=(vector_count, len(weights)))
        return np.array([self.project_onto_null_space(vector, weights) for vector in normal_vectors])

    def project_onto_null_space(self, vector: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the null vector x [element] that minimizes sum(weights * (x - vector)^2), by LSQR.

        Args:
            vector: indexed by group, as are `weights`.
        """
        contrast_count = self._contrasts.shape[-1]
        if not contrast_count:
            return vector[self.group_indices]
        from scipy.sparse import csr_array  # imported lazily, because linked designs rarely need it
        from scipy.sparse.linalg import lsqr

        sides, _, contrast_indices = np.indices(self._contrasts.shape).reshape(3, -1)
        matrix = csr_array(
            (1.0 - 2 * sides, (contrast_indices, self._contrasts.ravel())), shape=(contrast_count, len(vector))
        )
        scale = weights**-0.5
        row_space_component = lsqr(
            matrix * scale, matrix @ vector, atol=1e-14, btol=1e-14, conlim=0, iter_lim=50 * len(vector)
        )[0]
        return (vector - row_space_component * scale)[self.group_indices]

    def _add_anchor_constraints(self, anchored_codes: Mapping[str, np.ndarray]) -> None:
        """Merge each facet's anchored elements, and add contrasts between the ratings of anchored persons."""
        for name in self.facet_slices.keys() & anchored_codes.keys():
            indices = anchored_codes[name] + self.facet_slices[name].start
            self.group_indices[indices] = indices.min()

        persons = anchored_codes.get("person", np.zeros(0, np.int64))
        if len(persons):
            persons = persons[self.store.count_ratings("person")[persons] > 0]
        if not len(persons):
            return
        element_indices = self.get_element_indices(self.find_first_rows(persons))
        # If every facet has anchors, none can absorb a common offset: add a pseudo-rating of anchored elements.
        if self.facet_slices.keys() <= anchored_codes.keys():
            fixed_indices = [anchored_codes[name][0] + elements.start for name, elements in self.facet_slices.items()]
            element_indices = np.column_stack([element_indices, np.array(fixed_indices, np.int64)])
        self._add_contrasts(np.array([element_indices[:, :-1], element_indices[:, 1:]]))

    def _scan_ratings(self) -> None:
        """Add the contrasts between each person's consecutive ratings, until the design is linked or the rows end."""
        columns = self.store.linking_columns
        row_count = len(columns["person"])
        next_solve_row = _MIN_ROWS_PER_ELEMENT * np.count_nonzero(self.rated_mask)
        for rows in _iterate_overlapping_blocks(row_count):
            disconnected_facets = self.find_disconnected_facets()
            if not disconnected_facets:
                break
            differs_from_next = np.zeros(rows.stop - rows.start - 1, bool)
            for name in disconnected_facets:
                group_table = self.group_indices[self.facet_slices[name]].astype(columns[name].dtype)
                groups = group_table.take(columns[name][rows])
                differs_from_next |= groups[1:] != groups[:-1]
            persons = columns["person"][rows]
            left_rows = rows.start + np.flatnonzero(differs_from_next & (persons[1:] == persons[:-1]))
            self._add_contrasts(
                np.array([self.get_element_indices(left_rows), self.get_element_indices(left_rows + 1)])
            )
            if self._contrasts.size and (rows.stop >= next_solve_row or rows.stop == row_count):
                self._merge_groups_by_null_vectors()
                next_solve_row = 4 * rows.stop

    def _add_contrasts(self, contrasts: np.ndarray) -> None:
        """Merge groups by the contrasts [side, facet, contrast] that differ in one facet, and store the others."""
        if not contrasts.size:
            return
        contrasts = np.concatenate([self._contrasts, contrasts], axis=-1)
        for _ in range(_MAX_MERGE_ITERATION_COUNT):
            contrasts = self.group_indices[contrasts]
            differs = contrasts[0] != contrasts[1]
            differs_in_several_facets = differs.sum(axis=0) > 1
            is_mergeable = differs & ~differs_in_several_facets
            if not is_mergeable.any():
                break
            self._merge_groups(contrasts[0][is_mergeable], contrasts[1][is_mergeable])
            contrasts = contrasts[..., differs_in_several_facets]
        self._store_distinct_contrasts(contrasts)

    def _store_distinct_contrasts(self, contrasts: np.ndarray) -> None:
        """Store the contrasts between groups, without duplicates and zeros, which random hashing detects."""
        contrasts = self.group_indices[contrasts]
        side_hashes = self._rng.integers(-(2**63), 2**63, len(self.group_indices))[contrasts].sum(axis=1)
        hashes, first_indices = np.unique(np.abs(side_hashes[0] - side_hashes[1]), return_index=True)
        self._contrasts = contrasts[..., first_indices[hashes != 0]]

    def _merge_groups(self, left: np.ndarray, right: np.ndarray) -> None:
        """Merge group left[i] with group right[i] for each i, by union-find."""
        union_components(np.arange(len(left), dtype=np.uint32), left.astype(np.uint32), right, self.group_indices)
        self.group_indices = compress_paths(self.group_indices)

    def _merge_groups_by_null_vectors(self) -> None:
        """Merge the elements of each facet that are equal in several random null vectors."""
        null_vectors = self.sample_null_vectors(_TEST_VECTOR_COUNT)
        for elements in self.facet_slices.values():
            labels = _label_equal_columns(null_vectors[:, elements])
            _, first_codes, label_indices = np.unique(labels, return_index=True, return_inverse=True)
            self.group_indices[elements] = elements.start + first_codes[label_indices]
        self._store_distinct_contrasts(self._contrasts)


@dataclass(frozen=True)
class Subsets:
    """The disconnected subsets of a design. For a linked design, both collections are empty.

    Attributes:
        labels_by_facet: [element], for each facet with several subsets. The largest is 1, and unrated elements are 0.
        linking_ratings: suggested ratings, as codes by facet. Each removes one dimension from the null space.
        is_linking_complete: whether those ratings would link the whole design.
    """

    labels_by_facet: dict[str, np.ndarray] = field(default_factory=dict)
    linking_ratings: list[dict[str, int]] = field(default_factory=list)
    is_linking_complete: bool = True


def find_anchored_elements(model_data: ModelData) -> dict[str, np.ndarray]:
    """Return the codes of the elements whose measures are anchored, by facet."""
    return {
        term.facets[0]: np.flatnonzero(~np.isnan(values[:, 0]))
        for term, values in model_data.anchors.items()
        if term.role == "location" and len(term.facets) == 1
    }


def build_null_space(model_data: ModelData) -> DesignNullSpace:
    """Return the null space of the facets in the model's location, given its anchors."""
    facets = dict.fromkeys(name for term in model_data.layout.terms if term.role == "location" for name in term.facets)
    return DesignNullSpace(model_data.metadata, list(facets), find_anchored_elements(model_data))


def find_subsets(null_space: DesignNullSpace) -> Subsets:
    """Return each facet's subsets, and ratings that would link them."""
    disconnected_facets = null_space.find_disconnected_facets()
    if not disconnected_facets:
        return Subsets()
    store = null_space.store
    null_vectors = null_space.sample_null_vectors(MAX_LINKING_RATING_COUNT + 1)

    # Up to its sign, a person's component is the sum over the other elements of any of that person's ratings.
    rated_persons = np.flatnonzero(store.count_ratings("person"))
    first_rows = null_space.find_first_rows(rated_persons)
    person_components = null_vectors[:_TEST_VECTOR_COUNT, null_space.get_element_indices(first_rows)].sum(axis=1)
    groups_by_facet = {"person": np.zeros(store.sizes["person"], np.int64)}
    groups_by_facet["person"][rated_persons] = _label_equal_columns(person_components)
    for name in disconnected_facets:
        elements = null_space.facet_slices[name]
        groups_by_facet[name] = null_space.group_indices[elements] - elements.start

    labels_by_facet = {}
    for name, groups in groups_by_facet.items():
        labels = _rank_groups(groups, store.count_ratings(name), store.linking_columns[name][first_rows])
        if labels.max() > 1:
            labels_by_facet[name] = labels
    return Subsets(labels_by_facet, *_suggest_linking_ratings(null_space, null_vectors, labels_by_facet))


def compute_between_subset_errors(
    model_data: ModelData, labels_by_facet: Mapping[str, np.ndarray], measures: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Return the standard error [element] of the unidentified offset of each element's subset, by facet.

    The ratings do not identify whether a subset has high scores because of person ability or rater leniency, so an
    offset that the estimator assigned to one facet may belong to another. A facet's variance is therefore its squared
    centered subset mean plus, except for persons, the sampling variance of that mean. A subset's squared error is the
    sum of the facets' variances, averaged over its ratings.
    """
    tables = {}
    for name, facet_measures in measures.items():
        labels = labels_by_facet[name]
        is_rated = labels > 0
        deviations = np.where(is_rated, facet_measures - facet_measures[is_rated].mean(), 0)
        sizes = np.maximum(np.bincount(labels), 1)
        sampling_variances = 0 if name == "person" else deviations[is_rated].var() * (1 / sizes - 1 / is_rated.sum())
        variances = (np.bincount(labels, deviations) / sizes) ** 2 + sampling_variances
        tables[name] = np.column_stack([labels, variances[labels]])

    label_counts = {name: int(labels_by_facet[name].max()) + 1 for name in tables}
    person_table = PersonRows(tables.pop("person")) if "person" in tables else None
    variance_sums = get_shards(model_data).map_reduce(_sum_variances_by_subset, person_table, tables, label_counts)

    errors = {}
    for name, sums in variance_sums.items():
        labels = labels_by_facet[name]
        rating_counts = np.bincount(labels, model_data.metadata.count_ratings(name))
        errors[name] = np.sqrt(sums / np.maximum(rating_counts, 1))[labels]
    return errors


def _label_equal_columns(vectors: np.ndarray) -> np.ndarray:
    """Label the columns of `vectors` [vector, element] from 0, with equal labels for columns equal within tolerance."""
    labels = np.zeros(vectors.shape[1], np.int64)
    for vector in vectors:
        order = np.lexsort((vector, labels))
        is_boundary = (np.diff(vector[order]) > NULL_VECTOR_TOLERANCE) | (np.diff(labels[order]) > 0)
        labels[order] = np.append(0, np.cumsum(is_boundary))
    return labels


def _iterate_overlapping_blocks(row_count: int) -> Iterator[slice]:
    """Yield ranges of rows that double in length up to a limit. Each starts with the last row of the previous one."""
    start = 0
    while start < row_count - 1:
        length = min(max(start, _INITIAL_BLOCK_ROW_COUNT), 4 * ROWS_PER_BLOCK)
        stop = min(start + length, row_count)
        yield slice(start, stop)
        start = stop - 1


def _rank_groups(groups: np.ndarray, rating_counts: np.ndarray, first_rating_codes: np.ndarray) -> np.ndarray:
    """Return each element's subset label: its group's rank, from 1, by descending rating count. Unrated ones get 0.

    Ties are broken by the first person, so that a panel's raters get the same label as its persons.

    Args:
        groups: [element], as are `rating_counts`.
        first_rating_codes: [person], the element in each rated person's first rating.
    """
    group_rating_counts = np.bincount(groups, rating_counts)
    first_persons = np.full(len(group_rating_counts), len(first_rating_codes))
    np.minimum.at(first_persons, groups[first_rating_codes], np.arange(len(first_rating_codes)))
    ranks = np.argsort(np.lexsort((first_persons, -group_rating_counts))) + 1
    return np.where(rating_counts > 0, ranks[groups], 0).astype(np.uint32)


def _suggest_linking_ratings(
    null_space: DesignNullSpace, null_vectors: np.ndarray, labels_by_facet: Mapping[str, np.ndarray]
) -> tuple[list[dict[str, int]], bool]:
    """Return up to MAX_LINKING_RATING_COUNT new ratings, and whether they suffice to link the design.

    A candidate is a rating of the largest subset with one element, preferably the rater, replaced by one of another
    subset. It is selected if its contrast is linearly independent of the previous ones, by Gram-Schmidt.
    """
    row = 0
    if "person" in labels_by_facet:
        row = null_space.find_first_rows(np.flatnonzero(labels_by_facet["person"] == 1)[:1])[0]
    template = {name: int(null_space.store.linking_columns[name][row]) for name in ["person", *null_space.facets]}

    linking_ratings: list[dict[str, int]] = []
    orthonormal_basis = np.zeros((0, len(null_vectors)))  # [linking rating, null vector]
    for name in sorted(labels_by_facet.keys() - {"person"}, key=lambda name: (name != "rater", name)):
        components = null_vectors[:, null_space.facet_slices[name]]
        labels, first_codes = np.unique(labels_by_facet[name], return_index=True)
        for code in first_codes[labels > 0]:
            residual = components[:, code] - components[:, template[name]]
            residual -= orthonormal_basis @ residual @ orthonormal_basis
            norm = np.linalg.norm(residual)
            if norm > 100 * NULL_VECTOR_TOLERANCE:
                if len(linking_ratings) == MAX_LINKING_RATING_COUNT:
                    return linking_ratings, False
                linking_ratings.append(template | {name: int(code)})
                orthonormal_basis = np.vstack([orthonormal_basis, residual / norm])
    return linking_ratings, True


def _sum_variances_by_subset(
    model_data: ModelData,
    person_table: np.ndarray | None,
    facet_tables: dict[str, np.ndarray],
    label_counts: dict[str, int],
) -> dict[str, np.ndarray]:
    """Return one shard's sums [label] of its ratings' variances, by facet. Tables are [element, (label, variance)]."""
    store = model_data.store
    tables = facet_tables if person_table is None else facet_tables | {"person": person_table}

    def sum_block(rows: slice) -> dict[str, np.ndarray]:
        gathered = {name: table[store.columns[name][rows]].T for name, table in tables.items()}
        rating_variances = sum(variances for _, variances in gathered.values())
        return {
            name: np.bincount(labels.astype(int), rating_variances, label_counts[name])
            for name, (labels, _) in gathered.items()
        }

    zeros = {name: np.zeros(label_counts[name]) for name in tables}
    return reduce(reduce_results, map_blocks(sum_block, len(store)), zeros)
