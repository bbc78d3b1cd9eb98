"""The model families that take the prefix tree, what is particular to each, and what rules a model out."""

import math
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch


@dataclass(frozen=True)
class Family:
    """Windows and caps on attention scores need no entry: each layer hands them to its attention function."""

    text_type: str  # the `model_type` of its language model
    layers: str = "model.layers"
    logit_cap: str | None = None  # the config's key for the bound that its logits are squeezed under
    has_idle_parts: bool = False  # weights that text never reaches, which DDP must be told to look for
    norm_offset: float = 0.0  # what its norms add to their weights
    norms: int = 2  # of the hidden state, in a layer. This and the next are for the memory estimate
    norms_heads: bool = False  # whether queries and keys have norms too

    def layers_of(self, lm: Any) -> list[Any]:
        return list(attrgetter(self.layers)(lm))


_FINAL_CAP = "final_logit_softcapping"
_GEMMA: dict[str, Any] = {"norms": 4, "norm_offset": 1.0}
FAMILIES = {
    "LlamaForCausalLM": Family("llama"),
    "Qwen2ForCausalLM": Family("qwen2"),
    "Qwen3ForCausalLM": Family("qwen3", norms_heads=True),
    "Qwen3MoeForCausalLM": Family("qwen3_moe", norms_heads=True),
    "MistralForCausalLM": Family("mistral"),
    "Gemma2ForCausalLM": Family("gemma2", logit_cap=_FINAL_CAP, **_GEMMA),
    "Gemma3ForCausalLM": Family("gemma3_text", logit_cap=_FINAL_CAP, norms_heads=True, **_GEMMA),
    "Gemma3ForConditionalGeneration": Family(
        "gemma3_text", layers="model.language_model.layers", has_idle_parts=True, norms_heads=True, **_GEMMA
    ),
    "Olmo2ForCausalLM": Family("olmo2", norms_heads=True),
    "Olmo3ForCausalLM": Family("olmo3", norms_heads=True),
    "Phi3ForCausalLM": Family("phi3"),
    "SmolLM3ForCausalLM": Family("smollm3"),
}
_FIXED_ROTATIONS = ("default", "linear", "llama3", "yarn")


def causal_lm_of(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def family_of(model: Any) -> Family | None:
    architecture = _architecture(causal_lm_of(model))
    is_stock = architecture.__module__.startswith("transformers.models.")
    return FAMILIES.get(architecture.__name__) if is_stock else None


def nearest_family(text_config: Any) -> Family:
    return next((it for it in FAMILIES.values() if it.text_type == text_config.model_type), Family("llama"))


def reason_against_tree(model: Any, *, training: bool, longest: float = math.inf) -> str | None:
    """Why this model must take the plain path, if it must. No sequence will have more than `longest` tokens."""
    lm = causal_lm_of(model)
    if family_of(lm) is None:
        return f"{_architecture(lm).__name__} is not tested on the prefix tree"
    config = lm.config.get_text_config()
    if reason := reason_against_rotations(config, longest):
        return reason
    if getattr(config, "use_bidirectional_attention", False):
        return "its attention is not causal"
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


def reason_against_rotations(config: Any, longest: float) -> str | None:
    """Some rotations depend on the longest sequence of the batch."""
    given = config.rope_parameters
    for rope in [given] if "rope_type" in given else filter(None, given.values()):  # or one for each kind of layer
        if rope["rope_type"] == "longrope":
            if longest > (switch := rope["original_max_position_embeddings"]):
                return f"its RoPE changes for a batch with more than {switch:,} tokens, and `max_length` allows that"
        elif rope["rope_type"] not in _FIXED_ROTATIONS:
            return f"{rope['rope_type']} RoPE is not tested on the prefix tree"
    return None


def attention_widths(config: Any) -> tuple[int, int]:
    """The values in one token's queries, and in its keys."""
    heads = config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return heads * head_size, (getattr(config, "num_key_value_heads", None) or heads) * head_size


def _architecture(lm: Any) -> type:
    return next(kind for kind in type(lm).__mro__ if not kind.__name__.startswith("FSDP"))
