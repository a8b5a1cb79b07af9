"""The internal state of a finished fit. `Fit` is its public interface."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import polars as pl

from fastrater.errors import InputError, check_choice
from fastrater.families.base import PredictiveModel
from fastrater.families.registry import build_residual_analysis, get_family, list_fit_tables
from fastrater.inference.metadata import FitMetadata, TrainingData
from fastrater.inference.result import EstimationResult
from fastrater.model.prediction import PredictiveDistribution
from fastrater.ratings.text import sanitize_name
from fastrater.results.schema import decode_metadata, decode_result, decode_training_data, encode_fit, is_finished
from fastrater.results.tables import drop_blank_ids
from fastrater.statistics.analysis import ResidualAnalysis
from fastrater.storage.chains import DrawReader
from fastrater.storage.fit_file import create_fit_file, open_fit_file, read_contents


@dataclass(eq=False, repr=False)
class FitState:
    """Everything that fit.h5 stores, and caches of what is derived from it. No cache refers back to this object."""

    metadata: FitMetadata
    result: EstimationResult
    draws: DrawReader | None = None  # None unless the method has draws
    training_data: TrainingData | None = None  # None for a sharded fit
    output_directory: Path | None = None  # None unless the fit's files were written
    _table_cache: dict[str, pl.DataFrame] = field(default_factory=dict, init=False)

    @classmethod
    def from_file(cls, path: Path) -> FitState:
        """Read a finished fit from a fit.h5 file. The draws stay on disk."""
        with open_fit_file(path) as file:
            contents = read_contents(file)
            if not is_finished(contents.record):
                raise InputError(f"The run in {path} has not finished. Finish it with: fastrater resume {path}")
            metadata = decode_metadata(contents)
            draws = DrawReader(metadata.run_id, path) if "posterior" in file else None
            return cls(metadata, decode_result(contents), draws, decode_training_data(contents))

    def save(self, path: Path) -> None:
        """Write the fit to a fit.h5 file, with its draws if it has any."""
        contents = encode_fit(self.metadata, self.result, self.table_names, self.training_data)
        if self.draws is not None:
            self.draws.copy_to(path, contents)
        else:
            with create_fit_file(path, contents):
                pass

    @cached_property
    def predictive_model(self) -> PredictiveModel:
        """The family's model at these estimates."""
        family = get_family(self.metadata.model)
        return family.build_predictive_model(self.metadata, self.result, self.draws, self.training_data)

    @cached_property
    def distribution(self) -> PredictiveDistribution:
        """The posterior predictive distribution of a rating's category."""
        return self.predictive_model.build_distribution()

    @cached_property
    def residual_analysis(self) -> ResidualAnalysis:
        """The residuals and their sums at the point estimates."""
        return build_residual_analysis(self.metadata, self.result, self.training_data)

    @property
    def table_names(self) -> list[str]:
        """The names that `get_table` accepts."""
        return list_fit_tables(self.metadata)

    def get_table(self, name: str) -> pl.DataFrame:
        """Return the named table as it is written to its CSV file."""
        return drop_blank_ids(self.get_full_table(name))

    def get_full_table(self, name: str) -> pl.DataFrame:
        """Return the named table including the blank id's row, so that its rows align with the element codes."""
        name = sanitize_name(name)
        check_choice("The table", name, self.table_names)
        if name not in self._table_cache:
            self._table_cache[name] = self.predictive_model.build_table(self.residual_analysis, name)
        return self._table_cache[name].clone()

    def __reduce__(self) -> tuple[type[FitState], tuple[object, ...]]:
        """Pickle the stored fields only: the caches can be large, and can hold closures."""
        return FitState, (self.metadata, self.result, self.draws, self.training_data, self.output_directory)
