"""Which weights? A `ModelRef` names a model with all that decides what it computes. It has a key, and it loads."""

import gc
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from factual_dpo.models.files import (
    ADAPTER_CONFIG,
    ModelFiles,
    Origin,
    adapter_config,
    adapter_shapes,
    explained_loading,
    file_hashes,
    folder_hash,
    is_adapter,
    locate,
)
from factual_dpo.store import content_key


@dataclass(frozen=True)
class ModelRef:
    """`ModelRef.of("Qwen/Qwen3-8B").load()` is that model in eval mode; `recipe.model.ref(folder)` is a run's."""

    name: str  # a Hub id or a folder, of a whole model or an adapter
    trained: Path | None = None  # the weights that training made of it
    revision: str | None = None
    dtype: str = "auto"
    four_bit: tuple[str, bool] | None = None  # the quantisation's type, and whether it is nested
    options: dict[str, Any] = field(default_factory=dict, hash=False)  # see `lasting_options`
    as_saved: bool = True  # with an adapter's own loading options, and FP8 left packed; a recipe decides both itself
    trust_remote_code: bool = field(default=False, compare=False)
    device: str | None = None

    @classmethod
    def of(cls, name: str, dtype: str = "auto", **more: Any) -> "ModelRef":
        """A model with no recipe. An adapter that our trainer saved says how its base was loaded."""
        origin = Origin.read(Path(name).expanduser())
        dtype = measured_in(origin.dtype) if dtype == "auto" else dtype
        return cls(name, dtype=dtype, four_bit=origin.four_bit, options=origin.model_init_kwargs, **more)

    @property
    def base(self) -> "ModelRef":
        return replace(self, trained=None)

    @property
    def content(self) -> str:
        """Of the files behind `name`, and of an adapter's base, wherever they lie. A Hub id stands for itself."""
        if not is_adapter(self.name):
            return folder_hash(self.name)
        config = adapter_config(Path(self.name)) | {"base_model_name_or_path": folder_hash(locate(self.name).base)}
        return content_key(config, file_hashes(Path(self.name), without=ADAPTER_CONFIG))

    @cached_property
    def key(self) -> str:
        """Changes with the weights and with how they load, also at the same path, and not with where a folder lies."""
        trained = self.trained and folder_hash(self.trained)
        unusual = filter(None, (self.options, self.is_inside_wrapper))
        return content_key((self.content, self.revision or "main"), trained, self.dtype, self.four_bit, *unusual)

    @property
    def files(self) -> ModelFiles:
        if self.trained and not is_adapter(self.trained):
            return ModelFiles(str(self.trained), trust_remote_code=self.trust_remote_code)
        start = locate(self.name, self.revision)
        return replace(start, adapter=self.trained or start.adapter, trust_remote_code=self.trust_remote_code)

    @property
    def is_inside_wrapper(self) -> bool:
        """Whether it is an adapter on a model that also takes images."""
        adapter = self.trained and is_adapter(self.trained) and adapter_shapes(self.trained)
        return any("language_model." in name for name in adapter or ())

    def config(self, called: str = "the model") -> Any:
        """For an adapter, that of its base."""
        return self.files.config(called)

    def tokenizer(self, called: str = "the model") -> Any:
        """The one saved with the weights, which has the tokens and the template that they trained with."""
        from transformers import AutoTokenizer

        def holding_one(*folders: Path | None) -> str | None:
            return next((str(it) for it in folders if it and (it / "tokenizer_config.json").is_file()), None)

        own = holding_one(self.trained, Path(self.name)) or holding_one(self.base.files.adapter)
        source = ModelFiles(own) if own else self.base.files
        with explained_loading(source.base, called):
            return AutoTokenizer.from_pretrained(
                source.base, revision=source.revision, trust_remote_code=self.trust_remote_code
            )

    def fetch(self) -> None:
        """Download it, ahead of a job that has no network."""
        from huggingface_hub import constants, list_repo_files, snapshot_download

        name, revision = self.files.base, self.files.revision
        if Path(name).is_dir():
            return
        with explained_loading(name):
            try:
                files = [] if constants.HF_HUB_OFFLINE else list_repo_files(name, revision=revision)
            except Exception:  # the Hub is out of reach, or refuses: `snapshot_download` tries the cache, or says which
                files = []
            is_pickled = files and not any(file.endswith(".safetensors") for file in files)
            weights = "pytorch_model*.bin" if is_pickled else "model*.safetensors"
            patterns = [weights, "*.json", "*.txt", "*.model", "*.jinja", "*.py"]
            snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*")

    def load(self, model_class: Any = None) -> Any:
        """In eval mode, on one device: a causal LM, or else a classifier or the like of this class."""
        from factual_dpo.models import loading

        files = self.files
        saved = Origin.read(files.adapter) if self.as_saved and files.adapter else Origin()
        options = saved.model_init_kwargs | self.options
        options |= loading.placement(self.dtype, self.device, self.four_bit or saved.four_bit)
        if model_class:
            return _for_inference(loading.load_as(model_class, files, **options))
        return _for_inference(loading.load_model(files, as_stored=self.as_saved and not files.adapter, **options))


class Loader:
    """Holds one causal LM at a time. From one adapter to the next, their base stays loaded."""

    def __init__(self, device: str | None = None) -> None:
        self._device = device
        self._loaded: ModelRef | None = None  # what was read from disk in full
        self._current: ModelRef | None = None  # that, or an adapter on top of it
        self._model: Any = None
        self._tokenizer: Any = None

    def load(self, ref: ModelRef) -> tuple[Any, Any]:
        """The model and its tokenizer."""
        ref = replace(ref, device=self._device) if self._device else ref
        if ref != self._current:
            from factual_dpo.models.loading import attach_adapter

            whole = ref.base if _only_adds_to_base(ref) else ref
            if whole != self._loaded:
                self.release()
                self._model, self._loaded = whole.load(), whole
            elif self._current != whole:
                self._model = _for_inference(self._model.unload())
            if ref.trained and whole != ref:
                self._model = _for_inference(attach_adapter(self._model, ref.trained))
            self._current, self._tokenizer = ref, ref.tokenizer()
        return self._model, self._tokenizer

    def release(self) -> None:
        if self._model is not None:
            self._loaded = self._current = self._model = self._tokenizer = None
            free_memory()


def free_memory() -> None:
    import torch

    gc.collect()
    torch.cuda.empty_cache()


def measured_in(trained_in: str | None) -> str:
    """bf16 is left to the device: a CPU takes float32, which holds it exactly."""
    return trained_in if trained_in in ("float32", "float16") else "auto"


def _for_inference(model: Any) -> Any:
    from factual_dpo.logprobs.cpu_linear import use_fast_linears

    use_fast_linears(model.eval())
    return model


def _only_adds_to_base(ref: ModelRef) -> bool:
    """Whether taking the adapter off gives the starting model back. Trained biases or embeddings would stay in it."""
    from factual_dpo.models.loading import is_for_text_part

    if ref.trained is None or not is_adapter(ref.trained) or ref.base.files.adapter:
        return False
    config = adapter_config(ref.trained)
    return (
        all(".lora_" in name for name in adapter_shapes(ref.trained))
        and config.get("init_lora_weights", True) in (True, False, "gaussian")
        and not config.get("layer_replication")
        and not is_for_text_part(ref.files)
    )
