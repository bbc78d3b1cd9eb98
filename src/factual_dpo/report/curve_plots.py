"""One model's training curves."""

from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from factual_dpo.evaluation.training_results import CURVES
from factual_dpo.report.model_report import ModelReport
from factual_dpo.report.plot_style import MARKERS, LegendEntry, short_name, size_with_legend
from factual_dpo.report.wording import name_of

_LABELS = ("Loss", "Reward / Margin", "Factual log-ratio")
_MAX_POINTS = 60
_LEGEND_CHARACTERS = 80  # that fit the figure's width


def training_curves(report: ModelReport) -> Figure:
    figure = Figure()
    panels = figure.subplots(len(CURVES), sharex=True)
    lambdas = sorted({arm.factuality_lambda for arm in report.arms if arm.factuality_lambda is not None})
    colours = dict(zip(lambdas, colormaps["viridis"](np.linspace(0.85, 0.0, len(lambdas))), strict=True))
    markers = dict(zip(dict.fromkeys(arm.variant for arm in report.arms), cycle(["", *MARKERS])))
    legend: list[LegendEntry] = []
    for arm in report.arms:
        seeds = [trained.curves for trained in arm.training if len(trained.curves)]
        if not seeds:
            continue
        look: dict[str, Any] = {"marker": markers[arm.variant], "markersize": 4, "linewidth": 1.5}
        if arm.factuality_lambda is None:
            look.update(color="#666666", linestyle="--", zorder=3)
        else:
            look.update(color=colours[arm.factuality_lambda])
        curves = _mean_curves(seeds)
        for axes, metric in zip(panels, CURVES, strict=True):
            curve = curves[metric].dropna()
            visible = look | {"marker": look["marker"] or "o"} if len(curve) == 1 else look
            axes.plot(curve.index, curve.to_numpy(), markevery=len(curve) // 8 + 1, **visible)
        legend.append((Line2D([], [], **look), short_name(name_of(arm.label))))
    for axes, label in zip(panels, _LABELS, strict=True):
        axes.set(ylabel=label)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    panels[-1].set(xlabel="Training step")
    figure.suptitle(short_name(report.model), fontsize=11)
    columns = _LEGEND_CHARACTERS // (max(len(name) for _, name in legend) + 8)
    rows = [legend[start : start + columns] for start in range(0, len(legend), columns)]
    size_with_legend(figure, rows, width=6.8, height=5.6)
    return figure


def _mean_curves(seeds: list[pd.DataFrame]) -> pd.DataFrame:
    """The mean over seeds, and over neighbouring steps where there are many: single batches are noisy."""
    curves = pd.concat(seeds).groupby(level="step").mean().reset_index()
    window = -(-len(curves) // _MAX_POINTS)
    return curves.groupby(curves.index // window).mean().set_index("step")
