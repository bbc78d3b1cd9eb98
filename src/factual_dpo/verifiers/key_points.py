"""Which sentences of the evidence a complete answer would use, and which of them an answer states.

Both are logistic regressions, which `fitting/key_points.py` fits.
"""

import math
from bisect import bisect
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate

import numpy as np

from factual_dpo.verifiers.encoder import fitted_chance, logit
from factual_dpo.verifiers.evidence import Evidence, numbers_of
from factual_dpo.verifiers.steps import split_steps, words_of
from factual_dpo.verifiers.support import Claim

_MOST_CANDIDATES, _MOST_POINTS, _SHORTEST_POINT = 16, 6, 3  # chunks; chunks; words
_LIKELY = 0.45
Features = dict[str, float]


class Candidates:
    """Of the first `among` chunks, which come from `sources`, those that could be key points."""

    def __init__(self, evidence: Evidence, sources: Sequence[str], among: int) -> None:
        self._evidence, self._sources, self._near = evidence, sources, evidence.nearness[:among]
        self._worded = [at for at in range(among) if len(words_of(evidence.chunks[at])) >= _SHORTEST_POINT]

    @cached_property
    def places(self) -> list[int]:
        """A sentence may call its subject "it", so the nearness of its paragraph counts too."""
        merit = self._near + self._paragraphs_nearness
        return sorted(self._worded or range(len(merit)), key=lambda at: -merit[at])[:_MOST_CANDIDATES]

    @property
    def to_read(self) -> list[tuple[str, str]]:
        """For the QNLI model, which knows only English. All of an article answers a request to summarise it."""
        evidence = self._evidence
        is_read = evidence.asked.is_english and not evidence.is_asked_whole
        return [(evidence.question, evidence.chunks[at]) for at in self.places if is_read]

    def features(self, answers: Sequence[float]) -> list[Features]:
        """For each of `places`, from the QNLI model's probabilities. The question's scope changes their weights."""
        near, paragraphs, scope = self._near - self._near.max(), self._paragraphs, self._evidence.asked.chances
        logits = list(map(logit, answers)) or [0.0] * len(self.places)
        found = []
        for at, answers_it in zip(self.places, logits, strict=True):
            opens = at == 0 or paragraphs[at - 1] != paragraphs[at]
            own = {
                "bias": 1.0,
                "answers": answers_it,
                "answers less than the best": max(logits) - answers_it,
                "nearness": float(near[at]),
                "nearness without QNLI": float(near[at]) * (not answers),
                "paragraph's nearness": float(self._paragraphs_nearness[at] - self._near.max()),
                "nearness of the one before": float(near[at if opens else at - 1]),
                "opens": float(opens),
                # A long one may have several subjects, so the sentence's own nearness must count for more.
                "paragraph's size": (size := math.log((paragraphs == paragraphs[at]).sum())),
                "nearness by that size": float(near[at]) * size,
                "candidates": math.log(len(self.places)),
            }
            found.append(own | {f"{it} {name}": scope[it] * own[name] for it in ("parts", "broad") for name in own})
        return found

    def chosen(self, answers: Sequence[float]) -> list[int]:
        evidence = self._evidence
        if evidence.is_asked_whole:  # those that are nearest to all the others
            central = evidence.meanings @ evidence.meanings[: len(self._near)].mean(0)
            merits = {at: central[at] for at in self._worded or self.places}
        else:
            chances = (fitted_chance("key point", own) for own in self.features(answers))
            merits = dict(zip(self.places, chances, strict=True))
        least = _MOST_POINTS if evidence.is_asked_whole else 2 if evidence.scope == "parts" else 1
        points: list[int] = []
        for at in sorted(merits, key=lambda at: -merits[at]):
            is_likely = evidence.scope != "one" and len(points) < _MOST_POINTS and merits[at] >= _LIKELY
            if (len(points) < least or is_likely) and not any(evidence.are_alike(at, other) for other in points):
                points.append(at)
        return sorted(points)

    @cached_property
    def _paragraphs(self) -> np.ndarray:
        """Each chunk's, by number."""
        texts = [" ".join(it[slice(*span)].split()) for it in self._sources for span in split_steps(it, "paragraphs")]
        whole, ends = " ".join(texts), list(accumulate(len(text) + 1 for text in texts))
        return np.array([bisect(ends, whole.find(chunk)) for chunk in self._evidence.chunks[: len(self._near)]])

    @cached_property
    def _paragraphs_nearness(self) -> np.ndarray:
        np.maximum.at(best := np.full(self._paragraphs.max() + 1, -np.inf), self._paragraphs, self._near)
        return best[self._paragraphs]


def features_of_stating(claims: Sequence[Claim], point: int) -> Features:
    """Of a whole answer, since one sentence may state several points. What the question says counts for nothing."""
    evidence, text = claims[0].evidence, " ".join(claim.text for claim in claims)
    encoded = [claim.encoded for claim in claims]
    cosines = np.stack([evidence.meanings @ it.meaning for it in encoded])
    tokens = np.concatenate([it.tokens for it in encoded])
    rivals = {at for claim in claims for at in claim.places if not evidence.are_alike(at, point)}
    elsewhere = np.concatenate([evidence.asked.tokens, *(evidence.encoded[at].tokens for at in sorted(rivals))])
    lead = (tokens @ evidence.encoded[point].tokens.T).max(1) - (tokens @ elsewhere.T).max(1, initial=0)
    only_there = math.log1p(float(lead.clip(0).sum()))
    meant, *said = (_beyond(evidence.asked.meaning, it.meaning) for it in [evidence.encoded[point], *encoded])
    numbers = numbers_of(evidence.chunks[point]) - numbers_of(evidence.question)
    has_a_number = not numbers.isdisjoint(numbers_of(text))
    return {
        "bias": 1.0,
        "share of its words": evidence.share_said(point, text),
        "cosine": max(float(meant @ it) for it in said),
        "behind the nearest chunk": float((cosines.max(1) - cosines[:, point]).min()),
        "tokens found only there": only_there,
        "rivals": float(bool(rivals)),
        "tokens found in no rival": only_there * bool(rivals),
        "has its number": float(has_a_number),
        "lacks its numbers": float(bool(numbers) and not has_a_number),
    }


def _beyond(topic: np.ndarray, meaning: np.ndarray) -> np.ndarray:
    rest = meaning - (meaning @ topic) * topic
    return rest / max(np.linalg.norm(rest), 1e-6)


def stating_claim(claims: Sequence[Claim], point: int) -> int | None:
    """Which claim speaks of the point, rightly or wrongly, if the answer does."""
    if fitted_chance("stated", features_of_stating(claims, point)) < 0.5:
        return None
    evidence = claims[0].evidence
    near = [evidence.shares_of(it.text)[point] + evidence.meanings[point] @ it.encoded.meaning for it in claims]
    return int(np.argmax(near))
