"""Model data for sharded ratings.

Each shard builds its own layout. The coordinator merges those into a global layout, and the shards adopt its element
numbering. Only persons and their cells keep shard-local indices.
"""

from dataclasses import dataclass, replace

import numpy as np

from fastrater.cluster.linking_sample import add_linking_sample
from fastrater.model.data import ModelData, get_cell_blocks
from fastrater.model.layout import ElementSet, Layout, compute_cell_keys
from fastrater.model.shards import PersonRows, ShardedStore
from fastrater.model.terms import Term
from fastrater.ratings.blocks import gather_values, select_code_dtype


def build_sharded_model_data(
    link: str, terms: tuple[Term, ...], store: ShardedStore, max_categories: np.ndarray | None
) -> ModelData:
    """Build the model data on every shard, and return the coordinator's, which has the global layout.

    Args:
        max_categories: [item], the highest category. None if all items use the full scale.
    """
    shards = store.shards.map(lambda shard_store: ModelData.build(link, terms, shard_store, max_categories))
    person_count = store.sizes["person"]
    person_indices = PersonRows(np.arange(person_count, dtype=select_code_dtype(person_count)))
    layout = shards.map_reduce(_convert_to_global_layout, person_indices, person_count).layout
    layout = replace(layout, elements={**layout.elements, ("person",): ElementSet(store.count_by_category("person"))})
    shards = shards.map(_adopt_global_layout, drop_person_elements(layout))
    return add_linking_sample(ModelData(layout, store, shards=shards), store)


def drop_person_elements(layout: Layout) -> Layout:
    """Return the layout without persons and their cells, which is small enough to broadcast."""
    emptied = {
        facets: ElementSet(elements.category_counts[:0])
        for facets, elements in layout.elements.items()
        if "person" in facets
    }
    return replace(layout, elements={**layout.elements, **emptied})


@dataclass(frozen=True)
class _PartialLayout:
    """The merged layout of consecutive shards. It omits the persons' counts, which the coordinator already has."""

    layout: Layout

    def __add__(self, other: _PartialLayout) -> _PartialLayout:
        merged_elements = {
            facets: _merge_elements(elements, other.layout.elements[facets])
            for facets, elements in self.layout.elements.items()
        }
        return _PartialLayout(replace(self.layout, elements=merged_elements))


def _convert_to_global_layout(model_data: ModelData, person_indices: np.ndarray, person_count: int) -> _PartialLayout:
    """Return a shard's layout with its persons' cells keyed by the global `person_indices`."""
    layout = model_data.layout
    sizes = {**layout.facet_sizes, "person": person_count}
    elements = dict(drop_person_elements(layout).elements)
    for block in get_cell_blocks(layout):
        person_codes, *other_codes = layout.compute_facet_codes(block).values()
        keys = compute_cell_keys([person_indices[person_codes], *other_codes], [sizes[name] for name in block.facets])
        elements[block.facets] = ElementSet(block.elements.category_counts, keys)
    return _PartialLayout(replace(layout, facet_sizes=sizes, elements=elements))


def _merge_elements(left: ElementSet, right: ElementSet) -> ElementSet:
    """Return the union of two shards' elements, with their counts added."""
    if left.cell_keys is None or right.cell_keys is None:
        return ElementSet(left.category_counts + right.category_counts)
    # The fast path for disjoint key ranges covers the persons' cells, which are numerous.
    if not len(left.cell_keys) or not len(right.cell_keys) or left.cell_keys[-1] < right.cell_keys[0]:
        return ElementSet(
            np.concatenate([left.category_counts, right.category_counts]),
            np.concatenate([left.cell_keys, right.cell_keys]),
        )
    keys = np.union1d(left.cell_keys, right.cell_keys)
    counts = np.zeros((len(keys), left.category_counts.shape[1]), left.category_counts.dtype)
    counts[np.searchsorted(keys, left.cell_keys)] = left.category_counts
    counts[np.searchsorted(keys, right.cell_keys)] += right.category_counts
    return ElementSet(counts, keys)


def _adopt_global_layout(model_data: ModelData, global_layout: Layout) -> ModelData:
    """Recode a shard's interaction columns, which index only the cells that occur in that shard, to global indices."""
    layout = model_data.layout
    store = model_data.store
    recoded_columns = {}
    for block in layout.blocks:
        local_keys = block.elements.cell_keys
        global_keys = global_layout.elements[block.facets].cell_keys
        if local_keys is not None and global_keys is not None:
            global_indices = np.searchsorted(global_keys, local_keys).astype(select_code_dtype(len(global_keys)))
            recoded_columns[block.column_name] = gather_values(global_indices, store.columns[block.column_name])
    if recoded_columns:
        store = store.with_columns(recoded_columns)
    person_elements = {facets: elements for facets, elements in layout.elements.items() if "person" in facets}
    return ModelData(replace(layout, elements={**global_layout.elements, **person_elements}), store)
