"""Whether a supported claim answers the question."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from factual_dpo.verifiers.encoder import fitted_chance, logit
from factual_dpo.verifiers.interface import Kind
from factual_dpo.verifiers.steps import words_of
from factual_dpo.verifiers.support import Claim

_BARE, _MOST_WORDS, _MOST_CHARACTERS = 4, 100, 800
_DESPITE_DECLINING = 0.9
_COPIED, _NEARLY_ALL = 0.1, 0.8
_TOO_MANY = {"one": 5, "parts": 7, "broad": 10}  # copied chunks, by the question's scope


def as_answer(claims: Sequence[Claim]) -> str:
    """What is read against the question. A bare "14 days." is an answer only if its chunk is one."""
    words = " ".join(claim.text for claim in claims).split()
    chunk = [claims[0].evidence.chunks[claims[0].places[0]]] if len(words) <= _BARE else []
    return " ".join([*words[:_MOST_WORDS], *chunk])[:_MOST_CHARACTERS]


def features_of(claims: Sequence[Claim], answers: float) -> dict[str, float]:
    """`answers` is a QNLI model's probability, which knows only English. The rest is of the nearest claim."""
    evidence = claims[0].evidence
    near, asked = evidence.nearness, evidence.asked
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


def recites(claims: Sequence[Claim], among: int) -> bool:
    """It copies nearly all of the first `among` chunks, though far fewer of them answer the question."""
    evidence = claims[0].evidence
    copied = {claim.places[0] for claim in claims if claim.new_pairs < _COPIED and claim.places[0] < among}
    return not evidence.is_asked_whole and len(copied) >= max(_NEARLY_ALL * among, _TOO_MANY[evidence.scope])
