"""What a source of chat replies is asked, and what it gives back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

Conversation = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Reply:
    text: str | None  # None where the call failed
    finished: bool = True  # False where the token limit cut it off
    error: str | None = None


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float
    samples: int
    seed: int


@dataclass(frozen=True)
class Request:
    conversation: Conversation
    sample: int


class Backend(Protocol):
    identity: str

    def answer(self, requests: Sequence[Request], sampling: Sampling, deliver: Callable[[int, Reply], None]) -> None:
        """Call `deliver` with each request's index and reply, as soon as it is there."""
