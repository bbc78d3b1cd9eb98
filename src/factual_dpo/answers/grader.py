"""Right, declined or hallucinated: what a verifier is asked about an answer, and what follows from its scores.

Most verifiers are asked only about what an answer claims. Declining is true where the evidence is silent, and false
where it answers. A row's own `answerable` and gold answers come before the verifier's opinion.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from factual_dpo import import_paths
from factual_dpo.answers.judged import Judged, Kind, parts_of
from factual_dpo.answers.question import Question
from factual_dpo.answers.scorer import MAX_ANSWER_CHARACTERS, Scorer, is_past_limits
from factual_dpo.data.cells import is_blank
from factual_dpo.data.prompts import DECLINING_ANSWER
from factual_dpo.models.replies import Reply
from factual_dpo.store import content_key
from factual_dpo.verifiers.claims import claim_of, has_decline, is_copy, is_echo, is_empty
from factual_dpo.verifiers.interface import Answer, ScoredAnswer
from factual_dpo.verifiers.reference import match_to
from factual_dpo.verifiers.rules import Rule
from factual_dpo.verifiers.settings import VerifierSettings
from factual_dpo.verifiers.steps import split_steps

_version = functools.cache(import_paths.source_key)


class Grader:
    """`Grader(verifier_settings("nli")).grade(questions, replies)` judges each reply to its question.

    Where a model is measured, its empty answer declines. Where answers are labelled, an empty one is unscored.
    """

    def __init__(self, verifier: VerifierSettings, rule: Rule | None = None, *, empty_declines: bool = False) -> None:
        self.settings, self.rule, self._empty_declines = verifier, rule or Rule(), empty_declines
        self._scorer = Scorer(verifier)

    @property
    def key(self) -> str:
        """Changes whenever an outcome could."""
        return content_key(self._scorer.key, self.rule, _version(f"{__name__}:Grader"))

    def grade(self, questions: Sequence[Question], replies: Sequence[Reply]) -> list[Judged]:
        """No model loads if the rows, or the cache, settle everything."""
        cases = [
            None if reply.text is None else self._case(question, reply)
            for question, reply in zip(questions, replies, strict=True)
        ]
        scores = iter(self._scorer.score([case.asked for case in cases if case and case.asked]))
        judged = []
        for question, reply, case in zip(questions, replies, cases, strict=True):
            blank = Judged(question, reply, self.rule, (self.settings.kind, self.settings.model), error=reply.error)
            judged.append(case.settled(blank, next(scores) if case.asked else None) if case else blank)
        return judged

    def release(self) -> None:
        """Give the verifier's memory to the next model. It loads again if it is needed."""
        self._scorer.release()

    def _case(self, question: Question, reply: Reply) -> "_Case":
        stands_in = self._empty_declines and is_empty(reply.text or "")
        answer = answer_of(question, Reply(DECLINING_ANSWER) if stands_in else reply, self.settings)
        golds = [gold for gold in answer.gold if not has_decline(gold)]
        case = _Case(answer, _answerable(question, golds), golds[0] if golds and self.settings.takes_gold else None)
        if self.settings.verifier_class.reads_whole or is_past_limits(answer) or not answer.response.strip():
            case.asked, case.declined = answer, stands_in
        else:
            case.take_claims(golds, self.settings, has_own_question=not is_blank(question.extra.get("question")))
        return case


def answer_of(question: Question, reply: Reply, settings: VerifierSettings) -> Answer:
    text, steps = reply.text or "", reply.steps
    if not (steps and settings.steps == "auto" and "steps" in settings.verifier_class.takes):
        unit = settings.verifier_class.step_unit if settings.steps == "auto" else settings.steps
        spans = split_steps(text, unit if len(text) <= MAX_ANSWER_CHARACTERS else "whole")
        steps = [text[start:end] for start, end in spans]
    return Answer(question.messages, text, steps, question.evidence, question.gold, question.asked)


@dataclass
class _Case:
    answer: Answer
    answerable: bool | None  # by the row itself
    gold: str | None
    claims: list[str] | None = None  # of each step; None leaves the whole answer to the verifier
    declined: bool = False
    score: float | None = None  # of every claim, where that needs no verifier
    asked: Answer | None = None

    def take_claims(self, golds: Sequence[str], settings: VerifierSettings, *, has_own_question: bool) -> None:
        answer, verifier = self.answer, settings.verifier_class
        beside = has_decline(answer.response)
        claims = [claim_of(step, beside_a_decline=beside) for step in answer.steps]
        is_gold = any(gold.strip(" .!").casefold() == answer.response.strip(" .!").casefold() for gold in golds)
        if is_gold or (any(claims) and verifier.is_worked_solution(settings, answer.response)):
            claims = answer.steps  # such as the song "Hello"

        said = replace(answer, response=" ".join(filter(None, claims)), steps=list(filter(None, claims)))
        is_quoted = any(is_copy(gold, answer.evidence) for gold in golds)
        if is_echo(answer.response, answer.prompt) or (not is_quoted and is_copy(said.response, answer.evidence)):
            claims, self.score = answer.steps, 0.0
        elif self.answerable is False or not any(claims):
            self.score = 0.0
        elif self.gold and verifier.blind_to_gold:
            self.score = max(match_to(gold, said, settings.max_extra_words) for gold in golds)
        self.claims, self.declined = claims, not any(claims)

        if self.score is None:
            self.asked = answer if claims == answer.steps else said
        elif self.answerable is not False and not self.gold and verifier.reads_question and answer.evidence:
            # One call for each question says whether the evidence answers it, and how.
            self.asked = replace(answer, response=DECLINING_ANSWER, steps=[DECLINING_ANSWER])
        if self.asked and verifier.reads_question and has_own_question:
            self.asked = replace(self.asked, prompt=answer.question)

    def settled(self, blank: Judged, scored: ScoredAnswer | None) -> Judged:
        scored = scored or ScoredAnswer(self.answer.steps, None)
        is_whole, declined = self.claims is None, self.declined or scored.declined
        steps = scored.steps if is_whole else self.answer.steps
        answerable = scored.answerable if self.answerable is None else float(self.answerable)
        is_answerable = None if answerable is None else answerable >= 0.5
        judged = replace(
            blank,
            steps=steps,
            declined=declined,
            answerable=is_answerable,
            # A reader names its best guess even where it finds the evidence silent.
            right_answer=None if is_answerable is False else self.gold or scored.right_answer,
            completeness=scored.completeness,
            factuality_score=scored.factuality_score if self.score is None else None,
            has_exact_spans=is_whole,
        )
        if scored.error and (self.score is None or (declined and answerable is None)):
            return replace(judged, error=scored.error)

        claims = [True] * len(steps) if self.claims is None else list(map(bool, self.claims))
        kinds: list[Kind] = ["decline" if declined else "claim" if said else "neither" for said in claims]
        if declined:
            claimed = [1 - (answerable or 0.0)] * len(steps)
        elif self.score is not None:
            claimed = [self.score] * len(steps)
        else:
            most = 1.0 if is_whole or answerable is None else answerable
            claimed = [min(score, most) for score in scored.step_scores or []]
        own = iter(claimed)
        scores = [1.0 if kind == "neither" else next(own) for kind in kinds]
        return replace(judged, parts=parts_of(judged.text, steps, scores, kinds))


def _answerable(question: Question, golds: Sequence[str]) -> bool | None:
    if question.answerable is not None:
        return question.answerable
    if question.gold and len(golds) in (0, len(question.gold)):  # a gold answer may itself decline
        return bool(golds)
    return False if question.extra.get("evidence") == [] else None  # the search found nothing
