"""Operations on a tile: 32 consecutive ratings, one per SIMD lane.

A pass over the ratings takes each tile through four stages:

1. `gather_tile_parameters` sums the blocks' values into each rating's location, slope and thresholds.
2. `evaluate_weighted_link` returns the log-likelihood, with its derivatives with respect to the step logits z.
3. `add_gradient` and `fill_information` apply the chain rule, giving derivatives with respect to each role.
4. `add_block_gradient` and `add_block_information` sum those by element.

As z_k = slope * (location - threshold_k), the chain rule uses dz_k / d location = slope, dz_k / d log(slope) = z_k, and
dz_k / d threshold_k = -slope.
"""

from typing import NamedTuple

import numpy as np

from fastrater_kernels.design import FIRST_THRESHOLD, LOCATION, SLOPE, KernelDesign, TileWorkspace, load_codes
from fastrater_kernels.jit import helper, inlined
from fastrater_kernels.links.adjacent import compute_adjacent_hessian_entry
from fastrater_kernels.links.buffer import (
    ADJACENT,
    CUMULATIVE,
    HESSIAN_OPERAND,
    HESSIAN_PRODUCT,
    STEP_GRADIENT,
    STEP_LOG_LIKELIHOOD_RATIO,
    THRESHOLD,
    LinkDerivatives,
)
from fastrater_kernels.links.dispatch import evaluate_link, multiply_hessian, prepare_link
from fastrater_kernels.links.ordering import apply_ordering_jvp, apply_ordering_vjp, order_thresholds
from fastrater_kernels.numerics import exp
from fastrater_kernels.simd import (
    LANE_COUNT,
    FloatVector,
    IntVector,
    MaskVector,
    bitcast,
    can_permute,
    convert_to_float,
    extract_lane,
    gather,
    get_lane_indices,
    load,
    load_unsigned,
    permute,
    reduce_add,
    reduce_add_pair,
    reduce_min_max,
    scatter_add,
    splat,
    store,
    where,
)

# The extents of `fill_information`. Each includes the preceding one.
LOCATION_ENTRY_ONLY, LOCATION_COLUMN_ONLY, ALL_ROLE_PAIRS = range(3)

_MAX_PERMUTED_ENTRY_COUNT = 8 * LANE_COUNT  # up to this table size, loading and permuting is faster than a gather
_MAX_MASKED_SUM_COUNT = 6  # up to this many elements, one masked sum per element is faster than a scatter


class Tile(NamedTuple):
    """The link's inputs for each rating of a tile, except for the thresholds, which are in the link buffer."""

    location: FloatVector
    slope: FloatVector
    category: FloatVector
    max_category: FloatVector
    weight: FloatVector


class TileElements(NamedTuple):
    """The element of one block that each rating of a tile belongs to."""

    codes: IntVector  # inactive lanes repeat the code of lane 0
    active_mask: MaskVector  # the last tile of a row range may have inactive lanes
    rating_count: int
    min_code: int
    max_code: int


@inlined
def load_tile_elements(data: np.ndarray, block: np.void, row: int, row_stop: int) -> TileElements:
    """Return the elements of `block` for the tile that starts at `row`. Lanes from `row_stop` on are inactive."""
    codes = load_codes(data, block["column_offset"], block["itemsize"], row)
    rating_count = min(row_stop - row, LANE_COUNT)
    active_mask = get_lane_indices() < rating_count
    codes = where(active_mask, codes, extract_lane(codes, 0))
    min_code, max_code = reduce_min_max(codes)
    return TileElements(codes, active_mask, rating_count, min_code, max_code)


@inlined
def gather_by_element(table: np.ndarray, start: int, elements: TileElements) -> FloatVector:
    """Return `table[start + element]` for each rating."""
    min_code = elements.min_code
    return _gather_bounded(table, start + min_code, elements.codes - min_code, elements.max_code - min_code)


@inlined
def accumulate_by_element(
    sums: np.ndarray, start: int, stride: int, elements: TileElements, addends: FloatVector
) -> None:
    """Add each active lane of `addends` to `sums[start + element * stride]`."""
    if elements.max_code - elements.min_code < _MAX_MASKED_SUM_COUNT:
        for element in range(elements.min_code, elements.max_code + 1):
            element_mask = elements.active_mask & (elements.codes == element)
            sums[start + element * stride] += reduce_add(where(element_mask, addends, 0))
    else:
        scatter_add(sums, start, elements.codes * stride, addends, elements.rating_count)


