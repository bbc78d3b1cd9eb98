"""Which pairs make a step, and which of them share a pack. Every rank derives the same plan from lengths alone."""

import heapq
import math
from collections.abc import Sequence

import numpy as np
import torch

from factual_dpo.logprobs.tree import Indices


def draw_steps(pair_count: int, pairs_per_step: int, seed: int | None) -> list[Indices]:
    """One epoch's steps, in the order that TRL draws for this seed; without a seed, in the data's order."""
    if seed is None:
        order = np.arange(pair_count)
    else:
        order = torch.randperm(pair_count, generator=torch.Generator().manual_seed(seed)).numpy()
    return [order[start : start + pairs_per_step] for start in range(0, pair_count, pairs_per_step)]


def plan_packs(costs: Sequence[int], budget: int, ranks: int) -> list[list[list[int]]]:
    """For each rank, equally many packs of indices into `costs`. An empty pack is a filler.

    A pack stays within the budget unless it is a single pair.
    """
    costliest_first = sorted(range(len(costs)), key=lambda index: -costs[index])
    rounds = max(math.ceil(sum(min(cost, budget) for cost in costs) / (budget * ranks)), 1)
    while not (packs := _spread(costs, costliest_first, budget, rounds * ranks)):
        rounds += max(rounds // 16, 1)
    # Dealt there and back, so that packs run at the same time are alike, and so are the ranks' totals.
    dealt = [packs[start : start + ranks][:: -1 if start // ranks % 2 else 1] for start in range(0, len(packs), ranks)]
    return [[hand[rank] for hand in dealt] for rank in range(ranks)]


def _spread(costs: Sequence[int], order: list[int], budget: int, count: int) -> list[list[int]]:
    """`count` packs, heaviest first, each pair going to the lightest so far; none if they do not fit."""
    heap: list[tuple[int, int, list[int]]] = [(0, number, []) for number in range(count)]
    for index in order:
        load, number, pack = heap[0]
        if pack and load + costs[index] > budget:
            return []
        pack.append(index)
        heapq.heapreplace(heap, (load + costs[index], number, pack))
    return [pack for _, _, pack in sorted(heap, key=lambda entry: (-entry[0], entry[1]))]
