"""The keys of a sweep file, and the messages for wrong ones."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from factual_dpo.errors import UserError, describe_invalid
from factual_dpo.options import Options

MAX_RUNS = 1000  # the longest array that Slurm takes by default

# Recipe keys that tell one run of a sweep from another, or would undo its bookkeeping.
_SWEEP_OWNED_KEYS = {
    "factuality_lambda": "list the values under `lambdas`",
    "label_flipping": "it is off in the `dpo` arm and on in the others",
    "seed": "list the values under `seeds`",
    "output_dir": "give it at the top of the sweep file",
    "overwrite_output_dir": "delete a run's folder to have it trained again",
    "dry_run": "pass --dry_run",
    "reference_only": "every sweep fills the reference cache first",
}
_SWEEP_OWNED_OPTIONS = {
    **dict.fromkeys(["--job-name", "--output", "--error", "--chdir", "--dependency", "--wrap"], "leave it out"),
    **dict.fromkeys(["--ntasks", "--ntasks-per-node"], "each node runs one launcher, so leave it out"),
    "--array": "use `array_limit` to limit how many tasks run at once",
    "--nodes": "use `nodes`",
    "--time": "use `time`",
    **dict.fromkeys(["--gpus", "--gpus-per-node"], "use `gpus`"),
}
_TIME = re.compile(r"(?:(\d+)-)?(\d+(?::\d+){0,2})")
_LITERAL_SECRET = re.compile(r"""\b(\w*(?:TOKEN|API_KEY|ACCESS_KEY|SECRET|PASSWORD))=["']?[^\s"'$`]""", re.IGNORECASE)


def _distinct(values: list[Any]) -> list[Any]:
    # Compared as they are spelled in folder names.
    spellings = Counter(f"{value + 0.0:g}" if isinstance(value, float) else str(value) for value in values)
    for spelling, count in spellings.items():
        if count > 1:
            raise ValueError(f"{spelling} is listed twice. List each value once.")
    return values


def _not_empty(values: list[Any]) -> list[Any]:
    if not values:
        raise ValueError("the list is empty. Give at least one value.")
    return values


def _one_line(text: str) -> str:
    if not text or not text.isprintable():
        raise ValueError("give one line of text, without control characters.")
    return text


def _no_secret(text: str) -> str:
    if found := _LITERAL_SECRET.search(text):
        raise ValueError(
            f"it sets {found[1]}, which would be written into the batch scripts. "
            "Export it before you submit: jobs inherit your environment."
        )
    return text


def _no_owned_keys(overrides: Mapping[str, Any]) -> Mapping[str, Any]:
    for key, advice in _SWEEP_OWNED_KEYS.items():
        if key in overrides:
            raise ValueError(f"the sweep sets `{key}` itself: {advice}.")
    return overrides


def _own_option(option: str) -> str:
    name = option.partition("=")[0]
    if not re.fullmatch(r"--[a-z][a-z-]*", name):
        raise ValueError("write an sbatch option in its long form, as `--mem=64G` or `--exclusive`.")
    if name in _SWEEP_OWNED_OPTIONS:
        raise ValueError(f"the sweep sets {name} itself: {_SWEEP_OWNED_OPTIONS[name]}.")
    return option


def _not_a_flag(value: object) -> object:
    if isinstance(value, bool):  # pydantic would read it as 0 or 1
        raise ValueError("give a number, not true or false.")
    return value


def _matching(pattern: str | re.Pattern[str], message: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(message)
        return text

    return AfterValidator(check)


Line = Annotated[str, AfterValidator(_one_line)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_not_a_flag)]
Lambda = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_not_a_flag)]
Lambdas = Annotated[list[Lambda], AfterValidator(_not_empty), AfterValidator(_distinct)]
Seed = Annotated[int, Field(ge=0, lt=2**32), BeforeValidator(_not_a_flag)]
Time = Annotated[Line, _matching(_TIME, 'write minutes, "hours:minutes:seconds" or "days-hours", as in "12:00:00".')]
_GPUS_ADVICE = "write the number of GPUs on each node, as `2`, or with their type, as `a100:2`."
Gpus = Annotated[Line, _matching(r"(?:[\w.-]+:)?\d+", _GPUS_ADVICE)]
_NAME_ADVICE = "a variant's name becomes part of a folder's. Use up to 64 letters, digits, `.`, `_` and `-`."
VariantName = Annotated[str, _matching(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}", _NAME_ADVICE)]


class SlurmSettings(Options):
    partition: Line | None = None
    account: Line | None = None
    time: Time | None = None
    gpus: Gpus | None = None  # on each node: "2", or "a100:2"
    nodes: Count = 1
    array_limit: Count | None = None
    shards: Count = 1  # tasks that write sampled and held-out answers side by side
    setup: list[Annotated[str, AfterValidator(_no_secret)]] = Field(default=[])
    options: list[Annotated[Line, AfterValidator(_own_option), AfterValidator(_no_secret)]] = Field(default=[])

    @field_validator("setup", mode="before")
    @classmethod
    def _block_is_one_entry(cls, setup: object) -> object:
        return [setup.rstrip()] if isinstance(setup, str) else setup

    @property
    def gpu_count(self) -> int | None:
        return None if self.gpus is None else int(self.gpus.rpartition(":")[2])

    @property
    def seconds(self) -> int | None:
        """The time limit, read as sbatch reads it."""
        if not (match := _TIME.fullmatch(self.time or "")):
            return None
        parts = [int(part) for part in match[2].split(":")]
        units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
        return int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))


