"""The one packer, for training and for scoring. Every rank derives the same plan from the tokens alone."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from factual_dpo.logprobs.forward import run_pack, takes_tree
from factual_dpo.logprobs.head import GREEDY, LOGP
from factual_dpo.logprobs.pack import Pack, TensorBundle
from factual_dpo.logprobs.tree import Indices, ScoredSequence, prefix_order, shared_length

Unit = Sequence[int]  # indices of sequences that must share a pack

# Every sequence gathers the keys of its whole prefix, so a long primer can fill memory while the tree stays small.
_KEYS_PER_TREE_TOKEN = 8
# A rank with nothing left runs this and keeps nothing of it, so that it takes part in FSDP's and DDP's collectives.
_FILLER = [ScoredSequence([0, 0], 1)]


class PlacedPack(TensorBundle):
    """A pack, and where its scored tokens stand among those of all the sequences, taken one after another."""

    def __init__(
        self, sequences: Sequence[ScoredSequence], offsets: Sequence[int], members: list[int], *, packed: bool
    ):
        self.members = members
        self.pack = Pack([sequences[index] for index in members] or _FILLER, packed=packed)
        self.places = torch.from_numpy(
            np.concatenate([np.arange(offsets[index], offsets[index + 1]) for index in members] or [np.arange(0)])
        )

    def run(self, model: torch.nn.Module) -> Tensor:
        return run_pack(model, self.pack)[: len(self.places)]


class TokenScores(NamedTuple):
    values: Tensor  # a row for each scored token, in the head's columns
    computed_tokens: int


@dataclass(frozen=True)
class Packer:
    packed: bool
    max_tokens: int
    device: torch.device
    rank: int = 0
    ranks: int = 1

    def fits(self, sequences: Sequence[ScoredSequence]) -> bool:
        """Whether these together stay within one pack."""
        inputs = [_input_of(sequence) for sequence in sequences]
        cost = _Size.of(inputs).cost if self.packed else len(inputs) * max(map(len, inputs))
        return cost <= self.max_tokens

    def plan(self, sequences: Sequence[ScoredSequence], units: Sequence[Unit]) -> list[list[list[int]]]:
        """For each rank, equally many packs of indices into `sequences`. An empty pack is a filler.

        A pack stays within `max_tokens` unless it is a single unit.
        """
        if not units:
            return [[] for _ in range(self.ranks)]
        packs = (self._tree_packs if self.packed else self._padded_packs)(sequences, units)
        packs += [[]] * (-len(packs) % self.ranks)
        # Dealt there and back, so that packs run at the same time are alike, and so are the ranks' totals.
        hands = [packs[start : start + self.ranks] for start in range(0, len(packs), self.ranks)]
        return [
            [hand[~rank if number % 2 else rank] for number, hand in enumerate(hands)] for rank in range(self.ranks)
        ]

    def packs(self, sequences: Sequence[ScoredSequence], units: Sequence[Unit]) -> list[PlacedPack]:
        """This rank's."""
        offsets = token_offsets(sequences)
        packs = [
            PlacedPack(sequences, offsets, members, packed=self.packed)
            for members in self.plan(sequences, units)[self.rank]
        ]
        if self.device.type != "cuda":
            return packs
        with torch.cuda.device(self.device):  # a new thread would start on device 0
            return [pack.map(Tensor.pin_memory) for pack in packs]

    def collect(self, packs: Sequence[PlacedPack], scores: Sequence[Tensor], tokens: int) -> TokenScores:
        """Join the packs' scores with the other ranks', in one collective. Tokens of no pack get zeros."""
        places = torch.cat([pack.places for pack in packs]).to(self.device)
        own = torch.cat(list(scores)).detach()
        shared = own.new_zeros(tokens + 1, own.shape[1]).index_copy(0, places, own)
        shared[-1] = sum(pack.pack.computed_tokens for pack in packs)  # an extra row carries the count
        if self.ranks > 1:
            torch.distributed.all_reduce(shared)
        return TokenScores(shared[:-1], int(shared[-1, 0]))

    @torch.no_grad()
    def score(self, model: torch.nn.Module, packs: Sequence[PlacedPack], tokens: int) -> TokenScores:
        return self.collect(packs, [pack.to(self.device).run(model) for pack in packs], tokens)

    def _tree_packs(self, sequences: Sequence[ScoredSequence], units: Sequence[Unit]) -> list[list[int]]:
        """Heaviest first. Units that share a prompt, or half of their tokens, go together while there is room."""
        inputs = [[_input_of(sequences[index]) for index in unit] for unit in units]
        order = prefix_order([np.asarray(sequences[unit[0]].tokens, dtype=np.int64) for unit in units])
        everything = [tokens for own in inputs for tokens in own]
        common = min(shared_length(everything[0], tokens) for tokens in everything)  # such as a system prompt
        # One long run of like units would leave the other ranks idle.
        room = min(self.max_tokens, common + math.ceil((_Size.of(everything).cost - common) / self.ranks))
        bundles: list[tuple[_Size, list[int]]] = []
        for previous, number in zip([None, *order], order, strict=False):
            size, members = _Size.of(inputs[number]), list(units[number])
            if previous is not None:
                shared = min(shared_length(inputs[previous][0], tokens) for tokens in inputs[number])
                joined = bundles[-1][0].plus(size, shared)
                alike = shared >= sequences[members[0]].start - 1 or 2 * shared >= size.tokens
                if alike and joined.cost <= room:
                    size, members = joined, bundles.pop()[1] + members
            bundles.append((size, members))
        bundles.sort(key=lambda bundle: -bundle[0].cost)
        total = sum(min(size.cost, self.max_tokens) - common for size, _ in bundles)
        rounds = max(math.ceil(total / (self.max_tokens * self.ranks)), 1)
        while not (packs := self._spread(bundles, common, rounds * self.ranks)):
            rounds += max(rounds // 16, 1)
        return packs

    def _spread(self, bundles: list[tuple["_Size", list[int]]], common: int, count: int) -> list[list[int]]:
        """`count` packs, each bundle going to the lightest so far; none if they do not fit."""
        heap: list[tuple[int, int, _Size, list[int]]] = [(0, number, _Size(0, 0), []) for number in range(count)]
        for size, members in bundles:
            _, number, load, pack = heap[0]
            load = load.plus(size, common if pack else 0)
            if pack and load.cost > self.max_tokens:
                return []
            heapq.heapreplace(heap, (load.cost, number, load, pack + members))
        return [pack for *_, pack in sorted(heap, key=lambda entry: (-entry[0], entry[1]))]

    def _padded_packs(self, sequences: Sequence[ScoredSequence], units: Sequence[Unit]) -> list[list[int]]:
        """Longest first, so that a pack's first unit sets its width."""
        widths = [max(len(sequences[index].tokens) - 1 for index in unit) for unit in units]
        room = min(self.max_tokens, math.ceil(sum(map(len, units)) / self.ranks) * max(widths))
        packs: list[list[int]] = []
        width = 0
        for number in sorted(range(len(units)), key=lambda number: -widths[number]):
            if not packs or width * (len(packs[-1]) + len(units[number])) > room:
                packs.append([])
                width = widths[number]
            packs[-1] += units[number]
        return packs


class SequenceScores(NamedTuple):
    logps: NDArray[np.float64]
    greedy: NDArray[np.bool_]  # whether every scored token was the model's first choice
    token_logps: list[NDArray[np.float64]]


def score_sequences(
    model: Any, sequences: Sequence[ScoredSequence], *, max_tokens_per_pack: int = 4096, packing: bool = True
) -> SequenceScores:
    """Without gradients, in one process, sharing prefixes across all of them."""
    packed = packing and takes_tree(model, max((len(sequence.tokens) for sequence in sequences), default=0))
    packer, offsets = Packer(packed, max_tokens_per_pack, model.device), token_offsets(sequences)
    packs = packer.packs(sequences, [[index] for index in range(len(sequences))])
    values = packer.score(model, packs, offsets[-1]).values.cpu().double().numpy()
    logps, greedy = (np.split(values[:, column], offsets[1:-1]) for column in (LOGP, GREEDY))
    return SequenceScores(np.array([own.sum() for own in logps]), np.array([own.all() for own in greedy]), logps)


def token_offsets(sequences: Sequence[ScoredSequence]) -> list[int]:
    """Where each sequence's scored tokens begin among all of them, and where the last one's end."""
    return [0, *accumulate(len(sequence.tokens) - sequence.start for sequence in sequences)]


class _Size(NamedTuple):
    """Of a prefix tree."""

    tokens: int
    keys: int

    @classmethod
    def of(cls, inputs: Sequence[Indices]) -> "_Size":
        ordered = [inputs[index] for index in prefix_order(inputs)]
        own = [
            len(tokens) - shared_length(before, tokens)
            for before, tokens in zip([ordered[0][:0], *ordered], ordered, strict=False)
        ]
        return cls(sum(own), sum(len(tokens) for tokens, count in zip(ordered, own, strict=True) if count))

    def plus(self, other: "_Size", shared: int) -> "_Size":
        return _Size(self.tokens + other.tokens - shared, self.keys + other.keys)

    @property
    def cost(self) -> int:
        return max(self.tokens, math.ceil(self.keys / _KEYS_PER_TREE_TOKEN))


def _input_of(sequence: ScoredSequence) -> Indices:
    return np.asarray(sequence.tokens[:-1], dtype=np.int64)  # the last token predicts nothing