@inlined
def accumulate_pair_by_element(
    sums: np.ndarray, start: int, stride: int, elements: TileElements, first: FloatVector, second: FloatVector
) -> None:
    """Apply `accumulate_by_element` to `first` at `start` and to `second` at `start + 1`, at the cost of one call."""
    if elements.max_code - elements.min_code < _MAX_MASKED_SUM_COUNT:
        for element in range(elements.min_code, elements.max_code + 1):
            element_mask = elements.active_mask & (elements.codes == element)
            first_sum, second_sum = reduce_add_pair(where(element_mask, first, 0), where(element_mask, second, 0))
            sums[start + element * stride] += first_sum
            sums[start + element * stride + 1] += second_sum
    else:
        scatter_add(sums, start, elements.codes * stride, (first, second), elements.rating_count)


@inlined
def gather_tile_parameters(
    design: KernelDesign, values: np.ndarray, block_count: int, row: int, link_buffer: np.ndarray
) -> Tile:
    """Sum the first `block_count` blocks of `values` for the tile that starts at `row`, and call `prepare_link`.

    The thresholds are written to `link_buffer`, already ordered if the link is cumulative.
    """
    step_count = link_buffer.shape[1]
    location = splat(0)
    log_slope = splat(0)
    has_slope = False

    # In most models, the first block holds intercepts that all ratings share, so it needs no codes.
    first_block = design.blocks[0]
    has_intercepts = first_block["itemsize"] == 0 and first_block["has_thresholds"] != 0 and first_block["sign"] > 0
    if has_intercepts:
        has_slope = first_block["has_slope"] != 0
        location = splat(values[0])
        log_slope = splat(values[1] if has_slope else np.float32(0))
    shared_thresholds = values[first_block["width"] - step_count if has_intercepts else 0 :]
    for step in range(step_count):
        store(link_buffer, (THRESHOLD, step), splat(shared_thresholds[step] if has_intercepts else np.float32(0)))

    for block_index in range(1 if has_intercepts else 0, block_count):
        block = design.blocks[block_index]
        codes = load_codes(design.data, block["column_offset"], block["itemsize"], row)
        width = block["width"]
        min_code, max_code = reduce_min_max(codes) if block["is_nested_in_persons"] else (0, block["element_count"] - 1)
        offsets = (codes - min_code) * width
        for slot in range(width):
            role = design.roles[block_index, slot]
            start = block["start"] + min_code * width + slot
            value = _gather_bounded(values, start, offsets, (max_code - min_code) * width)
            if role == LOCATION:
                location += value * block["sign"]
            elif role == SLOPE:
                log_slope = log_slope + value
                has_slope = True
            else:
                threshold_index = (THRESHOLD, role - FIRST_THRESHOLD)
                store(link_buffer, threshold_index, load(link_buffer, threshold_index) + value)

    max_category = splat(step_count)
    if design.max_category_column >= 0:
        max_category = max(convert_to_float(load_unsigned(design.data, design.max_category_column + row, 8)), 1)
    if design.link == CUMULATIVE:
        order_thresholds(max_category, link_buffer)
    for step in range(len(design.step_log_likelihood_ratios)):
        store(link_buffer, (STEP_LOG_LIKELIHOOD_RATIO, step), load(design.step_log_likelihood_ratios, (step, row)))
    category = convert_to_float(load_unsigned(design.data, design.category_column + row, 8))
    weight = splat(1)
    if design.weight_column >= 0:
        weight = bitcast(load_unsigned(design.data, design.weight_column + 4 * row, 32))
    slope = exp(log_slope) if has_slope else splat(1)
    prepare_link(design.link, slope, category, max_category, link_buffer)
    return Tile(location, slope, category, max_category, weight)


