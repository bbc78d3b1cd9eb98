"""The six rules' scores of correct and incorrect answers, as a grid of histograms."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

_TITLES = {
    "last": "Last PRM score",
    "mean": "Average of PRM scores",
    "min": "Minimum of PRM scores",
    "product": "Product of PRM scores",
    "sum": "Sum of PRM scores",
    "max": "Maximum of PRM scores",
}


def draw_histograms(values: Mapping[str, np.ndarray], correct: np.ndarray, auroc: Mapping[str, float]) -> Figure:
    figure = Figure(figsize=(12, 6.6), layout="constrained")
    for axes, (rule, title) in zip(figure.subplots(2, 3).flat, _TITLES.items(), strict=True):
        # A few long answers stretch the sum's axis, so it needs finer bins.
        right_edge, bins = (max(float(values[rule].max()), 1.0), 60) if rule == "sum" else (1.0, 25)
        edges = np.linspace(0, right_edge, bins + 1).tolist()
        for label, colour, members in (("Correct", "tab:blue", correct), ("Incorrect", "tab:red", ~correct)):
            axes.hist(values[rule][members], edges, density=True, alpha=0.55, color=colour, label=label)
        axes.set(title=title, xlabel="Score", ylabel="Density", xlim=(0, right_edge))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(title=f"AUROC {auroc[rule]:.3f}", frameon=False)
    return figure
