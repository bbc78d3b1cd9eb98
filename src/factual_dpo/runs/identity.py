"""What makes a run the run it is: the settings that change its result, and the content of its data and weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from factual_dpo.models.files import model_fingerprint
from factual_dpo.recipes.inputs import Inputs
from factual_dpo.recipes.reading import default_values
from factual_dpo.recipes.recipe import Recipe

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


def differences(stored: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """A key that came with a later release than the stored run counts as having had its default."""
    before, now = default_values() | stored["settings"], current["settings"]
    lines = [f"{key}: was {before[key]}, now {now[key]}" for key in now if key in before and before[key] != now[key]]
    changed = [key for key in _CONTENT_NAMES if stored["content"][key] != current["content"][key]]
    return lines + [f"{_CONTENT_NAMES[key]} changed" for key in changed]
