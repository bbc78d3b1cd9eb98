"""What a reader must know before believing a model's figures, and which arms it concerns."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from statistics import fmean

from factual_dpo.decision.ranking import RANKING
from factual_dpo.decision.verdict import ModelVerdict
from factual_dpo.evaluation.results import BASE, ModelResults
from factual_dpo.report.training_results import TrainedRun

_MUCH_PROBABILITY = -5.0  # as a log-ratio: about 150 times less likely
_MOST = 0.5
_MORE_REPETITION = 0.1
_LENGTH_RATIO = 2.0
_MAX_WARNINGS = 6
_MAX_NAMED = 4
Found = Iterator[tuple[Collection[str], str]]  # the labels of the arms concerned, and what to say


@dataclass(frozen=True)
class Caution:
    who: str
    text: str
    is_about_choice: bool  # it concerns the arm to ship

    def __str__(self) -> str:
        return f"{self.who}: {self.text}"


def cautions_of(results: ModelResults, trained: dict[str, list[TrainedRun]], verdict: ModelVerdict) -> list[Caution]:
    found = [*_still_inventing(results, verdict), *_drift(results, trained), *_flipping(trained)]
    found += _other_behaviour(results, verdict)
    if (verdict.difference or verdict.against_base) and verdict.metric == RANKING.metric:
        text = (
            "No generated answer was scored, so this verdict is about ranking given answers, not about what the model "
            "says. A suite with generation and a verifier measures hallucinations."
        )
        found.append((results.arms, text))
    return [_caution(results, verdict, labels, text) for labels, text in (*found, *_of_evaluations(results))]


def _caution(results: ModelResults, verdict: ModelVerdict, labels: Collection[str], text: str) -> Caution:
    if len(labels) > 1 and all(label in labels for label, arm in results.arms.items() if arm.runs):
        return Caution("All arms", text, is_about_choice=True)
    names = [results.arms[label].name for label in sorted(labels, key=lambda label: label != verdict.ship)]
    who = ", ".join(names[:_MAX_NAMED]) + (f" and {len(names) - _MAX_NAMED} more" if names[_MAX_NAMED:] else "")
    if verdict.ship in labels:
        who = who.replace(names[0], f"{names[0]} (the arm to ship)", 1)
    elif verdict.ship:
        who += " (not the arm to ship)"
    return Caution(f"For {who}", text, verdict.ship in labels)


def _of_evaluations(results: ModelResults) -> Found:
    warned: dict[str, dict[str, None]] = {}
    for label, arm in results.arms.items():
        for warning in (warning for evaluation in arm.evaluations.values() for warning in evaluation.warnings):
            warned.setdefault(warning, {})[label] = None
    # Commonest first: those about the whole study must not drown in one for each run.
    ordered = sorted(warned, key=lambda warning: -len(warned[warning]))
    yield from ((warned[warning], warning) for warning in ordered[:_MAX_WARNINGS])
    if others := ordered[_MAX_WARNINGS:]:
        labels = {label: None for warning in others for label in warned[warning]}
        yield labels, f"{len(others)} more warnings are in the runs' eval/summary.json."


def _still_inventing(results: ModelResults, verdict: ModelVerdict) -> Found:
    """An arm can win on the answerable questions alone."""
    if verdict.ship is None or verdict.ship == BASE:
        return
    share = results.arms[verdict.ship].average("generation-test-unanswerable", "hallucinated")
    if share is not None and share > _MOST:
        text = (
            f"It has not learnt when to decline. Where the evidence does not answer, it still hallucinates on "
            f"{share:.0%} of the test questions. More prompts, or more epochs, are the usual cure."
        )
        yield [verdict.ship], text


def _drift(results: ModelResults, trained: dict[str, list[TrainedRun]]) -> Found:
    drifted = {}
    for label, runs in trained.items():
        logratios = [run.final["factual_logratio"] for run in runs if "factual_logratio" in run.final]
        if logratios and fmean(logratios) < _MUCH_PROBABILITY:
            drifted[label] = fmean(logratios)
    if drifted:
        lowest = min(drifted, key=drifted.__getitem__)
        text = (
            f"Training has made the factual answers much less likely too. The factual log-ratio is below "
            f"{_MUCH_PROBABILITY:g}, and {drifted[lowest]:.1f} for {results.arms[lowest].name}. A smaller λ or "
            "learning rate, or an SFT term in the loss, is the usual cure."
        )
        yield drifted, text


def _flipping(trained: dict[str, list[TrainedRun]]) -> Found:
    counts = [run.training_pairs for runs in trained.values() for run in runs if run.training_pairs]
    baselines = [label for label, runs in trained.items() if runs and runs[0].run.arm == "dpo"]
    if baselines and (stored_flipped := max((count.get("stored_flipped", 0) for count in counts), default=0)):
        text = (
            f"{stored_flipped:,} training pairs came stored as flipped, and were put back in their original order. "
            "So plain DPO is taught to prefer the less factual answer in them. Where such pairs are synthetic "
            "inversions, as in the paper's data, it is misled on purpose and beating it says little: compare with "
            "λ = 0."
        )
        yield baselines, text
    elif baselines and counts and all(count.get("would_flip") == 0 for count in counts):
        yield baselines, "No training pair needs flipping, so plain DPO and λ = 0 prefer the same answer in each."


def _other_behaviour(results: ModelResults, verdict: ModelVerdict) -> Found:
    """Repetition and length rule no arm out, but a gain may hide behind them."""
    for label, other in ((verdict.ship, BASE), (verdict.tested, verdict.control)):
        if label is None or other is None or label == other:
            continue
        arms, name = (results.arms[label], results.arms[other]), results.arms[other].name
        ours, theirs = (arm.average("generation-test", "repetition") for arm in arms)
        if ours is not None and theirs is not None and ours > theirs + _MORE_REPETITION:
            yield [label], f"It repeats itself in {ours:.0%} of answers, against {theirs:.0%} for {name}."
        ours, theirs = (arm.average("generation-test", "length") for arm in arms)
        if ours is not None and theirs is not None and max(ours, theirs) > _LENGTH_RATIO * min(ours, theirs):
            text = (
                f"Its answers have {ours:.0f} tokens on average, against {theirs:.0f} for {name}. Length alone changes "
                "how much there is to get wrong."
            )
            yield [label], text
