"""Evidence in chunks of whole sentences.

Common NLI models were trained on one-sentence premises. Given a paragraph, they often deny even a sentence that is
copied from it, long before their window is full.
"""

import re
from collections import Counter

from factual_dpo.verifiers.steps import split_steps


class Evidence:
    def __init__(self, text: str, chunk_sentences: int) -> None:
        spans = split_steps(text, "sentences")
        stride = (chunk_sentences + 1) // 2  # neighbours overlap by half, for claims that span sentences
        starts = range(0, max(len(spans) - chunk_sentences, 0) + stride, stride)
        groups = [spans[start : start + chunk_sentences] for start in starts]
        self._words = {chunk: _words(chunk) for chunk in (text[group[0][0] : group[-1][1]] for group in groups)}
        self._chunks_with = Counter(word for words in self._words.values() for word in words)

    def chunks_for(self, step: str, most: int | None) -> list[str]:
        """Every chunk, or the `most` that share the most words with the step, rare words counting more."""
        if most is None:
            return list(self._words)
        wanted = _words(step)

        def overlap(chunk: str) -> float:
            return sum(1 / self._chunks_with[word] for word in sorted(wanted & self._words[chunk]))

        return sorted(self._words, key=overlap, reverse=True)[:most]


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.casefold()))
