"""The page: one file with its figures inside, and no script."""

from base64 import b64encode
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from factual_dpo.evaluation.results import BASE
from factual_dpo.report import tables
from factual_dpo.report.model_report import ModelReport


def render_page(name: str, reports: list[ModelReport], plots: dict[str, Path]) -> str:
    environment = Environment(
        loader=PackageLoader("factual_dpo.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    runs = [trained for report in reports for trained in report.runs]
    return environment.get_template("page.html.jinja").render(
        name=name,
        reports=reports,
        planned=len(runs),
        finished=sum(trained.status == "finished" for trained in runs),
        missing=_missing_results(reports),
        damaged=[gap for report in reports for gap in report.gaps],
        images={plot: b64encode(path.read_bytes()).decode() for plot, path in plots.items()},
        tables=tables,
    )


def _missing_results(reports: list[ModelReport]) -> list[tuple[str, str, str]]:
    """Each run that lacks results: its folder, its state, and what is known of the cause."""
    missing = []
    for report in reports:
        anything_evaluated = any(arm.evaluated_seeds for arm in report.arms)
        for arm in report.arms:
            if arm.label == BASE and anything_evaluated and not arm.evaluated_seeds:
                missing.append((f"{report.model}/{BASE}", "not evaluated", ""))
            for trained in arm.runs:
                if trained.status != "finished":
                    step = f" at step {trained.step} of {trained.max_steps}" if trained.max_steps else ""
                    missing.append((trained.run.name, trained.status + step, trained.error or ""))
                elif anything_evaluated and trained.run.seed not in arm.evaluated_seeds:
                    missing.append((trained.run.name, "not evaluated", ""))
                elif not trained.final:
                    missing.append((trained.run.name, "no reward margin", "No validation pair has labels that differ."))
    return missing
