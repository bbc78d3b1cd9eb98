"""A result against λ: for each model a solid line with markers, and plain DPO dashed."""

from dataclasses import dataclass
from itertools import product
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from factual_dpo.evaluation.results import Arm
from factual_dpo.report import plot_style as style
from factual_dpo.report.model_report import ModelReport
from factual_dpo.report.plot_style import Point, short_name

_MOST_LINES = 4
_X_LABEL = "λ (Factuality Margin Penalty)"


@dataclass(frozen=True)
class Quantity:
    label: str
    metric: str
    section: str | None = None  # of the evaluation; without one, it is training's own figure on validation
    is_share: bool = True

    def of(self, report: ModelReport, arm: Arm) -> Point | None:
        if self.section:
            return style.evaluated(report, arm, self.section, self.metric)
        values = arm.finals(self.metric)
        return Point(fmean(values), min(values), max(values), len(values) == len(arm.runs)) if values else None


def against_lambda(reports: list[ModelReport], quantity: Quantity) -> Figure | None:
    """Up to a few lines share a panel. With more, each model gets its own, and colour tells the variants apart."""
    reports = [report for report in reports if any(quantity.of(report, arm) for arm in report.arms[1:])]
    if not reports:
        return None
    figure = Figure()
    variants = list(dict.fromkeys(arm.variant for report in reports for arm in report.arms))
    is_shared = len(reports) == 1 or len(reports) * len(variants) <= _MOST_LINES
    shown = [reports] if is_shared else [[report] for report in reports]
    rows, columns = (1, 1) if is_shared else (-(-len(shown) // 2), 2)
    lambdas = sorted({arm.factuality_lambda or 0.0 for report in reports for arm in report.arms})
    for place, own in enumerate(shown, 1):
        axes = figure.add_subplot(rows, columns, place, sharey=next(iter(figure.axes), None))
        for number, (report, variant) in enumerate(product(own, variants)):
            name = " + ".join(map(short_name, filter(None, [report.model if is_shared else None, variant])))
            _draw_variant(axes, report, variant, quantity, name, style.look_of(number))
        _draw_marks(axes, own, quantity, len(variants))
        span = lambdas[-1] or 1.0
        axes.set(xlim=(-0.06 * span, 1.06 * span), ymargin=0.08, xlabel=_X_LABEL if place > len(shown) - 2 else "")
        if np.diff(lambdas).min(initial=span) >= span / (13 if is_shared else 6):
            axes.set_xticks(lambdas, [f"{value:g}" for value in lambdas])
        if quantity.is_share:
            axes.yaxis.set_major_formatter(style.per_cent)
        axes.set_title("" if is_shared else short_name(own[0].model), fontsize=10)
    (axes.set_ylabel if is_shared else figure.supylabel)(quantity.label, fontsize=11)
    style.size_with_legend(figure, width=6.8, height=4.0 if is_shared else 0.4 + 2 * rows)
    return figure


def _named(series: str, kind: str) -> str:
    return f"{series} ({kind})" if series else kind


def _draw_variant(
    axes: Axes, report: ModelReport, variant: str | None, quantity: Quantity, name: str, look: dict[str, Any]
) -> None:
    """Intervals on test are too wide for bands, which would cover each other."""
    points = {arm.factuality_lambda: quantity.of(report, arm) for arm in report.arms[1:] if arm.variant == variant}
    tuned = [(Point(at, at, at), point) for at, point in points.items() if at is not None]
    colour, spread = look["color"], "intervals" if quantity.section else "seeds"
    if (drawn := style.draw_series(axes, tuned, spread, **look, label=_named(name, "λ-tuned"))) is not None:
        x, _, low, high = drawn
        if quantity.section:  # bars at one λ cover each other, and their ends do not
            axes.scatter([*x, *x], [*low, *high], s=70, marker="_", color=colour, linewidth=1.3)
        else:
            axes.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)
    if dpo := points.get(None):  # its marker stands at both ends, beyond every λ
        label = _named(name, "plain DPO")
        axes.axhline(dpo.value, **look, ls="--", lw=1.5, markersize=4, clip_on=False, label=label, gid="dashed")
        if dpo.low < dpo.high and not quantity.section:
            axes.axhspan(dpo.low, dpo.high, color=colour, alpha=0.1, linewidth=0, gid=spread)


def _draw_marks(axes: Axes, reports: list[ModelReport], quantity: Quantity, variants: int) -> None:
    """Each model's untrained level, and a ring around its chosen λ."""
    for number, report in enumerate(reports):
        if point := quantity.of(report, report.arms[0]):
            name, colour = (short_name(report.model), style.COLOURS[number * variants]) if reports[1:] else ("", "0.3")
            axes.axhline(point.value, color=colour, linestyle=":", linewidth=1.8, label=_named(name, "untrained model"))
    for report in reports:
        for arm in report.arms:
            if arm.label == report.verdict.best_lambda and (point := quantity.of(report, arm)):
                axes.plot(arm.factuality_lambda or 0, point.value, **style.RING, label="the λ chosen on validation")
