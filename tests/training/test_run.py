import json
import math
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import pytest
import torch
from trl import DPOTrainer

from factual_dpo import FactualDPOTrainer
from factual_dpo.data.yaml_files import read_yaml
from factual_dpo.errors import UserError
from factual_dpo.recipes.recipe import write_recipe
from factual_dpo.runs.folders import RunFolder, StoppedOnRequest
from factual_dpo.storage import locked
from factual_dpo.training import run
from factual_dpo.training.run import train_recipe
from tests import tiny
from tests.test_storage import room_for
from tests.training.jobs import job, launcher, saved_weights


@pytest.fixture
def settings(tiny_model, tmp_path):
    return job(tiny_model(), tmp_path)


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(run, "build_trainer", lambda *_: pytest.fail("weights were loaded"))


def stop_after_one_step(settings):
    folder = RunFolder(settings["output_dir"])
    folder.path.mkdir(exist_ok=True)
    folder.stop_file.touch()
    with pytest.raises(StoppedOnRequest):
        train_recipe(**settings)
    folder.stop_file.unlink()
    return folder


def test_a_run_leaves_its_files_and_a_second_lambda_needs_no_reference_pass(settings, tmp_path, capsys):
    summary = train_recipe(**settings)
    folder = RunFolder(settings["output_dir"])
    assert "h_w,h_l = 1,0" in capsys.readouterr().out
    assert folder.summary() == {"format_version": 2, **summary}
    assert (summary["arm"], summary["path"], summary["steps"]) == ("lambda-5", "packed", 6)
    assert folder.metrics()[-1]["eval_loss"] == summary["validation"]["loss"]
    assert folder.progress().status == "finished"
    assert not list(folder.path.rglob("*.bin"))

    assert train_recipe(folder.recipe_file, output_dir=tmp_path / "again")["validation"] == summary["validation"]
    second = train_recipe(**settings | {"factuality_lambda": 20, "seed": 1, "output_dir": tmp_path / "second"})
    assert (summary["reference"]["computed"], second["reference"]["computed"]) == (12, 0)


def test_a_finished_run_is_overwritten_only_when_asked(settings):
    train_recipe(**settings)
    before = saved_weights(settings["output_dir"])
    with pytest.raises(UserError, match=r"finished run.*overwrite_output_dir"):
        train_recipe(**settings | {"factuality_lambda": 20})
    assert torch.equal(saved_weights(settings["output_dir"]), before)
    assert train_recipe(**settings | {"max_steps": 2, "overwrite_output_dir": True})["steps"] == 2
    assert len(RunFolder(settings["output_dir"]).metrics()) == 2


def test_checkpoints_of_a_different_run_are_not_resumed(settings, tmp_path):
    folder = stop_after_one_step(settings)
    assert (folder.progress().status, folder.progress().step) == ("stopped", 1)
    with pytest.raises(UserError, match=r"beta: was 0.1, now 0.2"):
        train_recipe(**settings | {"beta": 0.2})
    other = tiny.write_jsonl(tmp_path / "other.jsonl", tiny.make_pairs(11, seed=3))
    with pytest.raises(UserError, match="the pairs' content changed"):
        train_recipe(**settings | {"dataset_name": other})
    moved = (tmp_path / "pairs").rename(tmp_path / "moved")
    assert train_recipe(**settings | {"dataset_name": moved, "max_tokens_per_pack": 500})["steps"] == 6


def test_a_resume_from_the_last_step_takes_no_further_one(settings):
    settings |= {"max_steps": 2, "save_strategy": "steps"}
    train_recipe(**settings)
    before = saved_weights(settings["output_dir"])
    RunFolder(settings["output_dir"]).summary_file.unlink()
    assert train_recipe(**settings)["steps"] == 2
    assert torch.equal(saved_weights(settings["output_dir"]), before)


def test_checkpoints_come_by_the_clock_and_the_best_one_is_kept(settings):
    settings |= {"save_strategy": "steps", "checkpoint_minutes": 1e-9, "max_steps": 3}
    train_recipe(**settings)
    folder = RunFolder(settings["output_dir"])
    assert len(list(folder.path.glob("checkpoint-*"))) == 3

    settings |= {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "save_total_limit": 1}
    settings |= {"load_best_model_at_end": True, "metric_for_best_model": "num_tokens", "greater_is_better": False}
    train_recipe(**settings | {"overwrite_output_dir": True})
    assert torch.equal(saved_weights(folder.path), saved_weights(folder.path / "checkpoint-1"))


@contextmanager
def no_memory():
    with patch.object(FactualDPOTrainer, "_pack_loss", side_effect=torch.OutOfMemoryError("CUDA out of memory")):
        yield


