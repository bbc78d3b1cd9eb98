"""Which charts a report has, and their captions. A chart needs results, and its caption tells of what is drawn."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from matplotlib import style
from matplotlib.figure import Figure

from factual_dpo.figures import save_figure
from factual_dpo.report.curve_plots import training_curves
from factual_dpo.report.lambda_plots import Quantity, against_lambda
from factual_dpo.report.model_report import ModelReport
from factual_dpo.report.plot_style import STYLE
from factual_dpo.report.trade_off import trade_off

_AGAINST_LAMBDA = {
    "reward_margin": Quantity("Reward / Margin on validation", "reward_margin", is_share=False),
    "accuracy": Quantity("Reward accuracy on validation", "accuracy"),
    "factual_logratio": Quantity("Factual log-ratio on validation", "factual_logratio", is_share=False),
    "hallucination_rate": Quantity("Hallucinated, on test", "hallucinated", "generation-test"),
    "per_token_accuracy": Quantity("Per-token accuracy on test", "accuracy_per_token", "pairs-test"),
}
# By a mark's `gid`. The template says what a chart measures, and only these sentences say how it is drawn.
MARKS = {
    "line": "A solid line joins the values of λ in rising order.",
    "broken line": "A line breaks at a λ without results.",
    "dashed": "Plain DPO has no λ, so its dashed line is level.",
    "limit": "The dashed line is the most hallucinations that you allow.",
    "intervals": "Thin bars are 95% intervals.",
    "seeds": "Shading runs from the lowest seed to the highest.",
    "mean curve": "The curves are means over seeds.",
    "hollow": "A hollow marker lacks some of its seeds.",
    "ruled out": "† marks an arm that is ruled out.",
}


class Chart(NamedTuple):
    png: Path
    marks: str  # the end of its caption


def plot_files(reports: list[ModelReport]) -> list[str]:
    """Every file that `save_plots` may write or remove."""
    names = ["trade_off", *_AGAINST_LAMBDA, *(f"training_curves-{report.model}" for report in reports)]
    return [f"{name}.{suffix}" for name in names for suffix in ("png", "pdf")]


def save_plots(reports: list[ModelReport], folder: Path) -> dict[str, Chart]:
    charts = {}
    with style.context(["default", STYLE]):  # a user's own settings could send the labels through TeX
        for name, figure in draw_plots(reports):
            if figure:
                charts[name] = Chart(save_figure(figure, folder / name)[0], marks_in(figure))
    for file in map(Path, plot_files(reports)):
        if file.stem not in charts:  # an earlier report's would pass for this one's
            (folder / file).unlink(missing_ok=True)
    return charts


def draw_plots(reports: list[ModelReport]) -> Iterator[tuple[str, Figure | None]]:
    yield "trade_off", trade_off(reports)
    yield from ((name, against_lambda(reports, quantity)) for name, quantity in _AGAINST_LAMBDA.items())
    yield from ((f"training_curves-{report.model}", training_curves(report)) for report in reports)


def marks_in(figure: Figure) -> str:
    drawn = {artist.get_gid() for axes in figure.axes for artist in axes.get_children()}
    return " ".join(sentence for mark, sentence in MARKS.items() if mark in drawn)
