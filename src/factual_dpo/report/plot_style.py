"""What the report's figures have in common."""

from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from factual_dpo.console import printable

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
# Okabe and Ito's colours, which colour-blind readers can tell apart, and one of Tol's.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#882255")
MARKERS = "osD^vPX"  # one fewer, so that a colour comes again with another marker
_MAX_NAME = 36

LegendEntry = tuple[Line2D, str]


def short_name(name: str) -> str:
    name = " ".join(printable(name).split())
    return name if len(name) <= _MAX_NAME else f"{name[: _MAX_NAME // 2]}…{name[-_MAX_NAME // 2 + 1 :]}"


def size_with_legend(figure: Figure, rows: list[list[LegendEntry]], *, width: float, height: float) -> None:
    """The legend goes below, where it hides no line, and the figure grows by its rows."""
    figure.set_size_inches(width, height + 0.21 * len(rows))
    if not rows:
        return
    columns = max(map(len, rows))
    blank = Line2D([], [], linestyle=""), ""
    # matplotlib fills a legend column by column.
    entries = [row[column] if column < len(row) else blank for column in range(columns) for row in rows]
    handles, names = zip(*entries, strict=True)
    figure.legend(handles, names, loc="outside lower center", ncols=columns)
