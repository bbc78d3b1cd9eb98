"""Will it fit? An estimate of one device's memory from the model's shape."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from factual_dpo.logprobs.head import LOGITS_PER_TILE
from factual_dpo.recipes.reading import peft_config_of
from factual_dpo.recipes.recipe import Recipe
from factual_dpo.training.machine import GIB, device_capacity

CARD_SIZES = (24, 48, 80)
USABLE_SHARE = 0.85  # the rest is for the CUDA context, fragmentation and the estimate's error
OUT_OF_MEMORY_ADVICE = (
    "Lower `max_tokens_per_pack` (it changes no result) or `max_length`, set `activation_checkpointing: true` or "
    "`load_in_4bit: true`, or shard over several GPUs with launch/accelerate/fsdp2.yaml."
)


@dataclass(frozen=True)
class Workload:
    config: Any  # the model's
    frozen_bytes: float
    trainable_parameters: int
    tokens: int  # in the largest pack
    value_bytes: int  # of one activation
    packed: bool = True
    shards: int = 1
    device_type: str = "cuda"

    def layer_bytes_per_token(self) -> int:
        """What one decoder layer keeps for the backward pass."""
        config, value = self.config, self.value_bytes
        hidden, heads = config.hidden_size, config.num_attention_heads
        head_size = getattr(config, "head_dim", None) or hidden // heads
        queries, keys = heads * head_size, (getattr(config, "num_key_value_heads", None) or heads) * head_size
        norms = 2 * hidden * (4 + value)  # a norm keeps its input in float32, and the projections its output
        if config.model_type == "qwen3":
            norms += 4 * (queries + keys)
        attention = value * (3 * queries + 4 * keys)  # a prompt's keys and values are gathered once for each answer
        return norms + attention + 4 * value * (getattr(config, "intermediate_size", None) or 4 * hidden)

    def total_bytes(self, *, checkpointing: bool) -> float:
        config = self.config
        # A trained weight has a gradient and Adam's two moments, all float32.
        weights = (self.frozen_bytes + 16 * self.trainable_parameters) / self.shards
        if self.shards > 1:
            weights += 2 * config.vocab_size * config.hidden_size * self.value_bytes  # gathered embeddings and head
        per_token = config.num_hidden_layers * self.layer_bytes_per_token()
        if checkpointing:
            per_token = config.num_hidden_layers * config.hidden_size * self.value_bytes
            per_token += 2 * self.layer_bytes_per_token()  # the layer being run again, and its gradients
        logits = self.tokens * config.vocab_size
        if self.packed:
            logits = min(logits, LOGITS_PER_TILE["cpu" if self.device_type == "cpu" else "accelerator"])
        return weights + self.tokens * per_token + logits * (12 + self.value_bytes)

    def fits(self, capacity: float, *, checkpointing: bool) -> bool:
        return self.total_bytes(checkpointing=checkpointing) <= USABLE_SHARE * capacity


def recipe_workload(recipe: Recipe, config: Any) -> Workload:
    """Counts the weights of a model built on the meta device, which has shapes and no values."""
    from peft import get_peft_model
    from transformers import AutoModelForCausalLM

    half = recipe.model.dtype in ("bfloat16", "float16", "auto")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, trust_remote_code=recipe.model.trust_remote_code)
        head = model.get_output_embeddings()
        projections = sum(m.weight.numel() for m in model.modules() if isinstance(m, torch.nn.Linear) and m is not head)
        if recipe.adapter.use_peft:
            model = get_peft_model(model, peft_config_of(recipe), low_cpu_mem_usage=True)
    trainable = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    frozen_bytes: float = (model.num_parameters() - trainable) * (2 if half else 4)
    if recipe.model.load_in_4bit:
        scales = 1 / 64 if recipe.model.use_bnb_nested_quant else 4 / 64  # one for each block of 64 weights
        frozen_bytes += projections * (0.5 + scales - (2 if half else 4))
    mixed = recipe.model.fp16 or recipe.model.bf16 is not False
    tokens = max(recipe.operation.max_tokens_per_pack, 2 * (recipe.tokens.max_length or 0))
    device_type = "cpu" if recipe.model.use_cpu else "cuda"
    value_bytes = 2 if mixed or half else 4
    return Workload(
        config.get_text_config(), frozen_bytes, trainable, tokens, value_bytes, recipe.operation.packing, 1, device_type
    )


def describe_memory(recipe: Recipe, config: Any) -> str:
    workload = recipe_workload(recipe, config)
    asked = [
        key
        for key in (recipe.operation.activation_checkpointing, recipe.operation.gradient_checkpointing)
        if key is not None
    ]
    modes = asked[:1] or [False, True]
    names = {False: "without activation checkpointing", True: "with activation checkpointing"}
    sizes = ", ".join(f"{workload.total_bytes(checkpointing=mode) / GIB:.1f} GiB {names[mode]}" for mode in modes)
    lines = [f"Estimated memory for each device, unsharded, at {workload.tokens:,} tokens a pack: {sizes}."]

    if recipe.model.use_cpu or torch.cuda.is_available():
        capacity = device_capacity(torch.device(workload.device_type))
        devices = {f"this machine's {capacity / GIB:.0f} GiB": capacity}
    else:
        devices = {f"{size} GB": size * GIB for size in CARD_SIZES}
    for name, capacity in devices.items():
        fitting = [mode for mode in modes if workload.fits(capacity, checkpointing=mode)]
        verdict = f"fits {names[fitting[0]]}." if fitting else f"will not fit. {OUT_OF_MEMORY_ADVICE}"
        sharded = (n for n in (2, 4, 8) if replace(workload, shards=n).fits(capacity, checkpointing=modes[-1]))
        if not fitting and (devices_needed := next(sharded, None)):
            verdict += f" Sharded, it fits on {devices_needed}."
        lines.append(f"  On {name}: {verdict}")
    return "\n".join(lines)
