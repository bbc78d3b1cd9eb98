"""What a reader must know before believing a model's figures."""

from collections import Counter
from collections.abc import Iterator
from statistics import fmean

from factual_dpo.evaluation.ranking import RANKING
from factual_dpo.evaluation.results import ModelResults
from factual_dpo.evaluation.verdict import ModelVerdict
from factual_dpo.report.training_results import TrainedRun

_MUCH_PROBABILITY = -5.0  # as a log-ratio: about 150 times less likely
_MORE_REPETITION = 0.1
_LENGTH_RATIO = 2.0
_MAX_WARNINGS = 6


def cautions_of(results: ModelResults, trained: dict[str, list[TrainedRun]], verdict: ModelVerdict) -> list[str]:
    cautions = [*_drift(trained), *_flipping(trained), *_other_behaviour(results, verdict)]
    if (verdict.difference or verdict.against_base) and verdict.metric == RANKING.metric:
        cautions.append(
            "No generated answer was scored, so this verdict is about ranking given answers, not about what the model "
            "says. A suite with generation and a verifier measures hallucinations."
        )
    # Commonest first: those about the whole study must not drown in one for each run.
    warnings = Counter(warning for evaluation in results.evaluations for warning in evaluation.warnings)
    cautions += [warning for warning, _ in warnings.most_common(_MAX_WARNINGS)]
    if len(warnings) > _MAX_WARNINGS:
        cautions.append(f"{len(warnings) - _MAX_WARNINGS} more warnings are in the runs' eval/summary.json.")
    return cautions


def _drift(trained: dict[str, list[TrainedRun]]) -> Iterator[str]:
    drifted = []
    for label, runs in trained.items():
        logratios = [run.final["factual_logratio"] for run in runs if "factual_logratio" in run.final]
        if logratios and fmean(logratios) < _MUCH_PROBABILITY:
            drifted.append(f"{label} ({fmean(logratios):.1f})")
    if drifted:
        yield (
            f"Factual answers have lost much probability. Their log-ratio to the base model is below "
            f"{_MUCH_PROBABILITY:g} in {', '.join(drifted)}. A smaller λ or learning rate, or an SFT term in the "
            "loss, is the usual cure."
        )


def _flipping(trained: dict[str, list[TrainedRun]]) -> Iterator[str]:
    counts = [run.training_pairs for runs in trained.values() for run in runs if run.training_pairs]
    if stored_flipped := max((count.get("stored_flipped", 0) for count in counts), default=0):
        yield (
            f"{stored_flipped:,} training pairs came stored as flipped, and were put back in their original order. "
            "So the dpo arm is taught to prefer the less factual answer in them. Where such pairs are synthetic "
            "inversions, as in the paper's data, dpo is misled on purpose and beating it says little: compare with "
            "lambda-0."
        )
    elif "dpo" in trained and counts and all(count.get("would_flip") == 0 for count in counts):
        yield "No training pair needs flipping, so dpo and lambda-0 prefer the same answer in each."


def _other_behaviour(results: ModelResults, verdict: ModelVerdict) -> Iterator[str]:
    """Repetition and length rule no arm out, but a gain may hide behind them."""
    if verdict.tested is None or verdict.control is None:
        return
    arms = results.arms[verdict.tested], results.arms[verdict.control]
    ours, theirs = (arm.average("generation-test", "repetition") for arm in arms)
    if ours is not None and theirs is not None and ours > theirs + _MORE_REPETITION:
        yield f"{verdict.tested} repeats itself in {ours:.0%} of answers, against {theirs:.0%} for {verdict.control}."
    ours, theirs = (arm.average("generation-test", "length") for arm in arms)
    if ours is not None and theirs is not None and max(ours, theirs) > _LENGTH_RATIO * min(ours, theirs):
        yield (
            f"The answers of {verdict.tested} have {ours:.0f} tokens on average, against {theirs:.0f} for "
            f"{verdict.control}. Length alone changes how much there is to get wrong."
        )
