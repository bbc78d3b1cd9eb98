"""A sweep's evaluation results, read back item by item. What is missing or damaged is named, and left out whole."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from factual_dpo.errors import NewerFormatError, UserError
from factual_dpo.evaluation.statistics import Estimate, estimate, paired_difference
from factual_dpo.runs.folders import SweepFolder, SweepRun
from factual_dpo.storage import read_json, read_records

BASE = "base"
UNSEEN = "-unseen"  # ends the name of a benchmark without the questions that were in the training data


@dataclass(frozen=True)
class Evaluation:
    """One model's finished evaluation. A section has a row for each item id: `prompt_id`, and each metric."""

    folder: Path
    sections: dict[str, pd.DataFrame]
    tolerances: dict[str, float]
    verifier: dict[str, Any]
    warnings: list[str]


@dataclass
class Arm:
    label: str
    factuality_lambda: float | None = None  # `base` and `dpo` have none
    variant: str | None = None
    runs: list[SweepRun] = field(default_factory=list)
    evaluations: dict[int, Evaluation] = field(default_factory=dict)  # by seed; the base model's is under 0

    def scores(self, section: str, metric: str) -> pd.DataFrame | None:
        """A row for each item, with its `prompt_id` and a column for each seed."""
        found = self._items_by_seed(section, metric)
        if not found:
            return None
        table = pd.DataFrame({seed: items[metric] for seed, items in found.items()})
        prompt_ids = pd.concat([items["prompt_id"] for items in found.values()])
        return table.assign(prompt_id=prompt_ids[~prompt_ids.index.duplicated()])

    def average(self, section: str, metric: str) -> float | None:
        """The mean without its interval, which is what takes time."""
        columns = [items[metric].to_numpy() for items in self._items_by_seed(section, metric).values()]
        values = np.concatenate(columns or [np.empty(0)])
        return float(np.nanmean(values)) if np.isfinite(values).any() else None

    def mean(self, section: str, metric: str) -> Estimate | None:
        table = self.scores(section, metric)
        return None if table is None else estimate(_by_seed(table), _prompts(table))

    def minus(self, control: "Arm", section: str, metric: str, best_of: int = 1) -> Estimate | None:
        """The paired difference on the items and seeds that both have."""
        ours, theirs = self.scores(section, metric), control.scores(section, metric)
        if ours is None or theirs is None:
            return None
        ours, theirs = ours.align(theirs, join="inner", axis=0 if control.label == BASE else None)
        return paired_difference(_by_seed(ours), _by_seed(theirs), _prompts(ours), best_of)

    def _items_by_seed(self, section: str, metric: str) -> dict[int, pd.DataFrame]:
        return {
            seed: evaluation.sections[section]
            for seed, evaluation in self.evaluations.items()
            if metric in evaluation.sections.get(section, ())
        }


@dataclass(frozen=True)
class ModelResults:
    model: str
    arms: dict[str, Arm]  # base, then each variant's baseline and its λ in rising order
    gaps: list[str]  # results that should be there, and cannot be used

    @property
    def evaluations(self) -> list[Evaluation]:
        return [evaluation for arm in self.arms.values() for evaluation in arm.evaluations.values()]

    def namesake(self, arm: Arm, name: str) -> Arm | None:
        """The `dpo` or `lambda-0` arm to compare with: that of the arm's own variant, or else the plain one."""
        own = self.arms.get(f"{name}+{arm.variant}") if arm.variant else None
        return own or self.arms.get(name)


def read_results(sweep: SweepFolder) -> Iterator[ModelResults]:
    """One model at a time, so that a large sweep is never in memory whole."""
    runs_by_model: dict[str, list[SweepRun]] = {}
    for run in sweep.runs():
        if any(name in ("", "..") or Path(name).name != name for name in (run.model, run.label)):
            raise UserError(f"{sweep.manifest_file} names the run `{run.name}`, which is no folder of this sweep.")
        runs_by_model.setdefault(run.model, []).append(run)
    for model, runs in runs_by_model.items():
        yield _read_model(sweep, model, runs)


@contextmanager
def gap_if_damaged(path: Path, sweep: SweepFolder, gaps: list[str]) -> Iterator[None]:
    """Read a result file inside this block: one that is torn, or is not ours, becomes a gap."""
    try:
        yield
    except NewerFormatError:
        raise  # a verdict without that file would mislead
    except (ValueError, KeyError, TypeError, AttributeError, OSError):
        gaps.append(f"{path.relative_to(sweep.path)} is damaged or unreadable, and is left out.")


def _read_model(sweep: SweepFolder, model: str, runs: list[SweepRun]) -> ModelResults:
    results = ModelResults(model, {BASE: Arm(BASE)}, [])
    if base := _read_evaluation(sweep.base_eval_folder(model), sweep, results.gaps):
        results.arms[BASE].evaluations[0] = base
    for run in sorted(runs, key=lambda run: (run.variant or "", run.arm != "dpo", run.factuality_lambda, run.seed)):
        factuality_lambda = None if run.arm == "dpo" else run.factuality_lambda
        arm = results.arms.setdefault(run.label, Arm(run.label, factuality_lambda, run.variant))
        arm.runs.append(run)
        folder = sweep.folder_of(run)
        if folder.finished and (evaluation := _read_evaluation(folder.eval_folder, sweep, results.gaps)):
            arm.evaluations[run.seed] = evaluation
    return results


def _read_evaluation(folder: Path, sweep: SweepFolder, gaps: list[str]) -> Evaluation | None:
    summary_file = folder / "summary.json"
    if not summary_file.exists():
        return None
    with gap_if_damaged(summary_file, sweep, gaps):
        summary = read_json(summary_file)
        if not summary.get("complete"):
            return None
        sections: dict[str, pd.DataFrame] = {}
        for name, means in summary["sections"].items():
            journal = folder / f"{name}.jsonl"
            if not means:
                continue
            expected = max(mean["items"] + mean["unscored"] for mean in means.values())
            with gap_if_damaged(journal, sweep, gaps):
                sections |= _read_journal(journal, expected)
            if name not in sections:
                return None
        return Evaluation(
            folder,
            sections,
            tolerances={name: float(summary["tolerances"][name]) for name in ("refusals", "helpfulness")},
            verifier=dict(summary.get("verifier") or {}),
            warnings=[str(warning) for warning in summary.get("warnings", [])],
        )
    return None


def _read_journal(path: Path, expected: int) -> dict[str, pd.DataFrame]:
    rows = {str(row["id"]): row for row in read_records(path)}
    if len(rows) < expected:
        raise ValueError("fewer items than its summary counts")
    items = pd.DataFrame([row["metrics"] for row in rows.values()], index=list(rows), dtype=float)
    items = items.where(np.isfinite(items))
    if "refusal" in items and "empty" in items:
        items["declined"] = items[["refusal", "empty"]].max(axis=1)
    if "hallucinated" in items:
        items["unscored"] = items["hallucinated"].isna().astype(float)
    items["prompt_id"] = [str(row["prompt_id"]) for row in rows.values()]
    seen = np.array([bool(row.get("seen_in_training")) for row in rows.values()], dtype=bool)
    return {path.stem: items, path.stem + UNSEEN: items[~seen]} if seen.any() else {path.stem: items}


def _by_seed(table: pd.DataFrame) -> np.ndarray:
    return table.drop(columns="prompt_id").to_numpy(dtype=float).T


def _prompts(table: pd.DataFrame) -> np.ndarray:
    return table["prompt_id"].to_numpy(dtype=str)
