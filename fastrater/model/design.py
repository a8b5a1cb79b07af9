"""The conversion of a layout to the kernels' types, and the allocation of the kernels' workspaces."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from fastrater.model.layout import Block, Layout
from fastrater.model.specification import LINKS
from fastrater.ratings.store import WEIGHT_COLUMN
from fastrater_kernels.design import BLOCK_DTYPE, FIRST_THRESHOLD, LOCATION, SLOPE, KernelDesign, TileWorkspace
from fastrater_kernels.links.buffer import LINK_BUFFER_ROW_COUNT
from fastrater_kernels.simd import LANE_COUNT

MAX_CATEGORY_COLUMN = ":top"  # the column of each rating's highest category, if the scales differ in length
_CACHE_LINE_BYTES = 128
_ABSENT_COLUMN = (-1, 0)  # (byte offset, item size)
_CONSTANT_COLUMN = (0, 0)  # the item size 0 assigns every rating to element 0


def build_kernel_design(
    layout: Layout,
    blocks: Sequence[Block],
    data: np.ndarray,
    columns: Mapping[str, tuple[int, int]],
    person_offsets: np.ndarray,
    chunk_boundaries: np.ndarray,
) -> KernelDesign:
    """Return the kernels' description of the blocks and of the ratings.

    Args:
        blocks: `layout.blocks`, or copies of them with additional elements.
        data: the bytes of all columns.
        columns: each column's byte offset in `data`, and its item size.
        person_offsets: [person + 1], each person's first row.
        chunk_boundaries: [chunk + 1], each chunk's first person.
    """
    block_records = np.zeros(len(blocks), BLOCK_DTYPE)
    slot_roles = np.zeros((len(blocks), max(block.width for block in blocks)), np.int64)
    role_indices = {
        "location": [LOCATION],
        "slope": [SLOPE],
        "thresholds": FIRST_THRESHOLD + np.arange(layout.threshold_count),
    }
    latent_block_index = len(layout.structural_blocks)
    element_start = 0
    matrix_start = 0
    for index, block in enumerate(blocks):
        sign_by_role = {term.role: term.sign for term in block.terms}
        column = columns[block.column_name] if block.facets and not block.is_auxiliary else _CONSTANT_COLUMN
        block_records[index] = (
            *column,
            block.element_count,
            block.width,
            block.start,
            element_start,
            matrix_start,
            sign_by_role.get("location", 0),
            "slope" in sign_by_role,
            "thresholds" in sign_by_role,
            block.is_nested_in_persons,
            index == latent_block_index,
        )
        if block.is_auxiliary:  # a location with the sign 0 does not enter the link
            slot_roles[index, : block.width] = LOCATION
        else:
            slot_roles[index, : block.width] = np.concatenate([role_indices[term.role] for term in block.terms])
        element_start += block.element_count
        matrix_start += block.element_count * block.width**2

    first_nested_block_index = int(block_records["is_nested_in_persons"].argmax())
    empty_matrix = np.zeros((0, 0), np.float32)  # for the two fields that only latent categories need
    return KernelDesign(
        data,
        person_offsets,
        chunk_boundaries,
        block_records,
        slot_roles,
        first_nested_block_index,
        latent_block_index,
        LINKS.index(layout.link),
        columns["category"][0],
        columns.get(MAX_CATEGORY_COLUMN, _ABSENT_COLUMN)[0],
        columns.get(WEIGHT_COLUMN, _ABSENT_COLUMN)[0],
        empty_matrix,
        empty_matrix,
    )


def allocate_tile_workspace(threshold_count: int, worker_count: int) -> TileWorkspace:
    """Allocate the buffers for one tile of ratings per worker, each with the shape [worker, ..., lane]."""
    role_count = FIRST_THRESHOLD + threshold_count
    shapes = [(LINK_BUFFER_ROW_COUNT, threshold_count), (role_count,), (role_count, role_count)]
    return TileWorkspace(*(allocate_aligned_zeros((worker_count, *shape, LANE_COUNT), np.float32) for shape in shapes))


def allocate_aligned_zeros(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """Allocate zeros that start at a cache line boundary and are padded, to prevent false sharing between threads."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.zeros(byte_count + 2 * _CACHE_LINE_BYTES, np.uint8)
    offset = -buffer.ctypes.data % _CACHE_LINE_BYTES
    return buffer[offset : offset + byte_count].view(dtype).reshape(shape)
