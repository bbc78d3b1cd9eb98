"""What FSDP2 needs beyond transformers' own handling of it."""

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from factual_dpo.bundled import bundled
from factual_dpo.console import notice
from factual_dpo.recipes.unsupported import refuse

# With the shipped file's own path, so that the advice works in any folder.
DDP_LAUNCH, FSDP_LAUNCH = (
    f"`accelerate launch --config_file {shlex.quote(str(bundled(f'launch/accelerate/{name}.yaml')))}`"
    for name in ("ddp", "fsdp2")
)
_LAUNCHERS_SWITCH = "ACCELERATE_USE_FSDP"


def has_4bit_weights(model: Any) -> bool:
    return isinstance(model, torch.nn.Module) and any(type(p).__name__ == "Params4bit" for p in model.parameters())


@contextmanager
def ddp_in_place_of_fsdp(args: Any) -> Iterator[None]:
    """For 4-bit weights. FSDP2 shards them only if they are stored as floats, and on CUDA its copy then rewrites every
    packed word that spells NaN. Stored as bytes they stay whole on each rank, which DDP does with less traffic."""
    launched = os.environ.get(_LAUNCHERS_SWITCH, "false")
    if (args.fsdp or launched.lower() == "true") and args.process_index == 0:
        notice("4-bit weights cannot be sharded, so this run takes DDP in place of FSDP2: each GPU holds the model.")
    args.fsdp = args.fsdp_plugin_args = None
    os.environ[_LAUNCHERS_SWITCH] = "false"
    try:
        yield
    finally:
        os.environ[_LAUNCHERS_SWITCH] = launched


def configure_fsdp(plugin: Any) -> None:
    if plugin.fsdp_version != 2:
        raise refuse("fsdp_version: 1", f"use FSDP2, as {FSDP_LAUNCH} does")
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


def whole(parameter: torch.Tensor) -> torch.Tensor:
    """On the CPU, gathered from all ranks if it is sharded."""
    return (parameter.full_tensor() if isinstance(parameter, DTensor) else parameter).detach().cpu()


def gathered_adapters(model: Any) -> dict[str, torch.Tensor]:
    """The adapters' whole weights on every rank, without gathering the frozen model as transformers would."""
    reshard(model)
    return {
        name: whole(parameter)
        for name, parameter in model.named_parameters()
        if parameter.requires_grad or model.peft_config.keys() & set(name.split("."))
    }
