"""Evaluation of the log-likelihood: summed by element with its derivatives, or pointwise at posterior draws."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastrater.model.data import ModelData
from fastrater.model.design import allocate_tile_workspace
from fastrater.model.layout import Block
from fastrater.parallel import use_threads
from fastrater_kernels.likelihood import fill_pointwise_log_likelihood, run_element_sums_pass
from fastrater_kernels.simd import LANE_COUNT

CELLS_PER_BATCH = 1 << 20  # draws x ratings


class ElementSums(NamedTuple):
    """Sums over each element's ratings. The derivatives are with respect to that element's values."""

    log_likelihood: np.ndarray  # [element]
    gradient: np.ndarray  # [element, slot]
    information: np.ndarray  # [element, slot], the diagonal; [element, 0] if `with_information` is false


def compute_element_sums(
    model_data: ModelData, values: np.ndarray, block: Block, with_information: bool = True
) -> ElementSums:
    """Return the log-likelihood and its derivatives for each element of `block`, at the constrained `values`."""
    design = model_data.design
    width = block.width
    block_index = model_data.layout.blocks.index(block)
    chunk_count = len(design.chunk_boundaries) - 1
    accumulator_count = 1 if block.is_nested_in_persons else chunk_count  # chunks never share a nested element
    accumulators = np.zeros((accumulator_count, block.element_count, 1 + width + with_information * width**2))
    with use_threads(chunk_count) as worker_count:
        workspace = allocate_tile_workspace(model_data.layout.threshold_count, worker_count)
        run_element_sums_pass(
            design,
            values.astype(np.float32, copy=False),
            block_index,
            with_information,
            workspace,
            accumulators.ravel(),
        )
    sums = accumulators.sum(axis=0) if accumulator_count > 1 else accumulators[0]
    return ElementSums(sums[:, 0], sums[:, 1 : 1 + width], sums[:, 1 + width :: width + 1])


@dataclass(frozen=True, eq=False)
class PointwiseLikelihood:
    """The log-likelihood of each rating at each draw, evaluated in batches of ratings to bound the memory."""

    model_data: ModelData
    draws: np.ndarray  # [draw, value]

    def split_into_batches(self) -> list[slice]:
        """Return consecutive ranges of the store's rows, each with about CELLS_PER_BATCH log-likelihoods."""
        rating_count = len(self.model_data.store)
        batch_size = max(CELLS_PER_BATCH // len(self.draws), LANE_COUNT)
        return [slice(start, min(start + batch_size, rating_count)) for start in range(0, rating_count, batch_size)]

    def compute_log_likelihood(self, rows: slice) -> np.ndarray:
        """Return the log-likelihoods [draw, rating] of a range of rows. This method is thread-safe."""
        row_count = rows.stop - rows.start
        padded_count = -(-row_count // LANE_COUNT) * LANE_COUNT
        log_likelihood = np.zeros((len(self.draws), padded_count), np.float32)
        link_buffer = allocate_tile_workspace(self.model_data.layout.threshold_count, 1).link_buffer[0]
        self._fill_log_likelihood(rows, link_buffer, log_likelihood)
        return log_likelihood[:, :row_count]

    def compute_joint_log_likelihood(self) -> np.ndarray:
        """Return the sum over all ratings, as [draw]."""
        batch_sums = [self.compute_log_likelihood(rows).sum(axis=1, dtype=float) for rows in self.split_into_batches()]
        return np.sum(batch_sums, axis=0)

    def _fill_log_likelihood(self, rows: slice, link_buffer: np.ndarray, log_likelihood: np.ndarray, /) -> None:
        """Write `log_likelihood` [draw, rating], padded to whole tiles. Other likelihoods override this."""
        fill_pointwise_log_likelihood(self.model_data.design, self.draws, rows.start, link_buffer, log_likelihood)
