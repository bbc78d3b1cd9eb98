"""How likely a claim is to be supported, from an NLI model's reading and from what is new in its words.

On long answers NLI alone fails too many true sentences, which sum up or reword. New words alone miss a contradiction.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from factual_dpo.verifiers.encoder import Encoded
from factual_dpo.verifiers.entailment import Entailment
from factual_dpo.verifiers.evidence import Evidence, numbers_of, stems_of
from factual_dpo.verifiers.steps import words_of

_NAME = re.compile(r"(?<=[a-z,] )[A-Z]\w*")
_SHORTEST_WORD = 4  # letters; most shorter ones only link the others


@dataclass(frozen=True)
class Claim:
    text: str
    encoded: Encoded
    premise: str
    entailment: Entailment


@dataclass(frozen=True)
class Novelty:
    """What a claim has that neither the evidence nor the question does."""

    words: list[str]
    share: float
    numbers: list[str]
    names: list[str]

    @classmethod
    def of(cls, claim: str, known: str) -> "Novelty":
        stems = set(stems_of(known))
        words = [word for word in words_of(claim) if len(word) >= _SHORTEST_WORD and word.isalpha()]
        new = [word for word in dict.fromkeys(words) if stems_of(word)[0] not in stems]
        names = [name for name in _NAME.findall(claim) if not stems.issuperset(stems_of(name))]
        return cls(new, len(new) / (len(words) + 1), sorted(numbers_of(claim) - numbers_of(known)), names)
