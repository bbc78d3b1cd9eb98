"""How likely a claim is to be supported, from an NLI model's reading and from what is new in its words.

NLI alone is right about a short answer. Of a long one it fails too many true sentences, which reword or sum up. So
there are two logistic regressions, a strict and a lenient one, and the lengths say how much each counts.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from factual_dpo.console import shortened
from factual_dpo.verifiers.encoder import Encoded, fitted_chance, logit
from factual_dpo.verifiers.entailment import Entailment
from factual_dpo.verifiers.evidence import READ_WHOLE, Evidence, numbers_of, stems_of
from factual_dpo.verifiers.steps import words_of

_NAME = re.compile(r"(?<=[a-z,] )[A-Z]\w*")
_SHORT_ANSWER, _LONG_ANSWER = 8, 24  # words
_NEAR_ENOUGH = 0.7  # the cosine from which a token counts as found
_SURE, _CONTRADICTED = 0.98, 0.45
_NEARLY_A_COPY = 0.35  # the share of new pairs of words


@dataclass(frozen=True)
class Claim:
    text: str
    encoded: Encoded
    claims: float  # the sorter's probability
    evidence: Evidence
    places: list[int]  # of the chunks that it could rest on, the best first
    alone: Entailment
    as_answer: Entailment  # read after the question, if it is short

    @cached_property
    def new_numbers(self) -> list[str]:
        return sorted(numbers_of(self.text) - self.evidence.numbers)

    @cached_property
    def new_names(self) -> list[str]:
        names = _NAME.findall(self.text) if self.encoded.is_english else []  # other languages write nouns so
        return [name for name in names if not self.evidence.stems.issuperset(stems_of(name))]

    @cached_property
    def new_pairs(self) -> float:
        pairs = list(pairwise(stems_of(self.text)))
        return sum(pair not in self.evidence.pairs for pair in pairs) / (len(pairs) + 1)

    @property
    def is_altered_copy(self) -> bool:
        """Nearly the evidence's words, or another number than its nearest sentence has, and a sure contradiction."""
        has_other_number = not numbers_of(self.text) <= numbers_of(self.evidence.chunks[self.places[0]])
        return self.alone.contradicts > _SURE and (has_other_number or self.new_pairs < _NEARLY_A_COPY)

    @property
    def reason(self) -> str:
        if self.as_answer.contradicts > 0.5:
            return f'It seems at odds with "{shortened(self.evidence.chunks[self.places[0]], 200)}"'
        if new := [*self.new_numbers[:1], *dict.fromkeys(self.new_names)][:3]:
            return f"The evidence does not have {', '.join(new)}."
        return "The evidence does not support it."


def features_of(claims: Sequence[Claim]) -> list[dict[str, float]]:
    """For the claims of one answer."""
    words = sum(len(words_of(claim.text)) for claim in claims)
    is_long = np.clip(math.log(max(words, 1) / _SHORT_ANSWER, _LONG_ANSWER / _SHORT_ANSWER), 0, 1)
    return [_features(claim, float(is_long)) for claim in claims]


def _features(claim: Claim, is_long: float) -> dict[str, float]:
    evidence = claim.evidence
    lenience = is_long * min(max(len(evidence.text) / READ_WHOLE - 1, 0), 1)
    if claim.encoded.is_english != evidence.encoded[claim.places[0]].is_english:  # all of its words are new
        lenience = 0.0
    found = (claim.encoded.tokens @ evidence.tokens.T).max(1)
    strict = {
        "bias": 1.0,
        "entails": logit(claim.alone.entails),
        "entails as an answer": logit(claim.as_answer.entails),
        "contradicts": logit(claim.as_answer.contradicts),
        "new number": float(bool(claim.new_numbers)),
    }
    lenient = {
        "bias": 1.0,
        "entails": logit(claim.as_answer.entails),
        "new number": float(bool(claim.new_numbers)),
        "new name": float(bool(claim.new_names)),
        "new pairs": claim.new_pairs,
        "new tokens": math.log1p(float((_NEAR_ENOUGH - found).clip(0).sum())),
        "distance": 1 - float((evidence.meanings @ claim.encoded.meaning).max()),
        "claims": logit(claim.claims),
        # An article is cleaner than what a search finds, and NLI is right more often.
        "summary": float(evidence.is_asked_whole),
        "entails in a summary": logit(claim.alone.entails) * evidence.is_asked_whole,
    }
    return _weighed("strict", strict, 1 - lenience) | _weighed("lenient", lenient, lenience)


def _weighed(prefix: str, features: Mapping[str, float], share: float) -> dict[str, float]:
    return {f"{prefix} {name}": share * value for name, value in features.items()}


def supports_of(claims: Sequence[Claim], weights: Mapping[str, float] | None = None) -> list[float]:
    chances = (fitted_chance("support", features, weights) for features in features_of(claims))
    return [
        min(chance, _CONTRADICTED) if claim.is_altered_copy else chance
        for claim, chance in zip(claims, chances, strict=True)
    ]
