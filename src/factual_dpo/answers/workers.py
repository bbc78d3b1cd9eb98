"""Sharing work out: among this machine's devices, and among the tasks of an array."""

import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache
from queue import LifoQueue
from threading import Event
from typing import Any, Self, TypeVar

from factual_dpo.errors import UserError
from factual_dpo.models import gpus
from factual_dpo.models.ref import Loader

_IDLE_SECONDS = 60  # after which a process whose parent was killed gives its GPU back

Worker = TypeVar("Worker")
Chunk = TypeVar("Chunk")
Result = TypeVar("Result")


class Devices:
    """This machine's devices, each holding one model at a time, within a `with` block.

    Several get a process each: decoding keeps a CPU core busy for each GPU, so threads would take turns.
    """

    def __init__(self, loader: Loader) -> None:
        self._loader = loader  # for a machine with one device
        self._processes: dict[int, Any] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes.values():
            process.shutdown(kill_workers=True)

    def map(self, work: Callable[[Loader, Chunk], Result], chunks: Sequence[Chunk]) -> Iterator[Result]:
        """In order. Each device takes the next chunk when it is free."""
        if not chunks or len(names := gpus.visible_devices()) == 1:
            yield from (work(self._loader, chunk) for chunk in chunks)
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
                return self._processes[number].submit(_work_on, names[number], work, chunk).result()
            finally:
                free.put(number)

        threads = ThreadPoolExecutor(free.qsize())
        try:
            yield from threads.map(on_a_free_one, chunks)
        finally:
            threads.shutdown(wait=False, cancel_futures=True)  # leaving the block ends the chunks under way


def _work_on(device: str, work: Callable[[Loader, Chunk], Result], chunk: Chunk) -> Result:
    import torch

    with torch.cuda.device(device) if device.startswith("cuda") else nullcontext():
        return work(_loader_on(device), chunk)


@cache
def _loader_on(device: str) -> Loader:
    """It keeps the base from one arm's adapter to the next."""
    return Loader(device)


def share_out(chunks: Sequence[Chunk], workers: Sequence[Worker], do: Callable[[Worker, Chunk], object]) -> None:
    """Each worker takes the next chunk when it is free. The first works in this thread, where Ctrl-C arrives."""
    waiting, ended = iter(chunks), Event()  # `next` on a list's iterator is atomic

    def work(worker: Worker) -> None:
        try:
            while not ended.is_set() and (chunk := next(waiting, None)) is not None:
                do(worker, chunk)
        finally:
            ended.set()

    with ThreadPoolExecutor(len(workers)) as pool:
        others = [pool.submit(work, worker) for worker in workers[1:]]
        work(workers[0])
        for other in others:
            other.result()


def slice_of(shard: str) -> slice:
    match = re.fullmatch(r"(\d+)/(\d+)", shard)
    if not match or int(match[1]) >= int(match[2]):
        raise UserError(f"`shard` is `{shard}`. Write INDEX/COUNT and count from 0, as in 0/4 to 3/4.")
    return slice(int(match[1]), None, int(match[2]))
