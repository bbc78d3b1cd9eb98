"""The reference pass: the starting model's log-probs, computed only for the pairs that no earlier run has cached."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from accelerate.utils import broadcast_object_list
from tqdm.auto import tqdm
from trl.trainer.utils import use_adapter

from factual_dpo.errors import UserError
from factual_dpo.training.reference_cache import ReferenceCache, answer_keys
from factual_dpo.training.reference_key import REFERENCE_ADAPTER
from factual_dpo.training.steps import Packer
from factual_dpo.training.table import PairTable

_SECONDS_BETWEEN_WRITES = 60  # what a killed pass loses at most


@dataclass
class ReferencePass:
    cache: ReferenceCache
    packer: Packer
    show_progress: bool
    computed: int = 0
    cached: int = 0
    seconds: float = 0.0

    def fill(self, table: PairTable, open_model: Callable[[], AbstractContextManager[Any]]) -> None:
        """Set `table.reference`. Rank 0 alone reads the cache, so that all ranks agree on what is missing."""
        if not np.isnan(table.reference).any():
            return
        started = time.perf_counter()
        keys, found = None, [None]
        if self.packer.rank == 0:
            keys = table.in_training_order(answer_keys(table.dataset))
            found = [self.cache.look_up(keys)]  # type: ignore[list-item]
        table.reference = np.array(broadcast_object_list(found)[0])
        missing = np.flatnonzero(np.isnan(table.reference).any(1))
        if len(missing):
            with open_model() as model:
                for rows in self._compute(model, table, missing):
                    if keys is not None:
                        self.cache.add(keys[rows], table.reference[rows])
        self.computed += len(missing)
        self.cached += len(table) - len(missing)
        self.seconds += time.perf_counter() - started

    def _compute(self, model: Any, table: PairTable, missing: np.ndarray) -> Iterator[np.ndarray]:
        """Yield, now and then, the rows computed since last time."""
        done = written = 0
        last_write = time.monotonic()
        with tqdm(total=len(missing), desc="Reference", unit="pair", disable=not self.show_progress) as bar:
            for scored in self.packer.score(model, table, missing):
                logps = scored.total("logps")
                if not np.isfinite(logps).all():
                    raise UserError(
                        "The starting model gives NaN or infinite log-probs. Check its weights and `dtype`."
                    )
                table.reference[scored.rows] = logps
                done += len(scored.rows)
                bar.update(len(scored.rows))
                if done == len(missing) or time.monotonic() - last_write > _SECONDS_BETWEEN_WRITES:
                    yield missing[written:done]
                    written, last_write = done, time.monotonic()


@contextmanager
def without_trained_adapter(model: Any) -> Iterator[None]:
    """A PEFT model as it started: with its starting adapter if it had one, else with none."""
    trainable = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    with use_adapter(model, REFERENCE_ADAPTER if REFERENCE_ADAPTER in model.peft_config else None):
        # PEFT freezes an adapter that it switches off, and FSDP notes for good what trains at its first forward pass.
        for parameter, requires_grad in trainable:
            parameter.requires_grad_(requires_grad)
        yield
