"""A recipe from its YAML file and the command line. Every key is also a flag, and a flag wins."""

import argparse
import dataclasses
import functools
import inspect
import json
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import Any, NoReturn

from pydantic import ConfigDict, TypeAdapter, ValidationError
from transformers import IntervalStrategy, SchedulerType
from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK
from transformers.trainer_utils import SaveStrategy
from transformers.training_args import OptimizerNames
from trl import ModelConfig, TrlParser, get_peft_config

from factual_dpo.console import notice_once
from factual_dpo.data.yaml_files import read_yaml
from factual_dpo.errors import UserError, describe_invalid, did_you_mean, refuse_faults
from factual_dpo.recipes.checks import recipe_faults, value_faults
from factual_dpo.recipes.recipe import OWN_KEYS, Recipe, option
from factual_dpo.recipes.trainer_config import TRL_DEFAULTS, FactualDPOConfig
from factual_dpo.recipes.unsupported import FOREIGN_KEYS, RENAMED_KEYS
from factual_dpo.storage import check_format_version, in_current_format

# TRL's parser knows no mappings, and takes several words only for a list.
_AS_FLAGS = {"dataset_name": list[str] | None, "dataset_columns": str | None, "wandb_config": str | None}
_OwnFlags = dataclasses.make_dataclass(
    "_OwnFlags",
    [(key, _AS_FLAGS.get(key, own.type), option(own.default, own.metadata["help"])) for key, own in OWN_KEYS.items()],
)
_DECLARATIONS = (_OwnFlags, ModelConfig, FactualDPOConfig)
FIELDS = {
    field.name: field
    for kind in _DECLARATIONS
    for field in dataclasses.fields(kind)
    if field.init and field.name not in FOREIGN_KEYS
}
_CHOICES: dict[str, Any] = {
    "lr_scheduler_type": SchedulerType,
    "optim": OptimizerNames,
    "eval_strategy": IntervalStrategy,
    "logging_strategy": IntervalStrategy,
    "save_strategy": SaveStrategy,
    "report_to": INTEGRATION_TO_CALLBACK,
}
_MAPPINGS = ("dataset_columns", "wandb_config", "chat_template_kwargs", "model_init_kwargs")
_MODULE_LISTS = ("lora_target_modules", "lora_modules_to_save")


class _FlagParser(TrlParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}.")


def parse_flags(flags: Sequence[str]) -> tuple[Path | None, dict[str, Any]]:
    """The recipe's path, and the keys that the command line sets."""
    parser = _FlagParser(_DECLARATIONS, prog="factual-dpo train", usage="%(prog)s --config RECIPE [--key value ...]")
    parser.allow_abbrev = False
    parser.add_argument("--config", type=Path, help="The recipe.")
    for old in RENAMED_KEYS:
        parser.add_argument(f"--{old}", help=argparse.SUPPRESS)
    for action in parser._actions:
        action.default = argparse.SUPPRESS
    given, unknown = parser.parse_known_args(flags)
    if unknown and not unknown[0].startswith("--"):
        raise UserError(f"`{unknown[0]}` belongs to no flag. Give the recipe as `--config RECIPE`.")
    names = [word[2:].partition("=")[0].replace("-", "_") for word in unknown if word.startswith("--")]
    refuse_faults(f"The command line: {_unknown_key(name)}" for name in names)
    values = vars(given)
    return values.pop("config", None), values


