"""A group is one prompt's answers, and a pair is a group of two. This is where their order is decided."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from factual_dpo.data.messages import Text, answer_text

Comparison = tuple[int, int]  # the index of the answer that training prefers, and of the other
LABEL_COMBINATIONS = ("0,0", "0,1", "1,0", "1,1")
HALLUCINATED_FROM = 0.5  # where a graded label has to be rounded


@dataclass(frozen=True)
class Answer:
    response: Text
    h: float | None
    preference: float | None
    false_spans: list[list[int]]

    @property
    def text(self) -> str:
        """What `false_spans` count their characters in."""
        return answer_text(self.response)


def is_pair(row: Mapping[str, Any]) -> bool:
    return row.get("chosen") is not None


def answers_of(row: Mapping[str, Any]) -> list[Answer]:
    """Of a standard row, in its stored order. In a pair stored as `flipped`, the raters preferred the second."""
    if not is_pair(row):
        return [
            Answer(each["response"], each.get("h"), each.get("preference"), each.get("false_spans") or [])
            for each in row["answers"]
        ]
    flipped = bool(row.get("flipped"))
    return [
        Answer(row[side], row.get(label), float(preferred), row.get(f"{side}_false_spans") or [])
        for side, label, preferred in (("chosen", "h_w", not flipped), ("rejected", "h_l", flipped))
    ]


def comparisons(h: Sequence[float], preference: Sequence[float], *, flipping: bool) -> list[Comparison]:
    """Every two answers that differ in rank. NaN stands for a label or a preference that the group does not have."""
    has_preference = not any(map(math.isnan, preference))
    by_label = not any(map(math.isnan, h)) and (flipping or not has_preference)
    ranks = [
        (label if by_label else 0, -liking if has_preference else 0)
        for label, liking in zip(h, preference, strict=True)
    ]
    differing = ((a, b) for a, b in combinations(range(len(ranks)), 2) if ranks[a] != ranks[b])
    return [(a, b) if ranks[a] < ranks[b] else (b, a) for a, b in differing]


def as_rated(compared: Sequence[Comparison], preference: Sequence[float]) -> list[Comparison]:
    """The same comparisons, with the raters' choice first wherever they made one."""
    return [(b, a) if preference[b] > preference[a] else (a, b) for a, b in compared]


def marks_of(answers: Sequence[Answer]) -> tuple[list[float], list[float]]:
    """Their labels and preferences, as `comparisons` takes them."""
    return (
        [math.nan if answer.h is None else answer.h for answer in answers],
        [math.nan if answer.preference is None else answer.preference for answer in answers],
    )


def label_counts(h_w: Any, h_l: Any) -> dict[str, int]:
    """Comparisons by their two labels, from arrays. Unlabelled ones (NaN) are left out."""
    combination = (2 * (h_w >= HALLUCINATED_FROM) + (h_l >= HALLUCINATED_FROM))[h_w >= 0]
    return {name: int((combination == number).sum()) for number, name in enumerate(LABEL_COMBINATIONS)}
