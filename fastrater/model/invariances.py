"""The translation invariances of the likelihood, found from the terms and the design.

For two terms of one role, the ratings define a bipartite graph on their elements. Within each connected component, a
constant can be added to one term's contribution and subtracted from the other's without changing the likelihood.
"""

from dataclasses import dataclass
from itertools import combinations

import numpy as np

from fastrater.model.data import ModelData
from fastrater.model.layout import Block
from fastrater.model.terms import Term
from fastrater_kernels.prior import TranslationSets
from fastrater_kernels.union_find import union_components

_ROWS_PER_BATCH = 1 << 18


@dataclass(frozen=True)
class TranslationInvariance:
    """The sets of two terms' parameters that can be translated together: one set per connected component and slot.

    Attributes:
        parameter_indices: [member], the parameters of both terms, as indices into the flat array.
        signs: [member], the direction in which each parameter is translated.
        free_sets: [member], the index of its set; -1 if it is in none, or if the set contains a fixed parameter.
        subset_count: the number of connected components.
        fixed_sets: [member], the index of its set if that contains a fixed location or slope; otherwise -1.
    """

    terms: tuple[Term, Term]
    parameter_indices: np.ndarray
    signs: np.ndarray
    free_sets: np.ndarray
    subset_count: int
    fixed_sets: np.ndarray


def find_translation_invariances(model_data: ModelData) -> list[TranslationInvariance]:
    """Return an invariance for each pair of terms with the same role, unless the intercept's invariances span it."""
    layout = model_data.layout
    all_indices = np.arange(len(layout))
    invariances = []
    for first, second in combinations(layout.terms, 2):
        if first.role != second.role:
            continue
        *block_labels, subset_count = find_connected_components(
            model_data, layout.block_by_term[first], layout.block_by_term[second]
        )
        intercept = layout.get_intercept_term(first.role)
        if (
            intercept
            and intercept not in (first, second)
            and subset_count == layout.block_by_term[intercept].element_count
        ):
            continue

        term_indices = [layout.get_term_view(term, all_indices) for term in (first, second)]
        slot_count = term_indices[0].shape[1]
        parameter_indices = np.concatenate(term_indices).ravel()
        signs = np.repeat(np.array([first.sign, -second.sign], np.int8), [indices.size for indices in term_indices])
        labels = np.concatenate(block_labels)[:, None]
        sets = np.where(labels < 0, -1, labels * slot_count + np.arange(slot_count)).ravel()
        is_in_fixed_set = np.isin(sets, np.unique(sets[~model_data.parameterization.free_mask[parameter_indices]]))
        free_sets = np.where(is_in_fixed_set, -1, sets)
        fixed_sets = np.where(is_in_fixed_set & (first.role != "thresholds"), sets, -1)
        invariances.append(
            TranslationInvariance((first, second), parameter_indices, signs, free_sets, subset_count, fixed_sets)
        )
    return invariances


def build_translation_sets(invariances: list[TranslationInvariance]) -> TranslationSets:
    """Concatenate the free sets of all invariances in the kernels' compressed sparse row format."""
    set_sizes = [np.zeros(1, np.int64)]
    parameter_indices = [np.zeros(0, np.int64)]
    signs = [np.zeros(0, np.int8)]
    for invariance in invariances:
        excluded_count = np.count_nonzero(invariance.free_sets < 0)
        order = np.argsort(invariance.free_sets, kind="stable")[excluded_count:]
        member_counts = np.bincount(invariance.free_sets[order])
        set_sizes.append(member_counts[member_counts > 0])
        parameter_indices.append(invariance.parameter_indices[order])
        signs.append(invariance.signs[order])
    offsets = np.cumsum(np.concatenate(set_sizes))
    return TranslationSets(offsets, np.concatenate(parameter_indices).astype(np.uint32), np.concatenate(signs))


def find_connected_components(model_data: ModelData, first: Block, second: Block) -> tuple[np.ndarray, np.ndarray, int]:
    """Find the components of the bipartite graph whose edges are the ratings, by union-find over the smaller block.

    Returns:
        The component labels [element] of each block, and the number of components. If there are several, unrated
        elements have the label -1.
    """
    if first.element_count < second.element_count:
        second_labels, first_labels, component_count = find_connected_components(model_data, second, first)
        return first_labels, second_labels, component_count

    neighbors = np.full(first.element_count, -1)  # for each element of `first`, one adjacent element of `second`
    parents = np.arange(second.element_count)
    component_count = int(second.rated_mask.sum())
    columns = model_data.metadata.linking_columns
    for start in range(0, len(columns["person"]), _ROWS_PER_BATCH):
        if component_count == 1:
            break
        rows = slice(start, start + _ROWS_PER_BATCH)
        first_codes = columns[first.column_name][rows].astype(np.uint32)
        second_codes = columns[second.column_name][rows].astype(np.uint32)
        component_count -= union_components(first_codes, second_codes, neighbors, parents)
    if component_count == 1:
        return np.zeros(first.element_count, np.int64), np.zeros(second.element_count, np.int64), 1

    roots = compress_paths(parents)
    second_labels = np.where(second.rated_mask, np.searchsorted(np.unique(roots[second.rated_mask]), roots), -1)
    first_labels = np.where(neighbors >= 0, second_labels[neighbors], -1)
    return first_labels, second_labels, component_count


def compress_paths(parents: np.ndarray) -> np.ndarray:
    """Return the root of each node of a union-find forest, by pointer jumping."""
    while (parents[parents] != parents).any():
        parents = parents[parents]
    return parents
