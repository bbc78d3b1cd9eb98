"""Is this the same run? A run's folder, each of its checkpoints and a sweep all ask an `Identity`."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from factual_dpo.errors import UserError
from factual_dpo.recipes.recipe import Recipe
from factual_dpo.runs.folders import RunFolder, checkpoints_in
from factual_dpo.storage import read_json, write_json

if TYPE_CHECKING:
    from factual_dpo.recipes.inputs import Inputs

STEP_SIZE = "pairs in a step, on all devices"
_STEP_SIZE_KEYS = {"pairs_per_step", "per_device_train_batch_size", "gradient_accumulation_steps"}
_CONTENT_NAMES = {"data": "the pairs' content", "model_files": "the model's files"}


class Damaged(UserError):
    """A file is not as it was written. Another record, or an earlier checkpoint, may stand in."""


@dataclass(frozen=True)
class Identity:
    settings: dict[str, Any]  # those that change the result
    content: dict[str, str | None]  # hashes of data, weights and code, so that files can move
    start: dict[str, Any] = field(default_factory=dict)  # how the command was told to begin, which makes no other run

    @classmethod
    def of(cls, recipe: Recipe, inputs: "Inputs", step_size: int | None = None) -> "Identity":
        """Of a run that is about to train. It imports the recipe's own losses."""
        settings = recipe.result_keys() | ({STEP_SIZE: step_size} if step_size else {})
        content = {"data": inputs.data_hash, "model_files": None, **recipe.loss.source_keys}
        del settings["dataset_name"], settings["split_by_question"]  # the data's hash has what they decide
        settings["the false spans"] = inputs.spans_hash if recipe.loss.factuality_mask else None
        settings |= {"the false claims": inputs.counts_hash} if recipe.loss.order.preference_weight else {}
        if Path(recipe.model.model_name_or_path).is_dir():
            content["model_files"] = recipe.model.ref().content
            settings["model_name_or_path"] = "(a folder)"
        start = {key: getattr(recipe.start, key) for key in ("overwrite_output_dir", "resume_from_checkpoint")}
        return cls(settings, content, start)

    @classmethod
    def read(cls, file: Path) -> "Identity":
        stored = read_json(file, damaged={}) if file.exists() else {}
        if not {"settings", "content"} <= stored.keys():
            raise Damaged(f"{file} is {'damaged' if file.exists() else 'missing'}.")
        return cls(stored["settings"], stored["content"], stored.get("start", {}))

    def write(self, file: Path, **more: Any) -> None:
        write_json(file, asdict(self) | more)

    def diff(self, now: "Identity") -> list[str]:
        """A line for each thing that makes `now` another run."""
        from factual_dpo.recipes.reading import default_values

        before = default_values() | self.settings  # an upgrade of TRL or transformers brings new keys
        # `ignore_data_skip` has no effect here, and a step's size counts however the keys make it up.
        idle = {"ignore_data_skip", *(_STEP_SIZE_KEYS if STEP_SIZE in before and STEP_SIZE in now.settings else ())}
        lines = changed_values(before, {key: value for key, value in now.settings.items() if key not in idle})
        changed = [key for key, value in now.content.items() if self.content.get(key, value) != value]
        return lines + [f"{_CONTENT_NAMES.get(key, key)} changed" for key in changed]


def kept_split(recipe: Recipe, runs: Iterable[RunFolder]) -> dict[str, bool]:
    """The key that splits the data as it was for those of `runs` that have trained, unless the recipe sets it."""
    from factual_dpo.recipes.reading import stored_recipe

    begun = (run for run in runs if run.recipe_file.exists() and (run.finished or checkpoints_in(run.path)))
    for run in begun if recipe.data.split_by_question is None else ():
        with suppress(UserError):  # the identity's own checks name a damaged run
            return (
                {"split_by_question": False} if stored_recipe(run.recipe_file).data.split_by_question is False else {}
            )
    return {}


def changed_values(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [f"{key}: was {before[key]}, now {now[key]}" for key in now if key in before and before[key] != now[key]]


def listed(changes: list[str]) -> str:
    return "".join(f"\n  {change}" for change in changes) + "\n"
