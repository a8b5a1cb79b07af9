"""Draw a scatter plot of the raters' severity against their consistency."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import polars as pl
from matplotlib.axes import Axes

from fastrater.reports.plots.canvas import BLUE, COLORS, GRAY, Plot, create_panels, format_label
from fastrater.reports.tables import ReportTables
from fastrater.statistics.rater_flags import interleave_flags

_MAX_LABELED_RATERS = 20
_MAX_VECTOR_POINTS = 2000  # more points are rasterised, to keep the page small
_REASON_MARKERS = {"harsh": ">", "lenient": "<", "erratic": "^", "central": "v", "biased": "D"}


def draw_rater_plots(tables: ReportTables) -> Iterator[Plot]:
    """Yield the plot "raters", if raters have measures. Consistency is the model's slope or spread, or else infit."""
    raters = tables.measured_elements.get("rater")
    if raters is None:
        return
    is_in_score_points = "severity_points" in raters.columns
    x_column = "severity_points" if is_in_score_points else "measure"
    y_column = next((name for name in ("slope", "spread") if name in raters.columns), "infit")
    raters = raters.drop_nulls([x_column, y_column])
    if not len(raters):
        return
    first_flags = tables.rater_flags.unique("id", keep="first", maintain_order=True)
    flagged = raters.join(first_flags, "id", maintain_order="right")
    unflagged = raters.join(flagged, "id", "anti")

    figure, (axes,) = create_panels(4.8)
    axes.axvline(0 if is_in_score_points else raters[x_column].to_numpy().mean(), color=GRAY, linewidth=0.8)
    axes.axhline(raters[y_column].to_numpy().mean() if y_column == "spread" else 1, color=GRAY, linewidth=0.8)
    plot_points = partial(axes.plot, linestyle="", rasterized=len(raters) > _MAX_VECTOR_POINTS)
    plot_points(
        unflagged[x_column],
        unflagged[y_column],
        marker="o",
        color=GRAY if len(flagged) else BLUE,
        markersize=3 if len(raters) > 100 else 6,
        label="not flagged",
    )
    for (reason, marker), color in zip(_REASON_MARKERS.items(), COLORS, strict=False):
        if len(group := flagged.filter(reason=reason)):
            plot_points(group[x_column], group[y_column], marker=marker, color=color, markersize=7, label=reason)

    points = interleave_flags(flagged).select("id", x_column, y_column)
    if len(raters) <= _MAX_LABELED_RATERS:
        points = pl.concat([points, unflagged.select("id", x_column, y_column)])
    min_separation = np.ptp(raters.select(x_column, y_column).to_numpy(), axis=0) * (0.06, 0.045)
    _label_points(axes, points.head(_MAX_LABELED_RATERS), min_separation)

    axes.margins(0.08)
    axes.set_xlabel(f"Severity{' in score points' if is_in_score_points else ''} (more severe →)")
    axes.set_ylabel(f"{y_column.title()} ({'more consistent' if y_column == 'slope' else 'noisier'} →)")
    if len(flagged):
        figure.legend(loc="outside right upper", frameon=False)
    caption = "Each rater's severity against their consistency."
    if y_column == "infit":
        caption += " Infit lies below 1 where persons have few ratings, so compare raters with each other."
    yield Plot("raters", "attention", caption, figure)


def _label_points(axes: Axes, points: pl.DataFrame, min_separation: np.ndarray) -> None:
    """Label each row (id, x, y), unless an earlier label is within `min_separation` in both x and y."""
    labeled_positions: list[tuple[float, float]] = []
    for rater_id, x, y in points.iter_rows():
        if all((np.abs(np.subtract((x, y), position)) >= min_separation).any() for position in labeled_positions):
            axes.annotate(format_label(rater_id), (x, y), (5, 4), textcoords="offset points", fontsize=9)
            labeled_positions.append((x, y))
