"""A run's recipe as it reads today: its inputs found again if the project has moved, and refused if they changed."""

import itertools
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from factual_dpo.errors import UserError
from factual_dpo.import_paths import is_import_path
from factual_dpo.models.files import Origin, places_of
from factual_dpo.models.ref import ModelRef
from factual_dpo.recipes.inputs import Inputs
from factual_dpo.recipes.recipe import Recipe, TokenKeys
from factual_dpo.runs.folders import RunFolder, checkpoints_in
from factual_dpo.runs.identity import Identity
from factual_dpo.store import content_key


def run_of(folder: Path) -> RunFolder | None:
    """The run that the folder is, or is a checkpoint of."""
    if RunFolder(folder).recipe_file.exists():
        return RunFolder(folder)
    real = folder.resolve()
    run = RunFolder(real.parent)
    return run if run.recipe_file.exists() and real in checkpoints_in(run.path) else None


def token_keys(recipe: Recipe | None, folder: Path) -> TokenKeys:
    """The mode that weights were trained in: their run's, or else the one that was saved beside them."""
    if recipe:
        return recipe.tokens
    origin = Origin.read(folder)
    return TokenKeys(max_length=origin.max_length, chat_template_kwargs=origin.chat_template_kwargs)


def refuse_changed(run: RunFolder, recipe: Recipe, inputs: Inputs | None = None) -> None:
    """Other weights void an adapter. Other data splits differently, so training pairs could pass for held-out ones."""
    if not (content := _trained_on(run)):
        return
    model = recipe.model.model_name_or_path
    if content["model_files"] != (ModelRef(model).content if Path(model).is_dir() else None):
        changed = "model_name_or_path"
    elif inputs and content["data"] != inputs.data_hash:
        changed = "dataset_name"
    else:
        return
    raise UserError(
        f"`{changed}` ({recipe.flat()[changed]}) has changed since {run.path} was trained. Put it back as it was, or "
        f"train again. If it has only moved, write its new place in {run.recipe_file}."
    )


def refuse_edited_losses(runs: Sequence[RunFolder]) -> None:
    """Each run of a sweep reads the user's loss as it starts, so an edit in between would pass for λ's effect."""
    first: dict[str, tuple[str, RunFolder]] = {}
    for run in runs:
        for name, key in _trained_on(run).items():
            if is_import_path(name) and first.setdefault(name, (key, run))[0] != key:
                raise UserError(
                    f"Between {first[name][1].path} and {run.path}, {name} changed, so they cannot be compared. "
                    "`factual-dpo sweep` names the runs that are not of today's source: delete those, and run it again."
                )


class StoredRuns:
    """Runs store absolute paths. Another place is taken for one only if its content is what the run trained on."""

    def __init__(self) -> None:
        self._data_hashes: dict[str, str | None] = {}
        self._move: tuple[str, Path] | None = None  # where the last run was, and where it is

    def recipe(self, run: RunFolder, *, finished: bool = True) -> Recipe:
        from factual_dpo.recipes.reading import stored_recipe

        if finished and not run.finished:
            raise UserError(
                f"The run in {run.path} has not finished. Start its training command again, and it resumes."
            )
        recipe = stored_recipe(run.recipe_file)
        self._move = recipe.operation.output_dir or "", run.path.resolve()
        recipe = recipe.with_keys(cache_dir=self.cache_dir(recipe.operation.cache_dir))
        if not (content := _trained_on(run)):
            return recipe
        recipe = recipe.with_keys(model_name_or_path=_find_model(recipe, run, content["model_files"]))
        choices = [
            recipe.with_keys(dataset_name=list(names) if len(names) > 1 else names[0])
            for names in itertools.product(*(_places(name, run) for name in recipe.data.names))
        ]
        if len(choices) == 1 or choices[0] == recipe:  # `refuse_changed` reads it, once, if it is needed
            return choices[0]
        return next((choice for choice in choices if self._data_hash(choice) == content["data"]), choices[0])

    def moved_along(self, stored: str | None) -> str | None:
        """A path that is gone, at the same place beside the run as before."""
        if stored and self._move and Path(stored).is_absolute() and Path(self._move[0]).is_absolute():
            moved = os.path.normpath(self._move[1] / os.path.relpath(stored, self._move[0]))
            return moved if Path(moved).exists() and not Path(stored).exists() else stored
        return stored

    def cache_dir(self, stored: str | None) -> str | None:
        """The usual one, rather than make folders where the project once was."""
        found = self.moved_along(stored)
        return found if found and Path(found).expanduser().parent.exists() else None

    def _data_hash(self, recipe: Recipe) -> str | None:
        if (key := content_key(recipe.data)) not in self._data_hashes:
            self._data_hashes[key] = None
            with suppress(UserError, OSError):  # something else of the same name
                self._data_hashes[key] = Inputs(recipe).data_hash
        return self._data_hashes[key]


def _trained_on(run: RunFolder) -> dict[str, Any]:
    return Identity.read(run.identity_file).content if run.identity_file.exists() else {}


def _places(stored: str, run: RunFolder) -> list[str]:
    return (places_of(stored, run.path) if Path(stored).is_absolute() else []) or [stored]


def _find_model(recipe: Recipe, run: RunFolder, fingerprint: str | None) -> str:
    for place in _places(recipe.model.model_name_or_path, run):
        with suppress(UserError):  # an adapter of the same name, whose own base is gone
            if ModelRef(place).content == fingerprint:
                return place
    return recipe.model.model_name_or_path
