"""`FactualDPOConfig`: TRL's `DPOConfig` with the factuality margin and the prefix tree's settings."""

import math
from dataclasses import dataclass, field
from typing import Any

from trl import DPOConfig

from factual_dpo.errors import UserError
from factual_dpo.training.unsupported import loss_types, refuse_unsupported


def option(default: Any, description: str) -> Any:
    return field(default=default, metadata={"help": description})


@dataclass
class FactualDPOConfig(DPOConfig):
    _VALID_DICT_FIELDS = [*DPOConfig._VALID_DICT_FIELDS, "chat_template_kwargs"]  # noqa: RUF012

    factuality_lambda: float = option(0.0, "λ: the margin in log-ratio that a factual answer must win by.")
    label_flipping: bool = option(True, "Swap a pair's answers where the chosen one is the less factual.")
    pairs_per_step: int | None = option(
        None, "Pairs in an optimizer step, on all devices together. Unset: batch size × accumulation × devices."
    )
    packing: bool = option(True, "Compute on a prefix tree, where the model is tested for it.")
    max_tokens_per_pack: int = option(4096, "Tokens in one forward pass. It bounds memory and changes no result.")
    chat_template_kwargs: dict[str, Any] | str | None = option(
        None, "Variables for the chat template. `enable_thinking` is false unless it is set here."
    )
    cache_dir: str | None = option(None, "Where tokens and reference log-probs are cached.")
    checkpoint_minutes: float = option(20.0, "Save a checkpoint at least this often, unless `save_strategy` is no.")

    def __post_init__(self) -> None:
        check_values(self)
        # TRL turns checkpointing on unless told otherwise. We keep it on only where memory needs it.
        self._checkpoint_as_needed = self.gradient_checkpointing is None and self.activation_checkpointing is None
        self.logging_nan_inf_filter = False  # a NaN stops the run, so there is none to hide
        super().__post_init__()


def check_values(args: Any) -> None:
    """Needs no device, so that a login node can check a GPU recipe."""
    refuse_unsupported(args)
    positive = ["beta", "pairs_per_step", "max_tokens_per_pack", "checkpoint_minutes", "max_length"]
    positive += ["per_device_train_batch_size", "gradient_accumulation_steps"]
    if args.max_steps <= 0:
        positive.append("num_train_epochs")
    for key in positive:
        value = getattr(args, key)
        if value is not None and not 0 < value < math.inf:
            raise UserError(f"`{key}` must be a number above 0, not {value}.")
    for key in ("factuality_lambda", "learning_rate"):
        if not 0 <= getattr(args, key) < math.inf:
            raise UserError(f"`{key}` must be a number from 0 up, not {getattr(args, key)}.")
    if args.loss_weights is not None and len(args.loss_weights) != len(loss_types(args)):
        raise UserError("`loss_weights` needs one weight for each `loss_type`.")
    if args.max_steps == 0:
        raise UserError("`max_steps` must be above 0. Leave it out to train for `num_train_epochs`.")


def loss_weight(args: FactualDPOConfig, loss_type: str) -> float:
    weights = args.loss_weights or [1.0] * len(args.loss_type)
    return sum(weight for name, weight in zip(args.loss_type, weights, strict=True) if name == loss_type)
