"""Draw category probability curves and expected score curves (Uto and Ueno 2018), and Linacre's category intervals."""

import math
from collections.abc import Iterator

import matplotlib
import numpy as np
import polars as pl

from fastrater.reports.plots.canvas import COLORS, TEXT_COLOR, Plot, create_panels, format_label, set_title
from fastrater.reports.tables import ReportTables
from fastrater.statistics.averages import compute_fair_averages, compute_probabilities_at_measures, has_curves
from fastrater.statistics.categories import compute_average_thresholds

type _ElementLabels = dict[int, str]  # element code -> label

_MAX_FULLY_PLOTTED_ELEMENTS = 6  # every element of a facet of this size or smaller is selected
_MAX_LABELED_CATEGORIES = 12
_PANELS_PER_ROW = 3
_THRESHOLD_LABELS = {  # by the column that holds each category's lower bound
    "modal_from": "Most probable score\n(Andrich)",
    "thurstone": "Median score\n(Thurstone)",
    "half_point": "Mean score\n(half-point)",
}


def draw_curve_plots(tables: ReportTables) -> Iterator[Plot]:
    """Yield the plots "categories" and "expected", and with over two categories "intervals"."""
    measures = tables.measured_elements["person"]["measure"].to_numpy()
    lower, upper = np.quantile(measures, [0.001, 0.999])
    margin = 0.3 * (upper - lower) + tables.metadata.settings.uscale
    grid = np.linspace(lower - margin, upper + margin, 161)
    compared_elements: dict[str, _ElementLabels] = {}
    for facet in ("item", "rater"):
        if facet in tables.measured_elements and has_curves(tables.residual_analysis, facet):
            element_labels = _select_contrasting_elements(tables, facet)
            if len(element_labels) > 1:
                compared_elements[facet] = element_labels
    yield _draw_category_curves(tables, grid, compared_elements)
    yield _draw_expected_score_curves(tables, grid, compared_elements)
    if len(tables.metadata.scale) > 2:
        yield _draw_category_intervals(tables)


