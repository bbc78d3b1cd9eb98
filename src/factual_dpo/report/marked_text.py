"""An answer and what it was asked, cut to fit a page, with the failed sentences marked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from factual_dpo.console import shortened
from factual_dpo.data.cells import plain_text

_MAX_CHARACTERS = 2400
_AROUND_A_MARK = 300  # characters of a long answer that are kept on each side


@dataclass(frozen=True)
class Answer:
    pieces: list[tuple[str, bool]]  # its text in order, and whether each piece failed
    outcome: str
    completeness: float | None = None

    @classmethod
    def of(cls, text: str, outcome: str, false_spans: Sequence[Sequence[int]]) -> "Answer":
        """A long answer loses the middle of its pieces, and never a whole mark."""
        cuts = [0, *(end for span in sorted(map(tuple, false_spans)) for end in span), len(text)]
        most = 2 * _AROUND_A_MARK if false_spans and len(text) > _MAX_CHARACTERS else _MAX_CHARACTERS
        pieces = [(shortened(text[cuts[n] : cuts[n + 1]], most), n % 2 == 1) for n in range(len(cuts) - 1)]
        return cls([piece for piece in pieces if piece[0]], outcome)


@dataclass(frozen=True)
class Asked:
    question: str  # or the whole prompt, where the row has no question of its own
    evidence: str
    expected: str  # the gold answer, or the verifier's
    answerable: bool | None

    @classmethod
    def of(cls, row: Mapping[str, Any]) -> "Asked":
        evidence, gold = plain_text(row.get("evidence")).strip(), row.get("answer")
        question = plain_text(row.get("question") if evidence and row.get("question") else row.get("prompt"))
        golds = dict.fromkeys(plain_text(each) for each in (gold if isinstance(gold, list) else [gold]))
        return cls(
            shortened(question, _MAX_CHARACTERS),
            shortened("" if evidence in question else evidence, _MAX_CHARACTERS),
            shortened(" / ".join(filter(None, golds)), _MAX_CHARACTERS),
            row.get("answerable"),
        )
