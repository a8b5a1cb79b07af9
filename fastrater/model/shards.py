"""Map-reduce over shards of persons, with one interface for a single process and for a cluster.

Each shard has a state: its store, or an object derived from that. An operation calls a function on every state, with
arguments that are broadcast unless they hold per-person rows. The results are reduced in person order.
`ShardedStore` is the coordinator's handle on ratings whose rows are in shards.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastrater.model.layout import Block, Layout
from fastrater.model.terms import Term
from fastrater.ratings import Store
from fastrater.ratings.store import WEIGHT_COLUMN, StoreMetadata

if TYPE_CHECKING:
    from fastrater.model.data import ModelData


@dataclass(frozen=True, eq=False)
class PersonRows:
    """An array whose rows belong to persons, in person order.

    As an argument of a shard operation, or a value of a dict that is one, each shard receives only its persons' rows.
    As a result, the shards' rows are concatenated.
    """

    rows: np.ndarray
    offsets: np.ndarray | None = None  # [person + 1], each person's first row; None for one row per person

    def select_persons(self, persons: slice) -> np.ndarray:
        """Return a view of the rows of a contiguous range of persons."""
        if self.offsets is None:
            return self.rows[persons]
        return self.rows[self.offsets[persons.start] : self.offsets[persons.stop]]

    def __array__(self, *_: object, **__: object) -> np.ndarray:
        return self.rows

    def __add__(self, other: PersonRows) -> PersonRows:
        return PersonRows(np.concatenate([self.rows, other.rows]))


class Shards[State](ABC):
    """One state per shard. Every method calls `function(state, *arguments)` on each of them."""

    @abstractmethod
    def map[Result](self, function: Callable[..., Result], *arguments: Any) -> Shards[Result]:
        """Return new shards whose states are the function's results."""

    @abstractmethod
    def map_reduce[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Return the reduced results of a function that does not mutate the state."""

    @abstractmethod
    def update_reduce[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Return the reduced results of a function that mutates the state.

        A cluster copies the state first, except for the large immutable objects that it lists in `constants`.
        """

    @abstractmethod
    def update(self, function: Callable[..., object], *arguments: Any) -> None:
        """Mutate the state and discard the results. The call may be deferred until the next operation."""


@dataclass(frozen=True, eq=False)
class LocalShards[State](Shards[State]):
    """A single shard that holds all persons, in this process."""

    state: State

    def map[Result](self, function: Callable[..., Result], *arguments: Any) -> LocalShards[Result]:
        return LocalShards(self.map_reduce(function, *arguments))

    def map_reduce[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        return function(self.state, *(slice_argument(argument, None) for argument in arguments))

    def update_reduce[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        return self.map_reduce(function, *arguments)

    def update(self, function: Callable[..., object], *arguments: Any) -> None:
        self.map_reduce(function, *arguments)


def get_shards(model_data: ModelData) -> Shards[ModelData]:
    """Return the shards of the model data: those on the workers, or else a single local one."""
    return LocalShards(model_data) if model_data.shards is None else model_data.shards


def wrap_person_rows(model_data: ModelData, block: Block, rows: np.ndarray) -> PersonRows:
    """Mark `rows` [element, ...] of a block that is nested in persons for distribution to the shards."""
    return PersonRows(rows, model_data.cell_offsets.get(block) if model_data.is_sharded else None)


def split_by_person(
    model_data: ModelData, flat: np.ndarray, has_matrices: bool = False
) -> tuple[np.ndarray, dict[Term, PersonRows]]:
    """Split a flat array into the prefix that all shards share and the blocks that are nested in persons.

    Args:
        flat: laid out like the values. It may end after any block.
        has_matrices: whether each element has a width x width matrix instead of `width` values.

    Returns:
        The shared prefix, and each nested block's rows, keyed by the block's first term.
    """
    blocks = model_data.layout.blocks
    widths = [block.width**2 if has_matrices else block.width for block in blocks]
    block_ends = np.cumsum([block.element_count * width for block, width in zip(blocks, widths, strict=True)])
    person_values = {
        block.terms[0]: wrap_person_rows(model_data, block, values.reshape(-1, width))
        for block, width, values in zip(blocks, widths, np.split(flat, block_ends), strict=False)
        if block.is_nested_in_persons
    }
    shared_length = len(flat) - sum(values.rows.size for values in person_values.values())
    return flat[:shared_length], person_values


def concatenate_parts(
    layout: Layout, shared: np.ndarray, person_values: Mapping[Term, np.ndarray | PersonRows]
) -> np.ndarray:
    """Concatenate a shared prefix and the nested blocks' rows into one flat array in the order of `layout`.

    Blocks are sorted by size, so a shard's order of nested blocks can differ from the coordinator's.
    """
    nested_values = [
        np.asarray(person_values[block.terms[0]]).ravel() for block in layout.blocks if block.is_nested_in_persons
    ]
    return np.concatenate([shared, *nested_values])


def has_person_rows(argument: object) -> bool:
    """Return whether an argument differs between shards."""
    values = argument.values() if isinstance(argument, dict) else [argument]
    return any(isinstance(value, PersonRows) and len(value.rows) for value in values)


def slice_argument(argument: Any, persons: slice | None) -> Any:
    """Return an argument as the shard that holds `persons` receives it. None selects all persons."""
    if isinstance(argument, dict):
        return {key: slice_argument(value, persons) for key, value in argument.items()}
    if isinstance(argument, PersonRows):
        return argument.rows if persons is None else argument.select_persons(persons)
    return argument


def reduce_results(left: Any, right: Any) -> Any:
    """Add the results of two consecutive shards, recursing into dicts, lists and tuples. Neither is mutated."""
    if isinstance(left, dict):
        return {key: reduce_results(value, right[key]) for key, value in left.items()}
    if isinstance(left, list | tuple):
        make_sequence = getattr(left, "_make", type(left))  # a named tuple keeps its type
        return make_sequence(map(reduce_results, left, right, strict=False))
    return left + right


class _StoreCounts(NamedTuple):
    person_counts: PersonRows  # [person, category]
    facet_counts: dict[str, np.ndarray]  # [element, category], for each other facet
    empty_columns: dict[str, np.ndarray]  # they carry the columns' names and dtypes
    duplicate_count: int


@dataclass(frozen=True, eq=False)
class ShardedStore(StoreMetadata):
    """The metadata of ratings whose rows are in shards. Its size grows with the elements, not with the ratings."""

    shards: Shards[Store]
    count_tables: Mapping[str, np.ndarray]  # [element, category], by facet
    offsets: np.ndarray
    sizes: dict[str, int]
    duplicate_count: int
    sample_columns: Mapping[str, np.ndarray]  # without rows until the model data are built

    @classmethod
    def from_shards(cls, shards: Shards[Store], sizes: dict[str, int]) -> ShardedStore:
        """Collect the counts of all shards. `sizes` is the number of codes of each column, over all shards."""
        counts = shards.map_reduce(_count_ratings)
        count_tables = {"person": counts.person_counts.rows, **counts.facet_counts}
        offsets = np.append(0, count_tables["person"].sum(axis=1).cumsum())
        return cls(shards, count_tables, offsets, sizes, counts.duplicate_count, counts.empty_columns)

    @property
    def is_weighted(self) -> bool:
        return WEIGHT_COLUMN in self.sample_columns

    @property
    def linking_columns(self) -> Mapping[str, np.ndarray]:
        return self.sample_columns

    def count_by_category(self, name: str) -> np.ndarray:
        return self.count_tables[name]


def _count_ratings(store: Store) -> _StoreCounts:
    facets = [name for name in store.columns if name not in ("person", "category", WEIGHT_COLUMN)]
    return _StoreCounts(
        PersonRows(store.count_by_category("person")),
        {name: store.count_by_category(name) for name in facets},
        {name: column[:0] for name, column in store.columns.items()},
        store.duplicate_count,
    )
