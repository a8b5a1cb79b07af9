"""The information matrix of the structural values, with the abilities integrated out.

It is a Schur complement: the Gauss-Newton information at the persons' modes, minus c c' / d for each person. Here d is
the ability's posterior precision, and the coupling c is the information between the ability and the structural values.
The first `dense_block_count` blocks share one dense matrix. Each element of a later block has only a diagonal block.

Given the structural values' covariance S instead, the same pass computes c' S c / d^2: the variance that their
uncertainty adds to each ability.
"""

from typing import NamedTuple

import numpy as np
from numba import int64, prange

from fastrater_kernels.design import (
    LOCATION,
    KernelDesign,
    TileWorkspace,
    count_structural_blocks,
    get_accumulator_offset,
    get_worker_tile_workspace,
)
from fastrater_kernels.jit import helper, inlined, parallel_kernel, reduction_helper
from fastrater_kernels.simd import LANE_COUNT, get_lane_indices, load, reduce_add, scatter_add, store, where
from fastrater_kernels.tiles import (
    ALL_ROLE_PAIRS,
    LOCATION_COLUMN_ONLY,
    TileElements,
    accumulate_by_element,
    add_block_information,
    evaluate_weighted_link,
    fill_information,
    gather_tile_parameters,
    get_role_sign,
    load_tile_elements,
)

# If more than 1 in this many couplings is nonzero, a vectorised loop over a full row is faster than indexing.
_FULL_ROW_RATIO = 6


class CurvatureMatrices(NamedTuple):
    """Accumulators for the information (lower triangles, per chunk), or one covariance to read (full `dense`)."""

    included_mask: np.ndarray  # [person]
    dense_block_count: int
    dense: np.ndarray  # [chunk, value, value]
    diagonal_blocks: np.ndarray  # a width x width matrix per element, laid out by `get_accumulator_offset`


class CouplingWorkspace(NamedTuple):
    """Buffers for one person. `run_curvature_pass` takes them with a leading worker axis."""

    coupling: np.ndarray  # [value]: c; reset to 0 after each person
    last_visitor: np.ndarray  # [element]: 1 + the last person who had a rating of the element
    # The person's distinct elements. A block's list starts at element_start + block index, so it has one spare entry.
    visited_elements: np.ndarray
    visited_counts: np.ndarray  # [block]: the lengths of those lists
    dense_indices: np.ndarray  # the indices of the dense values that the person's ratings depend on
    codes: np.ndarray  # [lane]


class PropagatedVariance(NamedTuple):
    """The variance that the structural values' uncertainty adds to each ability."""

    variance: np.ndarray  # [person]: the output. If it is empty, the pass computes the information instead.
    intercept_covariance: np.ndarray  # [dense value]: the covariance with the intercept of the persons' measures


@parallel_kernel
def run_curvature_pass(
    design: KernelDesign,
    values: np.ndarray,
    prior_precision: float,
    matrices: CurvatureMatrices,
    propagated: PropagatedVariance,
    tile_workspaces: TileWorkspace,
    workspaces: CouplingWorkspace,
) -> None:
    """Add the included persons' information to `matrices`, or fill their `propagated.variance` if it is not empty.

    Args:
        values: the structural values, followed by the abilities' modes.
        prior_precision: of the abilities.
    """
    for worker in prange(len(tile_workspaces.link_buffer)):
        _run_worker(design, values, prior_precision, matrices, propagated, tile_workspaces, workspaces, int64(worker))


@helper
def _run_worker(
    design: KernelDesign,
    values: np.ndarray,
    prior_precision: float,
    matrices: CurvatureMatrices,
    propagated: PropagatedVariance,
    tile_workspaces: TileWorkspace,
    workspaces: CouplingWorkspace,
    worker: int,
) -> None:
    """Process each maximal range of included persons in the worker's chunks."""
    tile_workspace = get_worker_tile_workspace(tile_workspaces, worker)
    workspace = CouplingWorkspace(
        workspaces.coupling[worker],
        workspaces.last_visitor[worker],
        workspaces.visited_elements[worker],
        workspaces.visited_counts[worker],
        workspaces.dense_indices[worker],
        workspaces.codes[worker],
    )
    for chunk in range(worker, len(design.chunk_boundaries) - 1, len(tile_workspaces.link_buffer)):
        start = design.chunk_boundaries[chunk]
        chunk_stop = design.chunk_boundaries[chunk + 1]
        for stop in range(start, chunk_stop + 1):
            if stop == chunk_stop or not matrices.included_mask[stop]:
                if start < stop:
                    _process_persons(
                        design,
                        values,
                        prior_precision,
                        matrices,
                        propagated,
                        tile_workspace,
                        workspace,
                        chunk,
                        start,
                        stop,
                    )
                start = stop + 1


