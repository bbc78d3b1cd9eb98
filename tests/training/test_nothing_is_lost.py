"""Training keeps what it reads, resumes exactly or not at all, and gives advice that works."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from factual_dpo.cli.training import run_training
from factual_dpo.errors import UserError
from factual_dpo.recipes.reading import parse_flags
from factual_dpo.recipes.recipe import write_recipe
from factual_dpo.runs.folders import RunFolder, StoppedOnRequest
from factual_dpo.training.run import train_recipe
from tests import tiny
from tests.training.jobs import job, saved_weights
from tests.training.test_run import no_memory, stop_after_one_step
from tests.training.trainers import assert_same, chat, lora, ours, weights

pytestmark = pytest.mark.slow

OVERWRITE = {"overwrite_output_dir": True}


def short_job(model, folder):
    """Three steps, each of which depends on Adam's state and on the schedule."""
    schedule = {"optim": "adamw_torch", "learning_rate": 1e-3, "lr_scheduler_type": "cosine", "num_train_epochs": 1}
    return job(model, folder, **schedule, save_strategy="steps", save_steps=1, max_tokens_per_pack=4096)


@pytest.fixture(scope="module")
def trained(tiny_model, tmp_path_factory):
    settings = short_job(tiny_model(), tmp_path_factory.mktemp("trained"))
    train_recipe(**settings)
    return settings


@pytest.fixture
def finished(trained, tmp_path):
    return trained | {"output_dir": shutil.copytree(trained["output_dir"], tmp_path / "run")}


@pytest.fixture
def killed(finished, tmp_path):
    """The run as a kill after its second step leaves it."""
    shutil.rmtree(tmp_path / "run/checkpoint-3")
    for name in ("summary.json", "adapter_model.safetensors", "adapter_config.json"):
        (tmp_path / "run" / name).unlink()
    return finished


@pytest.fixture
def ends_as_unbroken(trained):
    def check(settings):
        train_recipe(**settings)
        assert_same(*(saved_weights(run["output_dir"], "lora_B") for run in (settings, trained)), 1e-6)
        found, expected = (RunFolder(run["output_dir"]).metrics() for run in (settings, trained))
        assert [row["loss"] for row in found] == pytest.approx([row["loss"] for row in expected])

    return check


def contents(folder):
    files = (file for file in Path(folder).rglob("*") if file.is_file())
    return {file: file.read_bytes() for file in files if file.name not in (".lock", "progress.json")}


def refused(settings, message, untouched, recipe=None):
    before = contents(untouched)
    with pytest.raises(UserError, match=f"(?s){message}") as refusal:
        train_recipe(recipe, **settings)
    assert contents(untouched) == before
    return str(refusal.value)


def advised_flags(message):
    return parse_flags(shlex.split(re.search(r"`(--[^`]*)`", message)[1]))[1]


