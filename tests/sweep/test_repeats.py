"""A sweep trains nothing twice, and a grid crosses recipe keys with λ."""

import csv
import subprocess
import sys

import pytest

from factual_dpo.errors import UserError
from factual_dpo.storage import read_json
from factual_dpo.sweep.plan import read_sweep
from factual_dpo.sweep.planned_runs import check_recipes
from factual_dpo.sweep.repeats import find_twins
from factual_dpo.sweep.run import run_sweep
from factual_dpo.sweep.status import sweep_status
from factual_dpo.training.run import train_recipe
from tests import tiny
from tests.sweep import rig
from tests.training.jobs import saved_weights

GRID = {"beta": [0.1, 0.3], "learning_rate": [1e-3, 1e-2]}


def write_unflipped(folder, *others):
    """Pairs whose raters chose the factual answer."""
    rows = [row | {"h_w": 0, "h_l": 1} for row in tiny.make_pairs(40)]
    tiny.write_jsonl(folder / "pairs.jsonl", [*rows, *others])


def twins(file):
    return {name.split("/", 1)[1]: twin["same_as"].split("/", 1)[1] for name, twin in _found(file).items()}


def _found(file):
    return find_twins(check_recipes(read_sweep(file)))


def test_dpo_is_a_copy_only_where_it_is_the_same_training(write, tmp_path):
    assert twins(write()) == {}
    write_unflipped(tmp_path)
    assert twins(write(seeds=[0, 1])) == {f"dpo/seed-{seed}": f"lambda-0/seed-{seed}" for seed in (0, 1)}
    assert twins(write(overrides={"loss_type": ["hinge"]})) == {}  # `dpo` keeps the sigmoid
    assert twins(write(overrides={"preference_weight": 10})) == {}  # and ignores the weights


@pytest.mark.parametrize(("h_l", "is_warned"), [(1, True), (0.5, False)])
def test_the_plan_says_what_is_copied_and_when_lambda_can_do_little(write, tmp_path, capsys, h_l, is_warned):
    write_unflipped(tmp_path, *(row | {"h_w": 0, "h_l": h_l} for row in tiny.make_pairs(20, seed=1)))
    run_sweep(write(), dry_run=True)
    said = " ".join("".join(capsys.readouterr()).split())
    assert "1 to copy, 2 to train" in said and "`dpo` and `lambda-0` are one training" in said
    assert ("λ will change little" in said) == is_warned


def test_a_grid_names_its_points_and_sets_their_keys(write):
    planned = check_recipes(read_sweep(write(grid=GRID, variants={"short": {"max_steps": 1, "lambdas": [20]}})))
    keys = {it.run.label: (it.recipe.loss.beta, it.recipe.flat()["learning_rate"]) for it in planned}
    assert len(keys) == 4 * 4 and len(set(keys.values())) == 4
    assert (
        keys["dpo+beta-0.3.learning_rate-0.001"] == keys["lambda-20+beta-0.3.learning_rate-0.001.short"] == (0.3, 1e-3)
    )


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"grid": {"beta": []}}, "beta"),
        ({"grid": {"beta": [0.1, 0.10]}}, "0.1"),
        ({"grid": {"beta": [0.1, -1]}}, "above 0"),
        ({"grid": {"betta": [0.1]}}, "betta"),
        ({"grid": {"seed": [1]}}, "seeds"),
        ({"grid": {"beta": [0.1]}, "overrides": {"beta": 0.2}}, "both set `beta`"),
        ({"grid": {key: list(range(1, 100)) for key in ("max_steps", "lora_r", "lora_alpha", "beta")}}, "the limit"),
    ],
)
def test_a_wrong_grid_is_refused_by_its_key(write, settings, cause):
    with pytest.raises(UserError, match=cause):
        run_sweep(write(**settings), dry_run=True)


def assert_grid_is_reported(file):
    """For `GRID`, λ of 0 and 20, and pairs that never flip."""
    sweep = read_sweep(file)
    assert [(run.state, run.evaluated) for run in sweep_status(sweep.folder.path)] == [("finished", True)] * 12
    with (sweep.folder.report_folder / "results.csv").open(encoding="utf-8-sig") as table:
        rows = [row for row in csv.DictReader(table) if row["arm"] != "base"]
    found = sorted((row["arm"], float(row["beta"]), float(row["learning_rate"])) for row in rows)
    arms = ("dpo", "lambda-0", "lambda-20")
    assert found == [(arm, beta, rate) for arm in arms for beta in GRID["beta"] for rate in GRID["learning_rate"]]
    assert len({tuple(saved_weights(sweep.folder.folder_of(run).path).tolist()) for run in sweep.runs}) == 8
    assert "beta-0.3.learning_rate-0.01" in (sweep.folder.report_folder / "index.html").read_text()


@pytest.mark.slow
def test_a_grid_is_killed_resumes_and_reports_and_its_copies_are_what_training_gives(write, tmp_path):
    write_unflipped(tmp_path)
    file = write(lambdas=[0, 20], grid=GRID)
    sweep = read_sweep(file)
    folders = [sweep.folder.folder_of(run) for run in sweep.runs]
    with subprocess.Popen([sys.executable, "-m", "factual_dpo", "sweep", str(file)]) as first:
        rig.wait_for(lambda: folders[1].finished, seconds=200)
        first.kill()
    written = folders[1].summary_file.stat().st_mtime_ns
    assert run_sweep(file).exit_code == 0 and folders[1].summary_file.stat().st_mtime_ns == written
    assert_grid_is_reported(file)

    copy = folders[0]
    assert (copy.summary()["arm"], copy.summary()["same_as"]) == ("dpo", sweep.runs[1].name)
    train_recipe(copy.recipe_file, output_dir=tmp_path / "alone")
    assert saved_weights(tmp_path / "alone").equal(saved_weights(copy.path))
    assert read_json(tmp_path / "alone" / copy.identity_file.name) == read_json(copy.identity_file)

    planned = sweep.folder.manifest_file.stat().st_mtime_ns
    assert run_sweep(file).exit_code == 0 and sweep.folder.manifest_file.stat().st_mtime_ns == planned
