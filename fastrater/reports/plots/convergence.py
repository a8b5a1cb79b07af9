"""Draw histograms of R-hat and effective sample size (ESS), and trace plots of the slowest-mixing quantities."""

from collections.abc import Iterator

import numpy as np

from fastrater.inference.convergence import MAX_RHAT, MIN_ESS
from fastrater.inference.result import ESTIMATE_COLUMNS
from fastrater.reports.plots.canvas import BLUE, COLORS, TEXT_COLOR, Plot, create_panels, format_label, set_title
from fastrater.reports.tables import ReportTables

_MAX_TRACE_PLOTS = 4
_MAX_POINTS_PER_CHAIN = 400
_RHAT_COLUMN = ESTIMATE_COLUMNS.index("rhat")
_ESS_COLUMN = ESTIMATE_COLUMNS.index("ess")
# The title, column and target value of each histogram.
_HISTOGRAMS = (("R-hat", _RHAT_COLUMN, MAX_RHAT), ("Effective sample size", _ESS_COLUMN, MIN_ESS))


def draw_convergence_plots(tables: ReportTables) -> Iterator[Plot]:
    """Yield the plot "convergence", if the fit has draws. Each trace plot shows a quantity's lowest-ESS element."""
    draws = tables.state.draws
    if draws is None:
        return
    estimates = tables.state.result.estimates
    ess = {name: estimates[name][..., _ESS_COLUMN] for name in draws.list_variables() if name in estimates}
    min_ess = {name: np.nanmin(values) for name, values in ess.items() if np.isfinite(values).any()}
    if not min_ess:
        return
    traced_names = sorted(min_ess, key=lambda name: min_ess[name])[:_MAX_TRACE_PLOTS]
    row_count = 1 + (len(traced_names) + 1) // 2
    figure, panels = create_panels(2.0 * row_count, row_count, 2)

    for axes, (title, column, target) in zip(panels, _HISTOGRAMS, strict=False):
        values = np.concatenate([estimate[..., column].ravel() for estimate in estimates.values()]).astype(np.float64)
        axes.hist(values[np.isfinite(values)], 50, histtype="stepfilled", color=BLUE)
        axes.axvline(target, color=TEXT_COLOR, linestyle="--", linewidth=1)
        set_title(axes, f"{title} of every quantity; the line is at {target}")

    trace_panels = panels[len(_HISTOGRAMS) :]
    for axes, name in zip(trace_panels, traced_names, strict=False):
        element, element_ids = draws.locate_element(name, int(np.nanargmin(ess[name])))
        chains = draws.read_variable(name, element=element)  # [chain, draw]
        draw_count = chains.shape[1]
        draw_indices = np.arange(0, draw_count, draw_count // _MAX_POINTS_PER_CHAIN + 1)
        for chain, color in zip(chains, COLORS, strict=False):
            axes.plot(draw_indices, chain[draw_indices], color=color, linewidth=0.5, alpha=0.8)
        label = " ".join([name, *map(format_label, element_ids)])
        set_title(axes, f"{label}: ESS {min_ess[name]:,.0f}")
    for axes in trace_panels[len(traced_names) :]:
        axes.remove()
    caption = (
        "The traces show the quantities with the minimum effective sample size (ESS), in one colour per chain. "
        "The chains should overlap, and show no trend."
    )
    yield Plot("convergence", "convergence", caption, figure)
