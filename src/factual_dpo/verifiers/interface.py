"""What every verifier takes and gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from factual_dpo.verifiers.settings import VerifierSettings


@dataclass(frozen=True)
class Answer:
    prompt: str | list[dict[str, Any]]
    response: str
    steps: list[str]  # never empty
    evidence: str | None
    gold: list[str]  # any one of them is right


@dataclass(frozen=True)
class ScoredAnswer:
    steps: list[str]
    step_scores: list[float] | None  # P(the step is good); None where the answer is unscored
    error: str | None = None  # why it is unscored
    factuality_score: float | None = None  # a judge's 0-10 for the whole answer


class Verifier(Protocol):
    settings: VerifierSettings

    def score(self, answers: Sequence[Answer]) -> list[ScoredAnswer]:
        """One result for each answer, in order. An answer that cannot be scored gets an error, never a guess."""


def response_of(row: Mapping[str, Any]) -> str:
    return text_of(row.get("response")) or text_of(row.get("steps"))


def text_of(value: Any) -> str:
    """The text of a string, a number, a message, or a list of messages, content parts or passages."""
    if isinstance(value, list):
        return "\n\n".join(filter(None, map(text_of, value)))
    if isinstance(value, dict):
        return text_of(value.get("content", value.get("text", list(value.values()))))
    return "" if value is None else str(value)
