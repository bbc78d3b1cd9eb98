"""A result against λ: for each model a solid line with markers, and its baseline dashed."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle
from statistics import fmean

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from factual_dpo.evaluation.results import BASE
from factual_dpo.report.model_report import ArmReport, ModelReport
from factual_dpo.report.plot_style import COLOURS, MARKERS, LegendEntry, short_name, size_with_legend

_LONGEST_IN_TWO_COLUMNS = 38
_STAGGER = 0.012  # of the axis' width


@dataclass(frozen=True)
class Point:
    value: float
    low: float
    high: float
    all_seeds: bool


@dataclass(frozen=True)
class Quantity:
    label: str
    point_of: Callable[[ModelReport, ArmReport], Point | None]
    is_share: bool
    banded: bool  # intervals on test are too wide for bands, which would cover each other

    def has_points(self, reports: list[ModelReport]) -> bool:
        return any(self.point_of(report, arm) for report in reports for arm in report.arms)


def at_final_step(label: str, metric: str, *, is_share: bool = False) -> Quantity:
    """Training's own validation figure, with a band from the lowest seed to the highest."""

    def point_of(report: ModelReport, arm: ArmReport) -> Point | None:
        values = arm.finals(metric)
        return Point(fmean(values), min(values), max(values), len(values) == len(arm.runs)) if values else None

    return Quantity(label, point_of, is_share, banded=True)


def on_test(label: str, section: str, metric: str) -> Quantity:
    """An evaluated share, with its 95% interval."""

    def point_of(report: ModelReport, arm: ArmReport) -> Point | None:
        for measure in report.measures["test"]:
            mean = report.estimates.get((arm.label, measure, None))
            if mean and (measure.section, measure.metric) == (section, metric):
                return Point(mean.value, *(mean.interval or (mean.value, mean.value)), mean.seeds >= len(arm.runs))
        return None

    return Quantity(label, point_of, is_share=True, banded=False)


def against_lambda(reports: list[ModelReport], quantity: Quantity) -> Figure:
    figure = Figure()
    axes = figure.subplots()
    lambdas = sorted({arm.factuality_lambda or 0.0 for report in reports for arm in report.arms})
    span = lambdas[-1] or 1.0
    variants = list(dict.fromkeys(arm.variant for report in reports for arm in report.arms))
    series = [
        # Colour tells models apart, and variants where there is only one model.
        (report, variant, model_colour if len(reports) > 1 else variant_colour, marker)
        for report, model_colour in zip(reports, cycle(COLOURS))
        for variant, variant_colour, marker in zip(variants, cycle(COLOURS), cycle(MARKERS))
    ]
    # Error bars at one λ stand side by side.
    reach = 0.0 if quantity.banded else span * _STAGGER * min(len(series) - 1, 5) / 2
    legend = []
    for (report, variant, colour, marker), shift in zip(series, np.linspace(-reach, reach, len(series)), strict=True):
        points = [(arm, quantity.point_of(report, arm)) for arm in report.arms if arm.variant == variant]
        name = short_name(report.model) + (f" + {short_name(variant)}" if variant else "")
        tuned = _draw_tuned(axes, points, colour, marker, shift, quantity.banded)
        baseline = _draw_levels(axes, points, colour, quantity.banded)
        entries = ((tuned, f"{name} (λ-tuned)"), (baseline, f"{name} (baseline)"))
        legend.append([(line, text) for line, text in entries if line])
    if any(quantity.point_of(report, report.arms[0]) for report in reports):
        colour = COLOURS[0] if len(reports) == 1 else "#666666"
        legend.append([(Line2D([], [], color=colour, linestyle=":"), "base model, untrained")])

    axes.set(xlabel="λ (Factuality Margin Penalty)", ylabel=quantity.label, xlim=(-0.05 * span, 1.05 * span))
    if len(lambdas) > 1 and np.diff(lambdas).min() >= span / 13:
        axes.set_xticks(lambdas, [f"{value:g}" for value in lambdas])
    if quantity.is_share:
        axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    if not any(legend):
        axes.text(0.5, 0.5, "No finished run has this figure", ha="center", color="grey", transform=axes.transAxes)
        axes.set_yticks([])
    size_with_legend(figure, _fitting([row for row in legend if row]), width=6.8, height=4.0)
    return figure


def _draw_tuned(
    axes: Axes, points: list[tuple[ArmReport, Point | None]], colour: str, marker: str, shift: float, banded: bool
) -> Line2D | None:
    tuned = [(arm.factuality_lambda + shift, point) for arm, point in points if arm.factuality_lambda is not None]
    if not any(point for _, point in tuned):
        return None
    # A λ without results is NaN, which breaks the line there.
    x, y, low, high = np.array([(at, *((p.value, p.low, p.high) if p else [np.nan] * 3)) for at, p in tuned]).T
    (line,) = axes.plot(x, y, color=colour, marker=marker, linewidth=2, markersize=6.5, zorder=3)
    axes.vlines(x, low, high, color=colour, alpha=0.55, linewidth=1.3)  # under a band too: a lone point has none
    if banded:
        axes.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)
    partial = [point is not None and not point.all_seeds for _, point in tuned]
    axes.scatter(x[partial], y[partial], s=42, marker=marker, facecolor="white", edgecolor=colour, zorder=4)
    return line


def _draw_levels(axes: Axes, points: list[tuple[ArmReport, Point | None]], colour: str, banded: bool) -> Line2D | None:
    """The arms that have no λ. Returns the baseline's line."""
    baseline = None
    for arm, point in points:
        if point and arm.label == BASE:
            axes.axhline(point.value, color=colour, linestyle=":", linewidth=1.5)
        elif point and arm.factuality_lambda is None:
            baseline = axes.axhline(point.value, color=colour, linestyle="--", linewidth=1.5)
            if banded:
                axes.axhspan(point.low, point.high, color=colour, alpha=0.1, linewidth=0)
    return baseline


def _fitting(rows: list[list[LegendEntry]]) -> list[list[LegendEntry]]:
    entries = [entry for row in rows for entry in row]
    too_wide = any(len(name) > _LONGEST_IN_TWO_COLUMNS for _, name in entries)
    return [[entry] for entry in entries] if too_wide else rows
