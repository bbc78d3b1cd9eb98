"""The report's figures."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps, style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from factual_dpo.console import printable
from factual_dpo.evaluation.results import BASE
from factual_dpo.figures import save_figure
from factual_dpo.report.model_report import ArmReport, ModelReport
from factual_dpo.report.training_results import CURVES

_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a `$` in a model's name is a `$`
    "font.size": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlesize": 11,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "legend.fontsize": 9.5,
    "legend.handlelength": 2.6,
    "figure.constrained_layout.use": True,
}
# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = "osD^vPX"
_LAMBDA_LABEL = "λ (Factuality Margin Penalty)"
_CURVE_LABELS = ("Loss", "Reward / Margin", "Factual answer's log-ratio")
_MAX_CURVE_POINTS = 60
_MAX_NAME = 36


@dataclass(frozen=True)
class _Point:
    value: float
    low: float
    high: float
    all_seeds: bool


_PointOf = Callable[[ModelReport, ArmReport], _Point | None]
_Legend = list[tuple[Any, str]]


def save_plots(reports: list[ModelReport], folder: Path) -> dict[str, Path]:
    """Draw every figure that has results, and the main one always. Returns each one's PNG by its name."""
    with style.context(["default", _STYLE]):  # a user's own settings could send the labels through TeX
        return {name: save_figure(figure, folder / name)[0] for name, figure in draw_plots(reports)}


def draw_plots(reports: list[ModelReport]) -> Iterator[tuple[str, Figure]]:
    for name, label in (
        ("reward_margin", "Reward / Margin"),
        ("accuracy", "Reward accuracy"),
        ("factual_logratio", "Factual answer's log-ratio"),
    ):
        if name == "reward_margin" or _has_points(reports, _over_seeds(name)):
            yield name, _against_lambda(reports, _over_seeds(name), label, share=name == "accuracy")
    for name, section, metric, label in (
        ("hallucination_rate", "generation-test", "hallucinated", "Hallucination rate on test"),
        ("per_token_accuracy", "pairs-test", "accuracy_per_token", "Per-token accuracy on test"),
    ):
        if _has_points(reports, point_of := _with_interval(section, metric)):
            yield name, _against_lambda(reports, point_of, label, share=True)
    for report in reports:
        if any(len(trained.curves) for trained in report.runs):
            yield f"training_curves-{report.model}", _training_curves(report)


def _over_seeds(metric: str) -> _PointOf:
    def point_of(report: ModelReport, arm: ArmReport) -> _Point | None:
        values = arm.finals(metric)
        return _Point(fmean(values), min(values), max(values), len(values) == len(arm.runs)) if values else None

    return point_of


def _with_interval(section: str, metric: str) -> _PointOf:
    def point_of(report: ModelReport, arm: ArmReport) -> _Point | None:
        measure = next((m for m in report.measures["test"] if (m.section, m.metric) == (section, metric)), None)
        mean = report.estimates.get((arm.label, measure, None)) if measure else None
        if mean is None:
            return None
        return _Point(mean.value, *(mean.interval or (mean.value, mean.value)), mean.seeds >= len(arm.runs))

    return point_of


def _has_points(reports: list[ModelReport], point_of: _PointOf) -> bool:
    return any(point_of(report, arm) for report in reports for arm in report.arms)


def _against_lambda(reports: list[ModelReport], point_of: _PointOf, label: str, *, share: bool) -> Figure:
    figure = Figure()
    axes = figure.subplots()
    legends = []
    variants = list(dict.fromkeys(arm.variant for report in reports for arm in report.arms))
    for report, model_colour in zip(reports, cycle(_COLOURS)):
        legend: _Legend = []
        for variant, marker, own_colour in zip(variants, cycle(_MARKERS), cycle(_COLOURS)):
            points = [(arm, point_of(report, arm)) for arm in report.arms if arm.variant == variant]
            name = _short(report.model) + (f" + {_short(variant)}" if variant else "")
            # Colour tells models apart, and variants where there is only one model.
            legend += _draw_series(axes, points, name, model_colour if len(reports) > 1 else own_colour, marker)
        legends.append(legend)

    lambdas = sorted({arm.factuality_lambda or 0.0 for report in reports for arm in report.arms})
    span = lambdas[-1] if lambdas and lambdas[-1] else 1.0
    axes.set(xlabel=_LAMBDA_LABEL, ylabel=label, xlim=(-0.04 * span, 1.04 * span))
    if len(lambdas) > 1 and np.diff(lambdas).min() >= span / 13:
        axes.set_xticks(lambdas, [f"{value:g}" for value in lambdas])
    if share:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    if not any(legends):
        axes.text(0.5, 0.5, "No finished run has this figure", ha="center", color="grey", transform=axes.transAxes)
        axes.set_yticks([])
    entries = [entry for legend in legends for entry in legend]
    longest = max((len(name) for _, name in entries), default=0)
    _finish(figure, entries, columns=2 if longest <= 40 else 1, width=6.8, height=4.0)
    return figure


