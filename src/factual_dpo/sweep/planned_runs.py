"""Each run's recipe: checked, compared with what its folder already holds, and written out."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from factual_dpo.console import notice
from factual_dpo.data.yaml_files import read_yaml
from factual_dpo.errors import UserError
from factual_dpo.recipes.inputs import Inputs
from factual_dpo.recipes.recipe import Recipe, write_recipe
from factual_dpo.runs.folders import RunFolder, SweepRun, checkpoints_in
from factual_dpo.storage import cache_folder, read_json
from factual_dpo.store import content_key
from factual_dpo.sweep.attempts import read_progress
from factual_dpo.sweep.layout import planned_recipe_file
from factual_dpo.sweep.plan import Sweep
from factual_dpo.tracking import project_name

_MOST_CONFLICTS_SHOWN = 3


@dataclass(frozen=True)
class PlannedRun:
    run: SweepRun
    folder: RunFolder
    recipe_file: Path  # exists after `write_plan`
    written: dict[str, Any]  # what that file says: defaults are left to the machine that trains
    recipe: Recipe  # every key, resolved on this machine
    inputs: Inputs  # one object for all the runs that load the same weights and tokens, and share a reference pass


def check_recipes(sweep: Sweep) -> list[PlannedRun]:
    """Every run's recipe, fully checked. Loads no weights and writes nothing."""
    from factual_dpo.recipes.reading import read_recipe

    files = {model: read_yaml(path) for model, path in sweep.recipes.items()}
    planned = []
    shared: dict[str, Inputs] = {}
    for run in sweep.runs:
        overrides = sweep.overrides_for(run)
        try:
            recipe = read_recipe(sweep.recipes[run.model], overrides)
        except UserError as error:
            raise UserError(f"The recipe of {run.name}, with the sweep's overrides, is wrong. {error}") from None
        bookkeeping = _bookkeeping(sweep, run, recipe)
        written = files[run.model] | overrides | bookkeeping
        recipe_file = planned_recipe_file(sweep.folder, run)
        recipe = recipe.with_keys(**bookkeeping)
        inputs = shared.setdefault(content_key(recipe.input_keys(), recipe.operation.cache_dir), Inputs(recipe))
        planned.append(PlannedRun(run, sweep.folder.folder_of(run), recipe_file, written, recipe, inputs))
    return planned


def _bookkeeping(sweep: Sweep, run: SweepRun, recipe: Recipe) -> dict[str, Any]:
    coordinates = {key: value for key, value in asdict(run).items() if value is not None}
    return {
        "cache_dir": str(cache_folder(recipe.operation.cache_dir).resolve()),  # the same on every node
        "run_name": run.name,
        "wandb_group": recipe.operation.wandb_group or sweep.name,
        "wandb_config": {**(recipe.operation.wandb_config or {}), **coordinates},
    }


def refuse_changed_runs(planned: Sequence[PlannedRun]) -> None:
    """Work that is on disk counts only for the settings and data that made it."""
    from factual_dpo.runs.identity import differences, run_identity

    conflicts = []
    for entry in planned:
        if _holds_work(entry.folder):
            lines = differences(read_json(entry.folder.identity_file), run_identity(entry.recipe, entry.inputs))
            conflicts += ["\n    ".join([f"  {entry.run.name}:", *lines])] if lines else []
    if conflicts:
        more = len(conflicts) - _MOST_CONFLICTS_SHOWN
        shown = [*conflicts[:_MOST_CONFLICTS_SHOWN], *([f"  and {more} more"] if more > 0 else [])]
        raise UserError(
            "These runs were trained with other settings or data:\n" + "\n".join(shown) + "\nNothing was started or "
            "changed. Undo the change, make it a variant, use another `output_dir`, or delete those runs' folders."
        )


def _holds_work(folder: RunFolder) -> bool:
    if folder.finished and not folder.identity_file.exists():
        raise UserError(
            f"{folder.identity_file} is missing, so this run cannot be checked. Restore it, or delete the run."
        )
    return folder.identity_file.exists() and (folder.finished or bool(checkpoints_in(folder.path)))


def write_plan(sweep: Sweep, planned: Sequence[PlannedRun], *, leave: Collection[str] = ()) -> None:
    """Write sweep.json, and the recipe of each unfinished run but those named in `leave`, which others are using."""
    for entry in planned:
        if not entry.folder.finished and entry.run.name not in leave:
            write_recipe(entry.recipe_file, entry.written)

    first = planned[0].recipe
    tracked = [entry.recipe for entry in planned if "wandb" in entry.recipe.operation.report_to]
    settings = {
        "suite": str(sweep.suite) if sweep.suite else None,
        "cache_dir": first.operation.cache_dir,
        "wandb_project": project_name(tracked[0].operation.wandb_project) if tracked else None,
    }
    if sweep.folder.manifest_file.exists():
        before, manifest = sweep.folder.runs(), sweep.folder.manifest()
        if before == sweep.runs and settings.items() <= manifest.items():
            return  # its age tells whether the report is out of date
        if dropped := set(before) - set(sweep.runs):
            notice(
                f"{len(dropped)} earlier runs are no longer in the sweep file. They stay on disk and leave the report."
            )
    sweep.folder.record(sweep.name, sweep.runs, **settings)


def one_for_each_input(planned: Iterable[PlannedRun]) -> list[PlannedRun]:
    firsts: dict[Inputs, PlannedRun] = {}
    for entry in planned:
        firsts.setdefault(entry.inputs, entry)
    return list(firsts.values())


def needing_reference(
    todo: Sequence[PlannedRun], planned: Sequence[PlannedRun], *, queued: Collection[str] = ()
) -> list[PlannedRun]:
    """One run for each reference pass that no run of this sweep has got through, or is `queued` behind."""
    provided = {
        entry.inputs
        for entry in planned
        if entry.folder.finished or entry.run.name in queued or read_progress(entry.folder).step
    }
    return [entry for entry in one_for_each_input(todo) if entry.inputs not in provided]
