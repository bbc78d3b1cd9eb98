"""The best arm's answers beside the untrained model's, with the regressions given as much room as the gains."""

from dataclasses import dataclass
from typing import Any

from factual_dpo.decision.verdict import Verdict
from factual_dpo.evaluation.outcome_figures import outcome_in
from factual_dpo.evaluation.results import BASE, Arm, ModelResults
from factual_dpo.report.marked_text import Answer, Asked
from factual_dpo.runs.folders import SweepFolder
from factual_dpo.storage import read_records

_SECTION = "generation-test"
_SHOWN = 4
_WORSE, _WITHHELD, _BETTER = "Regressions", "No longer answered", "Gains"
_STILL_WRONG, _OTHER = "Still hallucinated", "The rest"
_MEANINGS = {
    _BETTER: "a hallucination is gone, or a declined question is now answered right",
    _WORSE: "a hallucination is new",
    _WITHHELD: "a right answer is now declined",
    _STILL_WRONG: "both hallucinate",
    _OTHER: "both are right, both decline, or one is unscored",
}


@dataclass(frozen=True)
class Example:
    asked: Asked
    control: Answer
    trained: Answer


@dataclass(frozen=True)
class Group:
    title: str
    meaning: str
    count: int
    examples: list[Example]  # the first few
    is_change: bool


@dataclass(frozen=True)
class SideBySide:
    arm: str  # its label
    control: str
    seed: int
    prompts: int
    groups: list[Group]
    files: list[str]  # that hold all of the two arms' answers, within the sweep's folder


def side_by_side(sweep: SweepFolder, results: ModelResults, verdict: Verdict) -> SideBySide | None:
    """Where every arm is ruled out, the last one shows why. Without the untrained model's, λ = 0's stand in."""
    names = verdict.candidate or next(reversed(verdict.ruled_out), None), BASE
    label, other = names if _seeds_with_answers(results.arms[BASE]) else (verdict.best_margin, verdict.control)
    if label is None or other is None:
        return None
    arm, control = results.arms[label], results.arms[other]
    seeds = _seeds_with_answers(arm)
    if (seed := min(seeds if other == BASE else seeds & _seeds_with_answers(control), default=None)) is None:
        return None
    evaluations = control.evaluations[0 if other == BASE else seed], arm.evaluations[seed]
    files = [evaluation.folder / f"{_SECTION}.jsonl" for evaluation in evaluations]
    theirs, ours = ({row["id"]: row for row in read_records(file)} for file in files)
    found: dict[str, list[str]] = {title: [] for title in _MEANINGS}
    shared = [item for item in theirs if item in ours]
    for item in shared:
        found[_group_of(outcome_in(theirs[item]), outcome_in(ours[item]))].append(item)
    groups = []
    for title, own in found.items():
        examples = [Example(Asked.of(ours[item]), _answer(theirs[item]), _answer(ours[item])) for item in own[:_SHOWN]]
        groups.append(Group(title, _MEANINGS[title], len(own), examples, title in (_BETTER, _WORSE)))
    within = [str(file.relative_to(sweep.path)) for file in files]
    return SideBySide(label, other, seed, len(shared), groups, within)


def _seeds_with_answers(arm: Arm) -> set[int]:
    return {seed for seed, evaluation in arm.evaluations.items() if _SECTION in evaluation.sections}


def _answer(row: dict[str, Any]) -> Answer:
    return Answer.of(str(row.get("response") or ""), outcome_in(row), row.get("false_spans") or [])


def _group_of(before: str, after: str) -> str:
    if before == after == "hallucinated":
        return _STILL_WRONG
    if before == after or "unscored" in (before, after):
        return _OTHER
    if after == "hallucinated":
        return _WORSE
    return _WITHHELD if before == "right" else _BETTER
