"""Groups against stock TRL on their pairs, and masks against a plain computation, token by token."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from accelerate.state import AcceleratorState
from transformers import AutoTokenizer

from factual_dpo import train_recipe
from factual_dpo.bundled import bundled
from factual_dpo.errors import UserError
from factual_dpo.logprobs import packer
from factual_dpo.logprobs.packer import Packer
from factual_dpo.recipes.reading import read_recipe
from factual_dpo.runs.folders import RunFolder
from factual_dpo.training.steps import Step
from tests import tiny
from tests.training import plain
from tests.training.jobs import job, run_jobs, saved_weights
from tests.training.test_full_size import rows_of
from tests.training.trainers import assert_same, chat, lora, oracle, ours, update

GROUPS = tiny.make_groups(5)
IN_ORDER = {"train_sampling_strategy": "sequential", "factuality_lambda": 5.0}
MASKED = IN_ORDER | {"factuality_mask": True, "pairs_per_step": 2}
ONE_ANSWER_A_PACK = 40
PAIRS_A_GROUP = 12  # every group's number of comparisons divides it


def stock_trl(model, folder, groups, rows_per_step, label_flipping=True, **settings):
    """TRL weighs all pairs alike, so each group's are repeated up to one number."""
    pairs = []
    for row in groups:
        own = [
            {"prompt": row["prompt"], "chosen": a["response"], "rejected": b["response"], "h_w": a["h"], "h_l": b["h"]}
            for a, b in plain.compared(row["answers"], label_flipping)
        ]
        assert not own or PAIRS_A_GROUP % len(own) == 0
        pairs += own * (PAIRS_A_GROUP // len(own or [0]))
    batch = {"per_device_train_batch_size": PAIRS_A_GROUP * rows_per_step, "label_flipping": False}
    return oracle(model, folder, pairs, **IN_ORDER | batch | settings)


def without(key, groups):
    return [
        row | {"answers": [{k: v for k, v in each.items() if k != key} for each in row["answers"]]} for row in groups
    ]


@pytest.mark.parametrize(
    ("groups", "settings"),
    [
        (GROUPS, {}),
        (GROUPS, {"label_flipping": False}),
        (without("preference", GROUPS), {"label_flipping": False}),
        (GROUPS, {"loss_type": ["hinge", "sft"], "loss_weights": [1.0, 0.3]}),
    ],
    ids=["flipped", "as rated", "labels alone", "with sft"],
)
def test_groups_give_the_weights_that_trl_gives_on_their_pairs(tiny_model, tmp_path, groups, settings):
    expected = update(stock_trl(tiny_model(), tmp_path, groups, 2, **settings))
    for packing, budget in ((True, 4096), (True, 130), (True, ONE_ANSWER_A_PACK), (False, 4096), (False, 130)):
        packs = {"packing": packing, "max_tokens_per_pack": budget, "pairs_per_step": 2}
        assert_same(update(ours(tiny_model(), tmp_path, groups, **IN_ORDER | packs | settings)), expected)


def test_a_prompt_and_each_answer_pass_through_the_model_once(tiny_model, tmp_path):
    trainer = ours(tiny_model(), tmp_path, GROUPS[:1])
    trainer.train()
    (row,) = trainer.train_dataset
    assert trainer.state.log_history[0]["computed_tokens"] < sum(map(len, [row["prompt_ids"], *row["answer_ids"]]))


def test_a_group_that_is_too_long_stays_within_the_budget(tiny_model, tmp_path, monkeypatch):
    sizes, run_pack = [], packer.run_pack
    monkeypatch.setattr(
        packer, "run_pack", lambda model, pack: sizes.append(pack.computed_tokens) or run_pack(model, pack)
    )
    ours(tiny_model(), tmp_path, GROUPS[:1], cache_dir=str(tmp_path / "own")).train()
    whole = max(sizes)
    sizes.clear()
    ours(tiny_model(), tmp_path, GROUPS[:1], max_tokens_per_pack=whole - 30).train()
    assert max(sizes) <= whole - 30


def test_a_split_group_draws_the_same_dropout_in_both_passes(tiny_model, tmp_path, monkeypatch):
    seen, run_pack = [], packer.run_pack
    settings = {"peft": lora(lora_dropout=0.5, init_lora_weights=False), "disable_dropout": False}
    trainer = ours(tiny_model(), tmp_path, GROUPS[:1], max_tokens_per_pack=ONE_ANSWER_A_PACK, **settings)
    trainer._fill_references()
    monkeypatch.setattr(packer, "run_pack", lambda *given: seen.append(run_pack(*given)) or seen[-1])
    trainer.train()
    assert len(seen) == 8
    torch.testing.assert_close(torch.cat(seen[:4]), torch.cat(seen[4:]))


def plainly_masked(model, rows, **settings):
    usual = {"rows_per_step": 2, "factuality_lambda": 5.0, "label_flipping": True, "learning_rate": 0.05}
    return plain.masked_update(model, rows, **usual | settings)


@pytest.mark.parametrize("family", ["qwen3", "llama"])
@pytest.mark.parametrize("label_flipping", [True, False])
def test_masks_equal_a_plain_computation(tiny_model, tmp_path, family, label_flipping):
    expected, _ = plainly_masked(tiny_model(family), GROUPS, label_flipping=label_flipping)
    settings = MASKED | {"label_flipping": label_flipping}
    for packing, budget in ((True, 4096), (True, ONE_ANSWER_A_PACK), (False, 4096)):
        trainer = ours(tiny_model(family), tmp_path, GROUPS, packing=packing, max_tokens_per_pack=budget, **settings)
        assert_same(update(trainer), expected)
    unmasked = update(ours(tiny_model(family), tmp_path, GROUPS, **settings | {"factuality_mask": False}))
    assert (unmasked - expected).norm() > 0.1 * expected.norm()


@pytest.mark.parametrize("false_tokens_kept", [2, 0])
def test_a_span_that_max_length_cuts_counts_as_far_as_it_goes(tiny_model, tmp_path, false_tokens_kept):
    rows, tokenizer = [GROUPS[0]] * 4, AutoTokenizer.from_pretrained(tiny_model())
    _, start, false, _ = plain.tokens_of(tokenizer, rows[0]["prompt"], rows[0]["answers"][1], None)
    assert false.sum() > 2
    max_length = start + int(false.int().argmax()) + false_tokens_kept
    expected, _ = plainly_masked(tiny_model(), rows, max_length=max_length)
    assert_same(update(ours(tiny_model(), tmp_path, rows, max_length=max_length, **MASKED)), expected)


@pytest.mark.parametrize("stored_flipped", [False, True])
def test_a_pairs_spans_follow_their_answers_when_it_flips(tiny_model, tmp_path, stored_flipped):
    groups = tiny.make_groups(20)[2::5]  # the raters prefer the false answer
    sides = [("chosen", "h_w"), ("rejected", "h_l")][:: -1 if stored_flipped else 1]
    pairs = [{"prompt": row["prompt"], "flipped": stored_flipped} for row in groups]
    for pair, row in zip(pairs, groups, strict=True):
        for (side, label), answer in zip(sides, row["answers"], strict=True):
            pair |= {side: answer["response"], label: answer["h"], f"{side}_false_spans": answer["false_spans"]}
    assert_same(update(ours(tiny_model(), tmp_path, pairs, **MASKED)), plainly_masked(tiny_model(), groups)[0])


def test_the_log_ratios_of_false_and_other_tokens_are_logged(tiny_model, tmp_path):
    trainer = ours(tiny_model(), tmp_path, GROUPS, **MASKED)
    trainer.train()
    found, own = trainer.evaluate(chat(GROUPS)), {"false": [], "rest": [], "unmarked": []}
    for row in GROUPS:
        for answer in row["answers"]:
            ids, start, false, ending = plain.tokens_of(trainer.processing_class, row["prompt"], answer, None)
            logratios = plain.token_logratios(trainer.model, ids, start)
            own["false"] += logratios[false].tolist()
            own["rest" if false.any() else "unmarked"] += logratios[~false & ~(ending & false.any())].tolist()
    expected = {f"eval_spans/{name}_logratio": sum(values) / len(values) for name, values in own.items()}
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-5)


