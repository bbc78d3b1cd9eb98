"""Describe the base that an adapter trains on, and refuse the adapter on any other."""

from pathlib import Path
from typing import Any

from factual_dpo.errors import UserError
from factual_dpo.models.files import ORIGIN_FILE, Origin, adapter_shapes, folder_hash

_SAMPLED_VALUES = 16


def four_bit_of(quantization: Any) -> tuple[str, bool] | None:
    """The type of a bitsandbytes config or its dict, and whether it is nested."""
    given = quantization.to_dict() if hasattr(quantization, "to_dict") else quantization or {}
    kind = given.get("bnb_4bit_quant_type", "fp4"), given.get("bnb_4bit_use_double_quant", False)
    return kind if given.get("load_in_4bit") else None


def plain_name(name: str) -> str:
    """A base weight's name without PEFT's wrappers."""
    return name.removeprefix("base_model.model.").replace(".base_layer", "").replace(".original_module", "")


def trained_base_weights(model: Any) -> list[str]:
    """Of a model with an adapter: those that train although they are not the adapter's, such as LoRA's `bias`."""
    return [name for name, weight in _base_weights(model).items() if weight.requires_grad]


def describe_base(model: Any) -> dict[str, Any]:
    """Fields of an `Origin`, for a model with an adapter, before it trains."""
    is_local = model.name_or_path and Path(model.name_or_path, "config.json").exists()
    return {
        "dtype": str(model.dtype).removeprefix("torch."),
        "four_bit": four_bit_of(getattr(model.config, "quantization_config", None)),
        "base_files": folder_hash(model.name_or_path) if is_local else None,
        "trained_base_weights": trained_base_weights(model),
        "base_sample": {
            name: (len(weight), weight[0, :_SAMPLED_VALUES].tolist())
            for name, weight in _matrices(model).items()
            if not weight.requires_grad
        },
    }


def refuse_unsaved_weights(adapter: Path) -> None:
    saved = {plain_name(name) for name in adapter_shapes(adapter)}
    if lost := [name for name in Origin.read(adapter).trained_base_weights if name not in saved]:
        raise UserError(
            f"{adapter} is not the whole of what was trained: {', '.join(lost[:4])} trained too, and PEFT did not "
            "save that. Train again with those modules in the adapter's `modules_to_save`."
        )


def refuse_other_base(model: Any, adapter: Path) -> None:
    """Finds a Hub model that has moved on, and a base that was changed in memory, as by merging an earlier adapter."""
    import torch

    refuse_unsaved_weights(adapter)
    matrices = _matrices(model)
    for name, (rows, values) in Origin.read(adapter).base_sample.items():
        if name not in matrices:
            continue
        then, now = torch.tensor(values), matrices[name][0, : len(values)].detach().float().cpu()
        # Either may have been rounded to either half precision.
        same = (then.bfloat16() == now.bfloat16()) | (then.half() == now.half())
        if rows != len(matrices[name]) or same.float().mean() < 0.5:
            raise UserError(
                f"The adapter {adapter} was trained on other weights than `{model.name_or_path}` has: {name} differs. "
                "If that model was changed before training, save it, name it as `base_model_name_or_path` in the "
                f"adapter's config, and delete {adapter / ORIGIN_FILE}. If it is on the Hub, set `revision` there."
            )


def _base_weights(model: Any) -> dict[str, Any]:
    adapters = getattr(model, "peft_config", {}).keys()
    return {
        plain_name(name): weight for name, weight in model.named_parameters() if not adapters & set(name.split("."))
    }


def _matrices(model: Any) -> dict[str, Any]:
    """The unquantised ones."""
    weights = _base_weights(model).items()
    return {
        name: weight
        for name, weight in weights
        if weight.ndim == 2 and weight.is_floating_point() and not (weight.is_meta or hasattr(weight, "quant_state"))
    }
