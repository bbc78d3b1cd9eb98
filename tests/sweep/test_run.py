"""The whole command, with real recipes. One test trains; in the others the stand-in does."""

import csv
import shutil
import subprocess

import pytest
from typer.testing import CliRunner

from factual_dpo.cli.app import app
from factual_dpo.data.yaml_files import read_yaml
from factual_dpo.errors import UserError
from factual_dpo.storage import locked, read_json
from factual_dpo.sweep.plan import read_sweep
from factual_dpo.sweep.planned_runs import check_recipes
from factual_dpo.sweep.run import run_sweep
from tests import tiny
from tests.sweep import rig
from tests.sweep.rig import files_under, finish_with_stand_in

pytestmark = pytest.mark.slow


def test_a_real_sweep_trains_evaluates_and_reports_on_one_reference_pass(write, tmp_path):
    file = write(lambdas=[0], output_dir=str(tmp_path / "my sweep"))
    outcome = CliRunner().invoke(app, ["sweep", str(file)], catch_exceptions=False)
    assert outcome.exit_code == 0, outcome.output
    sweep = read_sweep(file)
    for run in sweep.runs:
        folder = sweep.folder.folder_of(run)
        summary = folder.summary()
        assert (summary["arm"], summary["reference"]["computed"]) == (run.arm, 0)
        assert read_json(folder.eval_folder / "summary.json")["complete"]
    with (sweep.folder.report_folder / "results.csv").open(encoding="utf-8-sig") as table:
        assert {"dpo", "lambda-0"} <= {row["arm"] for row in csv.DictReader(table)}

    # What the runs stored of themselves is what the sweep expects of them.
    assert "2 to skip (finished)" in CliRunner().invoke(app, ["sweep", str(file), "--dry_run"]).output


def test_the_flag_for_data_goes_over_the_file_and_the_recipe(write, tmp_path, stand_in):
    file = write(lambdas=[0], overrides={"dataset_name": "missing.jsonl", "beta": 0.3})
    mine = tiny.write_jsonl(tmp_path / "mine.jsonl", tiny.make_pairs(40, seed=1))
    CliRunner().invoke(app, ["sweep", str(file), "--dataset_name", str(mine)], catch_exceptions=False)
    sweep = read_sweep(file)
    recipes = [read_yaml(sweep.folder.planned_recipe_file(run)) for run in sweep.runs]
    assert [(recipe["dataset_name"], recipe["beta"]) for recipe in recipes] == [(str(mine), 0.3)] * 2


def test_a_new_lambda_or_seed_runs_only_the_new_ones(write, tmp_path, stand_in):
    finish_with_stand_in(write(lambdas=[0]))
    assert finish_with_stand_in(write(lambdas=[0, 5], seeds=[0, 1])).exit_code == 0
    names = [row["name"].split("/", 1)[1] for row in rig.events(tmp_path / "out", "start")]
    assert names[2:] == ["lambda-5/seed-0", "dpo/seed-1", "lambda-0/seed-1", "lambda-5/seed-1"]
    assert len(rig.events(tmp_path / "out", "reference")) == 1


def test_changed_settings_or_data_are_named_and_nothing_is_overwritten(write, tmp_path, stand_in):
    finish_with_stand_in(write(lambdas=[0]))
    before = files_under(tmp_path / "out")
    with pytest.raises(UserError, match=r"dpo/seed-0:\s+beta: was 0.1, now 0.3"):
        run_sweep(write(lambdas=[0, 5], overrides={"beta": 0.3}))
    tiny.write_jsonl(tmp_path / "pairs.jsonl", tiny.make_pairs(40, seed=1))
    with pytest.raises(UserError, match="the pairs' content changed"):
        run_sweep(write(lambdas=[0]))
    assert files_under(tmp_path / "out") == before


def test_one_failed_run_makes_the_exit_non_zero_and_may_be_retried_with_other_settings(write, stand_in):
    sweep = read_sweep(write(lambdas=[0]))
    for arm in ("dpo", "lambda-0"):
        rig.script(sweep, arm, "fail")
    finish_with_stand_in(write(lambdas=[0]))
    rig.script(sweep, "dpo", "")
    outcome = CliRunner().invoke(app, ["sweep", str(write(lambdas=[0], overrides={"learning_rate": 1e-5}))])
    assert outcome.exit_code == 1
    assert "1 of 2 runs are finished" in outcome.output
    assert "lambda-0/seed-0: the loss is NaN" in outcome.output


def test_each_run_is_grouped_and_described_for_wandb(write, tmp_path, stand_in):
    variants = {"fast": {"lambdas": [20], "learning_rate": 0.1}}
    run_sweep(write(lambdas=[0], overrides={"report_to": "wandb", "wandb_project": "facts"}, variants=variants))
    (file,) = (tmp_path / "out/jobs/recipes").glob("*/lambda-20+fast/seed-0.yaml")
    recipe = read_yaml(file)
    coordinates = {"model": file.parents[1].name, "arm": "lambda-20", "factuality_lambda": 20, "seed": 0}
    assert (recipe["wandb_group"], recipe["wandb_config"]) == ("out", coordinates | {"variant": "fast"})
    assert read_json(tmp_path / "out/sweep.json")["wandb_project"] == "facts"


