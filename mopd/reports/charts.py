"""Charts, as SVG images that a page can hold."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

STYLE = {
    "figure.figsize": (4.6, 2.9),
    "figure.dpi": 72,  # as in SVG, so that text is measured once
    "font.size": 9,
    "svg.fonttype": "none",
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#999999",
    "legend.frameon": False,
    "legend.fontsize": 8,
}
MOST_POINTS = 500

Points = Sequence[tuple[float, float | None]]


class Chart(NamedTuple):
    title: str
    url: str


@matplotlib.rc_context(STYLE)  # type: ignore[arg-type]
def lines(
    title: str, series: Mapping[str, Points], levels: Mapping[str, float | None] | None = None, percent: bool = False
) -> Chart | None:
    """Values by update. A series' level is a dashed line in its colour. None if there is nothing to draw."""
    known = {name: [(x, y) for x, y in points if y is not None] for name, points in series.items()}
    if not (known := {name: points for name, points in known.items() if points}):
        return None
    axes, drawn = Figure().subplots(), []
    for name, points in known.items():
        means = np.array([part.mean(0) for part in np.array_split(np.array(points), min(len(points), MOST_POINTS))])
        drawn += axes.plot(*means.T, marker="o" if len(means) <= 12 else "", markersize=3, linewidth=1.5)
        if (level := (levels or {}).get(name)) is not None:
            axes.axhline(level, color=drawn[-1].get_color(), linestyle="--", linewidth=1)
    axes.legend(drawn, list(known))
    axes.set_xlabel("update")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    if percent:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _finish(title, axes)


@matplotlib.rc_context(STYLE)  # type: ignore[arg-type]
def bars(title: str, seconds: Mapping[str, float]) -> Chart | None:
    if not seconds:
        return None
    axes = Figure().subplots()
    axes.bar_label(axes.barh(list(seconds), list(seconds.values()), height=0.6), fmt="{:,.1f}", padding=3)
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.set_xlabel("seconds")
    return _finish(title, axes)


def _finish(title: str, axes: Axes) -> Chart:
    figure = axes.get_figure(root=True)
    assert figure
    FigureCanvasSVG(figure)
    box = figure.get_tightbbox().padded(0.1)  # With "tight", matplotlib would draw the figure twice.
    figure.savefig(svg := io.BytesIO(), format="svg", bbox_inches=box, metadata={"Date": None})
    return Chart(title, "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode())
