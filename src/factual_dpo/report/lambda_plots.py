"""A result against λ: for each model a solid line with markers, and plain DPO dashed."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from factual_dpo.evaluation.results import BASE, Arm
from factual_dpo.report.model_report import ModelReport
from factual_dpo.report.plot_style import COLOURS, MARKERS, LegendEntry, short_name, size_with_legend

_LONGEST_IN_TWO_COLUMNS = 38
_MOST_LINES = 4
_X_LABEL = "λ (Factuality Margin Penalty)"


@dataclass(frozen=True)
class Point:
    value: float
    low: float
    high: float
    all_seeds: bool


Points = list[tuple[Arm, Point | None]]


@dataclass(frozen=True)
class Quantity:
    label: str
    point_of: Callable[[ModelReport, Arm], Point | None]
    is_share: bool
    banded: bool  # intervals on test are too wide for bands, which would cover each other

    def has_points(self, reports: list[ModelReport]) -> bool:
        return any(self.point_of(report, arm) for report in reports for arm in report.arms)


def at_final_step(label: str, metric: str, *, is_share: bool = False) -> Quantity:
    """Training's own validation figure, with a band from the lowest seed to the highest."""

    def point_of(report: ModelReport, arm: Arm) -> Point | None:
        values = arm.finals(metric)
        return Point(fmean(values), min(values), max(values), len(values) == len(arm.runs)) if values else None

    return Quantity(label, point_of, is_share, banded=True)


def on_test(label: str, section: str, metric: str) -> Quantity:
    """An evaluated share, with its 95% interval."""

    def point_of(report: ModelReport, arm: Arm) -> Point | None:
        for measure in report.measures["test"]:
            mean = report.estimates.get((arm.label, measure, None))
            if mean and (measure.section, measure.metric) == (section, metric):
                return Point(mean.value, *(mean.interval or (mean.value, mean.value)), mean.seeds >= len(arm.runs))
        return None

    return Quantity(label, point_of, is_share=True, banded=False)


