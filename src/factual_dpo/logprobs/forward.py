"""Run a pack through a transformers model. The model's ordinary calls, `generate` included, are left as they were."""

import copy
import functools
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers import AttentionInterface

from factual_dpo.logprobs.attention import tree_attention
from factual_dpo.logprobs.cpu_linear import use_fast_linears
from factual_dpo.logprobs.head import scores_from_hidden, scores_from_logits
from factual_dpo.logprobs.lora import fuse_lora_updates
from factual_dpo.logprobs.pack import Pack, Targets

TESTED_MODELS = ("LlamaForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")
# The other kinds of rotation depend on the batch's longest sequence.
_TESTED_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_ATTENTION_NAME = "factual_dpo_tree"

AttentionInterface.register(_ATTENTION_NAME, tree_attention)


def causal_lm_of(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def reason_against_tree(model: Any, *, training: bool) -> str | None:
    """Why this model must take the plain path, if it must."""
    lm = causal_lm_of(model)
    config = lm.config
    architecture = next(kind for kind in type(lm).__mro__ if not kind.__name__.startswith("FSDP"))
    if architecture.__name__ not in TESTED_MODELS or not architecture.__module__.startswith("transformers.models."):
        return f"{architecture.__name__} is not tested on the prefix tree"
    if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        return "the model has sliding windows"
    if (rope_type := config.rope_parameters["rope_type"]) not in _TESTED_ROPE_TYPES:
        return f"{rope_type} RoPE is not tested on the prefix tree"
    dropouts = [config.attention_dropout, *(m.p for m in model.modules() if isinstance(m, torch.nn.Dropout))]
    if training and any(dropouts):
        return "dropout is active, and a shared prefix would share its mask"
    if not isinstance(lm.lm_head, torch.nn.Linear) or not type(lm.lm_head).__module__.startswith("torch."):
        return "the LM head is wrapped or quantised"
    if len(set(getattr(lm, "hf_device_map", {}).values())) > 1:
        return "the model is split over devices"
    for adapter in getattr(model, "peft_config", {}).values():
        if adapter.peft_type != "LORA" or adapter.alora_invocation_tokens:
            return "only ordinary LoRA adapters are tested on the prefix tree"
    return None


def enable_tree(model: Any) -> None:
    """Teach a model to take a prefix tree. Call it before the model is wrapped for several devices."""
    lm = causal_lm_of(model)
    use_fast_linears(model)  # both again, for adapters loaded since
    fuse_lora_updates(model)
    if hasattr(lm, "forward_without_tree"):
        return
    lm.forward_without_tree = lm.forward
    lm.forward = MethodType(functools.wraps(type(lm).forward)(lambda *args, **kwargs: _forward(*args, **kwargs)), lm)
    lm.lm_head.forward_without_targets = lm.lm_head.forward
    lm.lm_head.forward = MethodType(_head_forward, lm.lm_head)
    tree_config = copy.copy(lm.config)
    tree_config._attn_implementation = _ATTENTION_NAME
    for layer in lm.model.layers:
        layer.self_attn.configs = (lm.config, tree_config)
        layer.self_attn.register_forward_pre_hook(_choose_attention, with_kwargs=True)


def run_pack(model: Module, pack: Pack) -> Tensor:
    """One call of `model`, which may be wrapped by PEFT, DDP or FSDP: reaching past those skips their hooks."""
    if pack.segments is not None:
        return model(input_ids=pack.input_ids, pack=pack)
    logits = model(input_ids=pack.input_ids, attention_mask=pack.attention_mask, use_cache=False).logits
    logits = logits[:, -pack.input_ids.shape[1] :]  # prompt tuning puts virtual tokens first
    return scores_from_logits(logits.flatten(0, 1)[pack.targets.places], pack.targets)


def _forward(lm: Any, *args: Any, pack: Pack | None = None, **kwargs: Any) -> Any:
    if pack is None:
        return lm.forward_without_tree(*args, **kwargs)
    hidden = lm.model(
        input_ids=pack.input_ids,
        position_ids=pack.position_ids,
        # A four-dimensional mask counts as ready-made, so transformers builds no tokens × tokens one.
        attention_mask=pack.input_ids.new_empty(1, 1, 0, 0),
        use_cache=False,
        segments=pack.segments,
    ).last_hidden_state
    # The head is called as a module, because FSDP gathers its weight in the module's hooks.
    return lm.lm_head(hidden.squeeze(0).index_select(0, pack.targets.places), targets=pack.targets)


def _head_forward(head: Any, hidden: Tensor, targets: Targets | None = None) -> Any:
    if targets is None:
        return head.forward_without_targets(hidden)
    return scores_from_hidden(hidden, head.weight, head.bias, targets)


def _choose_attention(attention: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    # A hook, not a context around the call: a checkpointed layer runs again during the backward pass.
    ordinary, for_tree = attention.configs
    attention.config = for_tree if "segments" in kwargs else ordinary
