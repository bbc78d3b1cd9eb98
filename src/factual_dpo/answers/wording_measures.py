"""What an answer's wording alone shows. These are reported, and decide no outcome."""

from factual_dpo.verifiers.steps import words_of

_RUN = 5  # words


def copied_share(text: str, evidence: str) -> float:
    """The share of its words that stand in a run of five which the evidence has too."""
    words, source = words_of(text), set(_runs(words_of(evidence), _RUN))
    starts = [start for start, run in enumerate(_runs(words, _RUN)) if run in source]
    return len({start + step for start in starts for step in range(_RUN)}) / max(len(words), 1)


def is_repetitive(text: str) -> bool:
    """At least half of its runs of three words have occurred in it before."""
    triples = _runs(words_of(text), 3)
    return bool(triples) and len(set(triples)) <= len(triples) / 2


def _runs(words: list[str], length: int) -> list[tuple[str, ...]]:
    return list(zip(*(words[start:] for start in range(length)), strict=False))
