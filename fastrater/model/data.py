"""A model's terms bound to ratings: the input of every estimator."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from fastrater.errors import InputError
from fastrater.model.design import MAX_CATEGORY_COLUMN, build_kernel_design
from fastrater.model.layout import SCALE_LENGTH_FACET, Block, ElementSet, Layout, compute_cell_keys, get_block_facets
from fastrater.model.parameterization import Parameterization
from fastrater.model.shards import PersonRows, Shards, get_shards
from fastrater.model.specification import FacetTuple
from fastrater.model.terms import Term
from fastrater.ratings import Store
from fastrater.ratings.blocks import find_chunk_boundaries, floor_power_of_two
from fastrater.ratings.limits import check_memory
from fastrater.ratings.store import WEIGHT_COLUMN, StoreMetadata
from fastrater_kernels.design import KernelDesign

MAX_CHUNK_COUNT = 64
_MIN_RATINGS_PER_CHUNK = 16_384
_MIN_ACCUMULATOR_BUDGET = 1 << 22  # entries in all chunks' accumulators that are allowed for any rating count
_MAX_VALUE_COUNT = 2**31 - 1  # the kernels index with int32


@dataclass(frozen=True, eq=False)
class ModelData:
    """The parameter layout of a model, with the ratings that it is fitted to.

    Code that must also run on a cluster reads counts from `metadata`, and evaluates ratings through `shards`.
    """

    layout: Layout
    metadata: StoreMetadata  # the store itself, with a column for each block, unless the ratings are sharded
    anchors: Mapping[Term, np.ndarray] = field(default_factory=dict)  # values [element, slot]; NaN where free
    # On a cluster. Persons and their cells are numbered from 0 in each shard; all other elements are numbered globally.
    shards: Shards[ModelData] | None = None

    @classmethod
    def build(cls, link: str, terms: tuple[Term, ...], store: Store, max_categories: np.ndarray | None) -> ModelData:
        """Build the layout of `terms`, and add a column to the store for each interaction.

        Args:
            max_categories: [item], the highest category. None if all items use the full scale.
        """
        threshold_count = store.sizes["category"] - 1
        sizes = {name: size for name, size in store.sizes.items() if name not in ("category", WEIGHT_COLUMN)}
        sizes[SCALE_LENGTH_FACET] = threshold_count + 1
        columns = dict(store.columns)
        derived_columns = {}
        if max_categories is not None:
            columns[SCALE_LENGTH_FACET] = max_categories[store.columns["item"]]
            derived_columns[MAX_CATEGORY_COLUMN] = columns[SCALE_LENGTH_FACET]

        facet_tuples = list(dict.fromkeys(get_block_facets(term, max_categories is not None) for term in terms))
        observed_keys = {}
        for facets in facet_tuples:
            if len(facets) > 1 or SCALE_LENGTH_FACET in facets:
                keys, cell_codes = factorize_cells([columns[name] for name in facets], [sizes[name] for name in facets])
                observed_keys[facets] = keys
                derived_columns[":".join(facets)] = cell_codes
        if derived_columns:
            store = store.with_columns(derived_columns)

        elements = {facets: ElementSet(_count_categories(store, facets)) for facets in facet_tuples}
        for facets, keys in observed_keys.items():
            # An empty store has no cell, but its counts have one row.
            elements[facets] = ElementSet(elements[facets].category_counts[: len(keys)], keys)
        layout = Layout(link, threshold_count, terms, sizes, max_categories, elements)
        if len(layout) > _MAX_VALUE_COUNT:
            raise InputError(
                f"This model would have {len(layout):,} parameters, and the limit is {_MAX_VALUE_COUNT:,}."
            )
        return cls(layout, store)

    @property
    def is_sharded(self) -> bool:
        """Whether the ratings are on a cluster's workers."""
        return self.shards is not None

    @property
    def store(self) -> Store:
        """The rows of the ratings. A cluster's coordinator has none."""
        if not isinstance(self.metadata, Store):
            raise TypeError("Sharded model data have no local rows. Use `metadata` for counts, or `shards` for a pass.")
        return self.metadata

    def select_rows(self, row_mask: np.ndarray) -> ModelData:
        """Return the same layout with only the ratings that `row_mask` [rating] selects."""
        return ModelData(self.layout, self.store.select_rows(row_mask), self.anchors)

    def check_memory(self, chain_count: int) -> None:
        """Raise InputError if the estimator's arrays exceed the free memory. `chain_count` is 0 without MCMC."""
        value_count = len(self.layout)
        matrix_entry_count = sum(block.element_count * block.width**2 for block in self.layout.blocks)
        if chain_count:
            float_count = (1 + chain_count) * (matrix_entry_count + 8 * value_count)
        else:
            float_count = 6 * matrix_entry_count + 40 * value_count
        check_memory(8 * float_count, f"{value_count:,} parameters", "a simpler model or fewer categories")

    def compute_weight_proportions(self, block: Block) -> np.ndarray:
        """Return each element's proportion of the total weight of the ratings, as [element]."""
        if block.facets and self.metadata.is_weighted:
            totals = np.asarray(get_shards(self).map_reduce(_sum_weights, block.terms[0]))
        else:
            totals = block.elements.category_counts.sum(axis=1)
        return totals / totals.sum()

    def check_identified(self) -> None:
        """Raise InputError if a pooled interaction has one rating per cell, which confounds it with the residual."""
        for term in self.layout.terms:
            if (
                term.is_sd_estimated
                and len(term.facets) > 1
                and self.layout.block_by_term[term].element_count == len(self.metadata)
            ):
                raise InputError(
                    f"Each cell of {':'.join(term.facets)} has one rating, so its {term.role} is confounded with the "
                    "residual. Remove the term from the model."
                )

    @cached_property
    def parameterization(self) -> Parameterization:
        """The constraints and the prior of the layout's parameters, with the anchored ones fixed."""
        return Parameterization(self.layout, self.anchors)

    @cached_property
    def cell_offsets(self) -> dict[Block, np.ndarray]:
        """Each person's first element [person + 1], for the blocks in which a person has several elements."""
        persons = np.arange(self.layout.facet_sizes["person"] + 1)
        return {
            block: np.searchsorted(self.layout.compute_facet_codes(block)["person"], persons)
            for block in get_cell_blocks(self.layout)
        }

    @cached_property
    def design(self) -> KernelDesign:
        """The kernels' view of the layout and the store.

        Each chunk has separate accumulators, so the chunk count is limited to keep those smaller than the ratings.
        """
        accumulator_size = sum(
            block.element_count * block.width**2 for block in self.layout.blocks if not block.is_nested_in_persons
        )
        rating_count = len(self.store)
        memory_limit = max(rating_count, _MIN_ACCUMULATOR_BUDGET) // max(accumulator_size, 1)
        return self.build_chunked_design(min(rating_count // _MIN_RATINGS_PER_CHUNK, memory_limit, MAX_CHUNK_COUNT))

    def build_chunked_design(self, max_chunk_count: int) -> KernelDesign:
        """Return the design with the persons in at most `max_chunk_count` chunks of similar rating counts."""
        store = self.store
        boundaries = find_chunk_boundaries(store.offsets, floor_power_of_two(max_chunk_count), len(store.offsets) - 1)
        columns = {name: (start, store.columns[name].itemsize) for name, start in store.byte_offsets.items()}
        return build_kernel_design(self.layout, self.layout.blocks, store.data, columns, store.offsets, boundaries)


def get_cell_blocks(layout: Layout) -> list[Block]:
    """Return the blocks of interactions with the person facet, in which a person has several elements (cells)."""
    return [block for block in layout.blocks if block.is_nested_in_persons and len(block.facets) > 1]


def factorize_cells(codes: list[np.ndarray], sizes: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Factorize the combinations of several facets' codes.

    Returns:
        The ascending flat keys of the observed combinations [cell], and each rating's index into them [rating].
    """
    keys = compute_cell_keys(codes, sizes)
    if math.prod(sizes) > 4 * len(keys):  # too sparse for a lookup table
        observed_keys, cell_codes = np.unique(keys, return_inverse=True)
        return observed_keys, cell_codes.astype(np.min_scalar_type(len(observed_keys)))
    is_observed = np.zeros(math.prod(sizes), bool)
    is_observed[keys] = True
    observed_keys = np.flatnonzero(is_observed)
    code_table = (np.cumsum(is_observed) - 1).astype(np.min_scalar_type(len(observed_keys)))
    return observed_keys, code_table[keys]


def _count_categories(store: Store, facets: FacetTuple) -> np.ndarray:
    """Return counts [element, category]. An intercept, which has no facets, has one element."""
    if facets:
        return store.count_by_category(":".join(facets))
    return store.count_by_category("person").sum(axis=0, keepdims=True)


def _sum_weights(model_data: ModelData, term: Term) -> np.ndarray | PersonRows:
    """Return one shard's total weight for each element of the term's block."""
    block = model_data.layout.block_by_term[term]
    totals = np.bincount(model_data.store.columns[block.column_name], model_data.store.weights, block.element_count)
    return PersonRows(totals) if block.is_nested_in_persons else totals