@inlined
def evaluate_weighted_link(
    link: int, tile: Tile, location: FloatVector, link_buffer: np.ndarray, with_step_derivatives: bool
) -> LinkDerivatives:
    """Return `evaluate_link` at `location`, times the ratings' weights. The rows of `link_buffer` stay unweighted."""
    unweighted = evaluate_link(
        link, location, tile.slope, tile.category, tile.max_category, link_buffer, with_step_derivatives
    )
    return LinkDerivatives(
        unweighted.log_likelihood * tile.weight, unweighted.score * tile.weight, unweighted.information * tile.weight
    )


@inlined
def clear_gradient(workspace: TileWorkspace) -> None:
    """Set the tile's gradient to 0 for every role."""
    for role in range(len(workspace.gradient)):
        store(workspace.gradient, role, splat(0))


@inlined
def add_gradient(
    tile: Tile, location: FloatVector, score: FloatVector, weight: FloatVector, workspace: TileWorkspace
) -> None:
    """Add `weight` times each role's gradient to `workspace.gradient`. Call `finalize_gradient` after the last sum.

    `score` and the link buffer must come from `evaluate_weighted_link` at `location`, with step derivatives.
    """
    link_buffer = workspace.link_buffer
    gradient = workspace.gradient
    weight *= tile.slope
    store(gradient, LOCATION, load(gradient, LOCATION) + weight * score)
    weight *= tile.weight  # `score` includes the ratings' weights, but the step gradients do not
    log_slope_gradient = load(gradient, SLOPE)
    for step in range(link_buffer.shape[1]):
        step_gradient = weight * load(link_buffer, (STEP_GRADIENT, step))
        log_slope_gradient += step_gradient * (location - load(link_buffer, (THRESHOLD, step)))
        store(gradient, FIRST_THRESHOLD + step, load(gradient, FIRST_THRESHOLD + step) - step_gradient)
    store(gradient, SLOPE, log_slope_gradient)


@inlined
def finalize_gradient(link: int, tile: Tile, workspace: TileWorkspace) -> None:
    """Backpropagate the threshold gradient through the ordering transform, if the link is cumulative."""
    if link == CUMULATIVE:
        apply_ordering_vjp(workspace.gradient[FIRST_THRESHOLD:], tile.max_category, workspace.link_buffer)


@inlined
def add_block_gradient(
    design: KernelDesign,
    block_index: int,
    elements: TileElements,
    workspace: TileWorkspace,
    sums: np.ndarray,
    start: int,
    stride: int,
) -> None:
    """Add the tile's gradient for each slot of a block to `sums[start + element * stride + slot]`."""
    block = design.blocks[block_index]
    width = block["width"]
    roles = design.roles[block_index]
    # Only a location has a sign, and it is always in slot 0.
    first_slot_gradient = load(workspace.gradient, roles[0]) * get_role_sign(block, roles[0])
    if width % 2:
        accumulate_by_element(sums, start, stride, elements, first_slot_gradient)
    for slot in range(width % 2, width, 2):
        slot_gradient = load(workspace.gradient, roles[slot]) if slot else first_slot_gradient
        next_slot_gradient = load(workspace.gradient, roles[slot + 1])
        accumulate_pair_by_element(sums, start + slot, stride, elements, slot_gradient, next_slot_gradient)


@inlined
def get_role_sign(block: np.void, role: int) -> float:
    """Return the coefficient with which a value of `block` enters `role`."""
    return block["sign"] if role == LOCATION else 1.0


