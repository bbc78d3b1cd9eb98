"""Attention on a prefix tree: each segment attends to its ancestors and, causally, to itself."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers.integrations import sdpa_attention

from factual_dpo.console import notice
from factual_dpo.logprobs.pack import Segments
from factual_dpo.logprobs.tree import build_tree

QUERIES_PER_BLOCK = 256
# Layers hand these on with the rest. The rotations have used the positions already.
_NOT_FOR_ATTENTION = ("position_ids", "use_cache", "return_dict")


class NotOnTheTree(Exception):
    """A model asks its attention for something that the tree would leave out."""


class Scoring(NamedTuple):
    scale: float
    window: int | None = None  # how many positions a token sees, with its own
    cap: float | None = None  # the bound that scores are squeezed under


class Memory(Protocol):
    """The keys and values of prompts that are being answered."""

    def keep(self, layer: int, key: Tensor, value: Tensor) -> None: ...

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor: ...


# A kernel takes queries, and keys and values gathered by `Segments.keys`, each as (tokens, heads, head size).
Kernel = Callable[[Tensor, Tensor, Tensor, Segments, Scoring], Tensor]

_transformers_would_group = sdpa_attention.use_gqa_in_sdpa


def steer_sdpa() -> None:
    """Keep every SDPA call of this process off two bad kernels. Call it before any model runs.

    cuDNN's plans anew for each shape, and has given NaN gradients and corrupt generations. The math kernel builds whole
    score matrices. These are switches and no context, since a checkpointed layer runs again in the backward pass.
    """
    torch.backends.cuda.enable_cudnn_sdp(False)
    sdpa_attention.use_gqa_in_sdpa = _may_leave_heads_grouped


def _may_leave_heads_grouped(attention_mask: Tensor | None, key: Tensor, value: Tensor) -> bool:
    return _transformers_would_group(attention_mask, key, value) and _has_flash(value)


def _has_flash(states: Tensor) -> bool:
    """Only flash takes grouped heads. Without it (a T4, or float32) they would rule out the efficient kernel too."""
    return states.is_cpu or can_use_flash_attention(SDPAParams(states, states, states, None, 0.0, False, False))


def tree_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    segments: Segments | None,
    memory: Memory | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    **others: Any,
) -> tuple[Tensor, None]:
    """In the form of transformers' attention functions, whose inputs are (1, heads, tokens, head size).

    Without `segments`, each token continues an answer whose earlier keys `memory` holds.
    """
    unknown = [name for name, given in others.items() if name not in _NOT_FOR_ATTENTION and given is not None]
    if unknown := unknown + ["dropout"] * bool(dropout):
        raise NotOnTheTree(f"the prefix tree's attention does not implement `{unknown[0]}`")
    # Under autocast, norms and rotations can leave queries and keys in float32.
    query, key, value = (states.squeeze(0).transpose(0, 1).to(value.dtype) for states in (query, key, value))
    scoring = Scoring(query.shape[2] ** -0.5 if scaling is None else scaling, sliding_window, softcap)
    if segments is None:
        assert memory
        return memory.attend(module.layer_idx, query, key, value, scoring)[None], None
    if memory:
        memory.keep(module.layer_idx, key, value)
    kernel = choose_kernel(query.device, query.dtype, query.shape[1], key.shape[1], query.shape[2])
    kernel = attend_by_segment if softcap else kernel  # no fused kernel of torch's caps scores
    output = kernel(query, key.index_select(0, segments.keys), value.index_select(0, segments.keys), segments, scoring)
    return output[None], None


def attend_by_segment(query: Tensor, key: Tensor, value: Tensor, segments: Segments, scoring: Scoring) -> Tensor:
    if scoring.cap or not _has_flash(value.transpose(0, 1)[None]):
        key, value = _one_head_for_each(query, key, value)
    # `split`, not slices: the gradient of each slice would be a zero-filled copy of the whole row.
    pieces = zip(
        query.split(segments.query_lengths),
        key.split(segments.key_lengths),
        value.split(segments.key_lengths),
        strict=True,
    )
    outputs = []
    for piece in pieces:
        queries, keys, values = (states.transpose(0, 1)[None] for states in piece)
        if scoring.cap or keys.shape[2] > (scoring.window or keys.shape[2]):
            output = _attend_in_blocks(queries, keys, values, scoring)
        else:
            # The segment's tokens are the last of its keys; `is_causal` would take them for the first.
            output = attend_under_mask(queries, keys, values, causal_lower_right(len(piece[0]), len(piece[1])), scoring)
        outputs.append(output.squeeze(0).transpose(0, 1))
    return torch.cat(outputs)


def _attend_in_blocks(queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
    """A block of queries at a time, with only the keys in its reach. A segment's keys stand at their positions."""
    outputs, end = [], keys.shape[2] - queries.shape[2]
    for block in queries.split(QUERIES_PER_BLOCK, dim=2):
        start = max(end + 1 - scoring.window, 0) if scoring.window else 0
        end += block.shape[2]
        inputs = block, keys[:, :, start:end], values[:, :, start:end], scoring
        if scoring.cap and torch.is_grad_enabled():  # or every block's scores would wait for the backward pass
            outputs.append(checkpoint(_attend_in_band, *inputs, use_reentrant=False, preserve_rng_state=False))
        else:
            outputs.append(_attend_in_band(*inputs))
    return torch.cat(outputs, dim=2)


