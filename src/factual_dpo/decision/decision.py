"""What should I ship? The best arm on validation, unless the untrained model is as good."""

from dataclasses import dataclass

from factual_dpo.decision.ranking import HALLUCINATION, Criterion, Ranking
from factual_dpo.decision.verdict_guards import fewer_right, objection, tolerances_of
from factual_dpo.evaluation.results import BASE, Arm, ModelResults
from factual_dpo.evaluation.statistics import Estimate

_NOTHING = "Ship nothing, and keep the untrained model"
_NO_CHANGE = 1e-12


@dataclass(frozen=True)
class Decision:
    sentence: str
    ship: str | None = None  # an arm, or `base`
    candidate: str | None = None  # the best arm on validation
    beats_base: bool = False  # on test, beyond chance, and with its right answers kept
    change: Estimate | None = None  # candidate minus base, on test


def decide(results: ModelResults, criterion: Criterion, ranking: Ranking) -> Decision:
    base = results.arms[BASE]
    if not ranking.arms:
        if not ranking.ruled_out or any(arm.leak for arm in results.arms.values() if arm.variant == results.plain):
            return Decision("No decision: no arm has results on validation that can be used.")
        label, reason = list(ranking.ruled_out.items())[-1]
        return Decision(f"{_NOTHING}: every arm is ruled out. For one, {results.arms[label].name} {reason}.", BASE)
    if BASE not in ranking.values:
        return Decision("No decision: the untrained model has no results to compare with. Run factual-dpo eval.")

    arm = ranking.arms[0]
    ours, theirs = ranking.values[arm.label], ranking.values[BASE]
    change = arm.minus(base, f"{criterion.kind}-test", criterion.metric, len(ranking.arms))
    if criterion.better * (ours - theirs) < 0:
        finding = f"on validation, {criterion.name} is {theirs:.1%} for it, and {ours:.1%} for the best arm"
        return Decision(f"{_NOTHING}: {finding}, {arm.name}.", BASE, arm.label, change=change)

    ship, beats_base, sentences = _on_test(results, arm, criterion, change, is_ahead=ours != theirs)
    if ship != BASE and (tied := ranking.tied_with(arm)):
        rule = "more right answers, and then to the smaller λ" if criterion is HALLUCINATION else "the smaller λ"
        names = " and ".join(other.name for other in tied)
        sentences.append(f"On validation it is a tie with {names}. A tie goes to {rule}.")
    return Decision(" ".join(sentences), ship, arm.label, beats_base, change)


def _on_test(
    results: ModelResults, arm: Arm, criterion: Criterion, change: Estimate | None, *, is_ahead: bool
) -> tuple[str, bool, list[str]]:
    name, base, section = arm.name, results.arms[BASE], f"{criterion.kind}-test"
    if change is None and is_ahead:
        return arm.label, False, [f"Ship {name}, the best on validation. No test results confirm that it helps."]
    if change is None:
        return BASE, False, [f"{_NOTHING}: on validation it is a tie with the best arm, {name}."]

    figures = [f"On test, {_before_and_after(base, arm, section, criterion.metric, criterion.name, change)}."]
    right = arm.minus(base, section, "right") if criterion is HALLUCINATION else None
    if right:
        figures.append(f"{_before_and_after(base, arm, section, 'right', 'The share of right answers', right)}.")
    gain, (low, high) = criterion.better * change.value, change.interval or (-1, 1)
    if abs(gain) < _NO_CHANGE and right and right.value > 0 and not objection(results, arm, "test"):
        finding = "in hallucinations it is a tie with the untrained model, and it has more right answers"
        return arm.label, False, [f"Ship {name}: {finding}.", *figures]
    if gain < _NO_CHANGE:
        finding = (
            f"it is a tie with the best arm, {name}" if gain > -_NO_CHANGE else f"the best arm, {name}, does worse"
        )
        return BASE, False, [f"{_NOTHING}: {finding}.", *figures]

    if reason := objection(results, arm, "test"):
        tolerance = tolerances_of(results).get("right", 0.0)
        # An arm that kept its right answers on validation misses a narrow tolerance on test by chance alone.
        may_be_chance = right and right.interval and right.interval[1] >= -tolerance
        if not (
            may_be_chance and reason == fewer_right(arm, base, section, tolerance) and arm.average(section, "right")
        ):
            return BASE, False, [f"{_NOTHING}: on test the best arm, {name}, {reason}.", *figures]
        doubt = "it lost more right answers than the tolerance allows, which may be chance"
        return arm.label, False, [f"Ship {name}, with care: on test {doubt}.", *figures]
    if low <= 0 <= high:
        return (
            arm.label,
            False,
            [f"Ship {name}, though the test does not show that it beats the untrained model.", *figures],
        )
    return arm.label, True, [f"Ship {name}: it beats the untrained model.", *figures]


def _before_and_after(base: Arm, arm: Arm, section: str, metric: str, name: str, change: Estimate) -> str:
    before, after = base.average(section, metric), arm.average(section, metric)
    interval = (
        ", 95% interval {:+.1f} to {:+.1f}".format(*(100 * end for end in change.interval)) if change.interval else ""
    )
    return f"{name} goes from {before:.1%} to {after:.1%} ({100 * change.value:+z.1f} points{interval})"
