"""Will it fit? An estimate of one device's memory from the model's shape."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from factual_dpo.logprobs.attention import one_call_takes_grouped_heads
from factual_dpo.logprobs.families import attention_widths, nearest_family
from factual_dpo.logprobs.head import LOGITS_PER_TILE
from factual_dpo.logprobs.kernels import is_wanted
from factual_dpo.logprobs.packer import Packer
from factual_dpo.recipes.reading import peft_config_of
from factual_dpo.recipes.recipe import LossKeys, Recipe
from factual_dpo.training.machine import GIB, device_capacity, emulates_bf16
from factual_dpo.training.sharding import FSDP_LAUNCH
from factual_dpo.training.steps import GroupTable, Step, draw_steps

CARD_SIZES = (24, 48, 80)
USABLE_SHARE = 0.85  # the rest is for the CUDA context, fragmentation and the estimate's error
_SAMPLED_STEPS = 8


def memory_advice(recipe: Recipe, *, is_sharded: bool = False) -> str:
    """Only what this recipe can take, and apart from it what a started run cannot."""
    anew = ["lower `max_length`"]
    if not recipe.model.load_in_4bit:  # 4-bit weights are never sharded
        anew += ["set `load_in_4bit: true`"] if recipe.adapter.use_peft else []
        anew.append("shard over more GPUs" if is_sharded else f"shard over several GPUs with {FSDP_LAUNCH}")
    return (
        "Lower `max_tokens_per_pack` or set `activation_checkpointing: true`; neither changes the result. "
        f"Or, as a new run in another `output_dir`: {', or '.join(anew)}."
    )


class Copies(NamedTuple):
    """What the backward pass keeps where the weights' type is not the one that their products are computed in."""

    adapter_inputs: int = 0  # values for each token, in all layers; every adapter casts its input for itself
    adapter_input_bytes: int = 0
    weights: int = 0  # autocast's half-precision copies of float32 weights

    @staticmethod
    def of(model: Any, *, half: bool, mixed: bool, in_4bit: bool = False) -> "Copies":
        """`half` is for the frozen weights, and `mixed` for autocast."""
        if half == mixed:
            return Copies()
        inputs = sum(layer.in_features for layer in model.modules() if hasattr(layer, "lora_A"))
        if half:
            return Copies(inputs, 4)
        linears = [] if in_4bit else [layer for layer in model.modules() if type(layer) is torch.nn.Linear]
        return Copies(inputs, 2, sum(layer.weight.numel() for layer in linears))


class PackShape(NamedTuple):
    tokens: int  # in the largest pack
    keys_per_token: float = 2  # a prefix's keys and values are gathered once for each answer that follows it
    scored_share: float = 1  # of the tokens; only answers pass through the head


def pack_shape(table: GroupTable, keys: LossKeys, max_tokens: int, rows_per_step: int) -> PackShape:
    """How much a pack shares is taken from a few steps. Groups can share much, and so can pairs of one prompt."""
    packer = Packer(True, max_tokens, torch.device("cpu"))
    steps = (Step(table, rows, packer, keys) for rows in draw_steps(len(table), rows_per_step, 0)[:_SAMPLED_STEPS])
    packs = [placed.pack for step in steps for placed in step.packs]
    gathered, tokens = max((len(pack.segments.keys), pack.computed_tokens) for pack in packs if pack.segments)
    longest_pair = 2 * table.longest_sequence()  # a group is split where it must be, but a pair never
    scored_share = max(len(pack.targets.places) / pack.computed_tokens for pack in packs)
    return PackShape(max(max_tokens, longest_pair), max(gathered / tokens, 2), min(scored_share, 1))


