"""The arms in their order on validation, and what rules one out. Both of the verdict's questions start from here."""

from collections.abc import Sequence
from dataclasses import dataclass

from factual_dpo.decision.reasons import Reason, because
from factual_dpo.evaluation.results import BASE, Arm, Mismatch, ModelResults

_HALF, _OFTEN = 0.5, 0.1
_UNSCORED_TOLERANCE = 0.05
_ROUNDING = 1e-9  # a difference of exactly the tolerance is within it


@dataclass(frozen=True)
class Criterion:
    kind: str  # the section's name, without its split
    metric: str
    better: int  # +1 where more is better, -1 where less is


HALLUCINATION = Criterion("generation", "hallucinated", -1)
PAIR_ACCURACY = Criterion("pairs", "accuracy_per_token", +1)


@dataclass(frozen=True)
class Ranking:
    arms: list[Arm]  # those that qualify, best first
    values: dict[str, float]  # theirs and the base model's, on the items that all of them have a score for
    ruled_out: dict[str, Reason]

    def tied_with(self, arm: Arm) -> list[Arm]:
        return [other for other in self.arms if other is not arm and self.values[other.label] == self.values[arm.label]]


def criterion_of(results: ModelResults) -> Criterion:
    scored = (arm.average("generation-validation", "hallucinated") is not None for arm in results.arms.values())
    return HALLUCINATION if any(scored) else PAIR_ACCURACY


def usefulness_of(results: ModelResults) -> str:
    """`completeness` for long answers, and `right` for short ones, which have one key point and state all or none."""
    splits = "validation", "test"
    sections = (done.sections.get(f"generation-{split}", {}) for done in results.evaluations for split in splits)
    stated = (items["completeness"].dropna() for items in sections if "completeness" in items)
    return "completeness" if any(own.between(0, 1, "neither").mean() > _OFTEN for own in stated) else "right"


def rank_on_validation(results: ModelResults, criterion: Criterion, among: Sequence[Arm] | None = None) -> Ranking:
    """A tie goes to the arm with more right answers, and then to the smaller λ."""
    section, qualified, ruled_out = f"{criterion.kind}-validation", [], {}
    for arm in results.arms.values() if among is None else among:
        if arm.label == BASE or not arm.evaluations:
            continue
        if reason := unfairness(results, arm) or objection(results, arm, "validation"):
            ruled_out[arm.label] = reason
        elif arm.average(section, criterion.metric) is not None:
            qualified.append(arm)
    # Or an arm could win because the verifier failed on its worst answers.
    compared = [*qualified, results.arms[BASE]]
    unscored = {item for arm in compared for item in arm.unscored(section, criterion.metric)}
    values = {
        arm.label: round(value, 12)
        for arm in compared
        if (value := arm.average(section, criterion.metric, without=unscored)) is not None
    }

    def place(arm: Arm) -> tuple[float, ...]:
        right = round(arm.average(section, "right", without=unscored) or 0, 12)
        return -criterion.better * values[arm.label], -right, arm.factuality_lambda or 0, arm.factuality_lambda is None

    return Ranking(sorted((arm for arm in qualified if arm.label in values), key=place), values, ruled_out)


def unfairness(results: ModelResults, arm: Arm) -> Reason | None:
    """What in the arm's training keeps it from being ranked with the others."""
    if arm.leak:
        return because("leak", split=arm.leak[0], prompts=arm.leak[1])
    control = results.plain_arm("lambda-0") or arm
    batches = arm.unequal_batches(control)
    return because("other_batch", ours=batches[0], theirs=batches[1], other=control.label) if batches else None


def measured_differently(results: ModelResults, section: str) -> dict[str, Reason]:
    """The arms that have a say in a choice by this section, and were not asked what the others were."""
    is_measured = any(section in evaluation.sections for evaluation in results.evaluations)
    found = {}
    for label, arm in results.arms.items():
        own = {it.section: mismatch_reason(it) for it in results.mismatches if it.arm == label}
        if label == BASE:
            found[label] = own.get(section)
        elif unfairness(results, arm):
            continue
        elif is_measured and any(section not in done.sections for done in arm.evaluations.values()):
            found[label] = own.get(section, because("not_measured", section=section))
        else:
            found[label] = own.get("helpfulness-validation")
    return {label: reason for label, reason in found.items() if reason}


def mismatch_reason(mismatch: Mismatch) -> Reason:
    return because(mismatch.code, section=mismatch.section, ours=mismatch.items, theirs=mismatch.usual_items)


def objection(results: ModelResults, arm: Arm, split: str) -> Reason | None:
    """Why the arm cannot win on this split: there are ways of hallucinating less that are no gain."""
    tolerances, section = results.tolerances, f"generation-{split}"
    control, base = results.control_for(arm, "lambda-0") or arm, results.arms[BASE]
    return (
        _too_often_unscored(arm, (control, base), section)  # by base too, or `lambda-0` would only meet itself
        or fewer_right(arm, base, section, tolerances["right"])
        or _less_helpful(arm, control, f"helpfulness-{split}", tolerances["helpfulness"])
    )


def fewer_right(arm: Arm, other: Arm, section: str, tolerance: float) -> Reason | None:
    """Beside a model that is seldom right, a tolerance in points alone would pass one that declines everything."""
    ours, theirs = arm.average(section, "right"), other.average(section, "right")
    if ours is None or theirs is None or (ours >= max(theirs - tolerance, theirs * _HALF) - _ROUNDING and ours):
        return None
    return because("fewer_right", ours=ours, theirs=theirs, other=other.label)


def _too_often_unscored(arm: Arm, others: tuple[Arm, ...], section: str) -> Reason | None:
    ours = arm.average(section, "unscored") or 0
    if ours > _HALF:
        return because("mostly_unscored", ours=ours)
    for other in others:
        theirs = other.average(section, "unscored")
        if theirs is not None and ours > theirs + _UNSCORED_TOLERANCE + _ROUNDING:
            return because("more_unscored", ours=ours, theirs=theirs, other=other.label)
    return None


def _less_helpful(arm: Arm, control: Arm, section: str, tolerance: float) -> Reason | None:
    ours, theirs = arm.average(section, "win"), control.average(section, "win")
    if ours is None:
        return None if theirs is None else because("no_helpfulness")
    if ours < _HALF - tolerance - _ROUNDING:
        return because("unhelpful", ours=ours)
    if theirs is not None and ours < theirs - tolerance - _ROUNDING:
        return because("less_helpful", ours=ours, theirs=theirs, other=control.label)
    return None
