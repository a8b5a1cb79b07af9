"""Category probabilities of arbitrary rows, integrated over the uncertainty of their locations by quadrature."""

import numpy as np
from numba import int64, prange

from fastrater_kernels.design import KernelDesign
from fastrater_kernels.jit import helper, parallel_kernel
from fastrater_kernels.links.buffer import THRESHOLD
from fastrater_kernels.links.probabilities import fill_category_probabilities
from fastrater_kernels.simd import LANE_COUNT, load, store
from fastrater_kernels.tiles import gather_tile_parameters


@parallel_kernel
def run_prediction_pass(
    design: KernelDesign,
    values: np.ndarray,
    location_offsets: np.ndarray,
    location_sds: np.ndarray,
    nodes: np.ndarray,
    node_weights: np.ndarray,
    link_buffers: np.ndarray,
    probability_buffers: np.ndarray,
    probabilities: np.ndarray,
) -> None:
    """Fill `probabilities` with the sum over nodes of weight * P(category | location + offset + sd * node).

    Args:
        location_offsets: [row]. The row count must be a multiple of LANE_COUNT.
        location_sds: [row].
        nodes: [node], of a quadrature rule for the standard normal distribution.
        node_weights: [node], which sum to 1.
        link_buffers: [worker, LINK_BUFFER_ROW_COUNT, step, lane], scratch space.
        probability_buffers: [worker, 2, category, lane], scratch space.
        probabilities: [category, row].
    """
    tile_count = len(location_sds) // LANE_COUNT
    worker_count = len(link_buffers)
    for worker in prange(worker_count):
        tile_start = tile_count * int64(worker) // worker_count
        tile_stop = tile_count * (int64(worker) + 1) // worker_count
        _predict_tiles(
            design,
            values,
            location_offsets,
            location_sds,
            nodes,
            node_weights,
            link_buffers[worker],
            probability_buffers[worker],
            probabilities,
            tile_start,
            tile_stop,
        )


@helper
def _predict_tiles(
    design: KernelDesign,
    values: np.ndarray,
    location_offsets: np.ndarray,
    location_sds: np.ndarray,
    nodes: np.ndarray,
    node_weights: np.ndarray,
    link_buffer: np.ndarray,
    probability_buffer: np.ndarray,
    probabilities: np.ndarray,
    tile_start: int,
    tile_stop: int,
) -> None:
    """Fill `probabilities` for the tiles in [`tile_start`, `tile_stop`), with one worker's buffers."""
    node_probabilities = probability_buffer[0]
    weighted_sums = probability_buffer[1]
    for row in range(tile_start * LANE_COUNT, tile_stop * LANE_COUNT, LANE_COUNT):
        tile = gather_tile_parameters(design, values, len(design.blocks), row, link_buffer)
        for node in range(len(nodes)):
            location = tile.location + load(location_offsets, row) + load(location_sds, row) * nodes[node]
            fill_category_probabilities(
                design.link, location, tile.slope, tile.max_category, link_buffer[THRESHOLD], node_probabilities, 0
            )
            for category in range(len(weighted_sums)):
                term = load(node_probabilities, category) * node_weights[node]
                store(weighted_sums, category, term + load(weighted_sums, category) if node else term)
        for category in range(len(weighted_sums)):
            store(probabilities, (category, row), load(weighted_sums, category))