def test_the_first_example_is_shown_as_it_is_scored(tiny_model, tmp_path, capsys):
    answers = [
        {"response": "In 1753.", "h": 0},
        {"response": "In 1753. He was [b]40.", "h": 1, "false_spans": [[9, 22]]},
    ]
    ours(tiny_model(), tmp_path, [{"prompt": "When?", "answers": answers}], factuality_mask=True)
    shown = capsys.readouterr().out
    assert "raised: ⟦In 1753.<|im_end|>\\n⟧\nlowered: In 1753. ⟦He was [b]40.<|im_end|>\\n⟧\n" in shown


def test_sources_of_any_layout_train_together_and_one_without_labels_is_plain_dpo(tiny_model, tmp_path):
    bare = [{"instruction": row["prompt"], "output": [row["chosen"], row["rejected"]]} for row in tiny.make_pairs(3)]
    sources = [str(tiny.write_jsonl(tmp_path / f"{n}.jsonl", rows)) for n, rows in enumerate([GROUPS, bare])]
    settings = IN_ORDER | {"pairs_per_step": 2, "num_train_epochs": 1, "learning_rate": 0.05}
    summary = train_recipe(**job(tiny_model(), tmp_path, dataset_name=sources, lora_alpha=8, **settings))
    AcceleratorState._reset_state(reset_partial_state=True)

    as_groups = [
        {
            "prompt": row["instruction"],
            "answers": [{"response": text, "h": 0, "preference": -n} for n, text in enumerate(row["output"])],
        }
        for row in bare
    ]
    trainer = stock_trl(tiny_model(), tmp_path / "trl", [*GROUPS, *as_groups], 2)
    trainer.train()
    trainer.save_model()
    assert summary["steps"] == 4
    assert_same(saved_weights(tmp_path / "run", "lora_B"), saved_weights(tmp_path / "trl", "lora_B"))


