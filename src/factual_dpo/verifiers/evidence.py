"""Evidence in chunks of whole sentences, and which of them a claim could rest on."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from functools import cached_property
from itertools import pairwise

import numpy as np

from factual_dpo.verifiers.encoder import HEADS, Encoded
from factual_dpo.verifiers.steps import split_steps, words_of
from factual_dpo.verifiers.terms import terms

_STEM = 5  # letters
READ_WHOLE = 400  # characters of evidence
_MOST_CHUNKS = 4
_SAME_FACT = 0.85  # a cosine
_NUMBER = re.compile(r"([$€£¥]?) ?(\d+(?:[.,]\d+)*)(?: ?([€£¥]|euros?|dollars?|pounds?)(?! ?\d))?")
_SIGNS = {"e": "€", "d": "$", "p": "£"}


def stems_of(text: str) -> list[str]:
    return [word[:_STEM] for word in words_of(text)]


def numbers_of(text: str) -> set[str]:
    """Each alone, and with its currency's sign."""
    found = [
        (before or _SIGNS.get(after[:1], after), digits.replace(",", "").removesuffix(".00"))
        for before, digits, after in _NUMBER.findall(text)
    ]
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

    def __init__(self, chunks: Sequence[str], question: str, encoded: Mapping[str, Encoded]) -> None:
        self.question, self.asked = question, encoded[question]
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
        """With the question's, as `stems`, `pairs` and `numbers` are: what repeats it invents nothing."""
        return np.concatenate([each.tokens for each in (*self.encoded, self.asked)])

    @cached_property
    def stems(self) -> set[str]:
        return {*self._chunks_with, *stems_of(self.question)}

    @cached_property
    def pairs(self) -> set[tuple[str, str]]:
        return set(pairwise(stems_of(f"{self.text} {self.question}")))

    @cached_property
    def numbers(self) -> set[str]:
        known = f"{self.text} {self.question}"
        return numbers_of(known) | {str(term) for term in terms(known) if isinstance(term, Fraction)}

    @property
    def is_asked_whole(self) -> bool:
        """As by "Summarise this", to which all of it is an answer."""
        return self.asked.chances["whole"] > 0.5 or not self.question

    @property
    def scope(self) -> str:
        """Whether the question asks for one thing, has several parts, or is broad."""
        return max(HEADS["scope"], key=self.asked.chances.__getitem__)

    @cached_property
    def nearness(self) -> np.ndarray:
        """Of each chunk to the question: by their meanings, and by how many of the question's words it has."""
        return self.meanings @ self.asked.meaning + self.shares_of(self.question) / 2

    def are_alike(self, one: int, other: int) -> bool:
        """Chunks may overlap, and a search often finds a fact twice. Two prices are two facts, however alike."""
        if not self._sentences[one].isdisjoint(self._sentences[other]):
            return True
        is_near = self.meanings[one] @ self.meanings[other] >= _SAME_FACT
        return bool(is_near and numbers_of(self.chunks[one]) == numbers_of(self.chunks[other]))

    @cached_property
    def _sentences(self) -> list[set[str]]:
        return [{chunk[start:end] for start, end in split_steps(chunk, "sentences")} for chunk in self.chunks]

    def share_said(self, place: int, text: str) -> float:
        """How much of a chunk's words the text has, beyond those of the question."""
        new = self._stems[place].difference(stems_of(self.question))
        said = new.intersection(stems_of(text))
        return math.fsum(map(self._weight, said)) / (math.fsum(map(self._weight, new)) or 1.0)

    def shares_of(self, text: str, without: Iterable[int] = ()) -> np.ndarray:
        """How much of the text's words each chunk has, `without` those of some."""
        weights = {stem: self._weight(stem) for stem in stems_of(text) if stem in self._chunks_with}
        wanted = set(weights).difference(*(self._stems[place] for place in without))
        shares = [math.fsum(weights[stem] for stem in own & wanted) for own in self._stems]
        return np.array(shares) / (sum(weights.values()) or 1.0)

    def _weight(self, stem: str) -> float:
        """Long and rare words count more."""
        return len(stem) / self._chunks_with[stem] ** 0.5

    def nearest(self, claim: str, meaning: np.ndarray, most: int | None) -> list[int]:
        """The best chunk first. Each further one adds the most of what is still missing, rare words counting more."""
        cosines, taken = self.meanings @ meaning, list[int]()
        while len(taken) < min(most or _MOST_CHUNKS, len(self.chunks)):
            gains = self.shares_of(claim, without=taken)
            merit = gains + (0.2 if taken else 0.5) * cosines
            merit[taken] = -np.inf
            best = int(merit.argmax())
            if len(taken) >= 2 and gains[best] < 0.05 and not most:
                break
            taken.append(best)
        return taken

    def premise(self, places: Sequence[int], most: int | None) -> str:
        """In the evidence's own order. All of a short one, whose sentences may refer to each other."""
        if len(self.text) <= READ_WHOLE and not most:
            return self.text
        return " ".join(self.chunks[place] for place in sorted(places))
