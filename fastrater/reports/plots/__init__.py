"""The report's plots. Each module yields those of its plots that apply to the fit."""

from fastrater.reports.plots.bias import draw_bias_plots
from fastrater.reports.plots.canvas import Plot
from fastrater.reports.plots.convergence import draw_convergence_plots
from fastrater.reports.plots.curves import draw_curve_plots
from fastrater.reports.plots.measures import draw_measure_plots
from fastrater.reports.plots.raters import draw_rater_plots
from fastrater.reports.tables import ReportTables


def draw_all_plots(tables: ReportTables) -> list[Plot]:
    """Return every plot that applies to the fit, in the order of the page."""
    functions = (draw_rater_plots, draw_measure_plots, draw_curve_plots, draw_bias_plots, draw_convergence_plots)
    return [plot for draw_plots in functions for plot in draw_plots(tables)]