def cut_short(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def as_format_1_began(folder):
    for record in (*folder.glob("checkpoint-*/resume.json"), *folder.glob("checkpoint-*/origin.json")):
        record.unlink()
    identity = folder / "identity.json"
    identity.write_text(json.dumps(json.loads(identity.read_text()) | {"format_version": 1}))


# What is read is kept


def test_no_input_is_removed_or_written_over(finished, tmp_path):
    run = tmp_path / "run"
    model = shutil.copytree(finished["model_name_or_path"], run / "checkpoint-9")
    linked = shutil.copytree(model, tmp_path / "linked")
    (linked / "model.safetensors").unlink()
    (linked / "model.safetensors").symlink_to(model / "model.safetensors")
    (tmp_path / "alias").symlink_to(run)
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter/adapter_config.json").write_text(f'{{"base_model_name_or_path": "{model}"}}')
    for key, source in [
        ("model_name_or_path", run),
        ("model_name_or_path", model),
        ("model_name_or_path", linked),
        ("model_name_or_path", tmp_path / "alias/checkpoint-9"),
        ("model_name_or_path", tmp_path / "adapter"),
        ("resume_from_checkpoint", run / "checkpoint-1"),
        ("dataset_name", tiny.write_jsonl(run / "eval/pairs.jsonl", tiny.make_pairs(9))),
        ("dataset_name", run),
        ("cache_dir", run / "eval"),
    ]:
        refused(finished | OVERWRITE | {key: source}, "could be lost. Choose another `output_dir`", run)
    elsewhere = {"model_name_or_path": model, "output_dir": tmp_path / "other", "max_steps": 1}
    assert train_recipe(**finished | OVERWRITE | elsewhere)["steps"] == 1


def test_inputs_are_checked_before_anything_is_discarded(finished, tmp_path):
    run, torn = tmp_path / "run", shutil.copytree(finished["model_name_or_path"], tmp_path / "torn")
    cut_short(torn / "model.safetensors")
    before = contents(run)
    for changes in [
        {"model_name_or_path": tmp_path / "mistyped"},
        {"model_name_or_path": torn},
        {"model_name_or_path": tiny.save_model(tmp_path / "nan", "llama", rms_norm_eps=-1e9)},
        {"lora_target_modules": "no_such_proj"},
        {"max_length": 3},
        {"resume_from_checkpoint": tmp_path / "mistyped"},
    ]:
        with pytest.raises(Exception, match=r"mistyped|torn|header|NaN|no_such_proj|max_length"):
            train_recipe(**finished | OVERWRITE | changes)
        assert contents(run) == before and RunFolder(run).progress().status == "finished", changes


@pytest.mark.parametrize("name", ["README.md", "eval/notes.txt", "tokenizer.json", "recipe.yaml"])
def test_a_file_beside_the_data_is_kept(trained, tmp_path, name):
    data = tiny.write_jsonl(tmp_path / "pairs.jsonl", tiny.make_pairs(30))
    tiny.write_jsonl(tmp_path / name, [{"mine": True}])
    refused(trained | OVERWRITE | {"dataset_name": data, "output_dir": tmp_path}, "`train` did not write", tmp_path)


def test_the_recipe_file_is_kept(killed, tmp_path):
    mine, own = tmp_path / "mine/recipe.yaml", tmp_path / "run/recipe.yaml"
    write_recipe(mine, killed | {"output_dir": str(mine.parent)})
    refused({}, "recipe.yaml.* Choose another `output_dir`", mine.parent, mine)
    own.write_text(text := "# a note\n" + own.read_text())
    refused(OVERWRITE | {"output_dir": own.parent, "beta": 0.2}, "recipe.yaml.* could be lost", own.parent, own)
    train_recipe(own, output_dir=own.parent)
    assert own.read_text() == text


def test_starting_again_leaves_nothing_of_the_old_model(finished, tmp_path):
    (tmp_path / "run/added_tokens.json").write_text("{}")
    (notes := tmp_path / "run/notes.txt").write_text("mine")
    train_recipe(**finished | OVERWRITE | {"use_peft": False, "max_steps": 1})
    assert notes.exists() and not list(notes.parent.glob("ad*")) and len(list(notes.parent.glob("checkpoint-*"))) == 1


def test_the_trainer_does_not_write_over_its_model(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model(), tmp_path / "checkpoint-2")
    for output_dir in (tmp_path, model):
        with pytest.raises(UserError, match="could be lost"):
            ours(str(model), output_dir, peft=None, save_strategy="steps").train()


# A resume is exact


@pytest.mark.parametrize("name", ["optimizer.pt", "adapter_model.safetensors", "trainer_state.json", "rng_state.pth"])
def test_a_damaged_checkpoint_is_named_and_passed_over(killed, tmp_path, ends_as_unbroken, capsys, name):
    cut_short(tmp_path / "run/checkpoint-2" / name)
    ends_as_unbroken(killed)
    assert f"checkpoint-2/{name} is damaged. The run goes on from checkpoint-1" in capsys.readouterr().err


def test_a_flipped_bit_is_seen_and_a_damaged_checkpoint_outlives_no_whole_one(finished, tmp_path, ends_as_unbroken):
    run = tmp_path / "run"
    (run / "summary.json").unlink()
    (run / "checkpoint-2/scheduler.pt").unlink()
    file = run / "checkpoint-3/adapter_model.safetensors"
    file.write_bytes((raw := file.read_bytes())[:-1] + bytes([raw[-1] ^ 1]))
    stop_after_one_step(finished | {"save_total_limit": 1})
    assert [path.name for path in run.glob("checkpoint-*")] == ["checkpoint-2"]
    ends_as_unbroken(finished)


@pytest.mark.parametrize("lose", [cut_short, Path.unlink])
def test_a_run_outlives_its_identity_file(killed, tmp_path, ends_as_unbroken, capsys, lose):
    lose(tmp_path / "run/identity.json")
    refused(killed | {"beta": 0.2}, "beta: was 0.1, now 0.2", tmp_path / "run")
    ends_as_unbroken(killed)
    assert ("identity.json is damaged" in capsys.readouterr().err) == (lose is cut_short)


def test_a_checkpoint_without_a_record_resumes_only_by_its_runs_identity(killed, tmp_path, ends_as_unbroken):
    as_format_1_began(run := tmp_path / "run")
    named = {"resume_from_checkpoint": run / "checkpoint-1", "output_dir": tmp_path / "other"}
    refused(killed | named, "resume.json is missing", run)
    refused(killed | {"beta": 0.2}, "beta: was 0.1, now 0.2", run)
    cut_short((torn := shutil.copytree(run, tmp_path / "torn")) / "identity.json")
    refused(killed | {"output_dir": torn}, "no whole checkpoint", torn)
    (run / "checkpoint-2/scheduler.pt").unlink()  # transformers would go on with a new optimizer
    ends_as_unbroken(killed)
    refused(killed | named | {"beta": 0.2}, "beta: was 0.1, now 0.2", run)


def test_a_checkpoint_without_a_record_is_refused_where_other_tokens_count_now(trained, tmp_path):
    """Its release also scored the user's turns within an answer."""
    turns = [{"role": "user", "content": "Are you sure?"}, {"role": "assistant", "content": "Yes."}]
    rows = [row | {"chosen": row["chosen"] + turns} for row in chat(tiny.make_pairs(11))]
    data = {"dataset_name": tiny.write_jsonl(tmp_path / "turns.jsonl", rows), "validation_size": 0, "test_size": 0}
    settings = trained | data | {"output_dir": tmp_path / "run"}
    stop_after_one_step(settings)
    assert stop_after_one_step(settings).progress().step == 2
    as_format_1_began(tmp_path / "run")
    refused(settings, "An earlier release saved .*checkpoint-2.*another `output_dir`", tmp_path / "run")
    assert train_recipe(**settings | {"output_dir": tmp_path / "other"})["steps"] == 3


def test_without_the_optimizers_state_a_resume_is_refused(killed, tmp_path, ends_as_unbroken):
    (tmp_path / "run/checkpoint-2/optimizer.pt").unlink()
    refused(killed, r"checkpoint-2 has no optimizer\.pt.*another `output_dir`", tmp_path / "run")
    only_model = killed | {"save_only_model": True, "output_dir": tmp_path / "other"}
    stop_after_one_step(only_model)
    refused(only_model, "`save_only_model`", tmp_path / "other")
    ends_as_unbroken(only_model | OVERWRITE)


def test_another_runs_checkpoint_is_taken_only_by_the_same_run(trained, tmp_path, ends_as_unbroken):
    checkpoint = shutil.copytree(Path(trained["output_dir"], "checkpoint-1"), tmp_path / "copied")
    named = trained | {"resume_from_checkpoint": checkpoint, "output_dir": tmp_path / "run"}
    rows = [row | {"h_w": 0, "h_l": 1} for row in tiny.make_pairs(11)]
    rows[0]["chosen"] *= 12
    relabelled = {
        "dataset_name": tiny.write_jsonl(tmp_path / "pairs.jsonl", rows),
        "validation_size": 0,
        "test_size": 0,
    }
    for changes, message in [
        ({"factuality_lambda": 20}, "factuality_lambda: was 5.0, now 20.0"),
        ({"lora_alpha": 8}, "lora_alpha: was 32, now 8"),
        ({"num_train_epochs": 2}, "num_train_epochs"),
        (relabelled, "tokens and labels changed"),
        ({"model_name_or_path": tiny.save_model(tmp_path / "model", "qwen3", seed=1)}, "starting model changed"),
    ]:
        refused(named | changes, message, checkpoint)
    ends_as_unbroken(named | {"ignore_data_skip": True})


def test_a_named_checkpoint_is_never_rotated_away(killed, tmp_path, ends_as_unbroken):
    named = tmp_path / "run/checkpoint-1"
    ends_as_unbroken(killed | {"resume_from_checkpoint": named, "save_total_limit": 1})
    assert sorted(path.name for path in named.parent.glob("checkpoint-*")) == ["checkpoint-1", "checkpoint-3"]


def test_the_best_checkpoint_is_found_after_a_move(trained, tmp_path):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "num_tokens", "greater_is_better": False}
    settings = trained | best | {"eval_strategy": "steps", "eval_steps": 1, "save_total_limit": 1}
    moved = stop_after_one_step(settings | {"output_dir": tmp_path / "run"}).path.rename(tmp_path / "moved")
    first = saved_weights(moved / "checkpoint-1")
    train_recipe(**settings | {"output_dir": tmp_path / "other", "resume_from_checkpoint": moved / "checkpoint-1"})
    train_recipe(**settings | {"output_dir": moved})
    assert torch.equal(saved_weights(moved), first) and torch.equal(saved_weights(tmp_path / "other"), first)


