"""Score any number of sequences without gradients, sharing prefixes across all of them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from tqdm.auto import tqdm

from factual_dpo.logprobs.forward import enable_tree, reason_against_tree, run_pack
from factual_dpo.logprobs.pack import Pack
from factual_dpo.logprobs.tree import Indices, ScoredSequence, prefix_order, shared_length

__all__ = ["ScoredSequence", "SequenceScores", "score_sequences"]

# Every sequence gathers the keys of its whole prefix, so a long primer can fill memory while the tree stays small.
_KEYS_PER_TREE_TOKEN = 8


class SequenceScores(NamedTuple):
    logps: NDArray[np.float64]
    greedy: NDArray[np.bool_]  # whether every scored token was the model's first choice


@torch.no_grad()
def score_sequences(
    model: Any,
    sequences: Sequence[ScoredSequence],
    *,
    max_tokens_per_pack: int = 4096,
    packing: bool = True,
    progress: str | None = None,
) -> SequenceScores:
    packed = packing and reason_against_tree(model, training=model.training) is None
    if packed:
        enable_tree(model)
    arrays = [np.asarray(sequence.tokens, dtype=np.int64) for sequence in sequences]
    logps, greedy_tokens = np.zeros(len(arrays)), np.zeros(len(arrays))
    groups = (_tree_groups if packed else _padded_groups)(arrays, max_tokens_per_pack)
    with tqdm(total=len(arrays), desc=progress, disable=progress is None, leave=False) as bar:
        for group in groups:
            pack = Pack([ScoredSequence(arrays[i], sequences[i].start) for i in group], packed=packed)
            totals = run_pack(model, pack.to(model.device))
            logps[group], greedy_tokens[group] = totals.logps.cpu().numpy(), totals.greedy_tokens.cpu().numpy()
            bar.update(len(group))
    scored_tokens = np.array([len(sequence.tokens) - sequence.start for sequence in sequences])
    return SequenceScores(logps, greedy_tokens == scored_tokens)


def _tree_groups(arrays: list[Indices], budget: int) -> Iterator[list[int]]:
    group: list[int] = []
    tokens = keys = 0
    for index in prefix_order(arrays):
        length = len(arrays[index])
        own = length - shared_length(arrays[group[-1]], arrays[index]) if group else length
        if group and (tokens + own > budget or keys + length > _KEYS_PER_TREE_TOKEN * budget):
            yield group
            group, tokens, keys, own = [], 0, 0, length
        group.append(index)
        tokens, keys = tokens + own, keys + length
    if group:
        yield group


def _padded_groups(arrays: list[Indices], budget: int) -> Iterator[list[int]]:
    longest_first = sorted(range(len(arrays)), key=lambda index: -len(arrays[index]))
    start = 0
    while start < len(longest_first):
        rows = max(budget // len(arrays[longest_first[start]]), 1)
        yield longest_first[start : start + rows]
        start += rows
