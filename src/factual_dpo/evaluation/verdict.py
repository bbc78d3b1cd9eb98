"""Did the margin help? λ is chosen on validation, and only that one choice is judged on test."""

from dataclasses import dataclass, field
from pathlib import Path

from factual_dpo.evaluation.results import Arm, ModelResults, read_results
from factual_dpo.evaluation.statistics import FEW_PROMPTS, Estimate
from factual_dpo.evaluation.verdict_guards import measured_otherwise, objection, tolerances_of, unfairness
from factual_dpo.runs.folders import SweepFolder


@dataclass(frozen=True)
class Criterion:
    kind: str  # the section's name, without its split
    metric: str
    name: str
    better: int  # +1 where more is better, -1 where less is


HALLUCINATION = Criterion("generation", "hallucinated", "the hallucination rate", -1)
RANKING = Criterion("pairs", "accuracy_per_token", "per-token accuracy on held-out pairs", +1)


@dataclass
class ModelVerdict:
    model: str
    metric: str
    tolerances: dict[str, float]
    sentence: str = ""
    chosen: str | None = None  # the arm to ship, which may be `lambda-0`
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


def criterion_of(results: ModelResults) -> Criterion:
    scored = (arm.average("generation-validation", "hallucinated") is not None for arm in results.arms.values())
    return HALLUCINATION if any(scored) else RANKING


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
            f"No verdict: the arms were not measured alike, as {label} {reason}. "
            "Run factual-dpo eval on the sweep's folder, which measures them all on the same items."
        )
        return verdict

    ranked, verdict.ruled_out = _rank_on_validation(results, criterion)
    verdict.chosen = ranked[0].label if ranked else None
    sentences = []
    if ranked and not ranked[0].factuality_lambda:
        sentences.append(f"{_called(ranked[0])} did best on validation, so it is the choice.")
    if margins := [arm for arm in ranked if arm.factuality_lambda]:
        verdict.best_of = len(margins)
        sentences += _judge_on_test(results, margins[0], criterion, verdict)
    elif verdict.ruled_out:
        label, reason = list(verdict.ruled_out.items())[-1]
        where = "" if unfairness(results, results.arms[label]) else "on validation, "
        sentences.append(f"No arm with a margin qualifies: {where}{_called(results.arms[label])} {reason}.")
    else:
        sentences.append("No verdict: no arm with λ above 0 has results on validation.")
    if any(arm.leak for arm in trained if arm.variant is None):
        sentences.append("Run factual-dpo eval on the sweep's folder, which leaves the training prompts out.")
    if verdict.provisional:
        sentences.append(f"This is provisional: it rests on {evaluated} of {planned} runs.")
    verdict.sentence = " ".join(sentences)
    return verdict


def _rank_on_validation(results: ModelResults, criterion: Criterion) -> tuple[list[Arm], dict[str, str]]:
    """The arms that qualify, best first, and why the others do not. A tie goes to the smaller λ."""
    section, qualified, ruled_out = f"{criterion.kind}-validation", [], {}
    for arm in results.arms.values():
        if arm.factuality_lambda is None or not arm.evaluations:
            continue
        if reason := unfairness(results, arm) or objection(results, arm, "validation"):
            ruled_out[arm.label] = reason
        elif arm.average(section, criterion.metric) is not None:
            qualified.append(arm)
    # Or an arm could win because the verifier failed on its worst answers.
    unscored = {item for arm in qualified for item in arm.unscored(section, criterion.metric)}
    places = {
        arm.label: (round(-criterion.better * value, 12), arm.factuality_lambda)
        for arm in qualified
        if (value := arm.average(section, criterion.metric, without=unscored)) is not None
    }
    return [results.arms[label] for label in sorted(places, key=places.__getitem__)], ruled_out


def _judge_on_test(results: ModelResults, arm: Arm, criterion: Criterion, verdict: ModelVerdict) -> list[str]:
    """Fill in the verdict's one comparison, and say it in words."""
    control = results.namesake(arm, "lambda-0")
    verdict.tested, verdict.control = arm.label, control.label if control else None
    change = arm.minus(control, f"{criterion.kind}-test", criterion.metric, verdict.best_of) if control else None
    verdict.difference = change
    if control is None or change is None or change.interval is None:
        lack = "only one test prompt" if change else "no test results"
        return [f"No verdict: {_called(arm)} is the best margin on validation, but has {lack} beside λ = 0."]

    low, high = change.interval
    ours, theirs = _called(arm), _called(control)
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
    reason = objection(results, arm, "test")
    verdict.improved = gained and not reason and verdict.chosen == arm.label

    sentences = [f"{finding}{_refusals(arm, control) if gained and not reason else ''}."]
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


def _refusals(arm: Arm, control: Arm) -> str:
    more = arm.minus(control, "generation-test", "declined")
    if more is None:
        return ""
    if more.value <= 0:
        return ", with no more refusals"
    return f", with {100 * more.value:.1f} points more refusals, which is within tolerance"


def _called(arm: Arm) -> str:
    return f"λ = {arm.factuality_lambda:g}" + (f" ({arm.variant})" if arm.variant else "")
