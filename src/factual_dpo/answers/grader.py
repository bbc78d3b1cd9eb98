"""Right, declined or hallucinated: what a verifier is given, and what follows from its verdict.

The verifier reads all of an answer but its thoughts. Only the row's own truth, `answerable`, comes before its word.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace

from factual_dpo import import_paths
from factual_dpo.answers.judged import Judged, Part, parts_of
from factual_dpo.answers.question import Question
from factual_dpo.answers.scorer import MAX_ANSWER_CHARACTERS, Scorer
from factual_dpo.data.prompts import DECLINING_ANSWER
from factual_dpo.models.replies import Reply
from factual_dpo.store import content_key
from factual_dpo.verifiers.interface import Answer, ScoredAnswer
from factual_dpo.verifiers.markup import answer_start, is_empty
from factual_dpo.verifiers.rules import Rule
from factual_dpo.verifiers.settings import VerifierSettings
from factual_dpo.verifiers.steps import split_steps

_version = functools.cache(import_paths.source_key)
_UNANSWERABLE = "It answers a question that the row marks as unanswerable."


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
        """No model loads if the cache has every answer."""
        verifier = self.settings.kind, self.settings.model
        blanks = [
            Judged(question, reply, self.rule, verifier, error=reply.error)
            for question, reply in zip(questions, replies, strict=True)
        ]
        answers = [None if each.reply.text is None else self._answer(each) for each in blanks]
        scores = iter(self._scorer.score([answer for answer in answers if answer]))
        return [
            self._settled(blank, answer, next(scores)) if answer else blank
            for blank, answer in zip(blanks, answers, strict=True)
        ]

    def corrections(self, judged: Sequence[Judged]) -> list[Reply | None]:
        """Each hallucinated answer with only its false claims corrected or dropped: unverified, and cut off if it was.

        None where the verifier gives none, and a reply with an error where a call failed that a rerun makes again.
        """
        # Where only the user failed an answer, the verifier would neither find the fault nor see that it is left.
        wanted = {n: each for n, each in enumerate(judged) if each.false_claims and each.support < each.rule.threshold}
        if not (wanted and self.settings.verifier_class.writes):
            return [None] * len(judged)
        faults = [
            {number: part.reason for number, part in enumerate(each.parts) if part in each.false_claims}
            for each in wanted.values()
        ]
        answers = list(map(self._answer, wanted.values()))
        found = dict(zip(wanted, self._scorer.ask(lambda writer: writer.correct(answers, faults)), strict=True))
        return [
            replace(reply, finished=each.reply.finished) if (reply := found.get(place)) else None
            for place, each in enumerate(judged)
        ]

    def declines(self, questions: Sequence[Question]) -> list[Reply | None]:
        """A sentence that declines each question, in its language and its system prompt's tone. It fails alike."""
        if not (questions and self.settings.verifier_class.writes):
            return [None] * len(questions)
        answers = [answer_of(question, Reply(""), self.settings) for question in questions]
        return self._scorer.ask(lambda writer: writer.decline(answers))

    def release(self) -> None:
        """Give the verifier's memory to the next model. It loads again if it is needed."""
        self._scorer.release()

    def _stands_in(self, blank: Judged) -> bool:
        return self._empty_declines and is_empty(blank.text)

    def _answer(self, blank: Judged) -> Answer:
        reply = Reply(DECLINING_ANSWER) if self._stands_in(blank) else blank.reply
        return answer_of(blank.question, reply, self.settings)

    def _settled(self, blank: Judged, answer: Answer, scored: ScoredAnswer) -> Judged:
        if self._stands_in(blank):
            scored = replace(scored, kinds=["decline"] * len(scored.steps), declined=True)
        answerable = scored.answerable if answer.answerable is None else float(answer.answerable)
        if answerable is None and answer.empty_search:  # the system prompt may have answered
            answerable = float(not scored.declined and min(scored.step_scores or [0]) >= self.rule.threshold)
        is_answerable = None if answerable is None else answerable >= 0.5
        judged = replace(
            blank,
            steps=scored.steps,
            error=scored.error,
            declined=scored.declined,
            answerable=is_answerable,
            # A reader names its best guess even where it finds the evidence silent.
            right_answer=None if is_answerable is False else next(iter(answer.gold), scored.right_answer),
            completeness=None if is_answerable is False else scored.completeness,
            key_points=[] if is_answerable is False else scored.key_points,
            factuality_score=scored.factuality_score,
            provisional=scored.provisional,
        )
        if scored.step_scores is None:
            return replace(judged, declined=self._stands_in(blank))

        def settled(part: Part) -> Part:
            if not scored.declined:
                is_invented = part.kind == "claim" and answer.answerable is False
                return replace(part, support=0.0, reason=_UNANSWERABLE) if is_invented else part
            if part.kind == "decline" or not (scored.kinds and {"claim", "decline"}.intersection(scored.kinds)):
                return replace(part, kind="decline", support=1 - (answerable or 0.0))
            return part

        return replace(judged, parts=list(map(settled, parts_of(judged.text, scored))))


def answer_of(question: Question, reply: Reply, settings: VerifierSettings) -> Answer:
    text, steps, verifier = reply.text or "", reply.steps, settings.verifier_class
    if not (steps and settings.steps == "auto" and "steps" in verifier.takes):
        unit = verifier.step_unit if settings.steps == "auto" else settings.steps
        said = text[answer_start(text) if verifier.judges_facts else 0 :]
        spans = split_steps(said, unit if len(text) <= MAX_ANSWER_CHARACTERS else "whole")
        steps = [said[start:end] for start, end in spans]
    # A gold answer that no passage gives would teach answering without evidence.
    gold = [] if question.empty_search else [each for each in question.gold if each != DECLINING_ANSWER]
    answerable = bool(gold) if question.answerable is None and question.gold else question.answerable
    return Answer(
        question.messages,
        text,
        steps,
        question.evidence,
        gold if settings.takes_gold and answerable else [],
        question.asked,
        question.key_points,
        answerable,
        question.empty_search,
    )
