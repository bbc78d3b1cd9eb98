"""What should I ship, and did the margin help? Arms are chosen on validation, and only those are judged on test."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from factual_dpo.decision import ranking as rules
from factual_dpo.decision.card import CONFIRMING, TEST, evasions_of, losses_of, opinions_on
from factual_dpo.decision.cautions import Caution, cautions_of
from factual_dpo.decision.margin import MarginVerdict, judge_margin
from factual_dpo.decision.ranking import HALLUCINATION, ROUNDING, Criterion, Ranking
from factual_dpo.decision.reasons import Reason, because, for_one
from factual_dpo.errors import UserError
from factual_dpo.evaluation.reading import read_results
from factual_dpo.evaluation.results import BASE, Arm, ModelResults
from factual_dpo.evaluation.statistics import Estimate, prompts_needed
from factual_dpo.runs.folders import SweepFolder

_MAY_BE_GREEN = ("beats_base", "limit_confirmed")
_SHIPS_NOTHING = ("worse_on_validation", "tie_on_validation", "worse_on_test", "tie_on_test", "ruled_out_on_test")


@dataclass
class Verdict(MarginVerdict):
    model: str
    metric: str
    tolerances: dict[str, float]
    max_hallucinated: float | None = None
    ship: str | None = None  # an arm, or `base` where no training beat the untrained model
    ship_reasons: list[Reason] = field(default_factory=list)  # the deciding one first
    card: Literal["green", "amber", "grey"] = "grey"  # grey where no arm ships
    card_reasons: list[Reason] = field(default_factory=list)  # the second opinions, and the doubts
    losses: list[Reason] = field(default_factory=list)  # of the arm to ship, against the untrained model
    candidate: str | None = None  # the best arm on validation, `dpo` included
    against_base: Estimate | None = None  # candidate minus base, on test
    beats_base: bool = False  # it did so beyond chance, on a green card
    ruled_out: dict[str, Reason] = field(default_factory=dict)  # by their training, or on validation
    provisional: bool = False
    cautions: list[Caution] = field(default_factory=list)
    gaps: list[Reason] = field(default_factory=list)  # results that should be there, and cannot be used


def judge_sweep(sweep_dir: str | Path, max_hallucinated: float | None = None) -> list[Verdict]:
    """A verdict for each model of a sweep, from its result files."""
    return [judge_model(results, max_hallucinated) for results in read_results(SweepFolder(sweep_dir))]


def judge_model(results: ModelResults, max_hallucinated: float | None = None) -> Verdict:
    """`max_hallucinated` goes over the suite's."""
    limit = results.max_hallucinated if max_hallucinated is None else max_hallucinated
    if limit is not None and not 0 <= limit <= 1:
        raise UserError(f"`--max_hallucinated` is {limit:g}. It must be a share from 0 to 1, such as 0.05.")
    criterion, trained = rules.criterion_of(results), [arm for arm in results.arms.values() if arm.runs]
    planned, evaluated = sum(len(arm.runs) for arm in trained), sum(len(arm.evaluations) for arm in trained)
    verdict = Verdict(results.model, criterion.metric, results.tolerances, limit, provisional=evaluated < planned)
    if not evaluated:
        verdict.margin_reasons = [because("not_evaluated")]
    elif different := rules.measured_differently(results, f"{criterion.kind}-validation"):
        # Any of them may be the best, so a choice among the rest would be another choice than the sweep's.
        verdict.ruled_out, verdict.margin_reasons = different, [for_one("measured_differently", different)]
    else:
        ranking = rules.rank_on_validation(results, criterion)
        has_leak = any(arm.leak for arm in trained if arm.variant == results.plain)
        provisional = [because("provisional", evaluated=evaluated, planned=planned)] if verdict.provisional else []
        verdict.margin_reasons = judge_margin(verdict, results, criterion, ranking)
        verdict.margin_reasons += [because("evaluate_again"), *provisional] if has_leak else provisional
        if limit is not None and criterion is HALLUCINATION:
            ranking = rules.rank_on_validation(results, criterion, limit=limit)
        verdict.ruled_out = ranking.ruled_out
        verdict.ship_reasons = _choose(verdict, results, criterion, ranking, has_leak) + provisional
    by_pairs = criterion is not HALLUCINATION and bool(verdict.difference or verdict.against_base)
    verdict.cautions = cautions_of(results, verdict.ship, (verdict.best_margin, verdict.control), by_pairs=by_pairs)
    verdict.gaps = [because("damaged", file=file) for file in results.damaged]
    verdict.gaps += [because("left_out", folder=it.folder, why=rules.mismatch_reason(it)) for it in results.mismatches]
    return verdict


