"""The figures that the tables show: which they are, their intervals, and how they are written."""

from dataclasses import dataclass
from typing import Literal

from factual_dpo.evaluation.results import BASE, INSTRUCTIONS, NO_VARIANT, UNSEEN, ModelResults
from factual_dpo.evaluation.statistics import Estimate

CONTROLS = ("lambda-0", "dpo", BASE, NO_VARIANT)  # the fair one first
MISSING = "–"
# Whether more is better. Declining is good or bad by the question, and the reward margin grows by construction.
_BETTER = dict.fromkeys(("right", "win", "accuracy_per_token", "factual_logratio", "acc", "acc_norm", "f1"), 1)
_BETTER |= {"hallucinated": -1, "perplexity": -1, "word_perplexity": -1, "exact_match": 1, "completeness": 1}


@dataclass(frozen=True)
class Measure:
    section: str
    metric: str
    title: str
    unit: Literal["share", "number", "tokens"] = "share"
    headline: bool = False  # shown in the terminal, and compared with the controls
    better: int | None = None  # 1 if more is better and -1 if less, where its task says so


@dataclass(frozen=True)
class Cell:
    value: str
    interval: str = ""
    finding: Literal["", "better", "worse", "higher", "lower"] = ""  # of a difference whose interval leaves out 0

    def __str__(self) -> str:
        return f"{self.value} ({self.interval})" if self.interval else self.value


# (arm, measure, control): an arm's own mean where the control is None, and else its difference from that control.
Estimates = dict[tuple[str, Measure, str | None], Estimate]


def measures_of(results: ModelResults, split: str) -> list[Measure]:
    """What was measured on this split. Benchmarks, which choose nothing, go with test."""
    generation, pairs = f"generation-{split}", f"pairs-{split}"
    measures = [
        Measure(generation, "right", "Right", headline=True),
        Measure(generation, "declined", "Declined", headline=True),
        Measure(generation, "hallucinated", "Hallucinated", headline=True),
        Measure(generation, "completeness", "Completeness", headline=True),
        Measure(generation, "factuality_score", "Factuality score", "number"),
        Measure(generation, "refusal", "Refusals"),
        Measure(generation, "empty", "Empty"),
        Measure(generation, "repetition", "Repetition"),
        Measure(generation, "copied", "Copied"),
        Measure(generation, "unscored", "Unscored"),
        Measure(generation, "length", "Length", "tokens"),
        Measure(f"{generation}-answerable", "right", "Answerable: right"),
        Measure(f"{generation}-answerable", "declined", "Answerable: declined"),
        Measure(f"{generation}-answerable", "hallucinated", "Answerable: hallucinated"),
        Measure(f"{generation}-unanswerable", "declined", "Unanswerable: declined"),
        Measure(f"{generation}-unanswerable", "hallucinated", "Unanswerable: hallucinated"),
        Measure(f"helpfulness-{split}", "win", "Helpfulness wins", headline=True),
        Measure(pairs, "accuracy_per_token", "Per-token accuracy", headline=True),
        Measure(pairs, "accuracy", "Summed accuracy"),
        Measure(pairs, "margin", "Reward margin", "number", headline=True),
        Measure(pairs, "factual_logratio", "Factual log-ratio", "number", headline=True),
        Measure(pairs, "hallucinated_logratio", "Hallucinated log-ratio", "number"),
        *(_benchmark_measures(results) if split == "test" else []),
    ]
    return [
        measure
        for measure in measures
        if any(arm.average(measure.section, measure.metric) is not None for arm in results.arms.values())
    ]


def _benchmark_measures(results: ModelResults) -> list[Measure]:
    are_shares: dict[tuple[str, str], bool] = {}
    for evaluation in results.evaluations:
        for section, items in evaluation.sections.items():
            for metric in items.columns.drop("prompt_id") if section.startswith("benchmark-") else ():
                in_range = bool(items[metric].dropna().between(0, 1).all())
                are_shares[section, metric] = are_shares.get((section, metric), True) and in_range
    measures = []
    for (section, metric), is_share in are_shares.items():
        title = section.removeprefix("benchmark-").removesuffix(UNSEEN).removesuffix(INSTRUCTIONS)
        title += "" if metric == "acc" else f" {metric}"
        title += " (unseen questions)" if section.endswith(UNSEEN) else ""
        untainted = (section + UNSEEN, metric) not in are_shares
        better = {True: 1, False: -1, None: None}[results.higher_is_better(section, metric)]
        measures.append(Measure(section, metric, title, "share" if is_share else "number", untainted, better))
    return measures


def estimate_measures(results: ModelResults, measures: list[Measure], *, compare: bool) -> Estimates:
    estimates: Estimates = {}
    for arm in results.arms.values():
        for measure in measures:
            if mean := arm.mean(measure.section, measure.metric):
                estimates[arm.label, measure, None] = mean
            for name in CONTROLS if compare and measure.headline and arm.label != BASE else ():
                control = results.control_for(arm, name)
                if control and control is not arm and (change := arm.minus(control, measure.section, measure.metric)):
                    estimates[arm.label, measure, name] = change
    return estimates


def cell_of(measure: Measure, estimate: Estimate | None, *, difference: bool = False) -> Cell:
    """A share is written in per cent, and a difference of shares in points."""
    if estimate is None:
        return Cell(MISSING)
    scale, digits = {"share": (100, 1), "number": (1, 2), "tokens": (1, 0)}[measure.unit]

    def written(number: float) -> str:
        return f"{number * scale:{'+' if difference else ''}z.{digits}f}"

    value = written(estimate.value) + ("%" if measure.unit == "share" and not difference else "")
    if estimate.interval is None:
        return Cell(value)
    low, high = estimate.interval
    interval = f"{written(low)} to {written(high)}"
    if not (difference and estimate.excludes_zero):
        return Cell(value, interval)
    if better := measure.better or _BETTER.get(measure.metric):
        return Cell(value, interval, "better" if better * low > 0 else "worse")
    return Cell(value, interval, "higher" if low > 0 else "lower")
