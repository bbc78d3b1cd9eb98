"""What `eval` was pointed at (a sweep, a run, a checkpoint or a model), as models to measure and result folders."""

from dataclasses import dataclass
from pathlib import Path

from factual_dpo.console import notice
from factual_dpo.errors import UserError
from factual_dpo.evaluation.stored_runs import StoredRuns, refuse_edited_losses, run_of, token_keys
from factual_dpo.models.files import is_adapter, locate
from factual_dpo.models.ref import ModelRef
from factual_dpo.recipes.recipe import Recipe, TokenKeys
from factual_dpo.runs.folders import RunFolder, SweepFolder, SweepRun
from factual_dpo.runs.twins import copy_twins


@dataclass(frozen=True, eq=False)
class Policy:
    """A model to measure."""

    name: str
    weights: ModelRef
    folder: Path
    recipe: Recipe | None = None  # a base model has its first run's; a plain model has none

    @property
    def tokens(self) -> TokenKeys:
        return token_keys(self.recipe, Path(self.weights.name))


@dataclass(frozen=True)
class Target:
    # A family is a base model and then its runs, measured on the same items; or one plain model.
    families: list[list[Policy]]
    folder: Path  # all results lie under it
    suite: str | None = None  # a sweep's own
    cache_dir: str | None = None
    is_plain_model: bool = False


def find_target(target: str | Path, output_dir: str | Path | None) -> Target:
    path = Path(target).expanduser()
    output = Path(output_dir).expanduser() if output_dir else None
    if SweepFolder(path).manifest_file.exists():
        sweep = SweepFolder(path)
        copy_twins(sweep)  # on Slurm, nothing else runs between the training and this
        return _sweep_target(sweep, sweep.runs(), SweepFolder(output or path))
    if run := run_of(path):
        return _run_target(run, path, output)
    if path.exists() and not ((path / "config.json").is_file() or is_adapter(path)):
        raise UserError(
            f"{path} is not a sweep, a run or a model: it has no sweep.json, recipe.yaml, config.json or "
            "adapter_config.json."
        )
    if is_adapter(path):
        locate(path)  # its faults come before any download
    name = path.resolve().name
    weights = ModelRef.of(str(path if path.exists() else target))
    model = Policy(name, weights, output or Path("runs", "eval", name))
    return Target([[model]], model.folder, is_plain_model=True)


def eval_folder_of(run: RunFolder, weights: Path) -> Path:
    """A checkpoint's results lie outside it, since it is deleted when later ones come."""
    return run.eval_folder if weights == run.path else run.eval_folder / weights.resolve().name


def _run_target(run: RunFolder, path: Path, output: Path | None) -> Target:
    """`path` is the run's folder, or one of its checkpoints."""
    recipe = StoredRuns().recipe(run, finished=path == run.path)
    weights = recipe.model.ref(path)
    sweep = SweepFolder(path.resolve().parent.parent.parent)
    if output is None and path == run.path and sweep.manifest_file.exists():
        # The report reads this folder, so it must hold what the sweep's own evaluation would put there.
        for planned in sweep.runs():
            if sweep.folder_of(planned).path == run.path.resolve():
                return _sweep_target(sweep, [planned], sweep)
    folder = output or eval_folder_of(run, path)
    base = Policy("base", weights.base, folder / "base", recipe)
    trained = Policy(path.resolve().name, weights, folder, recipe)
    return Target([[base, trained]], folder, cache_dir=recipe.operation.cache_dir)


def _sweep_target(sweep: SweepFolder, wanted: list[SweepRun], results: SweepFolder) -> Target:
    planned = sweep.runs()
    runs = [run for run in planned if sweep.folder_of(run).finished]
    if skipped := [run.name for run in wanted if run not in runs]:
        notice(f"Skipping {len(skipped)} unfinished runs, such as {skipped[0]}.")
    if not runs:
        raise UserError(f"No run in {sweep.path} has finished. See `factual-dpo status`.")
    runs.sort(key=lambda run: (run.variant != planned[0].variant, run.arm != "dpo"))  # the first sets the items
    families, stored = [], StoredRuns()
    for model in dict.fromkeys(run.model for run in runs if run in wanted):
        own = [run for run in runs if run.model == model]
        policies: dict[SweepRun, Policy] = {}
        for run in own:
            recipe = stored.recipe(sweep.folder_of(run))
            weights = recipe.model.ref(sweep.folder_of(run).path)
            folder = results.folder_of(run).eval_folder
            policies[run] = Policy(run.name, weights, folder, recipe)
        refuse_edited_losses([sweep.folder_of(run) for run in own])
        first = policies[own[0]]
        base = Policy(f"{model}/base", first.weights.base, results.base_eval_folder(model), first.recipe)
        families.append([base, *(policies[run] for run in own if run in wanted)])
    manifest = sweep.manifest()
    suite, cache_dir = stored.moved_along(manifest.get("suite")), stored.cache_dir(manifest.get("cache_dir"))
    return Target(families, results.path, suite, cache_dir)
