"""All that the report says of one model. It keeps means only, so that the items can be dropped."""

import json
from dataclasses import dataclass
from typing import Any

from factual_dpo.decision.ranking import usefulness_of
from factual_dpo.decision.verdict import Verdict, judge_model
from factual_dpo.evaluation.results import BASE, Arm, ModelResults
from factual_dpo.evaluation.training_results import FINAL_METRICS, TrainedRun
from factual_dpo.report.answers import SideBySide, side_by_side
from factual_dpo.report.measures import Estimates, Measure, estimate_measures, measures_of
from factual_dpo.report.settings import settings_of
from factual_dpo.runs.folders import SweepFolder


@dataclass(frozen=True)
class ModelReport:
    model: str
    verdict: Verdict
    arms: list[Arm]  # the base model first
    measures: dict[str, list[Measure]]  # by split
    estimates: Estimates
    usefulness: str  # the metric that hallucinations are weighed against
    answers: SideBySide | None
    settings: dict[str, str]
    rows: list[dict[str, Any]]  # of results.csv

    @property
    def runs(self) -> list[TrainedRun]:
        return [trained for arm in self.arms for trained in arm.training]

    @property
    def shown_split(self) -> str:
        return "test" if self.measures["test"] else "validation"


def report_model(sweep: SweepFolder, results: ModelResults, max_hallucinated: float | None = None) -> ModelReport:
    verdict = judge_model(results, max_hallucinated)
    measures = {split: measures_of(results, split) for split in ("test", "validation")}
    estimates: Estimates = {}
    for split, measured in measures.items():
        estimates |= estimate_measures(results, measured, compare=split == "test")
    return ModelReport(
        model=results.model,
        verdict=verdict,
        arms=[arm.without_items() for arm in results.arms.values()],
        measures=measures,
        estimates=estimates,
        usefulness=usefulness_of(results),
        answers=side_by_side(sweep, results, verdict),
        settings=settings_of(sweep, results),
        rows=_rows(results),
    )


def _rows(results: ModelResults) -> list[dict[str, Any]]:
    """A row for each planned run, finished or not, and one for the base model once it is evaluated."""
    rows = []
    for arm in results.arms.values():
        point = results.grid.get(arm.variant or "", {})
        for trained in arm.training:
            row = {
                "model": results.model,
                "arm": trained.run.arm,
                "variant": arm.variant,
                **{key: json.dumps(value) if isinstance(value, list | dict) else value for key, value in point.items()},
                "factuality_lambda": arm.factuality_lambda,
                "seed": trained.run.seed,
                "status": trained.status,
                "steps": trained.step,
                **{name: trained.final.get(name) for name in FINAL_METRICS},
            }
            rows.append((row, arm.evaluations.get(trained.run.seed)))
    if base := results.arms[BASE].evaluations.get(0):
        rows.append(({"model": results.model, "arm": BASE}, base))
    for row, evaluation in rows:
        for section, items in evaluation.sections.items() if evaluation else ():
            means = items.drop(columns="prompt_id").mean().dropna()
            row.update({f"{section}/{metric}": mean for metric, mean in means.items()})
    return [row for row, _ in rows]
