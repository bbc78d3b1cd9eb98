"""What makes a run the run it is: the settings that change its result, and the content of its data and weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from factual_dpo.console import notice
from factual_dpo.errors import NewerFormatError, UserError
from factual_dpo.models.files import model_fingerprint
from factual_dpo.recipes.inputs import Inputs
from factual_dpo.recipes.reading import default_values
from factual_dpo.recipes.recipe import Recipe
from factual_dpo.runs.folders import RunFolder
from factual_dpo.storage import read_json

STEP_SIZE = "pairs in a step, on all devices"
_STEP_SIZE_KEYS = {"pairs_per_step", "per_device_train_batch_size", "gradient_accumulation_steps"}
_CONTENT_NAMES = {"data": "the pairs' content", "model_files": "the model's files"}


def run_identity(recipe: Recipe, inputs: Inputs) -> dict[str, Any]:
    settings = recipe.result_keys()
    # Files count by what they hold, so that a folder can move.
    content = {"data": inputs.data_hash, "model_files": None}
    del settings["dataset_name"]
    settings["the false spans"] = inputs.spans_hash if recipe.loss.factuality_mask else None
    if (model := Path(recipe.model.model_name_or_path)).is_dir():
        content["model_files"] = model_fingerprint(model)
        settings["model_name_or_path"] = "(a folder)"
    return {"settings": settings, "content": content}


def stored_identity(folder: RunFolder) -> dict[str, Any] | None:
    """None if it is missing or damaged; each checkpoint also has a record of its own."""
    try:
        stored = read_json(folder.identity_file)
    except FileNotFoundError:
        return None
    except NewerFormatError:
        raise
    except UserError:
        stored = {}
    if {"settings", "content"} <= stored.keys():
        return stored
    notice(f"{folder.identity_file} is damaged, and is left aside.")
    return None


def changed_values(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [f"{key}: was {before[key]}, now {now[key]}" for key in now if key in before and before[key] != now[key]]


def differences(stored: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """A key that came with a later release than the stored run counts as having had its default."""
    before, now = default_values() | stored["settings"], current["settings"]
    # `ignore_data_skip` has no effect here, and a step's size counts however the keys make it up.
    idle = {"ignore_data_skip"} | (_STEP_SIZE_KEYS if STEP_SIZE in before and STEP_SIZE in now else set())
    lines = changed_values(before, {key: value for key, value in now.items() if key not in idle})
    changed = [key for key in _CONTENT_NAMES if stored["content"][key] != current["content"][key]]
    return lines + [f"{_CONTENT_NAMES[key]} changed" for key in changed]
