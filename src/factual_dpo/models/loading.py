"""Loading models for inference."""

from pathlib import Path
from typing import Any

import torch

from factual_dpo.errors import UserError
from factual_dpo.logprobs.cpu_linear import use_fast_linears
from factual_dpo.models.files import explained_loading, load_tokenizer

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def load_causal_lm(
    name_or_folder: str | Path,
    *,
    dtype: str = "auto",
    device: str | None = None,
    revision: str | None = None,
    four_bit: tuple[str, bool] | None = None,
    trust_remote_code: bool = False,
) -> tuple[Any, Any]:
    """A model in eval mode and its tokenizer. An adapter's folder loads its base too, at `revision`."""
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    name = base = str(name_or_folder)
    is_adapter = (Path(name) / "adapter_config.json").is_file()
    if is_adapter:
        from peft import PeftConfig, PeftModel

        adapter = PeftConfig.from_pretrained(name)
        base, revision = adapter.base_model_name_or_path, revision or adapter.revision

    device = device or default_device()
    options: dict[str, Any] = {"revision": revision, "trust_remote_code": trust_remote_code}
    tokenizer = load_tokenizer(name if (Path(name) / "tokenizer_config.json").is_file() else base, **options)
    if four_bit:
        kind, nested = four_bit
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type=kind,
            bnb_4bit_use_double_quant=nested,
            bnb_4bit_compute_dtype=_resolve_dtype(dtype, device),
        )
    model = load_weights(AutoModelForCausalLM, base, dtype=dtype, device=device, **options)
    if is_adapter:
        model = PeftModel.from_pretrained(model, name, torch_device=device)
    use_fast_linears(model)
    return model.eval(), tokenizer


def load_weights(model_class: Any, name: str, *, dtype: str, device: str | None, **options: Any) -> Any:
    """`from_pretrained`, but a layer that the checkpoint lacks is an error: transformers would fill it at random."""
    device = device or default_device()
    with explained_loading(name):
        model, loading = model_class.from_pretrained(
            name, dtype=_resolve_dtype(dtype, device), device_map={"": device}, output_loading_info=True, **options
        )
    if missing := sorted(loading["missing_keys"]):
        raise UserError(
            f"The model `{name}` has no weights for {', '.join(missing[:4])}, so it is not a "
            f"{type(model).__name__}. Name a model that was trained for this job."
        )
    return model.eval()


def default_device() -> str:
    return "cuda:0" if torch.cuda.is_available() else "cpu"


def visible_devices() -> list[str]:
    return [f"cuda:{index}" for index in range(torch.cuda.device_count())] or ["cpu"]


def _resolve_dtype(dtype: str, device: str) -> torch.dtype:
    if dtype == "auto":
        return torch.float32 if torch.device(device).type == "cpu" else torch.bfloat16
    if dtype not in _DTYPES:
        raise UserError(f"`dtype` is `{dtype}`. Use auto, {', '.join(_DTYPES)}.")
    return _DTYPES[dtype]
