"""Each run's recipe: checked, compared with what its folder already holds, and written out."""

import glob
from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from factual_dpo import import_paths
from factual_dpo.claim import claim
from factual_dpo.console import notice
from factual_dpo.data.yaml_files import read_yaml
from factual_dpo.errors import UserError
from factual_dpo.recipes.inputs import Inputs
from factual_dpo.recipes.recipe import LossKeys, Recipe, write_recipe
from factual_dpo.runs.folders import RunFolder, SweepRun, checkpoints_in
from factual_dpo.runs.identity import STEP_SIZE, Damaged, Identity, kept_split
from factual_dpo.runs.twins import Twins
from factual_dpo.storage import cache_folder
from factual_dpo.store import content_key
from factual_dpo.sweep.attempts import read_progress
from factual_dpo.sweep.plan import Sweep
from factual_dpo.tracking import project_name

_MOST_CONFLICTS_SHOWN = 3
_ELSEWHERE = "Move it away, or use another `output_dir`."
_BLIND_TO_LABELS = {"factuality_mask": False, "sft_answers": "chosen"}
_PLAIN_SCORES = {"ld_alpha": None, "f_divergence_type": "reverse_kl"}
_CHOICE_OF_LOSS = {"loss_type", "loss_weights", "label_smoothing", "sft_answers", *_PLAIN_SCORES}


@dataclass(frozen=True)
class PlannedRun:
    run: SweepRun
    folder: RunFolder
    recipe_file: Path  # exists after `write_plan`
    written: dict[str, Any]  # what that file says: defaults are left to the machine that trains
    recipe: Recipe  # every key, resolved on this machine
    inputs: Inputs  # one object for all the runs that load the same weights and tokens, and share a reference pass

    def batch(self, processes: int) -> int:
        """The pairs in a step, where so many processes train it."""
        keys = self.recipe.schedule
        return keys.pairs_per_step or keys.per_device_train_batch_size * keys.gradient_accumulation_steps * processes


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
            if run.arm == "dpo" and (plain := _as_plain_dpo(recipe.loss, sweep.variant_keys(run))):
                overrides |= plain
                recipe = read_recipe(sweep.recipes[run.model], overrides)
            for path in filter(import_paths.is_import_path, recipe.loss.loss_type):
                import_paths.require_importable_by_jobs(path)
        except UserError as error:
            # A sweep sets that key itself.
            cause = str(error).replace("`factuality_lambda: 0`", "`lambdas: [0]`")
            raise UserError(f"The recipe of {run.name}, with the sweep's overrides, is wrong. {cause}") from None
        # Its own folder first. A new run is split as the others were, or it could not be compared with them.
        folders = map(sweep.folder.folder_of, (run, *sweep.runs))
        bookkeeping = _bookkeeping(sweep, run, recipe) | kept_split(recipe, folders)
        written = files[run.model] | overrides | bookkeeping
        recipe_file = sweep.folder.planned_recipe_file(run)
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


def refuse_changed_runs(planned: Sequence[PlannedRun], processes: int = 1) -> None:
    """Work that is on disk counts only for the settings and data that made it. `processes` train each new run."""
    growing = {entry.run.model for entry in planned if not entry.folder.finished}
    conflicts = {}
    for entry in planned:
        if lines := _changes(entry, entry.batch(processes), entry.run.model in growing):
            conflicts[entry.run.name] = lines
    if conflicts:
        shown = ["\n    ".join([f"  {name}:", *lines]) for name, lines in conflicts.items()][:_MOST_CONFLICTS_SHOWN]
        shown += [f"  and {more} more"] if (more := len(conflicts) - len(shown)) else []
        way_out = "Undo the change, make it a variant, use another `output_dir`, or delete those runs' folders."
        if any(line.startswith(STEP_SIZE) for lines in conflicts.values() for line in lines):
            way_out += " Without `pairs_per_step`, the batch grows with the processes of `launch` and `slurm.gpus`."
        raise UserError(
            "\n".join(["These runs were trained with other settings or data:", *shown])
            + f"\nNothing was started or changed. {way_out}"
        )


def _changes(entry: PlannedRun, batch: int, gets_company: bool) -> list[str]:
    folder = entry.folder
    if not (folder.finished or (folder.identity_file.exists() and checkpoints_in(folder.path))):
        return []
    try:
        stored = Identity.read(folder.identity_file)
    except Damaged as fault:
        raise UserError(
            f"{fault} So this run cannot be checked. Restore the file, or delete the folder {folder.path} to have the "
            "run trained again."
        ) from None
    # A finished sweep can be reported on any machine, so there only the keys of the batch have to agree.
    counts = gets_company or stored.settings.get(STEP_SIZE) == batch
    return stored.diff(Identity.of(entry.recipe, entry.inputs, batch if counts else None))


