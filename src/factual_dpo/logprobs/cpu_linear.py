"""Float32 matrix products through oneDNN on AMD processors, where torch's default, MKL, runs at half its speed."""

import functools
import os
import platform
from types import MethodType
from typing import Any

import torch
from torch import Tensor


def processor_name() -> str:
    capabilities = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    return capabilities.get("cpu_name") or platform.machine()


@functools.cache
def onednn_is_faster() -> bool:
    """Decided by the processor's name and not by a timing, so that a machine always rounds the same way."""
    if os.environ.get("FACTUAL_DPO_ONEDNN") == "0" or not torch.backends.mkldnn.is_available():
        return False
    return "AMD" in processor_name() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if torch.is_grad_enabled():
        return _OneDnnLinear.apply(inputs, weight, bias)
    return _product(inputs, weight, bias)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, by the faster library."""
    suits_onednn = (
        inputs.is_cpu
        and inputs.dtype == weight.dtype == torch.float32
        and inputs.numel() > 0
        and not torch.is_autocast_enabled("cpu")
        and onednn_is_faster()
    )
    return onednn_linear(inputs, weight, bias) if suits_onednn else torch.nn.functional.linear(inputs, weight, bias)


def use_fast_linears(model: torch.nn.Module) -> None:
    if not onednn_is_faster():
        return
    for module in model.modules():
        if type(module) is torch.nn.Linear and module.weight.is_cpu and "forward" not in vars(module):
            module.forward = MethodType(_forward, module)  # type: ignore[method-assign]


def _forward(module: torch.nn.Linear, inputs: Tensor) -> Tensor:
    return linear(inputs, module.weight, module.bias)


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        return _product(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        (gradient,) = gradients
        rows = gradient.reshape(-1, gradient.shape[-1])
        for_inputs, for_weight, for_bias = ctx.needs_input_grad
        return (
            _product(gradient, weight.T) if for_inputs else None,
            rows.T @ inputs.reshape(-1, inputs.shape[-1]) if for_weight else None,
            rows.sum(0) if for_bias else None,
        )