def test_a_variant_with_other_tokens_gets_its_own_reference_pass(write, tmp_path, stand_in):
    variants = {"short": {"lambdas": [0], "max_length": 99}, "fast": {"lambdas": [0], "learning_rate": 0.1}}
    run_sweep(write(lambdas=[0], variants=variants))
    assert [row["name"].split("/")[1] for row in rig.events(tmp_path / "out", "reference")] == ["dpo", "lambda-0+short"]


def test_a_second_sweep_on_one_folder_is_refused(write, tmp_path):
    with locked(tmp_path / "out/jobs"), pytest.raises(UserError, match="Another sweep is working"):
        run_sweep(write())
    assert not (tmp_path / "out/sweep.json").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"overrides": {"lerning_rate": 1}}, "unknown key `lerning_rate`. Did you mean `learning_rate`?"),
        ({"variants": {"odd": {"beta": -1}}}, "dpo+odd/seed-0"),
        ({"overrides": {"hub_token": "hf_secret"}}, "no file holds a token"),
        ({"overrides": {"dataset_name": "gone.jsonl"}}, "gone.jsonl"),
        ({"launch": "recipe.yaml"}, "not an accelerate config"),
        ({"suite": "recipe.yaml"}, "unknown key"),
    ],
)
@pytest.mark.parametrize("dry_run", [False, True])
def test_a_bad_recipe_stops_the_sweep_before_anything_starts(write, tmp_path, settings, message, dry_run):
    with pytest.raises(UserError) as refusal:
        run_sweep(write(**settings), dry_run=dry_run)
    assert message in str(refusal.value)
    assert "hf_secret" not in str(refusal.value)
    assert not (tmp_path / "out/sweep.json").exists()


def test_no_sbatch_is_refused_by_name(write, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="needs `sbatch`"):
        run_sweep(write(), slurm=True)
    assert not (tmp_path / "out").exists()


def test_a_dry_run_counts_the_devices_that_its_launch_shards_over(write, capsys):
    for launch, spread in (("fsdp2", "sharded over 4"), ("ddp", "unsharded")):
        run_sweep(write(launch=f"launch/accelerate/{launch}.yaml", slurm={"gpus": 4}), dry_run=True)
        assert f"each device, {spread}," in capsys.readouterr().out


def test_a_dry_run_prints_plan_memory_and_scripts_and_needs_no_weights(write, tmp_path, tiny_model, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    model = shutil.copytree(tiny_model("qwen3"), tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    slurm = {"partition": "big", "account": "lab", "time": "8:00", "gpus": "a100:4", "nodes": 2, "array_limit": 2}
    slurm |= {"setup": ["module load cuda"], "options": ["--qos=high", "--exclusive"]}
    file = write(overrides={"model_name_or_path": str(model)}, slurm=slurm)
    output = CliRunner().invoke(app, ["sweep", str(file), "--dry_run"], catch_exceptions=False).output
    assert not (tmp_path / "out").exists()
    assert "3 to train" in output
    assert "bare: Estimated memory" in output
    assert "hf_secret" not in output

    parts = output.split("=====")[1:]
    scripts = {name.strip(): script.lstrip() for name, script in zip(parts[::2], parts[1::2], strict=True)}
    assert list(scripts) == ["prepare.sbatch", "train.sbatch", "eval.sbatch", "report.sbatch"]
    for script in scripts.values():
        subprocess.run(["bash", "-n"], input=script, text=True, check=True)
        assert "\nmodule load cuda\n" in script

    def directives(name):
        return {line.removeprefix("#SBATCH --") for line in scripts[name].splitlines() if line.startswith("#SBATCH")}

    everywhere = {"partition=big", "account=lab", "time=8:00", "qos=high", "exclusive", "signal=B:USR1@120"}
    assert everywhere | {"nodes=2", "gres=gpu:a100:4", "array=0-2%2"} <= directives("train.sbatch")
    assert "--num_processes 8 --num_machines 2" in scripts["train.sbatch"]
    assert everywhere | {"nodes=1", "gres=gpu:a100:1"} <= directives("eval.sbatch")
    assert "--gres" not in scripts["report.sbatch"]


@pytest.mark.parametrize("name", ["lambda", "paper", "smollm2"])
def test_every_run_of_the_shipped_sweeps_has_a_valid_recipe(name):
    sweep = read_sweep(f"recipes/sweeps/{name}.yaml")
    lambdas = [entry.recipe.loss.factuality_lambda for entry in check_recipes(sweep)]
    assert lambdas == [0, *sweep.settings.lambdas] * len(sweep.recipes)
