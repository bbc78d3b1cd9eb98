"""The model that a trainer starts from is its own reference, and can change."""

import math

import pytest
import torch
from peft import PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from factual_dpo.errors import UserError
from factual_dpo.training.reference import reference_fingerprint
from tests import tiny
from tests.training.trainers import assert_same, chat, lora, ours, update, weights

LN_2 = pytest.approx(math.log(2), abs=1e-5)


@pytest.fixture
def base(tiny_model):
    return lambda: AutoModelForCausalLM.from_pretrained(tiny_model())


@pytest.fixture
def sft(base, tmp_path):
    torch.manual_seed(0)
    get_peft_model(base(), lora(init_lora_weights=False)).save_pretrained(tmp_path / "sft")
    return str(tmp_path / "sft")


def injected(model, folder, **options):
    model.load_adapter(folder, **options)
    return model


def first_loss(trainer):
    assert update(trainer).norm() > 0
    return trainer.state.log_history[0]["loss"]


@pytest.mark.parametrize("order", [1, -1])
def test_the_first_loss_is_ln_2_in_every_order_of_runs(tiny_model, base, sft, tmp_path, order):
    starts = [
        lambda: ours(injected(base(), sft, is_trainable=True), tmp_path, peft=None),
        lambda: ours(PeftModel.from_pretrained(base(), sft, is_trainable=True), tmp_path, peft=None),
        lambda: ours(sft, tmp_path, peft=None),
        lambda: ours(tiny_model(), tmp_path),
    ]
    assert [first_loss(start()) for start in starts[::order]] == [LN_2] * 4


def test_the_key_follows_what_is_active(base, sft):
    def key(model):
        return reference_fingerprint(model, precision="no")

    model = injected(base(), sft)
    keys = [key(base()), key(model)]
    model.load_adapter(sft, "model")  # a name that every weight's has in it
    keys.append(key(model))
    model.set_adapter(["default", "model"])
    keys.append(key(model))
    model.model.layers[0].mlp.up_proj.set_scale("default", 0.5)
    keys.append(key(model))
    model.model.norm.weight.data += 1
    keys.append(key(model))
    model.disable_adapters()
    keys.append(key(model))
    assert len(set(keys)) == len(keys)
    assert key(injected(base(), sft)) == keys[1]


def test_a_plain_model_and_a_fresh_lora_keep_their_stored_key():
    from tests.stored_studies import STORED

    stored = STORED / "format-1"
    (folder,) = (stored / "cache" / "reference").iterdir()
    model = AutoModelForCausalLM.from_pretrained(stored / "model")
    model.config.pad_token_id = 0
    assert reference_fingerprint(model, precision="no, tf32 False") == folder.name
    assert reference_fingerprint(get_peft_model(model, lora()), precision="no, tf32 False") == folder.name


@pytest.mark.parametrize(
    "options", [{"target_modules": ["embed_tokens", "q_proj"]}, {"trainable_token_indices": list(range(384))}]
)
def test_an_adapter_on_the_embeddings_is_its_own_reference(base, tmp_path, options):
    model = get_peft_model(base(), lora(**options))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight)
    assert first_loss(ours(model, tmp_path, peft=None)) == LN_2


def test_new_pairs_after_training_biases_meet_the_starting_biases(tiny_model, tmp_path):
    new, job = chat(tiny.make_pairs(4, seed=9)), {"peft": lora(bias="all"), "learning_rate": 0.5}
    early = ours(tiny_model("qwen2"), tmp_path, trainer_options={"eval_dataset": new}, cache_dir=tmp_path, **job)
    early.train()
    late = ours(tiny_model("qwen2"), tmp_path, **job | {"peft": lora(bias="all")})
    late.train()
    margin = early.evaluate()["eval_rewards/margins"]
    assert late.evaluate(new)["eval_rewards/margins"] == pytest.approx(margin, rel=1e-4)


def test_a_frozen_part_of_an_adapter_stays_frozen(base, tmp_path):
    model = get_peft_model(base(), lora(init_lora_weights=False))
    frozen = [weight.requires_grad_(False) for name, weight in model.named_parameters() if "lora_A" in name]
    ours(model, tmp_path, peft=None).train()
    assert not any(weight.requires_grad for weight in frozen)


