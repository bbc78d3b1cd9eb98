"""The report's first chart: what each λ pays, in right answers or completeness, for fewer hallucinations."""

from itertools import product
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import Bbox

from factual_dpo.evaluation.results import BASE, Arm
from factual_dpo.report import plot_style as style
from factual_dpo.report.model_report import ModelReport
from factual_dpo.report.plot_style import Point
from factual_dpo.report.wording import name_of

_USEFULNESS = {"right": "Right answers", "completeness": "Completeness"}
_MOST_STACKED = 3  # panels; a phone has room for one column
# In points. A label's gap from its marker, and the directions that it may take from there, the upper right first.
_GAPS = (6, 9, 17, 26, 38, 54, 75)
_DIRECTIONS = [np.array([np.cos(angle), np.sin(angle)]) for angle in np.radians(np.arange(45, 405, 22.5))]
_MARKER_RADIUS = 5

Label = tuple[str, tuple[float, float], str]  # its text, its point and its colour


def trade_off(reports: list[ModelReport]) -> Figure | None:
    """A panel for each model whose trained arms have scored answers."""
    shown = [report for report in reports if any(all(_point(report, arm)) for arm in report.arms[1:])]
    if not shown:
        return None
    figure, columns = Figure(), 1 if len(shown) <= _MOST_STACKED else 2
    rows, variants = -(-len(shown) // columns), list(dict.fromkeys(arm.variant for it in shown for arm in it.arms))
    labels = []
    for place, report in enumerate(shown, 1):
        axes = figure.add_subplot(rows, columns, place, xmargin=0.1, ymargin=0.1)
        axes.set_title(style.short_name(report.model) if reports[1:] else "", fontsize=11)
        labels.append(_draw(axes, report, variants))
    style.size_with_legend(figure, width=5.4 * columns, height=4.2 if rows == 1 else 3.4 * rows)
    figure.draw_without_rendering()  # labels need the final layout
    for axes, own in zip(figure.axes, labels, strict=True):
        _place(axes, own)
    return figure


def _point(report: ModelReport, arm: Arm) -> tuple[Point | None, Point | None]:
    section = f"generation-{report.shown_split}"
    return style.evaluated(report, arm, section, report.usefulness), style.evaluated(
        report, arm, section, "hallucinated"
    )


def _draw(axes: Axes, report: ModelReport, variants: list[str | None]) -> list[Label]:
    series: dict[tuple[str | None, str | None], list[Arm]] = {}  # a variant's λ together, and each other arm alone
    for arm in report.arms:
        series.setdefault((arm.variant, arm.label if arm.factuality_lambda is None else None), []).append(arm)
    labels, ring = [], None
    for (variant, alone), arms in series.items():
        name = name_of(alone).removeprefix("the ") if alone else variant or "λ-tuned"
        look: dict[str, Any] = style.look_of(variants.index(variant)) | {"label": style.short_name(name)}
        if alone:
            look |= (
                {"marker": "*", "markersize": 13, "color": "black", "zorder": 2} if alone == BASE else {"marker": "x"}
            )
        points = [_point(report, arm) for arm in arms]
        style.draw_series(axes, points, "intervals", **look)
        names: dict[tuple[float, float], list[str]] = {}  # arms that coincide share a label
        for arm, (x, y) in zip(arms, points, strict=True):
            if x and y:
                text = f"{arm.factuality_lambda:g}" if not alone else "untrained" if alone == BASE else "DPO"
                at = round(x.value, 9), round(y.value, 9)
                names.setdefault(at, []).append(text + "†" * (arm.label in report.verdict.ruled_out))
                ring = at if arm.label == report.verdict.ship else ring
        labels += [("λ=" * (not alone) + ", ".join(own), at, look["color"]) for at, own in names.items()]
    if ring:
        name = "" if axes.get_title() else f": {name_of(report.verdict.ship or '')}"  # panels share the legend
        axes.plot(*ring, **style.RING, label=style.short_name(f"to ship{name}"))
    if (most := report.verdict.max_hallucinated) is not None:
        axes.axhline(most, color="0.3", ls="--", lw=1.2, label=f"at most {100 * most:g}%", gid="limit")
    for axis, title in ((axes.xaxis, _USEFULNESS[report.usefulness]), (axes.yaxis, "Hallucinated")):
        axis.set_label_text(f"{title}, on {report.shown_split}")
        axis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10]))
        axis.set_major_formatter(style.per_cent)
    return labels


def _place(axes: Axes, labels: list[Label]) -> None:
    """Each label takes the nearest free place, with a thread to its point where that is not beside it."""
    pixels = axes.figure.dpi / 72
    markers = [line for line in axes.lines if line.get_marker() != "None"]
    lines = [axes.transData.transform(line.get_xydata()) for line in markers]
    along = np.concatenate([np.linspace(line[:-1], line[1:], 30).reshape(-1, 2) for line in lines])
    taken = [
        Bbox([centre, centre]).padded(pixels * max(_MARKER_RADIUS, line.get_markersize() / 2))
        for line, centres in zip(markers, lines, strict=True)
        for centre in centres[np.isfinite(centres).all(axis=1)]
    ]
    for text, at, colour in labels:
        look: dict[str, Any] = {"ha": "center", "va": "center", "fontsize": 10, "color": colour, "in_layout": False}
        size = np.array((trial := axes.text(0, 0, text, **look)).get_window_extent().padded(pixels).size)
        trial.remove()
        centre, places = axes.transData.transform(at), []
        for gap, direction in product(_GAPS, _DIRECTIONS):
            offset = direction * gap * pixels + direction / abs(direction).max() * size / 2
            box = Bbox([centre + offset - size / 2, centre + offset + size / 2])
            is_outside = axes.bbox.count_contains(box.corners()) < 4
            cost = 1000 * (box.count_overlaps(taken) + is_outside) + 15 * (box.count_contains(along) > 0) + gap
            places.append((cost, gap, offset / pixels, box))
        _, gap, offset, box = min(places, key=lambda place: place[0])
        thread = {"arrowstyle": "-", "color": colour, "lw": 0.6, "shrinkA": 0, "shrinkB": 3} if gap > _GAPS[1] else None
        look |= {"gid": "ruled out" if "†" in text else None, "bbox": {"fc": "white", "lw": 0, "alpha": 0.7, "pad": 0}}
        axes.annotate(text, at, offset, textcoords="offset points", arrowprops=thread, zorder=6, **look)
        taken.append(box)