def _attend_in_band(queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
    positions = torch.arange(keys.shape[2], device=keys.device)
    distances = positions[-queries.shape[2] :, None] - positions
    visible = (distances >= 0) & (distances < (scoring.window or len(positions)))
    if not keys.is_cpu:  # a mask rules out flash, the one kernel for grouped heads
        keys, values = _one_head_for_each(queries, keys, values)
    return attend_under_mask(queries, keys, values, torch.where(visible, 0, -torch.inf).to(queries.dtype), scoring)


def attend_under_mask(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scoring: Scoring) -> Tensor:
    """States are (batch, heads, tokens, head size). The `mask` is added to the scores, and holds any window."""
    if not scoring.cap:
        grouped = queries.shape[1] != keys.shape[1]
        return scaled_dot_product_attention(queries, keys, values, mask, scale=scoring.scale, enable_gqa=grouped)
    scores = (queries @ keys.mT * (scoring.scale / scoring.cap)).tanh() * scoring.cap + mask
    return scores.softmax(-1, dtype=torch.float32).to(values.dtype) @ values


def attend_in_one_call(query: Tensor, key: Tensor, value: Tensor, segments: Segments, scoring: Scoring) -> Tensor:
    from torch.nn.attention import varlen

    # The kernel counts the keys before a query, and a model's window counts the query too.
    options: dict[str, Any] = {"scale": scoring.scale, "window_size": ((scoring.window or 0) - 1, 0)}
    if one_call_takes_grouped_heads():
        options["enable_gqa"] = True
    else:
        key, value = _one_head_for_each(query, key, value)
    longest = max(segments.query_lengths), max(segments.key_lengths)
    output = varlen.varlen_attn(
        query.contiguous(), key, value, segments.query_offsets, segments.key_offsets, *longest, **options
    )
    assert isinstance(output, Tensor)
    return output


def _one_head_for_each(query: Tensor, *grouped: Tensor) -> list[Tensor]:
    return [states.repeat_interleave(query.shape[1] // states.shape[1], dim=1) for states in grouped]


def one_call_takes_grouped_heads() -> bool:
    """Not in torch 2.11."""
    from torch.nn.attention import varlen

    return _takes_grouped_heads(varlen.varlen_attn)


@functools.cache
def _takes_grouped_heads(function: Callable[..., Any]) -> bool:
    return "enable_gqa" in inspect.signature(function).parameters


@functools.cache
def choose_kernel(device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, head_size: int) -> Kernel:
    """One call a layer where the device offers it and it proves right; otherwise one call a segment."""
    steer_sdpa()
    if device.type != "cuda" or dtype == torch.float32:
        return attend_by_segment
    if fault := fault_of_one_call(device, dtype, heads, key_heads, head_size):
        notice(f"Attention runs a segment at a time, which is slower: the variable-length kernel {fault}.")
        return attend_by_segment
    return attend_in_one_call


def fault_of_one_call(
    device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, head_size: int
) -> str | None:
    """Compare both kernels' outputs and gradients on a small random tree, with a window and without."""
    trunk = np.arange(150)
    tree = build_tree([trunk, np.append(trunk[:90], [-1] * 40), np.append(trunk[:7], -2), trunk[1:30]])
    segments = Segments(tree).to(device)
    generator = torch.Generator().manual_seed(0)  # its own, so that the check leaves the run's randomness alone
    shapes = [(len(tree.tokens), heads), (len(tree.keys), key_heads), (len(tree.keys), key_heads)]

    def results(kernel: Kernel) -> list[Tensor]:
        outputs = [
            kernel(states[0], states[1], states[2], segments, Scoring(head_size**-0.5, window)) for window in (None, 6)
        ]
        return [part for own in outputs for part in (own, *torch.autograd.grad(own, states, states[0].detach()))]

    # The first call may come from inside a checkpointed layer, whose hooks must not record the check's tensors.
    own_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    with torch.inference_mode(False), torch.enable_grad(), own_hooks:
        states = [
            torch.randn(*shape, head_size, generator=generator).to(device, dtype).requires_grad_() for shape in shapes
        ]
        try:
            found = results(attend_in_one_call)
        except (ImportError, TypeError, ValueError, RuntimeError) as error:
            return f"does not run here ({str(error).splitlines()[0]})"
        for one_call, by_segment in zip(found, results(attend_by_segment), strict=True):
            # Half-precision rounding stays under 1%; a wrong mask is off by tens of percent.
            if not (one_call - by_segment).float().norm() <= 0.02 * by_segment.float().norm():
                return "gives other results"
    return None
