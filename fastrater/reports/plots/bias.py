"""Draw a heat map of the bias estimates for each tested pair of facets."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from fastrater.reports.plots.canvas import FIGURE_WIDTH, TEXT_COLOR, Plot, create_panels, format_label
from fastrater.reports.tables import ReportTables
from fastrater.statistics.rater_flags import MIN_BIAS_LOGITS, select_notable_biases

_MAX_COLUMNS = 30
_MAX_ROWS = 20


def draw_bias_plots(tables: ReportTables) -> Iterator[Plot]:
    """Yield a plot "bias-<facet>-<facet>" for each table of `tables.biases`."""
    for (facet, with_facet), biases in tables.biases.items():
        yield _draw_heat_map(facet, with_facet, biases)


def _draw_heat_map(facet: str, with_facet: str, biases: pl.DataFrame) -> Plot:
    column_ids = _select_most_biased_ids(biases, "id", _MAX_COLUMNS)
    row_ids = _select_most_biased_ids(biases, "with_id", _MAX_ROWS)
    cells = biases.join(column_ids.with_row_index("x"), "id").join(row_ids.with_row_index("y"), "with_id")
    grid = np.full((len(row_ids), len(column_ids)), np.nan)
    grid[cells["y"], cells["x"]] = cells["bias"]
    notable_cells = select_notable_biases(cells)
    color_limit = np.clip(np.nanmax(np.abs(grid), initial=0), 2 * MIN_BIAS_LOGITS, 3)

    figure, (axes,) = create_panels(1.9 + 0.24 * len(row_ids), width=min(4 + 0.4 * len(column_ids), FIGURE_WIDTH))
    mesh = axes.pcolormesh(grid, cmap="RdBu", vmin=-color_limit, vmax=color_limit, edgecolor="white", linewidth=0.5)
    axes.plot(
        notable_cells["x"] + 0.5, notable_cells["y"] + 0.5, "o", color="white", markeredgecolor=TEXT_COLOR, markersize=5
    )
    column_labels = [format_label(element_id, 14) for element_id in column_ids["id"]]
    axes.set_xticks(np.arange(len(column_ids)) + 0.5, column_labels, fontsize=8)
    if max(map(len, column_labels)) > 3:
        for tick_label in axes.get_xticklabels():
            tick_label.set(rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(np.arange(len(row_ids)) + 0.5, map(format_label, row_ids["with_id"]), fontsize=8)
    axes.set(xlabel=format_label(facet), ylabel=format_label(with_facet), ylim=(len(row_ids), 0), facecolor="#e3e3e3")
    figure.colorbar(mesh, ax=axes, label="Bias, in logits", aspect=12, pad=0.02).ax.tick_params(labelsize=8)

    notable_count = len(select_notable_biases(biases))
    caption = (
        f"Bias of {facet} with {with_facet}. Red is scored lower than expected, and blue higher. "
        f"A dot marks a statistically significant bias of {MIN_BIAS_LOGITS} logits or more: "
        f"{notable_count or 'none'} of {len(biases):,}."
    )
    if len(cells) < len(biases):
        caption += " Those with the strongest evidence are shown."
    return Plot(f"bias-{facet}-{with_facet}", "bias", caption, figure)


def _select_most_biased_ids(biases: pl.DataFrame, id_column: str, max_count: int) -> pl.DataFrame:
    """Return the `max_count` values of `id_column` with the largest |t|, in their order in `biases`."""
    max_t = biases.group_by(id_column, maintain_order=True).agg(pl.col("t").abs().max()).with_row_index()
    return max_t.sort("t", descending=True, maintain_order=True).head(max_count).sort("index").select(id_column)
