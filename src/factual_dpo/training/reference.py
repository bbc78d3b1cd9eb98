"""The reference pass: the starting model's log-probs, computed only for the answers that no earlier run has cached."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow.compute as pc
import torch
from accelerate.utils import broadcast_object_list
from tqdm.auto import tqdm
from trl.trainer.utils import use_adapter

from factual_dpo.console import notice
from factual_dpo.data.tokens import Kind
from factual_dpo.errors import UserError
from factual_dpo.logprobs.head import LOGP
from factual_dpo.logprobs.packer import Packer
from factual_dpo.logprobs.tree import Indices
from factual_dpo.training.reference_cache import Found, Keys, ReferenceCache, answer_keys
from factual_dpo.training.reference_key import REFERENCE_ADAPTER
from factual_dpo.training.steps import GroupTable, sequences_of, units_of

_SECONDS_BETWEEN_WRITES = 60  # what a killed pass loses at most
_PROBES_A_FILE = 4


@dataclass
class Reference:
    cache: ReferenceCache
    packer: Packer
    open_model: Callable[[], AbstractContextManager[Any]]
    show_progress: bool
    sums_suffice: bool  # whether the loss weighs all of an ordinary answer's tokens alike
    rounding: float  # how far apart two passes of one model may put an answer's log-prob, relative to it
    computed: int = 0  # rows
    cached: int = 0
    seconds: float = 0.0
    _logps: dict[GroupTable, torch.Tensor] = field(default_factory=dict)

    def logps(self, table: GroupTable) -> torch.Tensor:
        """One for each of the table's tokens. The first call for a table is a collective."""
        if table not in self._logps:
            started = time.perf_counter()
            self._logps[table] = torch.from_numpy(self._find_or_compute(table))
            self.seconds += time.perf_counter() - started
        return self._logps[table]

    def _find_or_compute(self, table: GroupTable) -> np.ndarray:
        # Rank 0 alone reads the cache, so that all ranks agree on what is missing.
        keys = answer_keys(table) if self.packer.rank == 0 else None
        logps, known, sums = broadcast_object_list([None if keys is None else self._look_up(table, keys)])[0]
        if sums or not known.all():
            with self.open_model() as model:
                for found in sums:
                    self._take_sums(model, table, found, logps, known)
                missing = np.flatnonzero(~np.logical_and.reduceat(known, table.first_answers[:-1]))
                for answers in self._compute(model, table, missing, logps, known):
                    if keys is not None:
                        self.cache.add(keys[answers], table.answer_lengths[answers], logps[table.tokens_of(answers)])
            self.computed += len(missing)
            self.cached -= len(missing)
        self.cached += len(table)
        return logps

    def _look_up(self, table: GroupTable, keys: Keys) -> tuple[np.ndarray, np.ndarray, list[Found]]:
        logps, known = np.zeros(table.first_tokens[-1], np.float32), np.zeros(len(keys), bool)
        for found in self.cache.tokens(keys):
            logps[table.tokens_of(found.answers)], known[found.answers] = found.logps, True
        sums = []
        for found in self.cache.sums(keys) if self.sums_suffice and not known.all() else ():
            wanted = ~known[found.answers]
            sums += [Found(found.answers[wanted], found.logps[wanted])] if wanted.any() else []
        return logps, known, sums if sums and _all_tokens_alike(table) else []

    def _take_sums(self, model: Any, table: GroupTable, found: Found, logps: np.ndarray, known: np.ndarray) -> None:
        """The first release could file an adapter's log-probs under its base model, so each file is tried first."""
        probes = np.unique(np.linspace(0, len(found.answers) - 1, _PROBES_A_FILE).astype(int))
        answers = found.answers[probes]
        again = np.add.reduceat(
            self._score(model, table, answers), np.append(0, table.answer_lengths[answers].cumsum()[:-1])
        )
        if np.allclose(again, found.logps[probes], rtol=self.rounding, atol=0):
            logps[table.first_tokens[found.answers]], known[found.answers] = found.logps, True  # only the sum counts
        elif self.packer.rank == 0:
            notice("Some cached reference log-probs are not this model's, and are computed again.")

    def _compute(
        self, model: Any, table: GroupTable, rows: Indices, logps: np.ndarray, known: np.ndarray
    ) -> Iterator[Indices]:
        """Fill in `logps`, and yield, now and then, the answers computed since last time."""
        chunks = table.chunks(rows, self.packer) if len(rows) else []
        unwritten, last_write = [], time.monotonic()
        with tqdm(total=len(rows), desc="Reference", unit="row", disable=not (chunks and self.show_progress)) as bar:
            for chunk in chunks:
                answers = table.answers_of(chunk)
                unwritten.append(answers := answers[~known[answers]])
                logps[table.tokens_of(answers)] = self._score(model, table, answers)
                bar.update(len(chunk))
                if chunk is chunks[-1] or time.monotonic() - last_write > _SECONDS_BETWEEN_WRITES:
                    yield np.concatenate(unwritten)
                    unwritten, last_write = [], time.monotonic()

    def _score(self, model: Any, table: GroupTable, answers: Indices) -> np.ndarray:
        row_of_each = np.searchsorted(table.first_answers, answers, side="right") - 1
        rows = np.unique(row_of_each)
        of_rows = dict(zip(table.answers_of(rows).tolist(), sequences_of(table.groups(rows)), strict=True))
        sequences, starts = [of_rows[answer] for answer in answers], np.flatnonzero(np.diff(row_of_each, prepend=-1))
        whole, alone = units_of(sequences, [*starts.tolist(), len(answers)], self.packer)
        packs = self.packer.packs(sequences, whole + alone)
        logps = self.packer.score(model, packs, int(table.answer_lengths[answers].sum())).values[:, LOGP].cpu().numpy()
        if not np.isfinite(logps).all():
            raise UserError("The starting model gives NaN or infinite log-probs. Check its weights and `dtype`.")
        return logps


def _all_tokens_alike(table: GroupTable) -> bool:
    kinds = pc.list_flatten(pc.list_flatten(table.dataset.data.column("kinds")))
    return pc.unique(kinds).to_pylist() == [Kind.TEXT]


@contextmanager
def without_trained_adapter(model: Any) -> Iterator[None]:
    """A PEFT model as it started: with its starting adapter if it had one, else with none."""
    trainable = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    with use_adapter(model, REFERENCE_ADAPTER if REFERENCE_ADAPTER in model.peft_config else None):
        # PEFT freezes an adapter that it switches off, and FSDP notes for good what trains at its first forward pass.
        for parameter, requires_grad in trainable:
            parameter.requires_grad_(requires_grad)
        yield
    for parameter, requires_grad in trainable:  # switching back thaws the whole adapter, also parts that were frozen
        parameter.requires_grad_(requires_grad)
