"""Which characters of a hallucinated answer failed: for training's masks, and for a reader's eyes."""

from collections.abc import Sequence

from factual_dpo.verifiers.claims import claiming_sentences
from factual_dpo.verifiers.interface import ScoredAnswer
from factual_dpo.verifiers.outcomes import outcome_of
from factual_dpo.verifiers.rules import Threshold, aggregate
from factual_dpo.verifiers.steps import split_steps, step_offsets


def false_spans(response: str, steps: object, scores: Sequence[float], chosen: Threshold) -> list[list[int]]:
    """Of a hallucinated answer, the steps below the threshold, or else the worst. All of it, if they are not in it."""
    if aggregate(scores, chosen.rule) >= chosen.threshold:
        return []
    spans = None
    if steps is None:  # scores that come without steps, as search-and-learn's do, are of paragraphs
        spans = [list(span) for span in split_steps(response, "paragraphs")]
    elif isinstance(steps, list):
        spans = step_offsets(response, [step.strip() for step in steps])
    if spans is None or len(spans) != len(scores) or all(start == end for start, end in spans):
        return [list(span) for span in split_steps(response, "whole")]
    scored = [(score, span) for score, span in zip(scores, spans, strict=True) if span[0] < span[1]]
    return [span for score, span in scored if score < chosen.threshold] or [min(scored)[1]]


def failed_sentences(response: str, scored: ScoredAnswer, chosen: Threshold) -> list[list[int]]:
    """The false spans without their greetings, which a verifier of whole answers fails along with the rest."""
    if outcome_of(scored, chosen) != "hallucinated":
        return []
    spans = false_spans(response, scored.steps, scored.step_scores or [], chosen)
    claiming = [
        [start + first, start + last]
        for start, end in spans
        for first, last in step_offsets(response[start:end], claiming_sentences(response[start:end])) or ()
    ]
    return claiming or spans
