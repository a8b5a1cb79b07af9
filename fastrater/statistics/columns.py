"""Numeric columns of the output tables: rounding, and conversion from logits to the reporting units."""

import math
from dataclasses import dataclass

import numpy as np
import polars as pl

from fastrater.errors import InputError, format_option
from fastrater.inference.settings import Settings

DECIMAL_COUNT = 6

_P_VALUE_DIGIT_COUNT = 4
_MIN_P_VALUE = 1e-300  # smaller p-values are reported as 0
_LOCATION_COLUMNS = ("measure", "lower", "upper")  # rescaled and translated
_DISTANCE_COLUMNS = ("se", "subset_se", "displacement")  # only rescaled


@dataclass(frozen=True)
class ReportingUnits:
    """The linear transform from logits, in which estimates and draws are stored, to the units of the tables.

    A facet's measure is mean + scale * logits. Thresholds, interactions and SDs are distances, so they omit the mean.
    """

    mean: float = 0.0
    scale: float = 1.0

    def __post_init__(self) -> None:
        if not (math.isfinite(self.mean) and 0 < self.scale < math.inf):
            raise InputError(
                f"{format_option('umean')} must be a finite number and {format_option('uscale')} a positive one, "
                f"not {self.mean} and {self.scale}."
            )

    def __str__(self) -> str:
        return "logits" if self == ReportingUnits() else "units"

    @classmethod
    def from_settings(cls, settings: Settings) -> ReportingUnits:
        """Return the units that the options `umean` and `uscale` define."""
        return cls(settings.umean, settings.uscale)

    def get_origin(self, quantity: str) -> float:
        """Return the reported value of the named quantity at 0 logits."""
        has_no_origin = quantity.endswith(("thresholds", "slope", "_sd")) or "_x_" in quantity
        return 0.0 if has_no_origin else self.mean

    def to_logits[Value: (float, np.ndarray)](self, quantity: str, value: Value) -> Value:
        """Convert a value of the named quantity from the reporting units to logits."""
        return (value - self.get_origin(quantity)) / self.scale

    def convert_table(self, name: str, table: pl.DataFrame) -> pl.DataFrame:
        """Convert the named table from logits to the reporting units."""
        if self == ReportingUnits():
            return table
        if name == "population":  # each row is a different quantity, and slopes are dimensionless
            origin = pl.lit(pl.Series([self.get_origin(quantity) for quantity in table["id"]], dtype=pl.Float64))
            scale = pl.when(pl.col("id").str.contains("slope(_sd)?$")).then(1.0).otherwise(self.scale)
        else:
            origin = pl.lit(self.get_origin(name))
            scale = pl.lit(self.scale)
        columns = {column: origin + pl.col(column) * scale for column in _LOCATION_COLUMNS}
        columns |= {column: pl.col(column) * scale for column in _DISTANCE_COLUMNS if column in table.columns}
        return table.with_columns(**{column: values.round(DECIMAL_COUNT) for column, values in columns.items()})


def round_columns(**columns: np.ndarray) -> dict[str, pl.Series]:
    """Return each column rounded to DECIMAL_COUNT decimals, with null for non-finite values."""
    return {name: _build_nullable_series(values).round(DECIMAL_COUNT) for name, values in columns.items()}


def round_p_values(**columns: np.ndarray) -> dict[str, pl.Series]:
    """Return each column rounded to significant digits, because p-values span many orders of magnitude."""
    return {
        name: _build_nullable_series(np.where(values < _MIN_P_VALUE, 0, values)).round_sig_figs(_P_VALUE_DIGIT_COUNT)
        for name, values in columns.items()
    }


def _build_nullable_series(values: np.ndarray) -> pl.Series:
    return pl.Series(np.where(np.isfinite(values), values, np.nan), dtype=pl.Float64, nan_to_null=True)