def test_the_trainer_resumes_exactly_or_refuses(tiny_model, tmp_path, monkeypatch):
    def trainer(folder="run", **changes):
        settings = {"optim": "adamw_torch", "learning_rate": 1e-3, "save_strategy": "steps", "max_steps": 2}
        return ours(tiny_model(), tmp_path / folder, **settings | changes)

    trainer(max_steps=1).train()
    for changes, message in [({"pairs_per_step": 2}, "pairs_per_step"), ({"peft": lora(lora_alpha=1)}, "lora_alpha")]:
        with pytest.raises(UserError, match=f"(?s)different run.*{message}"):
            trainer(**changes).train(True)
    with monkeypatch.context() as patched, pytest.raises(UserError, match="did not load into this model"):
        patched.setattr("peft.PeftModel.load_adapter", lambda *_, **__: None)
        trainer().train(True)
    whole, resumed = trainer("whole"), trainer()  # at a constant rate, a longer run begins as the shorter one did
    start = weights(whole)
    whole.train()
    resumed.train(True)
    assert_same(weights(resumed) - start, weights(whole) - start, 1e-6)

    dropping = {"peft": lora(lora_dropout=0.1), "disable_dropout": False}
    trainer("dropout", **dropping, max_steps=1).train()
    with pytest.raises(UserError, match="max_tokens_per_pack: was 4096, now 64"):
        trainer("dropout", **dropping, max_tokens_per_pack=64).train(True)


