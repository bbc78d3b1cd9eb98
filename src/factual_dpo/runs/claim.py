"""Taking a folder for a run: as its only writer, and never over work that the run does not continue."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from factual_dpo.errors import UserError
from factual_dpo.recipes.inputs import Inputs
from factual_dpo.recipes.recipe import Recipe, write_recipe
from factual_dpo.runs.folders import Progress, RunFolder, StoppedOnRequest, checkpoints_in
from factual_dpo.runs.identity import differences, run_identity
from factual_dpo.storage import locked, read_json, write_json

_WEIGHTS = ("adapter_model.safetensors", "adapter_config.json", "model*.safetensors*", "config.json")
_WAY_OUT = "Choose another `output_dir`, or add `--overwrite_output_dir true` to discard it and start again."


@contextmanager
def claimed(folder: RunFolder, recipe: Recipe, inputs: Inputs, pairs_per_step: int) -> Iterator[None]:
    """Hold the folder, and record in it how the run ends if it does not finish."""
    identity = run_identity(recipe, inputs)
    identity["settings"]["pairs in a step, on all devices"] = pairs_per_step
    with locked(folder.path):
        if recipe.start.overwrite_output_dir and folder.identity_file.exists():
            _discard(folder)
        _refuse_other_work(folder, identity)
        write_json(folder.identity_file, identity)
        write_recipe(folder.recipe_file, recipe.flat())
        folder.record(Progress("running"))
        try:
            yield
        except BaseException as error:
            stopped = isinstance(error, StoppedOnRequest | KeyboardInterrupt)
            cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
            ending = Progress("stopped") if stopped else Progress("failed", error=cause)
            last = folder.progress()
            folder.record(replace(ending, step=last.step, max_steps=last.max_steps, seconds_left=last.seconds_left))
            raise


def _refuse_other_work(folder: RunFolder, identity: Mapping[str, Any]) -> None:
    if folder.finished:
        raise UserError(f"{folder.path} holds a finished run. {_WAY_OUT}")
    has_checkpoints = bool(checkpoints_in(folder.path))
    if not folder.identity_file.exists():
        if has_checkpoints or any(file for pattern in _WEIGHTS for file in folder.path.glob(pattern)):
            raise UserError(f"{folder.path} holds a model that no run of ours made. Choose another `output_dir`.")
    elif has_checkpoints and (changes := differences(read_json(folder.identity_file), identity)):
        listed = "".join(f"\n  {change}" for change in changes)
        raise UserError(f"{folder.path} holds checkpoints of a different run:{listed}\n{_WAY_OUT}")


def _discard(folder: RunFolder) -> None:
    """Only what a run writes. The summary goes first, so that a kill cannot leave a finished run without weights."""
    weights = [file for pattern in _WEIGHTS for file in folder.path.glob(pattern)]
    for file in (folder.summary_file, folder.metrics_file, folder.tracking_file, *weights):
        file.unlink(missing_ok=True)
    for subfolder in (folder.eval_folder, *checkpoints_in(folder.path)):
        shutil.rmtree(subfolder, ignore_errors=True)
