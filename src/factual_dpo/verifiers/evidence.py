"""Evidence in chunks of whole sentences, and which of them a claim could rest on."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from factual_dpo.verifiers.encoder import Encoded
from factual_dpo.verifiers.steps import split_steps, words_of

_STEM = 5  # letters
_READ_WHOLE = 400  # characters of evidence
_MOST_CHUNKS = 4
_NUMBER = re.compile(r"([$€£¥]?) ?(\d+(?:[.,]\d+)*)")


def stems_of(text: str) -> list[str]:
    return [word[:_STEM] for word in words_of(text)]


def numbers_of(text: str) -> set[str]:
    """Each alone, and with its currency's sign."""
    found = [(sign, digits.replace(",", "")) for sign, digits in _NUMBER.findall(text)]
    return {spelling for sign, digits in found for spelling in (digits, sign + digits)}


def chunks_of(sources: Sequence[str], chunk_sentences: int) -> list[str]:
    chunks, stride = [], (chunk_sentences + 1) // 2  # neighbours overlap by half, for claims that span sentences
    for text in sources:
        spans = split_steps(text, "sentences")
        for start in range(0, max(len(spans) - chunk_sentences, 0) + stride, stride) if spans else ():
            group = spans[start : start + chunk_sentences]
            chunks.append(" ".join(text[group[0][0] : group[-1][1]].split()))
    return list(dict.fromkeys(chunks))


class Evidence:
    """NLI models were trained on short premises, and their time grows with the length. So a claim is read against
    the few chunks that hold its words, and not against all."""

    def __init__(self, chunks: Sequence[str], encoded: Mapping[str, Encoded]) -> None:
        self.chunks, self.encoded = list(chunks), [encoded[chunk] for chunk in chunks]
        self._stems = [set(stems_of(chunk)) for chunk in chunks]
        self._chunks_with = Counter(stem for own in self._stems for stem in own)

    @cached_property
    def text(self) -> str:
        return " ".join(self.chunks)

    @cached_property
    def meanings(self) -> np.ndarray:
        return np.stack([each.meaning for each in self.encoded])

    @cached_property
    def tokens(self) -> np.ndarray:
        return np.concatenate([each.tokens for each in self.encoded])

    def nearest(self, claim: str, meaning: np.ndarray, most: int | None) -> list[int]:
        """The best chunk first. Each further one adds the most of what is still missing, rare words counting more."""
        weights = {
            stem: len(stem) / self._chunks_with[stem] ** 0.5 for stem in stems_of(claim) if stem in self._chunks_with
        }
        whole, cosines, taken = sum(weights.values()) or 1.0, self.meanings @ meaning, list[int]()
        while len(taken) < min(most or _MOST_CHUNKS, len(self.chunks)):
            gains = (
                np.array([sum(weights.get(stem, 0) for stem in sorted(own & weights.keys())) for own in self._stems])
                / whole
            )
            merit = gains + (0.2 if taken else 0.5) * cosines
            merit[taken] = -np.inf
            best = int(merit.argmax())
            if len(taken) >= 2 and gains[best] < 0.05 and not most:
                break
            taken.append(best)
            weights = {stem: weight for stem, weight in weights.items() if stem not in self._stems[best]}
        return taken

    def premise(self, places: Sequence[int], most: int | None) -> str:
        """In the evidence's own order. All of a short one, whose sentences may refer to each other."""
        if len(self.text) <= _READ_WHOLE and not most:
            return self.text
        return " ".join(self.chunks[place] for place in sorted(places))
