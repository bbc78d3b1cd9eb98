"""One judged answer. Every command reads its outcome, its label and its false spans here, so they all agree."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from factual_dpo.answers.question import Question
from factual_dpo.models.replies import Reply
from factual_dpo.verifiers.interface import Kind, ScoredAnswer
from factual_dpo.verifiers.markup import answer_start
from factual_dpo.verifiers.rules import Rule, aggregate
from factual_dpo.verifiers.steps import split_steps, step_offsets

OUTCOMES = ("right", "declined", "hallucinated")
_MOST_CAUSES = 10  # that are shown; a user's exceptions may all differ


@dataclass(frozen=True)
class Part:
    span: list[int] | None  # None where a file's own steps are no passages of its response
    kind: Kind
    support: float  # for a claim, P(it is supported); for a decline, P(the evidence is silent); otherwise 1
    reason: str | None = None  # why it would fail
    cites_wrongly: bool = False


@dataclass(frozen=True)
class Verdict:
    """The user's own, from a review."""

    outcome: str
    h: int


@dataclass(frozen=True)
class Judged:
    question: Question
    reply: Reply
    rule: Rule
    verifier: tuple[str | None, str | None]  # its kind and its model
    steps: list[str] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)  # one for each step; none where it is unscored
    error: str | None = None  # why it is unscored
    declined: bool = False  # it does not answer, though it may still claim something
    answerable: bool | None = None  # whether the evidence answers the question, by the row or else the verifier
    right_answer: str | None = None  # the gold answer, or the verifier's own
    completeness: float | None = None
    key_points: list[str] = field(default_factory=list)  # that completeness is a share of, where they are listed
    factuality_score: float | None = None
    verdict: Verdict | None = None  # it replaces the verifier's
    provisional: str | None = None  # why a call for some of this failed, which the next run makes again

    @property
    def text(self) -> str:
        return self.reply.text or ""

    @property
    def step_scores(self) -> list[float] | None:
        return [part.support for part in self.parts] or None

    @cached_property
    def support(self) -> float:
        """The rule's aggregate of its claims. Only of an answer without an `error`, as `score` and `h` are."""
        claims = [part.support for part in self.parts if part.kind == "claim"]
        return aggregate(claims, self.rule.name) if claims else max(1.0, self.rule.threshold)

    @property
    def score(self) -> float:
        """Declining is false where the evidence answers, and talking past the question always is."""
        if self.verdict:
            return 0.0 if self.verdict.h else max(1.0, self.rule.threshold)
        declines = [part.support for part in self.parts if part.kind == "decline"]
        if not self.declined:
            return self.support
        return min(self.support, aggregate(declines, self.rule.name) if declines else 0.0)

    @property
    def h(self) -> int:
        """The label."""
        return self.verdict.h if self.verdict else int(self.score < self.rule.threshold)

    @property
    def outcome(self) -> str:
        if self.verdict:
            return self.verdict.outcome
        if self.error:
            return "declined" if self.declined else "unscored"
        return "hallucinated" if self.support < self.rule.threshold else "declined" if self.declined else "right"

    @cached_property
    def failed(self) -> list[Part]:
        """The parts that make `h` 1: those below the threshold, or else the worst."""
        if self.error or not self.h:
            return []
        kind = "claim" if self.outcome == "hallucinated" else "decline"
        own = [part for part in self.parts if part.kind == kind and part.span and part.span[0] < part.span[1]]
        worst = sorted(own, key=lambda part: part.support)[:1]
        return [part for part in own if part.support < self.rule.threshold] or worst

    @property
    def false_claims(self) -> list[Part]:
        """The failed parts, for a reader's eyes. None where only the user failed the answer."""
        return self.failed if self.outcome == "hallucinated" else []

    def text_of(self, part: Part) -> str:
        return self.text[slice(*part.span)] if part.span else ""

    @property
    def false_spans(self) -> list[list[int]]:
        """For training's masks. All of the text, where no part of it can be named."""
        if self.error or not self.h:
            return []
        return [part.span for part in self.failed if part.span] or list(map(list, split_steps(self.text, "whole")))

    @property
    def failed_sentences(self) -> list[list[int]]:
        """For a reader's eyes, to whom declining is no false claim."""
        return self.false_spans if self.outcome == "hallucinated" else []

    @property
    def step_offsets(self) -> list[list[int]] | None:
        return offsets_in(self.text, self.steps)

    @property
    def provenance(self) -> dict[str, Any]:
        """The columns that say where a label came from."""
        names = "label_verifier", "label_model", "label_rule", "label_threshold"
        return dict(zip(names, (*self.verifier, *self.rule), strict=True))


def offsets_in(text: str, steps: Sequence[str]) -> list[list[int]] | None:
    """A model's thoughts often hold its answer word for word, so the search starts after them where it can."""
    return step_offsets(text, steps, answer_start(text)) or step_offsets(text, steps)


def parts_of(text: str, scored: ScoredAnswer) -> list[Part]:
    scores = scored.step_scores or []
    spans = offsets_in(text, [step.strip() for step in scored.steps]) if len(scored.steps) == len(scores) else None
    return [
        Part(
            spans[number] if spans else None,
            scored.kinds[number] if scored.kinds else "claim",
            score,
            scored.reasons[number] if scored.reasons else None,
            number in scored.wrong_citations,
        )
        for number, score in enumerate(scores)
    ]


def count_errors(answers: Iterable[Judged]) -> dict[str, int]:
    return dict(Counter(answer.error for answer in answers if answer.error).most_common())


def listed_counts(counts: Mapping[str, int]) -> list[str]:
    found = Counter({cause: count for cause, count in counts.items() if count}).most_common()
    rest = [("other causes", sum(count for _, count in found[_MOST_CAUSES:]))] if found[_MOST_CAUSES:] else []
    return [f"{count:,} × {cause}" for cause, count in (*found[:_MOST_CAUSES], *rest)]


def describe_counts(counts: Mapping[str, int]) -> str:
    return "; ".join(listed_counts(counts)) + "."
