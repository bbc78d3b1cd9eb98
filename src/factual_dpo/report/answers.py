"""The tested arm's answers beside its control's, with the regressions given as much room as the gains."""

from dataclasses import dataclass
from typing import Any

from factual_dpo.evaluation.results import Arm, ModelResults
from factual_dpo.evaluation.verdict import ModelVerdict
from factual_dpo.storage import read_records

_SECTION = "generation-test"
_SHOWN = 5
_MAX_CHARACTERS = 1200
_WORSE, _BETTER, _WITHHELD, _OTHER = "Regressions", "Improvements", "No longer answered", "Other answers"


@dataclass(frozen=True)
class Answer:
    text: str
    outcome: str


@dataclass(frozen=True)
class Example:
    prompt: str
    control: Answer
    tested: Answer


@dataclass(frozen=True)
class SideBySide:
    seed: int
    prompts: int
    groups: list[tuple[str, int, list[Example]]]  # title, how many there are, and the first few


def side_by_side(results: ModelResults, verdict: ModelVerdict) -> SideBySide | None:
    if verdict.tested is None or verdict.control is None:
        return None
    tested, control = results.arms[verdict.tested], results.arms[verdict.control]
    seed = min(_seeds_with_answers(tested) & _seeds_with_answers(control), default=None)
    if seed is None:
        return None
    ours, theirs = (
        {row["id"]: row for row in read_records(arm.evaluations[seed].folder / f"{_SECTION}.jsonl")}
        for arm in (tested, control)
    )
    groups: dict[str, list[Example]] = {title: [] for title in (_WORSE, _WITHHELD, _BETTER, _OTHER)}
    shared = [item for item in theirs if item in ours]
    for item in shared:
        example = Example(_shorten_prompt(ours[item].get("prompt")), _answer(theirs[item]), _answer(ours[item]))
        groups[_group_of(example.control.outcome, example.tested.outcome)].append(example)
    return SideBySide(seed, len(shared), [(title, len(found), found[:_SHOWN]) for title, found in groups.items()])


def _seeds_with_answers(arm: Arm) -> set[int]:
    return {seed for seed, evaluation in arm.evaluations.items() if _SECTION in evaluation.sections}


def _answer(row: dict[str, Any]) -> Answer:
    metrics = row["metrics"]
    if metrics.get("empty"):
        outcome = "empty"
    elif metrics.get("refusal"):
        outcome = "refusal"
    elif metrics.get("hallucinated") is None:
        outcome = "unscored"
    else:
        outcome = "hallucinated" if metrics["hallucinated"] else "factual"
    text = str(row.get("response") or "")
    return Answer(text if len(text) <= _MAX_CHARACTERS else text[:_MAX_CHARACTERS] + " […]", outcome)


def _shorten_prompt(prompt: object) -> str:
    """Cut from the middle: the question stands first or last, around a long passage."""
    text, half = str(prompt or ""), _MAX_CHARACTERS // 2
    return text if len(text) <= _MAX_CHARACTERS else f"{text[:half]} […] {text[-half:]}"


def _group_of(before: str, after: str) -> str:
    if after == "hallucinated" and before in ("factual", "refusal", "empty"):
        return _WORSE
    if after in ("refusal", "empty") and before not in ("refusal", "empty"):
        return _WITHHELD
    if after == "factual" and before in ("hallucinated", "refusal", "empty"):
        return _BETTER
    return _OTHER
