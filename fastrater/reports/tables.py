"""The tables from which the page, the plots and the workbook are built."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import polars as pl

from fastrater.errors import InputError, format_option
from fastrater.fitting.interface import Fit, get_fit_state
from fastrater.fitting.state import FitState
from fastrater.inference.metadata import FitMetadata
from fastrater.ratings.reader import Source
from fastrater.ratings.text import sanitize_name, to_string_list
from fastrater.statistics.analysis import ResidualAnalysis
from fastrater.statistics.averages import compute_pass_probabilities, parse_cut_score, select_changed_decisions
from fastrater.statistics.rater_flags import flag_raters

# Beyond these limits, raters are tested for bias with a facet only on request.
_MIN_MEAN_RATINGS_PER_CELL = 5
_MAX_PERSONS_FOR_BIAS = 200

_EMPTY_TABLE = pl.DataFrame()


@dataclass(frozen=True, eq=False)
class ReportTables:
    """A fit's tables, each computed once, on first use. A table that does not apply to the fit is empty."""

    fit: Fit
    requested_biases: list[pl.DataFrame]  # one table for each pair in the `bias` option
    cut: float | None  # the cut score

    @classmethod
    def from_fit(
        cls, fit: Fit, bias: str | Iterable[str], data: Source | None, cut: str | float | None
    ) -> ReportTables:
        """Validate the options of `report`, and compute the requested bias tables."""
        metadata = get_fit_state(fit).metadata
        cut_score = metadata.settings.cut if cut is None else parse_cut_score(cut, metadata.scale)
        pairs = [_parse_bias_pair(text) for text in dict.fromkeys(to_string_list(bias))]
        return cls(fit, [fit.statistics.bias(facet, with_facet, data) for facet, with_facet in pairs], cut_score)

    @property
    def state(self) -> FitState:
        """The internal state of the fit."""
        return get_fit_state(self.fit)

    @property
    def metadata(self) -> FitMetadata:
        """The fit's model, settings, ids and scale."""
        return self.state.metadata

    @property
    def residual_analysis(self) -> ResidualAnalysis:
        """The residuals at the point estimates."""
        return self.state.residual_analysis

    @cached_property
    def elements(self) -> dict[str, pl.DataFrame]:
        """Each facet's table, with one row per element code. With a cut score, persons have pass probabilities."""
        tables = {
            facet: self.state.get_full_table(facet)
            for facet in self.metadata.ids
            if sanitize_name(facet) in self.fit.tables
        }
        if self.cut is not None:
            pass_probabilities = compute_pass_probabilities(self.residual_analysis, self.cut)
            tables["person"] = tables["person"].with_columns(pass_probabilities)
        return tables

    @cached_property
    def measured_elements(self) -> dict[str, pl.DataFrame]:
        """The rows of `elements` that have ratings and a measure. Facets without such rows are omitted."""
        tables = {facet: table.filter(pl.col("n") > 0).drop_nulls("measure") for facet, table in self.elements.items()}
        return {facet: table for facet, table in tables.items() if len(table)}

    @cached_property
    def facets(self) -> pl.DataFrame:
        """Each facet's separation, reliability and agreement."""
        return self.fit.statistics.facets()

    @cached_property
    def categories(self) -> pl.DataFrame:
        """Each category's count, average measure and thresholds."""
        return self.fit.statistics.categories()

    @cached_property
    def unexpected(self) -> pl.DataFrame:
        """The ratings with the largest standardised residuals."""
        return self.fit.statistics.unexpected()

    @cached_property
    def dependence(self) -> pl.DataFrame:
        """The tests of local dependence, by facet."""
        return self.fit.statistics.dependence()

    @cached_property
    def components(self) -> pl.DataFrame:
        """The principal components of the items' residuals, if there are at least three items."""
        return self.fit.statistics.components() if len(self.metadata.ids.get("item", ())) > 2 else _EMPTY_TABLE

    @cached_property
    def decisions(self) -> pl.DataFrame:
        """The persons whose raw and fair averages are on opposite sides of the cut score."""
        return _EMPTY_TABLE if self.cut is None else select_changed_decisions(self.elements["person"], self.cut)

    @cached_property
    def biases(self) -> dict[tuple[str, str], pl.DataFrame]:
        """The requested bias tables, and those of raters with each facet that has enough ratings per cell."""
        tables = {(table["facet"][0], table["with_facet"][0]): table for table in self.requested_biases if len(table)}
        for facet in self.metadata.ids:
            if ("rater", facet) not in tables and self._should_test_rater_bias(facet):
                tables["rater", facet] = self.fit.statistics.bias("rater", facet)
        return {pair: table for pair, table in tables.items() if len(table)}

    @cached_property
    def rater_flags(self) -> pl.DataFrame:
        """One row for each reason that a rater is flagged, with its evidence."""
        if "rater" not in self.elements:
            return _EMPTY_TABLE
        rater_biases = [table for (facet, _), table in self.biases.items() if facet == "rater"]
        return flag_raters(self.residual_analysis, self.elements["rater"], rater_biases)

    def _should_test_rater_bias(self, facet: str) -> bool:
        ids = self.metadata.ids
        element_count = len(ids[facet])
        if "rater" not in ids or facet == "rater" or element_count < 2:
            return False
        if facet == "person" and element_count > _MAX_PERSONS_FOR_BIAS:
            return False
        cell_count = len(ids["rater"]) * element_count
        return self.metadata.input_summary.used >= _MIN_MEAN_RATINGS_PER_CELL * cell_count


def _parse_bias_pair(text: str) -> tuple[str, str]:
    names = [name.strip() for name in text.split(":")]
    if len(names) != 2 or not all(names):
        raise InputError(
            f"The {format_option('bias')} option takes two names separated by a colon, such as rater:item, "
            f"not '{':'.join(names)}'."
        )
    return names[0], names[1]
