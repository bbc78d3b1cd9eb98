"""What a reader must know before believing a model's figures, and which arms it concerns."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from factual_dpo.decision.reasons import Reason, because
from factual_dpo.evaluation.results import BASE, Arm, ModelResults

_DRIFT = -5.0  # as a log-ratio: about 150 times less likely
_HALF = 0.5
_LENGTH_RATIO = 2.0
_MAX_WARNINGS = 6
Found = Iterator[tuple[Collection[str], Reason]]  # with the labels of the arms concerned


@dataclass(frozen=True)
class Caution:
    reason: Reason
    arms: list[str]
    all_arms: bool  # every trained one, of several


def cautions_of(
    results: ModelResults, ship: str | None, margin_and_control: tuple[str | None, str | None], *, by_pairs: bool
) -> list[Caution]:
    found = [*_never_declines(results.arms[ship])] if ship and ship != BASE else []
    found += [*_drift(results), *_flipping(results)]
    for label, other in ((ship, BASE), margin_and_control):
        if label and other and label != other:
            found += _other_length(results.arms[label], results.arms[other])
    if by_pairs:
        found.append((results.arms, because("pairs_only")))
    found += _of_evaluations(results)
    trained = {label for label, arm in results.arms.items() if arm.runs}
    return [Caution(reason, list(arms), len(arms) > 1 and trained <= set(arms)) for arms, reason in found]


def _never_declines(arm: Arm) -> Found:
    """An arm can win on the answerable questions alone."""
    if (share := arm.average("generation-test-unanswerable", "hallucinated") or 0) > _HALF:
        yield [arm.label], because("never_declines", ours=share)


def _drift(results: ModelResults) -> Found:
    """It warns that an arm may no longer write true answers. Where its answers were judged, that is known."""
    unread = [arm for arm in results.arms.values() if arm.average("generation-test", "right") is None]
    logratios = {arm.label: arm.final_mean("factual_logratio") or 0 for arm in unread}
    if drifted := [label for label, logratio in logratios.items() if logratio < _DRIFT]:
        lowest = min(drifted, key=logratios.__getitem__)
        yield drifted, because("drift", limit=_DRIFT, arm=lowest, ours=logratios[lowest])


def _flipping(results: ModelResults) -> Found:
    counts = [run.training_pairs for arm in results.arms.values() for run in arm.training if run.training_pairs]
    baselines = [label for label, arm in results.arms.items() if arm.runs and arm.factuality_lambda is None]
    if baselines and (flipped := max((count.get("stored_flipped", 0) for count in counts), default=0)):
        yield baselines, because("stored_flipped", pairs=flipped)
    elif baselines and counts and all(count.get("would_flip") == 0 for count in counts):
        yield baselines, because("nothing_to_flip")


def _other_length(arm: Arm, other: Arm) -> Found:
    """Length rules no arm out, but a gain may hide behind it."""
    ours, theirs = (each.average("generation-test", "length") for each in (arm, other))
    if ours is not None and theirs is not None and max(ours, theirs) > _LENGTH_RATIO * min(ours, theirs):
        yield [arm.label], because("length", ours=ours, theirs=theirs, other=other.label)


def _of_evaluations(results: ModelResults) -> Found:
    warned: dict[str, dict[str, None]] = {}
    for label, arm in results.arms.items():
        for warning in (warning for evaluation in arm.evaluations.values() for warning in evaluation.warnings):
            warned.setdefault(warning, {})[label] = None
    # Commonest first: those about the whole study must not drown in one for each run.
    ordered = sorted(warned, key=lambda warning: -len(warned[warning]))
    yield from ((warned[warning], because("warning", text=warning)) for warning in ordered[:_MAX_WARNINGS])
    if rest := ordered[_MAX_WARNINGS:]:
        yield {label: None for warning in rest for label in warned[warning]}, because("more_warnings", count=len(rest))
