"""Write a fit's report.html, figures and Excel workbook. Matplotlib is imported only when a figure is drawn."""

from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from fastrater.errors import InputError, format_option
from fastrater.fitting.interface import Fit, get_fit_state, load
from fastrater.fitting.output import REPORT_FILE_NAME
from fastrater.parallel import use_threads
from fastrater.ratings.reader import Source
from fastrater.reports.tables import ReportTables
from fastrater.storage.files import write_atomically

if TYPE_CHECKING:
    from matplotlib.figure import Figure

type FiguresByName = dict[str, Figure]  # evaluated lazily, so that signatures resolve without Matplotlib


def report(
    fit: Fit | str | PathLike[str],
    out: str | PathLike[str] | None = None,
    *,
    bias: str | Iterable[str] = (),
    data: Source | None = None,
    cut: str | float | None = None,
    workbook: bool = False,
    threads: int | None = None,
) -> Path:
    """Write a self-contained HTML report of findings, plots, tables and a methods paragraph, and return its path.

    Args:
        fit: a Fit, or the path of a fit.h5 or of its directory.
        out: the .html file to write. The default is report.html in the fit's output directory or, if it has none,
            in the working directory.
        bias: additional pairs to test for bias, such as "rater:language". Each name is a facet or a grouping column.
        data: the file or data frame that contains the grouping columns. The default is the fit's input file.
        cut: the cut score: the fair average that a person needs to pass. The default is the fit's cut score.
        workbook: also write the tables, with every row, to an .xlsx file with the same name as `out`.
        threads: the number of threads. The default is one per available core.

    Raises:
        InputError: if `out` is not an .html file, or `fit`, `bias` or `cut` is invalid.
    """
    from fastrater.reports.page import render_page

    if isinstance(fit, Fit):
        output_directory = get_fit_state(fit).output_directory or Path()
    else:
        output_directory = Path(fit) if Path(fit).is_dir() else Path(fit).parent
        fit = load(fit)
    report_path = output_directory / REPORT_FILE_NAME if out is None else Path(out)
    if report_path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The {format_option('out')} option must name an .html file, not {report_path}.")
    with use_threads(threads), write_atomically(report_path) as temporary_path:
        tables = ReportTables.from_fit(fit, bias, data, cut)
        temporary_path.write_text(render_page(tables), encoding="utf-8")
        if workbook:
            from fastrater.reports.workbook import write_workbook

            write_workbook(tables, report_path.with_suffix(".xlsx"))
    return report_path


def figures(
    fit: Fit, *, bias: str | Iterable[str] = (), data: Source | None = None, cut: str | float | None = None
) -> FiguresByName:
    """Return the report's plots as Matplotlib figures, by name.

    The names are "raters", "leaderboard", "wright", "categories", "expected", "intervals", "bias-<facet>-<facet>" and
    "convergence". Plots that do not apply to the fit are omitted.

    Args:
        fit: the result of `fit` or `load`.
        bias: additional pairs to plot, such as "rater:language". Each name is a facet or a grouping column.
        data: the file or data frame that contains the grouping columns. The default is the fit's input file.
        cut: the cut score to draw on the leaderboard. The default is the fit's cut score.
    """
    from fastrater.reports.plots import draw_all_plots

    tables = ReportTables.from_fit(fit, bias, data, cut)
    return {plot.name: plot.figure for plot in draw_all_plots(tables)}