@pytest.mark.parametrize("adapter", [None, "peft_config", "add_adapter"])
def test_experts_come_back_from_a_checkpoint(tmp_path, adapter):
    folder = tiny.save_model(tmp_path / "model", "qwen3-moe")

    def trainer(name):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_pretrained(folder)
        if adapter == "add_adapter":
            model.add_adapter(lora())
        peft = lora() if adapter == "peft_config" else None
        return ours(model, tmp_path / name, peft=peft, save_strategy="steps", save_steps=1, router_aux_loss_coef=0.0)

    whole, resumed, best = trainer("whole"), trainer("resumed"), trainer("best")
    assert any("experts" in name for name, weight in whole.model.named_parameters() if weight.requires_grad)
    start = weights(whole)
    whole.train()
    resumed.train(tmp_path / "whole/checkpoint-1")
    assert_same(weights(resumed) - start, weights(whole) - start, 1e-6)
    best.state.best_model_checkpoint = str(tmp_path / "whole/checkpoint-2")
    best._load_best_model()
    assert torch.equal(weights(best), weights(whole))


# Advice works


@pytest.mark.parametrize("flag", ["overwrite_output_dir", "resume_from_checkpoint"])
def test_after_a_stop_the_same_command_goes_on(killed, trained, tmp_path, capsys, flag):
    folder = RunFolder(tmp_path / ("run" if flag == "overwrite_output_dir" else "other"))
    value = "true" if flag == "overwrite_output_dir" else str(tmp_path / "run/checkpoint-1")
    write_recipe(tmp_path / "recipe.yaml", killed | {"output_dir": str(folder.path)})
    command = ["--config", str(tmp_path / "recipe.yaml"), f"--{flag}", value]
    folder.path.mkdir(exist_ok=True)
    folder.stop_file.touch()
    with pytest.raises(SystemExit, match="75"):
        run_training(command)
    step = folder.progress().step
    assert step == (1 if flag == "overwrite_output_dir" else 2)
    Path(re.search(r"Remove (\S+), and the same command goes on", capsys.readouterr().err)[1]).unlink()
    run_training(command)
    assert f"Resuming from {folder.path}/checkpoint-{step}" in capsys.readouterr().out
    assert_same(saved_weights(folder.path, "lora_B"), saved_weights(trained["output_dir"], "lora_B"), 1e-6)


