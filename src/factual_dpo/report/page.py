"""Pages: each is one file with its figures inside, and no script."""

import re
import shlex
from base64 import b64encode
from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from factual_dpo.console import path_argument
from factual_dpo.evaluation.results import BASE
from factual_dpo.report import tables, wording
from factual_dpo.report.model_report import ModelReport

_SENTENCE_END = re.compile(r"(?<=\.) (?=[A-Z])")


def render(template: str, **values: Any) -> str:
    environment = Environment(
        loader=PackageLoader("factual_dpo.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(sentences=_SENTENCE_END.split, words=wording.words, name=wording.name_of)
    environment.filters["card"] = wording.card_words
    return environment.get_template(template).render(today=date.today(), **values)


def render_report(name: str, folder: Path, reports: list[ModelReport], plots: Mapping[str, tuple[Path, str]]) -> str:
    runs = [trained for report in reports for trained in report.runs]
    shipping = [it.verdict for it in reports if it.verdict.ship not in (None, BASE)]
    return render(
        "report.html.jinja",
        name=name,
        reports=reports,
        export=_export_command(folder, shipping[0].max_hallucinated) if shipping else None,
        planned=len(runs),
        finished=sum(trained.status == "finished" for trained in runs),
        missing=_missing_results(reports),
        damaged=[gap for report in reports for gap in report.verdict.gaps],
        images={plot: (b64encode(png.read_bytes()).decode(), marks) for plot, (png, marks) in plots.items()},
        tables=tables,
        concerned=wording.concerned,
    )


def _export_command(folder: Path, limit: float | None) -> tuple[str, str]:
    """And where to run it. A page gets passed around, so it holds no absolute path."""
    folder, here = folder.resolve(), Path.cwd()
    is_below = folder.is_relative_to(here) and folder != here
    path = str(folder.relative_to(here)) if is_below else folder.name
    command = f"factual-dpo export {shlex.quote(path_argument(path))} --output_dir my-model --merge"
    command += "" if limit is None else f" --max_hallucinated {limit}"
    return command, f"in the folder that holds {Path(path).parts[0]}"


def _missing_results(reports: list[ModelReport]) -> list[tuple[str, str, str]]:
    """Each run that lacks results: its folder, its state, and what is known of the cause."""
    missing = []
    for report in reports:
        anything_evaluated = any(arm.evaluations for arm in report.arms)
        for arm in report.arms:
            if arm.label == BASE and anything_evaluated and not arm.evaluations:
                missing.append((f"{report.model}/{BASE}", "not evaluated", ""))
            for trained in arm.training:
                if trained.status != "finished":
                    step = f" at step {trained.step} of {trained.max_steps}" if trained.max_steps else ""
                    missing.append((trained.run.name, trained.status + step, trained.error or ""))
                elif anything_evaluated and trained.run.seed not in arm.evaluations:
                    missing.append((trained.run.name, "not evaluated", ""))
    return missing
