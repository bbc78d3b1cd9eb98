"""What every verifier takes and gives, and what it says of itself. No other module asks for a verifier's kind."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

from factual_dpo.data.cells import plain_text
from factual_dpo.models.replies import Reply

Kind = Literal["claim", "decline", "neither"]
Faults = Mapping[int, str | None]  # the steps of an answer that failed, from 0, and why


@dataclass(frozen=True)
class Answer:
    prompt: str | list[dict[str, Any]]
    response: str
    steps: list[str]  # passages of the response, with their markup; never empty
    passages: list[str]
    gold: list[str]  # any one of them is right; none where gold answers are not to decide
    question: str = ""  # the prompt without its passages
    key_points: list[str] = field(default_factory=list)  # the row's own
    answerable: bool | None = None  # by the row's own word, or by its gold answer
    empty_search: bool = False  # it was to be answered from passages, and none were found

    @cached_property
    def evidence(self) -> str:
        return "\n\n".join(self.passages).strip()

    @property
    def history(self) -> list[dict[str, Any]]:
        """The system prompt, the earlier turns and any tool's results: all but the user's last turn."""
        turns = [] if isinstance(self.prompt, str) else self.prompt
        last = max((number for number, turn in enumerate(turns) if turn["role"] == "user"), default=None)
        return [turn for number, turn in enumerate(turns) if number != last]

    @cached_property
    def sources(self) -> list[str]:
        """All that can support a claim: the passages, and then the history."""
        return [*self.passages, *filter(str.strip, map(plain_text, self.history))]


@dataclass(frozen=True)
class ScoredAnswer:
    steps: list[str]
    step_scores: list[float] | None  # P(the step is good), and 1 where it claims nothing; None where it is unscored
    error: str | None = None  # why it is unscored
    kinds: list[Kind] | None = None  # of each step; without them, all are claims
    reasons: list[str | None] | None = None  # why each step would fail
    wrong_citations: list[int] = field(default_factory=list)  # the steps, from 0, that cite the wrong passage
    declined: bool = False  # it does not answer, whatever else it says
    factuality_score: float | None = None  # a judge's 0-10 for the whole answer
    answerable: float | None = None  # P(the evidence answers the question)
    right_answer: str | None = None  # the verifier's own
    completeness: float | None = None  # the share of the key points that it states
    key_points: list[str] = field(default_factory=list)
    provisional: str | None = None  # why a call for some of this failed; it is then not cached


class Verifier(ABC):
    takes: ClassVar[set[str]] = set()  # its settings, beside those of all verifiers; any other is refused
    default_model: ClassVar[str | None] = None
    helper_models: ClassVar[tuple[str, ...]] = ()  # that it may load beside its own, for a job to fetch ahead
    needs: ClassVar[str | None] = None  # a column: `evidence`, or the gold `answer`
    step_unit: ClassVar[str] = "sentences"
    uses_gold: ClassVar[bool] = False  # by default
    blind_to_gold: ClassVar[bool] = False  # where a gold answer decides, its own model is not asked
    judges_facts: ClassVar[bool] = True
    rates: ClassVar[bool] = False  # it gives a `factuality_score`
    writes: ClassVar[bool] = False  # it can `correct` and `decline`; no other is opened to be asked
    answer_tokens: ClassVar[int] = 256  # the longest answers that suit it
    unlisted_points: ClassVar[int] = 1  # what a complete answer is worth where no key points are listed
    fails_by_chance: ClassVar[bool] = False  # so its errors are not cached, as an endpoint's are not

    @classmethod
    def open(cls, settings: Any, device: str | None = None) -> Self:
        """`settings` are `VerifierSettings`."""
        return cls(settings, device)

    @classmethod
    def helpers_for(cls, settings: Any) -> tuple[str, ...]:
        return cls.helper_models

    @classmethod
    def unsuited_to(cls, settings: Any, answers: Sequence[Answer]) -> str | None:
        """Why its verdicts on this log would mean little, and which verifier to take in its place.

        `answers` are a sample of the log. Their responses are empty where a model is still to write them.
        """
        return None

    def __init__(self, settings: Any, device: str | None = None) -> None:
        self.settings, self.device = settings, device

    @abstractmethod
    def score(self, answers: Sequence[Answer]) -> list[ScoredAnswer]:
        """One result for each answer, in order. An answer that cannot be scored gets an error, never a guess."""

    def correct(self, answers: Sequence[Answer], faults: Sequence[Faults]) -> list[Reply | None]:
        """Each answer with only its failed steps rewritten or dropped.

        None where it cannot, and a reply with an error where a call failed that the next run makes again.
        """
        return [None] * len(answers)

    def decline(self, answers: Sequence[Answer]) -> list[Reply | None]:
        """For each answer's question, a sentence that declines it in the conversation's voice. It fails alike."""
        return [None] * len(answers)
