"""Whether a supported claim answers the question, and which sentences of the evidence a whole answer would use."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from factual_dpo.verifiers.encoder import fitted_chance, logit
from factual_dpo.verifiers.evidence import Evidence
from factual_dpo.verifiers.interface import Kind
from factual_dpo.verifiers.steps import words_of
from factual_dpo.verifiers.support import Claim

_MOST_POINTS, _SHORTEST_POINT = 5, 3  # sentences; words
_BARE, _MOST_WORDS, _MOST_CHARACTERS = 4, 100, 800
_DESPITE_DECLINING = 0.9
_COPIED, _NEARLY_ALL, _SEVERAL = 0.1, 0.8, 4
_NEARLY_AS_NEAR = 0.85  # of the best sentence's nearness to the question
_SAME_POINT, _STATED = 0.85, 0.75  # cosines


def nearness(evidence: Evidence) -> np.ndarray:
    """Of each chunk to the question: by their meanings, and by how many of the question's words it has."""
    return evidence.meanings @ evidence.asked.meaning + evidence.shares_of(evidence.question) / 2


def as_answer(claims: Sequence[Claim]) -> str:
    """What is read against the question. A bare "14 days." is an answer only if its chunk is one."""
    words = " ".join(claim.text for claim in claims).split()
    chunk = [claims[0].evidence.chunks[claims[0].places[0]]] if len(words) <= _BARE else []
    return " ".join([*words[:_MOST_WORDS], *chunk])[:_MOST_CHARACTERS]


def features_of(claims: Sequence[Claim], answers: float) -> dict[str, float]:
    """`answers` is a QNLI model's probability, which knows only English. The rest is of the nearest claim."""
    evidence = claims[0].evidence
    near, asked = nearness(evidence), evidence.asked
    claim = max(claims, key=lambda each: each.encoded.meaning @ asked.meaning + near[each.places[0]])
    tokens = np.concatenate([claim.encoded.tokens, evidence.encoded[claim.places[0]].tokens])
    is_english = asked.is_english and claim.encoded.is_english
    return {
        "bias": 1.0,
        "answers": logit(answers) * is_english,
        "claim's cosine": float(claim.encoded.meaning @ asked.meaning),
        "chunk's nearness": float(near[claim.places[0]]),
        "behind the best chunk": float(near.max() - near[claim.places[0]]),
        "tokens found": float((asked.tokens @ tokens.T).max(1).mean()),
        "bare": 1 / max(len(words_of(claim.text)), 1),
        "claims": math.log(len(claims)),
    }


def answers_it(
    features: Mapping[str, float], kinds: Sequence[Kind], weights: Mapping[str, float] | None = None
) -> bool:
    """What follows an opening decline is mostly what the evidence says in place of an answer."""
    opens_declining = next(kind for kind in kinds if kind != "neither") == "decline"
    return fitted_chance("relevance", features, weights) >= (_DESPITE_DECLINING if opens_declining else 0.5)


def recites(claims: Sequence[Claim], points: Sequence[int], among: int) -> bool:
    """It copies nearly all of the first `among` chunks, though one of them answers the question."""
    evidence = claims[0].evidence
    copied = {claim.places[0] for claim in claims if claim.new_pairs < _COPIED and claim.places[0] < among}
    is_most = len(copied) >= _NEARLY_ALL * among and len(copied.difference(points)) >= _SEVERAL
    return is_most and len(points) == 1 and not evidence.is_asked_whole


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


def states(claim: Claim, point: int) -> bool:
    """It rests on that chunk or on its like, or it means the same."""
    meanings = claim.evidence.meanings
    is_from_it = meanings[claim.places[0]] @ meanings[point] >= _SAME_POINT
    return bool(is_from_it or claim.encoded.meaning @ meanings[point] >= _STATED)
