"""Draws curves as SVG. Titles and legends are HTML, so no user's text comes near matplotlib."""

import base64
import io
from collections.abc import Sequence
from typing import TYPE_CHECKING

from t5x_metrics._src.reports.curves import Curve, has_band

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#8c8c8c"]
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "t5x_metrics",  # The same runs give the same file.
    "font.family": ["sans-serif"],
    "font.size": 9.5,
    "axes.edgecolor": "#c4c9d0",
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-4, 5),
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.spines.left": False,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "grid.color": "#e8eaed",
    "text.color": "#5b6470",
    "xtick.color": "#c4c9d0",
    "xtick.labelcolor": "#5b6470",
    "ytick.labelcolor": "#5b6470",
    "ytick.left": False,
}


def chart(curves: Sequence[tuple[str, Curve]]) -> str:
    """Takes curves with their colours, and returns a `data:` address."""
    import matplotlib.figure
    import matplotlib.style
    import matplotlib.ticker

    with matplotlib.style.context(["default", _STYLE]):
        figure = matplotlib.figure.Figure(figsize=(3.4, 2.0))
        axes = figure.add_subplot()
        for color, curve in curves:
            _draw(axes, curve, color)
        axes.xaxis.set_major_locator(
            matplotlib.ticker.MaxNLocator(4, steps=[1, 2, 5], integer=True)
        )
        axes.xaxis.set_major_formatter(matplotlib.ticker.EngFormatter(sep=""))
        axes.locator_params("y", nbins=5)
        _make_room_for_labels(axes)
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", metadata={"Date": None}, transparent=True)
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def _draw(axes: "Axes", curve: Curve, color: str) -> None:
    marker = "o" if len(curve.steps) < 25 else None
    axes.plot(curve.steps, curve.values, color=color, linewidth=1.4, marker=marker, markersize=2.5)
    if has_band(curve):
        axes.fill_between(
            curve.steps,
            curve.low,
            curve.high,
            facecolor=(color, 0.13),
            edgecolor=(color, 0.35),  # The outline shows a lone spike.
            linewidth=0.6,
        )
    if (best := curve.steps == curve.best_step).any():
        axes.plot(curve.steps[best], curve.values[best], "o", color=color, fillstyle="none", ms=8)
    if len(curve.not_finite):
        top = [1] * len(curve.not_finite)
        transform = axes.get_xaxis_transform()  # Steps across, and the share of the height up.
        axes.plot(curve.not_finite, top, "x", color=color, transform=transform, clip_on=False)


def _make_room_for_labels(axes: "Axes") -> None:
    """A label cut short would read as another number. A digit is 0.025 of the width."""
    labels = axes.yaxis.get_major_formatter().format_ticks(list(axes.get_yticks()))
    left = max(0.18, 0.035 + 0.025 * max(map(len, labels)))
    axes.set_position((left, 0.13, 0.94 - left, 0.78))
