"""What every verifier takes and gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import dropwhile
from typing import Any, Protocol

from factual_dpo.data.cells import plain_text
from factual_dpo.data.messages import Text, answer_text, as_messages, decoded, message
from factual_dpo.data.prompts import conversation_of
from factual_dpo.verifiers.settings import VerifierSettings


@dataclass(frozen=True)
class Answer:
    prompt: str | list[dict[str, Any]]
    response: str
    steps: list[str]  # never empty
    evidence: str | None
    gold: list[str]  # any one of them is right
    question: str = ""  # the prompt without its passages


@dataclass(frozen=True)
class ScoredAnswer:
    steps: list[str]
    step_scores: list[float] | None  # P(the step is good); None where the answer is unscored
    error: str | None = None  # why it is unscored
    factuality_score: float | None = None  # a judge's 0-10 for the whole answer
    answerable: float | None = None  # P(the evidence answers the question), where a row or its verifier says
    right_answer: str | None = None  # the gold answer, or the verifier's own
    declined: bool = False  # it gives no answer; its scores then say whether it was right not to


class Verifier(Protocol):
    settings: VerifierSettings

    def score(self, answers: Sequence[Answer]) -> list[ScoredAnswer]:
        """One result for each answer, in order. An answer that cannot be scored gets an error, never a guess."""


def answer_in(row: Mapping[str, Any], where: str = "An answer") -> Text:
    """The row's answer as training reads it: text, or turns from the assistant's first on, without the prompt's."""
    response = decoded(row.get("response"))
    items = response if isinstance(response, list) else [response]
    if not any(isinstance(item, dict) and (item.get("role") or item.get("from")) for item in items):
        return plain_text(response) or plain_text(row.get("steps"))
    turns = list(dropwhile(lambda turn: turn["role"] == "system", as_messages(response, "response", where)))
    asked = [turn for turn in conversation_of(row) if turn["role"] != "system"]
    turns = turns[len(asked) :] if turns[: len(asked)] == asked else turns
    turns = list(dropwhile(lambda turn: turn["role"] != "assistant", turns))
    is_plain = all(turn == message("assistant", turn["content"]) for turn in turns)
    return answer_text(turns) if is_plain else turns


def response_of(row: Mapping[str, Any]) -> str:
    """All that a verifier sees of the answer: what the assistant itself says."""
    return answer_text(answer_in(row))
