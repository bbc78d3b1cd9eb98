"""A sweep's results in memory: each arm's items, with their means and paired differences."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from factual_dpo.evaluation.statistics import Estimate, estimate, paired_difference
from factual_dpo.evaluation.training_results import TrainedRun
from factual_dpo.runs.folders import SweepRun

BASE = "base"
NO_VARIANT = "no-variant"  # as a control: the arm with the same λ, at the same point of a grid, without the variant
UNSEEN = "-unseen"  # ends the name of a benchmark without the questions that were in the training data
INSTRUCTIONS = "-instructions"  # ends the name of a benchmark whose items are the instructions of another's prompts
MismatchCode = Literal["other_count", "other_items", "other_verifier", "other_settings"]


class Mismatch(NamedTuple):
    """A section of one evaluation that is left out, because it was not measured as the others were."""

    code: MismatchCode
    arm: str
    folder: str  # within the sweep's
    section: str
    items: int
    usual_items: int


class _Conditions(NamedTuple):
    """What one section of one evaluation asked, and how it was scored."""

    ids: frozenset[str]
    verifier: tuple[Any, Any] | None
    key: str | None  # of the items' content and the suite's settings, where it is recorded

    def difference_from(self, usual: "_Conditions") -> MismatchCode | None:
        if self.ids != usual.ids:
            return "other_items" if len(self.ids) == len(usual.ids) else "other_count"
        if self.verifier != usual.verifier:
            return "other_verifier"
        return "other_settings" if self.key and usual.key and self.key != usual.key else None


@dataclass(frozen=True)
class Evaluation:
    """One model's finished evaluation. A section has a row for each item id: `prompt_id`, and each metric."""

    folder: Path
    sections: dict[str, pd.DataFrame]
    tolerances: dict[str, float]
    verifier: dict[str, Any]
    warnings: list[str]
    item_keys: dict[str, str]  # by section
    trained_on: dict[str, int]  # how many of each split's prompts it had seen
    benchmarks: dict[str, Any] = field(default_factory=dict)  # their figures, as the summary has them
    max_hallucinated: float | None = None

    def conditions(self, section: str) -> _Conditions:
        verifier = (self.verifier.get("kind"), self.verifier.get("model")) if section.startswith("generation") else None
        key = self.item_keys.get(section) or self.item_keys.get(section.removesuffix(INSTRUCTIONS))
        return _Conditions(frozenset(self.sections[section].index.tolist()), verifier, key)


