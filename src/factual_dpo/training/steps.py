"""A step is one item of the loader: this rank's share of the step's pairs, already packed."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from factual_dpo.logprobs.forward import run_pack
from factual_dpo.logprobs.head import Totals
from factual_dpo.logprobs.pack import Pack, TensorBundle
from factual_dpo.logprobs.tree import Indices, ScoredSequence
from factual_dpo.training.planning import draw_steps, plan_packs
from factual_dpo.training.table import PairTable

# A rank with no pair left runs this and keeps nothing of it, so that it takes part in FSDP's and DDP's collectives.
_FILLER = [ScoredSequence([0, 0], 1)] * 2


class PairPack(TensorBundle):
    def __init__(self, table: PairTable, step_rows: Indices, places: list[int], *, packed: bool) -> None:
        rows = step_rows[places]
        self.pack = Pack(table.sequences(rows) if places else _FILLER, packed=packed)
        self.places = torch.tensor(places, dtype=torch.int64)  # of its pairs in the step
        self.reference = torch.from_numpy(table.reference[rows])
        self.delta_h = torch.from_numpy(table.delta_h[rows]).float()

    def score(self, model: torch.nn.Module) -> Tensor:
        """(pairs, 2 answers, the values of `Totals`)."""
        return torch.stack(run_pack(model, self.pack), dim=-1).unflatten(0, (-1, 2))[: len(self.places)]


@dataclass(frozen=True)
class ScoredPairs:
    """The model's totals for pairs of a table, from all ranks."""

    table: PairTable
    rows: Indices
    totals: np.ndarray  # (pairs, 2 answers, the values of `Totals`)
    computed_tokens: int

    @staticmethod
    def join(parts: Sequence["ScoredPairs"]) -> "ScoredPairs":
        rows, totals = np.concatenate([part.rows for part in parts]), np.concatenate([part.totals for part in parts])
        return ScoredPairs(parts[0].table, rows, totals, sum(part.computed_tokens for part in parts))

    def total(self, name: str) -> np.ndarray:
        return self.totals[..., Totals._fields.index(name)].astype(np.float64)


@dataclass(frozen=True)
class Step:
    table: PairTable
    rows: Indices  # the whole step's, on all ranks
    packs: list[PairPack]
    ranks: int

    def collect(self, scores: Sequence[Tensor]) -> ScoredPairs:
        """Join the packs' scores with the other ranks': the step's one collective, and its one wait for the device."""
        places = torch.cat([pack.places for pack in self.packs]).to(scores[0].device)
        own = torch.cat(list(scores)).detach()
        # The extra row carries the token count.
        shared = own.new_zeros(len(self.rows) + 1, *own.shape[1:]).index_copy(0, places, own)
        shared[-1] = sum(pack.pack.computed_tokens for pack in self.packs)
        if self.ranks > 1:
            torch.distributed.all_reduce(shared)
        totals = shared.cpu().numpy()
        return ScoredPairs(self.table, self.rows, totals[:-1], int(totals[-1, 0, 0]))


@dataclass(frozen=True)
class Packer:
    packed: bool
    max_tokens: int
    rank: int
    ranks: int
    device: torch.device

    def step(self, table: PairTable, rows: Indices) -> Step:
        plan = plan_packs(table.token_costs(rows, packed=self.packed), self.max_tokens, self.ranks)
        packs = [PairPack(table, rows, places, packed=self.packed) for places in plan[self.rank]]
        if self.device.type == "cuda":
            with torch.cuda.device(self.device):  # a new thread would start on device 0
                packs = [pack.map(Tensor.pin_memory) for pack in packs]
        return Step(table, rows, packs, self.ranks)

    def steps(self, table: PairTable, groups: Sequence[Indices]) -> Iterator[Step]:
        """Each is packed while the device works on the one before."""
        with ThreadPoolExecutor(max_workers=1) as packing:
            ahead = [packing.submit(self.step, table, rows) for rows in groups[:1]]
            for number in range(len(groups)):
                ahead += [packing.submit(self.step, table, rows) for rows in groups[number + 1 : number + 2]]
                yield ahead.pop(0).result()

    def score(self, model: torch.nn.Module, table: PairTable, rows: Indices) -> Iterator[ScoredPairs]:
        """Score pairs without gradients, a few packs at a time."""
        if not len(rows):
            return
        pair_tokens = np.mean(table.token_costs(rows, packed=True))
        group = max(int(8 * self.max_tokens / pair_tokens), 1) * self.ranks
        for step in self.steps(table, [rows[start : start + group] for start in range(0, len(rows), group)]):
            with torch.no_grad():
                scored = step.collect([pack.to(self.device).score(model) for pack in step.packs])
            yield scored


@dataclass
class StepLoader:
    """Stands where transformers expects a DataLoader. Accelerate's sharding would repeat rows to fill a batch."""

    dataset: PairTable
    packer: Packer
    pairs_per_step: int
    seed: int | None
    epoch: int = 0
    skipped: int = 0

    def __len__(self) -> int:
        return -(-len(self.dataset) // self.pairs_per_step)

    def __iter__(self) -> Iterator[Step]:
        seed = None if self.seed is None else self.seed + self.epoch
        return self.packer.steps(self.dataset, draw_steps(len(self.dataset), self.pairs_per_step, seed)[self.skipped :])

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def after(self, steps: int) -> "StepLoader":
        return replace(self, skipped=steps)
