"""Sharing work out: among this machine's devices, and among the tasks of an array."""

import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from queue import LifoQueue
from typing import Any, Generic, Self, TypeVar

from factual_dpo.errors import UserError
from factual_dpo.models import gpus

_IDLE_SECONDS = 60  # after which a process whose parent was killed gives its GPU back

Holder = TypeVar("Holder")
Chunk = TypeVar("Chunk")
Result = TypeVar("Result")

_held: dict[str, Any] = {}  # in a device's process, from one chunk to the next


class Devices(Generic[Holder]):
    """This machine's devices, each with a holder of one model, such as a `Loader`, until the `with` block ends.

    Several get a process each. Threads would take turns, since each GPU keeps a CPU core busy, and one that loads a
    model changes torch's default dtype for all the others.
    """

    def __init__(self, here: Holder, holder_on: Callable[[str], Holder] | None) -> None:
        """`here` does the work where there is one device, or no `holder_on` for the others."""
        self._here, self._holder_on = here, holder_on
        self._processes: dict[int, Any] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """A later `map` starts new processes."""
        while self._processes:
            self._processes.popitem()[1].shutdown(kill_workers=True)

    def map(self, work: Callable[[Holder, Chunk], Result], chunks: Sequence[Chunk]) -> Iterator[Result]:
        """In order. Each device takes the next chunk when it is free."""
        if not (chunks and self._holder_on) or len(names := gpus.visible_devices()) == 1:
            yield from (work(self._here, chunk) for chunk in chunks)
            return
        from joblib.externals.loky import ProcessPoolExecutor  # it needs no guard in a user's script

        free: LifoQueue[int] = LifoQueue()
        for number in range(min(len(names), len(chunks))):
            if number not in self._processes:
                self._processes[number] = ProcessPoolExecutor(1, timeout=_IDLE_SECONDS)
            free.put(number)

        def on_a_free_one(chunk: Chunk) -> Result:
            number = free.get()
            try:
                return self._processes[number].submit(_work_on, names[number], self._holder_on, work, chunk).result()
            finally:
                free.put(number)

        threads = ThreadPoolExecutor(free.qsize())
        try:
            yield from threads.map(on_a_free_one, chunks)
        finally:
            threads.shutdown(wait=False, cancel_futures=True)  # leaving the block ends the chunks under way


def _work_on(
    device: str, holder_on: Callable[[str], Holder], work: Callable[[Holder, Chunk], Result], chunk: Chunk
) -> Result:
    import torch

    with torch.cuda.device(device) if device.startswith("cuda") else nullcontext():
        if device not in _held:
            _held[device] = holder_on(device)
        return work(_held[device], chunk)


def slice_of(shard: str) -> slice:
    match = re.fullmatch(r"(\d+)/(\d+)", shard)
    if not match or int(match[1]) >= int(match[2]):
        raise UserError(f"`shard` is `{shard}`. Write INDEX/COUNT and count from 0, as in 0/4 to 3/4.")
    return slice(int(match[1]), None, int(match[2]))
