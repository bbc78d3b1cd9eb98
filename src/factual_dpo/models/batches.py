"""Batches of similar lengths, so that little of a forward pass is padding, and a long row has few neighbours."""

from collections.abc import Iterator, Sequence

import torch

TOKENS_PER_ROW = 1024  # a batch of longer rows holds fewer than `batch_size`
_CPU_PADDING = 0.1
_CPU_BATCH_TOKENS = 1024  # a CPU gains nothing from more, and attention scores then fall out of its cache


def batches_by_length(lengths: Sequence[int], batch_size: int, *, small: bool = False) -> Iterator[list[int]]:
    """Indices into `lengths`, longest first, so that running out of memory comes at once.

    `small` batches are the fastest for a single pass on a CPU.
    """
    most_tokens = _CPU_BATCH_TOKENS if small else batch_size * TOKENS_PER_ROW
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if batch:
            width = lengths[batch[0]]
            wasteful = width - lengths[index] > (width * _CPU_PADDING if small else TOKENS_PER_ROW)
            if wasteful or len(batch) == batch_size or width * (len(batch) + 1) > most_tokens:
                yield batch
                batch = []
        batch.append(index)
    if batch:
        yield batch


def right_padded(rows: Sequence[Sequence[int]], value: int, device: torch.device) -> torch.Tensor:
    width = max(map(len, rows))
    return torch.tensor([[*row, *[value] * (width - len(row))] for row in rows], device=device)


def padded_inputs(rows: Sequence[Sequence[int]], pad: int, device: torch.device) -> dict[str, torch.Tensor]:
    mask = right_padded([[1] * len(row) for row in rows], 0, device)
    return {"input_ids": right_padded(rows, pad, device), "attention_mask": mask}
