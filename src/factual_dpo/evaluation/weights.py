"""Which weights are evaluated, and loading them: a base model once, then each adapter on top of it."""

import gc
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from factual_dpo.models.files import (
    ModelFiles,
    Origin,
    adapter_config,
    adapter_shapes,
    folder_fingerprint,
    is_adapter,
    lasting_options,
    load_tokenizer,
    locate,
    model_fingerprint,
)
from factual_dpo.models.origin import four_bit_of
from factual_dpo.recipes.recipe import Recipe
from factual_dpo.store import content_key


@dataclass(frozen=True)
class Weights:
    start: str  # the model that training started from, which may be an adapter that it continued
    trained: Path | None = None
    revision: str | None = None
    dtype: str = "auto"
    four_bit: tuple[str, bool] | None = None  # the quantisation's type, and whether it is nested
    trust_remote_code: bool = field(default=False, compare=False)
    options: dict[str, Any] = field(default_factory=dict, hash=False)  # see `lasting_options`
    device: str | None = None

    @classmethod
    def of_run(cls, recipe: Recipe, folder: Path) -> "Weights":
        """As trained: an adapter that learnt on a 4-bit base is measured on one."""
        keys, loading = recipe.model, recipe.model.model_init_kwargs or {}  # in training too, the latter wins
        dtype = loading.get("dtype", keys.dtype)
        four_bit = keys.bnb_4bit_quant_type, keys.use_bnb_nested_quant
        return cls(
            keys.model_name_or_path,
            folder,
            revision=loading.get("revision", keys.model_revision),
            dtype=_measured_in("float16" if keys.fp16 and dtype != "float32" else dtype),
            four_bit=four_bit if keys.load_in_4bit else four_bit_of(loading.get("quantization_config")),
            trust_remote_code=loading.get("trust_remote_code", keys.trust_remote_code),
            options=lasting_options(loading),
        )

    @classmethod
    def of_model(cls, name: str) -> "Weights":
        """A model with no recipe. An adapter that our trainer saved says how its base was loaded."""
        origin = Origin.read(Path(name))
        return cls(name, dtype=_measured_in(origin.dtype), four_bit=origin.four_bit, options=origin.model_init_kwargs)

    @property
    def base(self) -> "Weights":
        return replace(self, trained=None)

    @property
    def files(self) -> ModelFiles:
        if self.trained and not is_adapter(self.trained):
            return ModelFiles(str(self.trained))
        start = locate(self.start, self.revision)
        return replace(start, adapter=self.trained or start.adapter)

    @property
    def is_inside_wrapper(self) -> bool:
        """Whether it is an adapter on a model that also takes images. Early releases measured those without it."""
        adapter = self.trained and is_adapter(self.trained) and adapter_shapes(self.trained)
        return any("language_model." in name for name in adapter or ())

    def tokenizer(self) -> Any:
        """The one that a run saved, which holds the chat template that it trained with; else the starting model's."""
        has_own = self.trained and (self.trained / "tokenizer_config.json").is_file()
        name = str(self.trained) if has_own else self.start
        return load_tokenizer(name, revision=self.revision, trust_remote_code=self.trust_remote_code)

    @cached_property
    def key(self) -> str:
        """Changes with the weights, also at the same path, and not with where a folder lies."""
        start = model_fingerprint(self.start), self.revision or "main"
        unusual = [part for part in (self.options, self.is_inside_wrapper) if part]  # the others keep their results
        trained = self.trained and folder_fingerprint(self.trained)
        return content_key(start, trained, self.dtype, self.four_bit, *unusual)


class Loader:
    """Holds one model at a time, and loads it only when there is something to compute."""

    def __init__(self) -> None:
        self._loaded: Weights | None = None  # what was read from disk in full
        self._current: Weights | None = None  # that, or an adapter on top of it
        self._model: Any = None
        self._tokenizer: Any = None

    def load(self, weights: Weights) -> tuple[Any, Any]:
        if weights != self._current:
            from factual_dpo.logprobs.cpu_linear import use_fast_linears
            from factual_dpo.models.loading import attach_adapter

            whole = weights.base if _only_adds_to_base(weights) else weights
            if whole != self._loaded:
                self.release()
                self._model = _load_whole(whole)
                self._loaded = whole
            elif self._current != whole:
                self._model = self._model.unload()
            if weights.trained and whole != weights:
                self._model = attach_adapter(self._model, weights.trained)
            use_fast_linears(self._model.eval())
            self._current, self._tokenizer = weights, weights.tokenizer()
        return self._model, self._tokenizer

    def release(self) -> None:
        if self._model is not None:
            import torch

            self._loaded = self._current = self._model = self._tokenizer = None
            gc.collect()
            torch.cuda.empty_cache()


def _measured_in(trained_in: str | None) -> str:
    """bf16 is left to the device: a CPU takes float32, which holds it exactly."""
    return trained_in if trained_in in ("float32", "float16") else "auto"


def _only_adds_to_base(weights: Weights) -> bool:
    """Whether taking the adapter off gives the starting model back. Trained biases or embeddings would stay in it."""
    from factual_dpo.models.loading import is_for_text_part

    if weights.trained is None or not is_adapter(weights.trained) or weights.base.files.adapter:
        return False
    config = adapter_config(weights.trained)
    return (
        all(".lora_" in name for name in adapter_shapes(weights.trained))
        and config.get("init_lora_weights", True) in (True, False, "gaussian")
        and not config.get("layer_replication")
        and not is_for_text_part(weights.files)
    )


def _load_whole(weights: Weights) -> Any:
    from factual_dpo.models.loading import load_model, placement

    options = weights.options | placement(weights.dtype, weights.device, weights.four_bit)
    return load_model(weights.files, trust_remote_code=weights.trust_remote_code, **options)
