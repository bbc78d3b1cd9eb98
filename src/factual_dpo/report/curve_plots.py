"""One model's training curves."""

from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from factual_dpo.evaluation.training_results import CURVES
from factual_dpo.report.model_report import ModelReport
from factual_dpo.report.plot_style import MARKERS, short_name, size_with_legend
from factual_dpo.report.wording import name_of

_TITLES = dict(zip(CURVES, ("Loss", "Reward / Margin", "Factual log-ratio"), strict=True))
_MAX_POINTS = 60


def training_curves(report: ModelReport) -> Figure | None:
    """A panel for each curve that was logged: training without a reference, or without labels, has only a loss."""
    metrics = [metric for metric in CURVES if any(np.isfinite(run.curves[metric]).any() for run in report.runs)]
    if not metrics:
        return None
    figure = Figure()
    panels = figure.subplots(len(metrics), sharex=True, squeeze=False).ravel()
    lambdas = sorted({arm.factuality_lambda for arm in report.arms if arm.factuality_lambda is not None})
    colours = dict(zip(lambdas, colormaps["viridis"](np.linspace(0.85, 0.0, len(lambdas))), strict=True))
    markers = dict(zip(dict.fromkeys(arm.variant for arm in report.arms), cycle(["", *MARKERS])))
    for axes, metric in zip(panels, metrics, strict=True):
        for arm in report.arms:
            if not (seeds := [curve for run in arm.training if len(curve := run.curves[metric].dropna())]):
                continue
            curve = _mean_curve(seeds)
            look: dict[str, Any] = {"label": short_name(name_of(arm.label)), "gid": "mean curve" if seeds[1:] else None}
            look |= {"marker": markers[arm.variant] or ("o" if len(curve) == 1 else ""), "markersize": 4}
            if arm.factuality_lambda is None:
                look.update(color="#666666", linestyle="--", zorder=3)
            else:
                look.update(color=colours[arm.factuality_lambda])
            axes.plot(curve["step"], curve[metric], markevery=len(curve) // 8 + 1, **look)
        axes.set(ylabel=_TITLES[metric])
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    panels[-1].set(xlabel="Training step")
    figure.suptitle(short_name(report.model), fontsize=11)
    size_with_legend(figure, width=6.8, height=1.1 + 1.5 * len(metrics))
    return figure


def _mean_curve(seeds: list[pd.Series]) -> pd.DataFrame:
    """The mean over seeds, and over neighbouring steps where there are many: single batches are noisy."""
    curve = pd.concat(seeds).groupby(level="step").mean().reset_index()
    return curve.groupby(curve.index // -(-len(curve) // _MAX_POINTS)).mean()