def _select_contrasting_elements(tables: ReportTables, facet: str) -> _ElementLabels:
    """Return the elements of `facet`, "item" or "rater", whose curves differ most, in order of priority."""
    table = tables.elements[facet].with_row_index().filter(pl.col("n") > 0).drop_nulls("measure")
    if facet == "item":
        candidates = [(table["measure"].arg_max(), "hardest"), (table["measure"].arg_min(), "easiest")]
    else:
        fair_averages = table["fair_average"]
        candidates = [(fair_averages.arg_min(), "most severe"), (fair_averages.arg_max(), "most lenient")]
        if any("rater" in facets for facets in tables.metadata.model.threshold_terms):
            central_ids = tables.rater_flags.filter(reason="central")["id"]
            candidates += [(table["id"].index_of(rater_id), "central") for rater_id in central_ids[:1]]
    if "slope" in table.columns:
        candidates += [(table["slope"].arg_min(), "flattest"), (table["slope"].arg_max(), "steepest")]
    if len(table) <= _MAX_FULLY_PLOTTED_ELEMENTS:
        candidates += [(row_index, "") for row_index in range(len(table))]
    candidates.append((table["measure"].arg_sort()[len(table) // 2], "median"))

    element_labels: _ElementLabels = {}
    for row_index, reason in candidates:
        assert row_index is not None
        label = format_label(table["id"][row_index])
        element_labels.setdefault(table["index"][row_index], f"{label} ({reason})" if reason else label)
    return element_labels


def _draw_category_curves(tables: ReportTables, grid: np.ndarray, compared_elements: dict[str, _ElementLabels]) -> Plot:
    """Draw each category's probability at the measures in `grid`, in up to six panels."""
    conditions: list[tuple[str | None, int, str]] = [(None, 0, "Average conditions")]  # facet, element code, title
    for facet, element_labels in compared_elements.items():
        max_panels = 5 if len(compared_elements) == 1 else {"item": 2, "rater": 3}[facet]
        conditions += [(facet, code, f"{facet} {label}") for code, label in list(element_labels.items())[:max_panels]]
    row_count = math.ceil(len(conditions) / _PANELS_PER_ROW)
    column_count = min(len(conditions), _PANELS_PER_ROW)
    figure, panels = create_panels(0.6 + 2.3 * row_count, row_count, column_count, sharey=True)
    score_labels = tables.metadata.scale.labels
    colors = _build_category_colors(len(score_labels))
    for axes, (panel_facet, code, title) in zip(panels, conditions, strict=False):
        probabilities = compute_probabilities_at_measures(tables.residual_analysis, grid, panel_facet, code)
        for category, curve in enumerate(probabilities):
            if curve.any():
                axes.plot(grid, curve, color=colors[category], linewidth=1.6)
            is_peak_visible = 0 < curve.argmax() < len(grid) - 1 or curve.max() > 0.5
            if is_peak_visible and len(score_labels) <= _MAX_LABELED_CATEGORIES:
                label_index = int(np.clip(curve.argmax(), 8, len(grid) - 9))  # keeps the label inside the panel
                label = format_label(score_labels[category], 10)
                axes.text(grid[label_index], curve[label_index] + 0.02, label, ha="center", va="bottom", fontsize=9)
        set_title(axes, title)
        axes.set(ylim=(0, 1.12), xlim=grid[[0, -1]])
    for axes in panels[len(conditions) :]:
        axes.remove()
    figure.supxlabel("Person's measure", fontsize=10)
    figure.supylabel("Probability", fontsize=10)
    caption = "Category curves: the probability of each score. A score that is never the most probable adds little."
    return Plot("categories", "scale", caption, figure)


def _draw_expected_score_curves(
    tables: ReportTables, grid: np.ndarray, compared_elements: dict[str, _ElementLabels]
) -> Plot:
    """Draw the expected score at the measures in `grid`, with one panel per compared facet."""
    analysis = tables.residual_analysis
    figure, panels = create_panels(3.8, 1, max(len(compared_elements), 1), sharey=True)
    for axes, (facet, element_labels) in zip(panels, compared_elements.items(), strict=False):
        for (code, label), color in zip(element_labels.items(), COLORS, strict=False):
            expected_scores = analysis.scores @ compute_probabilities_at_measures(analysis, grid, facet, code)
            # The space keeps ids that start with an underscore in the legend.
            axes.plot(grid, expected_scores, color=color, label=f" {label}")
        set_title(axes, f"By {facet}")
    fair_averages = compute_fair_averages(analysis, grid)
    for axes in panels:
        axes.plot(grid, fair_averages, color=TEXT_COLOR, linestyle="--", linewidth=1, label=" average")
        axes.set(xlabel="Person's measure", xlim=grid[[0, -1]])
        axes.legend(frameon=False, fontsize=8.5, loc="upper left")
    if len(analysis.scores) <= _MAX_LABELED_CATEGORIES:
        panels[0].set_yticks(analysis.scores, [format_label(label, 12) for label in tables.metadata.scale.labels])
    panels[0].set_ylabel("Expected score")
    return Plot("expected", "scale", "A person's expected score at each measure.", figure)


def _draw_category_intervals(tables: ReportTables) -> Plot:
    """Draw each category's interval on the logit scale, with one row per type of threshold."""
    score_labels = tables.metadata.scale.labels
    colors = _build_category_colors(len(score_labels))
    thresholds = compute_average_thresholds(tables.residual_analysis)
    lower = np.nanmin(list(thresholds.values())) - 1
    upper = np.nanmax(list(thresholds.values())) + 1
    is_never_modal = np.isnan(thresholds["modal_from"]) & np.isnan(thresholds["modal_to"])
    figure, (axes,) = create_panels(2.3)
    for row_index, column_name in enumerate(_THRESHOLD_LABELS):
        starts = np.nan_to_num(thresholds[column_name], nan=lower)
        categories = np.flatnonzero(~is_never_modal) if column_name == "modal_from" else np.arange(len(starts))
        widths = np.diff([*starts[categories], upper])
        axes.barh(row_index, widths, 0.7, starts[categories], color=colors[categories], alpha=0.45, edgecolor="white")
        for category, width in zip(categories, widths, strict=True):
            if width > (upper - lower) / 40:
                label = format_label(score_labels[category], 10)
                axes.text(starts[category] + width / 2, row_index, label, ha="center", va="center", fontsize=9)
    axes.set_yticks(range(len(_THRESHOLD_LABELS)), _THRESHOLD_LABELS.values())
    axes.set(xlim=(lower, upper), ylim=(2.5, -0.5), xlabel="Location of the rating, in logits")
    caption = "Each score's interval on the logit scale, by the three types of threshold."
    return Plot("intervals", "scale", caption, figure)


def _build_category_colors(category_count: int) -> np.ndarray:
    """Return RGBA colours [category, channel]."""
    return matplotlib.colormaps["viridis"](np.linspace(0.05, 0.85, category_count))
