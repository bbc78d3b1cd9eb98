import pytest
from peft import get_peft_model
from transformers import AutoModelForCausalLM, set_seed

from tests import tiny
from tests.training.trainers import assert_same, lora, oracle, ours, swapped, update

ROWS = tiny.make_pairs(10)  # so the last step of an epoch is short


@pytest.mark.parametrize("family", ["qwen3", "smollm2"], ids=["untied", "tied"])
@pytest.mark.parametrize("peft", ["lora", None])
@pytest.mark.parametrize("label_flipping", [True, False])
def test_several_steps_equal_trls(tiny_model, tmp_path, family, peft, label_flipping):
    job = {"factuality_lambda": 5.0, "label_flipping": label_flipping, "peft": peft, "num_train_epochs": 2}
    job["learning_rate"] = 0.05 if peft else 0.01
    expected = update(oracle(tiny_model(family), tmp_path, ROWS, **job))
    for packing in (True, False):
        trainer = ours(tiny_model(family), tmp_path, ROWS, packing=packing, max_tokens_per_pack=150, **job)
        assert trainer._packer.packed == packing
        assert trainer.ref_model is None
        assert_same(update(trainer), expected)


GRADED = [row | {"h_w": (n * 3 % 10) / 10, "h_l": (n * 7 % 9) / 8} for n, row in enumerate(ROWS)]


@pytest.mark.parametrize(
    ("rows", "job"),
    [
        (GRADED, {}),
        (ROWS, {"loss_type": ["sigmoid", "sft"], "loss_weights": [0.7, 0.2]}),
        (ROWS, {"loss_weights": [0.5], "beta": 0.3}),
        (ROWS, {"max_grad_norm": 0.1, "data_seed": 7, "activation_checkpointing": True}),
        (ROWS, {"train_sampling_strategy": "sequential", "max_steps": 4}),
        (ROWS[:8], {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}),
        ([row | {"prompt": "the king?", "chosen": "old " * 20 + row["chosen"]} for row in ROWS], {"max_length": 30}),
    ],
    ids=["graded", "sft", "weights", "clipped", "sequential", "accumulated", "truncated"],
)
def test_honoured_options_equal_trls(tiny_model, tmp_path, rows, job):
    expected = update(oracle(tiny_model("llama"), tmp_path, rows, factuality_lambda=5.0, **job))
    trainer = ours(tiny_model("llama"), tmp_path, rows, factuality_lambda=5.0, max_tokens_per_pack=100, **job)
    assert_same(update(trainer), expected)


def test_an_explicit_reference_model_is_used(tiny_model, tmp_path):
    from trl import DPOConfig, DPOTrainer

    from tests.training.trainers import SETTINGS, chat

    def other():
        return AutoModelForCausalLM.from_pretrained(tiny_model("llama", seed=1))

    settings = {"label_flipping": False, "peft": None, "learning_rate": 0.01}
    args = DPOConfig(tmp_path, **SETTINGS | {"learning_rate": 0.01})
    expected = update(DPOTrainer(tiny_model("llama"), other(), args, train_dataset=chat(ROWS)))
    trainer = ours(tiny_model("llama"), tmp_path, ROWS, trainer_options={"ref_model": other()}, **settings)
    assert_same(update(trainer), expected)


def test_a_continued_adapter_is_its_own_reference(tiny_model, tmp_path):
    def adapted():
        set_seed(0)
        return get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_model("qwen2")), lora(init_lora_weights=False))

    job = {"factuality_lambda": 5.0, "peft": None}
    assert_same(update(ours(adapted(), tmp_path, ROWS, **job)), update(oracle(adapted(), tmp_path, ROWS, **job)))


def test_trls_metrics_have_trls_values(tiny_model, tmp_path):
    theirs = oracle(tiny_model("qwen2"), tmp_path, ROWS, label_flipping=False)
    trainer = ours(tiny_model("qwen2"), tmp_path, ROWS, label_flipping=False, max_tokens_per_pack=150)
    theirs.train()
    trainer.train()
    # The first step's accuracy is the sign of rounding noise.
    for found, expected in zip(trainer.state.log_history[1:3], theirs.state.log_history[1:3], strict=True):
        assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("label_flipping", [True, False])
def test_rows_stored_flipped_are_put_back_first(tiny_model, tmp_path, label_flipping):
    stored = [swapped(row) | {"flipped": True} if row["h_w"] > row["h_l"] else row | {"flipped": False} for row in ROWS]
    job = {"factuality_lambda": 5.0, "label_flipping": label_flipping}
    expected = update(oracle(tiny_model(), tmp_path, ROWS, **job))
    assert_same(update(ours(tiny_model(), tmp_path, stored, **job)), expected)


def test_unlabelled_pairs_train_as_plain_dpo(tiny_model, tmp_path):
    bare = [{name: row[name] for name in ("prompt", "chosen", "rejected")} for row in ROWS]
    expected = update(oracle(tiny_model(), tmp_path, ROWS, label_flipping=False))
    assert_same(update(ours(tiny_model(), tmp_path, bare)), expected)
