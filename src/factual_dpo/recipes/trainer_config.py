"""`FactualDPOConfig`: TRL's `DPOConfig` with the factuality margin and the prefix tree's settings."""

from dataclasses import dataclass, fields
from typing import Any

from trl import DPOConfig

from factual_dpo.errors import refuse_faults
from factual_dpo.recipes.checks import value_faults
from factual_dpo.recipes.recipe import option

TRL_DEFAULTS = {field.name: field.default for field in fields(DPOConfig)}


@dataclass
class FactualDPOConfig(DPOConfig):
    _VALID_DICT_FIELDS = [*DPOConfig._VALID_DICT_FIELDS, "chat_template_kwargs"]  # noqa: RUF012

    factuality_lambda: float = option(0.0, "λ: the margin in log-ratio that a factual answer must win by.")
    label_flipping: bool = option(True, "Put the more factual answer first, whichever was preferred.")
    pairs_per_step: int | None = option(
        None, "Rows in an optimizer step, on all devices together. Unset: batch size × accumulation × devices."
    )
    packing: bool = option(True, "Compute on a prefix tree, where the model is tested for it.")
    max_tokens_per_pack: int = option(4096, "Tokens in one forward pass. It bounds memory and changes no result.")
    chat_template_kwargs: dict[str, Any] | str | None = option(
        None, "Variables for the chat template. `enable_thinking` is false unless it is set here."
    )
    cache_dir: str | None = option(None, "Where tokens and reference log-probs are cached.")
    checkpoint_minutes: float = option(20.0, "Save a checkpoint at least this often, unless `save_strategy` is no.")
    factuality_mask: bool = option(False, "Where the worse answer has false spans, push down only those.")
    sft_answers: str = option(
        "chosen", "What the `sft` loss trains on: every `chosen` answer, only `factual` ones, or each group's `best`."
    )
    group_by_prefix: bool = option(False, "Draw rows on one passage into the same step, which then reads it once.")
    preference_weight: float | None = option(
        None, "w: rank answers by w · preference − λ · false claims, so that λ is a false claim's price. Unset: F-DPO."
    )
    torch_compile: bool | None = option(
        None, "Compile each layer's norms, rotation and gate. Unset: on a GPU, unless `use_liger_kernel` fuses them."
    )

    def __post_init__(self) -> None:
        check_values(self)
        # TRL turns checkpointing on unless told otherwise. We keep it on only where memory needs it.
        self._checkpoint_as_needed = self.gradient_checkpointing is None and self.activation_checkpointing is None
        self.logging_nan_inf_filter = False  # a NaN stops the run, so there is none to hide
        super().__post_init__()


def check_values(args: FactualDPOConfig) -> None:
    refuse_faults(value_faults(vars(args), TRL_DEFAULTS))
