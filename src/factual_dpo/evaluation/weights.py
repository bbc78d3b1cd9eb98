"""Which weights are evaluated, and loading them: a base model once, then each adapter on top of it."""

import gc
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from factual_dpo.models.files import load_tokenizer, model_fingerprint
from factual_dpo.recipes.recipe import Recipe
from factual_dpo.storage import read_json
from factual_dpo.store import content_key


@dataclass(frozen=True)
class Weights:
    start: str  # the model that training started from
    trained: Path | None = None
    revision: str | None = None
    dtype: str = "auto"
    four_bit: tuple[str, bool] | None = None  # the quantisation's type, and whether it is nested
    trust_remote_code: bool = field(default=False, compare=False)

    @classmethod
    def of_run(cls, recipe: Recipe, folder: Path) -> "Weights":
        """As trained: an adapter that learnt on a 4-bit base is measured on one."""
        four_bit = recipe.model.bnb_4bit_quant_type, recipe.model.use_bnb_nested_quant
        return cls(
            recipe.model.model_name_or_path,
            folder,
            revision=recipe.model.model_revision,
            dtype="float32" if recipe.model.dtype == "float32" else "auto",
            four_bit=four_bit if recipe.model.load_in_4bit else None,
            trust_remote_code=recipe.model.trust_remote_code,
        )

    @property
    def base(self) -> "Weights":
        return replace(self, trained=None)

    def tokenizer(self) -> Any:
        """The one that a run saved, which holds the chat template that it trained with; else the base model's."""
        name = self.start
        if self.trained and (self.trained / "tokenizer_config.json").is_file():
            name = str(self.trained)
        elif is_adapter(name) and not Path(name, "tokenizer_config.json").is_file():
            name = adapter_config(name)["base_model_name_or_path"]
        return load_tokenizer(name, revision=self.revision, trust_remote_code=self.trust_remote_code)

    @cached_property
    def key(self) -> str:
        """Changes with the weights, also at the same path, and not with where a folder lies."""
        start = model_fingerprint(self.start), self.revision or "main"
        return content_key(start, self.trained and model_fingerprint(self.trained), self.dtype, self.four_bit)


class Loader:
    """Holds one model at a time, and loads it only when there is something to compute."""

    def __init__(self) -> None:
        self._loaded: Weights | None = None  # what was read from disk in full
        self._current: Weights | None = None  # that, or an adapter on top of it
        self._model: Any = None
        self._tokenizer: Any = None

    def load(self, weights: Weights) -> tuple[Any, Any]:
        if weights != self._current:
            whole = weights.base if _only_adds_to_base(weights) else weights
            if whole != self._loaded:
                self.release()
                self._model, self._tokenizer = _load_whole(whole)
                self._loaded = whole
            elif self._current != whole:
                self._model = self._model.unload()
            if whole != weights:
                from peft import PeftModel

                from factual_dpo.logprobs.cpu_linear import use_fast_linears

                self._model = PeftModel.from_pretrained(self._model, str(weights.trained)).eval()
                use_fast_linears(self._model)
            self._current = weights
        return self._model, self._tokenizer

    def release(self) -> None:
        if self._model is not None:
            import torch

            self._loaded = self._current = self._model = self._tokenizer = None
            gc.collect()
            torch.cuda.empty_cache()


def is_adapter(folder: str | Path) -> bool:
    return Path(folder, "adapter_config.json").is_file()


def adapter_config(folder: str | Path) -> dict[str, Any]:
    return read_json(Path(folder, "adapter_config.json"))


def _only_adds_to_base(weights: Weights) -> bool:
    """Whether taking the adapter off gives the base model back. Trained biases or whole modules would stay in it."""
    if weights.trained is None or not is_adapter(weights.trained):
        return False
    config = adapter_config(weights.trained)
    replaces = config.get("modules_to_save") or config.get("trainable_token_indices")
    plain_start = config.get("init_lora_weights", True) in (True, False, "gaussian")
    return config.get("peft_type") == "LORA" and config.get("bias", "none") == "none" and plain_start and not replaces


def _load_whole(weights: Weights) -> tuple[Any, Any]:
    from factual_dpo.models.loading import load_causal_lm

    return load_causal_lm(
        str(weights.trained or weights.start),
        dtype=weights.dtype,
        revision=weights.revision,
        four_bit=weights.four_bit,
        trust_remote_code=weights.trust_remote_code,
    )
