"""The inputs that are stored with a fit: its model, settings, ids and layout, and its training data."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from fastrater.errors import InputError
from fastrater.inference.settings import Settings
from fastrater.model.layout import SCALE_LENGTH_FACET, Block, Layout
from fastrater.model.specification import Model
from fastrater.ratings import InputSummary, Scale, Store
from fastrater.ratings.blocks import select_code_dtype
from fastrater.ratings.text import sanitize_name
from fastrater.storage.chains import PosteriorAxes

_RESERVED_NAMES = ("chain", "draw", "step", "population", "decisions")  # of axes and tables


@dataclass(frozen=True, eq=False)
class FitMetadata:
    """The description of a fit. It is complete before estimation starts, and is saved first.

    Construction raises InputError if a facet's name collides with that of another quantity, axis or table.
    """

    model: Model
    settings: Settings
    input_summary: InputSummary
    scale: Scale
    ids: dict[str, pl.Series]  # by facet
    layout: Layout
    run_id: str  # distinguishes this run's file from any other
    read_options: dict[str, Any]  # the keywords of `read`, including "source", if the ratings came from a file
    fingerprint: str = ""  # of the ratings, if the run can be resumed

    def __post_init__(self) -> None:
        names = [term.name for term in self.layout.terms]
        names += [f"{term.name}_sd" for term in self.layout.terms if term.is_sd_estimated]
        names += {*map(_format_axis_name, self.layout.blocks), *_RESERVED_NAMES}
        casefolded_names = [name.casefold() for name in names]  # some file systems ignore case
        for facet in self.ids:
            if facet == SCALE_LENGTH_FACET or casefolded_names.count(sanitize_name(facet).casefold()) > 1:
                raise InputError(f"The facet '{facet}' would share its name with another result. Rename the column.")

    def build_id_columns(self, block: Block) -> dict[str, pl.Series]:
        """Return the ids [element] of a block's elements, for each of its facets."""
        scale_ranges = pl.Series([f"{self.scale.labels[0]} to {label}" for label in self.scale.labels])
        codes = self.layout.compute_facet_codes(block)
        return {
            facet: (scale_ranges if facet == SCALE_LENGTH_FACET else self.ids[facet]).gather(codes[facet])
            for facet in block.facets
        }

    def build_element_labels(self, block: Block) -> pl.Series:
        """Return each element's ids joined by ":", or "all" for a block without facets."""
        if not block.facets:
            return pl.Series(["all"])
        id_columns = list(self.build_id_columns(block).values())
        return pl.select(pl.concat_str(id_columns, separator=":")).to_series()

    def build_posterior_axes(self) -> PosteriorAxes:
        """Return the axes of each term and each estimated prior SD in the chain file, with the axes' labels."""
        axes_by_variable: dict[str, tuple[str, ...]] = {}
        labels_by_axis = {"step": np.array(self.scale.labels[1:], object)} if self.layout.threshold_count > 1 else {}
        for term, block in self.layout.block_by_term.items():
            axis = _format_axis_name(block)
            if term.role == "thresholds":
                axes_by_variable[term.name] = (axis, "step")
            else:
                axes_by_variable[term.name] = (axis,) if block.facets else ()
            if term.is_sd_estimated:
                axes_by_variable[f"{term.name}_sd"] = ()
            if axes_by_variable[term.name] and axis not in labels_by_axis:
                labels_by_axis[axis] = self.build_element_labels(block).str.replace_all("\0", " ").to_numpy()
        return PosteriorAxes(axes_by_variable, labels_by_axis)


class TrainingData:
    """The ratings that were fitted. They are saved, so that every statistic can be computed from fit.h5 alone.

    Args:
        store: the store, or a function that builds it on first use.
    """

    def __init__(self, store: Store | Callable[[], Store]) -> None:
        self._source = store

    @cached_property
    def store(self) -> Store:
        """The store. It replaces the function that built it, which releases that function's arrays."""
        if not isinstance(self._source, Store):
            self._source = self._source()
        return self._source


def rebuild_store(
    columns: Mapping[str, np.ndarray], offsets: np.ndarray, sizes: dict[str, int], duplicate_count: int
) -> Store:
    """Return the store of `columns`, with the person column that fit.h5 omits reconstructed from `offsets`."""
    person_count = len(offsets) - 1
    person_codes = np.arange(person_count, dtype=select_code_dtype(person_count)).repeat(np.diff(offsets))
    unpacked = Store(np.zeros(0, np.uint8), {"person": person_codes, **columns}, {}, offsets, sizes, duplicate_count)
    return unpacked.with_columns({})  # packs the columns into one buffer


def _format_axis_name(block: Block) -> str:
    return "_x_".join(map(sanitize_name, block.facets or ["scale"])) + "_id"
