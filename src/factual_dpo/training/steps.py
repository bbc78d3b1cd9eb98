"""A step is one item of the loader: its groups, their comparisons, and this rank's share of them, already packed."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import accumulate, compress, pairwise

import numpy as np
import pyarrow.compute as pc
import torch
from datasets import Dataset

from factual_dpo.data.tokens import TokenGroup, token_groups
from factual_dpo.logprobs.packer import Packer, PlacedPack, Unit
from factual_dpo.logprobs.tree import Indices, ScoredSequence, prefix_order, shared_length
from factual_dpo.recipes.recipe import LossKeys
from factual_dpo.training.objective import Comparisons

_PACKS_IN_A_CHUNK = 8  # on each rank, when scoring


class GroupTable:
    """Tokenised groups. Their answers are numbered in one run, and so are those answers' tokens."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        columns = dataset.select_columns(["prompt_ids", "answer_ids"]).with_format("arrow")[:]
        self.prompt_lengths = pc.list_value_length(columns["prompt_ids"]).to_numpy().astype(np.int64)
        self.answer_lengths = pc.list_value_length(pc.list_flatten(columns["answer_ids"])).to_numpy().astype(np.int64)
        self.first_answers = np.append(0, pc.list_value_length(columns["answer_ids"]).to_numpy().cumsum())
        self.first_tokens = np.append(0, self.answer_lengths.cumsum())  # of each answer

    def __len__(self) -> int:
        return len(self.dataset)

    def groups(self, rows: Indices) -> list[TokenGroup]:
        return token_groups(self.dataset, rows.tolist())

    def answers_of(self, rows: Indices) -> Indices:
        return ranges(self.first_answers[rows], self.first_answers[rows + 1])

    def tokens_of(self, answers: Indices) -> Indices:
        return ranges(self.first_tokens[answers], self.first_tokens[answers + 1])

    def longest_sequence(self) -> int:
        return int((self.prompt_lengths + np.maximum.reduceat(self.answer_lengths, self.first_answers[:-1])).max())

    def chunks(self, rows: Indices, packer: Packer) -> list[Indices]:
        """For scoring, where the order is free: a few packs' worth at a time, with like prompts together."""
        rows = rows[prefix_order(self._prompts(rows))]
        answers = np.diff(self.first_tokens[self.first_answers])[rows]
        numbers = (self.prompt_lengths[rows] + answers).cumsum() // (
            _PACKS_IN_A_CHUNK * packer.max_tokens * packer.ranks
        )
        return np.split(rows, np.flatnonzero(np.diff(numbers)) + 1)

    def prompt_clusters(self) -> list[Indices]:
        """Sets of rows whose prompts share half of their tokens, beyond the opening that all prompts have."""
        prompts = self._prompts(np.arange(len(self)))
        order = prefix_order(prompts)
        shared = np.array([shared_length(prompts[first], prompts[second]) for first, second in pairwise(order)])
        common = min(shared, default=0)
        unlike = 2 * (shared - common) < self.prompt_lengths[order[1:]] - common
        return np.split(np.array(order), np.flatnonzero(unlike) + 1)

    def _prompts(self, rows: Indices) -> list[Indices]:
        prompts = self.dataset.select_columns("prompt_ids").select(rows, keep_in_memory=True).with_format("arrow")
        return [ids for batch in prompts.iter(4096) for ids in batch[0].to_numpy()]


def ranges(starts: Indices, ends: Indices) -> Indices:
    """The numbers from each start up to its end, in one array."""
    lengths = ends - starts
    return np.arange(lengths.sum()) + np.repeat(ends - lengths.cumsum(), lengths)


def sequences_of(groups: Sequence[TokenGroup]) -> list[ScoredSequence]:
    return [
        ScoredSequence(np.concatenate([group.prompt_ids, ids], dtype=np.int64), len(group.prompt_ids))
        for group in groups
        for ids in group.answer_ids
    ]


def units_of(
    sequences: Sequence[ScoredSequence], groups: Iterable[range], packer: Packer
) -> tuple[list[Unit], list[Unit]]:
    """The groups that stay whole, as a pair always does, and the single answers of those too long for one pack."""
    whole: list[Unit] = []
    alone: list[Unit] = []
    for members in groups:
        if len(members) <= 2 or packer.fits(sequences[members.start : members.stop]):
            whole.append(members)
        else:
            alone += [[index] for index in members]
    return whole, alone