def _choose(
    verdict: Verdict, results: ModelResults, criterion: Criterion, ranking: Ranking, has_leak: bool
) -> list[Reason]:
    """Fill in what to ship: the best arm on validation, unless the untrained model is as good."""
    limit, base = verdict.max_hallucinated, results.arms[BASE]
    if limit is not None and criterion is not HALLUCINATION:
        return [because("limit_unmeasured")]
    if not ranking.arms and (has_leak or not ranking.ruled_out):
        return [because("no_usable_arm")]
    if ranking.arms and BASE not in ranking.values:
        return [because("no_base")]
    verdict.ship = BASE
    if limit is not None and ranking.base_is_best:
        return [because("base_meets_limit", limit=limit), *_limit_on_test(base, limit)]
    if not ranking.arms:
        over = {label: why.facts["ours"] for label, why in ranking.ruled_out.items() if why.code == "above_limit"}
        if nearest := min(over, key=over.__getitem__, default=None):
            return [because("none_meets_limit", limit=limit, arm=nearest, ours=over[nearest])]
        return [for_one("all_ruled_out", ranking.ruled_out)]

    arm, section = ranking.arms[0], f"{criterion.kind}-test"
    verdict.candidate = arm.label
    verdict.against_base = change = arm.minus(base, section, criterion.metric, len(ranking.arms))
    if defect := rules.defect(results, arm, "test"):
        reasons = [because("ruled_out_on_test", arm=arm.label, why=defect)]
    elif limit is None:
        reasons = [_against_base(results, ranking, criterion, change)]
    else:
        reasons = [because("within_limit", arm=arm.label, limit=limit), *_limit_on_test(arm, limit)]
    finding = reasons[-1].code
    if finding not in _SHIPS_NOTHING:
        opinions = opinions_on(results, arm, limit)
        if vetoes := [it for it in opinions if it.code == "opinion_loss"]:
            reasons = vetoes[:1]
        else:
            _ship(verdict, results, arm, opinions, is_confirmed=finding in _MAY_BE_GREEN)
        if finding == "beats_base" and verdict.card == "amber":
            reasons = [because("with_care", arm=arm.label)]

    figures = {criterion.metric: change}
    if criterion is HALLUCINATION:
        figures |= {name: arm.minus(base, TEST, name) for name in dict.fromkeys(("right", ranking.usefulness))}
    for name, difference in figures.items():
        if difference and (both := arm.beside(base, section, name)):
            reasons.append(because("test_result", metric=name, ours=both[0], theirs=both[1], change=difference))
    if verdict.ship != BASE and (tied := ranking.tied_with(arm)):
        reasons.append(because("tie_break", others=[other.label for other in tied], metric=ranking.metric))
    return reasons


def _ship(verdict: Verdict, results: ModelResults, arm: Arm, opinions: list[Reason], *, is_confirmed: bool) -> None:
    """A green card needs a result beyond chance, a second opinion that agrees, and nothing that speaks against it."""
    verdict.ship, verdict.losses = arm.label, losses_of(results, arm)
    verdict.card_reasons = [*opinions, *evasions_of(results, arm)]
    codes = {reason.code for reason in verdict.card_reasons} - {"opinion_unsure"}
    has_lost = any(loss.facts["serious"] for loss in verdict.losses)
    verdict.card = "green" if is_confirmed and codes and codes <= set(CONFIRMING) and not has_lost else "amber"
    verdict.beats_base = verdict.card == "green" and bool(verdict.against_base and verdict.against_base.excludes_zero)


def _against_base(results: ModelResults, ranking: Ranking, criterion: Criterion, change: Estimate | None) -> Reason:
    arm, base = ranking.arms[0], results.arms[BASE]
    ours, theirs = ranking.values[arm.label], ranking.values[BASE]
    if criterion.better * (ours - theirs) < 0:
        return because("worse_on_validation", arm=arm.label, metric=criterion.metric, ours=ours, theirs=theirs)
    if change is None:
        return because("tie_on_validation" if ours == theirs else "untested", arm=arm.label)
    gain, lost = criterion.better * change.value, list(rules.shortfalls(results, arm, base, TEST))
    if gain <= -ROUNDING:
        return because("worse_on_test", arm=arm.label)
    if gain < ROUNDING:
        ours, theirs = arm.beside(base, TEST, "right") or (0, 0)
        return because("more_right" if ours > theirs + ROUNDING and not lost else "tie_on_test", arm=arm.label)
    if not lost:
        return because("beats_base" if change.excludes_zero else "unconfirmed", arm=arm.label)
    # An arm that was within a narrow tolerance on validation can miss it a little on test by chance alone.
    clear = next(rules.shortfalls(results, arm, base, TEST, rules.CHANCE), None)
    clear = clear or next((it for it in lost if not rules.may_be_chance(results, arm, it)), None)
    return because("ruled_out_on_test" if clear else "may_lose", arm=arm.label, why=clear or lost[0])


def _limit_on_test(arm: Arm, limit: float) -> list[Reason]:
    """As in `check`, an answer that nobody could judge counts against the limit."""
    if not (rate := arm.mean(TEST, "hallucinated", unscored_as=1)):
        return []
    if rate.interval and rate.interval[1] <= limit:
        return [because("limit_confirmed", rate=rate)]
    if rate.value > limit - ROUNDING:
        return [because("limit_missed", rate=rate)]
    if needed := prompts_needed(rate, limit):
        return [because("limit_unconfirmed", rate=rate, more=needed - rate.prompts)]
    return [because("limit_needs_seeds", rate=rate)]
