"""A small sample of sharded ratings whose design matrix has the same null space as that of all the ratings.

The coordinator analyzes identifiability on this sample. It starts with one rating per person and per person's cell.
Each round draws a random null vector of the sample's design, and adds some of the ratings whose location that vector
would change. The sample is complete when there are none.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from fastrater.model.data import ModelData, get_cell_blocks
from fastrater.model.identifiability import NULL_VECTOR_TOLERANCE, build_null_space
from fastrater.model.invariances import find_connected_components
from fastrater.model.layout import Block
from fastrater.model.shards import ShardedStore, get_shards, reduce_results, wrap_person_rows
from fastrater.ratings.blocks import map_blocks, select_code_dtype

_RATINGS_PER_COMPONENT = 2  # per round and per set of elements that shifts independently; about halves their number
_ROW_INDEX = ":row"  # the sample's column of row indices into the unsharded store

type NullVector = Mapping[str, np.ndarray]  # by column, each element's shift


def add_linking_sample(model_data: ModelData, store: ShardedStore) -> ModelData:
    """Return `model_data` with a linking sample added to its sharded store."""
    shards = get_shards(model_data)
    sample = shards.map_reduce(_sample_first_ratings, len(model_data.layout)).columns
    while True:
        persons = np.searchsorted(store.offsets, sample[_ROW_INDEX], "right") - 1
        columns = {"person": persons.astype(select_code_dtype(store.sizes["person"])), **sample}
        model_data = replace(model_data, metadata=replace(store, sample_columns=columns))
        null_vector: dict[str, np.ndarray] = {}
        for column, shifts in _draw_null_vector_components(model_data):
            null_vector[column] = null_vector.get(column, 0) + shifts
        if not null_vector:
            return model_data

        max_count = _RATINGS_PER_COMPONENT * sum(len(np.unique(shifts)) for shifts in null_vector.values())
        cell_blocks = {
            block.column_name: block for block in get_cell_blocks(model_data.layout) if block.column_name in null_vector
        }
        cell_shifts = {
            column: wrap_person_rows(model_data, block, null_vector.pop(column))
            for column, block in cell_blocks.items()
        }
        additions = shards.map_reduce(_sample_shifted_ratings, null_vector, cell_shifts, max_count).columns
        combined = _concatenate_columns(sample, additions)
        unique_indices = np.unique(combined[_ROW_INDEX], return_index=True)[1]
        if len(unique_indices) == len(sample[_ROW_INDEX]):
            return model_data
        sample = {name: column[unique_indices] for name, column in combined.items()}


def _draw_null_vector_components(model_data: ModelData) -> Iterator[tuple[str, np.ndarray]]:
    """Yield (column, shifts) from the design's null space and from each pair of terms' translation invariances.

    The persons' shifts are left out, since the others determine them.
    """
    layout = model_data.layout
    rng = np.random.default_rng(0)
    null_space = build_null_space(model_data)
    if null_space.find_disconnected_facets():
        null_vector = null_space.sample_null_vectors(1)[0]
        yield from ((name, null_vector[span]) for name, span in null_space.facet_slices.items())
    for first_term, second_term in combinations(layout.terms, 2):
        first = layout.block_by_term[first_term]
        second = layout.block_by_term[second_term]
        if first_term.role != second_term.role or _is_nested_in(first, second) or _is_nested_in(second, first):
            continue
        *subset_labels, subset_count = find_connected_components(model_data, first, second)
        subset_shifts = rng.normal(size=subset_count)
        for block, labels, sign in zip((first, second), subset_labels, (1, -1), strict=True):
            if subset_count > 1 and block.facets != ("person",):
                yield (
                    block.column_name,
                    np.where(labels < 0, rng.normal(size=block.element_count), sign * subset_shifts[labels]),
                )


def _is_nested_in(inner: Block, outer: Block) -> bool:
    """Return whether `inner` is a person-level refinement of `outer`. The initial sample links such a pair."""
    return inner.is_nested_in_persons and set(outer.facets) <= set(inner.facets)


@dataclass(frozen=True)
class _RatingSample:
    """A bottom-k sample: the ratings with the lowest random keys. The merge of two such samples is uniform too."""

    columns: dict[str, np.ndarray]
    random_keys: np.ndarray
    max_count: int
    index_counts: dict[str, int]  # the numbers of rows and of persons' cells, which each shard indexes from 0

    @classmethod
    def from_rows(cls, model_data: ModelData, rows: np.ndarray, max_count: int) -> _RatingSample:
        """Sample at most `max_count` of a shard's `rows`."""
        store = model_data.store
        random_keys = np.random.default_rng(len(store)).random(len(rows), np.float32)
        selected = _select_lowest(random_keys, max_count)
        columns = {name: column[rows[selected]] for name, column in store.columns.items() if name != "person"}
        columns[_ROW_INDEX] = rows[selected]
        index_counts = {block.column_name: block.element_count for block in get_cell_blocks(model_data.layout)}
        index_counts[_ROW_INDEX] = len(store)
        return cls(columns, random_keys[selected], max_count, index_counts)

    def __add__(self, other: _RatingSample) -> _RatingSample:
        reindexed = {name: other.columns[name].astype(np.int64) + count for name, count in self.index_counts.items()}
        columns = _concatenate_columns(self.columns, other.columns | reindexed)
        random_keys = np.concatenate([self.random_keys, other.random_keys])
        selected = _select_lowest(random_keys, self.max_count)
        return _RatingSample(
            {name: column[selected] for name, column in columns.items()},
            random_keys[selected],
            self.max_count,
            reduce_results(self.index_counts, other.index_counts),
        )


def _sample_first_ratings(model_data: ModelData, max_count: int) -> _RatingSample:
    """Sample the first rating of each person and of each person's cell."""
    store = model_data.store
    rows = store.offsets[:-1][store.count_ratings("person") > 0]
    for block in get_cell_blocks(model_data.layout):
        rows = np.union1d(rows, np.unique(store.columns[block.column_name], return_index=True)[1])
    return _RatingSample.from_rows(model_data, rows, max_count)


def _sample_shifted_ratings(
    model_data: ModelData, shared_shifts: NullVector, cell_shifts: NullVector, max_count: int
) -> _RatingSample:
    """Sample the ratings whose location shifts by a different amount from their person's first rating."""
    store = model_data.store
    null_vector = {**shared_shifts, **cell_shifts}

    def sum_shifts(rows: slice | np.ndarray) -> np.ndarray:
        return np.sum([shifts[store.columns[name][rows]] for name, shifts in null_vector.items()], axis=0)

    is_rated = store.count_ratings("person") > 0
    first_shifts = np.zeros(len(is_rated))
    first_shifts[is_rated] = sum_shifts(store.offsets[:-1][is_rated])

    def find_shifted_rows(rows: slice) -> np.ndarray:
        differences = sum_shifts(rows) - first_shifts[store.columns["person"][rows]]
        return rows.start + np.flatnonzero(np.abs(differences) > NULL_VECTOR_TOLERANCE)

    shifted_rows = np.concatenate([np.zeros(0, np.int64), *map_blocks(find_shifted_rows, len(store))])
    return _RatingSample.from_rows(model_data, shifted_rows, max_count)


def _select_lowest(keys: np.ndarray, max_count: int) -> np.ndarray:
    """Return the ascending indices of the `max_count` lowest keys."""
    if len(keys) <= max_count:
        return np.arange(len(keys))
    return np.sort(np.argpartition(keys, max_count)[:max_count])


def _concatenate_columns(left: Mapping[str, np.ndarray], right: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name: np.concatenate([column, right[name]]) for name, column in left.items()}
