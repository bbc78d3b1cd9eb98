"""Lay sequences out in one row as a prefix tree, so that a shared opening passes through the model once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


class ScoredSequence(NamedTuple):
    """`tokens[start:]` are scored, each given all the tokens before it."""

    tokens: Sequence[int] | Indices
    start: int


@dataclass(frozen=True)
class PrefixTree:
    """The row is a run of segments. A segment is the part of one sequence that no earlier sequence holds."""

    tokens: Indices
    positions: Indices  # each token's place in its own sequence
    query_lengths: list[int]  # of each segment
    key_lengths: list[int]  # of each segment with its ancestors
    keys: Indices  # for each segment in turn, where its ancestors and then its own tokens lie in the row
    paths: list[Indices]  # for each sequence, where its tokens lie in the row


def shared_length(first: Indices, second: Indices) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def prefix_order(sequences: Sequence[Indices]) -> list[int]:
    """An order in which each sequence shares more with the one before it than with any earlier one."""
    return sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())


def build_tree(sequences: Sequence[Indices]) -> PrefixTree:
    nothing = np.empty(0, dtype=np.int64)
    paths = [nothing] * len(sequences)
    segments, positions, keys = [], [], []
    previous, path, size = nothing, nothing, 0
    for index in prefix_order(sequences):
        sequence = sequences[index]
        shared = shared_length(previous, sequence)
        own = len(sequence) - shared
        paths[index] = path = np.concatenate([path[:shared], np.arange(size, size + own)])
        if own:
            segments.append(sequence[shared:])
            positions.append(np.arange(shared, len(sequence)))
            keys.append(path)
        previous, size = sequence, size + own
    return PrefixTree(
        tokens=np.concatenate(segments),
        positions=np.concatenate(positions),
        query_lengths=[len(segment) for segment in segments],
        key_lengths=[len(segment_keys) for segment_keys in keys],
        keys=np.concatenate(keys),
        paths=paths,
    )
