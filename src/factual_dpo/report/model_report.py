"""All that the report says of one model. It keeps means only, so that the items can be dropped."""

import json
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from factual_dpo.decision.verdict import ModelVerdict, judge_model
from factual_dpo.evaluation.results import BASE, ModelResults
from factual_dpo.report.answers import SideBySide, side_by_side
from factual_dpo.report.cautions import Caution, cautions_of
from factual_dpo.report.measures import Estimates, Measure, estimate_measures, measures_of
from factual_dpo.report.settings import settings_of
from factual_dpo.report.training_results import FINAL_METRICS, TrainedRun, read_trained_run
from factual_dpo.runs.folders import SweepFolder


@dataclass(frozen=True)
class ArmReport:
    label: str
    name: str
    factuality_lambda: float | None
    variant: str | None
    runs: list[TrainedRun]
    evaluated_seeds: frozenset[int]

    def finals(self, metric: str) -> list[float]:
        """The value of each finished seed."""
        return [trained.final[metric] for trained in self.runs if metric in trained.final]

    def final_mean(self, metric: str) -> float | None:
        return fmean(values) if (values := self.finals(metric)) else None


@dataclass(frozen=True)
class ModelReport:
    model: str
    verdict: ModelVerdict
    arms: list[ArmReport]  # the base model first
    measures: dict[str, list[Measure]]  # by split
    estimates: Estimates
    answers: SideBySide | None
    settings: dict[str, str]
    cautions: list[Caution]
    gaps: list[str]
    rows: list[dict[str, Any]]  # of results.csv

    @property
    def runs(self) -> list[TrainedRun]:
        return [trained for arm in self.arms for trained in arm.runs]

    @property
    def names(self) -> dict[str, str]:
        return {arm.label: arm.name for arm in self.arms}

    @property
    def shown_split(self) -> str:
        return "test" if self.measures["test"] else "validation"


def report_model(sweep: SweepFolder, results: ModelResults) -> ModelReport:
    gaps = list(results.gaps)
    trained = {label: [read_trained_run(sweep, run, gaps) for run in arm.runs] for label, arm in results.arms.items()}
    verdict = judge_model(results)
    measures = {split: measures_of(results, split) for split in ("test", "validation")}
    estimates: Estimates = {}
    for split, measured in measures.items():
        estimates |= estimate_measures(results, measured, compare=split == "test")
    verifier = next((done.verifier for done in reversed(results.evaluations) if done.verifier), {})
    return ModelReport(
        model=results.model,
        verdict=verdict,
        arms=[
            ArmReport(label, arm.name, arm.factuality_lambda, arm.variant, trained[label], frozenset(arm.evaluations))
            for label, arm in results.arms.items()
        ],
        measures=measures,
        estimates=estimates,
        answers=side_by_side(sweep, results, verdict),
        settings=settings_of(sweep, results, verifier),
        cautions=cautions_of(results, trained, verdict),
        gaps=gaps,
        rows=_rows(results, trained, sweep.manifest().get("grid", {})),
    )


def _as_cell(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, list | dict) else value


def _rows(
    results: ModelResults, trained_by_arm: dict[str, list[TrainedRun]], grid: dict[str, dict[str, Any]]
) -> list[dict[str, Any]]:
    """A row for each planned run, finished or not, and one for the base model once it is evaluated."""
    rows = []
    for arm in results.arms.values():
        for trained in trained_by_arm[arm.label]:
            row = {
                "model": results.model,
                "arm": trained.run.arm,
                "variant": arm.variant,
                **{key: _as_cell(value) for key, value in grid.get(arm.variant or "", {}).items()},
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
