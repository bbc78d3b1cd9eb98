"""A layer's elementwise work as fused kernels: by `torch.compile`, by Liger, or torch's own for decoding.

They take tensors and no modules, so adapters, 4-bit weights, FSDP's hooks and checkpointing all stay outside them.
"""

from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_MOST_GRAPHS = 64  # of one function: for each width, precision and need of gradients, but not for each pack


class Kernels(NamedTuple):
    """The parts have the names of `liger_kernel_config`. Where one is None, the model's own code runs."""

    name: str
    rms_norm: Callable[[Tensor, Tensor, float, float], Tensor] | None = None  # states, weight, ε, the weight's offset
    swiglu: Callable[[Tensor, Tensor], Tensor] | None = None
    geglu: Callable[[Tensor, Tensor], Tensor] | None = None
    rope: Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]] | None = None

    def without(self, parts: Collection[str]) -> "Kernels":
        return Kernels(self.name, *(None if part in parts else getattr(self, part) for part in self._fields[1:]))


def is_wanted(keys: Mapping[str, Any], *, on_gpu: bool) -> bool:
    """Whether a run with these keys fuses its layers. Unset, `torch_compile` follows the device."""
    return bool(keys["use_liger_kernel"] or (on_gpu if keys["torch_compile"] is None else keys["torch_compile"]))


@cache
def compiled(backend: Any = "inductor") -> Kernels:
    config = torch._dynamo.config
    config.recompile_limit = max(config.recompile_limit, _MOST_GRAPHS)

    def for_any_pack(function: Callable[..., Any]) -> Callable[..., Any]:
        # `dynamic=True` would also free the widths, and take a pack of 4,096 tokens for one with a width of 4,096.
        graph = torch.compile(function, backend=backend, dynamic=False, fullgraph=True)

        def run(*inputs: Any) -> Any:
            for states in filter(torch.is_tensor, inputs):
                torch._dynamo.maybe_mark_dynamic(states, list(range(1, states.ndim - 1)))
            return graph(*inputs)

        return run

    parts: list[Any] = [_rms_norm, _swiglu, _geglu, _rope]
    return Kernels("torch.compile", *map(for_any_pack, parts))


def liger() -> Kernels:
    from liger_kernel.transformers.functional import liger_geglu, liger_rms_norm, liger_rope, liger_swiglu

    def rms_norm(states: Tensor, weight: Tensor, eps: float, offset: float) -> Any:
        # Not in place: in some families the residual stream needs the same gradient.
        return liger_rms_norm(states, weight, eps, offset, "gemma" if offset else "llama", in_place=False)

    return Kernels("Liger", rms_norm, liger_swiglu, liger_geglu, liger_rope)


def native() -> Kernels:
    """It needs no compiling, and norms are most of a decoding step's operations."""

    def rms_norm(states: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
        if offset:  # added in float32, or it would round the weight away
            return functional.rms_norm(states.float(), weight.shape, offset + weight.float(), eps).to(states.dtype)
        return functional.rms_norm(states, weight.shape, weight, eps)

    return Kernels("torch", rms_norm)


def _rms_norm(states: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    wide = states.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * (offset + weight.float())).to(states.dtype)


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


def _geglu(gate: Tensor, up: Tensor) -> Tensor:
    return functional.gelu(gate, approximate="tanh") * up


def _rope(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    def rotated(states: Tensor) -> Tensor:
        width = cos.shape[-1]  # Phi rotates only a part of each head
        first, second = states[..., :width].chunk(2, -1)
        turned = states[..., :width] * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]
        return (turned if width == states.shape[-1] else torch.cat([turned, states[..., width:]], -1)).to(states.dtype)

    return rotated(query), rotated(key)
