"""A pack is the input of one model call: sequences as a prefix tree, or, on the plain path, as padded rows."""

import copy
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Self

import numpy as np
import torch

from factual_dpo.logprobs.tree import Indices, PrefixTree, ScoredSequence, build_tree


class TensorBundle:
    """Not a dataclass: DDP and FSDP take dataclasses apart and rebuild them at every layer."""

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        changed = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, torch.Tensor):
                setattr(changed, name, change(value))
            elif isinstance(value, TensorBundle):
                setattr(changed, name, value.map(change))
        return changed

    def to(self, device: torch.device) -> Self:
        return self.map(lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"))


class Segments(TensorBundle):
    """Who attends to whom. Lengths stay on the host too, so that no layer waits for the device."""

    def __init__(self, tree: PrefixTree) -> None:
        self.query_lengths = tree.query_lengths
        self.key_lengths = tree.key_lengths
        self.keys = torch.from_numpy(tree.keys)
        self.query_offsets = torch.tensor([0, *accumulate(tree.query_lengths)], dtype=torch.int32)
        self.key_offsets = torch.tensor([0, *accumulate(tree.key_lengths)], dtype=torch.int32)


class Targets(TensorBundle):
    """The scored tokens. Those that follow the same prefix share one row of the LM head."""

    def __init__(self, predictors: Sequence[Indices], tokens: Sequence[Indices]) -> None:
        places, rows = np.unique(np.concatenate(predictors), return_inverse=True)
        order = np.argsort(rows, kind="stable")
        self.places = torch.from_numpy(places)  # for each row of the head, its hidden state's place in the pack
        self.host_rows = rows[order]
        self.rows = torch.from_numpy(self.host_rows)  # for each scored token, its row of the head
        self.tokens = torch.from_numpy(np.concatenate(tokens)[order])
        self.by_sequence = torch.from_numpy(np.argsort(order))  # puts the scored tokens back in their order


class Pack(TensorBundle):
    def __init__(self, sequences: Sequence[ScoredSequence], *, packed: bool) -> None:
        arrays = [np.asarray(sequence.tokens, dtype=np.int64) for sequence in sequences]
        starts = [sequence.start for sequence in sequences]
        if not all(0 < start < len(tokens) for tokens, start in zip(arrays, starts, strict=True)):
            raise ValueError("Each sequence needs at least one token of context and one to score.")
        inputs = [tokens[:-1] for tokens in arrays]  # the last token predicts nothing

        self.segments: Segments | None = None
        if packed:
            tree = build_tree(inputs)
            paths = tree.paths
            self.segments = Segments(tree)
            self.input_ids = torch.from_numpy(tree.tokens)[None]
            self.position_ids = torch.from_numpy(tree.positions)[None]
        else:
            self.input_ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in inputs], batch_first=True)
            width = self.input_ids.shape[1]
            self.attention_mask = (torch.arange(width) < torch.tensor([len(row) for row in inputs])[:, None]).long()
            paths = [np.arange(len(row)) + number * width for number, row in enumerate(inputs)]
        self.targets = Targets(
            [path[start - 1 :] for path, start in zip(paths, starts, strict=True)],
            [tokens[start:] for tokens, start in zip(arrays, starts, strict=True)],
        )

    @property
    def computed_tokens(self) -> int:
        return self.input_ids.numel()
