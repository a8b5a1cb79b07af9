"""Draw the Wright map, and a leaderboard if there are few persons."""

from collections.abc import Iterator

import numpy as np
import polars as pl
from matplotlib.axes import Axes

from fastrater.reports.plots.canvas import (
    BLUE,
    GRAY,
    TEXT_COLOR,
    Plot,
    create_panels,
    format_label,
    separate_labels,
    set_title,
)
from fastrater.reports.tables import ReportTables
from fastrater.statistics.averages import compute_fair_averages
from fastrater.statistics.columns import ReportingUnits

_MAX_LEADERBOARD_PERSONS = 60
_MAX_LABELED_ELEMENTS = 30  # a larger facet is a histogram in the Wright map
_TEXT_LINES_PER_PANEL = 40  # the height of the Wright map
_HIGH_MEASURE_LABELS = {"person": "more able", "item": "harder", "rater": "more severe"}


def draw_measure_plots(tables: ReportTables) -> Iterator[Plot]:
    """Yield the plots "leaderboard", if there are few persons, and "wright"."""
    if len(tables.measured_elements["person"]) <= _MAX_LEADERBOARD_PERSONS:
        yield _draw_leaderboard(tables)
    yield _draw_wright_map(tables)


def _draw_leaderboard(tables: ReportTables) -> Plot:
    persons = tables.measured_elements["person"].sort("measure")
    fair_averages, lower, upper = persons.select("fair_average", "fair_lower", "fair_upper").to_numpy().T
    figure, (axes,) = create_panels(1.2 + 0.19 * len(persons))
    rows = np.arange(len(persons))
    axes.hlines(rows, lower, upper, color=BLUE)
    axes.plot(fair_averages, rows, "o", color=BLUE, markersize=4, label="fair average")
    axes.plot(persons["observed_average"], rows, "x", color=TEXT_COLOR, markersize=4, alpha=0.6, label="raw average")
    if tables.cut is not None:
        axes.axvline(tables.cut, color=TEXT_COLOR, linestyle="--", linewidth=1, label="cut score")
    axes.set_yticks(rows, [format_label(person_id, 40) for person_id in persons["id"]], fontsize=8)
    axes.set(xlabel="Score", ylim=(-1, len(rows)))
    axes.grid(color="#eef1f6")
    axes.legend(loc="lower right", frameon=False)
    return Plot("leaderboard", "measures", "The persons in rank order, each with a 95% interval.", figure)


def _draw_wright_map(tables: ReportTables) -> Plot:
    """Draw one panel per facet, and one for the expected score, on a shared vertical axis."""
    terms = tables.residual_analysis.measure_terms
    auxiliary_facets = [term.facets[0] for term in terms if term.is_auxiliary]  # their measures are not in logits
    facet_tables = {facet: table for facet, table in tables.measured_elements.items() if facet not in auxiliary_facets}
    measures = np.concatenate([table["measure"].to_numpy() for table in facet_tables.values()])
    margin = 0.06 * np.ptp(measures) + 0.2 * tables.metadata.settings.uscale
    lower = measures.min() - margin
    upper = measures.max() + margin
    width_ratios = [1.4] + [1.0] * (len(facet_tables) - 1) + [0.55]
    figure, panels = create_panels(6.5, 1, len(width_ratios), sharey=True, width_ratios=width_ratios)
    signs = {term.facets[0]: term.sign for term in terms}
    for axes, (facet, table) in zip(panels, facet_tables.items(), strict=False):
        raises_scores = facet != "person" and signs.get(facet, -1) > 0
        direction_label = "higher scores" if raises_scores else _HIGH_MEASURE_LABELS.get(facet, "lower scores")
        set_title(axes, f"{format_label(facet)}\n↑ {direction_label}")
        if len(table) <= _MAX_LABELED_ELEMENTS:
            _draw_labeled_elements(axes, table, lower, upper)
        else:
            bin_edges = np.linspace(lower, upper, int(np.clip(2.5 * len(table) ** 0.5, 25, 80))).tolist()
            axes.hist(table["measure"], bin_edges, orientation="horizontal", histtype="stepfilled", color=BLUE)
            axes.set_xlabel("Count", fontsize=9)
            axes.locator_params(axis="x", nbins=3, integer=True)
    _draw_score_bands(panels[-1], tables, lower, upper)
    panels[0].set(ylabel=f"Measure, in {ReportingUnits.from_settings(tables.metadata.settings)}", ylim=(lower, upper))
    caption = "Wright map: every facet on a common scale. On the right is a person's expected score at each measure."
    return Plot("wright", "measures", caption, figure)


def _draw_labeled_elements(axes: Axes, table: pl.DataFrame, lower: float, upper: float) -> None:
    """Draw a point for each element, joined to its id. The labels stay between `lower` and `upper`, without overlap."""
    measures = table["measure"].to_numpy()
    line_height = (upper - lower) / _TEXT_LINES_PER_PANEL
    positions = separate_labels(measures, line_height)
    min_offsets = line_height * (np.argsort(np.argsort(positions)) + 1)  # the space for the labels below each label
    positions = np.clip(positions, lower + min_offsets, upper - line_height * (len(positions) + 1) + min_offsets)
    axes.plot(np.full(len(table), 0.06), measures, "o", color=BLUE, markersize=4)
    axes.plot([0.06, 0.24], np.stack([measures, positions]), color=GRAY, linewidth=0.6, zorder=0)
    for element_id, position in zip(table["id"], positions, strict=True):
        axes.text(0.26, position, format_label(element_id), va="center", fontsize=8.5)
    axes.set(xlim=(0, 1), xticks=[])
    axes.spines["bottom"].set_visible(False)


def _draw_score_bands(axes: Axes, tables: ReportTables, lower: float, upper: float) -> None:
    """Shade, for each score, the range of measures whose fair average is nearest to that score."""
    analysis = tables.residual_analysis
    grid = np.linspace(lower, upper, 600)
    nearest_categories = np.abs(compute_fair_averages(analysis, grid)[:, None] - analysis.scores).argmin(axis=1)
    for category in np.unique(nearest_categories):
        bottom, top = grid[nearest_categories == category][[0, -1]]
        axes.axhspan(bottom, top, color=BLUE, alpha=0.1 + 0.12 * (category % 2), linewidth=0)
        if top - bottom > (upper - lower) / _TEXT_LINES_PER_PANEL:
            label = format_label(tables.metadata.scale.labels[category], 12)
            axes.text(0.5, (bottom + top) / 2, label, ha="center", va="center")
    axes.set(xlim=(0, 1), xticks=[])
    set_title(axes, "expected\nscore")
    axes.spines["bottom"].set_visible(False)
