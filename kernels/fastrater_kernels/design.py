"""The kernels' representation of a model and its ratings.

A block holds all the parameters that are indexed by one column of the store. Each of its elements has `width`
contiguous slots: a location, a log slope and thresholds, in that order, omitting those that the block lacks. One flat
float32 array, `values`, holds every block. The structural blocks come first, ending with those that are nested in
persons. The latent block follows them, with `width` latent values per person.
"""

from typing import NamedTuple

import numpy as np

from fastrater_kernels.jit import inlined
from fastrater_kernels.simd import IntVector, get_lane_indices, load_unsigned

# Roles: the link parameters of a rating, each a sum over blocks. Threshold k has the role FIRST_THRESHOLD + k.
LOCATION, SLOPE, FIRST_THRESHOLD = range(3)

BLOCK_DTYPE = np.dtype(
    [
        ("column_offset", np.int64),  # the byte offset of its codes in `KernelDesign.data`
        ("itemsize", np.int64),  # bytes per code; 0 if all ratings share one element
        ("element_count", np.int64),
        ("width", np.int64),  # slots per element
        ("start", np.int64),  # its offset in `values`
        ("element_start", np.int64),  # its offset in arrays with one entry per element
        ("matrix_start", np.int64),  # its offset in arrays with a width x width matrix per element
        ("sign", np.float64),  # the coefficient of its location; 0 if it has none
        ("has_slope", np.int64),
        ("has_thresholds", np.int64),
        ("is_nested_in_persons", np.int64),  # each element belongs to one person, so chunks never share an element
        ("is_latent", np.int64),
    ]
)


class KernelDesign(NamedTuple):
    """The ratings, sorted by person, with the parameter layout and the link. Columns are byte offsets in `data`."""

    data: np.ndarray  # the store's bytes
    person_offsets: np.ndarray  # [person + 1]: each person's first row
    # [chunk + 1]: each chunk's first person. It depends only on the data, so sums are independent of the thread count.
    chunk_boundaries: np.ndarray
    blocks: np.ndarray  # [block], of BLOCK_DTYPE
    roles: np.ndarray  # [block, slot]
    first_nested_block_index: int
    latent_block_index: int
    link: int  # a link constant of `links.buffer`
    category_column: int
    max_category_column: int  # each rating's maximum category; -1 if every rating uses the full scale
    weight_column: int  # of float32; -1 if every weight is 1
    # [step, row]: log L(k + 1) - log L(k), where L is the likelihood of the latent category. Empty for other links.
    step_log_likelihood_ratios: np.ndarray
    # [step, row]: an output, the posterior probability that the latent category exceeds each step.
    exceedance_probabilities: np.ndarray


class TileWorkspace(NamedTuple):
    """Scratch buffers for one tile of ratings. Parallel kernels receive each with a leading worker axis."""

    link_buffer: np.ndarray  # [LINK_BUFFER_ROW_COUNT, step, lane]
    gradient: np.ndarray  # [role, lane]
    information: np.ndarray  # [role, role, lane], lower triangle


@inlined
def get_worker_tile_workspace(workspaces: TileWorkspace, worker: int) -> TileWorkspace:
    """Return one worker's buffers, from a workspace whose arrays have a leading worker axis."""
    return TileWorkspace(workspaces.link_buffer[worker], workspaces.gradient[worker], workspaces.information[worker])


@inlined
def load_codes(data: np.ndarray, byte_offset: int, itemsize: int, row: int) -> IntVector:
    """Return the 32 codes from `row` on, of the store's column at `byte_offset`. An `itemsize` of 0 gives zeros."""
    if itemsize == 1:
        return load_unsigned(data, byte_offset + row, 8)
    if itemsize == 2:
        return load_unsigned(data, byte_offset + 2 * row, 16)
    if itemsize == 4:
        return load_unsigned(data, byte_offset + 4 * row, 32)
    return get_lane_indices() * 0


@inlined
def get_latent_block(design: KernelDesign) -> np.void:
    """Return the block of person-level latent values."""
    return design.blocks[design.latent_block_index]


@inlined
def count_structural_blocks(design: KernelDesign) -> int:
    """Return the number of blocks that precede the latent block."""
    return design.latent_block_index


@inlined
def get_accumulator_offset(design: KernelDesign, block_index: int, chunk: int, is_matrix: bool) -> int:
    """Return the offset of a block's sums in an accumulator with a vector per element, or a matrix if `is_matrix`.

    Each chunk has a private copy of the sums of the blocks that chunks share. A single copy for the blocks that are
    nested in persons follows the last chunk's.
    """
    block = design.blocks[block_index]
    first_nested_block = design.blocks[design.first_nested_block_index]
    copy_index = len(design.chunk_boundaries) - 2 if block["is_nested_in_persons"] else chunk
    if is_matrix:
        return copy_index * first_nested_block["matrix_start"] + block["matrix_start"]
    return copy_index * first_nested_block["start"] + block["start"]
