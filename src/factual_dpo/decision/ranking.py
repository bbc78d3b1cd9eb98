"""The arms in their order on validation. Both of the verdict's questions start from it."""

from collections.abc import Sequence
from dataclasses import dataclass

from factual_dpo.decision.verdict_guards import objection, unfairness
from factual_dpo.evaluation.results import BASE, Arm, ModelResults


@dataclass(frozen=True)
class Criterion:
    kind: str  # the section's name, without its split
    metric: str
    name: str
    better: int  # +1 where more is better, -1 where less is


HALLUCINATION = Criterion("generation", "hallucinated", "the hallucination rate", -1)
RANKING = Criterion("pairs", "accuracy_per_token", "per-token accuracy on held-out pairs", +1)


@dataclass(frozen=True)
class Ranking:
    arms: list[Arm]  # those that qualify, best first
    values: dict[str, float]  # theirs and the base model's, on the items that all of them have a score for
    ruled_out: dict[str, str]  # arm: why

    def tied_with(self, arm: Arm) -> list[Arm]:
        return [other for other in self.arms if other is not arm and self.values[other.label] == self.values[arm.label]]


def criterion_of(results: ModelResults) -> Criterion:
    scored = (arm.average("generation-validation", "hallucinated") is not None for arm in results.arms.values())
    return HALLUCINATION if any(scored) else RANKING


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