def _draw_series(
    axes: Axes, points: list[tuple[ArmReport, _Point | None]], name: str, colour: str, marker: str
) -> _Legend:
    legend: _Legend = []
    tuned = [(arm.factuality_lambda, point) for arm, point in points if arm.factuality_lambda is not None]
    if any(point for _, point in tuned):
        # A λ without results is NaN, which breaks the line there.
        x, y, low, high = np.array([(at, *((p.value, p.low, p.high) if p else [np.nan] * 3)) for at, p in tuned]).T
        (line,) = axes.plot(x, y, color=colour, marker=marker, linewidth=2, markersize=6.5, zorder=3)
        axes.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)
        axes.vlines(x, low, high, color=colour, alpha=0.45, linewidth=1.2)  # a lone point has no band
        partial = [point is not None and not point.all_seeds for _, point in tuned]
        axes.scatter(x[partial], y[partial], s=42, marker=marker, facecolor="white", edgecolor=colour, zorder=4)
        legend.append((line, f"{name} (λ-tuned)"))
    for arm, point in points:
        if point and arm.factuality_lambda is None:
            dashes, kind = (":", "untrained") if arm.label == BASE else ("--", "baseline")
            legend.append(
                (axes.axhline(point.value, color=colour, linestyle=dashes, linewidth=1.5), f"{name} ({kind})")
            )
            if arm.label != BASE:
                axes.axhspan(point.low, point.high, color=colour, alpha=0.06, linewidth=0)
    return legend


def _training_curves(report: ModelReport) -> Figure:
    figure = Figure()
    panels = figure.subplots(1, len(CURVES))
    lambdas = sorted({arm.factuality_lambda for arm in report.arms if arm.factuality_lambda is not None})
    colours = dict(zip(lambdas, colormaps["viridis"](np.linspace(0.85, 0.0, len(lambdas))), strict=True))
    markers = dict(zip(dict.fromkeys(arm.variant for arm in report.arms), cycle(["", *_MARKERS])))
    legend: _Legend = []
    for arm in report.arms:
        if not any(len(trained.curves) for trained in arm.runs):
            continue
        look: dict[str, Any] = {"marker": markers[arm.variant], "markevery": 0.15, "markersize": 4, "linewidth": 1.5}
        if arm.factuality_lambda is None:
            look.update(color="#666666", linestyle="--", zorder=3)
        else:
            look.update(color=colours[arm.factuality_lambda])
        curves = _mean_curves([trained.curves for trained in arm.runs if len(trained.curves)])
        for axes, metric in zip(panels, CURVES, strict=True):
            curve = curves[metric].dropna()
            lone = {"marker": look["marker"] or "o", "markevery": None} if len(curve) < 2 else {}
            axes.plot(curve.index, curve.to_numpy(), **look | lone)
        legend.append((Line2D([], [], **look | {"markevery": None}), _short(arm.label)))
    for axes, label in zip(panels, _CURVE_LABELS, strict=True):
        axes.set(xlabel="Step", ylabel=label)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    figure.suptitle(_short(report.model), fontsize=11)
    longest = max(len(name) for _, name in legend)
    _finish(figure, legend, columns=min(len(legend), 120 // (longest + 8)), width=11, height=3.3)
    return figure


def _mean_curves(seeds: list[pd.DataFrame]) -> pd.DataFrame:
    """The mean over seeds, and over neighbouring steps where there are many: single batches are noisy."""
    curves = pd.concat(seeds).groupby(level="step").mean().reset_index()
    window = -(-len(curves) // _MAX_CURVE_POINTS)
    return curves.groupby(curves.index // window).mean().set_index("step")


def _finish(figure: Figure, legend: _Legend, *, columns: int, width: float, height: float) -> None:
    """The legend goes below, where it hides no line, and the figure grows by its rows."""
    rows = -(-len(legend) // columns)
    figure.set_size_inches(width, height + 0.21 * rows)
    if legend:
        handles, names = zip(*legend, strict=True)
        figure.legend(handles, names, loc="outside lower center", ncols=columns)


def _short(name: str) -> str:
    name = " ".join(printable(name).split())
    return name if len(name) <= _MAX_NAME else f"{name[: _MAX_NAME // 2]}…{name[-_MAX_NAME // 2 + 1 :]}"
