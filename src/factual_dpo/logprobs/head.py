"""The LM head on scored tokens only, a tile of rows at a time: tokens × vocabulary logits never exist at once."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from factual_dpo.logprobs.cpu_linear import linear
from factual_dpo.logprobs.pack import Targets

LOGITS_PER_TILE = {"cpu": 2**23, "accelerator": 2**27}


# The head gives a float32 row for each scored token, sequence by sequence. Only its first column carries a gradient.
LOGP, ENTROPY, MEAN_LOGIT, GREEDY = range(4)  # the last: whether the token was the model's first choice


def scores_from_hidden(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Targets, cap: float | None = None
) -> Tensor:
    """`hidden` has one row for each of `targets.places`. A `cap` is the bound that logits are squeezed under."""
    if torch.is_autocast_enabled(hidden.device.type):  # once, not in every tile
        dtype = torch.get_autocast_dtype(hidden.device.type)
        hidden, weight = hidden.to(dtype), weight.to(dtype)
    head_trains = weight.requires_grad or (bias is not None and bias.requires_grad)
    tiles = []
    for states, rows, tokens in _tiles(hidden, targets, len(weight)):
        if torch.is_grad_enabled() and (head_trains or cap):
            tiles.append(checkpoint(_score_tile, states, weight, bias, rows, tokens, cap, use_reentrant=False))
        elif states.requires_grad:
            tiles.append(_FrozenHeadTile.apply(states, weight, bias, rows, tokens))
        else:
            tiles.append(_score_tile(states, weight, bias, rows, tokens, cap))
    return torch.cat(tiles).index_select(0, targets.by_sequence)


def scores_from_logits(logits: Tensor, targets: Targets) -> Tensor:
    """The plain path's end: `logits` has one row for each of `targets.places`."""
    tiles = [_read_logits(*tile)[0] for tile in _tiles(logits, targets, logits.shape[1])]
    return torch.cat(tiles).index_select(0, targets.by_sequence)


def _tiles(states: Tensor, targets: Targets, vocabulary: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Each tile's states, and its scored tokens with their rows in the tile."""
    height = max(LOGITS_PER_TILE["cpu" if states.is_cpu else "accelerator"] // vocabulary, 1)
    for number, tile in enumerate(states.split(height)):
        top = number * height
        first, last = np.searchsorted(targets.host_rows, [top, top + height])
        yield tile, targets.rows[first:last] - top, targets.tokens[first:last]


def _read_logits(logits: Tensor, rows: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A row of the four values for each scored token; and each row's probabilities and likeliest token."""
    logits = logits.float()
    log_probs = logits.log_softmax(-1)
    logps = log_probs[rows, tokens]
    with torch.no_grad(), torch.autocast(logits.device.type, enabled=False):
        probs = log_probs.exp()
        entropy = -torch.linalg.vecdot(probs, log_probs)
        likeliest = logits.max(-1).indices
        statistics = entropy[rows], logits.mean(-1)[rows], (likeliest[rows] == tokens).float()
    return torch.stack([logps, *statistics], dim=1), probs, likeliest


def _score_tile(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, rows: Tensor, tokens: Tensor, cap: float | None
) -> Tensor:
    logits = linear(hidden, weight, bias)
    return _read_logits((logits / cap).tanh() * cap if cap else logits, rows, tokens)[0]


class _FrozenHeadTile(torch.autograd.Function):
    """d log p(token) / d hidden = W[token] − Σ p·W. Taking it while p is at hand spares computing the logits again."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, rows: Tensor, tokens: Tensor) -> Tensor:
        values, probs, likeliest = _read_logits(linear(hidden, weight, bias), rows, tokens)
        # Both terms are taken relative to the likeliest token, or in bf16 they cancel to noise where p is near 1.
        probs[torch.arange(len(probs), device=probs.device), likeliest] -= 1
        expected = linear(probs.to(weight.dtype), weight.T)
        slopes = weight[tokens].float() - weight[likeliest[rows]].float() - expected[rows].float()
        ctx.save_for_backward(slopes, rows)
        ctx.shape = hidden.shape
        return values

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        slopes, rows = ctx.saved_tensors
        return slopes.new_zeros(ctx.shape).index_add_(0, rows, slopes * gradients[0][:, :1]), None, None, None, None