@dataclass
class Arm:
    label: str
    factuality_lambda: float | None = None  # `base` and `dpo` have none
    variant: str | None = None
    training: list[TrainedRun] = field(default_factory=list)  # of each planned run
    evaluations: dict[int, Evaluation] = field(default_factory=dict)  # by seed; the base model's is under 0

    @property
    def runs(self) -> list[SweepRun]:
        return [trained.run for trained in self.training]

    @property
    def is_sft(self) -> bool:
        return any(trained.is_sft for trained in self.training)

    @property
    def has_margin(self) -> bool:
        return bool(self.factuality_lambda) and not self.is_sft

    @property
    def leak(self) -> tuple[str, int] | None:
        """A held-out split that it trained on, and on how many of its prompts."""
        seen = (entry for done in self.evaluations.values() for entry in done.trained_on.items())
        return next(seen, None) if self.training else None

    def unequal_batches(self, control: "Arm") -> tuple[int, int] | None:
        """Its pairs in a step and the control's, where they differ."""
        ours, theirs = (
            {
                it.run.seed: it.pairs_per_step
                for it in arm.training
                if it.pairs_per_step and it.run.seed in arm.evaluations
            }
            for arm in (self, control)
        )
        batches = ((size, theirs.get(seed, next(iter(theirs.values()), size))) for seed, size in ours.items())
        return next((pair for pair in batches if pair[0] != pair[1]), None)

    def finals(self, metric: str) -> list[float]:
        """Training's own validation figure, for each finished seed."""
        return [trained.final[metric] for trained in self.training if metric in trained.final]

    def final_mean(self, metric: str) -> float | None:
        return fmean(values) if (values := self.finals(metric)) else None

    def without_items(self) -> "Arm":
        return replace(self, evaluations={seed: replace(done, sections={}) for seed, done in self.evaluations.items()})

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

    def among_answers(self, section: str, metric: str) -> float | None:
        """The mean over the replies that do not decline."""
        seeds = self._items_by_seed(section, metric).values()
        values = [value for items in seeds for value in items[metric][items["declined"] == 0].dropna()]
        return fmean(values) if values else None

    def beside(self, other: "Arm", section: str, metric: str) -> tuple[float, float] | None:
        """Its mean and the other's, on the items that both have a score for."""
        seeds = [list(arm._items_by_seed(section, metric).values()) for arm in (self, other)]
        if not all(seeds):
            return None
        by_item = [pd.concat([items[metric] for items in own], axis=1).mean(axis=1) for own in seeds]
        both = pd.concat(by_item, axis=1).dropna()
        return (float(both[0].mean()), float(both[1].mean())) if len(both) else None

    def mean(self, section: str, metric: str, unscored_as: float = np.nan) -> Estimate | None:
        if (table := self.scores(section, metric)) is None:
            return None
        return estimate(np.nan_to_num(_by_seed(table), nan=unscored_as), _prompts(table), metric=metric)

    def minus(self, control: "Arm", section: str, metric: str, best_of: int = 1) -> Estimate | None:
        """The paired difference on the items and seeds that both have. None where it would be unfair."""
        if self.leak or control.leak or self.unequal_batches(control):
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
    plain: str | None = None  # the variant that the others vary: none, or a grid's first point
    grid: dict[str, dict[str, Any]] = field(default_factory=dict)  # each variant's point
    damaged: list[str] = field(default_factory=list)  # files, within the sweep's folder
    mismatches: list[Mismatch] = field(default_factory=list)

    @property
    def evaluations(self) -> list[Evaluation]:
        return [evaluation for arm in self.arms.values() for evaluation in arm.evaluations.values()]

    @property
    def tolerances(self) -> dict[str, float]:
        """The suite's; the strictest, should the arms have been evaluated with different ones."""
        given = [evaluation.tolerances for evaluation in self.evaluations]
        return {name: min(own[name] for own in given) for name in (given[0] if given else ())}

    @property
    def max_hallucinated(self) -> float | None:
        return min((it.max_hallucinated for it in self.evaluations if it.max_hallucinated is not None), default=None)

    def higher_is_better(self, section: str, metric: str) -> bool | None:
        """Of a benchmark's metric, by its task's own word. Older results, and some tasks, do not say."""
        task = task_of(section)
        figures = (done.benchmarks.get(task, {}).get("metrics", {}).get(metric, {}) for done in self.evaluations)
        return next((own["higher_is_better"] for own in figures if "higher_is_better" in own), None)

    def control_for(self, arm: Arm, name: str) -> Arm | None:
        """The arm to compare with. `dpo` and `lambda-0` are those of the arm's own variant, or else the plain ones."""
        if name == NO_VARIANT:
            at_its_point = (it for it, point in self.grid.items() if point == self.grid.get(arm.variant or ""))
            plain = min(at_its_point, key=len, default=None)  # a variant's name adds to that of its point
            return self.arms.get("+".join(filter(None, [arm.label.partition("+")[0], plain])))
        own = self.arms.get(f"{name}+{arm.variant}") if arm.variant else None
        return own or self.plain_arm(name)

    def plain_arm(self, name: str) -> Arm | None:
        return self.arms.get(name) or self.arms.get(f"{name}+{self.plain}")


def task_of(section: str) -> str:
    return section.removeprefix("benchmark-").removesuffix(UNSEEN).removesuffix(INSTRUCTIONS)


def _by_seed(table: pd.DataFrame) -> np.ndarray:
    return table.drop(columns="prompt_id").to_numpy(dtype=float).T


def _prompts(table: pd.DataFrame) -> np.ndarray:
    return table["prompt_id"].to_numpy(dtype=str)
