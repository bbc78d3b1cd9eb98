"""A LoRA update added inside its own matrix product. PEFT scales it and adds it in two more passes over the output."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor

_ORDINARY = {("peft.tuners.lora.layer", "Linear"), ("peft.tuners.lora.bnb", "Linear4bit")}


def fuse_lora_updates(model: torch.nn.Module) -> None:
    for module in model.modules():
        if (type(module).__module__, type(module).__name__) in _ORDINARY and "forward" not in vars(module):
            module.forward = MethodType(_forward, module)


def narrow_adapters(model: Any) -> None:
    """For inference on a bf16 base: the precision that they trained in under autocast, with no cast in each step."""
    for name, weight in model.named_parameters():
        if model.dtype == torch.bfloat16 and (".lora_A." in name or ".lora_B." in name):
            weight.data = weight.data.to(model.dtype)


def _forward(layer: Any, inputs: Tensor, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs or not _is_ordinary(layer, inputs):
        return type(layer).forward(layer, inputs, *args, **kwargs)
    (name,) = layer.active_adapters
    rows = inputs.flatten(0, -2)  # or the output would be a view, which autograd copies when it changes in place
    narrow, outputs = layer.lora_A[name](layer.lora_dropout[name](rows)), layer.base_layer(rows)
    outputs = outputs.clone() if outputs._base is not None else outputs  # a 4-bit product may be one all the same
    up = layer.lora_B[name].weight.T
    outputs.addmm_(narrow.to(outputs.dtype), up.to(outputs.dtype), alpha=layer.scaling[name])
    return outputs.unflatten(0, inputs.shape[:-1])


def _is_ordinary(layer: Any, inputs: Tensor) -> bool:
    """One plain, unsharded adapter, which computes in the precision of its base."""
    names = layer.active_adapters
    if layer.disable_adapters or layer.merged or layer.lora_variant or len(names) != 1 or names[0] not in layer.lora_B:
        return False
    up = layer.lora_B[names[0]]
    is_one_precision = inputs.dtype == up.weight.dtype or torch.is_autocast_enabled(inputs.device.type)
    return up.bias is None and type(up.weight) is torch.nn.Parameter and is_one_precision
