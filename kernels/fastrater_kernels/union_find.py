"""Connected components of the bipartite graph whose nodes are two facets' elements, and whose edges are ratings."""

import numpy as np
from numba import int64

from fastrater_kernels.jit import inlined, kernel


@kernel
def union_components(
    left_codes: np.ndarray, right_codes: np.ndarray, first_neighbors: np.ndarray, parents: np.ndarray
) -> int:
    """Merge the components of right elements that share a left element, and return the number of merges.

    `first_neighbors` and `parents` are updated in place, so the edges may be passed in several calls.

    Args:
        left_codes: [edge], usually of the facet with more elements.
        right_codes: [edge].
        first_neighbors: [left element], the first right element that was seen with each; initially -1.
        parents: [right element], a union-find forest whose roots are each component's minimum code.
    """
    merge_count = 0
    for edge in range(len(left_codes)):
        left = left_codes[edge]
        if first_neighbors[left] < 0:
            first_neighbors[left] = right_codes[edge]
            continue
        neighbor_root = _find_root(parents, first_neighbors[left])
        right_root = _find_root(parents, int64(right_codes[edge]))
        if neighbor_root != right_root:
            parents[max(neighbor_root, right_root)] = min(neighbor_root, right_root)
            merge_count += 1
    return merge_count


@inlined
def _find_root(parents: np.ndarray, element: int) -> int:
    """Return the root of the tree that contains `element`, with path halving."""
    while parents[element] != element:
        parents[element] = parents[parents[element]]
        element = parents[element]
    return element
