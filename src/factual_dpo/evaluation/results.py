"""A sweep's evaluation results, read back item by item. What is missing or damaged is named, and left out whole.

The report, the verdict and `export` all read them here, so this is where results that cannot be compared are parted.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from factual_dpo.errors import NewerFormatError, UserError
from factual_dpo.evaluation.outcome_figures import DEFAULT_RIGHT_TOLERANCE, PARTS, by_answerability, with_outcomes
from factual_dpo.evaluation.statistics import Estimate, estimate, paired_difference
from factual_dpo.runs.folders import SweepFolder, SweepRun
from factual_dpo.storage import read_json, read_records

BASE = "base"
UNSEEN = "-unseen"  # ends the name of a benchmark without the questions that were in the training data
_SUBSETS = (UNSEEN, *(f"-{part}" for part in PARTS))  # sections that are a part of another
# Summaries without `trained_on` say it in a warning only.
_TRAINED_ON_WARNING = re.compile(r"(\d+) (\w+) prompts were also in the training data, so they are not held out")


class _Asked(NamedTuple):
    """What one section of one evaluation asked, and how it was scored."""

    ids: frozenset[str]
    verifier: tuple[Any, Any] | None
    key: str | None  # of the items' content and the suite's settings; early summaries have none

    def difference_from(self, usual: "_Asked") -> str | None:
        if len(self.ids) != len(usual.ids):
            return f"on {len(self.ids)} items in place of {len(usual.ids)}"
        if self.ids != usual.ids:
            return "on other items"
        if self.verifier != usual.verifier:
            return "by another verifier"
        return "with other data or settings" if self.key and usual.key and self.key != usual.key else None


@dataclass(frozen=True)
class Evaluation:
    """One model's finished evaluation. A section has a row for each item id: `prompt_id`, and each metric."""

    folder: Path
    sections: dict[str, pd.DataFrame]
    tolerances: dict[str, float]  # without `refusals` where the suite sets none
    verifier: dict[str, Any]
    warnings: list[str]
    exam: dict[str, str] = field(default_factory=dict)  # see `Exam.keys`
    trained_on: dict[str, int] = field(default_factory=dict)  # how many of each split's prompts it had seen

    def asked(self, section: str) -> _Asked:
        verifier = (self.verifier.get("kind"), self.verifier.get("model")) if section.startswith("generation") else None
        return _Asked(frozenset(self.sections[section].index.tolist()), verifier, self.exam.get(section))


@dataclass
class Arm:
    label: str
    factuality_lambda: float | None = None  # `base` and `dpo` have none
    variant: str | None = None
    runs: list[SweepRun] = field(default_factory=list)
    evaluations: dict[int, Evaluation] = field(default_factory=dict)  # by seed; the base model's is under 0
    batches: dict[int, int] = field(default_factory=dict)  # by seed, the pairs in a step
    unlike: dict[str, str] = field(default_factory=dict)  # the sections that were left out, and why

    @property
    def name(self) -> str:
        """What sentences and the page call it. The label names its folder."""
        if self.label == BASE:
            return "the untrained model"
        name = "plain DPO" if self.factuality_lambda is None else f"λ = {self.factuality_lambda:g}"
        return name + (f" ({self.variant})" if self.variant else "")

    @property
    def leak(self) -> str | None:
        """The held-out prompts that it trained on, as a clause that follows its name."""
        seen = [entry for done in self.evaluations.values() for entry in done.trained_on.items()] if self.runs else []
        return "trained on {1} of the {0} prompts".format(*seen[0]) if seen else None

    def other_batch(self, control: "Arm") -> str | None:
        """How its batch differs from the control's, as such a clause."""
        for seed, ours in self.batches.items():
            if (theirs := control.batches.get(seed, next(iter(control.batches.values()), ours))) != ours:
                return f"trained with {ours} pairs in a step, against {theirs} for {control.name}"
        return None

    def scores(self, section: str, metric: str) -> pd.DataFrame | None:
        """A row for each item, with its `prompt_id` and a column for each seed."""
        found = self._items_by_seed(section, metric)
        if not found:
            return None
        table = pd.DataFrame({seed: items[metric] for seed, items in found.items()})
        prompt_ids = pd.concat([items["prompt_id"] for items in found.values()])
        return table.assign(prompt_id=prompt_ids[~prompt_ids.index.duplicated()])

    def unscored(self, section: str, metric: str) -> set[str]:
        """The items that no seed has a score for."""
        seeds = self._items_by_seed(section, metric).values()
        missing = [set(items.index[np.isnan(items[metric].to_numpy())]) for items in seeds]
        return set.intersection(*missing) if missing else set()

    def average(self, section: str, metric: str, without: Collection[str] = ()) -> float | None:
        """The mean without its interval, which is what takes time."""
        seeds = self._items_by_seed(section, metric).values()
        columns = [(items.drop(list(without)) if without else items)[metric].to_numpy() for items in seeds]
        values = np.concatenate(columns or [np.empty(0)])
        return float(np.nanmean(values)) if np.isfinite(values).any() else None

    def mean(self, section: str, metric: str) -> Estimate | None:
        table = self.scores(section, metric)
        return None if table is None else estimate(_by_seed(table), _prompts(table), metric=metric)

    def minus(self, control: "Arm", section: str, metric: str, best_of: int = 1) -> Estimate | None:
        """The paired difference on the items and seeds that both have. None where it would be unfair."""
        if self.leak or control.leak or self.other_batch(control):
            return None
        ours, theirs = self.scores(section, metric), control.scores(section, metric)
        if ours is None or theirs is None:
            return None
        ours, theirs = ours.align(theirs, join="inner", axis=0 if control.label == BASE else None)
        return paired_difference(_by_seed(ours), _by_seed(theirs), _prompts(ours), best_of, metric)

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
    plain: str | None = None  # the variant that the others vary: none, or a grid's first point

    @property
    def evaluations(self) -> list[Evaluation]:
        return [evaluation for arm in self.arms.values() for evaluation in arm.evaluations.values()]

    def namesake(self, arm: Arm, name: str) -> Arm | None:
        """The `dpo` or `lambda-0` arm to compare with: that of the arm's own variant, or else the plain one."""
        own = self.arms.get(f"{name}+{arm.variant}") if arm.variant else None
        return own or self.plain_arm(name)

    def plain_arm(self, name: str) -> Arm | None:
        return self.arms.get(name) or self.arms.get(f"{name}+{self.plain}")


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
    results = ModelResults(model, {BASE: Arm(BASE)}, [], runs[0].variant)
    if base := _read_evaluation(sweep.base_eval_folder(model), sweep, results.gaps):
        results.arms[BASE].evaluations[0] = base
    for run in sorted(runs, key=lambda run: (run.variant or "", run.arm != "dpo", run.factuality_lambda, run.seed)):
        factuality_lambda = None if run.arm == "dpo" else run.factuality_lambda
        arm = results.arms.setdefault(run.label, Arm(run.label, factuality_lambda, run.variant))
        arm.runs.append(run)
        folder = sweep.folder_of(run)
        if folder.finished and (evaluation := _read_evaluation(folder.eval_folder, sweep, results.gaps)):
            arm.evaluations[run.seed] = evaluation
            with gap_if_damaged(folder.summary_file, sweep, []):  # the report names it with training's results
                arm.batches[run.seed] = int(folder.summary()["pairs_per_step"])
    for section in dict.fromkeys(section for done in results.evaluations for section in done.sections):
        if not section.endswith(_SUBSETS):
            _leave_out_unlike(results, section, sweep)
            _share_unseen(results, section)
    return results


