"""Options of TRL and transformers that this trainer does not honour. Each is refused by name, never ignored."""

import dataclasses
import os
from typing import Any

from trl import DPOConfig

from factual_dpo.errors import UserError

_OTHER_LOSS = "it belongs to a loss other than F-DPO's"
_FIXED_REFERENCE = "the reference is the starting model, computed once"
_NO_CAST = "it would round the weights being trained"

# Each of these must keep its default.
REFUSED = {
    "ld_alpha": _OTHER_LOSS,
    "f_divergence_type": _OTHER_LOSS,
    "f_alpha_divergence_coef": _OTHER_LOSS,
    "label_smoothing": _OTHER_LOSS,
    "label_smoothing_factor": _OTHER_LOSS,
    "use_weighting": _OTHER_LOSS,
    "discopop_tau": _OTHER_LOSS,
    "sync_ref_model": _FIXED_REFERENCE,
    "ref_model_mixup_alpha": _FIXED_REFERENCE,
    "ref_model_sync_steps": _FIXED_REFERENCE,
    "truncation_mode": "`keep_end` cuts a pair's prompt in two different places",
    "neftune_noise_alpha": "its noise depends on how a batch is padded",
    "deepspeed": "DeepSpeed is not tested; use DDP or FSDP2 (launch/accelerate/)",
    "parallelism_config": "only data parallelism is tested; use DDP or FSDP2 (launch/accelerate/)",
    "auto_find_batch_size": "memory is set by `max_tokens_per_pack`",
    "dataloader_drop_last": "a short last step is weighted exactly, so none is dropped",
    "enable_jit_checkpoint": "its ranks need not agree on the step; `factual-dpo train` saves on SIGTERM by itself",
    "bf16_full_eval": _NO_CAST,
    "fp16_full_eval": _NO_CAST,
    "torch_compile": "a whole model would compile anew for every prefix tree",
    "torch_compile_backend": "a whole model would compile anew for every prefix tree",
    "torch_compile_mode": "a whole model would compile anew for every prefix tree",
    "use_liger_kernel": "Liger's kernels are not tested on the prefix tree",
}


def refuse(key: str, reason: str) -> UserError:
    return UserError(f"`{key}` is not supported: {reason}.")


def loss_types(args: Any) -> list[str]:
    return [args.loss_type] if isinstance(args.loss_type, str) else list(args.loss_type)


def refuse_unsupported(args: Any) -> None:
    for field in dataclasses.fields(DPOConfig):
        if field.name in REFUSED and getattr(args, field.name) != field.default:
            raise refuse(f"{field.name}: {getattr(args, field.name)}", REFUSED[field.name])
    if os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true":
        raise refuse("deepspeed", REFUSED["deepspeed"])
    losses = loss_types(args)
    if set(losses) - {"sft"} != {"sigmoid"}:
        raise refuse(f"loss_type: {', '.join(losses)}", "use `sigmoid`, alone or with `sft`")
    if args.router_aux_loss_coef:
        raise refuse("router_aux_loss_coef", _OTHER_LOSS)
    if args.train_sampling_strategy not in ("random", "sequential"):
        raise refuse(f"train_sampling_strategy: {args.train_sampling_strategy}", "packs have no padding to save")
    if args.hub_strategy in ("checkpoint", "all_checkpoints"):
        raise refuse(f"hub_strategy: {args.hub_strategy}", "use `every_save` or `end`")
    if args.optim in ("lomo", "adalomo"):
        raise refuse(f"optim: {args.optim}", "it cannot add up the gradients of a step's packs")


def refuse_unsupported_set_up(args: Any, peft_config: Any) -> None:
    """What shows only once the arguments are resolved, or beside them."""
    accelerator = args.accelerator_config
    if accelerator.split_batches or "num_steps" in (accelerator.gradient_accumulation_kwargs or {}):
        raise refuse("accelerator_config", "set the batch with `pairs_per_step`, not `split_batches` or `num_steps`")
    start = getattr(peft_config, "init_lora_weights", True)
    if isinstance(start, str) and start not in ("gaussian", "orthogonal", "eva"):
        raise refuse(f"init_lora_weights: {start}", "it changes the base weights, which are the reference")
