"""Tiny random verifiers, of the real ones' architectures."""

from collections import Counter

import torch
from tokenizers import processors
from transformers import AutoModelForTokenClassification, ModernBertConfig

from factual_dpo.models.ref import ModelRef
from factual_dpo.verifiers import matching
from factual_dpo.verifiers.entailment import ENGLISH_NLI, MULTILINGUAL_NLI, QNLI, Entailment
from factual_dpo.verifiers.evidence import stems_of
from factual_dpo.verifiers.terms import terms
from tests import tiny

LABELS = ("contradiction", "ENTAILMENT", "neutral")


class WordEntailer:
    """A hypothesis follows if the premise has all of its words, as often."""

    def fits(self, hypothesis):
        return len(hypothesis) < 1000

    def read(self, pairs):
        return [
            Entailment(float(Counter(terms(hypothesis)) <= Counter(terms(premise)))) for premise, hypothesis in pairs
        ]


class SharedWord(WordEntailer):
    """A text answers a question if they have a word of some length in common."""

    def read(self, pairs):
        return [Entailment(float(any(len(stem) > 3 for stem in {*stems_of(a)} & {*stems_of(b)}))) for a, b in pairs]


def stand_in_for_default_nli(monkeypatch):
    defaults = {ENGLISH_NLI: WordEntailer(), MULTILINGUAL_NLI: WordEntailer(), QNLI: SharedWord()}
    load, fetch = matching.shared_entailer, ModelRef.fetch
    monkeypatch.setattr(matching, "shared_entailer", lambda model, size: defaults.get(model.name) or load(model, size))
    monkeypatch.setattr(ModelRef, "fetch", lambda model: None if model.name in defaults else fetch(model))


def tiny_default_nli_in(folder, monkeypatch):
    """For child processes, which no patch reaches: a folder that has a model's name comes before the Hub."""
    for name in (ENGLISH_NLI, MULTILINGUAL_NLI):
        save_nli_model(folder / name, window=512)
    monkeypatch.chdir(folder)


def save_nli_model(folder, labels=LABELS, window=96, **settings):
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
        **settings,
    )
    torch.manual_seed(0)
    DebertaV2ForSequenceClassification(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_classifier(folder, model_type):
    """Two classes without names. Like the real ones, DeBERTa counts only distances, and RoBERTa has 514 positions."""
    import torch
    from transformers import AutoConfig, AutoModelForSequenceClassification

    shape = {"vocab_size": 384, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    shape |= {"num_attention_heads": 2, "initializer_range": 0.2, "pad_token_id": 0, "max_position_embeddings": 514}
    if model_type == "deberta-v2":
        shape |= {"pooler_hidden_size": 32, "position_biased_input": False, "relative_attention": True}
    torch.manual_seed(0)
    AutoModelForSequenceClassification.from_config(AutoConfig.for_model(model_type, **shape)).save_pretrained(folder)
    tiny.make_tokenizer("qwen2").save_pretrained(folder)
    return str(folder)


def save_text_to_text(folder):
    import torch
    from transformers import T5Config, T5ForConditionalGeneration

    shape = {"vocab_size": 384, "d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2}
    torch.manual_seed(0)
    T5ForConditionalGeneration(T5Config(**shape, decoder_start_token_id=0, eos_token_id=2)).save_pretrained(folder)
    tiny.make_tokenizer("qwen2").save_pretrained(folder)
    return str(folder)


def save_span_detector(folder, window=640):
    tokenizer, signs = tiny.make_tokenizer("qwen2"), ("<|im_start|>", "<|im_end|>")
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="{} $A {}".format(*signs),
        pair="{0} $A {1} $B {1}".format(*signs),
        special_tokens=[(sign, tokenizer.convert_tokens_to_ids(sign)) for sign in signs],
    )
    shape = {"vocab_size": 384, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    shape |= {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")}
    config = ModernBertConfig(**shape, num_attention_heads=2, max_position_embeddings=window, initializer_range=0.3)
    torch.manual_seed(0)
    AutoModelForTokenClassification.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
