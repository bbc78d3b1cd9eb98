import re

import pytest
import torch

from factual_dpo.errors import UserError
from factual_dpo.logprobs.forward import takes_tree
from factual_dpo.models import generation
from factual_dpo.models.decoders import Bundle, PaddedDecoder, TreeDecoder
from factual_dpo.models.generation import _padded_batches, _pick, _tree_batches, generate
from factual_dpo.models.ref import Loader, ModelRef
from factual_dpo.models.replies import Prompt, Sampling
from tests import tiny
from tests.parts import load_causal_lm, open_chat
from tests.scripted_chat import replies_to

PROMPTS = [[5, 9, 200], [17, *range(40, 60)], [300], [8, 8, 8, 8, 8, 8, 31]]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
STOPS = list(range(0, 384, 5))  # many, so that rows end at different steps


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "llama", *tiny.PARTICULARS])
def test_greedy_batches_equal_transformers_one_prompt_at_a_time(tiny_model, family):
    model, tokenizer = load_causal_lm(tiny_model(family), device="cpu")
    stops = model.generation_config.eos_token_id = [*STOPS, tokenizer.eos_token_id]
    ours = generate(model, tokenizer, PROMPTS, max_new_tokens=12, samples=2, batch_size=6)
    for prompt, samples in zip(PROMPTS, ours, strict=True):
        inputs = torch.tensor([prompt])
        plain = model.generate(inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=12, do_sample=False)
        tokens = plain[0, len(prompt) :].tolist()
        body = [token for token in tokens if token not in stops]
        expected = (tokenizer.decode(body, skip_special_tokens=True), len(body), tokens[-1] in stops)
        assert [(each.text, each.tokens, each.finished) for each in samples] == [expected] * 2
    assert len({samples[0].tokens for samples in ours}) > 1 and model.fault_of_tree is None


def test_a_stop_string_ends_an_answer_with_the_token_that_completes_it(tiny_model):
    model, tokenizer = load_causal_lm(tiny_model())
    whole = [only.text for (only,) in generate(model, tokenizer, PROMPTS, max_new_tokens=30)]
    stop = next(found for found in re.findall(r"[ -~]{4}", whole[0][3:]) if found not in whole[1])
    (first,), (second,), *_ = generate(model, tokenizer, PROMPTS, max_new_tokens=30, stop_strings=[stop])
    shorter = generate(model, tokenizer, PROMPTS[:1], max_new_tokens=first.tokens - 1)[0][0]
    assert first.finished and stop in first.text and stop not in shorter.text and whole[0].startswith(first.text)
    assert second.text == whole[1]


def test_a_sample_depends_on_its_seed_and_not_on_its_batch(tiny_model):
    model, tokenizer = load_causal_lm(tiny_model())
    model.generation_config.eos_token_id = STOPS
    options = {"max_new_tokens": 10, "temperature": 1.0, "samples": 3}
    together = generate(model, tokenizer, PROMPTS, **options)
    assert together == [generate(model, tokenizer, [prompt], **options)[0] for prompt in PROMPTS]
    assert together != generate(model, tokenizer, PROMPTS, seed=1, **options)
    assert len({sample.text for sample in together[0]}) == 3


def test_draws_follow_the_tempered_distribution():
    logits = torch.tensor([1.0, -torch.inf, 0.0, 2.0])
    picked = _pick(logits.expand(1000, 4), torch.arange(1000) / 1000, temperature=2.0)
    assert (picked.bincount() / 1000).tolist() == pytest.approx((logits / 2).softmax(0).tolist(), abs=2e-3)


def test_an_adapter_folder_loads_its_base(tiny_model, tmp_path):
    from peft import LoraConfig, get_peft_model

    base, tokenizer = load_causal_lm(tiny_model())
    untrained = generate(base, tokenizer, PROMPTS, max_new_tokens=6)
    adapted = get_peft_model(base, LoraConfig(target_modules=["v_proj"], lora_alpha=64, init_lora_weights=False))
    adapted.save_pretrained(tmp_path)
    loaded = generate(*load_causal_lm(tmp_path), PROMPTS, max_new_tokens=6)
    assert loaded == generate(adapted.eval(), tokenizer, PROMPTS, max_new_tokens=6) != untrained


def test_a_folder_without_a_model_is_named(tmp_path):
    with pytest.raises(UserError, match="Cannot load the model"):
        load_causal_lm(tmp_path)


