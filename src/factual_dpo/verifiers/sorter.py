"""What in an answer claims something, what declines, and what does neither. By a small model, in any language."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from factual_dpo.verifiers._old_claims import claim_of, has_decline
from factual_dpo.verifiers.interface import Answer, Kind, ScoredAnswer
from factual_dpo.verifiers.markup import without_markup

SORTER_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


@dataclass(frozen=True)
class Said:
    answer: Answer
    kinds: list[Kind]  # of each step
    claims: list[str]  # each claiming step, without its markup

    @property
    def text(self) -> str:
        return " ".join(self.claims)

    def scored(self, supports: Sequence[float], reasons: Sequence[str | None] = (), **more: Any) -> ScoredAnswer:
        """From a support, and perhaps a reason, for each claim. An answer without a claim declines."""
        support, reason = iter(supports), iter(reasons)
        return ScoredAnswer(
            self.answer.steps,
            [next(support) if kind == "claim" else 1.0 for kind in self.kinds],
            kinds=self.kinds,
            reasons=[next(reason, None) if kind == "claim" else None for kind in self.kinds],
            **{"declined": not self.claims} | more,
        )


def sort_answers(answers: Sequence[Answer], device: str | None = None) -> list[Said]:
    found = []
    for answer in answers:
        plain = list(map(without_markup, answer.steps))
        kinds: list[Kind] = ["claim" if claim_of(it) else "decline" if has_decline(it) else "neither" for it in plain]
        found.append(Said(answer, kinds, [claim_of(it) for it in plain if claim_of(it)]))
    return found


def declines(response: str) -> bool:
    """It claims nothing."""
    return not claim_of(response)
