"""A group is one prompt's answers, and a pair is a group of two. This is where their order is decided."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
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
    false_claims: int | None = None
    cut_off: bool = False  # by a token limit, so it is trained without an end of turn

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
            Answer(
                each["response"],
                each.get("h"),
                each.get("preference"),
                each.get("false_spans") or [],
                each.get("false_claims"),
                bool(each.get("cut_off")),
            )
            for each in row["answers"]
        ]
    flipped = bool(row.get("flipped"))
    return [
        Answer(
            row[side],
            row.get(label),
            float(preferred),
            row.get(f"{side}_false_spans") or [],
            row.get(f"{side}_false_claims"),
        )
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


@dataclass(frozen=True)
class Order:
    """How a run ranks a group's answers, and which of them it trains on. By default, as F-DPO does.

    With a `preference_weight` w, an answer is worth w · preference − λ · h, and its `false_claims` stand for h.
    """

    flipping: bool = True
    preference_weight: float | None = None
    price: float = 0.0  # λ, where it decides the order
    trains_best: bool = False
    compares: bool = True  # false where the best answers are all that trains
    keeps_ties: bool = False  # rows whose comparisons all weigh 0

    @property
    def held_out(self) -> "Order":
        """For rows that are only measured, which must be the same at every λ."""
        return replace(self, keeps_ties=bool(self.preference_weight))

    def marks(self, answers: Sequence[Answer]) -> tuple[list[float], list[float]]:
        """The `h` and `preference` that the other methods take."""
        h, preference = marks_of(answers)
        if self.preference_weight:
            h = [own if it.false_claims is None else it.false_claims for it, own in zip(answers, h, strict=True)]
        return h, preference

    def weights(self, h: Sequence[float], preference: Sequence[float]) -> dict[Comparison, float]:
        """The comparisons, each with the factor on its loss. One of weight 0 is a tie, which only the metrics read."""
        w = self.preference_weight
        if not w or any(map(math.isnan, h)):
            return dict.fromkeys(comparisons(h, preference, flipping=self.flipping), 1.0)
        weights = {}
        for a, b in combinations(range(len(h)), 2):
            gain = 0 if math.isnan(preference[a]) else w * (preference[a] - preference[b])
            cost = self.price * (h[a] - h[b])
            if not math.isclose(gain, cost, rel_tol=1e-6, abs_tol=1e-9 * w):  # rounding must not break a tie
                weights[(a, b) if gain > cost else (b, a)] = 2 * abs(gain - cost) / (w + self.price)
            elif h[a] != h[b]:
                weights[(a, b) if h[a] < h[b] else (b, a)] = 0.0
        return weights

    def best(self, h: Sequence[float], preference: Sequence[float]) -> list[int]:
        """For `sft_answers: best`: the answers that no other beats, but for those that state no key point."""
        if not self.trains_best or all(map(math.isnan, (*h, *preference))):
            return []
        beaten = {second for (_, second), weight in self.weights(h, preference).items() if weight}
        counts_points = min(preference) >= 0  # among ranks or rewards, 0 may be the top
        return [n for n, own in enumerate(preference) if n not in beaten and not (counts_points and own == 0)]


F_DPO = Order()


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
