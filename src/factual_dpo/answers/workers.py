"""Sharing work out: among this machine's devices, and among the tasks of an array."""

import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from typing import TypeVar

from factual_dpo.errors import UserError

Worker = TypeVar("Worker")
Chunk = TypeVar("Chunk")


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