def read_recipe(path: str | Path | None, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Every key, typed and checked, with all faults in one error. It loads no weights and needs no GPU."""
    values = default_values()
    faults, renames = [], []
    sources = {str(path): read_yaml(path)} if path else {}
    for where, given in (sources | {"The overrides": dict(overrides or {})}).items():
        check_format_version(given, where)
        for name, value in given.items():
            key = RENAMED_KEYS.get(name, name)
            if key != name and key in given:
                faults.append(f"{where}: `{name}` is an old name of `{key}`, and both are set. Remove `{name}`.")
            elif key != "format_version" and not (key in FOREIGN_KEYS and value is None):
                renames += [f"{where}: `{name}` is read as `{key}`, its new name."] if key != name else []
                try:
                    values[key] = _typed(key, value)
                except UserError as fault:
                    faults.append(f"{where}: {fault}")
    recipe = _tidied(values)
    faults += [*recipe_faults(recipe), *_choice_faults(recipe.flat()), *value_faults(recipe.flat(), TRL_DEFAULTS)]
    refuse_faults(faults + renames if faults else [])
    for rename in renames:
        notice_once(rename)
    return recipe


def stored_recipe(path: Path) -> Recipe:
    """A run's own copy. It is not checked again, since the checks would import a loss that it names."""
    stored = in_current_format(read_yaml(path), path)
    stored = {"split_by_question": False} | stored  # as every run was before that key
    return _tidied(default_values() | {key: value for key, value in stored.items() if key in FIELDS})


def default_values() -> dict[str, Any]:
    return {key: _default(field) for key, field in FIELDS.items()}


def library_config(recipe: Recipe, kind: type, **changes: Any) -> Any:
    """The recipe's `ModelConfig` or `FactualDPOConfig`. The latter starts the process group, and needs the devices."""
    names = {field.name for field in dataclasses.fields(kind)}
    values = {key: value for key, value in recipe.flat().items() if key in names} | changes
    try:
        return kind(**json.loads(json.dumps(values)))  # a deep copy: they edit their dicts in place
    except (ValueError, TypeError) as error:
        raise UserError(str(error)) from None


def peft_config_of(recipe: Recipe) -> Any:
    # TRL would turn the dropout off, and PEFT refuses any on a mixture's experts.
    unused = {"lora_dropout": 0.0} if recipe.flat()["disable_dropout"] else {}
    return get_peft_config(library_config(recipe, ModelConfig, **unused))


def _tidied(values: dict[str, Any]) -> Recipe:
    reporters, names = values["report_to"] or [], values["dataset_name"]
    reporters = [name for name in ([reporters] if isinstance(reporters, str) else reporters) if name != "none"]
    only_one = isinstance(names, list) and len(names) == 1
    return Recipe.of(values | {"report_to": reporters, "dataset_name": names[0] if only_one else names})


def _default(field: dataclasses.Field[Any]) -> Any:
    value = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    return value.value if isinstance(value, Enum) else value


def _unknown_key(key: str) -> str:
    if key in FOREIGN_KEYS:
        return f"`{key}` is not a key here. {FOREIGN_KEYS[key]}"
    return f"unknown key `{key}`.{did_you_mean(key, FIELDS)}"


def _choice_faults(values: Mapping[str, Any]) -> Iterator[str]:
    for key, choices in _CHOICES.items():
        known = [getattr(choice, "value", choice) for choice in choices]
        for name in values[key] if isinstance(values[key], list) else [values[key]]:
            if name not in known:
                yield f"`{key}` cannot be `{name}`." + (
                    did_you_mean(name, known) or f" Choose from {', '.join(known)}."
                )


@functools.cache
def _adapter(key: str) -> TypeAdapter[Any]:
    # From the class: the flag parser narrows `field.type` in place.
    declared = ChainMap(*(inspect.get_annotations(kind) for each in _DECLARATIONS for kind in each.__mro__))
    annotation: Any = OWN_KEYS[key].type if key in OWN_KEYS else Any if key == "parallelism_config" else declared[key]
    return TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True))


def _typed(key: str, value: Any) -> Any:
    if key not in FIELDS:
        raise UserError(_unknown_key(key))
    default = _default(FIELDS[key])
    if isinstance(value, Path):
        value = str(value)
    elif isinstance(value, list | tuple):
        value = [str(item) if isinstance(item, Path) else item for item in value]
    elif value is False and key.endswith("_strategy"):
        value = "no"  # YAML reads a bare `no` as false
    elif isinstance(value, str) and (isinstance(default, list) or key in _MODULE_LISTS):
        value = [value]
    elif isinstance(value, str) and value.startswith("{"):
        with suppress(ValueError):
            value = json.loads(value)
    elif key == "loss_weights" and type(value) in (int, float):
        value = [value]
    if value is None and default is None:
        return None
    if isinstance(value, str) and key in _MAPPINGS:
        raise UserError(f'`{key}` must be a mapping; on the command line, JSON such as \'{{"name": "value"}}\'.')
    try:
        typed = _adapter(key).validate_python(value)
    except ValidationError as error:
        raise UserError(f"`{key}` cannot be {value!r}. {describe_invalid(error.errors()[0] | {'loc': ()})}") from None
    if isinstance(value, bool) and not isinstance(typed, bool):
        raise UserError(f"`{key}` cannot be {str(value).lower()}; it is not a switch.")
    choices = FIELDS[key].metadata.get("choices")
    if choices and typed not in choices:
        raise UserError(f"`{key}` cannot be {value!r}. Choose from {', '.join(map(str, choices))}.")
    return typed.value if isinstance(typed, Enum) else typed
