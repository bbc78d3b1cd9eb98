"""A tiny random NLI model of the default one's architecture."""

from tests import tiny

LABELS = ("contradiction", "ENTAILMENT", "neutral")


def save_nli_model(folder, labels=LABELS, window=96):
    import torch
    from tokenizers import processors
    from transformers import DebertaV2Config, DebertaV2ForSequenceClassification

    tokenizer = tiny.make_tokenizer("qwen2")
    start, end = "<|im_start|>", "<|im_end|>"
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{start} $A {end}",
        pair=f"{start} $A {end} $B {end}",
        special_tokens=[(token, tokenizer.convert_tokens_to_ids(token)) for token in (start, end)],
    )
    config = DebertaV2Config(
        vocab_size=384,
        hidden_size=32,
        pooler_hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=window,
        initializer_range=0.4,  # large enough that scores spread over (0, 1)
        id2label=dict(enumerate(labels)),
    )
    torch.manual_seed(0)
    DebertaV2ForSequenceClassification(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
