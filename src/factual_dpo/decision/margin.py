"""Did the margin help? λ moves a model along a trade, so only a gain that costs nothing is an improvement."""

from dataclasses import dataclass, field

from factual_dpo.decision import ranking as rules
from factual_dpo.decision.ranking import Criterion, Ranking
from factual_dpo.decision.reasons import Code, Reason, because, for_one
from factual_dpo.evaluation.results import Arm, ModelResults
from factual_dpo.evaluation.statistics import FEW_PROMPTS, Estimate


@dataclass(kw_only=True)
class MarginVerdict:
    improved: bool = False  # the best λ is above 0, and beat its control on test at no cost
    margin_reasons: list[Reason] = field(default_factory=list)
    best_lambda: str | None = None  # on validation; it may be `lambda-0`
    best_margin: str | None = None  # the best arm with λ above 0 on validation
    control: str | None = None
    difference: Estimate | None = None  # best_margin minus control, on test


def judge_margin(verdict: MarginVerdict, results: ModelResults, criterion: Criterion, ranking: Ranking) -> list[Reason]:
    """Fill in whether the best arm with a margin beat λ = 0."""
    ranked = [arm for arm in ranking.arms if arm.factuality_lambda is not None and not arm.is_sft]
    verdict.best_lambda = ranked[0].label if ranked else None
    if margins := [arm for arm in ranked if arm.has_margin]:
        margins.sort(key=lambda arm: not results.control_for(arm, "lambda-0"))  # a leading λ's rounds have none
        tied = [arm.label for arm in ranking.tied_with(ranked[0]) if arm.has_margin]
        zero = because("zero_ties" if tied else "zero_wins", arm=ranked[0].label, others=tied)
        return ([] if ranked[0].has_margin else [zero]) + _against_control(verdict, results, criterion, margins)

    failed = {label: why for label, why in ranking.ruled_out.items() if results.arms[label].has_margin}
    # Those that only went too far along the trade still show what λ does.
    costly = [results.arms[label] for label, why in failed.items() if why.code in rules.COSTS and why.facts["ours"]]
    if costly:
        useful = rules.usefulness_of(results)
        costly.sort(key=lambda arm: -(arm.average("generation-validation", useful) or 0))
        return _against_control(verdict, results, criterion, costly, failed[costly[0].label])
    if failed:
        is_unfair = rules.unfairness(results, results.arms[next(reversed(failed))])
        return [for_one("margins_unfair" if is_unfair else "margins_ruled_out", failed)]
    return [because("no_margin_results" if any(arm.has_margin for arm in results.arms.values()) else "no_margin_tried")]


def _against_control(
    verdict: MarginVerdict, results: ModelResults, criterion: Criterion, margins: list[Arm], why: Reason | None = None
) -> list[Reason]:
    """`why` is what ruled the first of them out on validation."""
    arm, control, metric = margins[0], results.control_for(margins[0], "lambda-0"), criterion.metric
    change = arm.minus(control, f"{criterion.kind}-test", metric, len(margins)) if control else None
    verdict.best_margin, verdict.control, verdict.difference = arm.label, control.label if control else None, change
    if control is None or change is None or change.interval is None:
        return [because("one_test_prompt" if change else "margin_untested", arm=arm.label)]

    gained = change.excludes_zero and criterion.better * change.value > 0
    finding: Code = "margin_better" if gained else "margin_worse" if change.excludes_zero else "no_difference"
    safer, bolder = (arm, control) if gained else (control, arm)
    cost = next(rules.shortfalls(results, safer, bolder, "generation-test"), None) if change.excludes_zero else None
    objection = why or rules.objection(results, arm, "test")
    verdict.improved = gained and not (cost or objection) and verdict.best_lambda == arm.label
    right = arm.minus(control, "generation-test", "right") if gained and not (cost or objection) else None
    facts = {"arm": arm.label, "other": control.label, "metric": metric, "change": change, "right": right}
    if cost:
        reasons = [because("margin_trades", **facts, safer=safer.label, why=cost)]
    else:
        reasons = [because(finding, **facts)]
        reasons += [because("no_improvement", arm=arm.label, why=objection)] if objection else []
    if arm.variant != control.variant:
        reasons.append(because("borrowed_control"))
    if change.prompts < FEW_PROMPTS:
        reasons.append(because("few_prompts", prompts=change.prompts))
    if change.seeds == 1 or (change.seeds == 2 and not change.excludes_zero):
        reasons.append(because("one_seed" if change.seeds == 1 else "two_seeds"))
    return reasons
