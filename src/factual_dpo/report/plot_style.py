"""What the report's charts have in common. Each mark has a `gid`, which names its sentence in the caption."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from factual_dpo.console import printable
from factual_dpo.evaluation.results import Arm
from factual_dpo.report.model_report import ModelReport

STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a `$` in a model's name is a `$`
    "font.size": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "legend.fontsize": 9.5,
    "legend.handlelength": 2.6,
    "figure.constrained_layout.use": True,
}
RING: dict[str, Any] = {"marker": "o", "markersize": 15, "fillstyle": "none", "color": "black", "ls": "", "zorder": 5}
# Okabe and Ito's colours, which colour-blind readers can tell apart, and one of Tol's.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#882255")
MARKERS = "osD^vPX"  # one fewer, so that a colour comes again with another marker
_MAX_NAME = 36
_LEGEND_CHARACTERS = 14  # to the inch


class Point(NamedTuple):
    value: float
    low: float
    high: float
    all_seeds: bool = True


def evaluated(report: ModelReport, arm: Arm, section: str, metric: str) -> Point | None:
    """The tables' mean, with its 95% interval."""
    for (label, measure, control), mean in report.estimates.items():
        if (label, measure.section, measure.metric, control) == (arm.label, section, metric, None):
            return Point(mean.value, *(mean.interval or (mean.value, mean.value)), mean.seeds >= len(arm.runs))
    return None


def look_of(number: int) -> dict[str, Any]:
    return {"color": COLOURS[number % len(COLOURS)], "marker": MARKERS[number % len(MARKERS)]}


def short_name(name: str) -> str:
    name = " ".join(printable(name).split())
    return name if len(name) <= _MAX_NAME else f"{name[: _MAX_NAME // 2]}…{name[-_MAX_NAME // 2 + 1 :]}"


def per_cent(share: float, _: object) -> str:
    """A tick's label. An axis's margin can reach beyond what a share can be."""
    return f"{round(100 * share, 6):zg}%" if 0 <= round(share, 9) <= 1 else ""


def draw_series(
    axes: Axes, points: Sequence[tuple[Point | None, Point | None]], spread: str, **look: Any
) -> np.ndarray | None:
    """Join the points in their order, each with bars of the kind `spread`. Returns their x, y, lowest and highest y."""
    if not any(x and y for x, y in points):
        return None
    # A point without results is NaN, which breaks the line there.
    table = np.array([(*x, *y) if x and y else [np.nan] * 8 for x, y in points], dtype=float)
    x, left, right, _, y, low, high, all_seeds = table.T
    colour, is_joined = look["color"], (np.hypot(np.diff(x), np.diff(y)) > 0).any()
    look = {"linewidth": 2, "markersize": 6.5, "zorder": 3, "linestyle": "-" if is_joined else ""} | look
    is_broken = is_joined and np.diff(np.flatnonzero(np.isfinite(y))).max() > 1
    axes.plot(x, y, **look, gid="broken line" if is_broken else "line" if is_joined else "points")
    for bars, at, start, end in ((axes.vlines, x, low, high), (axes.hlines, y, left, right)):
        if (end > start).any():
            bars(at, start, end, color=colour, alpha=0.35, linewidth=1, gid=spread)
    if (few := all_seeds == 0).any():
        axes.scatter(x[few], y[few], 42, marker=look["marker"], fc="white", ec=colour, zorder=4, gid="hollow")
    return np.array([x, y, low, high])


def size_with_legend(figure: Figure, *, width: float, height: float) -> None:
    """The legend names each line that has a label. It goes below, where it hides none, and the figure grows by it."""
    named = (line for axes in figure.axes for line in axes.lines if not str(line.get_label()).startswith("_child"))
    lines = list({(line.get_label(), str(line.get_color()), line.get_marker()): line for line in named}.values())
    longest = max(len(str(line.get_label())) for line in lines)
    columns = max(1, int(width * _LEGEND_CHARACTERS / (longest + 8)))
    lines = [line for column in range(columns) for line in lines[column::columns]]  # matplotlib fills by column
    figure.set_size_inches(width, height + 0.21 * -(-len(lines) // columns))
    figure.legend(handles=lines, loc="outside lower center", ncols=columns)
