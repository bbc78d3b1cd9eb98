"""A recipe's keys, in sections by what they decide. The file itself is flat, as TRL's are.

A key with an `option` is declared here. The others take their default and help from TRL or `FactualDPOConfig`.
"""

import re
from collections.abc import Mapping
from dataclasses import Field, asdict, dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from factual_dpo.data.groups import Order
from factual_dpo.models.files import lasting_options
from factual_dpo.models.origin import four_bit_of
from factual_dpo.models.ref import ModelRef, measured_in
from factual_dpo.storage import FORMAT_VERSION, write_text

if TYPE_CHECKING:
    from factual_dpo.losses import Loss


def option(default: Any, description: str) -> Any:
    return field(default=default, metadata={"help": description})


@dataclass(frozen=True, kw_only=True)
class ModelKeys:
    """Which weights load, and the precision that they compute in."""

    model_name_or_path: str
    model_revision: str | None
    dtype: str
    attn_implementation: str | None
    load_in_4bit: bool
    bnb_4bit_quant_type: str
    use_bnb_nested_quant: bool
    bnb_4bit_quant_storage: str | None
    trust_remote_code: bool
    model_init_kwargs: dict[str, Any] | None
    use_cpu: bool
    bf16: bool | None
    fp16: bool
    tf32: bool | None

    def ref(self, trained: Path | None = None) -> ModelRef:
        """The starting model as it trains, or the weights in `trained` that came of it."""
        loading = self.model_init_kwargs or {}  # in training too, these win
        dtype = loading.get("dtype", self.dtype)
        four_bit = self.bnb_4bit_quant_type, self.use_bnb_nested_quant
        return ModelRef(
            self.model_name_or_path,
            trained,
            revision=loading.get("revision", self.model_revision),
            dtype=measured_in("float16" if self.fp16 and dtype != "float32" else dtype),
            four_bit=four_bit if self.load_in_4bit else four_bit_of(loading.get("quantization_config")),
            options=lasting_options(loading),
            as_saved=False,
            trust_remote_code=loading.get("trust_remote_code", self.trust_remote_code),
        )


@dataclass(frozen=True, kw_only=True)
class DataKeys:
    """Which rows a run trains on, and which it holds out."""

    dataset_name: str | list[str] = option(
        None, "A Hub id, a file, a folder of split files, or `demo`; or a list of these."
    )
    dataset_config: str | None = option(None, "The configuration of a Hub data set.")
    dataset_train_split: str = option("train", "The split to train on.")
    dataset_columns: dict[str, str] | None = option(None, 'Our column names to yours: {"chosen": "good"}.')
    apply_chat_template: bool = option(True, "False keeps plain strings raw, for base models and formatted text.")
    split_seed: int = option(0, "Decides which prompts are held out. `seed` does not touch it.")
    split_by_question: bool | None = option(
        None, "Hold out prompts that ask the same together. Unset: true, but a run that has begun keeps its split."
    )
    validation_size: float = option(0.05, "Share or number of prompts held out, if the data has no validation split.")
    test_size: float = option(0.05, "The same for test.")
    max_train_pairs: int | None = option(None, "Train on the first so many rows only.")

    @property
    def names(self) -> list[str]:
        return [self.dataset_name] if isinstance(self.dataset_name, str) else self.dataset_name


@dataclass(frozen=True, kw_only=True)
class TokenKeys:
    """How rows become tokens."""

    max_length: int | None
    chat_template_kwargs: dict[str, Any] | None


@dataclass(frozen=True, kw_only=True)
class AdapterKeys:
    """Which weights train."""

    use_peft: bool
    lora_r: int
    lora_alpha: int
    lora_dropout: float
    lora_target_modules: list[str] | None
    use_rslora: bool
    use_dora: bool


@dataclass(frozen=True, kw_only=True)
class LossKeys:
    factuality_lambda: float
    preference_weight: float | None
    label_flipping: bool
    factuality_mask: bool
    beta: float
    loss_type: list[str]
    loss_weights: list[float] | None
    sft_answers: str
    label_smoothing: float
    ld_alpha: float | None
    f_divergence_type: str
    f_alpha_divergence_coef: float
    discopop_tau: float

    @classmethod
    def of(cls, config: Any) -> "LossKeys":
        """From a `FactualDPOConfig`."""
        values = {key.name: getattr(config, key.name) for key in fields(cls)}
        if isinstance(config.loss_type, str):
            values["loss_type"] = [config.loss_type]
        return cls(**values)

    @property
    def weighted(self) -> list[tuple[str, float]]:
        """The losses that count, each with its weight."""
        weights = self.loss_weights or [1.0] * len(self.loss_type)
        return [(name, weight) for name, weight in zip(self.loss_type, weights, strict=True) if weight]

    @property
    def order(self) -> Order:
        names = {name for name, _ in self.weighted}
        best = self.sft_answers == "best" and "sft" in names
        w = self.preference_weight if self.label_flipping else None  # plain DPO ignores it
        price = self.factuality_lambda if w else 0.0
        return Order(self.label_flipping, w, price, trains_best=best, compares=not best or len(names) > 1)

    @cached_property
    def losses(self) -> dict[str, "Loss"]:
        """It imports the user's own, so it is never asked of a stored recipe."""
        from factual_dpo.losses import loss_named

        return {name: loss_named(name) for name in self.loss_type}

    @property
    def source_keys(self) -> dict[str, str]:
        return {f"the source of {name}": loss.source_key for name, loss in self.losses.items() if loss.source_key}


