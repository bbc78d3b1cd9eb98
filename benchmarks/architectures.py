"""The three target models at full size with random weights, so that timing them needs no download."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

_KEYS = "model_type hidden_size num_hidden_layers num_attention_heads intermediate_size vocab_size"
SHAPES = {
    "qwen2.5-14b": ("qwen2", 5120, 48, 40, 13824, 152064),
    "qwen3-8b": ("qwen3", 4096, 36, 32, 12288, 151936),
    "llama3-8b": ("llama", 4096, 32, 32, 14336, 128256),
}


def config_of(name: str) -> Any:
    shape = dict(zip(_KEYS.split(), SHAPES[name], strict=True))
    return AutoConfig.for_model(**shape, num_key_value_heads=8, head_dim=128, tie_word_embeddings=False)


def build_model(name: str, dtype: torch.dtype) -> Any:
    """One of `SHAPES`, or any model by its Hub id or folder."""
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        if name in SHAPES:
            return AutoModelForCausalLM.from_config(config_of(name), dtype=dtype)
        return AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