def _leave_out_unlike(results: ModelResults, section: str, sweep: SweepFolder) -> None:
    """Afterwards, all who have this section were asked the same. The largest exam stays, and then the commonest."""
    holders = [
        (arm, done, done.asked(section))
        for arm in results.arms.values()
        for done in arm.evaluations.values()
        if section in done.sections
    ]
    counts = Counter(asked for *_, asked in holders)
    usual = max(counts, key=lambda asked: (len(asked.ids), asked.key is not None, counts[asked]))
    for arm, done, asked in holders:
        if difference := asked.difference_from(usual):
            for ending in ("", *_SUBSETS):
                done.sections.pop(section + ending, None)
            arm.unlike[section] = f"was measured in {section} {difference}"
            results.gaps.append(f"{done.folder.relative_to(sweep.path)} {arm.unlike[section]}, and is left out there.")


def _share_unseen(results: ModelResults, section: str) -> None:
    """A question that one arm trained on is unseen for none, or a variant would sit another exam."""
    holders = [done.sections for done in results.evaluations if section in done.sections]
    if unseen := [set(own[section + UNSEEN].index) for own in holders if section + UNSEEN in own]:
        for own in holders:
            own[section + UNSEEN] = own[section][own[section].index.isin(set.intersection(*unseen))]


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
        warnings = [str(warning) for warning in summary.get("warnings", [])]
        warned = {found[2]: found[1] for found in map(_TRAINED_ON_WARNING.match, warnings) if found}
        return Evaluation(
            folder,
            sections,
            tolerances={"right": DEFAULT_RIGHT_TOLERANCE}
            | {name: float(value) for name, value in summary["tolerances"].items() if value is not None},
            verifier=dict(summary.get("verifier") or {}),
            warnings=warnings,
            exam=dict(summary.get("exam", {})),
            trained_on={split: int(count) for split, count in summary.get("trained_on", warned).items()},
        )
    return None


def _read_journal(path: Path, expected: int) -> dict[str, pd.DataFrame]:
    rows = {str(row["id"]): row for row in read_records(path)}
    if len(rows) < expected:
        raise ValueError("fewer items than its summary counts")
    items = pd.DataFrame([with_outcomes(row["metrics"]) for row in rows.values()], index=list(rows), dtype=float)
    items = items.where(np.isfinite(items))
    if "hallucinated" in items:
        items["unscored"] = items["hallucinated"].isna().astype(float)
    items["prompt_id"] = [str(row["prompt_id"]) for row in rows.values()]
    seen = np.array([bool(row.get("seen_in_training")) for row in rows.values()], dtype=bool)
    parts = {
        f"{path.stem}-{part}": items.loc[[str(row["id"]) for row in own]]
        for part, own in by_answerability(list(rows.values())).items()
    }
    return {path.stem: items} | parts | ({path.stem + UNSEEN: items[~seen]} if seen.any() else {})


def _by_seed(table: pd.DataFrame) -> np.ndarray:
    return table.drop(columns="prompt_id").to_numpy(dtype=float).T


def _prompts(table: pd.DataFrame) -> np.ndarray:
    return table["prompt_id"].to_numpy(dtype=str)
