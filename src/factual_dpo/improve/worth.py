"""What an answer is worth: the key points that it states, and its false claims."""

from dataclasses import dataclass, field

from factual_dpo.answers.judged import Judged
from factual_dpo.answers.wording_measures import is_garbled, is_recital, is_repetitive
from factual_dpo.data.cells import plain_text
from factual_dpo.verifiers.clauses import count_clauses


@dataclass(frozen=True)
class Rated:
    """One answer of a group, in the columns that training reads."""

    response: str
    origin: str  # sample, mended or added
    preference: float = 0
    false_claims: int = 0
    h: int = 0  # also 1 where it declines a question that the evidence answers
    false_spans: list[list[int]] = field(default_factory=list)
    cut_off: bool = False


def rated(answer: Judged, origin: str, answerable: bool | None, unlisted_points: int) -> Rated:
    """On an unanswerable question, declining is the one key point."""
    text, cut_off = answer.text, not answer.reply.finished
    if is_broken(answer):
        return Rated(text, origin, 0, 1, 1, cut_off=cut_off)
    if answer.outcome == "declined":
        return Rated(text, origin, int(answerable is False), 0, int(answerable is not False), cut_off=cut_off)
    points = _points(answer, unlisted_points) if answerable is not False else 0
    if answer.outcome == "right" and answerable is not False:
        return Rated(text, origin, points, cut_off=cut_off)
    spans = answer.false_spans
    return Rated(text, origin, points, max(count_clauses(text, spans), 1), 1, spans, cut_off)


def is_broken(answer: Judged) -> bool:
    """It loops, is garbled, recites the evidence, or neither answers nor says that it cannot. No verifier is relied
    on to see the first three, since each sentence may be true."""
    if answer.verdict and not answer.verdict.h:
        return False
    text, question = answer.text, answer.question
    talks_past = answer.outcome == "declined" and answer.parts and all(it.kind != "decline" for it in answer.parts)
    is_given = text in question.gold
    is_degenerate = is_repetitive(text) or is_garbled(text, plain_text(question.messages))
    return bool(talks_past or (not is_given and (is_degenerate or is_recital(text, "\n".join(question.evidence)))))


def _points(answer: Judged, unlisted_points: int) -> float:
    if answer.completeness is None:
        return float(answer.outcome == "right")
    points = round(answer.completeness * (len(answer.key_points) or unlisted_points), 6)
    if answer.verdict and not answer.parts:  # the user overruled the verifier
        return 0.0 if answer.verdict.h else max(points, 1.0)
    return points
