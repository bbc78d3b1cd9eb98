"""What `eval` was pointed at (a sweep, a run or a model), as the models to measure and their result folders."""

from dataclasses import dataclass
from pathlib import Path

from factual_dpo.console import notice
from factual_dpo.errors import UserError
from factual_dpo.evaluation.weights import Weights, is_adapter
from factual_dpo.recipes.inputs import Inputs
from factual_dpo.recipes.recipe import Recipe, TokenKeys
from factual_dpo.runs.folders import RunFolder, SweepFolder, SweepRun
from factual_dpo.storage import read_json

_INPUTS = {"data": "dataset_name", "model_files": "model_name_or_path"}


@dataclass(frozen=True, eq=False)
class Subject:
    name: str
    weights: Weights
    folder: Path
    recipe: Recipe | None = None  # a base model has its first run's; a plain model has none
    baseline: "Subject | None" = None  # whose answers its helpfulness is judged against
    is_baseline: bool = False

    @property
    def tokens(self) -> TokenKeys:
        return self.recipe.tokens if self.recipe else TokenKeys(max_length=None, chat_template_kwargs=None)


@dataclass(frozen=True)
class Target:
    # A family is a base model and then its runs, measured on the same items; or one plain model.
    families: list[list[Subject]]
    folder: Path  # all results lie under it
    suite: str | None = None
    cache_dir: str | None = None
    is_plain_model: bool = False


def find_target(target: str | Path, output_dir: str | Path | None) -> Target:
    path = Path(target).expanduser()
    output = Path(output_dir).expanduser() if output_dir else None
    if SweepFolder(path).manifest_file.exists():
        sweep = SweepFolder(path)
        return _sweep_target(sweep, sweep.runs(), SweepFolder(output or path))
    if RunFolder(path).recipe_file.exists():
        return _run_target(RunFolder(path), output)
    if path.exists() and not ((path / "config.json").is_file() or is_adapter(path)):
        raise UserError(f"{path} is not a sweep, a run or a model: it has no sweep.json, recipe.yaml or config.json.")
    name = path.resolve().name
    model = Subject(name, Weights(str(path if path.exists() else target)), output or Path("runs", "eval", name))
    return Target([[model]], model.folder, is_plain_model=True)


def finished_run(run: RunFolder) -> tuple[Recipe, Weights]:
    from factual_dpo.recipes.reading import stored_recipe

    if not run.finished:
        raise UserError(f"The run in {run.path} has not finished. Start its training command again, and it resumes.")
    recipe = stored_recipe(run.recipe_file)
    return recipe, Weights.of_run(recipe, run.path)


def refuse_changed_inputs(recipe: Recipe, inputs: Inputs, weights: Weights) -> None:
    """Other data splits differently, so training pairs could pass for held-out ones; other weights void an adapter."""
    from factual_dpo.runs.identity import run_identity

    if weights.trained and (file := RunFolder(weights.trained).identity_file).exists():
        before, now = read_json(file)["content"], run_identity(recipe, inputs)["content"]
        for name, key in _INPUTS.items():
            if before[name] != now[name]:
                raise UserError(
                    f"`{key}` ({recipe.flat()[key]}) has changed since {weights.trained} was trained. "
                    "Put it back as it was, or train again."
                )


def _run_target(run: RunFolder, output: Path | None) -> Target:
    recipe, weights = finished_run(run)
    sweep = SweepFolder(run.path.resolve().parent.parent.parent)
    if output is None and sweep.manifest_file.exists():
        # The report reads this folder, so it must hold what the sweep's own evaluation would put there.
        for planned in sweep.runs():
            if sweep.folder_of(planned).path == run.path.resolve():
                return _sweep_target(sweep, {planned, _baseline_of(planned)}, sweep)
    folder = output or run.eval_folder
    base = Subject("base", weights.base, folder / "base", recipe, is_baseline=True)
    trained = Subject(run.path.resolve().name, weights, folder, recipe, baseline=base)
    return Target([[base, trained]], folder, cache_dir=recipe.operation.cache_dir)


def _sweep_target(sweep: SweepFolder, wanted: list[SweepRun] | set[SweepRun], results: SweepFolder) -> Target:
    runs = [run for run in sweep.runs() if sweep.folder_of(run).finished]
    if skipped := [run.name for run in wanted if run not in runs]:
        notice(f"Skipping {len(skipped)} unfinished runs, such as {skipped[0]}.")
    if not runs:
        raise UserError(f"No run in {sweep.path} has finished. See `factual-dpo status`.")
    runs.sort(key=lambda run: (run.variant is not None, run.arm != "dpo"))  # baselines first: the others refer to them
    families = []
    for model in dict.fromkeys(run.model for run in runs if run in wanted):
        own = [run for run in runs if run.model == model]
        subjects: dict[SweepRun, Subject] = {}
        for run in own:
            recipe, weights = finished_run(sweep.folder_of(run))
            baseline = _baseline_of(run)
            folder = results.folder_of(run).eval_folder
            subjects[run] = Subject(run.name, weights, folder, recipe, subjects.get(baseline), run == baseline)
        first = subjects[own[0]]
        rival = first if first.is_baseline else None
        base = Subject(f"{model}/base", first.weights.base, results.base_eval_folder(model), first.recipe, rival)
        families.append([base, *(subjects[run] for run in own if run in wanted or subjects[run] is rival)])
    manifest = sweep.manifest()
    return Target(families, results.path, manifest.get("suite"), manifest.get("cache_dir"))


def _baseline_of(run: SweepRun) -> SweepRun:
    return SweepRun(run.model, "dpo", 0.0, run.seed)
