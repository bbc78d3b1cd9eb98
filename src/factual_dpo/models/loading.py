"""The one way that weights load, for training, the reference, evaluation, export and sampling.

A weight that matches nothing is an error. The libraries only warn of it, and go on with a model that nobody trained.
"""

import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch

from factual_dpo.errors import UserError
from factual_dpo.logprobs.attention import steer_sdpa
from factual_dpo.models.files import ModelFiles, adapter_shapes, explained_loading
from factual_dpo.models.gpus import default_device
from factual_dpo.models.origin import plain_name, refuse_other_base

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
# Of resized embeddings, PEFT saves every copy, even TRL's reference. Each gives way to the one that is stored after it.
_SPARE_COPIES = {r"\.modules_to_save\.([^.]+\.)?(?=[^.]+$)": ".original_module."}


def load_model(files: ModelFiles, *, trainable: bool = False, **options: Any) -> Any:
    """`options` are `from_pretrained`'s, with TRL's defaults."""
    model = load_base(files, **options)
    return attach_adapter(model, files.adapter, trainable=trainable) if files.adapter else model


def load_base(files: ModelFiles, *, as_stored: bool = False, **options: Any) -> Any:
    """Without the adapter, but of its class. TRL unpacks FP8 weights to train on them; `as_stored` does not."""
    from trl.trainer.utils import create_model_from_path

    steer_sdpa()
    kind = model_class(files)
    options = _without_hub_kernels(options)
    options |= {"revision": files.revision, "trust_remote_code": files.trust_remote_code}
    options |= {"output_loading_info": True, "ignore_mismatched_sizes": True}
    with explained_loading(files.base):
        if as_stored:
            model, report = kind.from_pretrained(files.base, **options)
        else:
            model, report = create_model_from_path(files.base, kind, **options)
    _refuse_missing(files.base, model, report)
    # The text model inside a larger checkpoint has no use for the rest.
    if report["unexpected_keys"] and not is_for_text_part(files):
        raise UserError(
            f"The model `{files.base}` has weights that match nothing in a {type(model).__name__}: "
            f"{_some(report['unexpected_keys'])}. Check its config.json. If they are not needed, load the model with "
            "transformers and save it again, which drops them."
        )
    keep_4bit_as_trained(model)
    return model


def load_as(kind: Any, files: ModelFiles, **options: Any) -> Any:
    """For a classifier, whose checkpoint often has spare layers. Those that it lacks would be filled at random."""
    steer_sdpa()
    options = _without_hub_kernels(options)
    with explained_loading(files.base):
        model, report = kind.from_pretrained(
            files.base, trust_remote_code=files.trust_remote_code, output_loading_info=True, **options
        )
    _refuse_missing(files.base, model, report)
    return model


def model_class(files: ModelFiles) -> Any:
    """The one that the checkpoint names, as in TRL. `AutoModelForCausalLM` may give one with other weight names."""
    import transformers

    config = files.config()
    named = getattr(transformers, (config.architectures or ["None"])[0], None)
    if is_for_text_part(files) or config.is_encoder_decoder:
        return transformers.AutoModelForCausalLM
    if named is None and "AutoModelForImageTextToText" in (getattr(config, "auto_map", None) or {}):
        return transformers.AutoModelForImageTextToText
    return named if named and named.can_generate() else transformers.AutoModelForCausalLM


def is_for_text_part(files: ModelFiles) -> bool:
    """Whether the adapter was trained on only the language model of a checkpoint that also takes images."""
    if not files.adapter or not any(name.startswith("model.layers.") for name in adapter_shapes(files.adapter)):
        return False
    config = files.config()
    return config.get_text_config() is not config


def attach_adapter(model: Any, folder: Path, *, trainable: bool = False) -> Any:
    from peft import PeftModel

    _resize_embeddings(model, folder)
    device = "cpu" if model.device.type == "meta" else str(model.device)
    renamed = getattr(model, "_checkpoint_conversion_mapping", {}) | _SPARE_COPIES
    try:
        adapted = PeftModel.from_pretrained(
            model,
            str(folder),
            is_trainable=trainable,
            torch_device=device,
            strict_adapter_check="error",
            key_mapping=renamed,
        )
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"The adapter {folder} does not fit `{model.name_or_path}`, a {type(model).__name__}: "
            f"{' '.join(str(error).split())[:400]}\nCheck that its files belong together, and that "
            "`base_model_name_or_path` in its config is the model that it was trained on."
        ) from None
    refuse_other_base(adapted, folder)
    return adapted