def test_a_local_chat_is_cached_and_never_cuts_a_prompt(tiny_model, monkeypatch):
    folder = tiny_model(max_position_embeddings=64)
    first, too_long = replies_to(open_chat(folder), ["Rome?", "the river " * 100], 5)
    assert first and too_long is None
    monkeypatch.delattr(ModelRef, "load")
    assert replies_to(open_chat(folder), ["Rome?"], 5) == [first]


@pytest.mark.parametrize("batches", [_tree_batches, _padded_batches])
def test_batches_are_bounded_by_tokens(batches):
    prompts = dict(enumerate([[7] * 1500, *([n, 9] for n in range(31))]))
    long, *short = batches(prompts, 1, 1, 2)
    assert long == [(0, long[0][1])] and sorted(index for batch in short for index, _ in batch) == list(range(1, 32))
    assert list(map(len, batches({n: [n] * 1100 for n in range(4)}, 1, 1, 4))) == [3, 1]


def test_a_passage_is_read_once_for_all_its_questions_and_samples(tiny_model):
    model, tokenizer = load_causal_lm(tiny_model())
    generate(model, tokenizer, PROMPTS, max_new_tokens=1)  # with it, the check at start-up is over
    read = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].numel()))
    prompts = [[*range(100, 200), question, 9] for question in range(5)]
    generate(model, tokenizer, prompts, max_new_tokens=1, temperature=1.0, samples=4)
    assert read == [100 + 5 * 2]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["qwen3", "gemma2", "mistral"])
def test_samples_on_the_tree_equal_those_of_the_models_own_cache(tiny_model, monkeypatch, family, device):
    model, tokenizer = load_causal_lm(tiny_model(family), dtype="float32", device=device)
    model.generation_config.eos_token_id = STOPS
    options = {"max_new_tokens": 10, "temperature": 1.0, "samples": 11}  # more than one bundle holds
    on_tree = generate(model, tokenizer, PROMPTS, **options)
    assert model.fault_of_tree is None
    monkeypatch.setattr(generation, "takes_tree", lambda *_: False)
    assert on_tree == generate(model, tokenizer, PROMPTS, **options)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["qwen3", "gemma3"])
def test_in_bf16_each_step_has_the_logits_of_the_models_own_cache(tiny_model, family, device):
    model, _ = load_causal_lm(tiny_model(family), dtype="bfloat16", device=device)
    assert takes_tree(model, 64)
    bundles, logits = [Bundle(prompt, 2) for prompt in PROMPTS], []
    for decoder in (TreeDecoder(model, bundles, 4), PaddedDecoder(model, bundles)):
        with torch.no_grad():
            steps = [decoder.read(), *(decoder.go_on(kept, kept) for kept in ([0, 1, 3, 4, 7], [1, 2, 4], [2]))]
        logits.append(torch.cat(steps).float())
    assert (logits[0] - logits[1]).norm() < 2**-5 * logits[1].norm()  # four units in the last place


def test_no_answer_goes_past_the_window(tiny_model):
    model, tokenizer = load_causal_lm(tiny_model(max_position_embeddings=64))
    prompts = [[7] * 64, [7] * 60, [7] * 56]
    (past,), (reaches,), (fits,) = generate(model, tokenizer, prompts, max_new_tokens=8)
    assert "64 tokens" in past.error and reaches.error == past.error and (fits.error, fits.tokens) == (None, 8)
    model.generation_config.eos_token_id = list(range(384))
    assert generate(model, tokenizer, [[7] * 60], max_new_tokens=8)[0][0].finished


def test_nan_logits_and_a_refusing_template_fail_only_their_prompt(tiny_model, monkeypatch):
    model, tokenizer = load_causal_lm(tiny_model())
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no system') }}{% endif %}"
    tokenizer.chat_template = refusal + tokenizer.chat_template
    model.get_input_embeddings().weight.data[tokenizer.encode("~")] = torch.nan
    user = {"role": "user", "content": "Rome?"}
    prompts = [[{"role": "system", "content": "Hi"}, user], [user | {"content": "~"}], [user]]
    monkeypatch.setattr(Loader, "load", lambda *_: (model, tokenizer))
    (refused,), (broken,), (fine,) = open_chat(tiny_model()).sample(list(map(Prompt, prompts)), Sampling(3))
    assert refused.text is broken.text is None and "no system" in refused.error and "NaN" in broken.error
    assert fine.text and fine.tokens == 3
