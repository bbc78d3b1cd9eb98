"""What is chosen for a GPU, as far as a CPU can show it."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification
from transformers.integrations import sdpa_attention

from factual_dpo import FactualDPOConfig, FactualDPOTrainer
from factual_dpo.bundled import bundled
from factual_dpo.errors import UserError
from factual_dpo.logprobs import attention
from factual_dpo.models.ref import ModelRef
from factual_dpo.recipes.reading import read_recipe
from factual_dpo.training.machine import check_machine
from factual_dpo.training.memory import describe_memory
from tests import tiny
from tests.parts import load_causal_lm
from tests.training.test_memory import config_of
from tests.training.test_nothing_is_lost import advised_flags
from tests.training.trainers import assert_same, chat, ours, update


@pytest.fixture
def calls(monkeypatch):
    """For each SDPA call, whether cuDNN could have taken it, and whether its heads were grouped."""
    seen, original = [], torch.nn.functional.scaled_dot_product_attention

    def watched(query, key, *args, **options):
        seen.append((torch.backends.cuda.cudnn_sdp_enabled(), options.get("enable_gqa", False)))
        with monkeypatch.context() as patched:  # a causal bias knows the function by its identity
            patched.setattr(torch.nn.functional, "scaled_dot_product_attention", original)
            return original(query, key, *args, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    monkeypatch.setattr(attention, "scaled_dot_product_attention", watched)
    monkeypatch.setattr(sdpa_attention, "use_gqa_in_sdpa", attention._transformers_would_group)
    torch.backends.cuda.enable_cudnn_sdp(True)  # as in a new process
    return seen


@pytest.mark.parametrize("packing", [True, False])
def test_cudnn_takes_no_call_of_training_or_of_a_layer_run_again(tiny_model, tmp_path, calls, packing):
    job = {"packing": packing, "max_steps": 1}
    ours(tiny_model(), tmp_path, **job).train()
    assert calls and not any(cudnn for cudnn, _ in calls)
    # The reference is cached now, so no pass of its own has set the mode.
    plain, checkpointed = (ours(tiny_model(), tmp_path, **job, activation_checkpointing=on) for on in (False, True))
    calls.clear()  # of the tree's check at start-up
    plain.train()
    once = len(calls)
    checkpointed.train()
    assert len(calls) == 3 * once and not any(cudnn for cudnn, _ in calls)


def test_cudnn_takes_no_call_of_decoding(tiny_model, calls):
    model, _ = load_causal_lm(tiny_model(), device="cpu")
    model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=3, min_new_tokens=3)
    assert calls == [(False, True)] * 6


def test_cudnn_takes_no_call_of_a_verifier(tiny_model, tmp_path, calls):
    AutoModelForSequenceClassification.from_pretrained(tiny_model()).save_pretrained(tmp_path)
    ModelRef(str(tmp_path), device="cpu").load(AutoModelForSequenceClassification)(torch.tensor([[5, 6]]))
    assert calls == [(False, True)] * 2


@pytest.mark.parametrize("packing", [True, False])
def test_without_flash_the_key_heads_are_repeated(tiny_model, tmp_path, calls, monkeypatch, packing):
    def step():
        calls.clear()
        trainer = ours(tiny_model(), tmp_path, packing=packing, max_steps=1)
        trainer.model(input_ids=torch.tensor([[5, 6, 7]]))  # without padding, transformers passes no mask
        return update(trainer), any(grouped for _, grouped in calls)

    expected, grouped = step()
    assert grouped and not attention._has_flash(torch.empty(1, 2, 3, 16, device="meta"))
    monkeypatch.setattr(attention, "_has_flash", lambda states: False)
    found, grouped = step()
    assert not grouped
    assert_same(found, expected)


def test_emulated_bf16_is_refused_with_flags_that_work(tiny_model, tmp_path, monkeypatch):
    args = FactualDPOConfig(str(tmp_path), use_cpu=True, bf16=True)
    args.use_cpu, model = False, load_causal_lm(tiny_model(), device="cpu")[0]
    for module in (torch.cuda, torch.accelerator):
        monkeypatch.setattr(module, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    for asked in ({}, {"bf16": None, "dtype": "float32"}, {"bf16": False, "tf32": True}):
        with pytest.raises(UserError, match="no bf16") as refusal:
            check_machine(read_recipe(path := bundled("recipes/qwen3-8b/fdpo.yaml"), asked))
        followed = read_recipe(path, asked | advised_flags(str(refusal.value)))
        check_machine(followed)
        assert followed.model.fp16 and not followed.model.tf32
    with pytest.raises(UserError, match=r"no bf16.*fp16=True"):
        FactualDPOTrainer(model, args=args, train_dataset=chat(tiny.make_pairs(2)))


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, the answer is for that GPU")
def test_no_sharding_is_promised_for_4bit_weights():
    recipe = read_recipe(bundled("recipes/qwen2.5-14b/fdpo.yaml"), {"max_tokens_per_pack": 12000})
    text = describe_memory(recipe, config_of("qwen2.5-14b"))
    assert "24 GB: will not fit" in text and "Sharded" not in text and "fsdp" not in text
