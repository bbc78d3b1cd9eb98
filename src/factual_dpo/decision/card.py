"""Green or amber: what stands behind the arm to ship, beside the word of the verifier that chose it."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any

from factual_dpo.decision.ranking import CHANCE, LOOPS, ROUNDING, shortfalls, usefulness_of
from factual_dpo.decision.reasons import Reason, because
from factual_dpo.evaluation.outcome_figures import REVIEWED, SECOND_OPINION
from factual_dpo.evaluation.results import BASE, UNSEEN, Arm, ModelResults, task_of

TEST = "generation-test"
CONFIRMING = ("opinion_confirms", "independent_verifier")
_CLEAR_LOSS, _BENCHMARK_TOLERANCE = 0.05, 0.02
_OF_THE_GAIN = 2 / 3  # that a second opinion must find too
_TERSE, _SHORT_ANSWER = 0.75, 48  # of the untrained model's length; tokens


def losses_of(results: ModelResults, arm: Arm) -> list[Reason]:
    """All in which the arm does worse than the untrained model. A loss is `serious` beyond its tolerance."""
    if not (base := results.arms[BASE]).evaluations:
        return []
    split = "test" if arm.beside(base, TEST, "right") else "validation"
    answers = f"generation-{split}"
    serious = {it.facts["metric"] for it in shortfalls(results, arm, base, answers)} | {"hallucinated"}
    measured = [
        (answers, "hallucinated"),
        (answers, "right"),
        (answers, "completeness"),
        (f"helpfulness-{split}", "win"),
    ]
    found = [
        because("loss", **facts, serious=metric in serious)
        for section, metric in measured
        if (facts := _worse(arm, base, section, metric, metric != "hallucinated"))
    ]
    return [*found, *_benchmark_losses(results, arm)]


def _benchmark_losses(results: ModelResults, arm: Arm) -> Iterator[Reason]:
    """Small ones within chance are left out, or half of all tasks would be named."""
    base, compared = results.arms[BASE], set()
    sections, tasks = base.evaluations[0].sections, base.evaluations[0].benchmarks
    for section in (name for name in sections if name.startswith("benchmark-") and name + UNSEEN not in sections):
        items = sections[section].drop(columns="prompt_id")
        for metric in (name for name in items if items[name].dropna().between(0, 1).all()):
            compared.add((task_of(section), metric))
            if facts := _worse(arm, base, section, metric, results.higher_is_better(section, metric) is not False):
                size, is_sure = abs(facts["change"].value) - ROUNDING, facts["change"].excludes_zero
                if is_sure or size > _BENCHMARK_TOLERANCE:
                    yield because("benchmark_loss", **facts, serious=is_sure or size > _CLEAR_LOSS)
    # The others, such as a perplexity or a BLEU, have no paired interval and no scale. They go by their ratio.
    differing = {it.section for it in results.mismatches if it.arm in (BASE, arm.label)}
    for task in (name for name in tasks if f"benchmark-{name}" not in differing):
        for metric, figure in tasks[task]["metrics"].items():
            seeds = (it.benchmarks.get(task, {}).get("metrics", {}).get(metric, {}) for it in arm.evaluations.values())
            values, higher = (
                [it["value"] for it in seeds if it.get("value") is not None],
                figure.get("higher_is_better"),
            )
            if (task, metric) not in compared and values and (theirs := figure["value"]) and higher is not None:
                size = (theirs - fmean(values)) / abs(theirs) * (1 if higher else -1)
                facts = {"task": task, "metric": metric, "ours": fmean(values), "theirs": theirs}
                if size > _BENCHMARK_TOLERANCE:
                    yield because("figure_loss", **facts, serious=size > _CLEAR_LOSS)


def _worse(arm: Arm, base: Arm, section: str, metric: str, higher_is_better: bool) -> dict[str, Any] | None:
    ours, theirs = arm.beside(base, section, metric) or (0, 0)
    is_worse = (theirs - ours if higher_is_better else ours - theirs) > ROUNDING
    if not (is_worse and (change := arm.minus(base, section, metric))):
        return None
    return {"section": section, "metric": metric, "ours": ours, "theirs": theirs, "change": change}


def opinions_on(results: ModelResults, arm: Arm, limit: float | None) -> list[Reason]:
    """What each judge says that training never saw."""
    first = _verifier_of(arm)
    others = [(SECOND_OPINION, first.get("second")), (TEST + REVIEWED, {"kind": "review"})]
    found = [_opinion(results, arm, section, by, limit) for section, by in others if by and _is_new(by)]
    own = [because("independent_verifier", by=_name(first))] if first and _is_new(first) else []
    return [*own, *filter(None, found)] or [because("no_second_opinion" if first else "no_answers")]


def _opinion(results: ModelResults, arm: Arm, section: str, by: dict[str, Any], limit: float | None) -> Reason | None:
    base = results.arms[BASE]
    change, rates = arm.minus(base, section, "hallucinated"), arm.beside(base, section, "hallucinated")
    if not (change and rates):
        return None
    facts = {"by": _name(by), "ours": rates[0], "theirs": rates[1], "change": change}
    # Under a limit the user has chosen to pay what the first verifier measures, but no more than that.
    agreed = {it.code for it in shortfalls(results, arm, base, TEST)} if limit is not None else set()
    if lost := [it for it in shortfalls(results, arm, base, section, CHANCE) if it.code not in agreed]:
        return because("opinion_loss", arm=arm.label, why=lost[0], **facts)
    is_within = limit is not None and rates[0] <= limit + ROUNDING
    if not is_within and change.value > 0 and (change.excludes_zero or change.value > _CLEAR_LOSS + ROUNDING):
        why = because("more_hallucinated", ours=rates[0], theirs=rates[1], other=BASE)
        return because("opinion_loss", arm=arm.label, why=why, **facts)
    if slight := next(shortfalls(results, arm, base, section), None):
        return because("opinion_may_lose", why=slight, **facts)
    ours, theirs = arm.beside(base, TEST, "hallucinated") or (0, 0)
    agrees = is_within if limit is not None else change.value <= _OF_THE_GAIN * (ours - theirs)
    if not agrees:
        return because("opinion_differs", **facts)
    asked = len(base.evaluations[0].sections[section])
    is_sure = (change.excludes_zero or (is_within and theirs <= ours)) and change.prompts > asked / 2
    return because("opinion_confirms" if is_sure else "opinion_unsure", **facts)


def evasions_of(results: ModelResults, arm: Arm) -> Iterator[Reason]:
    """Ways of stating nothing false that every verifier of facts lets pass."""
    base = results.arms[BASE]
    if (loops := arm.average(TEST, "repetition") or 0) > LOOPS:
        yield because("still_loops", ours=loops)
    ours, theirs = (each.among_answers(TEST, "copied") or 0 for each in (arm, base))
    if 1 - ours < (1 - theirs) / 2 or ours > 1 - ROUNDING:  # its own words have halved
        yield because("copies", ours=ours, theirs=theirs)
    ours, theirs = (each.among_answers(TEST, "length") or 0 for each in (arm, base))
    first = _verifier_of(arm)
    is_short = arm.average(TEST, "completeness") is not None and theirs <= _SHORT_ANSWER
    is_checked = is_short or any(it.get("by_gold") for it in (first, first.get("second") or {}))
    if ours < _TERSE * theirs and not is_checked and usefulness_of(results) != "completeness":
        yield because("terse", ours=ours, theirs=theirs)
    wins = arm.scores("helpfulness-test", "win")
    if wins is not None and wins.drop(columns="prompt_id").isna().to_numpy().mean() > 1 / 2:
        yield because("helpfulness_unknown")


def _verifier_of(arm: Arm) -> dict[str, Any]:
    return next(iter(arm.evaluations.values())).verifier


def _is_new(verifier: dict[str, Any]) -> bool:
    return bool(verifier.get("by_gold")) or not verifier.get("made_training_labels")


def _name(verifier: dict[str, Any]) -> str:
    return "gold" if verifier.get("by_gold") else str(verifier["kind"])