@dataclass(frozen=True, kw_only=True)
class ScheduleKeys:
    """The optimizer and its steps."""

    optim: str
    learning_rate: float
    lr_scheduler_type: str
    warmup_steps: float
    weight_decay: float
    num_train_epochs: float
    max_steps: int
    pairs_per_step: int | None
    group_by_prefix: bool
    per_device_train_batch_size: int
    gradient_accumulation_steps: int
    seed: int
    early_stopping_patience: int | None = option(
        None, "Stop after so many evaluations without a better validation loss, and keep the best weights."
    )


@dataclass(frozen=True, kw_only=True)
class OperationKeys:
    """Where and how fast a run goes, and what it reports. These change no result, so they may change on a resume."""

    output_dir: str | None
    cache_dir: str | None
    packing: bool
    max_tokens_per_pack: int
    activation_checkpointing: bool | None
    gradient_checkpointing: bool | None
    checkpoint_minutes: float
    dataset_num_proc: int | None
    run_name: str | None
    report_to: list[str]
    wandb_project: str | None = option(None, "Unset: $WANDB_PROJECT, or factual-dpo.")
    wandb_group: str | None = option(None, "The W&B group.")
    wandb_config: dict[str, Any] | None = option(None, "Added to the W&B run's config.")


@dataclass(frozen=True, kw_only=True)
class StartKeys:
    """These hold for one start of the command, and are never stored."""

    overwrite_output_dir: bool = option(False, "Discard the run in `output_dir` and start again.")
    dry_run: bool = option(False, "Check the recipe and the data, and estimate memory, without loading weights.")
    reference_only: bool = option(False, "Fill the caches of tokens and reference log-probs, and do not train.")
    resume_from_checkpoint: str | None
    local_rank: int


# Of the keys that we only pass on, those that change no result.
_PASSED_ON_OPERATIONAL = re.compile(
    r"(hub|trackio|logging|log|save|eval|dataloader|ddp|precompute_ref)_.*|fsdp.*|.*_checkpointing_kwargs|project"
    r"|activation_offloading|torch_empty_cache_steps|disable_tqdm|per_device_eval_batch_size|push_to_hub"
    r"|skip_memory_metrics|pad_to_multiple_of|padding_free|debug|torch_compile.*|.*liger_kernel.*"
)


@dataclass(frozen=True)
class Recipe:
    model: ModelKeys
    data: DataKeys
    tokens: TokenKeys
    adapter: AdapterKeys
    loss: LossKeys
    schedule: ScheduleKeys
    operation: OperationKeys
    start: StartKeys
    passed_on: dict[str, Any]  # the keys that only TRL and transformers read

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Recipe":
        """From a value for every key."""
        rest = dict(values)
        sections = {name: kind(**{key.name: rest.pop(key.name) for key in fields(kind)}) for name, kind in _SECTIONS}
        return cls(**sections, passed_on=rest)

    def flat(self) -> dict[str, Any]:
        return _keys_of(*(getattr(self, name) for name, _ in _SECTIONS)) | self.passed_on

    def with_keys(self, **changes: Any) -> "Recipe":
        return Recipe.of(self.flat() | changes)

    def input_keys(self) -> dict[str, Any]:
        """Runs that agree on these load the same weights and tokens."""
        return _keys_of(self.model, self.data, self.tokens)

    def method_keys(self) -> dict[str, Any]:
        """How the model was trained, in the keys that a reader looks for."""
        return self.input_keys() | _keys_of(self.adapter, self.loss, self.schedule)

    def result_keys(self) -> dict[str, Any]:
        """All that can change the trained weights."""
        others = {key: value for key, value in self.passed_on.items() if not _PASSED_ON_OPERATIONAL.fullmatch(key)}
        if self.schedule.early_stopping_patience:
            others |= {key: self.passed_on[key] for key in ("eval_strategy", "eval_steps", "eval_delay")}
        return self.method_keys() | others


_SECTIONS: list[tuple[str, Any]] = [(part.name, part.type) for part in fields(Recipe) if part.name != "passed_on"]
OWN_KEYS: dict[str, Field[Any]] = {key.name: key for _, kind in _SECTIONS for key in fields(kind) if key.metadata}


def write_recipe(path: Path, values: Mapping[str, Any]) -> None:
    left_out = {key.name for key in fields(StartKeys)}
    kept = {key: value for key, value in values.items() if key not in left_out}
    write_text(path, yaml.safe_dump({"format_version": FORMAT_VERSION, **kept}, sort_keys=False, allow_unicode=True))


def _keys_of(*sections: Any) -> dict[str, Any]:
    return {key: value for section in sections for key, value in asdict(section).items()}
