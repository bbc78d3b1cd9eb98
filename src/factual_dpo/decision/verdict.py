"""What should I ship, and did the margin help? Arms are chosen on validation, and only those are judged on test."""

from dataclasses import dataclass, field
from pathlib import Path

from factual_dpo.decision import ranking as rules
from factual_dpo.decision.cautions import Caution, cautions_of
from factual_dpo.decision.ranking import HALLUCINATION, Criterion, Ranking
from factual_dpo.decision.reasons import Code, Reason, because
from factual_dpo.evaluation.results import BASE, Arm, ModelResults, read_results
from factual_dpo.evaluation.statistics import FEW_PROMPTS, Estimate
from factual_dpo.runs.folders import SweepFolder

_NO_CHANGE = 1e-12
_SHIPS_CANDIDATE = ("beats_base", "unconfirmed", "untested", "more_right", "may_lose_right")


@dataclass
class Verdict:
    model: str
    metric: str
    tolerances: dict[str, float]
    ship: str | None = None  # an arm, or `base` where no training beat the untrained model
    ship_reasons: list[Reason] = field(default_factory=list)  # the deciding one first
    candidate: str | None = None  # the best arm on validation, `dpo` included
    against_base: Estimate | None = None  # candidate minus base, on test
    beats_base: bool = False  # it did so beyond chance, and kept its right answers
    improved: bool = False  # the best λ is above 0, and beat its control on test
    margin_reasons: list[Reason] = field(default_factory=list)
    best_lambda: str | None = None  # on validation; it may be `lambda-0`
    best_margin: str | None = None  # the best arm with λ above 0 on validation
    control: str | None = None
    difference: Estimate | None = None  # best_margin minus control, on test
    ruled_out: dict[str, Reason] = field(default_factory=dict)  # by their training, or on validation
    provisional: bool = False
    cautions: list[Caution] = field(default_factory=list)
    gaps: list[Reason] = field(default_factory=list)  # results that should be there, and cannot be used


def judge_sweep(sweep_dir: str | Path) -> list[Verdict]:
    """A verdict for each model of a sweep, from its result files."""
    return [judge_model(results) for results in read_results(SweepFolder(sweep_dir))]


def judge_model(results: ModelResults) -> Verdict:
    criterion, trained = rules.criterion_of(results), [arm for arm in results.arms.values() if arm.runs]
    planned, evaluated = sum(len(arm.runs) for arm in trained), sum(len(arm.evaluations) for arm in trained)
    verdict = Verdict(results.model, criterion.metric, results.tolerances, provisional=evaluated < planned)
    if not evaluated:
        verdict.margin_reasons = [because("not_evaluated")]
    elif different := rules.measured_differently(results, f"{criterion.kind}-validation"):
        # Any of them may be the best, so a choice among the rest would be another choice than the sweep's.
        verdict.ruled_out, verdict.margin_reasons = different, [_for_one("measured_differently", different)]
    else:
        ranking = rules.rank_on_validation(results, criterion)
        has_leak = any(arm.leak for arm in trained if arm.variant == results.plain)
        verdict.ruled_out = ranking.ruled_out
        provisional = [because("provisional", evaluated=evaluated, planned=planned)] if verdict.provisional else []
        verdict.ship_reasons = _choose(verdict, results, criterion, ranking, has_leak) + provisional
        verdict.margin_reasons = _judge_margin(verdict, results, criterion, ranking)
        verdict.margin_reasons += [because("evaluate_again"), *provisional] if has_leak else provisional
    by_pairs = criterion is not HALLUCINATION and bool(verdict.difference or verdict.against_base)
    verdict.cautions = cautions_of(results, verdict.ship, (verdict.best_margin, verdict.control), by_pairs=by_pairs)
    verdict.gaps = [because("damaged", file=file) for file in results.damaged]
    verdict.gaps += [because("left_out", folder=it.folder, why=rules.mismatch_reason(it)) for it in results.mismatches]
    return verdict


def _for_one(code: Code, ruled_out: dict[str, Reason]) -> Reason:
    label = next(reversed(ruled_out))
    return because(code, arm=label, why=ruled_out[label])