@dataclass(frozen=True)
class Workload:
    config: Any  # the model's
    frozen_bytes: float
    trainable_parameters: int
    pack: PackShape
    value_bytes: int  # of one activation
    packed: bool = True
    shards: int = 1
    device_type: str = "cuda"
    copies: Copies = Copies()
    fused: bool = False

    def layer_bytes_per_token(self) -> int:
        """What one decoder layer keeps for the backward pass."""
        config, value = self.config, self.value_bytes
        hidden, (queries, keys) = config.hidden_size, attention_widths(config)
        family = nearest_family(config)
        # A norm keeps its input, in float32 unless it is fused, and the projections keep theirs.
        normed = family.norms * hidden + family.norms_heads * (queries + keys)
        norms = (value if self.fused else 4) * normed + 2 * hidden * value
        repeats_heads = value == 4 or emulates_bf16() or (self.packed and not one_call_takes_grouped_heads())
        if self.device_type == "cuda" and repeats_heads:  # only a recent flash attention takes them grouped
            keys = queries
        attention = value * (3 * queries + round(2 * keys * (self.pack.keys_per_token if self.packed else 2)))
        inner = getattr(config, "intermediate_size", None) or 4 * hidden
        routed = getattr(config, "num_experts_per_tok", 0)
        if routed:
            inner = routed * getattr(config, "moe_intermediate_size", inner)
        copied = self.copies.adapter_inputs * self.copies.adapter_input_bytes // config.num_hidden_layers
        if copied:  # they stand in for the inputs that the projections would have shared
            copied = max(copied - value * (2 * hidden + inner), 0)
        gate = (3 if self.fused and not routed else 4) * inner  # a fused one does not keep its activation
        return norms + attention + value * (gate + routed * hidden) + copied  # each expert's output is kept

    def total_bytes(self, *, checkpointing: bool) -> float:
        config = self.config
        # A trained weight has a gradient and Adam's two moments, all float32.
        weights = (self.frozen_bytes + 16 * self.trainable_parameters) / self.shards
        if self.shards > 1:
            weights += 2 * config.vocab_size * config.hidden_size * self.value_bytes  # gathered embeddings and head
        logits = self.pack.tokens * config.vocab_size
        if self.packed:
            tile = LOGITS_PER_TILE["cpu" if self.device_type == "cpu" else "accelerator"]
            logits = min(logits * self.pack.scored_share, tile)
        head, layer = logits * (12 + self.value_bytes), self.pack.tokens * self.layer_bytes_per_token()
        passing = max(head, layer / 3)  # the head's logits are gone before a layer has its gradients
        if not checkpointing:
            return weights + 2 * self.copies.weights + config.num_hidden_layers * layer + passing
        inputs = self.pack.tokens * config.num_hidden_layers * config.hidden_size * self.value_bytes
        return weights + inputs + layer + passing

    def fits(self, capacity: float, *, checkpointing: bool) -> bool:
        return self.total_bytes(checkpointing=checkpointing) <= USABLE_SHARE * capacity


def recipe_workload(recipe: Recipe, config: Any, table: GroupTable | None = None) -> Workload:
    """Counts the weights of a model built on the meta device. Without a `table`, the rows are taken to be pairs."""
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
    max_tokens, schedule = recipe.operation.max_tokens_per_pack, recipe.schedule
    pack = PackShape(max(max_tokens, 2 * (recipe.tokens.max_length or 0)))
    if table is not None:
        rows = schedule.pairs_per_step or schedule.per_device_train_batch_size * schedule.gradient_accumulation_steps
        pack = pack_shape(table, recipe.loss, max_tokens, rows)
    return Workload(
        config.get_text_config(),
        frozen_bytes,
        trainable,
        pack,
        value_bytes=2 if mixed or half else 4,
        packed=recipe.operation.packing,
        device_type="cpu" if recipe.model.use_cpu else "cuda",
        copies=Copies.of(model, half=half and recipe.adapter.use_peft, mixed=mixed, in_4bit=recipe.model.load_in_4bit),
        fused=recipe.operation.packing and is_wanted(recipe.passed_on, on_gpu=not recipe.model.use_cpu),
    )


def describe_memory(recipe: Recipe, config: Any, table: GroupTable | None = None, shards: int = 1) -> str:
    """`shards` is the number of devices under FSDP2, which leaves 4-bit weights whole."""
    shards = 1 if recipe.model.load_in_4bit else shards
    workload = replace(recipe_workload(recipe, config, table), shards=shards)
    asked = [
        key
        for key in (recipe.operation.activation_checkpointing, recipe.operation.gradient_checkpointing)
        if key is not None
    ]
    modes = asked[:1] or [False, True]
    names = {False: "without activation checkpointing", True: "with activation checkpointing"}
    sizes = ", ".join(f"{workload.total_bytes(checkpointing=mode) / GIB:.1f} GiB {names[mode]}" for mode in modes)
    spread = f"sharded over {shards}" if shards > 1 else "unsharded"
    lines = [f"Estimated memory for each device, {spread}, at {workload.pack.tokens:,} tokens a pack: {sizes}."]

    if recipe.model.use_cpu or torch.cuda.is_available():
        capacity = device_capacity(torch.device(workload.device_type))
        devices = {f"this machine's {capacity / GIB:.0f} GiB": capacity}
    else:
        devices = {f"{size} GB": size * GIB for size in CARD_SIZES}
    advice = memory_advice(recipe, is_sharded=shards > 1)
    for name, capacity in devices.items():
        fitting = [mode for mode in modes if workload.fits(capacity, checkpointing=mode)]
        verdict = f"fits {names[fitting[0]]}." if fitting else f"will not fit. {advice}"
        more = (n for n in (2, 4, 8) if n > shards)
        sharded = (n for n in more if replace(workload, shards=n).fits(capacity, checkpointing=modes[-1]))
        if not fitting and not recipe.model.load_in_4bit and (devices_needed := next(sharded, None)):
            verdict += f" Sharded, it fits on {devices_needed}."
        lines.append(f"  On {name}: {verdict}")
    return "\n".join(lines)
