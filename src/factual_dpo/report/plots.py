"""Which figures a report has."""

from collections.abc import Iterator
from pathlib import Path

from matplotlib import style
from matplotlib.figure import Figure

from factual_dpo.figures import save_figure
from factual_dpo.report.curve_plots import training_curves
from factual_dpo.report.lambda_plots import against_lambda, at_final_step, on_test
from factual_dpo.report.model_report import ModelReport
from factual_dpo.report.plot_style import STYLE

_MAIN = "reward_margin"
_AGAINST_LAMBDA = {
    _MAIN: at_final_step("Reward / Margin", "reward_margin"),
    "accuracy": at_final_step("Reward accuracy", "accuracy", is_share=True),
    "factual_logratio": at_final_step("Factual log-ratio", "factual_logratio"),
    "hallucination_rate": on_test("Hallucinated, on test", "generation-test", "hallucinated"),
    "per_token_accuracy": on_test("Per-token accuracy on test", "pairs-test", "accuracy_per_token"),
}


def plot_files(reports: list[ModelReport]) -> list[str]:
    """Every file that `save_plots` may write or remove."""
    names = [*_AGAINST_LAMBDA, *(f"training_curves-{report.model}" for report in reports)]
    return [f"{name}.{suffix}" for name in names for suffix in ("png", "pdf")]


def save_plots(reports: list[ModelReport], folder: Path) -> dict[str, Path]:
    """Save every figure that has results, and the main one always. Returns each one's PNG by its name."""
    with style.context(["default", STYLE]):  # a user's own settings could send the labels through TeX
        plots = {name: save_figure(figure, folder / name)[0] for name, figure in draw_plots(reports)}
    for name in _AGAINST_LAMBDA.keys() - plots.keys():  # an earlier report's, which would pass for this one's
        for suffix in ("png", "pdf"):
            (folder / f"{name}.{suffix}").unlink(missing_ok=True)
    return plots


def draw_plots(reports: list[ModelReport]) -> Iterator[tuple[str, Figure]]:
    for name, quantity in _AGAINST_LAMBDA.items():
        if name == _MAIN or quantity.has_points(reports):
            yield name, against_lambda(reports, quantity)
    for report in reports:
        if any(len(trained.curves) for trained in report.runs):
            yield f"training_curves-{report.model}", training_curves(report)
