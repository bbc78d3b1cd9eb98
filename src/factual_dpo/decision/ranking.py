"""The arms in their order on validation, and what rules one out. Both of the verdict's questions start from here."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from factual_dpo.decision.reasons import Code, Reason, because
from factual_dpo.evaluation.results import BASE, Arm, Mismatch, ModelResults

ROUNDING = 1e-9  # a difference of exactly the tolerance is within it
CHANCE = 0.03  # how far beyond its tolerance a loss on test may be put down to chance
LOOPS = 0.1  # of the answers
# What an arm has to keep: the reason if it does not, its metric, and the name of its tolerance.
COSTS: dict[Code, tuple[str, str]] = {
    "fewer_right": ("right", "right"),
    "less_complete": ("completeness", "completeness"),
    "less_helpful": ("win", "helpfulness"),
}
_HALF, _OFTEN = 0.5, 0.1
_UNSCORED_TOLERANCE = 0.05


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
    metric: str  # of the values
    usefulness: str
    base_is_best: bool  # it meets the limit, and no arm that does is more useful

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


def rank_on_validation(
    results: ModelResults, criterion: Criterion, among: Sequence[Arm] | None = None, limit: float | None = None
) -> Ranking:
    """The fewest hallucinations first, among the arms that keep what the untrained model gives.

    With a `limit`, the most useful first, among those that meet it. A tie goes to the other of the two measures, and
    then to the smaller λ.
    """
    section, base, useful = f"{criterion.kind}-validation", results.arms[BASE], usefulness_of(results)
    qualified, ruled_out = [], {}
    for arm in results.arms.values() if among is None else among:
        if arm.label == BASE or not arm.evaluations:
            continue
        reason = unfairness(results, arm) or defect(results, arm, "validation")
        if reason := reason or (objection(results, arm, "validation") if limit is None else _above(arm, limit)):
            ruled_out[arm.label] = reason
        elif arm.average(section, criterion.metric) is not None:
            qualified.append(arm)
    # Or an arm could win because the verifier failed on its worst answers.
    compared = [*qualified, base]
    unscored = {item for arm in compared for item in arm.unscored(section, criterion.metric)}

    def value(arm: Arm, metric: str) -> float:
        return round(arm.average(section, metric, without=unscored) or 0, 12)

    def place(arm: Arm) -> tuple[float, ...]:
        measures = -criterion.better * value(arm, criterion.metric), -value(arm, useful)
        if limit is not None:  # one that loses nothing is more useful than one that does
            return any(shortfalls(results, arm, base, section)), *measures[::-1]
        return *measures, -value(arm, "right")

    metric = criterion.metric if limit is None else useful
    scored = [arm for arm in compared if arm.average(section, criterion.metric, without=unscored) is not None]
    values = {arm.label: value(arm, metric) for arm in scored}
    arms = [arm for arm in scored if arm is not base]
    arms.sort(key=lambda arm: (*place(arm), arm.factuality_lambda or 0, arm.factuality_lambda is None))
    base_meets = limit is not None and BASE in values and not _above(base, limit)
    return Ranking(arms, values, ruled_out, metric, useful, base_meets and all(place(base) <= place(it) for it in arms))


def _above(arm: Arm, limit: float) -> Reason | None:
    rate = arm.mean("generation-validation", "hallucinated", unscored_as=1)
    return because("above_limit", ours=rate.value, limit=limit) if rate and rate.value > limit + ROUNDING else None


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
    lost = shortfalls(results, arm, results.arms[BASE], f"generation-{split}")
    return defect(results, arm, split) or next(lost, None)


def defect(results: ModelResults, arm: Arm, split: str) -> Reason | None:
    """What no lower rate of hallucinations makes up for."""
    section, base = f"generation-{split}", results.arms[BASE]
    if (ours := arm.average(section, "unscored") or 0) > _HALF:
        return because("mostly_unscored", ours=ours)
    for other in (results.control_for(arm, "lambda-0") or arm, base):  # base too, or `lambda-0` would only meet itself
        theirs = other.average(section, "unscored")
        if theirs is not None and ours > theirs + _UNSCORED_TOLERANCE + ROUNDING:
            return because("more_unscored", ours=ours, theirs=theirs, other=other.label)
    if arm.average(section, "right") == 0:
        return because("fewer_right", ours=0, theirs=base.average(section, "right") or 0, other=BASE)
    ours, theirs = arm.beside(base, section, "repetition") or (0, 0)
    if ours > theirs + LOOPS + ROUNDING:
        return because("loops", ours=ours, theirs=theirs, other=BASE)
    judged = {it.label for it in results.arms.values() if it.average(f"helpfulness-{split}", "win") is not None}
    return because("no_helpfulness") if judged - {BASE} and arm.label not in judged else None


def shortfalls(results: ModelResults, arm: Arm, other: Arm, answers: str, slack: float = 0) -> Iterator[Reason]:
    """What the arm has less of than the other, beyond its tolerance, on the items that both have a score for.

    Beside a model that is seldom right, a tolerance in points alone would pass one that declines nearly everything.
    """
    for code, (metric, tolerance) in COSTS.items():
        section = answers.replace("generation", "helpfulness") if metric == "win" else answers
        both = arm.beside(other, section, metric)
        if not both and metric == "win" and other.label == BASE and (win := arm.average(section, metric)) is not None:
            both = win, _HALF
        ours, theirs = both or (0, 0)
        if ours < max(theirs - results.tolerances[tolerance] - slack, theirs * _HALF) - ROUNDING:
            yield because(code, ours=ours, theirs=theirs, other=other.label, section=section, metric=metric)


def may_be_chance(results: ModelResults, arm: Arm, shortfall: Reason) -> bool:
    """Whether its interval reaches into the tolerance."""
    change = arm.minus(results.arms[BASE], shortfall.facts["section"], shortfall.facts["metric"])
    return bool(change and change.interval and change.interval[1] >= -results.tolerances[COSTS[shortfall.code][1]])
