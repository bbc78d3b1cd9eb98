"""Run a pack through a transformers model. The model's ordinary calls, `generate` included, give what they gave."""

import copy
import functools
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers import AttentionInterface, PreTrainedModel

from factual_dpo.console import notice
from factual_dpo.logprobs.attention import NotOnTheTree, tree_attention
from factual_dpo.logprobs.cpu_linear import use_fast_linears
from factual_dpo.logprobs.families import causal_lm_of, family_of, reason_against_tree
from factual_dpo.logprobs.fusion import faults_of, fuse_layers, is_fused
from factual_dpo.logprobs.head import LOGP, scores_from_hidden, scores_from_logits
from factual_dpo.logprobs.kernels import native
from factual_dpo.logprobs.lora import fuse_lora_updates, narrow_adapters
from factual_dpo.logprobs.pack import Pack, Targets
from factual_dpo.logprobs.tree import ScoredSequence

_ATTENTION_NAME = "factual_dpo_tree"
_TRUNK = [11, 23, 5, 31, 17, 8]
_PROBES = [  # two branches, and one that shares nothing
    ScoredSequence([*_TRUNK, 29, 14, 9, 21], 1),
    ScoredSequence([*_TRUNK[:4], 13, 26, 19, 7], 1),
    ScoredSequence([27, 10, 22, 15, 30, 12], 1),
]
# Of the log-probs' spread. Attending to the wrong tokens moves them by about as much as they differ among themselves.
_ROUNDING = {"float32": 2e-3, "reduced": 0.2}

AttentionInterface.register(_ATTENTION_NAME, tree_attention)


def enable_tree(model: Any) -> None:
    """Teach a model of a known family to take a prefix tree. Call it before it is wrapped for several devices."""
    lm, family = causal_lm_of(model), family_of(model)
    assert family
    _drop_hub_kernels(model)
    use_fast_linears(model)  # both again, for adapters loaded since
    fuse_lora_updates(model)
    if hasattr(lm, "forward_without_tree"):
        return
    lm.forward_without_tree = lm.forward
    lm.forward = MethodType(functools.wraps(type(lm).forward)(lambda *args, **kwargs: _forward(*args, **kwargs)), lm)
    lm.lm_head.forward_without_targets = lm.lm_head.forward
    lm.lm_head.forward = MethodType(_head_forward, lm.lm_head)
    lm.lm_head.logit_cap = getattr(lm.config, family.logit_cap) if family.logit_cap else None
    attentions = [layer.self_attn for layer in family.layers_of(lm)]
    tree_config = copy.copy(attentions[0].config)
    tree_config._attn_implementation = _ATTENTION_NAME
    for attention in attentions:
        attention.configs = (attention.config, tree_config)
        attention.register_forward_pre_hook(_choose_attention, with_kwargs=True)


def _drop_hub_kernels(model: Any) -> None:
    """A caller's model has them by default, and each `train()` and `eval()` would put them in over our fused ones."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            module.use_kernels = False


def takes_tree(model: Any, longest: float) -> bool:
    """For inference in one process: enable the tree where it is known to fit and proves right."""
    if reason_against_tree(model, training=model.training, longest=longest):
        return False
    enable_tree(model)
    is_first_time = not hasattr(causal_lm_of(model), "fault_of_tree")
    if (fault := fault_of_tree(model)) and is_first_time:
        notice(f"Taking the plain, padded path: {fault}.")
    if not fault and model.device.type == "cuda":
        shorten_decoding(model)
    return not fault


def shorten_decoding(model: Any) -> None:
    """For a model that takes the tree and will not train. On a GPU, a step's time is its number of operations."""
    narrow_adapters(model)
    if not (is_fused(model) or faults_of(model, native(), model.device, model.dtype)):
        fuse_layers(model, native())


def fault_of_tree(model: Any) -> str | None:
    """How the enabled tree differs from the model's own forward pass on a few short sequences, if it does."""
    lm = causal_lm_of(model)
    if not hasattr(lm, "fault_of_tree"):
        modes = {module: module.training for module in model.modules()}
        try:
            lm.fault_of_tree = _compare_paths(model.eval())
        finally:
            for module, training in modes.items():
                module.training = training
    return lm.fault_of_tree


@torch.no_grad()
def _compare_paths(model: Any) -> str | None:
    try:
        tree, plain = (
            run_pack(model, Pack(_PROBES, packed=packed).to(model.device))[:, LOGP] for packed in (True, False)
        )
    except NotOnTheTree as fault:
        return str(fault)
    is_exact = model.dtype == torch.float32 and model.device.type == "cpu" and not torch.is_autocast_enabled("cpu")
    is_exact = is_exact and not getattr(model, "is_quantized", False)
    difference = (tree - plain).square().mean().sqrt()
    if difference > _ROUNDING["float32" if is_exact else "reduced"] * plain.std() + 1e-5:
        return f"the prefix tree's log-probs differ from the model's own, by {difference:.2g} a token"
    return None


def run_pack(model: Module, pack: Pack) -> Tensor:
    """One call of `model`, which may be wrapped by PEFT, DDP or FSDP: reaching past those skips their hooks."""
    if pack.segments is not None:
        return model(input_ids=pack.input_ids, pack=pack)
    logits = model(input_ids=pack.input_ids, attention_mask=pack.attention_mask, use_cache=False).logits
    logits = logits[:, -pack.input_ids.shape[1] :]  # prompt tuning puts virtual tokens first
    return scores_from_logits(logits.flatten(0, 1)[pack.targets.places], pack.targets)


def next_logits(model: Any, input_ids: Tensor, position_ids: Tensor, places: Tensor, **layout: Any) -> Tensor:
    """What follows the tokens at `places` of one row. `layout` goes to `tree_attention`."""
    return model(input_ids=input_ids, position_ids=position_ids, places=places, layout=layout)


def _forward(lm: Any, *args: Any, pack: Pack | None = None, layout: Any = None, **kwargs: Any) -> Any:
    if pack is not None:
        hidden = _hidden(lm, pack.input_ids, pack.position_ids, pack.targets.places, {"segments": pack.segments})
        # The head is called as a module, because FSDP gathers its weight in the module's hooks.
        return lm.lm_head(hidden, targets=pack.targets)
    if layout is None:
        return lm.forward_without_tree(*args, **kwargs)
    logits = lm.lm_head(_hidden(lm, kwargs["input_ids"], kwargs["position_ids"], kwargs["places"], layout))
    return (logits / cap).tanh() * cap if (cap := lm.lm_head.logit_cap) else logits


def _hidden(lm: Any, input_ids: Tensor, position_ids: Tensor, places: Tensor, layout: dict[str, Any]) -> Tensor:
    # A four-dimensional mask counts as ready-made, so transformers builds no tokens × tokens one.
    inputs = {"input_ids": input_ids, "position_ids": position_ids, "attention_mask": input_ids.new_empty(1, 1, 0, 0)}
    return lm.model(**inputs, use_cache=False, **layout).last_hidden_state.squeeze(0).index_select(0, places)


def _head_forward(head: Any, hidden: Tensor, targets: Targets | None = None) -> Any:
    if targets is None:
        return head.forward_without_targets(hidden)
    return scores_from_hidden(hidden, head.weight, head.bias, targets, head.logit_cap)


def _choose_attention(attention: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    # A hook, not a context around the call: a checkpointed layer runs again during the backward pass.
    ordinary, for_tree = attention.configs
    attention.config = for_tree if "segments" in kwargs else ordinary
