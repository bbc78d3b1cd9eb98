"""What every verifier takes and gives, and what it says of itself. No other module asks for a verifier's kind."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar


@dataclass(frozen=True)
class Answer:
    prompt: str | list[dict[str, Any]]
    response: str
    steps: list[str]  # never empty
    passages: list[str]
    gold: list[str]  # any one of them is right
    question: str = ""  # the prompt without its passages

    @cached_property
    def evidence(self) -> str:
        return "\n\n".join(self.passages).strip()


@dataclass(frozen=True)
class ScoredAnswer:
    steps: list[str]
    step_scores: list[float] | None  # P(the step is good); None where the answer is unscored
    error: str | None = None  # why it is unscored
    factuality_score: float | None = None  # a judge's 0-10 for the whole answer
    answerable: float | None = None  # P(the evidence answers the question)
    right_answer: str | None = None  # the verifier's own
    declined: bool = False  # only a verifier that `reads_whole` says so
    completeness: float | None = None  # the share of the key points that it states


class Verifier(ABC):
    takes: ClassVar[set[str]] = set()  # its settings, beside those of all verifiers; any other is refused
    default_model: ClassVar[str | None] = None
    needs: ClassVar[str | None] = None  # a column: `evidence`, or the gold `answer`
    step_unit: ClassVar[str] = "whole"
    reads_whole: ClassVar[bool] = False  # it gets greetings and declines too, and its word is final
    reads_question: ClassVar[bool] = False  # it also says whether the evidence answers it
    uses_gold: ClassVar[bool] = False  # by default
    blind_to_gold: ClassVar[bool] = False  # where a gold answer decides, words are matched in its place
    judges_facts: ClassVar[bool] = True
    rates: ClassVar[bool] = False  # it gives a `factuality_score`
    answer_tokens: ClassVar[int] = 256  # the longest answers that suit it
    fails_by_chance: ClassVar[bool] = False  # so its errors are not cached, as an endpoint's are not

    @classmethod
    def open(cls, settings: Any, device: str | None = None) -> "Verifier":
        """With its model loaded. `settings` are `VerifierSettings`."""
        return cls(settings, device)

    @classmethod
    def is_worked_solution(cls, settings: Any, response: str) -> bool:
        """Such an answer asks itself questions, so none of its sentences is taken for an aside."""
        return False

    def __init__(self, settings: Any, device: str | None = None) -> None:
        self.settings = settings

    @abstractmethod
    def score(self, answers: Sequence[Answer]) -> list[ScoredAnswer]:
        """One result for each answer, in order. An answer that cannot be scored gets an error, never a guess."""
