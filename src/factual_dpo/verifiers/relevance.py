"""Whether a supported claim answers the question, and which sentences of the evidence a whole answer would use."""

from collections.abc import Mapping, Sequence

import numpy as np

from factual_dpo.verifiers.encoder import Encoded, fitted_chance
from factual_dpo.verifiers.evidence import Evidence, stems_of
from factual_dpo.verifiers.steps import words_of

_MOST_POINTS, _SHORTEST_POINT = 5, 3  # sentences; words
_NEARLY_AS_NEAR = 0.85  # of the best sentence's nearness to the question
_SAME_POINT, _STATED = 0.85, 0.75  # cosines


def nearness(evidence: Evidence) -> np.ndarray:
    """Of each chunk to the question: by their meanings, and by how many of the question's words it has."""
    return evidence.meanings @ evidence.asked.meaning + evidence.shares_of(evidence.question) / 2


def features_of(text: str, encoded: Encoded, place: int, evidence: Evidence, *, declines: bool) -> dict[str, float]:
    """Of a claim that rests on the chunk at `place`. A bare "14 days." is as near to the question as its chunk is."""
    near, asked = nearness(evidence), evidence.asked
    tokens = np.concatenate([encoded.tokens, evidence.encoded[place].tokens])
    found = (asked.tokens @ tokens.T).max(1)
    wanted = [stem for stem in stems_of(evidence.question) if len(stem) > 3]
    said = {*stems_of(text), *stems_of(evidence.chunks[place])}
    return {
        "bias": 1.0,
        "claim's cosine": float(encoded.meaning @ asked.meaning),
        "chunk's nearness": float(near[place]),
        "behind the best chunk": float(near.max() - near[place]),
        "tokens found": float(found.mean()),
        "words found": sum(stem in said for stem in wanted) / (len(wanted) + 1),
        "bare": 1 / max(len(words_of(text)), 1),
        "beside a decline": float(declines),
    }


def answers_it(features: Sequence[Mapping[str, float]], weights: Mapping[str, float] | None = None) -> bool:
    return any(fitted_chance("relevance", each, weights) >= 0.5 for each in features)


def key_points(evidence: Evidence, among: int) -> list[int]:
    """Of the first `among` chunks, those nearest to the question. For a summary, those nearest to all the others."""
    places = [at for at in range(among) if len(words_of(evidence.chunks[at])) >= _SHORTEST_POINT] or range(among)
    if evidence.is_asked_whole:
        near, least = evidence.meanings @ evidence.meanings[:among].mean(0), -np.inf
    else:
        near = nearness(evidence)
        least = (best := max(near[at] for at in places)) - abs(best) * (1 - _NEARLY_AS_NEAR)
    points: list[int] = []
    for at in sorted(places, key=lambda at: -near[at]):
        is_new = all(evidence.meanings[at] @ evidence.meanings[other] < _SAME_POINT for other in points)
        if len(points) < _MOST_POINTS and near[at] >= least and is_new:
            points.append(at)
    return sorted(points)


def states(point: int, encoded: Encoded, place: int, evidence: Evidence) -> bool:
    """Whether a claim that rests on the chunk at `place` states that point."""
    meaning = evidence.meanings[point]
    return bool(evidence.meanings[place] @ meaning >= _SAME_POINT or encoded.meaning @ meaning >= _STATED)