def weightless(files: ModelFiles, **options: Any) -> Any:
    """The base with its names and shapes alone, on the meta device."""
    kind, config = model_class(files), files.config(**options)
    with torch.device("meta"):
        if hasattr(kind, "from_config"):
            return kind.from_config(config, trust_remote_code=files.trust_remote_code)
        return kind(config)


def refuse_unfit_adapter(files: ModelFiles, **options: Any) -> None:
    """What `load_model` would refuse by names and shapes alone, without reading the base's weights."""
    model = weightless(files, **options)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that copying to the meta device does nothing
        if files.adapter:
            attach_adapter(model, files.adapter)


def stored_embeddings(model: Any, adapter: Path) -> list[tuple[int, ...] | None]:
    """The shapes of the input and the output embeddings, where the adapter brings its own."""
    names = {module: plain_name(name) for name, module in model.named_modules()}
    shapes = {plain_name(name): shape for name, shape in adapter_shapes(adapter).items()}
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    return [shapes.get(f"{names.get(end)}.weight") for end in ends]


def _resize_embeddings(model: Any, adapter: Path) -> None:
    """For an adapter that was trained with added tokens."""
    inputs, outputs = stored_embeddings(model, adapter)
    own, stored = model.get_input_embeddings().weight, inputs or outputs
    if stored and stored[0] != len(own):
        if not (inputs and (outputs or model.get_output_embeddings().weight is own)):
            raise UserError(
                f"The adapter {adapter} was trained with {stored[0]} tokens in place of {len(own)}, and holds only "
                "one of the two embedding matrices. Save it again with `save_embedding_layers=True`."
            )
        model.resize_token_embeddings(stored[0], mean_resizing=False)


def keep_4bit_as_trained(model: torch.nn.Module) -> None:
    """On some CPUs, one pass in eval mode makes bitsandbytes repack its weights for a bf16 kernel without gradients."""
    for module in model.modules():
        if getattr(module, "support_avx512bf16_for_cpu", False):
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]


def placement(dtype: str, device: str | None, four_bit: tuple[str, bool] | None = None) -> dict[str, Any]:
    """`from_pretrained`'s options for inference on one device."""
    from transformers import BitsAndBytesConfig

    device = device or default_device()
    options: dict[str, Any] = {"dtype": _resolve_dtype(dtype, device), "device_map": {"": device}}
    if four_bit:
        kind, nested = four_bit
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type=kind,
            bnb_4bit_use_double_quant=nested,
            bnb_4bit_compute_dtype=options["dtype"],
        )
    return options


def _without_hub_kernels(options: dict[str, Any]) -> dict[str, Any]:
    """Unless they are asked for. On CUDA, transformers would fetch and run their code, and fail in an offline job."""
    return {"use_kernels": "kernel_config" in options} | options


def _resolve_dtype(dtype: str, device: str) -> torch.dtype:
    if dtype == "auto":
        if torch.device(device).type == "cpu":
            return torch.float32
        # A T4 or a V100 only emulates bf16, many times as slowly.
        emulated = torch.device(device).type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.float16 if emulated else torch.bfloat16
    if dtype not in _DTYPES:
        raise UserError(f"`dtype` is `{dtype}`. Use auto, {', '.join(_DTYPES)}.")
    return _DTYPES[dtype]


def _refuse_missing(name: str, model: Any, report: Mapping[str, Any]) -> None:
    if missing := {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}:
        shaped = " of the right shape" if report["mismatched_keys"] else ""
        raise UserError(
            f"The model `{name}` has no weights{shaped} for {_some(missing)}, so it is not a "
            f"{type(model).__name__}. Name a model that was trained for this job."
        )


def _some(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:4])
