"""The log-likelihood given all values, abilities included: its derivatives summed by element, and its pointwise terms.

The sums of one element are its log-likelihood, its gradient [slot], and optionally the lower triangle of its
Gauss-Newton information [slot, slot].
"""

import numpy as np
from numba import int64, prange

from fastrater_kernels.design import KernelDesign, TileWorkspace, get_worker_tile_workspace
from fastrater_kernels.jit import helper, inlined, kernel, parallel_kernel
from fastrater_kernels.simd import LANE_COUNT, get_lane_indices, reduce_add, splat, store, where
from fastrater_kernels.tiles import (
    ALL_ROLE_PAIRS,
    LOCATION_ENTRY_ONLY,
    accumulate_by_element,
    accumulate_pair_by_element,
    add_block_gradient,
    add_block_information,
    add_gradient,
    clear_gradient,
    evaluate_weighted_link,
    fill_information,
    finalize_gradient,
    gather_tile_parameters,
    load_tile_elements,
)

ALL_RATINGS = -1  # as a block index: compute only the chunk's total log-likelihood, in sums[chunk]


@inlined
def count_sums_per_element(width: int, with_information: bool) -> int:
    """Return the stride between the sums of consecutive elements."""
    return 1 + width + (width * width if with_information else 0)


@helper
def accumulate_derivatives(
    design: KernelDesign,
    values: np.ndarray,
    block_index: int,
    with_information: bool,
    chunk: int,
    workspace: TileWorkspace,
    sums: np.ndarray,
) -> None:
    """Add one chunk's ratings to the sums of a block's elements.

    Args:
        workspace: one worker's.
        sums: [chunk, element, sum], flat. The caller resets them to 0. A block that is nested in persons has no chunk
            axis, since no two chunks share an element.
    """
    block = design.blocks[block_index]
    link = design.link
    with_step_gradients = block_index != ALL_RATINGS and (block["has_slope"] != 0 or block["has_thresholds"] != 0)
    stride = count_sums_per_element(block["width"], with_information)
    offset = 0 if block["is_nested_in_persons"] else chunk * block["element_count"] * stride
    row_start = design.person_offsets[design.chunk_boundaries[chunk]]
    row_stop = design.person_offsets[design.chunk_boundaries[chunk + 1]]
    log_likelihood = 0.0
    for row in range(row_start, row_stop, LANE_COUNT):
        tile = gather_tile_parameters(design, values, len(design.blocks), row, workspace.link_buffer)
        derivatives = evaluate_weighted_link(link, tile, tile.location, workspace.link_buffer, with_step_gradients)
        if block_index == ALL_RATINGS:
            active_mask = get_lane_indices() < min(row_stop - row, LANE_COUNT)
            log_likelihood += reduce_add(where(active_mask, derivatives.log_likelihood, 0))
            continue

        elements = load_tile_elements(design.data, block, row, row_stop)
        if with_step_gradients:
            clear_gradient(workspace)
            add_gradient(tile, tile.location, derivatives.score, splat(1), workspace)
            finalize_gradient(link, tile, workspace)
            accumulate_by_element(sums, offset, stride, elements, derivatives.log_likelihood)
            add_block_gradient(design, block_index, elements, workspace, sums, offset + 1, stride)
        else:
            gradient = tile.slope * derivatives.score * block["sign"]
            accumulate_pair_by_element(sums, offset, stride, elements, derivatives.log_likelihood, gradient)
        if with_information:
            extent = ALL_ROLE_PAIRS if with_step_gradients else LOCATION_ENTRY_ONLY
            fill_information(link, tile, derivatives, extent, workspace)
            add_block_information(design, block_index, elements, workspace, sums, offset + 1 + block["width"], stride)
    if block_index == ALL_RATINGS:
        sums[chunk] = log_likelihood


@parallel_kernel
def run_element_sums_pass(
    design: KernelDesign,
    values: np.ndarray,
    block_index: int,
    with_information: bool,
    workspaces: TileWorkspace,
    sums: np.ndarray,
) -> None:
    """Run `accumulate_derivatives` on all chunks in parallel. `workspaces` has a leading worker axis."""
    for worker in prange(len(workspaces.link_buffer)):
        _run_worker(design, values, block_index, with_information, workspaces, sums, int64(worker))


@kernel
def fill_pointwise_log_likelihood(
    design: KernelDesign, draws: np.ndarray, row_start: int, link_buffer: np.ndarray, log_likelihood: np.ndarray
) -> None:
    """Fill log_likelihood[draw, row - row_start] from draws[draw, value]. Its rows must hold whole tiles."""
    for draw in range(len(draws)):
        for offset in range(0, log_likelihood.shape[1], LANE_COUNT):
            tile = gather_tile_parameters(design, draws[draw], len(design.blocks), row_start + offset, link_buffer)
            derivatives = evaluate_weighted_link(design.link, tile, tile.location, link_buffer, False)
            store(log_likelihood, (draw, offset), derivatives.log_likelihood)


@helper
def _run_worker(
    design: KernelDesign,
    values: np.ndarray,
    block_index: int,
    with_information: bool,
    workspaces: TileWorkspace,
    sums: np.ndarray,
    worker: int,
) -> None:
    workspace = get_worker_tile_workspace(workspaces, worker)
    for chunk in range(worker, len(design.chunk_boundaries) - 1, len(workspaces.link_buffer)):
        accumulate_derivatives(design, values, block_index, with_information, chunk, workspace, sums)