class Variant(BaseModel):
    """Recipe keys to override, beside which it may name its own `lambdas`."""

    model_config = ConfigDict(extra="allow", frozen=True)
    lambdas: Lambdas | None = None

    @property
    def overrides(self) -> dict[str, Any]:
        return self.model_extra or {}


def _checked_variant(variant: Variant) -> Variant:
    if not _no_owned_keys(variant.overrides):
        raise ValueError("it overrides nothing. Give recipe keys, such as `learning_rate: 5e-6`.")
    if "model_name_or_path" in variant.overrides:
        raise ValueError("a variant is compared with its own model's other arms. List another model under `recipes`.")
    return variant


def _checked_grid(grid: dict[str, list[Any]]) -> dict[str, list[Any]]:
    if "model_name_or_path" in _no_owned_keys(grid):
        raise ValueError("arms are compared within one model. List another model under `recipes`.")
    return grid


def spelled(value: Any) -> str:
    """A value of the grid, as the names of runs have it."""
    if isinstance(value, list):
        return "-".join(map(spelled, value))
    return f"{value:.12g}" if isinstance(value, float) else value if isinstance(value, str) else json.dumps(value)


def _distinct_points(values: list[Any]) -> list[Any]:
    _distinct([spelled(value).lower() for value in values])
    return values


GridValues = Annotated[list[Any], AfterValidator(_not_empty), AfterValidator(_distinct_points)]


class SweepSettings(Options):
    recipes: Annotated[list[Line], AfterValidator(_not_empty)]
    lambdas: Lambdas
    seeds: Annotated[list[Seed], AfterValidator(_not_empty), AfterValidator(_distinct)]
    output_dir: Line
    overrides: Annotated[dict[str, Any], AfterValidator(_no_owned_keys)] = Field(default={})
    variants: dict[VariantName, Annotated[Variant, AfterValidator(_checked_variant)]] = Field(default={})
    grid: Annotated[dict[str, GridValues], AfterValidator(_checked_grid)] = Field(default={})
    suite: Line | None = None
    launch: Line | None = None
    slurm: SlurmSettings = SlurmSettings()


Settings = TypeVar("Settings", SweepSettings, SlurmSettings)


def parse_settings(kind: type[Settings], values: object, where: str) -> Settings:
    if isinstance(values, Mapping):  # a key with nothing after its colon is a key left out
        values = {key: value for key, value in values.items() if value is not None or key not in kind.model_fields}
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problems = [_explain(problem, kind) for problem in error.errors()[:20]]
        raise UserError("\n".join(f"{where}: {problem}" for problem in problems)) from None


def _explain(problem: Mapping[str, Any], kind: type[BaseModel]) -> str:
    known = list((SlurmSettings if len(problem["loc"]) > 1 else kind).model_fields)
    if problem["type"] != "extra_forbidden":
        return describe_invalid(problem if problem["loc"] else {**problem, "loc": ("slurm",)})
    home = "Other sbatch options go under `options`" if "options" in known else "Recipe keys go under `overrides`"
    return f"{describe_invalid(problem, known)} The keys are {', '.join(known)}. {home}."
