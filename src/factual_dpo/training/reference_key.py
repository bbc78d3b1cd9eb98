"""A name for the reference model that changes exactly when its log-probs can."""

import json
from typing import Any

import torch
import xxhash

from factual_dpo.logprobs.forward import causal_lm_of

REFERENCE_ADAPTER = "ref"  # TRL's frozen copy of an adapter that training continues

# Parts of a model's config that no log-prob depends on.
_BOOKKEEPING = {"_name_or_path", "transformers_version", "architectures", "use_cache", "dtype"}
_BOOKKEEPING |= {"pad_token_id", "bos_token_id", "eos_token_id"}
_ADAPTER_SCALING = ("peft_type", "lora_alpha", "alpha_pattern", "use_rslora", "use_dora")


def reference_fingerprint(model: Any, *, precision: str) -> str:
    """Of the weights themselves, not of where they came from. The adapter being trained is not part of it."""
    config = {key: value for key, value in causal_lm_of(model).config.to_dict().items() if key not in _BOOKKEEPING}
    settings = {"config": config, "precision": precision}
    adapters = getattr(model, "peft_config", {})
    weights = {
        name.replace(".base_layer", "").replace(".original_module", ""): tensor
        for name, tensor in causal_lm_of(model).state_dict().items()
        if not adapters.keys() & set(name.split("."))
    }
    if starting := _starting_adapter(model):
        weights |= starting
        settings["adapter"] = {key: getattr(adapters[REFERENCE_ADAPTER], key, None) for key in _ADAPTER_SCALING}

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
