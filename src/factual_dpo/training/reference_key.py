"""A name for the reference model that changes exactly when its log-probs can."""

import json
from typing import Any

import torch
import xxhash
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper

from factual_dpo.logprobs.families import causal_lm_of
from factual_dpo.models.origin import plain_name

REFERENCE_ADAPTER = "ref"  # TRL's frozen copy of an adapter that training continues

# Parts of a model's config that no log-prob depends on.
_BOOKKEEPING = {"_name_or_path", "transformers_version", "architectures", "use_cache", "dtype"}
_BOOKKEEPING |= {"pad_token_id", "bos_token_id", "eos_token_id"}
_ADAPTER_BOOKKEEPING = {"base_model_name_or_path", "revision", "inference_mode", "peft_version", "auto_mapping"}
_ADAPTED_LAYERS = (BaseTunerLayer, AuxiliaryTrainingWrapper)
_LAYER_STATE = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")


def reference_fingerprint(model: Any, *, precision: str) -> str:
    """Of the weights themselves, not of where they came from, and of every adapter that acts on them.

    A `PeftModel` is the one being trained: it counts with its starting adapter. Any other model counts as it stands.
    """
    config = {key: value for key, value in causal_lm_of(model).config.to_dict().items() if key not in _BOOKKEEPING}
    settings = {"config": config, "precision": precision}
    adapters = getattr(model, "peft_config", {})
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, _ADAPTED_LAYERS)}
    if isinstance(model, PeftModel):
        weights = {
            plain_name(name): tensor
            for name, tensor in causal_lm_of(model).state_dict().items()
            if not adapters.keys() & set(name.split("."))
        }
        if starting := _starting_adapter(model):
            weights |= starting
            scales = {
                name: layer.scaling.get(REFERENCE_ADAPTER)
                for name, layer in layers.items()
                if isinstance(layer, LoraLayer)
            }
            settings["adapter"] = [_adapter_settings(adapters[REFERENCE_ADAPTER]), scales]
    else:
        weights = model.state_dict()
        if layers:  # put on by transformers' `load_adapter`, or by PEFT's `inject_adapter_in_model`
            states = {name: [getattr(layer, key, None) for key in _LAYER_STATE] for name, layer in layers.items()}
            settings["adapter"] = [{name: _adapter_settings(own) for name, own in adapters.items()}, states]

    digest = xxhash.xxh3_128(json.dumps(settings, sort_keys=True, default=str).encode())
    for name, tensor in sorted(weights.items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _starting_adapter(model: Any) -> dict[str, torch.Tensor]:
    """Its weights; none for a fresh LoRA, whose B is zero, so that runs of every rank and seed share one reference."""
    weights = {name: tensor for name, tensor in model.state_dict().items() if REFERENCE_ADAPTER in name.split(".")}
    is_fresh = all(".lora_A." in name or (".lora_B." in name and not tensor.any()) for name, tensor in weights.items())
    return {} if is_fresh else weights


def _adapter_settings(config: Any) -> dict[str, Any]:
    settings = {key: value for key, value in config.to_dict().items() if key not in _ADAPTER_BOOKKEEPING}
    return {key: sorted(value) if isinstance(value, set) else value for key, value in settings.items()}
