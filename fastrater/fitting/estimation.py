"""Run the estimator of a model and method, and manage the file of its chains."""

from functools import cached_property
from pathlib import Path
from typing import Protocol

import numpy as np

from fastrater.families.registry import get_family
from fastrater.fitting.state import FitState
from fastrater.inference.annotations import annotate_elements
from fastrater.inference.metadata import FitMetadata, TrainingData
from fastrater.inference.protocols import RunContext
from fastrater.model.data import ModelData
from fastrater.results.schema import encode_metadata
from fastrater.storage.chains import ChainFile, DrawReader, PosteriorAxes


class ChainStorage(Protocol):
    """The location of a run's chains: a new file, or that of a resumed run."""

    @property
    def draws(self) -> DrawReader:
        """The reader of the file."""

    def open_file(self, axes: PosteriorAxes, draw_count: int, initial_states: np.ndarray, thin: int) -> ChainFile:
        """Open the file for writing, as `ChainFileOpener` specifies."""


class NewChainStorage:
    """A new chain file at `path`. It is temporary if `path` is None, or if the method does not keep its draws."""

    def __init__(self, metadata: FitMetadata, path: Path | None = None) -> None:
        self._metadata = metadata
        self._path = path if metadata.settings.traits.has_draws else None

    @cached_property
    def draws(self) -> DrawReader:
        """The reader of the file. It is created on first use, since a temporary one makes a directory."""
        return DrawReader(self._metadata.run_id, self._path)

    def open_file(self, axes: PosteriorAxes, draw_count: int, initial_states: np.ndarray, thin: int) -> ChainFile:
        """Create the file, with `initial_states` as its checkpoint."""
        contents = encode_metadata(self._metadata)
        return ChainFile.create(self.draws.path, contents, axes, draw_count, initial_states, thin)


def run_estimator(
    metadata: FitMetadata, model_data: ModelData, thread_count: int, chain_storage: ChainStorage
) -> FitState:
    """Estimate the model by the method in `metadata.settings`, and annotate its subsets and anchors."""
    estimator = get_family(metadata.model).get_estimator(metadata.model, metadata.settings.method)
    if model_data.is_sharded:
        from fastrater.cluster.estimator import ShardedEstimator

        estimator = ShardedEstimator(estimator)
        training_data = None
    else:
        training_data = TrainingData(model_data.store)
    result = estimator.estimate(metadata, model_data, RunContext(thread_count, chain_storage.open_file))
    annotate_elements(result, model_data)
    draws = chain_storage.draws if metadata.settings.traits.has_draws else None
    return FitState(metadata, result, draws, training_data)
