"""The arguments and the model as the trainer needs them, around TRL's own set-up."""

import copy
import logging
import math
import warnings
from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from accelerate.utils import broadcast_object_list, gather_object
from trl import DPOTrainer

from factual_dpo.console import notice
from factual_dpo.errors import require_extra
from factual_dpo.logprobs import kernels
from factual_dpo.logprobs.families import causal_lm_of, reason_against_tree
from factual_dpo.logprobs.forward import enable_tree, fault_of_tree
from factual_dpo.logprobs.fusion import faults_of, fuse_layers, is_fused
from factual_dpo.logprobs.packer import Packer
from factual_dpo.recipes.recipe import LossKeys
from factual_dpo.recipes.trainer_config import FactualDPOConfig
from factual_dpo.training.machine import device_capacity
from factual_dpo.training.memory import Copies, Workload, pack_shape
from factual_dpo.training.sharding import is_sharded, reshard
from factual_dpo.training.steps import GroupTable


def pairs_per_step(args: FactualDPOConfig) -> int:
    return args.pairs_per_step or args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size


def resolved_arguments(given: FactualDPOConfig, *, model_by_name: bool) -> FactualDPOConfig:
    """A copy, so that the caller's config can go on to serve another trainer."""
    args = copy.copy(given)
    args.pairs_per_step = pairs_per_step(given)
    args.gradient_accumulation_steps = 1  # one item of our loader is a whole step
    if args.ddp_broadcast_buffers is None:
        args.ddp_broadcast_buffers = False  # a collective in every forward pass, for buffers that never change
        # torch has renamed the option, and transformers offers only the old name.
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated", FutureWarning)
    # transformers would compile or patch the whole model. `choose_kernels` reads the given ones.
    args.torch_compile, args.torch_compile_backend, args.use_liger_kernel = False, None, False
    if model_by_name and args.world_size > 1:
        # Under FSDP, TRL would leave it at "auto" and spread each rank's model over all GPUs.
        args.model_init_kwargs = {"device_map": None, **(args.model_init_kwargs or {})}
    return args


@contextmanager
def steering_trl(args: FactualDPOConfig) -> Iterator[None]:
    """While TRL sets up, hide `bf16`, for which it rounds QLoRA's adapters, and keep it from making a reference.

    For a full fine-tune it would load a second model, or hash all weights, and under FSDP both.
    """
    asked = args.bf16, args.precompute_ref_log_probs
    args.bf16, args.precompute_ref_log_probs = False, False
    log = logging.getLogger(DPOTrainer.__module__)

    def is_true(record: logging.LogRecord) -> bool:
        return "`model_init_kwargs` will be ignored" not in record.getMessage()  # `with_model_loaded` sees to them

    log.addFilter(is_true)
    try:
        with patch(f"{DPOTrainer.__module__}.create_model_from_path", return_value=None):
            yield
    finally:
        log.removeFilter(is_true)
        args.bf16, args.precompute_ref_log_probs = asked


def train_in_float32(model: torch.nn.Module) -> None:
    """In bf16, a step of 1.8e-6 is less than the gap between most weights and their neighbours."""
    for parameter in model.parameters():
        if parameter.requires_grad and parameter.dtype in (torch.bfloat16, torch.float16):
            parameter.data = parameter.data.float()


def choose_packer(model: Any, args: FactualDPOConfig, *, training: bool) -> Packer:
    longest = args.max_length or math.inf
    reason = reason_against_tree(model, training=training, longest=longest) if args.packing else "`packing` is false"
    if reason is None:
        enable_tree(model)
        # Until FSDP has placed a model, only rank 0 may have its weights. After that, every rank must take part.
        fault = fault_of_tree(model) if args.process_index == 0 or is_sharded(model) else None
        reshard(model)
        reason = broadcast_object_list([fault])[0]
    if reason and training and args.process_index == 0:
        notice(f"Taking the plain, padded path: {reason}.")
    return Packer(reason is None, args.max_tokens_per_pack, args.device, args.process_index, args.world_size)


def choose_kernels(model: Any, given: FactualDPOConfig, packer: Packer) -> str | None:
    """Fuse the model's layers by the kernels that prove right on this device, and return the name of their library."""
    is_asked, is_main = given.use_liger_kernel or given.torch_compile, given.process_index == 0
    if not kernels.is_wanted(vars(given), on_gpu=given.device.type == "cuda"):
        return None
    if not packer.packed:
        if is_asked and is_main:
            notice("The plain path takes no fused kernels.")
        return None
    chosen = _liger(given) if given.use_liger_kernel else kernels.compiled(given.torch_compile_backend or "inductor")
    dtype = torch.bfloat16 if given.bf16 else torch.float16 if given.fp16 else model.dtype
    faults = dict(ChainMap(*gather_object([faults_of(model, chosen, given.device, dtype)])))
    for name, fault in faults.items() if is_main else ():
        notice(f"`{name}` is not fused, which is slower: the kernel of {chosen.name} {fault}.")
    fuse_layers(model, chosen.without(faults))
    return chosen.name if is_fused(model) else None


def _liger(given: FactualDPOConfig) -> kernels.Kernels:
    require_extra("liger_kernel", "liger")
    return kernels.liger().without([name for name, is_on in (given.liger_kernel_config or {}).items() if not is_on])


def fits_without_checkpointing(model: Any, table: GroupTable, packer: Packer, args: Any, *, sharded: bool) -> bool:
    config = causal_lm_of(model).config.get_text_config()
    if not all(hasattr(config, key) for key in ("hidden_size", "num_attention_heads", "num_hidden_layers")):
        return False  # the estimate knows only transformers' usual shape
    parameters = list(model.parameters())
    workload = Workload(
        config,
        frozen_bytes=sum(parameter.nbytes for parameter in parameters if not parameter.requires_grad),
        trainable_parameters=sum(parameter.numel() for parameter in parameters if parameter.requires_grad),
        pack=pack_shape(table, LossKeys.of(args), packer.max_tokens, args.pairs_per_step),
        value_bytes=2 if args.bf16 or args.fp16 else model.dtype.itemsize,
        packed=packer.packed,
        shards=packer.ranks if sharded else 1,
        device_type=packer.device.type,
        copies=Copies.of(model, half=model.dtype.itemsize == 2, mixed=bool(args.bf16 or args.fp16)),
        fused=is_fused(model),
    )
    sharing = packer.ranks if packer.device.type == "cpu" else 1
    return workload.fits(device_capacity(packer.device) / sharing, checkpointing=False)
