"""Matching factual answers with hallucinated ones of a like length, so that length does not give the label away."""

from collections.abc import Sequence
from itertools import pairwise


def match_by_length(lengths: Sequence[int], factual: Sequence[bool], most: int) -> list[tuple[int, int]]:
    """Up to `most` (factual, hallucinated) indices, the nearest in ratio of lengths first. No answer serves twice."""
    # In this order, the nearest answers of different kinds are always neighbours.
    free = sorted(range(len(lengths)), key=lambda index: lengths[index])
    matches: list[tuple[int, int]] = []
    while len(matches) < most:
        mixed = [(shorter, longer) for shorter, longer in pairwise(free) if factual[shorter] != factual[longer]]
        if not mixed:
            break
        shorter, longer = min(mixed, key=lambda pair: (lengths[pair[1]] + 1) / (lengths[pair[0]] + 1))
        matches.append((shorter, longer) if factual[shorter] else (longer, shorter))
        free = [index for index in free if index not in (shorter, longer)]
    return matches
