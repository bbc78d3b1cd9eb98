"""The best arm's answers beside the untrained model's, with the regressions given as much room as the gains."""

from dataclasses import dataclass
from typing import Any

from factual_dpo.evaluation.outcome_figures import with_outcomes
from factual_dpo.evaluation.results import BASE, Arm, ModelResults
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
    arm: str
    control: str
    seed: int
    prompts: int
    groups: list[tuple[str, int, list[Example]]]  # title, how many there are, and the first few


def side_by_side(results: ModelResults, verdict: ModelVerdict) -> SideBySide | None:
    """Where every arm is ruled out, the last one shows why. Without the untrained model's, λ = 0's stand in."""
    names = verdict.candidate or next(reversed(verdict.ruled_out), None), BASE
    label, other = names if _seeds_with_answers(results.arms[BASE]) else (verdict.tested, verdict.control)
    if label is None or other is None:
        return None
    tested, control = results.arms[label], results.arms[other]
    seeds = _seeds_with_answers(tested)
    if (seed := min(seeds if other == BASE else seeds & _seeds_with_answers(control), default=None)) is None:
        return None
    ours, theirs = (
        {row["id"]: row for row in read_records(evaluation.folder / f"{_SECTION}.jsonl")}
        for evaluation in (tested.evaluations[seed], control.evaluations[0 if other == BASE else seed])
    )
    groups: dict[str, list[Example]] = {title: [] for title in (_WORSE, _WITHHELD, _BETTER, _OTHER)}
    shared = [item for item in theirs if item in ours]
    for item in shared:
        example = Example(_shorten_prompt(ours[item].get("prompt")), _answer(theirs[item]), _answer(ours[item]))
        groups[_group_of(example.control.outcome, example.tested.outcome)].append(example)
    shown = [(title, len(found), found[:_SHOWN]) for title, found in groups.items()]
    return SideBySide(label, other, seed, len(shared), shown)


def _seeds_with_answers(arm: Arm) -> set[int]:
    return {seed for seed, evaluation in arm.evaluations.items() if _SECTION in evaluation.sections}


def _answer(row: dict[str, Any]) -> Answer:
    metrics = with_outcomes(row["metrics"])
    outcome = next((name for name in ("right", "declined", "hallucinated") if metrics.get(name)), "unscored")
    text = str(row.get("response") or "")
    return Answer(text if len(text) <= _MAX_CHARACTERS else text[:_MAX_CHARACTERS] + " […]", outcome)


def _shorten_prompt(prompt: object) -> str:
    """Cut from the middle: the question stands first or last, around a long passage."""
    text, half = str(prompt or ""), _MAX_CHARACTERS // 2
    return text if len(text) <= _MAX_CHARACTERS else f"{text[:half]} […] {text[-half:]}"


def _group_of(before: str, after: str) -> str:
    if before == after or "unscored" in (before, after):
        return _OTHER
    if after == "hallucinated":
        return _WORSE
    return _WITHHELD if before == "right" else _BETTER
