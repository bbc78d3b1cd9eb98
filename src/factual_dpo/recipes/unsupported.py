"""Options of TRL and transformers that this trainer does not honour. Each is refused by name, never ignored."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from factual_dpo.errors import UserError, refuse_faults

_FIXED_REFERENCE = "the reference is the starting model, computed once"
_NO_CAST = "it would round the weights being trained"

# Each of these must keep its default.
REFUSED = {
    "label_smoothing_factor": "it is for the cross-entropy of transformers' trainer; DPO's is `label_smoothing`",
    "use_weighting": "its weights are not computed on the prefix tree",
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
    "torch_compile_mode": "each compiled kernel serves all layers and packs, which CUDA graphs cannot",
}

# Methods of TRL's and transformers' trainers, present and removed, that our loop never calls; by what to do instead.
NEVER_CALLED = {
    "Write the loss as a function of `factual_dpo.Compared`, and set `loss_type=['package.module:function']`": (
        "compute_loss _compute_loss compute_loss_func _compute_loss_liger dpo_loss concatenated_forward "
        "get_batch_loss_metrics get_batch_logps"
    ),
    "Set `bf16` or `fp16`, or wrap `training_step`": "compute_loss_context_manager autocast_smart_context_manager",
    "Override `evaluate`, or add a callback": "prediction_step get_test_dataloader generate_from_model_and_ref",
    "Pass the reference as `ref_model`": (
        "compute_ref_log_probs compute_reference_log_probs _precompute_ref_logps null_ref_context"
    ),
    "Change the rows or the chat template before you make the trainer": (
        "_set_signature_columns_if_needed _remove_unused_columns _get_collator_with_removed_columns _prepare_input "
        "_prepare_inputs tokenize_row process_row concatenated_inputs"
    ),
    "Order the rows yourself, and set `train_sampling_strategy='sequential'`": (
        "_get_dataloader _get_train_sampler _get_eval_sampler"
    ),
    "Override `create_optimizer` and `create_scheduler`, or pass `optimizers`": "create_optimizer_and_scheduler",
    "Use DDP or FSDP2": (
        "_prepare_context_parallel_inputs _sync_replicated_trainable_parameters get_cp_size get_tp_size"
    ),
    "Set `max_tokens_per_pack`": "_update_auto_batch_size",
}

# Keys of earlier releases of TRL and transformers that have only changed their name.
RENAMED_KEYS = {
    "torch_dtype": "dtype",
    "warmup_ratio": "warmup_steps",
    "evaluation_strategy": "eval_strategy",
    "no_cuda": "use_cpu",
}
# Keys that other recipes have and ours do not.
FOREIGN_KEYS = {
    "hub_token": "Log in with `hf auth login` or set $HF_TOKEN, so that no file holds a token.",
    "env": "Export those variables in your shell, so that no file holds a token.",
    "group_by_length": "Remove it: packs have no padding to save.",
    "dataset_mixer": "List the sources under `dataset_name`.",
    "datasets": "List the sources under `dataset_name`.",
    "dataset_splits": "Name the split to train on with `dataset_train_split`; validation and test are found or made.",
    "dataset_test_split": "Training is evaluated on the `validation` split, which is made if the data has none.",
    "dataset_streaming": "Streams are not supported.",
    "max_prompt_length": "Use `max_length`, for prompt and answer together.",
    "max_completion_length": "Use `max_length`, for prompt and answer together.",
    "rpo_alpha": "Use `loss_type: [sigmoid, sft]`, with this number as the second of `loss_weights`.",
}


def not_supported(key: str, reason: str) -> str:
    return f"`{key}` is not supported: {reason}."


def refuse(key: str, reason: str) -> UserError:
    return UserError(not_supported(key, reason))


def unsupported_values(values: Mapping[str, Any], defaults: Mapping[str, Any]) -> Iterator[str]:
    for key, reason in REFUSED.items():
        if values[key] != defaults[key]:
            yield not_supported(f"{key}: {values[key]}", reason)
    if os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true":
        yield not_supported("deepspeed", REFUSED["deepspeed"])
    if values["router_aux_loss_coef"]:
        yield not_supported("router_aux_loss_coef", "the router's loss is no sum over packs")
    if (sampling := values["train_sampling_strategy"]) not in ("random", "sequential"):
        yield not_supported(f"train_sampling_strategy: {sampling}", "packs have no padding to save")
    if values["hub_strategy"] in ("checkpoint", "all_checkpoints"):
        yield not_supported(f"hub_strategy: {values['hub_strategy']}", "use `every_save` or `end`")
    if values["optim"] in ("lomo", "adalomo"):
        yield not_supported(f"optim: {values['optim']}", "it cannot add up the gradients of a step's packs")


def refuse_overrides(defined: Mapping[str, Any], owner: str) -> None:
    refuse_faults(
        f"{owner} sets `{name}`, which this trainer never calls, so it would change nothing. {instead}."
        for instead, names in NEVER_CALLED.items()
        for name in names.split()
        if defined.get(name) is not None
    )


def refuse_unsupported_set_up(args: Any, peft_config: Any) -> None:
    """What shows only once the arguments are resolved, or beside them."""
    accelerator = args.accelerator_config
    if accelerator.split_batches or "num_steps" in (accelerator.gradient_accumulation_kwargs or {}):
        raise refuse("accelerator_config", "set the batch with `pairs_per_step`, not `split_batches` or `num_steps`")
    start = getattr(peft_config, "init_lora_weights", True)
    if isinstance(start, str) and start not in ("gaussian", "orthogonal", "eva"):
        raise refuse(f"init_lora_weights: {start}", "it changes the base weights, which are the reference")