@helper
def fill_information(
    link: int, tile: Tile, derivatives: LinkDerivatives, extent: int, workspace: TileWorkspace
) -> None:
    """Fill the lower triangle of `workspace.information` with the weighted Gauss-Newton information J^T H J.

    H is the negated Hessian with respect to the step logits, and J is their Jacobian with respect to the roles.

    Args:
        derivatives: from `evaluate_weighted_link` at `tile.location`, with step derivatives unless `extent` is
            LOCATION_ENTRY_ONLY.
        extent: LOCATION_ENTRY_ONLY, LOCATION_COLUMN_ONLY or ALL_ROLE_PAIRS.
    """
    link_buffer = workspace.link_buffer
    information = workspace.information
    scale = tile.slope * tile.slope
    store(information, (LOCATION, LOCATION), scale * derivatives.information)
    scale *= tile.weight

    # The columns of the location and the log slope, as far as `extent` includes them.
    for role in range(SLOPE + 1 if extent == ALL_ROLE_PAIRS else extent):
        for step in range(link_buffer.shape[1]):  # the role's column of J, divided by the slope
            operand = splat(1) if role == LOCATION else _compute_threshold_distance(tile, link_buffer, step)
            store(link_buffer, (HESSIAN_OPERAND, step), operand)
        multiply_hessian(link, link_buffer)
        slope_entry = splat(0)
        for step in range(link_buffer.shape[1]):
            product = load(link_buffer, (HESSIAN_PRODUCT, step))
            slope_entry += product * _compute_threshold_distance(tile, link_buffer, step)
        store(information, (SLOPE, role), scale * slope_entry)
        if link == CUMULATIVE:
            apply_ordering_vjp(link_buffer[HESSIAN_PRODUCT], tile.max_category, link_buffer)
        for step in range(link_buffer.shape[1]):
            store(information, (FIRST_THRESHOLD + step, role), 0 - scale * load(link_buffer, (HESSIAN_PRODUCT, step)))

    for step in range(link_buffer.shape[1] if extent == ALL_ROLE_PAIRS else 0):
        information_row = information[FIRST_THRESHOLD + step, FIRST_THRESHOLD:]
        _fill_threshold_information(link, tile, scale, step, link_buffer, information_row)


@helper
def add_block_information(
    design: KernelDesign,
    block_index: int,
    elements: TileElements,
    workspace: TileWorkspace,
    sums: np.ndarray,
    start: int,
    stride: int,
) -> None:
    """Add the tile's information to the lower triangle of each element's width x width matrix in `sums`.

    An element's matrix starts at `start + element * stride`, and is in row-major order.
    """
    block = design.blocks[block_index]
    roles = design.roles[block_index]
    for slot in range(block["width"]):
        information_row = workspace.information[roles[slot]]
        row_start = start + slot * block["width"]
        row_sign = get_role_sign(block, roles[slot])
        for column in range(0, slot + 1, 2):
            entry = load(information_row, roles[column]) * (row_sign * get_role_sign(block, roles[column]))
            if column == slot:
                accumulate_by_element(sums, row_start + column, stride, elements, entry)
            else:
                next_entry = load(information_row, roles[column + 1])
                accumulate_pair_by_element(sums, row_start + column, stride, elements, entry, next_entry)


@inlined
def _gather_bounded(table: np.ndarray, start: int, offsets: IntVector, max_offset: int) -> FloatVector:
    """Return `table[start + offsets]` for offsets in [0, `max_offset`], by permutations if that range is small."""
    if not can_permute() or max_offset >= _MAX_PERMUTED_ENTRY_COUNT or start + max_offset + LANE_COUNT > len(table):
        return gather(table, start, offsets) if max_offset else splat(table[start])
    result = permute(load(table, start), offsets)
    for segment_start in range(LANE_COUNT, max_offset + 1, LANE_COUNT):
        result = where(offsets < segment_start, result, permute(load(table, start + segment_start), offsets))
    return result


@inlined
def _compute_threshold_distance(tile: Tile, link_buffer: np.ndarray, step: int) -> FloatVector:
    """Return location - threshold for `step`."""
    return tile.location - load(link_buffer, (THRESHOLD, step))


@inlined
def _fill_threshold_information(
    link: int, tile: Tile, scale: FloatVector, row_step: int, link_buffer: np.ndarray, information_row: np.ndarray
) -> None:
    """Fill `information_row` [step, lane] with the information between threshold `row_step` and those up to it.

    `scale` is slope^2 times the rating's weight.
    """
    if link == ADJACENT:
        for step in range(row_step + 1):
            store(information_row, step, scale * compute_adjacent_hessian_entry(link_buffer, step, row_step))
        return
    for step in range(link_buffer.shape[1]):
        store(link_buffer, (HESSIAN_OPERAND, step), splat(step == row_step))
    if link == CUMULATIVE:
        apply_ordering_jvp(link_buffer[HESSIAN_OPERAND], tile.max_category, link_buffer)
    multiply_hessian(link, link_buffer)
    if link == CUMULATIVE:
        apply_ordering_vjp(link_buffer[HESSIAN_PRODUCT], tile.max_category, link_buffer)
    for step in range(row_step + 1):
        store(information_row, step, scale * load(link_buffer, (HESSIAN_PRODUCT, step)))
