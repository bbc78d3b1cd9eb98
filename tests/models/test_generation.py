import pytest
import torch

from factual_dpo.errors import UserError
from factual_dpo.models.chat import open_chat, reply_locally
from factual_dpo.models.generation import _pick, generate
from factual_dpo.models.loading import load_causal_lm
from factual_dpo.models.replies import Prompt, Sampling
from tests.scripted_chat import replies_to

PROMPTS = [[5, 9, 200], [17, *range(40, 60)], [300], [8, 8, 8, 8, 8, 8, 31]]
STOPS = list(range(0, 384, 5))  # many, so that rows end at different steps


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "llama"])
def test_greedy_batches_equal_transformers_one_prompt_at_a_time(tiny_model, family):
    model, tokenizer = load_causal_lm(tiny_model(family))
    stops = model.generation_config.eos_token_id = [*STOPS, tokenizer.eos_token_id]
    ours = generate(model, tokenizer, PROMPTS, max_new_tokens=12, samples=2, batch_size=6)
    for prompt, samples in zip(PROMPTS, ours, strict=True):
        inputs = torch.tensor([prompt])
        plain = model.generate(inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=12, do_sample=False)
        tokens = plain[0, len(prompt) :].tolist()
        body = [token for token in tokens if token not in stops]
        expected = (tokenizer.decode(body, skip_special_tokens=True), len(body), tokens[-1] in stops)
        assert [(each.text, each.tokens, each.finished) for each in samples] == [expected] * 2
    assert len({samples[0].tokens for samples in ours}) > 1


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
    monkeypatch.delattr("factual_dpo.models.loading.load_causal_lm")
    assert replies_to(open_chat(folder), ["Rome?"], 5) == [first]


def test_a_long_prompt_is_not_batched_with_many(tiny_model):
    model, tokenizer = load_causal_lm(tiny_model())
    shapes = []
    model.register_forward_pre_hook(lambda _, __, inputs: shapes.append(inputs["input_ids"].shape), with_kwargs=True)
    generate(model, tokenizer, [[7] * 1500, *([n, 9] for n in range(31))], max_new_tokens=1)
    generate(model, tokenizer, [[n] * 1100 for n in range(4)], max_new_tokens=1, batch_size=4)
    assert shapes == [(1, 1500), (31, 2), (3, 1100), (1, 1100)]


def test_no_answer_goes_past_the_window(tiny_model):
    model, tokenizer = load_causal_lm(tiny_model(max_position_embeddings=64))
    prompts = [[7] * 64, [7] * 60, [7] * 56]
    (past,), (reaches,), (fits,) = generate(model, tokenizer, prompts, max_new_tokens=8)
    assert "64 tokens" in past.error and reaches.error == past.error and (fits.error, fits.tokens) == (None, 8)
    model.generation_config.eos_token_id = list(range(384))
    assert generate(model, tokenizer, [[7] * 60], max_new_tokens=8)[0][0].finished


def test_nan_logits_and_a_refusing_template_fail_only_their_prompt(tiny_model):
    model, tokenizer = load_causal_lm(tiny_model())
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no system') }}{% endif %}"
    tokenizer.chat_template = refusal + tokenizer.chat_template
    model.get_input_embeddings().weight.data[tokenizer.encode("~")] = torch.nan
    user = {"role": "user", "content": "Rome?"}
    prompts = [[{"role": "system", "content": "Hi"}, user], [user | {"content": "~"}], [user]]
    (refused,), (broken,), (fine,) = reply_locally(model, tokenizer, list(map(Prompt, prompts)), Sampling(3), 8)
    assert refused.text is broken.text is None and "no system" in refused.error and "NaN" in broken.error
    assert fine.text and fine.tokens == 3