def test_a_stop_promises_no_resume_without_the_optimizers_state(trained, tmp_path):
    (tmp_path / "STOP").touch()
    with pytest.raises(StoppedOnRequest, match="cannot be resumed"):
        train_recipe(**trained | {"output_dir": tmp_path, "save_only_model": True})


def test_the_way_out_of_a_refusal_works(killed, tmp_path):
    run, other = tmp_path / "run", killed | {"max_steps": 1}
    train_recipe(**other | advised_flags(refused(other, "different run", run)))
    (run / "identity.json").unlink()
    assert train_recipe(**other | advised_flags(refused(other, "finished run", run)))["steps"] == 1
    assert "overwrite" not in refused(other | {"resume_from_checkpoint": run / "checkpoint-1"}, "finished run", run)


def test_a_step_keeps_its_size_however_the_keys_make_it_up(killed, tmp_path, ends_as_unbroken):
    refused(killed | {"pairs_per_step": None}, "pairs in a step, on all devices: was 5, now 4", tmp_path / "run")
    ends_as_unbroken(killed | {"pairs_per_step": None, "per_device_train_batch_size": 5})


def test_the_advice_on_memory_works(killed, tmp_path):
    with no_memory():
        resuming, anew = refused(killed, "Out of memory", tmp_path / "run/checkpoint-2").split("as a new run")
    assert re.findall(r"`(\w+)[`:]", resuming) == ["max_tokens_per_pack", "activation_checkpointing"]
    train_recipe(**killed | {"max_tokens_per_pack": 64, "activation_checkpointing": True})
    assert "`max_length`" in anew and "`load_in_4bit: true`" in anew
    smaller = {"max_length": 64, "load_in_4bit": True, "output_dir": tmp_path / "other", "max_steps": 1}
    with no_memory():
        assert "fsdp" not in refused(killed | smaller, "Out of memory", tmp_path / "run")
    assert train_recipe(**killed | smaller)["steps"] == 1


def test_the_advice_on_a_nan_works(trained, tmp_path):
    with pytest.raises(UserError, match=r"Lower `learning_rate`.*another `output_dir`"):
        train_recipe(**trained | {"learning_rate": 1e30, "output_dir": tmp_path / "run"})
    assert train_recipe(**trained | {"output_dir": tmp_path / "other"})["steps"] == 3


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize("asked", [{"bf16": None}, {"fp16": True}, {"bf16": True, "tf32": True, "load_in_4bit": True}])
def test_the_advice_without_a_gpu_works(trained, tmp_path, asked):
    settings = trained | asked | {"use_cpu": False, "output_dir": tmp_path / "run", "max_steps": 1}
    assert train_recipe(**settings | advised_flags(refused(settings, "for a GPU", tmp_path)))["steps"] == 1