@contextmanager
def no_room_in(method):
    """The libraries' own writers meet a file that cannot grow."""
    original = getattr(DPOTrainer, method)

    def cramped(*args, **kwargs):
        with room_for(5000):
            return original(*args, **kwargs)

    with patch.object(DPOTrainer, method, cramped):
        yield


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (no_memory, "max_tokens_per_pack"),
        (partial(no_room_in, "_save"), "Cannot write .*free space"),
        (partial(no_room_in, "_save_optimizer_and_scheduler"), "Cannot write .*free space"),
    ],
)
@pytest.mark.slow
def test_running_out_of_memory_or_disk_loses_no_checkpoint(settings, fault, message):
    settings |= {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 1, "optim": "adamw_torch"}
    folder = stop_after_one_step(settings)
    with fault(), pytest.raises(UserError, match=f"(?s){message}") as failure:
        train_recipe(**settings)
    assert (folder.progress().status, folder.progress().error) == ("failed", str(failure.value))
    assert [path.name for path in folder.path.glob("*checkpoint*")] == ["checkpoint-1"]
    assert train_recipe(**settings)["steps"] == 6


def test_faults_are_named_before_weights_load(settings, tmp_path, no_weights):
    bare = [{name: row[name] for name in ("prompt", "chosen", "rejected")} for row in tiny.make_pairs(3)]
    bad_label = [*tiny.make_pairs(2), tiny.make_pairs(1)[0] | {"h_l": 7}]
    for changes, message in [
        ({"dataset_name": tmp_path / "absent.jsonl"}, "absent.jsonl"),
        ({"dataset_name": tiny.write_jsonl(tmp_path / "empty.jsonl", [])}, "empty.jsonl"),
        ({"dataset_name": tiny.write_jsonl(tmp_path / "bare.jsonl", bare)}, "no `h_w` and `h_l`"),
        ({"dataset_name": tiny.write_jsonl(tmp_path / "bad.jsonl", bad_label)}, r"bad.jsonl, line 3.*h_l"),
        ({"model_name_or_path": tmp_path / "no" / "model"}, "model_name_or_path"),
        ({"max_length": 3}, "max_length"),
        ({"output_dir": settings["model_name_or_path"], "overwrite_output_dir": True}, "could be lost"),
    ]:
        with pytest.raises(UserError, match=message):
            train_recipe(**settings | changes)
    with locked(tmp_path / "run"), pytest.raises(UserError, match="Another process"):
        train_recipe(**settings)


def test_a_gated_model_says_how_to_get_in(settings, no_weights, monkeypatch):
    from huggingface_hub.errors import GatedRepoError
    from transformers import AutoConfig

    def gated(*_, **__):
        raise OSError("You are trying to access a gated repo.") from GatedRepoError.__new__(GatedRepoError)

    monkeypatch.setattr(AutoConfig, "from_pretrained", gated)
    with pytest.raises(UserError, match=r"some/model is gated.*hf auth login"):
        train_recipe(**settings | {"model_name_or_path": "some/model"})


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine without a GPU")
def test_a_gpu_recipe_without_a_gpu(no_weights):
    with pytest.raises(UserError, match=r"for a GPU.*--use_cpu"):
        train_recipe("recipes/qwen3-8b/fdpo.yaml")


def test_a_dry_run_writes_nothing(settings, tmp_path, no_weights, capsys):
    train_recipe(**settings | {"dry_run": True})
    assert "fits without activation checkpointing" in capsys.readouterr().out
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_the_launched_module_trains_without_wandb_and_bitsandbytes(settings, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules.update(wandb=None, bitsandbytes=None)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    write_recipe(tmp_path / "recipe.yaml", settings | {"output_dir": None})
    flags = ["-m", "factual_dpo.train", "--config", "recipe.yaml", "--factuality_lambda", "20"]
    result = subprocess.run([*launcher("single-gpu", 1), *flags], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    (recipe,) = tmp_path.glob("runs/*/lambda-20/seed-42/recipe.yaml")
    assert read_yaml(recipe)["factuality_lambda"] == 20


@pytest.mark.slow
def test_a_nan_ends_the_command_without_a_traceback(settings, tmp_path):
    write_recipe(tmp_path / "recipe.yaml", settings | {"learning_rate": 1e30})
    command = [sys.executable, "-m", "factual_dpo", "train", "--config", tmp_path / "recipe.yaml"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert "is NaN or infinite" in result.stderr and "Traceback" not in result.stderr
    assert all(math.isfinite(row["loss"]) for row in RunFolder(tmp_path / "run").metrics())
    assert json.loads((tmp_path / "run" / "progress.json").read_text())["status"] == "failed"


@pytest.mark.parametrize("name", ["ultrafeedback.jsonl", "sharegpt.json", "halueval-qa.jsonl", "truthfulqa"])
@pytest.mark.slow
def test_public_pair_files_train(settings, real_data, name):
    changes = {"dataset_name": real_data / "pairs" / name, "factuality_lambda": 0, "max_train_pairs": 10}
    summary = train_recipe(**settings | changes | {"max_steps": 2, "validation_size": 4, "max_tokens_per_pack": 4096})
    assert summary["steps"] == 2 and summary["validation"]["rewards/margins"] != 0
