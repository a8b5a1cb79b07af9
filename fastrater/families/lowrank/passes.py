"""Parallel passes of the predictors' kernels over the ratings, and the padded float32 tables that they operate on.

Persons are split into chunks that do not depend on the thread count, so neither does any result.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from fastrater.model.data import ModelData
from fastrater.model.design import allocate_aligned_zeros
from fastrater.parallel import map_threads
from fastrater.ratings.blocks import find_chunk_boundaries, floor_power_of_two, split_range
from fastrater.ratings.store import Store, StoreMetadata
from fastrater_kernels.links.buffer import LINK_BUFFER_ROW_COUNT, THRESHOLD
from fastrater_kernels.lowrank.buffer import (
    PREFETCH_DISTANCE,
    VALUE_ROW_COUNT,
    VECTOR_COUNT,
    PersonBuffer,
    RatingArrays,
)
from fastrater_kernels.simd import LANE_COUNT

type ChunkFunction = Callable[[np.ndarray, PersonBuffer], Sequence[np.ndarray] | None]

ROWS_PER_TASK = 1 << 12

_MAX_CHUNK_COUNT = 32
_MIN_RATINGS_PER_CHUNK = 100_000
_MIN_RATINGS_PER_ELEMENT = 40  # in a chunk, so that allocating and reducing its per-element sums is cheap


@dataclass(frozen=True, eq=False)
class ChunkedRatings:
    """A store as the predictors' kernels read it, with the choice of link.

    The elements of all facets other than person are numbered in one sequence. The first of those facets has the
    factors, and its elements are called items whatever its name.
    """

    store: StoreMetadata  # on a cluster's coordinator it has no rows, and no pass can run
    facets: Sequence[str]  # other than person
    max_categories: np.ndarray | None = None  # [item]; None if every item has the full scale
    normal_link: bool = False  # normal errors on the scores, instead of the adjacent-category link

    @classmethod
    def from_model_data(cls, model_data: ModelData, facets: Sequence[str], normal_link: bool) -> ChunkedRatings:
        """Wrap the store of `model_data`."""
        return cls(model_data.metadata, facets, model_data.layout.item_max_categories, normal_link)

    @property
    def all_facets(self) -> list[str]:
        """The names of all facets, with person first."""
        return ["person", *self.facets]

    @cached_property
    def element_slices(self) -> list[slice]:
        """Each facet's range in the numbering of elements."""
        offsets = np.cumsum([0, *(self.store.sizes[facet] for facet in self.facets)]).tolist()
        return [slice(start, stop) for start, stop in pairwise(offsets)]

    @property
    def person_count(self) -> int:
        """The number of persons."""
        return self.store.sizes["person"]

    @property
    def item_count(self) -> int:
        """The number of items."""
        return self.element_slices[0].stop

    @property
    def element_count(self) -> int:
        """The number of elements of all facets other than person."""
        return self.element_slices[-1].stop

    @cached_property
    def ratings_per_person(self) -> np.ndarray:
        """Each person's number of ratings."""
        return self.store.count_ratings("person")

    @property
    def ratings_per_item(self) -> np.ndarray:
        """Each item's number of ratings."""
        return self.store.count_ratings(self.facets[0])

    @property
    def ratings_per_category(self) -> np.ndarray:
        """Each category's number of ratings."""
        return self.store.count_by_category(self.facets[0]).sum(axis=0)

    @cached_property
    def arrays(self) -> RatingArrays:
        """The kernels' view of the store."""
        store = self.store
        assert isinstance(store, Store)
        facet_columns = [
            (store.byte_offsets[facet], store.columns[facet].itemsize, elements.start)
            for facet, elements in zip(self.facets, self.element_slices, strict=True)
        ]
        return RatingArrays(
            data=store.data,
            offsets=store.offsets.astype(np.int64),
            facet_columns=np.array(facet_columns),
            category_column=store.byte_offsets["category"],
            max_categories=np.array(() if self.max_categories is None else self.max_categories, np.float32),
            normal_link=self.normal_link,
        )

    @cached_property
    def chunks(self) -> list[np.ndarray]:
        """The chunks of all persons."""
        return self.split_into_chunks(np.arange(self.person_count))

    def split_into_chunks(self, persons: np.ndarray) -> list[np.ndarray]:
        """Split the indices `persons` into consecutive chunks with about equal numbers of ratings."""
        if not len(persons):
            return [persons]
        cumulative_counts = np.cumsum(self.ratings_per_person[persons])
        rating_count = cumulative_counts[-1]
        max_count = min(
            rating_count // _MIN_RATINGS_PER_CHUNK,
            max(rating_count // (_MIN_RATINGS_PER_ELEMENT * self.element_count), 2),
            _MAX_CHUNK_COUNT,
        )
        boundaries = find_chunk_boundaries(cumulative_counts, floor_power_of_two(max_count), len(persons))
        return np.split(persons, boundaries[1:-1])

    def run_pass(
        self,
        process_chunk: ChunkFunction,
        chunks: list[np.ndarray] | None = None,
        *,
        width: int = 0,
        link_parameters: np.ndarray | None = None,
    ) -> Sequence[np.ndarray]:
        """Call `process_chunk(persons, buffer)` on each chunk in parallel, and return the sum of its results.

        The results are added array by array, in chunk order.

        Args:
            chunks: arrays of person indices. The default is all persons.
            width: the length of the buffer's vectors, for a kernel that uses them.
            link_parameters: the thresholds or the log residual variance, for a kernel that evaluates the link.
        """
        chunks = self.chunks if chunks is None else chunks
        results: dict[int, Sequence[np.ndarray]] = {}
        next_index = 1
        lock = threading.Lock()

        def run_chunk(index: int) -> None:
            nonlocal next_index
            persons = chunks[index]
            result = process_chunk(persons, self._allocate_buffer(persons, width, link_parameters)) or ()
            with lock:  # reduce each result as early as the order allows, so that later chunks reuse its memory
                results[index] = result
                while 0 in results and next_index in results:
                    for sums, chunk_sums in zip(results[0], results.pop(next_index), strict=True):
                        sums += chunk_sums
                    next_index += 1

        map_threads(run_chunk, range(len(chunks)))
        return results[0]

    def _allocate_buffer(self, persons: np.ndarray, width: int, link_parameters: np.ndarray | None) -> PersonBuffer:
        capacity = round_up_to_lanes(self.ratings_per_person[persons].max(initial=0) + PREFETCH_DISTANCE)
        buffer = PersonBuffer(
            codes=allocate_aligned_zeros((len(self.facets), capacity), np.int32),
            values=allocate_float32(VALUE_ROW_COUNT, capacity),
            vectors=allocate_float32(VECTOR_COUNT, width),
            link_buffer=allocate_float32(
                LINK_BUFFER_ROW_COUNT, 1 if link_parameters is None else len(link_parameters), LANE_COUNT
            ),
        )
        if link_parameters is not None:
            link_inputs = np.exp(-link_parameters) if self.normal_link else link_parameters
            buffer.link_buffer[THRESHOLD] = link_inputs[:, None]
        return buffer


def round_up_to_lanes(count: int) -> int:
    """Return the smallest multiple of LANE_COUNT that is at least `count`."""
    return -(-int(count) // LANE_COUNT) * LANE_COUNT


def allocate_float32(*shape: int) -> np.ndarray:
    """Return an aligned float32 array of zeros."""
    return allocate_aligned_zeros(shape, np.float32)


def pad_rows(table: np.ndarray, copy: bool = True) -> np.ndarray:
    """Return `table` as float32, with each row padded with zeros to a multiple of LANE_COUNT.

    If `copy` is false, a table that already has that layout is returned as it is.
    """
    row_count, width = table.shape
    if not copy and width % LANE_COUNT == 0:
        return np.ascontiguousarray(table, np.float32)
    padded = allocate_float32(row_count, round_up_to_lanes(width))
    padded[:, :width] = table
    return padded


def multiply_rows(
    rows: np.ndarray, matrix: np.ndarray, out: np.ndarray, indices: np.ndarray | None = None
) -> np.ndarray:
    """Set out = rows @ matrix in parallel, for all rows or those at `indices`, and return `out`. It may be `rows`."""

    def multiply_block(block: slice) -> None:
        if indices is None or len(indices) == len(rows):
            np.dot(rows[block].copy() if out is rows else rows[block], matrix, out=out[block])
        else:
            out[indices[block]] = np.dot(rows.take(indices[block], axis=0), matrix)

    map_threads(multiply_block, split_range(len(rows if indices is None else indices), ROWS_PER_TASK))
    return out