def test_a_model_that_cannot_train_as_given_is_refused(base, sft, tmp_path):
    merged = PeftModel.from_pretrained(base(), sft, is_trainable=True)
    merged.merge_adapter()
    second = PeftModel.from_pretrained(base(), sft)
    second.add_adapter("new", lora())
    second.set_adapter("new")
    for model, peft, message in [
        (PeftModel.from_pretrained(base(), sft), None, "is_trainable=True"),
        (injected(base(), sft), None, "is_trainable=True"),
        (base().requires_grad_(False), None, "frozen"),
        (PeftModel.from_pretrained(base(), sft, "sft", is_trainable=True), None, "`sft`.*`adapter_name`"),
        (second, None, "`new`"),
        (injected(base(), sft), "lora", "`peft_config` would replace"),
        (sft, "lora", "`peft_config` would replace"),
        (merged, None, "unmerge_adapter"),
        (get_peft_model(base(), lora(init_lora_weights="pissa")), None, "pissa"),
    ]:
        with pytest.raises(UserError, match=message):
            ours(model, tmp_path, peft=peft)


def test_a_run_that_can_change_no_weight_is_refused(tiny_model, base, sft, tmp_path):
    stranger = torch.optim.SGD(base().parameters(), lr=0.1)
    for trainer, message in [
        (lambda: ours(tiny_model(), tmp_path, learning_rate=0.0), "`learning_rate` is 0"),
        (lambda: ours(tiny_model(), tmp_path, lr_scheduler_type="cosine", warmup_steps=0.1, max_steps=1), "warm-up"),
        (lambda: ours(base(), tmp_path, trainer_options={"optimizers": (stranger, None)}), "optimizer holds no"),
        (
            lambda: ours(
                PeftModel.from_pretrained(base(), sft), tmp_path, peft=None, trainer_options={"ref_model": base()}
            ),
            "is_trainable=True",
        ),
    ]:
        made = trainer()
        with pytest.raises(UserError, match=message):
            made.train()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda stored: stored.pop("model.norm.weight"), "no weights for model.norm.weight"),
        (lambda stored: stored.update({"model.norm.weight": torch.ones(3)}), "right shape for model.norm.weight"),
        (lambda stored: stored.update({"model.layers.2.mlp.up_proj.weight": torch.ones(3)}), "match nothing"),
    ],
)
def test_a_checkpoint_whose_weights_do_not_match_is_refused(tmp_path, change, message):
    folder = tiny.save_model(tmp_path / "model", "qwen3")
    stored = load_file(file := tmp_path / "model" / "model.safetensors")
    change(stored)
    save_file(stored, file.with_suffix(".new"), {"format": "pt"})
    file.with_suffix(".new").replace(file)
    with pytest.raises(UserError, match=message):
        ours(folder, tmp_path)
    if message == "match nothing":  # as it advises
        AutoModelForCausalLM.from_pretrained(folder).save_pretrained(tmp_path / "again")
        tiny.make_tokenizer("qwen3").save_pretrained(tmp_path / "again")
        assert first_loss(ours(str(tmp_path / "again"), tmp_path / "out")) == LN_2


def test_a_continued_adapter_resumes_exactly(sft, tmp_path):
    job = {"peft": None, "save_strategy": "steps", "save_steps": 1}
    whole = update(ours(sft, tmp_path / "whole", **job))
    resumed = ours(sft, tmp_path / "resumed", cache_dir=str(tmp_path / "cold"), **job)
    before = weights(resumed)
    resumed.train(str(tmp_path / "whole" / "checkpoint-1"))
    assert_same(weights(resumed) - before, whole)


def test_an_adapter_continued_on_another_loading_of_its_base_is_noted(tiny_model, tmp_path, capsys):
    ours(tiny_model(), tmp_path / "first", model_init_kwargs={"rms_norm_eps": 0.01}).save_model()
    ours(str(tmp_path / "first"), tmp_path / "same", peft=None, model_init_kwargs={"rms_norm_eps": 0.01})
    assert "other `model_init_kwargs`" not in capsys.readouterr().err
    ours(str(tmp_path / "first"), tmp_path / "other", peft=None)
    assert "other `model_init_kwargs`" in capsys.readouterr().err
