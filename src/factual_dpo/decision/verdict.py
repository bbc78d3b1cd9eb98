"""What should I ship, and did the margin help? Arms are chosen on validation, and only those are judged on test."""

from dataclasses import dataclass, field
from pathlib import Path

from factual_dpo.decision.decision import decide
from factual_dpo.decision.ranking import Criterion, criterion_of, rank_on_validation
from factual_dpo.decision.verdict_guards import fewer_right, measured_otherwise, objection, tolerances_of, unfairness
from factual_dpo.evaluation.results import Arm, ModelResults, read_results
from factual_dpo.evaluation.statistics import FEW_PROMPTS, Estimate
from factual_dpo.runs.folders import SweepFolder


@dataclass
class ModelVerdict:
    model: str
    metric: str
    tolerances: dict[str, float]
    decision: str = ""  # what to ship, in words
    ship: str | None = None  # an arm, or `base` where no training beat the untrained model
    candidate: str | None = None  # the best arm on validation, `dpo` included
    beats_base: bool = False  # it did so on test, beyond chance, and kept its right answers
    against_base: Estimate | None = None  # candidate minus base, on test
    sentence: str = ""  # whether the margin helped, in words
    chosen: str | None = None  # the best λ on validation, which may be `lambda-0`
    improved: bool = False  # the chosen arm has a margin, and beat its control on test
    tested: str | None = None  # the best arm with a margin on validation
    best_of: int = 0  # how many such arms qualified
    control: str | None = None
    difference: Estimate | None = None  # tested minus control, on test
    ruled_out: dict[str, str] = field(default_factory=dict)  # arm: why, by its training or on validation
    provisional: bool = False


def judge_sweep(sweep_dir: str | Path) -> list[ModelVerdict]:
    """A verdict for each model of a sweep, from its result files."""
    return [judge_model(results) for results in read_results(SweepFolder(sweep_dir))]


def judge_model(results: ModelResults) -> ModelVerdict:
    criterion = criterion_of(results)
    verdict = ModelVerdict(results.model, criterion.metric, tolerances_of(results))
    trained = [arm for arm in results.arms.values() if arm.runs]
    planned, evaluated = sum(len(arm.runs) for arm in trained), sum(len(arm.evaluations) for arm in trained)
    verdict.provisional = evaluated < planned
    if not evaluated:
        verdict.sentence = "No verdict yet: no run has been evaluated. Once runs have finished, use factual-dpo eval."
        return verdict

    if unlike := measured_otherwise(results, f"{criterion.kind}-validation"):
        # Any of them may be the best, so a choice among the rest would be another choice than the sweep's.
        verdict.ruled_out = unlike
        label, reason = list(unlike.items())[-1]
        verdict.sentence = (
            f"No verdict: the arms were not measured alike, as {results.arms[label].name} {reason}. "
            "Run factual-dpo eval on the sweep's folder, which measures them all on the same items."
        )
        return verdict

    ranking = rank_on_validation(results, criterion)
    decision = decide(results, criterion, ranking)
    verdict.decision, verdict.ship, verdict.candidate = decision.sentence, decision.ship, decision.candidate
    verdict.beats_base, verdict.against_base, verdict.ruled_out = (
        decision.beats_base,
        decision.change,
        ranking.ruled_out,
    )

    ranked = [arm for arm in ranking.arms if arm.factuality_lambda is not None]
    verdict.chosen = ranked[0].label if ranked else None
    sentences = []
    if ranked and not ranked[0].factuality_lambda:
        tied = [arm.name for arm in ranking.tied_with(ranked[0]) if arm.factuality_lambda]
        finding = f"is in a tie with {' and '.join(tied)}" if tied else "did better than any margin"
        sentences.append(f"On validation, {ranked[0].name} {finding}.")
    if margins := [arm for arm in ranked if arm.factuality_lambda]:
        verdict.best_of = len(margins)
        sentences += _judge_on_test(results, margins[0], criterion, verdict)
    elif failed := [label for label in verdict.ruled_out if results.arms[label].factuality_lambda]:
        label, reason = failed[-1], verdict.ruled_out[failed[-1]]
        where = "" if unfairness(results, results.arms[label]) else "on validation, "
        sentences.append(f"No arm with a margin qualifies: {where}{results.arms[label].name} {reason}.")
    else:
        sentences.append("No verdict: no arm with λ above 0 has results on validation.")
    if any(arm.leak for arm in trained if arm.variant == results.plain):
        sentences.append("Run factual-dpo eval on the sweep's folder, which leaves the training prompts out.")
    if verdict.provisional:
        sentences.append(f"This is provisional: it rests on {evaluated} of {planned} runs.")
        verdict.decision += f" {sentences[-1]}"
    verdict.sentence = " ".join(sentences)
    return verdict


def _judge_on_test(results: ModelResults, arm: Arm, criterion: Criterion, verdict: ModelVerdict) -> list[str]:
    """Fill in the verdict's one comparison, and say it in words."""
    control = results.namesake(arm, "lambda-0")
    verdict.tested, verdict.control = arm.label, control.label if control else None
    change = arm.minus(control, f"{criterion.kind}-test", criterion.metric, verdict.best_of) if control else None
    verdict.difference = change
    if control is None or change is None or change.interval is None:
        lack = "only one test prompt" if change else "no test results"
        return [f"No verdict: {arm.name} is the best margin on validation, but has {lack} beside λ = 0."]

    low, high = change.interval
    ours, theirs = arm.name, control.name
    if low <= 0 <= high:
        finding = (
            f"There is no detectable difference in {criterion.name} between {ours} and {theirs}: "
            f"{100 * change.value:+.1f} points (95% interval {100 * low:+.1f} to {100 * high:+.1f})"
        )
    else:
        least, most = sorted((abs(low), abs(high)))
        finding = (
            f"{ours} {'raises' if low > 0 else 'lowers'} {criterion.name} against {theirs} "
            f"by {100 * abs(change.value):.1f} points (95% interval {100 * least:.1f} to {100 * most:.1f})"
        )
    gained = not low <= 0 <= high and criterion.better * change.value > 0
    # A margin that only declines more than its control has moved along the same trade.
    reason = objection(results, arm, "test") or (
        fewer_right(arm, control, "generation-test", verdict.tolerances.get("right", 0.0)) if gained else None
    )
    verdict.improved = gained and not reason and verdict.chosen == arm.label

    sentences = [f"{finding}{_what_it_cost(arm, control, verdict.tolerances) if gained and not reason else ''}."]
    if reason:
        sentences.append(f"It does not count as an improvement: on test, {ours} {reason}.")
    if arm.variant != control.variant:
        sentences.append("The variant has no λ = 0 of its own, so this includes the effect of its other settings.")
    if change.prompts < FEW_PROMPTS:
        sentences.append(f"It rests on only {change.prompts} test prompts.")
    if change.seeds == 1:
        sentences.append("With one seed, the interval does not include seed noise.")
    elif change.seeds == 2 and low <= 0 <= high:
        sentences.append("Two seeds give a wide interval; a third usually narrows it.")
    return sentences


def _what_it_cost(arm: Arm, control: Arm, tolerances: dict[str, float]) -> str:
    if "refusals" not in tolerances:
        right = arm.minus(control, "generation-test", "right")
        return f", and right answers change by {100 * right.value:+z.1f} points" if right else ""
    more = arm.minus(control, "generation-test", "declined")
    if more is None:
        return ""
    if more.value <= 0:
        return ", with no more refusals"
    return f", with {100 * more.value:.1f} points more refusals, which is within tolerance"
