"""A sweep file, expanded to its runs: models × points of the grid × arms × seeds."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from factual_dpo.bundled import bundled
from factual_dpo.data.yaml_files import read_yaml
from factual_dpo.errors import UserError
from factual_dpo.runs.folders import JOBS_FOLDER, SweepFolder, SweepRun, arm_name
from factual_dpo.store import content_key
from factual_dpo.sweep.devices import Launch
from factual_dpo.sweep.settings import MAX_RUNS, SweepSettings, parse_settings, spelled

_LONGEST_POINT = 80  # characters in its name


@dataclass(frozen=True)
class Sweep:
    settings: SweepSettings
    folder: SweepFolder
    recipes: dict[str, Path]  # by the name of the model's folder
    runs: list[SweepRun]
    suite: Path | None
    launch: Path | None
    variants: dict[str, dict[str, Any]]  # the recipe keys of each; a point of the grid is one too
    keys_of_run: dict[SweepRun, dict[str, Any]] = field(default_factory=dict)  # what no sweep file can say
    about: dict[str, str] = field(default_factory=dict)  # how its data was made, in words for the report
    command: str = "sweep"  # whose folder it is

    @property
    def name(self) -> str:
        return self.folder.path.name

    @cached_property
    def launch_config(self) -> Launch | None:
        return Launch.read(self.launch) if self.launch else None

    def variant_keys(self, run: SweepRun) -> dict[str, Any]:
        return self.variants[run.variant] if run.variant else {}

    def grid_values(self) -> dict[str, dict[str, Any]]:
        """By variant."""
        grid = self.settings.grid
        return {name: {key: keys[key] for key in grid} for name, keys in self.variants.items()} if grid else {}

    def overrides_for(self, run: SweepRun) -> dict[str, Any]:
        """What makes this run of its model's recipe."""
        return {
            **self.settings.overrides,
            **self.variant_keys(run),
            **self.keys_of_run.get(run, {}),
            "factuality_lambda": run.factuality_lambda,
            "label_flipping": run.arm != "dpo",
            "seed": run.seed,
            "output_dir": str(self.folder.folder_of(run).path),
            "overwrite_output_dir": False,
        }


def read_sweep(path: str | Path, dataset_name: str | Path | None = None) -> Sweep:
    file = find_file(str(path), Path(), "the sweep file")
    values = read_yaml(file)
    if dataset_name and isinstance(overrides := values.get("overrides") or {}, Mapping):  # else it is refused below
        values["overrides"] = {**overrides, "dataset_name": str(dataset_name)}
    return plan_sweep(values, beside=file.parent, where=str(path))


def plan_sweep(values: Mapping[str, Any], *, beside: Path = Path(), where: str = "the sweep") -> Sweep:
    """The sweep that a file of these values, lying in the folder `beside`, describes."""
    settings = parse_settings(SweepSettings, values, where)
    own_arms = list(_arms(settings))
    count = len(settings.recipes) * math.prod(map(len, settings.grid.values())) * len(own_arms) * len(settings.seeds)
    if count > MAX_RUNS:
        raise UserError(f"{where} makes {count:,} runs, and the limit is {MAX_RUNS:,}. Split it into several sweeps.")

    arms, variants = [], {}
    for point, values_at_point in _points(settings, where).items():
        for arm, factuality_lambda, own in own_arms:
            if name := ".".join(filter(None, [point, own])):
                variants[name] = values_at_point | (settings.variants[own].overrides if own else {})
            arms.append((arm, factuality_lambda, name or None))

    def find(key: str, name: str) -> Path:
        return find_file(name, beside, f"{where}: `{key}`")

    recipes = _name_models([find("recipes", name) for name in settings.recipes], settings.overrides, where)
    # Seed by seed, so that a sweep that is under way already has whole curves.
    runs = [
        SweepRun(model, arm, factuality_lambda, seed, variant)
        for model in recipes
        for seed in settings.seeds
        for arm, factuality_lambda, variant in arms
    ]
    return Sweep(
        settings=settings,
        folder=SweepFolder(Path(settings.output_dir).expanduser().resolve()),
        recipes=recipes,
        runs=runs,
        variants=variants,
        suite=find("suite", settings.suite) if settings.suite else None,
        launch=find("launch", settings.launch) if settings.launch else None,
    )


def _arms(settings: SweepSettings) -> Iterator[tuple[str, float, str | None]]:
    def flipped(lambdas: list[float]) -> list[tuple[str, float]]:
        return [(arm_name(value, True), value) for value in sorted(map(abs, lambdas))]  # abs: -0.0 is lambda-0

    everything = [("dpo", 0.0), *flipped(list({0.0, *settings.lambdas}))]
    yield from ((arm, value, None) for arm, value in everything)
    for name, variant in settings.variants.items():
        yield from ((arm, value, name) for arm, value in (flipped(variant.lambdas) if variant.lambdas else everything))


def _points(settings: SweepSettings, where: str) -> dict[str, dict[str, Any]]:
    """By name. Without a grid there is one, with no name and no keys."""
    others = {f"the variant `{name}`": variant.overrides for name, variant in settings.variants.items()}
    for name, own in ({"`overrides`": settings.overrides} | others).items():
        if both := [key for key in settings.grid if key in own]:
            raise UserError(f"{where}: `grid` and {name} both set `{both[0]}`. Leave it out of one.")
    points = {}
    for values in itertools.product(*settings.grid.values()):
        point = dict(zip(settings.grid, values, strict=True))
        name = ".".join(f"{key}-{spelled(value)}" for key, value in point.items())
        is_plain = name == "" or (name == _folder_name(name) and len(name) <= _LONGEST_POINT)
        points[name if is_plain else f"{_folder_name(name)[:_LONGEST_POINT]}-{content_key(point)[:6]}"] = point
    return points


def find_file(name: str, beside: Path, what: str) -> Path:
    path = Path(name).expanduser()
    for candidate in (path, beside / path, bundled(str(path))):
        if candidate.is_file():
            return candidate.resolve()
    places = "" if path.is_absolute() else " in the working folder, beside the sweep file or among the shipped files"
    raise UserError(f"{what}: there is no file {name}{places}.")


def _name_models(recipes: list[Path], overrides: Mapping[str, Any], where: str) -> dict[str, Path]:
    """Each recipe's folder is named after its model; a later recipe of the same model adds its own name."""
    named: dict[str, Path] = {}
    for recipe in recipes:
        if recipe in named.values():
            raise UserError(f"{where}: `recipes` lists {recipe} twice. List it once.")
        source = (read_yaml(recipe) | dict(overrides)).get("model_name_or_path")
        if not source:
            raise UserError(f"{recipe} has no `model_name_or_path`. Add the model's Hub id or folder.")
        model = Path(str(source)).name
        candidates = map(_folder_name, [model, f"{model}-{recipe.parent.name}", f"{model}-{recipe.stem}"])
        taken = {name.lower() for name in (*named, JOBS_FOLDER, "report", "sweep.json")}
        free = [name for name in candidates if name.lower() not in taken]
        if not free:
            raise UserError(f"{where}: too many recipes named {recipe.name} train {model}. Rename {recipe}.")
        named[free[0]] = recipe
    return named


def _folder_name(text: str) -> str:
    return re.sub(r"[^\w.-]+", "-", text, flags=re.ASCII).strip(".-")[:100] or "model"
