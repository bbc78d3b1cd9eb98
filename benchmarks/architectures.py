"""Published models at full size with random weights, so that timing them needs no download."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

_LEARNT_TOKENS = 16384
_KEYS = "model_type hidden_size num_hidden_layers num_attention_heads intermediate_size vocab_size"
_USUAL = {"num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": False}
_GEMMA = {"head_dim": 256, "tie_word_embeddings": True}
SHAPES = {
    "qwen2.5-14b": ("qwen2", 5120, 48, 40, 13824, 152064),
    "qwen3-8b": ("qwen3", 4096, 36, 32, 12288, 151936),
    "llama3-8b": ("llama", 4096, 32, 32, 14336, 128256),
    "mistral-7b": ("mistral", 4096, 32, 32, 14336, 32768),
    "gemma3-12b": ("gemma3_text", 3840, 48, 16, 15360, 262208),
    "gemma3-270m": ("gemma3_text", 640, 18, 4, 2048, 262144),
    "qwen3-30b-a3b": ("qwen3_moe", 2048, 48, 32, 6144, 151936),
    "tiny": ("qwen3", 32, 2, 2, 64, _LEARNT_TOKENS),  # to rehearse
}
_PARTICULARS: dict[str, dict[str, Any]] = {
    "tiny": {"num_key_value_heads": 1, "head_dim": 16},
    "mistral-7b": {"sliding_window": None},
    "gemma3-12b": _GEMMA | {"sliding_window": 1024},
    "gemma3-270m": _GEMMA | {"sliding_window": 512, "num_key_value_heads": 1},
    "qwen3-30b-a3b": {"num_key_value_heads": 4, "num_experts": 128, "moe_intermediate_size": 768},
}
_SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
_SIGLIP |= {"image_size": 896, "patch_size": 14, "vision_use_head": False}


def config_of(name: str) -> Any:
    shape = dict(zip(_KEYS.split(), SHAPES[name], strict=True))
    config = AutoConfig.for_model(**shape | _USUAL | _PARTICULARS.get(name, {}))
    return AutoConfig.for_model("gemma3", text_config=config, vision_config=_SIGLIP) if name == "gemma3-12b" else config


def build_model(name: str, dtype: torch.dtype) -> Any:
    """One of `SHAPES`, or any model by its Hub id or folder."""
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        if name in SHAPES:
            return AutoModelForCausalLM.from_config(config_of(name), dtype=dtype)
        return AutoModelForCausalLM.from_pretrained(name, dtype=dtype, use_kernels=False)  # they need a network


def quantise(model: Any) -> list[torch.Tensor]:
    """bitsandbytes' own layers, also on the meta device. Returns the scales, which are no parameters."""
    from bitsandbytes.functional import quantize_4bit
    from bitsandbytes.nn import Linear4bit, Params4bit

    scales = []
    for name, plain in list(model.model.named_modules()):
        if isinstance(plain, torch.nn.Linear):
            layer = Linear4bit(
                plain.in_features, plain.out_features, False, model.dtype, quant_type="nf4", device="meta"
            )
            packed, state = quantize_4bit(plain.weight.data, quant_type="nf4")
            layer.weight = Params4bit(packed, False, state, quant_type="nf4", bnb_quantized=True)
            layer.bias = plain.bias
            model.model.set_submodule(name, layer)
            scales.append(state.absmax)
    model.is_loaded_in_4bit = True
    return scales


def make_tokenizer(files: Iterable[Path], folder: Path) -> str:
    """For a machine that has none: byte-level BPE learnt from the benchmark's own text, with Qwen3's chat template."""
    from tokenizers import ByteLevelBPETokenizer
    from trl import __file__ as trl_file

    learnt, specials = ByteLevelBPETokenizer(), ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    lines = (line for file in files for line in file.read_text(encoding="utf-8").splitlines())
    learnt.train_from_iterator(lines, vocab_size=_LEARNT_TOKENS, special_tokens=specials, show_progress=False)
    template = (Path(trl_file).parent / "chat_templates" / "qwen3.jinja").read_text(encoding="utf-8")
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=learnt._tokenizer, pad_token=specials[0], eos_token=specials[2], chat_template=template
    )
    tokenizer.save_pretrained(folder)
    return str(folder)
