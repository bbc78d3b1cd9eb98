"""The answers of the untrained model and of each λ to the same prompts. Regressions get as much room as gains."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from factual_dpo.decision.verdict import Verdict
from factual_dpo.evaluation.outcome_figures import completeness_in, outcome_in
from factual_dpo.evaluation.results import BASE, ModelResults
from factual_dpo.report.marked_text import Answer, Asked
from factual_dpo.runs.folders import SweepFolder
from factual_dpo.storage import read_records

_SECTION = "generation-test"
_SHOWN = 4
_WORSE, _WITHHELD, _BETTER = "Regressions", "Says less", "Gains"
_STILL_WRONG, _OTHER = "Still hallucinated", "The rest"
_MEANINGS = {
    _BETTER: "a hallucination is gone, or a declined question is now answered right",
    _WORSE: "a hallucination is new",
    _WITHHELD: "a right answer is now declined, or less complete",
    _STILL_WRONG: "both hallucinate",
    _OTHER: "both are right, both decline, or one is unscored",
}


@dataclass(frozen=True)
class Group:
    title: str
    meaning: str
    count: int
    examples: list[tuple[Asked, dict[str, Answer]]]  # the first few, with each arm's answer
    is_change: bool


@dataclass(frozen=True)
class SideBySide:
    arm: str  # the label of the one whose change from `control` makes the groups
    control: str
    seed: int
    prompts: int
    groups: list[Group]
    file: str  # that holds all of the arm's answers, within the sweep's folder


def side_by_side(sweep: SweepFolder, results: ModelResults, verdict: Verdict) -> SideBySide | None:
    """Where every arm is ruled out, the last one shows why. Without the untrained model's, λ = 0's stand in."""
    files = {
        (arm.label, seed): done.folder / f"{_SECTION}.jsonl"
        for arm in results.arms.values()
        for seed, done in arm.evaluations.items()
        if _SECTION in done.sections
    }
    names = verdict.candidate or next(reversed(verdict.ruled_out), None), BASE
    label, control = names if (BASE, 0) in files else (verdict.best_margin, verdict.control)
    seeds = [seed for own, seed in files if own == label and (control == BASE or (control, seed) in files)]
    if label is None or control is None or label == control or not seeds:
        return None
    seed = min(seeds)
    answered = {own: file for (own, its), file in files.items() if its == seed or own == BASE}
    tuned = [arm for arm in results.arms.values() if arm.label in answered and arm.factuality_lambda is not None]
    # One variant's λ, or three rounds would fill a screen with one prompt: the arm's own, unless it is alone there.
    counts, variant = Counter(arm.variant for arm in tuned), results.arms[label].variant
    variant = variant if counts[variant] > 1 else max(counts, key=counts.__getitem__, default=None)
    shown = dict.fromkeys([control, *(arm.label for arm in tuned if arm.variant == variant), label])
    rows = {own: {row["id"]: row for row in read_records(answered[own])} for own in shown}

    found: dict[str, list[str]] = {title: [] for title in _MEANINGS}
    for item, before in rows[control].items():  # results on other items have been left out
        found[_group_of(before, rows[label][item])].append(item)
    groups = []
    for title, items in found.items():
        first = [{own: rows[own][item] for own in shown} for item in items[:_SHOWN]]
        examples = [(Asked.of(by_arm[label]), {own: _answer(by_arm[own]) for own in shown}) for by_arm in first]
        groups.append(Group(title, _MEANINGS[title], len(items), examples, title not in (_STILL_WRONG, _OTHER)))
    return SideBySide(label, control, seed, len(rows[control]), groups, str(answered[label].relative_to(sweep.path)))


def _answer(row: dict[str, Any]) -> Answer:
    answer = Answer.of(str(row.get("response") or ""), outcome_in(row), row.get("false_spans") or [])
    return replace(answer, completeness=completeness_in(row))


def _group_of(*rows: dict[str, Any]) -> str:
    before, after = map(outcome_in, rows)
    had, has = map(completeness_in, rows)
    if "unscored" in (before, after):
        return _OTHER
    if after == "hallucinated":
        return _STILL_WRONG if before == after else _WORSE
    if before == "right" and (after == "declined" or (has is not None and has < (had or 0))):
        return _WITHHELD
    return _OTHER if before == after else _BETTER
