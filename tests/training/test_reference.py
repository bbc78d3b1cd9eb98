import threading

import numpy as np
import pytest
from peft import get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, set_seed

from factual_dpo.errors import UserError
from factual_dpo.training.reference import ReferenceCache
from tests import tiny
from tests.training.trainers import assert_same, chat, lora, ours, weights

ROWS = tiny.make_pairs(8)


def pairs_computed(trainer):
    trainer._fill_references()
    return trainer._reference.computed


def references_by_row(trainer):
    table = trainer._table(trainer.train_dataset)
    rows = np.split(trainer._reference.logps(table).numpy(), table.first_tokens[table.first_answers[1:-1]])
    return [row.tolist() for row in rows]


def adapted(folder, seed, **options):
    set_seed(seed)
    return get_peft_model(AutoModelForCausalLM.from_pretrained(folder), lora(**options))


def test_it_hits_whatever_does_not_change_the_reference(tiny_model, tmp_path):
    first = ours(tiny_model(), tmp_path)
    assert pairs_computed(first) == 8
    for change in [
        {"factuality_lambda": 20.0, "beta": 0.5, "seed": 1},
        {"label_flipping": False},
        {"peft": lora(r=2, target_modules=["q_proj"])},
        {"peft": None},
    ]:
        assert pairs_computed(ours(tiny_model(), tmp_path / "elsewhere", **change)) == 0, change
    assert pairs_computed(ours(adapted(tiny_model(), 3), tmp_path, peft=None)) == 0  # a fresh adapter is no adapter
    backwards = ours(tiny_model(), tmp_path, ROWS[::-1])
    assert pairs_computed(backwards) == 0
    assert references_by_row(first) == references_by_row(backwards)[::-1]


def test_it_misses_whatever_does(tmp_path):
    folder = tiny.save_model(tmp_path / "model", "qwen3")
    assert pairs_computed(ours(folder, tmp_path)) == 8
    assert pairs_computed(ours(folder, tmp_path, [ROWS[0] | {"prompt": "Rome?"}, *ROWS[1:]])) == 1
    assert pairs_computed(ours(folder, tmp_path, model_init_kwargs={"dtype": "bfloat16"})) == 8
    for kind in ("nf4", "fp4"):
        quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=kind)
        loading = {"quantization_config": quantization, "device_map": {"": "cpu"}}
        assert pairs_computed(ours(folder, tmp_path, model_init_kwargs=loading)) == 8
    for seed, alpha in ((0, 8), (1, 8), (1, 16)):
        model = adapted(folder, seed, init_lora_weights=False, lora_alpha=alpha)
        assert pairs_computed(ours(model, tmp_path, peft=None)) == 8
    tiny.save_model(tmp_path / "model", "qwen3", seed=1)
    assert pairs_computed(ours(folder, tmp_path)) == 8
    tiny.save_model(tmp_path / "model", "qwen3", seed=1, rms_norm_eps=0.1)
    assert pairs_computed(ours(folder, tmp_path)) == 8


@pytest.mark.parametrize(
    "damage", [lambda raw: raw[: len(raw) // 2], lambda raw: b"", lambda raw: raw[:480] + b"x" * 40 + raw[520:]]
)
def test_a_torn_file_is_computed_again(tiny_model, tmp_path, private_cache, damage):
    pairs_computed(ours(tiny_model(), tmp_path))
    (file,) = private_cache.glob("reference/*/tokens/*.npz")
    file.write_bytes(damage(file.read_bytes()))
    assert [pairs_computed(ours(tiny_model(), tmp_path)) for _ in range(2)] == [8, 0]


def test_jobs_may_write_at_once(tmp_path):
    keys, cache = np.arange(200, dtype=np.uint64), ReferenceCache(tmp_path, "model")
    logps = -np.arange(400, dtype=np.float32).reshape(200, 2)

    def job(offset):
        for start in range(offset, 200, 10):  # two jobs share each offset
            cache.add(keys[start : start + 5], np.full(5, 2), logps[start : start + 5].ravel())
            list(cache.tokens(keys))

    jobs = [threading.Thread(target=job, args=(offset,)) for offset in (0, 0, 5, 5)]
    [thread.start() for thread in jobs]
    [thread.join() for thread in jobs]
    read = np.zeros_like(logps)
    for answers, found in cache.tokens(keys):
        read[answers] = found.reshape(-1, 2)
    np.testing.assert_array_equal(read, logps)


@pytest.mark.parametrize("kind", ["lora", "full", "continued"])
def test_a_resume_on_a_cold_cache_uses_the_starting_weights(tiny_model, tmp_path, kind):
    def trainer(cache):
        model = adapted(tiny_model(), 0, init_lora_weights=False) if kind == "continued" else tiny_model()
        job = {"save_strategy": "steps", "save_steps": 1, "num_train_epochs": 2, "cache_dir": str(tmp_path / cache)}
        return ours(model, tmp_path, peft="lora" if kind == "lora" else None, factuality_lambda=5.0, **job)

    whole, resumed = trainer("warm"), trainer("cold")
    start = weights(whole)
    whole.train()
    resumed.train(str(tmp_path / "checkpoint-1"))
    assert resumed._reference.computed == 8
    assert_same(weights(resumed) - start, weights(whole) - start, 1e-6)


def test_new_pairs_after_full_fine_tuning_meet_the_starting_model(tmp_path):
    folder = tiny.save_model(tmp_path / "model", "llama")
    new = chat(tiny.make_pairs(4, seed=9))
    early = ours(folder, tmp_path, peft=None, trainer_options={"eval_dataset": new}, cache_dir=str(tmp_path / "own"))
    late = ours(folder, tmp_path, peft=None)
    early.train()
    late.train()
    margin = early.evaluate()["eval_rewards/margins"]
    assert abs(margin) > 0.01
    assert late.evaluate(new)["eval_rewards/margins"] == pytest.approx(margin, rel=1e-4)

    tiny.save_model(tmp_path / "model", "llama", seed=1)
    with pytest.raises(UserError, match="need the starting model"):
        late.evaluate(chat(tiny.make_pairs(4, seed=10)))


def test_the_reference_pass_computes_a_pairs_prompt_once_however_small_the_packs(tiny_model, tmp_path):
    trainer, widths = ours(tiny_model(), tmp_path, max_tokens_per_pack=8), []
    trainer.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: widths.append(ids[0].numel()))
    trainer._fill_references()
    assert len(widths) == len(ROWS)
