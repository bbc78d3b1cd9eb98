"""Batches of similar lengths, so that little of a forward pass is padding."""

from collections.abc import Iterator, Sequence

import torch

_MOST_PADDING = 0.1
_CPU_BATCH_TOKENS = 1024  # a CPU gains nothing from more, and attention scores then fall out of its cache


def batches_by_length(lengths: Sequence[int], batch_size: int, device: torch.device) -> Iterator[list[int]]:
    """Indices into `lengths`, longest first, so that running out of memory comes at once."""
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if batch:
            width = lengths[batch[0]]
            wasteful = lengths[index] < width * (1 - _MOST_PADDING) or width * (len(batch) + 1) > _CPU_BATCH_TOKENS
            if len(batch) == batch_size or (wasteful and device.type == "cpu"):
                yield batch
                batch = []
        batch.append(index)
    if batch:
        yield batch


def right_padded(rows: Sequence[Sequence[int]], value: int, device: torch.device) -> torch.Tensor:
    width = max(map(len, rows))
    return torch.tensor([[*row, *[value] * (width - len(row))] for row in rows], device=device)
