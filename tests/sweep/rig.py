"""Sweeps whose runs are the scripted stand-in. As a program: run the sweep file given, locally, without torch."""

import json
import sys
import time
from pathlib import Path

import yaml

from factual_dpo.storage import write_text
from factual_dpo.sweep import commands
from factual_dpo.sweep.devices import Slot
from factual_dpo.sweep.local import run_locally
from factual_dpo.sweep.plan import read_sweep
from factual_dpo.sweep.planned_runs import PlannedRun, check_recipes, needing_reference

STAND_IN = str(Path(__file__).with_name("stand_in.py"))
CPU = [Slot((), None)]


def use_stand_in(set_attribute=setattr):
    set_attribute(commands, "TRAIN", [STAND_IN])
    set_attribute(commands, "stage_command", lambda stage, it: [sys.executable, STAND_IN, stage, str(it.folder.path)])


def write_sweep(folder, recipe=None, **settings):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe or {"model_name_or_path": "lab/tiny"}))
    defaults = {"recipes": ["recipe.yaml"], "lambdas": [20], "seeds": [0], "output_dir": str(folder / "out")}
    (folder / "sweep.yaml").write_text(yaml.safe_dump(defaults | settings, sort_keys=False))
    return folder / "sweep.yaml"


def tiny_recipe(model, folder):
    from tests import tiny

    data = {"dataset_name": str(tiny.write_jsonl(folder / "pairs.jsonl", tiny.make_pairs(40)))}
    data |= {"validation_size": 0.2, "test_size": 0.2}
    training = {"use_cpu": True, "bf16": False, "use_peft": True, "lora_r": 4, "max_steps": 2, "pairs_per_step": 4}
    return {"model_name_or_path": model, **data, **training, "logging_steps": 1, "report_to": "none"}


def plan(sweep):
    """What `check_recipes` and `write_plan` give, less the checks that need TRL."""
    sweep.folder.record(sweep.name, sweep.runs)
    planned = []
    for run in sweep.runs:
        values = sweep.overrides_for(run) | {"model_name_or_path": run.model}
        write_text(sweep.folder.planned_recipe_file(run), yaml.safe_dump(values))
        folder, recipe_file = sweep.folder.folder_of(run), sweep.folder.planned_recipe_file(run)
        planned.append(PlannedRun(run, folder, recipe_file, values, recipe=None, inputs=run.model))
    return planned


def run(sweep, slots=CPU):
    planned = plan(sweep)
    todo = [entry for entry in planned if not entry.folder.finished]
    return run_locally(sweep, needing_reference(todo, planned), todo, slots, ("eval", "report"))


def finish_with_stand_in(file):
    """Leaves the identity that real training would, on one process."""
    from factual_dpo.runs.identity import Identity
    from factual_dpo.sweep.run import run_sweep

    result = run_sweep(file)
    for entry in check_recipes(read_sweep(file)):
        Identity.of(entry.recipe, entry.inputs, entry.batch(1)).write(entry.folder.identity_file)
    return result


def files_under(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def folder_of(sweep, arm):
    return sweep.folder.folder_of(next(run for run in sweep.runs if run.label == arm))


def script(sweep, arm, text):
    write_text(folder_of(sweep, arm).path / "script", text)


def events(sweep_dir, kind=None):
    file = Path(sweep_dir) / "events.jsonl"
    rows = [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []
    return [row for row in rows if kind in (None, row["event"])]


def wait_for(condition, seconds=60, pause=0.1):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for line {condition.__code__.co_firstlineno}"
        time.sleep(pause)
    return value


if __name__ == "__main__":
    use_stand_in()
    result = run(read_sweep(sys.argv[1]))
    print(json.dumps({"stopped": result.stopped, "failures": result.failures}))
