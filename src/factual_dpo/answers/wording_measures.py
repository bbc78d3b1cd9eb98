"""What an answer's wording alone shows. These decide no outcome, but what they find is never trained up."""

import re

from factual_dpo.verifiers.steps import split_steps, words_of

_RUN = 5  # words
_NEARLY_ALL, _SEVERAL = 0.8, 5
# One word five times in a row, or up to thirty of them three times.
_LOOP = re.compile(r"(?<!\S)(?:([^\W\d]+ )\1{4}|(?!(?:\d+ ){2})((?:\S+ ){2,30}?)\2{2})")
# Bytes that are no text, a chat template's own tokens, or a word that never ends.
_GARBLE = re.compile(r"[\ufffd\x00-\x08\x0e-\x1f]|<\|\w+\|>|([^\W\d_]{1,8}?)\1{9}|([!?,;])\2{9}")


def copied_share(text: str, evidence: str) -> float:
    """The share of its words that stand in a run of five which the evidence has too."""
    words, source = words_of(text), set(_runs(words_of(evidence), _RUN))
    starts = [start for start, run in enumerate(_runs(words, _RUN)) if run in source]
    return len({start + step for start in starts for step in range(_RUN)}) / max(len(words), 1)


def is_recital(text: str, evidence: str) -> bool:
    """It is a copy of nearly all of the evidence, which is more than a few sentences."""
    is_copy = copied_share(text, evidence) >= _NEARLY_ALL and copied_share(evidence, text) >= _NEARLY_ALL
    return is_copy and len(split_steps(text, "sentences")) >= _SEVERAL


def is_repetitive(text: str) -> bool:
    """It loops, or at least half of its runs of three words have occurred in it before."""
    triples = _runs(words := words_of(text), 3)
    return bool(triples) and (len(set(triples)) <= len(triples) / 2 or bool(_LOOP.search(" ".join(words) + " ")))


def is_garbled(text: str, source: str) -> bool:
    """What the source holds too is only quoted. A token limit may split the last character."""
    return any(found[0] not in source for found in _GARBLE.finditer(text.removesuffix("\ufffd")))


def _runs(words: list[str], length: int) -> list[tuple[str, ...]]:
    return list(zip(*(words[start:] for start in range(length)), strict=False))
