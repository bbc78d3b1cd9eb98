"""A LoRA update added inside its own matrix product. PEFT scales it and adds it in two more passes over the output."""

from types import MethodType
from typing import Any

import torch
from peft.tuners.lora.layer import Linear as LoraLinear
from torch import Tensor


def fuse_lora_updates(model: torch.nn.Module) -> None:
    for module in model.modules():
        if type(module) is LoraLinear and module.weight.is_cpu and "forward" not in vars(module):
            module.forward = MethodType(_forward, module)


def _forward(layer: Any, inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if args or kwargs or not _is_ordinary(layer, inputs):
        return LoraLinear.forward(layer, inputs, *args, **kwargs)
    (name,) = layer.active_adapters
    rows = inputs.flatten(0, -2)  # or the output would be a view, which autograd copies when it changes in place
    narrow = layer.lora_A[name](layer.lora_dropout[name](rows))
    outputs = layer.base_layer(rows).addmm_(narrow, layer.lora_B[name].weight.T, alpha=layer.scaling[name])
    return outputs.unflatten(0, inputs.shape[:-1])


def _is_ordinary(layer: Any, inputs: Tensor) -> bool:
    """One plain, unsharded adapter, in float32 on a CPU: the case that is measured to gain."""
    names = layer.active_adapters
    if layer.disable_adapters or layer.merged or layer.lora_variant or len(names) != 1 or names[0] not in layer.lora_B:
        return False
    up = layer.lora_B[names[0]]
    return (
        inputs.is_cpu
        and up.bias is None
        and type(up.weight) is torch.nn.Parameter
        and inputs.dtype == up.weight.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
    )
