"""Put fused kernels into a model's layers, for its passes on the tree, and compare each with the layer's own code."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor

from factual_dpo.logprobs.families import causal_lm_of, family_of
from factual_dpo.logprobs.kernels import Kernels

_GATES = {"silu": "swiglu", "gelu_pytorch_tanh": "geglu"}
_ROTATE = "apply_rotary_pos_emb"
_PROBE_TOKENS = 37
_ROUNDING = {"float32": 1e-4, "reduced": 0.02}  # of a result's norm. A wrong kernel is off by tens of percent

Trial = tuple[Callable[..., Any], Callable[..., Any], list[Tensor]]  # the kernel, the layer's own code, their inputs


@dataclass
class _Fusion:
    """All layers of a model share one."""

    kernels: Kernels
    norm_offset: float
    gate: str | None
    is_on_tree: bool = False


def fuse_layers(model: Any, kernels: Kernels) -> None:
    """For a model whose tree is enabled. A second call only changes the kernels."""
    layers, fusion = _layers(model), _fusion_for(model, kernels)
    for layer in layers:
        if not hasattr(layer, "fusion"):
            layer.register_forward_pre_hook(_note_path, with_kwargs=True)
        layer.fusion = fusion
        parts: list[tuple[Any, Callable[..., Any]]] = [(norm, _norm_forward) for norm in _norms(layer)]
        parts += [(layer.self_attn, _attention_forward)] + [(layer.mlp, _mlp_forward)] * bool(fusion.gate)
        for part, forward in parts:
            part.fusion, part.forward = fusion, MethodType(forward, part)


def is_fused(model: Any) -> bool:
    """Whether its norms are, which decides most of what a layer keeps for the backward pass."""
    fusion = family_of(model) and getattr(_layers(model)[0], "fusion", None)
    return bool(fusion and fusion.kernels.rms_norm)


def faults_of(model: Any, kernels: Kernels, device: torch.device, dtype: torch.dtype) -> dict[str, str]:
    """For each kernel that fails, how. It needs only the layers' shapes, so the weights may be anywhere."""
    faults = {}
    with torch.inference_mode(False), torch.enable_grad():
        for name, (kernel, plain, inputs) in _trials(model, kernels, device, dtype):
            try:
                found = _results(kernel, inputs)
            except Exception as error:  # compilers and Triton each have kinds of their own
                faults[name] = f"does not run here ({str(error).strip().partition(chr(10))[0][:200]})"
                continue
            tolerance = _ROUNDING["float32" if dtype == torch.float32 else "reduced"]
            pairs = zip(found, _results(plain, inputs), strict=True)
            if not all((ours - own).norm() <= tolerance * own.norm() for ours, own in pairs):
                faults[name] = "gives other results than the model's own code"
    return faults


def _trials(model: Any, kernels: Kernels, device: torch.device, dtype: torch.dtype) -> Iterator[tuple[str, Trial]]:
    layer, fusion = _layers(model)[0], _fusion_for(model, kernels)
    config, generator = layer.self_attn.config, torch.Generator().manual_seed(0)  # leaves the run's randomness alone

    def random(*shape: int) -> Tensor:
        return torch.randn(*shape, generator=generator).to(device, dtype)

    for norm in {len(it.weight): it for it in _norms(layer)}.values() if kernels.rms_norm else ():
        own = type(norm)(width := len(norm.weight), eps=_eps(norm)).to(device, dtype).requires_grad_(False)
        own.weight.copy_(random(width))
        stand_in = partial(_fused_norm, own, fusion)
        yield "rms_norm", (stand_in, own, [random(1, _PROBE_TOKENS, width)])
    if fusion.gate and (gate := getattr(kernels, fusion.gate)):
        inputs = [random(1, _PROBE_TOKENS, config.intermediate_size) for _ in range(2)]
        yield fusion.gate, (gate, lambda gate, up: layer.mlp.act_fn(gate) * up, inputs)
    if rope := kernels.rope:
        size, heads = layer.self_attn.head_dim, (config.num_attention_heads, config.num_key_value_heads)
        rotated = int(size * config.rope_parameters.get("partial_rotary_factor", 1))
        angles = random(1, _PROBE_TOKENS, rotated // 2).repeat(1, 1, 2)
        inputs = [random(1, _PROBE_TOKENS, count, size).transpose(1, 2) for count in heads]
        both = rope, inspect.unwrap(type(layer.self_attn).forward).__globals__[_ROTATE]
        fused, plain = (lambda query, key, it=it: it(query, key, angles.cos(), angles.sin()) for it in both)
        yield "rope", (fused, plain, inputs)


def _results(function: Callable[..., Any], inputs: list[Tensor]) -> list[Tensor]:
    """Outputs and gradients. Some kernels write over what they are given."""
    leaves = [states.detach().requires_grad_() for states in inputs]
    outputs = function(*(states.clone() for states in leaves))
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    kept = [output.detach().float().clone() for output in outputs]
    slopes = [states.flip(-1).to(output.dtype) for states, output in zip(inputs, outputs, strict=False)]
    return kept + [gradient.float() for gradient in torch.autograd.grad(outputs, leaves, slopes)]


def _layers(model: Any) -> list[Any]:
    family = family_of(model)
    assert family
    return family.layers_of(causal_lm_of(model))


def _fusion_for(model: Any, kernels: Kernels) -> _Fusion:
    family, mlp = family_of(model), _layers(model)[0].mlp
    assert family
    is_gated = hasattr(mlp, "gate_proj")  # Phi has one matrix for both halves, and a mixture has experts
    activation = is_gated and (getattr(mlp.config, "hidden_activation", None) or mlp.config.hidden_act)
    return _Fusion(kernels, family.norm_offset, _GATES.get(str(activation)))


def _norms(layer: Any) -> list[Any]:
    return [module for module in layer.modules() if type(module).__name__.endswith("RMSNorm")]


def _eps(norm: Any) -> float:
    return float(norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps)


def _note_path(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    # A hook, not a context around the call: a checkpointed layer runs again during the backward pass.
    layer.fusion.is_on_tree = "segments" in kwargs


def _fused_norm(norm: Any, fusion: _Fusion, states: Tensor) -> Tensor:
    assert fusion.kernels.rms_norm
    return fusion.kernels.rms_norm(states, norm.weight, _eps(norm), fusion.norm_offset)


def _norm_forward(norm: Any, states: Tensor) -> Any:
    if norm.fusion.is_on_tree and norm.fusion.kernels.rms_norm:
        return _fused_norm(norm, norm.fusion, states)
    return type(norm).forward(norm, states)


def _mlp_forward(mlp: Any, states: Tensor) -> Any:
    if gate := mlp.fusion.is_on_tree and getattr(mlp.fusion.kernels, mlp.fusion.gate):
        return mlp.down_proj(gate(mlp.gate_proj(states), mlp.up_proj(states)))
    return type(mlp).forward(mlp, states)


def _attention_forward(attention: Any, *args: Any, **kwargs: Any) -> Any:
    rope = attention.fusion.is_on_tree and attention.fusion.kernels.rope
    own = type(attention).forward
    return (_rotating_by(own, rope) if rope else own)(attention, *args, **kwargs)


@cache
def _rotating_by(forward: Any, rope: Callable[..., Any]) -> Callable[..., Any]:
    """The class's own code with another rotation. To patch its module would change every model in the process."""
    own = inspect.unwrap(forward)
    return FunctionType(
        own.__code__, own.__globals__ | {_ROTATE: rope}, own.__name__, own.__defaults__, own.__closure__
    )
