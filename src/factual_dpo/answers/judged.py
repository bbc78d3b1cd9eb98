"""One judged answer. Every command reads its outcome, its label and its false spans here, so they all agree."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from factual_dpo.answers.question import Question
from factual_dpo.models.replies import Reply
from factual_dpo.verifiers.claims import claiming_sentences
from factual_dpo.verifiers.rules import Rule, aggregate
from factual_dpo.verifiers.steps import split_steps, step_offsets

OUTCOMES = ("right", "declined", "hallucinated")
Kind = Literal["claim", "decline", "neither"]
_MOST_CAUSES = 10  # that are shown; a user's exceptions may all differ


@dataclass(frozen=True)
class Part:
    span: list[int] | None  # None where a file's own steps are no passages of its response
    kind: Kind
    support: float  # for a claim, P(it is supported); for a decline, P(the evidence is silent); otherwise 1


@dataclass(frozen=True)
class Judged:
    question: Question
    reply: Reply
    rule: Rule
    verifier: tuple[str | None, str | None]  # its kind and its model
    steps: list[str] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)  # one for each step; none where it is unscored
    error: str | None = None  # why it is unscored
    declined: bool = False
    answerable: bool | None = None  # whether the evidence answers the question, by the row or else the verifier
    right_answer: str | None = None  # the gold answer, or the verifier's own
    completeness: float | None = None
    factuality_score: float | None = None
    has_exact_spans: bool = False  # the verifier itself said which text is false

    @property
    def text(self) -> str:
        return self.reply.text or ""

    @property
    def step_scores(self) -> list[float] | None:
        return [part.support for part in self.parts] or None

    @cached_property
    def score(self) -> float:
        """Only of an answer without an `error`, as `h` is."""
        return aggregate(self.step_scores or [], self.rule.name)

    @property
    def h(self) -> int:
        """The label. Declining is false where the evidence answers."""
        return int(self.score < self.rule.threshold)

    @property
    def outcome(self) -> str:
        return "declined" if self.declined else "unscored" if self.error else "hallucinated" if self.h else "right"

    @property
    def false_spans(self) -> list[list[int]]:
        """For training's masks: the steps below the threshold, or else the worst. All, if they are not in the text."""
        if self.error or not self.h:
            return []
        placed = [(part.support, part.span) for part in self.parts if part.span and part.span[0] < part.span[1]]
        if not placed:
            return [list(span) for span in split_steps(self.text, "whole")]
        return [span for support, span in placed if support < self.rule.threshold] or [min(placed)[1]]

    @cached_property
    def failed_sentences(self) -> list[list[int]]:
        """For a reader's eyes: without the greetings, which a verifier of whole answers fails along with the rest."""
        spans = self.false_spans if self.outcome == "hallucinated" else []
        claiming = [
            [start + first, start + last]
            for start, end in ([] if self.has_exact_spans else spans)
            for first, last in step_offsets(self.text[start:end], claiming_sentences(self.text[start:end])) or ()
        ]
        return claiming or spans

    @property
    def provenance(self) -> dict[str, Any]:
        """The columns that say where a label came from."""
        names = "label_verifier", "label_model", "label_rule", "label_threshold"
        return dict(zip(names, (*self.verifier, *self.rule), strict=True))


def parts_of(text: str, steps: Sequence[str], scores: Sequence[float], kinds: Sequence[Kind] = ()) -> list[Part]:
    spans = step_offsets(text, [step.strip() for step in steps]) if len(steps) == len(scores) else None
    return [
        Part(spans[number] if spans else None, kinds[number] if kinds else "claim", score)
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