class Step:
    """A group that is too long for one pack is in `parts`, an answer at a time.

    Of a group without a comparison, only the best answers go through the model.
    """

    def __init__(self, table: GroupTable, rows: Indices, packer: Packer, keys: LossKeys) -> None:
        groups = table.groups(rows)
        sequences = sequences_of(groups)
        self.table = table
        self.tokens = table.tokens_of(table.answers_of(rows))  # the whole step's, on all ranks
        self.comparisons = Comparisons(groups, keys)
        starts = list(accumulate((len(group.answer_ids) for group in groups), initial=0))
        self._group_of = np.repeat(np.arange(len(groups)), np.diff(starts))
        compared = np.diff(self.comparisons.first_of_group) > 0
        whole, alone = units_of(sequences, compress(map(range, starts, starts[1:]), compared), packer)
        for number in np.flatnonzero(~compared):
            whole += [[starts[number] + index] for index in self.comparisons.best[number]]
        self.parts = packer.packs(sequences, alone)
        self.packs = self.parts + packer.packs(sequences, whole)

    def comparisons_in(self, pack: PlacedPack) -> torch.Tensor:
        """Those of the groups that have an answer in the pack."""
        groups, firsts = np.unique(self._group_of[pack.members]), np.array(self.comparisons.first_of_group)
        return torch.from_numpy(ranges(firsts[groups], firsts[groups + 1]))


def packed_ahead(table: GroupTable, batches: Sequence[Indices], packer: Packer, keys: LossKeys) -> Iterator[Step]:
    """Each step is packed while the device works on the one before."""
    with ThreadPoolExecutor(max_workers=1) as packing:
        ahead = [packing.submit(Step, table, rows, packer, keys) for rows in batches[:1]]
        for number in range(len(batches)):
            ahead += [packing.submit(Step, table, rows, packer, keys) for rows in batches[number + 1 : number + 2]]
            yield ahead.pop(0).result()


def draw_steps(row_count: int, rows_per_step: int, seed: int | None) -> list[Indices]:
    """One epoch's steps, in the order that TRL draws for this seed; without a seed, in the data's order."""
    if seed is None:
        order = np.arange(row_count)
    else:
        order = torch.randperm(row_count, generator=torch.Generator().manual_seed(seed)).numpy()
    return [order[start : start + rows_per_step] for start in range(0, row_count, rows_per_step)]


def draw_clustered_steps(clusters: Sequence[Indices], rows_per_step: int, seed: int) -> list[Indices]:
    """Each cluster of rows fills whole steps of its own while it can. What is left of them fills the others."""
    draw = np.random.default_rng(seed)
    shuffled = [draw.permutation(clusters[number]) for number in draw.permutation(len(clusters))]
    parts = [np.split(rows, [len(rows) - len(rows) % rows_per_step]) for rows in shuffled]
    order = np.concatenate([whole for whole, _ in parts] + [left for _, left in parts])
    *steps, last = np.split(order, range(rows_per_step, len(order), rows_per_step))
    return [*(steps[number] for number in draw.permutation(len(steps))), last]


@dataclass
class StepLoader:
    """Stands where transformers expects a DataLoader. Accelerate's sharding would repeat rows to fill a batch."""

    dataset: GroupTable
    packer: Packer
    keys: LossKeys
    rows_per_step: int
    seed: int | None
    clusters: list[Indices] | None = None  # of rows to draw together
    is_over: Callable[[], bool] = bool  # transformers asks only after a step, even where a resume has none left
    epoch: int = 0
    skipped: int = 0

    def __len__(self) -> int:
        return -(-len(self.dataset) // self.rows_per_step)

    def __iter__(self) -> Iterator[Step]:
        if self.is_over():
            return iter(())
        seed = None if self.seed is None else self.seed + self.epoch
        if self.clusters and seed is not None:
            batches = draw_clustered_steps(self.clusters, self.rows_per_step, seed)
        else:
            batches = draw_steps(len(self.dataset), self.rows_per_step, seed)
        return packed_ahead(self.dataset, batches[self.skipped :], self.packer, self.keys)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def after(self, steps: int) -> "StepLoader":
        return replace(self, skipped=steps)
