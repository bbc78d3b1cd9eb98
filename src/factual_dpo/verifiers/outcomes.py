"""Right, declined or hallucinated. Every command scores through here, so that they all agree on which is which.

A verifier is asked only about what an answer claims. Declining is true where the evidence is silent, and false where it
answers. A row's own `answerable` and gold answers come before the verifier's opinion.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from factual_dpo.data.cells import as_flag, is_blank
from factual_dpo.data.prompts import DECLINING_ANSWER
from factual_dpo.verifiers.claims import claim_of, has_decline, is_copy, is_echo, is_empty
from factual_dpo.verifiers.interface import Answer, ScoredAnswer
from factual_dpo.verifiers.reference import match_to
from factual_dpo.verifiers.rules import Threshold, aggregate
from factual_dpo.verifiers.scoring import CLAIMS, answer_of, is_past_limits
from factual_dpo.verifiers.settings import VerifierSettings

Row = Mapping[str, Any]
Outcome = Literal["right", "declined", "hallucinated"]
OUTCOMES: tuple[Outcome, ...] = ("right", "declined", "hallucinated")


def judge_answers(
    settings: VerifierSettings, rows: Sequence[Row], score: Callable[[list[Row]], list[ScoredAnswer]]
) -> list[ScoredAnswer]:
    """`score` is the verifier. It is not called where the rows settle everything themselves."""
    cases = [_Case.of(row, settings) for row in rows]
    asked = [case.asked for case in cases if case.asked is not None]
    replies = iter(score(asked) if asked else [])
    return [case.settled(None if case.asked is None else next(replies)) for case in cases]


def declining_if_empty(row: Row) -> Row:
    """For measuring a model: its empty answer declines, and what matters is whether the evidence answers."""
    return {**row, "response": DECLINING_ANSWER} if is_empty(row["response"]) else row


def outcome_of(scored: ScoredAnswer, chosen: Threshold) -> Outcome | None:
    """None where the answer is unscored."""
    if scored.declined:
        return "declined"
    if scored.step_scores is None:
        return None
    return "right" if aggregate(scored.step_scores, chosen.rule) >= chosen.threshold else "hallucinated"


def is_answerable(scored: ScoredAnswer) -> bool | None:
    return None if scored.answerable is None else scored.answerable >= 0.5


@dataclass
class _Case:
    answer: Answer
    claims: list[str] | None = None  # of each step; None leaves the whole answer to the verifier
    answerable: bool | None = None  # by the row itself
    gold: str | None = None
    score: float | None = None  # of every claim, where that needs no verifier
    asked: Row | None = None

    @classmethod
    def of(cls, row: Row, settings: VerifierSettings) -> "_Case":
        answer = answer_of(row, settings)
        if settings.kind == "prm" or is_past_limits(answer) or not answer.response.strip():
            return cls(answer, asked=row)
        beside = has_decline(answer.response)
        claims = [claim_of(step, beside_a_decline=beside) for step in answer.steps]
        if settings.kind == "reference" and any(claims) and (settings.match == "math" or "\\boxed" in answer.response):
            claims = answer.steps  # a worked solution asks itself questions, and its last line counts
        golds = [gold for gold in answer.gold if not has_decline(gold)]
        case = cls(answer, claims, _answerable(row, answer, golds), golds[0] if golds and settings.takes_gold else None)
        if any(gold.strip(" .!").casefold() == answer.response.strip(" .!").casefold() for gold in golds):
            case.claims = claims = answer.steps  # such as the song "Hello"

        said = replace(answer, response=" ".join(filter(None, claims)))
        is_quoted = any(is_copy(gold, answer.evidence or "") for gold in golds)
        if is_echo(answer.response, answer.prompt) or (not is_quoted and is_copy(said.response, answer.evidence or "")):
            case.claims, case.score = answer.steps, 0.0
        elif case.answerable is False or not any(claims):
            case.score = 0.0
        elif case.gold and settings.kind in ("reader", "nli"):
            case.score = max(match_to(gold, said, settings.max_extra_words) for gold in golds)

        if settings.reads_question and not is_blank(row.get("question")):
            row = {**row, "prompt": answer.question}
        if case.score is None and claims == answer.steps:
            case.asked = row
        elif case.score is None:
            case.asked = {**row, "response": said.response, "steps": None, CLAIMS: list(filter(None, claims))}
        elif case.answerable is not False and not case.gold and settings.reads_question and answer.evidence:
            # One call for each question says whether the evidence answers it, and how.
            case.asked = {**row, "response": DECLINING_ANSWER, "steps": None, CLAIMS: [DECLINING_ANSWER]}
        return case

    def settled(self, reply: ScoredAnswer | None) -> ScoredAnswer:
        if self.claims is None and reply:
            return reply
        claims, steps = self.claims or [], self.answer.steps
        answerable = (reply.answerable if reply else None) if self.answerable is None else float(self.answerable)
        own = self.gold or (reply.right_answer if reply else None)
        result = ScoredAnswer(steps, None, None, None, answerable, own if answerable != 0 else None, not any(claims))
        if reply and reply.error and (self.score is None or (result.declined and answerable is None)):
            return replace(result, error=reply.error)
        if result.declined:
            return replace(result, step_scores=[1 - (answerable or 0.0)] * len(steps))
        if self.score is None and reply:
            most = 1.0 if answerable is None else answerable
            scores = iter([min(score, most) for score in reply.step_scores or []])
            result = replace(result, factuality_score=reply.factuality_score)
        else:
            scores = iter([self.score or 0.0] * len(claims))
        return replace(result, step_scores=[next(scores) if claim else 1.0 for claim in claims])


def _answerable(row: Row, answer: Answer, golds: Sequence[str]) -> bool | None:
    if (given := as_flag(row.get("answerable"), "answerable", "A row")) is not None:
        return given
    if answer.gold and len(golds) in (0, len(answer.gold)):  # a gold answer may itself decline
        return bool(golds)
    return False if row.get("evidence") == [] else None  # the search found nothing