@helper
def _process_persons(
    design: KernelDesign,
    values: np.ndarray,
    prior_precision: float,
    matrices: CurvatureMatrices,
    propagated: PropagatedVariance,
    tile_workspace: TileWorkspace,
    workspace: CouplingWorkspace,
    chunk: int,
    person_start: int,
    person_stop: int,
) -> None:
    """Compute and apply c and d for consecutive persons. A tile that spans several of them is evaluated once."""
    is_information_pass = len(propagated.variance) == 0
    dense = matrices.dense[chunk if is_information_pass else 0]
    row_stop = design.person_offsets[person_stop]
    tile_start = design.person_offsets[person_start] - LANE_COUNT
    for person in range(person_start, person_stop):
        precision = prior_precision
        row = design.person_offsets[person]
        person_row_stop = design.person_offsets[person + 1]
        while row < person_row_stop:
            if row == tile_start + LANE_COUNT:
                tile_start = row
                _evaluate_tile(design, values, matrices, is_information_pass, chunk, row, row_stop, tile_workspace)
            segment_stop = min(person_row_stop, tile_start + LANE_COUNT)
            lane = row - tile_start
            location_information = load(tile_workspace.information, (LOCATION, LOCATION, lane))
            precision += reduce_add(where(get_lane_indices() < segment_stop - row, location_information, 0))
            for block_index in range(count_structural_blocks(design)):
                elements = load_tile_elements(design.data, design.blocks[block_index], row, segment_stop)
                _add_coupling(design, block_index, elements, person, tile_workspace.information, lane, workspace)
            row = segment_stop

        variance = 1 / precision
        added_variance = _apply_diagonal_coupling(design, matrices, workspace, chunk, variance, is_information_pass)
        added_variance += _apply_dense_coupling(
            design, matrices.dense_block_count, dense, propagated, workspace, variance
        )
        if not is_information_pass:
            propagated.variance[person] = added_variance


@inlined
def _evaluate_tile(
    design: KernelDesign,
    values: np.ndarray,
    matrices: CurvatureMatrices,
    is_information_pass: bool,
    chunk: int,
    row: int,
    row_stop: int,
    workspace: TileWorkspace,
) -> None:
    """Fill `workspace.information` for the tile at `row`. In an information pass, also add it to `matrices`."""
    tile = gather_tile_parameters(design, values, len(design.blocks), row, workspace.link_buffer)
    derivatives = evaluate_weighted_link(design.link, tile, tile.location, workspace.link_buffer, True)
    extent = ALL_ROLE_PAIRS if is_information_pass else LOCATION_COLUMN_ONLY
    fill_information(design.link, tile, derivatives, extent, workspace)
    for block_index in range(count_structural_blocks(design) if is_information_pass else 0):
        block = design.blocks[block_index]
        offset = get_accumulator_offset(design, block_index, chunk, True)
        stride = block["width"] ** 2
        elements = load_tile_elements(design.data, block, row, row_stop)
        add_block_information(design, block_index, elements, workspace, matrices.diagonal_blocks, offset, stride)
        if block_index < matrices.dense_block_count:
            _add_cross_information(design, block_index, elements, row, row_stop, workspace, matrices.dense[chunk])


@helper
def _add_cross_information(
    design: KernelDesign,
    block_index: int,
    elements: TileElements,
    row: int,
    row_stop: int,
    workspace: TileWorkspace,
    dense: np.ndarray,
) -> None:
    """Add a tile's information between this block and each earlier one to `dense` [value, value]."""
    block = design.blocks[block_index]
    for earlier_index in range(block_index):
        earlier_block = design.blocks[earlier_index]
        earlier_elements = load_tile_elements(design.data, earlier_block, row, row_stop)
        offsets = elements.codes * (block["width"] * len(dense)) + earlier_elements.codes * earlier_block["width"]
        for slot in range(block["width"]):
            for earlier_slot in range(earlier_block["width"]):
                role = design.roles[block_index, slot]
                earlier_role = design.roles[earlier_index, earlier_slot]
                sign = get_role_sign(block, role) * get_role_sign(earlier_block, earlier_role)
                information = load(workspace.information, (max(role, earlier_role), min(role, earlier_role))) * sign
                base_index = (block["start"] + slot, earlier_block["start"] + earlier_slot)
                scatter_add(dense, base_index, offsets, information, elements.rating_count)


