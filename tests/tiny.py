"""Tiny random models of the real architectures, with the real chat templates, and small synthetic pairs."""

import copy
import json
import random
from importlib.util import find_spec
from pathlib import Path

CHATML = {"specials": ["<|endoftext|>", "<|im_start|>", "<|im_end|>"], "eos": "<|im_end|>", "pad": "<|endoftext|>"}
LLAMA3 = {
    "specials": ["<|begin_of_text|>", "<|end_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"],
    "eos": "<|eot_id|>",
    "bos": "<|begin_of_text|>",
}
GEMMA = {
    "specials": ["<pad>", "<bos>", "<start_of_turn>", "<end_of_turn>", "<eos>"],
    "eos": "<eos>",  # its template ends a turn with another token
    "bos": "<bos>",
    "pad": "<pad>",
}
MISTRAL = {"specials": ["<s>", "</s>", "[INST]", "[/INST]"], "eos": "</s>", "bos": "<s>"}
FAMILIES = {  # model type, TRL's copy of the chat template, special tokens
    "qwen2": ("qwen2", "qwen2_5", CHATML),
    "qwen3": ("qwen3", "qwen3", CHATML),
    "llama": ("llama", "llama3", LLAMA3),
    "smollm2": ("llama", "smollm2", CHATML),
    "mistral": ("mistral", "mistral", MISTRAL),
    "gemma2": ("gemma2", "gemma", GEMMA),
    "gemma3": ("gemma3_text", "gemma3", GEMMA),
    "gemma3-vision": ("gemma3", "gemma3", GEMMA),
    "olmo2": ("olmo2", "smollm2", CHATML),
    "olmo3": ("olmo3", "olmo3_instruct", CHATML),
    "phi3": ("phi3", "smollm2", CHATML),
    "phi4-mini": ("phi3", "smollm2", CHATML),
    "smollm3": ("smollm3", "smollm2", CHATML),
    "qwen3-moe": ("qwen3_moe", "qwen3", CHATML),
    "qwen2-sliding": ("qwen2", "qwen2_5", CHATML),
}
WINDOW = {"sliding_window": 3}  # shorter than the prompts and the answers
ALTERNATING = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
GEMMA3 = ALTERNATING | {"query_pre_attn_scalar": 24}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.5] * 6, "long_factor": [4.0] * 6}
PARTICULARS = {  # what a family may do that Llama does not, turned on strongly enough to show
    "mistral": WINDOW,
    "gemma2": GEMMA3 | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3": GEMMA3 | {"final_logit_softcapping": 2.0},
    "gemma3-vision": GEMMA3,
    "olmo2": {},
    "olmo3": ALTERNATING,
    "phi3": WINDOW,
    "phi4-mini": {"rope_parameters": LONG_ROPE, "partial_rotary_factor": 0.75, "max_position_embeddings": 16384},
    "smollm3": ALTERNATING | {"use_sliding_window": True, "no_rope_layer_interval": 2},
    "qwen3-moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "qwen2-sliding": ALTERNATING | {"use_sliding_window": True},
}
VISION_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
WORDS = ["the", "river", "city", "is", "was", "north", "old", "of", "Paris", "Rome", "king", "stone", "blue", "not"]


def make_tokenizer(family):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    _, template, tokens = FAMILIES[family]
    template = (Path(find_spec("trl").origin).parent / "chat_templates" / f"{template}.jinja").read_text()
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=384, initial_alphabet=alphabet, special_tokens=tokens["specials"], show_progress=False
    )
    backend.train_from_iterator([" ".join(WORDS), *WORDS, "user", "assistant", "system"], trainer)
    if bos := tokens.get("bos"):
        backend.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, backend.token_to_id(bos))]
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=bos,
        eos_token=tokens["eos"],
        pad_token=tokens.get("pad"),
        chat_template=template,
    )


def save_model(folder, family, seed=0, **config):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    tokenizer = make_tokenizer(family)
    settings = {
        "vocab_size": 384,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "initializer_range": 0.1,  # large enough that attending to a wrong token shows
        "tie_word_embeddings": family == "smollm2",
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
    if family in PARTICULARS:
        settings |= {"pad_token_id": tokenizer.pad_token_id, **copy.deepcopy(PARTICULARS[family])}
    settings |= config
    if family == "gemma3-vision":
        tower = VISION_TOWER | {"image_size": 28, "patch_size": 14, "vision_use_head": False}
        settings = {"text_config": settings, "vision_config": tower, "mm_tokens_per_image": 4, "initializer_range": 0.1}
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(FAMILIES[family][0], **settings))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def make_pairs(count, seed=0):
    """Plain-string rows of uneven lengths, which go through all four label combinations."""
    rng = random.Random(seed)

    def words(most):
        return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))

    labels = [(0, 1), (1, 0), (0, 0), (1, 1)]
    return [
        {
            "prompt": f"{words(12)} {seed}-{row}?",
            "chosen": words(8) + ".",
            "rejected": words(8) + "!",
            "h_w": labels[row % 4][0],
            "h_l": labels[row % 4][1],
        }
        for row in range(count)
    ]


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def make_groups(count, seed=0):
    """Rows of two to four answers, with graded labels, ties, and false spans that follow accents and CJK."""
    rng = random.Random(seed)

    def sentence():
        return " ".join(rng.choices(WORDS, k=rng.randint(2, 5))) + "."

    def answer(h, preference):
        opening, claim = f"Café 東京 {sentence()} ", sentence()
        spans = [[len(opening), len(opening + claim)]] if h >= 0.5 else []
        return {"response": f"{opening}{claim} {sentence()}", "h": h, "preference": preference, "false_spans": spans}

    marks = [  # each answer's label and preference
        [(0, 1), (1, 3), (0.5, 2), (0.25, 0)],
        [(1, 1), (0, 1), (0, 1)],  # the raters tie
        [(1, 2), (0, 1)],
        [(0, 2), (1, 1), (0, 2), (1, 1)],  # two ties in both
        [(1, 0), (1, 2), (0.75, 1)],
    ]
    return [
        {"prompt": f"{sentence()} {seed}-{row}?", "answers": [answer(*each) for each in marks[row % len(marks)]]}
        for row in range(count)
    ]
