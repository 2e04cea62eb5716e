"""Line and scatter charts, rendered as inline SVG. Matplotlib is imported on first use."""

import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING

import numpy as np

from fvedge.runtime.errors import require_extra
from fvedge.runtime.utils.arrays import Array

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The Okabe-Ito palette, which is distinguishable with color vision deficiency.
_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#777777")
_GRID_COLOR = "#88888844"  # visible on light and dark backgrounds
_STYLE = {
    "figure.figsize": (5.0, 3.4),
    "font.size": 9,
    "axes.autolimit_mode": "round_numbers",
    "axes.xmargin": 0,
    "axes.ymargin": 0,
    "axes.edgecolor": _GRID_COLOR,
    "axes.grid": True,
    "grid.color": _GRID_COLOR,
    "xtick.bottom": False,
    "ytick.left": False,
    "text.parse_math": False,  # labels may contain dollar signs
    "svg.fonttype": "none",  # emit text elements instead of glyph outlines
    "svg.hashsalt": "fvedge",  # deterministic element ids
}


@dataclass(frozen=True)
class Series:
    """One data series of a chart.

    Attributes:
        label: Legend entry; an empty label is omitted from the legend.
        x: N horizontal coordinates.
        y: N vertical coordinates.
        scatter: Plot markers instead of a line.
    """

    label: str
    x: Sequence[float] | Array
    y: Sequence[float] | Array
    scatter: bool = False


@dataclass(frozen=True)
class Axis:
    """The label and scale of a chart axis.

    Attributes:
        label: Axis title.
        log: Use a logarithmic scale, which omits values that are not positive.
        percent: Format the ticks as percentages, so that 0.01 is shown as 1%.
    """

    label: str
    log: bool = False
    percent: bool = False


def check_report_dependencies() -> None:
    """Check that charts can be rendered. Call this before a long computation that ends in a report.

    Raises:
        MissingDependencyError: Matplotlib is not installed.
    """
    with require_extra("report", "Writing an HTML report"):
        import_module("matplotlib")


def get_series_color(index: int) -> str:
    """Look up the color of a series.

    Args:
        index: Position of the series in its chart.

    Returns:
        A CSS color. The palette repeats after seven series.
    """
    return _COLORS[index % len(_COLORS)]


def render_chart(series_list: Sequence[Series], x_axis: Axis, y_axis: Axis) -> str:
    """Render a chart without title or legend, which the page adds as HTML.

    Args:
        series_list: The data. Points that are not finite are omitted.
        x_axis: The horizontal axis.
        y_axis: The vertical axis.

    Returns:
        An `<svg>` element for inclusion in HTML, with all text escaped.

    Raises:
        MissingDependencyError: Matplotlib is not installed.
    """
    check_report_dependencies()
    from matplotlib import style

    buffer = io.StringIO()
    with style.context(["default", _STYLE]):  # "default" overrides the user's matplotlibrc
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        _create_figure(series_list, x_axis, y_axis).savefig(buffer, format="svg", transparent=True, metadata=metadata)
    # Inline SVG needs neither the XML prolog nor the namespace declarations.
    svg = "<svg" + buffer.getvalue().partition("<svg")[2]
    start_tag, separator, content = svg.partition(">")
    return re.sub(r' xmlns(:\w+)?="[^"]*"', "", start_tag) + separator + content


def _create_figure(series_list: Sequence[Series], x_axis: Axis, y_axis: Axis) -> "Figure":
    from matplotlib.figure import Figure
    from matplotlib.ticker import NullLocator

    figure = Figure(layout="constrained")
    axes = figure.add_subplot(
        xlabel=x_axis.label,
        ylabel=y_axis.label,
        xscale="log" if x_axis.log else "linear",
        yscale="log" if y_axis.log else "linear",
    )
    for figure_axis, axis in ((axes.xaxis, x_axis), (axes.yaxis, y_axis)):
        figure_axis.set_major_formatter(_format_percent_tick if axis.percent else _format_tick)
        figure_axis.set_minor_locator(NullLocator())
    for index, series in enumerate(series_list):
        x, y = np.asarray(series.x, float), np.asarray(series.y, float)
        is_valid = _get_valid_mask(x, x_axis) & _get_valid_mask(y, y_axis)
        line_format = "o" if series.scatter or is_valid.sum() == 1 else "-"
        axes.plot(x[is_valid], y[is_valid], line_format, color=get_series_color(index), markersize=4, clip_on=False)
    return figure


def _get_valid_mask(values: Array, axis: Axis) -> Array:
    mask: Array = np.isfinite(values) & (values > 0 if axis.log else True)
    return mask


def _format_tick(value: float, _position: float) -> str:
    return f"{value:g}"


def _format_percent_tick(value: float, _position: float) -> str:
    return f"{100 * value:g}%"