@inlined
def _add_coupling(
    design: KernelDesign,
    block_index: int,
    elements: TileElements,
    person: int,
    information: np.ndarray,
    first_lane: int,
    workspace: CouplingWorkspace,
) -> None:
    """Add the person's ratings in a tile, from `first_lane` on, to one block's part of c, and list their elements."""
    block = design.blocks[block_index]
    for slot in range(block["width"]):
        role = design.roles[block_index, slot]
        coupling = load(information, (role, LOCATION, first_lane)) * get_role_sign(block, role)
        accumulate_by_element(workspace.coupling, block["start"] + slot, block["width"], elements, coupling)

    store(workspace.codes, 0, elements.codes)
    visited_elements = workspace.visited_elements[block["element_start"] + block_index :]
    last_visitor = workspace.last_visitor[block["element_start"] :]
    visited_count = workspace.visited_counts[block_index]
    for lane in range(1 if elements.min_code == elements.max_code else elements.rating_count):
        element = np.uint32(workspace.codes[lane])
        visited_elements[visited_count] = element  # a branch-free append: a duplicate is overwritten
        visited_count += last_visitor[element] != person + 1
        last_visitor[element] = person + 1
    workspace.visited_counts[block_index] = visited_count


@helper
def _apply_diagonal_coupling(
    design: KernelDesign,
    matrices: CurvatureMatrices,
    workspace: CouplingWorkspace,
    chunk: int,
    ability_variance: float,
    is_information_pass: bool,
) -> float:
    """Subtract c c' / d from the non-dense elements' diagonal blocks, or return their c' S c / d^2. Reset their c.

    `ability_variance` is 1 / d.
    """
    quadratic_form = 0.0
    for block_index in range(matrices.dense_block_count, count_structural_blocks(design)):
        block = design.blocks[block_index]
        width = block["width"]
        visited_elements = workspace.visited_elements[block["element_start"] + block_index :]
        if is_information_pass:
            matrix_start = get_accumulator_offset(design, block_index, chunk, True)
        else:
            matrix_start = block["matrix_start"]
        diagonal_blocks = matrices.diagonal_blocks[matrix_start:]
        coupling = workspace.coupling[block["start"] :]
        for visit in range(workspace.visited_counts[block_index]):
            offset = np.uint64(visited_elements[visit] * width)
            for slot in range(width - 1, -1, -1):
                value_index = offset + np.uint64(slot)
                scaled_coupling = coupling[value_index] * ability_variance
                for column in range(slot + 1):
                    entry_index = value_index * np.uint64(width) + np.uint64(column)
                    product = scaled_coupling * coupling[offset + np.uint64(column)]
                    if is_information_pass:
                        diagonal_blocks[entry_index] -= product
                    else:
                        quadratic_form += diagonal_blocks[entry_index] * product * (1 if column == slot else 2)
                coupling[value_index] = 0
        workspace.visited_counts[block_index] = 0
    return quadratic_form * ability_variance


@helper
def _apply_dense_coupling(
    design: KernelDesign,
    dense_block_count: int,
    dense: np.ndarray,
    propagated: PropagatedVariance,
    workspace: CouplingWorkspace,
    ability_variance: float,
) -> float:
    """Subtract c c' / d from `dense`, or return c' S c / d^2 - 2 c' intercept_covariance / d. Reset the dense c."""
    coupling = workspace.coupling
    nonzero_count = 0
    for block_index in range(dense_block_count):
        block = design.blocks[block_index]
        for visit in range(workspace.visited_counts[block_index]):
            element = workspace.visited_elements[block["element_start"] + block_index + visit]
            for slot in range(block["width"]):
                workspace.dense_indices[nonzero_count] = block["start"] + element * block["width"] + slot
                nonzero_count += 1
        workspace.visited_counts[block_index] = 0
    nonzero_indices = workspace.dense_indices[:nonzero_count]
    use_full_rows = _FULL_ROW_RATIO * nonzero_count > len(dense)

    added_variance = 0.0
    for index in nonzero_indices:
        row = dense[index]
        scaled_coupling = coupling[index] * ability_variance
        if len(propagated.variance):
            row_product = _multiply_row(row, coupling, nonzero_indices, use_full_rows)
            added_variance += scaled_coupling * (
                ability_variance * row_product - 2 * propagated.intercept_covariance[index]
            )
        elif use_full_rows:
            for column in range(min(index // 8 * 8 + 8, len(row))):  # the lower triangle, in whole vectors
                row[column] -= scaled_coupling * coupling[column]
        else:
            for column in nonzero_indices:
                row[np.uint64(column)] -= scaled_coupling * coupling[np.uint64(column)]
    for index in nonzero_indices:
        coupling[index] = 0
    return added_variance


@reduction_helper
def _multiply_row(row: np.ndarray, coupling: np.ndarray, nonzero_indices: np.ndarray, use_full_row: bool) -> float:
    """Return row @ coupling, where `coupling` is 0 outside `nonzero_indices`."""
    total = 0.0
    if use_full_row:
        for column in range(len(row)):
            total += row[column] * coupling[column]
    else:
        for column in nonzero_indices:
            total += row[np.uint64(column)] * coupling[np.uint64(column)]
    return total