def refuse_writing_over(sweep: Sweep, planned: Sequence[PlannedRun], read: Iterable[Path]) -> None:
    """No input may lie where the sweep writes, and a sweep.json there has to be this command's. Writes nothing."""
    folder, todo = sweep.folder, [entry for entry in planned if not entry.folder.finished]
    names = {name for entry in planned for name in (entry.recipe.model.model_name_or_path, *entry.recipe.data.names)}
    read = [*read, *sweep.recipes.values(), *(Path(name).expanduser() for name in names)]
    claim(folder.path, [folder.manifest_file.name], read, by=sweep.command, fix=_ELSEWHERE, dry_run=True)
    # Of these places, only that no input lies there. Who may write in them is for their own stages to ask.
    places = [folder.report_folder, *(path for entry in todo for path in (entry.folder.path, entry.recipe_file))]
    patterns = [glob.escape(str(path.relative_to(folder.path))) for path in places]
    apart = [path for path in read if not folder.path.is_relative_to(path.resolve())]
    claim(folder.path, patterns, apart, by=sweep.command, fix=_ELSEWHERE, named=True, dry_run=True)
    if folder.manifest_file.exists():
        folder.manifest()  # a damaged one is refused before anything starts


def write_plan(
    sweep: Sweep, planned: Sequence[PlannedRun], *, leave: Collection[str] = (), twins: Twins | None = None
) -> None:
    """Write sweep.json, and the recipe of each unfinished run but those named in `leave`, which others are using."""
    claim(sweep.folder.path, [sweep.folder.manifest_file.name], by=sweep.command, proof=["jobs"], fix=_ELSEWHERE)
    for entry in planned:
        if not entry.folder.finished and entry.run.name not in leave:
            write_recipe(entry.recipe_file, entry.written)

    first = planned[0].recipe
    tracked = [entry.recipe for entry in planned if "wandb" in entry.recipe.operation.report_to]
    settings: dict[str, Any] = {
        "suite": str(sweep.suite) if sweep.suite else None,
        "cache_dir": first.operation.cache_dir,
        "wandb_project": project_name(tracked[0].operation.wandb_project) if tracked else None,
    }
    settings |= {"grid": sweep.grid_values(), "twins": twins or {}, "about": sweep.about}
    if sweep.folder.manifest_file.exists():
        before, manifest = sweep.folder.runs(), sweep.folder.manifest()
        waiting = {name: twin for name, twin in manifest["twins"].items() if not _is_finished(sweep, name)}
        if before == sweep.runs and settings.items() <= (manifest | {"twins": waiting}).items():
            return  # its age tells whether the report is out of date
        if dropped := set(before) - set(sweep.runs):
            notice(
                f"{len(dropped)} earlier runs are no longer in the sweep file. They stay on disk and leave the report."
            )
    sweep.folder.record(sweep.name, sweep.runs, **settings)


def _is_finished(sweep: Sweep, name: str) -> bool:
    return RunFolder(sweep.folder.path / name).finished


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


def _as_plain_dpo(loss: LossKeys, variant_keys: Collection[str]) -> dict[str, Any]:
    """The keys that make the `dpo` arm DPO. What a variant sets is in the arm's name, as in `dpo+hinge`, and stays."""
    plain: dict[str, Any] = dict(_BLIND_TO_LABELS)
    if _CHOICE_OF_LOSS.isdisjoint(variant_keys):
        plain |= _PLAIN_SCORES
        if set(loss.loss_type) - {"sft"} != {"sigmoid"}:
            plain |= _with_sigmoid(loss) | {"label_smoothing": 0.0}
    return {key: value for key, value in plain.items() if key not in variant_keys and getattr(loss, key) != value}


def _with_sigmoid(loss: LossKeys) -> dict[str, Any]:
    """An `sft` term beside a preference loss is a regulariser, so the baseline keeps it, at the same strength."""
    total = sum(weight for _, weight in loss.weighted)
    sft = sum(weight for name, weight in loss.weighted if name == "sft")
    if 0 < sft < total:
        return {"loss_type": ["sigmoid", "sft"], "loss_weights": [total - sft, sft]}
    return {"loss_type": ["sigmoid"], "loss_weights": None}