def against_lambda(reports: list[ModelReport], quantity: Quantity) -> Figure:
    """Up to a few lines share a panel. With more, each model gets its own, and colour tells the variants apart."""
    figure = Figure()
    variants = list(dict.fromkeys(arm.variant for report in reports for arm in report.arms))
    is_shared = len(reports) == 1 or len(reports) * len(variants) <= _MOST_LINES
    shown = [reports] if is_shared else [[report] for report in reports]
    rows, columns = (1, 1) if is_shared else (-(-len(shown) // 2), 2)
    panels = figure.subplots(rows, columns, squeeze=False, sharey=True).ravel()
    lambdas = sorted({arm.factuality_lambda or 0.0 for report in reports for arm in report.arms})
    legend: dict[str, dict[str, Line2D]] = {}  # its rows
    for axes, own in zip(panels, shown, strict=False):
        for number, (report, variant) in enumerate(product(own, variants)):
            look = {"color": COLOURS[number % len(COLOURS)], "marker": MARKERS[number % len(MARKERS)]}
            name = " + ".join(map(short_name, filter(None, [report.model if is_shared else None, variant])))
            points = [(arm, quantity.point_of(report, arm)) for arm in report.arms if arm.variant == variant]
            lines = {"λ-tuned": _draw_tuned(axes, points, look, quantity.banded)}
            lines["plain DPO"] = _draw_baseline(axes, points, look, quantity.banded)
            legend.setdefault(name, {}).update({_named(name, kind): line for kind, line in lines.items() if line})
        _draw_marks(axes, own, quantity, len(variants), legend)
        _label(axes, lambdas, quantity, most_ticks=13 if is_shared else 6)
        axes.set_title("" if is_shared else short_name(own[0].model), fontsize=10)
    for axes in panels[len(shown) :]:
        axes.remove()

    if is_shared:
        panels[0].set(xlabel=_X_LABEL, ylabel=quantity.label)
    else:
        figure.supylabel(quantity.label, fontsize=11)
        for axes in panels[len(shown) - 2 : len(shown)]:
            axes.set(xlabel=_X_LABEL)
    entries = [[(line, text) for text, line in row.items()] for row in legend.values() if row]
    if not entries:
        panels[0].text(0.5, 0.5, "No finished run has this", ha="center", color="grey", transform=panels[0].transAxes)
        panels[0].set_yticks([])
    size_with_legend(figure, _fitting(entries), width=6.8, height=4.0 if is_shared else 0.4 + 2 * rows)
    return figure


def _named(series: str, kind: str) -> str:
    return f"{series} ({kind})" if series else kind


def _label(axes: Axes, lambdas: list[float], quantity: Quantity, most_ticks: int) -> None:
    span = lambdas[-1] or 1.0
    axes.set(xlim=(-0.06 * span, 1.06 * span))
    axes.margins(y=0.08)
    if len(lambdas) > 1 and np.diff(lambdas).min() >= span / most_ticks:
        axes.set_xticks(lambdas, [f"{value:g}" for value in lambdas])
    if quantity.is_share:
        axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")


def _draw_tuned(axes: Axes, points: Points, look: dict[str, Any], banded: bool) -> Line2D | None:
    tuned = [(arm.factuality_lambda, point) for arm, point in points if arm.factuality_lambda is not None]
    if not any(point for _, point in tuned):
        return None
    # A λ without results is NaN, which breaks the line there.
    x, y, low, high = np.array([(at, *((p.value, p.low, p.high) if p else [np.nan] * 3)) for at, p in tuned]).T
    colour = look["color"]
    (line,) = axes.plot(x, y, **look, linewidth=2, markersize=6.5, zorder=3)
    axes.vlines(x, low, high, color=colour, alpha=0.45, linewidth=1.3)  # under a band too: a lone point has none
    if banded:
        axes.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)
    else:  # bars at one λ cover each other, and their ends do not
        axes.scatter([*x, *x], [*low, *high], s=70, marker="_", color=colour, linewidth=1.3)
    partial = [point is not None and not point.all_seeds for _, point in tuned]
    axes.scatter(x[partial], y[partial], s=42, marker=look["marker"], facecolor="white", edgecolor=colour, zorder=4)
    return line


def _draw_baseline(axes: Axes, points: Points, look: dict[str, Any], banded: bool) -> Line2D | None:
    """Its line's marker stands at both ends, beyond every λ."""
    point = next((point for arm, point in points if arm.factuality_lambda is None and arm.label != BASE), None)
    if point is None:
        return None
    if banded:
        axes.axhspan(point.low, point.high, color=look["color"], alpha=0.1, linewidth=0)
    return axes.axhline(point.value, **look, linestyle="--", linewidth=1.5, markersize=4, clip_on=False)


def _draw_marks(
    axes: Axes, reports: list[ModelReport], quantity: Quantity, variants: int, legend: dict[str, dict[str, Line2D]]
) -> None:
    """Each model's untrained level, and a ring around its chosen λ."""
    for number, report in enumerate(reports):
        if point := quantity.point_of(report, report.arms[0]):
            name, colour = (short_name(report.model), COLOURS[number * variants]) if reports[1:] else ("", "#555555")
            line = axes.axhline(point.value, color=colour, linestyle=":", linewidth=1.8)
            legend[f"untrained {name}"] = {_named(name, "untrained model"): line}
    for report in reports:
        arm = next((arm for arm in report.arms if arm.label == report.verdict.best_lambda), None)
        if arm and (point := quantity.point_of(report, arm)):
            ring: dict[str, Any] = {"marker": "o", "markersize": 15, "fillstyle": "none", "color": "black"}
            (line,) = axes.plot([arm.factuality_lambda or 0], [point.value], **ring, linestyle="none", zorder=5)
            legend["the ring"] = {"the λ chosen on validation": line}


def _fitting(rows: list[list[LegendEntry]]) -> list[list[LegendEntry]]:
    entries = [entry for row in rows for entry in row]
    if any(len(name) > _LONGEST_IN_TWO_COLUMNS for _, name in entries):
        return [[entry] for entry in entries]
    single = [row[0] for row in rows if len(row) == 1]
    return [row for row in rows if len(row) > 1] + [single[start : start + 2] for start in range(0, len(single), 2)]