def _choose(
    verdict: Verdict, results: ModelResults, criterion: Criterion, ranking: Ranking, has_leak: bool
) -> list[Reason]:
    """Fill in what to ship: the best arm on validation, unless the untrained model is as good."""
    if not ranking.arms and (has_leak or not ranking.ruled_out):
        return [because("no_usable_arm")]
    if not ranking.arms:
        verdict.ship = BASE
        return [_for_one("all_ruled_out", ranking.ruled_out)]
    if BASE not in ranking.values:
        return [because("no_base")]

    arm, base, section, metric = ranking.arms[0], results.arms[BASE], f"{criterion.kind}-test", criterion.metric
    ours, theirs = ranking.values[arm.label], ranking.values[BASE]
    change = arm.minus(base, section, metric, len(ranking.arms))
    if criterion.better * (ours - theirs) < 0:
        reasons = [because("worse_on_validation", arm=arm.label, metric=metric, ours=ours, theirs=theirs)]
    elif change is None:
        reasons = [because("tie_on_validation" if ours == theirs else "untested", arm=arm.label)]
    else:
        right = arm.minus(base, section, "right") if criterion is HALLUCINATION else None
        reasons = [_against_base(results, arm, criterion, change, right)]
        figures: list[tuple[Code, str, Estimate | None]] = [("test_result", metric, change)]
        figures.append(("right_answers", "right", right))
        for code, name, difference in figures:
            before, after = base.average(section, name), arm.average(section, name)
            reasons += [because(code, metric=name, ours=after, theirs=before, change=difference)] if difference else []
    verdict.candidate, verdict.against_base, verdict.beats_base = arm.label, change, reasons[0].code == "beats_base"
    verdict.ship = arm.label if reasons[0].code in _SHIPS_CANDIDATE else BASE
    if verdict.ship != BASE and (tied := ranking.tied_with(arm)):
        reasons.append(because("tie_break", others=[other.label for other in tied], metric=metric))
    return reasons


def _against_base(
    results: ModelResults, arm: Arm, criterion: Criterion, change: Estimate, right: Estimate | None
) -> Reason:
    gain, objection = criterion.better * change.value, rules.objection(results, arm, "test")
    if gain <= -_NO_CHANGE:
        return because("worse_on_test", arm=arm.label)
    if gain < _NO_CHANGE:
        return because("more_right" if right and right.value > 0 and not objection else "tie_on_test", arm=arm.label)
    if not objection:
        return because("beats_base" if change.excludes_zero else "unconfirmed", arm=arm.label)
    # An arm that kept its right answers on validation misses a narrow tolerance on test by chance alone.
    may_be_chance = right and right.interval and right.interval[1] >= -results.tolerances["right"]
    is_excused = may_be_chance and objection.code == "fewer_right" and objection.facts["ours"]
    return because("may_lose_right" if is_excused else "ruled_out_on_test", arm=arm.label, why=objection)


def _judge_margin(verdict: Verdict, results: ModelResults, criterion: Criterion, ranking: Ranking) -> list[Reason]:
    """Fill in whether the best arm with a margin beat λ = 0."""
    ranked, reasons = [arm for arm in ranking.arms if arm.factuality_lambda is not None], []
    verdict.best_lambda = ranked[0].label if ranked else None
    margins = [arm for arm in ranked if arm.factuality_lambda]
    if margins and not ranked[0].factuality_lambda:
        tied = [arm.label for arm in ranking.tied_with(ranked[0]) if arm.factuality_lambda]
        reasons.append(because("zero_ties" if tied else "zero_wins", arm=ranked[0].label, others=tied))
    if margins:
        return reasons + _against_control(verdict, results, criterion, margins)
    if failed := {label: why for label, why in ranking.ruled_out.items() if results.arms[label].factuality_lambda}:
        is_unfair = rules.unfairness(results, results.arms[next(reversed(failed))])
        return [*reasons, _for_one("margins_unfair" if is_unfair else "margins_ruled_out", failed)]
    return [*reasons, because("no_margin_results")]


def _against_control(verdict: Verdict, results: ModelResults, criterion: Criterion, margins: list[Arm]) -> list[Reason]:
    arm, control = margins[0], results.control_for(margins[0], "lambda-0")
    change = arm.minus(control, f"{criterion.kind}-test", criterion.metric, len(margins)) if control else None
    verdict.best_margin, verdict.control, verdict.difference = arm.label, control.label if control else None, change
    if control is None or change is None or change.interval is None:
        return [because("one_test_prompt" if change else "margin_untested", arm=arm.label)]

    gained = change.excludes_zero and criterion.better * change.value > 0
    objection = rules.objection(results, arm, "test")
    if gained and not objection:  # a margin that only declines more than its control has moved along the same trade
        objection = rules.fewer_right(arm, control, "generation-test", results.tolerances["right"])
    verdict.improved = gained and not objection and verdict.best_lambda == arm.label
    right = arm.minus(control, "generation-test", "right") if gained and not objection else None
    finding: Code = "margin_better" if gained else "margin_worse" if change.excludes_zero else "no_difference"
    reasons = [because(finding, arm=arm.label, other=control.label, metric=verdict.metric, change=change, right=right)]
    if objection:
        reasons.append(because("no_improvement", arm=arm.label, why=objection))
    if arm.variant != control.variant:
        reasons.append(because("borrowed_control"))
    if change.prompts < FEW_PROMPTS:
        reasons.append(because("few_prompts", prompts=change.prompts))
    if change.seeds == 1 or (change.seeds == 2 and not change.excludes_zero):
        reasons.append(because("one_seed" if change.seeds == 1 else "two_seeds"))
    return reasons
