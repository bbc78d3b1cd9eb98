"""What FSDP2 needs beyond transformers' own handling of it."""

from dataclasses import replace
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from factual_dpo.recipes.unsupported import refuse


def configure_fsdp(plugin: Any) -> None:
    if plugin.fsdp_version != 2:
        raise refuse("fsdp_version: 1", "use FSDP2, as in launch/accelerate/fsdp2.yaml")
    plugin.set_state_dict_type("FULL_STATE_DICT")  # with any other, transformers saves no model
    if plugin.mixed_precision_policy is not None:
        # Accelerate's policy would round our float32 sums of log-probs to bf16, and add up gradients in it.
        policy = replace(plugin.mixed_precision_policy, output_dtype=None, reduce_dtype=torch.float32)
        plugin.mixed_precision_policy = policy


def is_sharded(model: torch.nn.Module) -> bool:
    return isinstance(model, FSDPModule)


def reshard(model: torch.nn.Module) -> None:
    """A pass without a backward leaves some weights gathered, and a checkpoint would then load into those copies."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def gathered_adapters(model: Any) -> dict[str, torch.Tensor]:
    """The adapters' whole weights on every rank, without gathering the frozen model as transformers would."""
    reshard(model)
    return {
        name: (parameter.full_tensor() if isinstance(parameter, DTensor) else parameter).detach().cpu()
        for name, parameter in model.named_parameters()
        if parameter.requires_grad or model.peft_config.keys() & set(name.split("."))
    }
