"""Figures, colours and labels that all plots share.

pyplot is never imported, and Matplotlib's global settings are changed only during `SvgFigure.render_svg`.
"""

import io
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from fastrater.results.text import escape_unprintable

BLUE = "#2f6db5"
GRAY = "#aab2bf"
TEXT_COLOR = "#1d2430"
# The first six are from Okabe and Ito's colour-blind-safe palette.
COLORS = ("#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#555555")
FIGURE_WIDTH = 10.0  # inches
_RASTER_DPI = 150
_MAX_LABEL_LENGTH = 22
# These warnings are harmless: the SVG stores text, which the viewer draws with its fonts.
_MISSING_GLYPH_PATTERN = "Glyph|Matplotlib currently does not support"


class SvgFigure(Figure):
    """A figure that renders itself as SVG, so that a notebook displays it without a Matplotlib backend."""

    def render_svg(self) -> str:
        """Return the figure as a reproducible SVG document."""
        buffer = io.StringIO()
        original_dpi = self.dpi
        self.dpi = _RASTER_DPI
        with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fastrater"}), warnings.catch_warnings():
            warnings.filterwarnings("ignore", _MISSING_GLYPH_PATTERN)
            FigureCanvasSVG(self).print_svg(buffer, metadata={"Date": None})  # savefig would draw the figure twice
        self.dpi = original_dpi
        return buffer.getvalue()

    _repr_svg_ = render_svg


@dataclass(frozen=True)
class Plot:
    """A figure with its caption."""

    name: str  # the key in the result of `figures`
    section: str  # the id of its section in page.html
    caption: str
    figure: SvgFigure


def create_panels(
    height: float,
    row_count: int = 1,
    column_count: int = 1,
    *,
    width: float = FIGURE_WIDTH,
    sharey: bool = False,
    width_ratios: Sequence[float] | None = None,
) -> tuple[SvgFigure, list[Axes]]:
    """Return a figure and its panels, in row-major order. `height` and `width` are in inches."""
    figure = SvgFigure(figsize=(width, height), layout=ConstrainedLayoutEngine(hspace=0.07, wspace=0.03))
    panels = list(
        figure.subplots(row_count, column_count, squeeze=False, sharey=sharey, width_ratios=width_ratios).flat
    )
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=9)
        set_title(axes, "")
    return figure, panels


def set_title(axes: Axes, text: str) -> None:
    """Set a panel's title at a fixed y, which saves Matplotlib from computing its position at every draw."""
    axes.set_title(text, fontsize=10, y=1.0)


def format_label(text: str, max_length: int = _MAX_LABEL_LENGTH) -> str:
    """Shorten user-supplied text to `max_length` characters, and escape it so that it is not parsed as mathtext."""
    text = escape_unprintable(text)
    if len(text) > max_length:
        text = text[: max_length // 2] + "…" + text[1 - max_length // 2 :]
    return text.replace("$", r"\$")


def separate_labels(positions: np.ndarray, min_gap: float) -> np.ndarray:
    """Return label positions [label] that are at least `min_gap` apart, minimising the largest displacement.

    After subtracting `min_gap` times each label's rank, this is isotonic regression in the maximum norm. Its solution
    is the midpoint of the running maximum from the left and the running minimum from the right.
    """
    order = np.argsort(positions, kind="stable")
    offsets = min_gap * np.arange(len(positions))
    targets = positions[order] - offsets
    running_max = np.maximum.accumulate(targets)
    running_min = np.minimum.accumulate(targets[::-1])[::-1]
    separated = np.empty(len(positions))
    separated[order] = (running_max + running_min) / 2 + offsets
    return separated