def test_a_missing_label_within_a_labelled_source_stays_an_error(tiny_model, tmp_path):
    half = [*GROUPS[:2], *without("h", GROUPS[2:3])]
    sources = [
        str(tiny.write_jsonl(tmp_path / f"{n}.jsonl", rows)) for n, rows in enumerate([tiny.make_pairs(3), half])
    ]
    with pytest.raises(UserError, match=r"1\.jsonl, line 3: this row lacks the labels"):
        train_recipe(**job(tiny_model(), tmp_path, dataset_name=sources))


def test_groups_without_a_comparison_are_dropped_and_counted(tiny_model, tmp_path):
    tied = {"prompt": "Rome?", "answers": [{"response": text, "h": 1, "preference": 0} for text in ("old", "blue")]}
    file = str(tiny.write_jsonl(tmp_path / "groups.jsonl", [tied, *GROUPS]))
    summary = train_recipe(**job(tiny_model(), tmp_path, dataset_name=file, label_flipping=False, max_steps=1))
    assert summary["data"]["train"]["dropped"] == {
        "no two answers differ in preference or label": 1,
        "no preference, and flipping is off": 1,
    }
    assert math.isfinite(RunFolder(tmp_path / "run").metrics()[0]["loss"])


@pytest.mark.slow
@pytest.mark.parametrize("config", ["ddp", "fsdp2"])
def test_groups_and_masks_on_two_ranks(tiny_model, tmp_path, config):
    file, model = str(tiny.write_jsonl(tmp_path / "groups.jsonl", GROUPS)), tiny_model()
    usual = IN_ORDER | {"dataset_name": file, "pairs_per_step": 2, "num_train_epochs": 1}
    usual |= {"learning_rate": 0.05, "lora_alpha": 8}
    ways = [
        {"factuality_mask": masked, "max_tokens_per_pack": budget, "packing": packing}
        for masked in (False, True)
        for packing, budget in ((True, 4096), (True, 130), (True, ONE_ANSWER_A_PACK), (False, 130))
    ]
    run_jobs(config, [job(model, tmp_path, f"way-{number}", **usual | way) for number, way in enumerate(ways)])

    trainer = stock_trl(model, tmp_path / "unmasked", GROUPS, 2)
    trainer.train()
    trainer.save_model()
    plainly_masked(model, GROUPS)[1].save_pretrained(tmp_path / "masked")
    for number, way in enumerate(ways):
        summary = RunFolder(tmp_path / f"way-{number}").summary()
        assert summary["world_size"] == 2 and summary["wrapper"].startswith(
            "FSDP" if config == "fsdp2" else "Distributed"
        )
        expected = saved_weights(tmp_path / ("masked" if way["factuality_mask"] else "unmasked"), "lora_B")
        assert_same(saved_weights(tmp_path / f"way-{number}", "lora_B"), expected)


def test_packing_ahead_starts_no_threads_beside_the_models():
    """A second team of OpenMP threads makes the first one sleep between operations, which costs a CPU step 25%."""

    def started():
        before = psutil.Process().num_threads()
        Step(rows_of(2, 64, 3, 5000), np.arange(2), Packer(True, 20_000, torch.device("cpu")), keys)
        return psutil.Process().num_threads() - before

    keys, usual = read_recipe(bundled("recipes/smollm2-135m/fdpo.yaml")).loss, torch.get_num_threads()
    rows_of(2, 8, 2, 4)  # Arrow's own threads start here
    torch.set_num_threads(2)
    try:
        with ThreadPoolExecutor(1) as packing:
            assert packing.submit(started).result() == 0
    finally:
        torch.set_num_threads(usual)
