"""A recipe is flat YAML in TRL's key names and ours. Every key is also a flag, and a flag wins."""

import argparse
import dataclasses
import functools
import inspect
import json
from collections import ChainMap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any, NoReturn

import yaml
from pydantic import ConfigDict, TypeAdapter, ValidationError
from trl import ModelConfig, TrlParser, get_peft_config

from factual_dpo.data.yaml_files import read_yaml
from factual_dpo.errors import UserError, did_you_mean
from factual_dpo.storage import FORMAT_VERSION, check_format_version, write_text
from factual_dpo.training.config import FactualDPOConfig, check_values, option
from factual_dpo.training.recipe_checks import OTHER_KEYS, check_recipe

Recipe = dict[str, Any]


@dataclass
class RunArguments:
    dataset_name: str | None = option(None, "A Hub id, a file, a folder of split files, or `demo`.")
    dataset_config: str | None = option(None, "The configuration of a Hub data set.")
    dataset_train_split: str = option("train", "The split to train on.")
    dataset_columns: dict[str, str] | str | None = option(None, 'Our column names to yours: {"chosen": "good"}.')
    apply_chat_template: bool = option(True, "False keeps plain strings raw, for base models and formatted text.")
    split_seed: int = option(0, "Decides which prompts are held out. `seed` does not touch it.")
    validation_size: float = option(0.05, "Share or number of prompts held out, if the data has no validation split.")
    test_size: float = option(0.05, "The same for test.")
    max_train_pairs: int | None = option(None, "Train on the first so many pairs only.")
    overwrite_output_dir: bool = option(False, "Discard the run in `output_dir` and start again.")
    wandb_project: str | None = option(None, "Unset: $WANDB_PROJECT, or factual-dpo.")
    wandb_group: str | None = option(None, "The W&B group.")
    wandb_config: dict[str, Any] | str | None = option(None, "Added to the W&B run's config.")
    dry_run: bool = option(False, "Check the recipe and the data, and estimate memory, without loading weights.")
    reference_only: bool = option(False, "Fill the caches of tokens and reference log-probs, and do not train.")


_SECTIONS = (RunArguments, ModelConfig, FactualDPOConfig)
FIELDS = {field.name: field for section in _SECTIONS for field in dataclasses.fields(section) if field.init}
_ONE_OFF_KEYS = ("overwrite_output_dir", "dry_run", "reference_only", "resume_from_checkpoint", "local_rank")


class _FlagParser(TrlParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}.")


def parse_flags(flags: Sequence[str]) -> tuple[Path | None, dict[str, Any]]:
    """The recipe's path, and the keys that the command line sets."""
    parser = _FlagParser(_SECTIONS, prog="factual-dpo train", usage="%(prog)s --config RECIPE [--key value ...]")
    parser.allow_abbrev = False
    parser.add_argument("--config", type=Path, help="The recipe.")
    for action in parser._actions:
        action.default = argparse.SUPPRESS
    given, unknown = parser.parse_known_args(flags)
    if unknown:
        if not unknown[0].startswith("--"):
            raise UserError(f"`{unknown[0]}` belongs to no flag. Give the recipe as `--config RECIPE`.")
        raise _unknown_key(unknown[0].removeprefix("--").partition("=")[0].replace("-", "_"), "The command line")
    values = vars(given)
    return values.pop("config", None), values


def read_recipe(path: str | Path | None, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Every key, typed and checked. It loads no weights and needs no GPU."""
    recipe = {key: _default(field) for key, field in FIELDS.items()}
    sources = {str(path): read_yaml(path)} if path else {}
    for where, values in (sources | {"The overrides": dict(overrides or {})}).items():
        check_format_version(values, where)
        recipe |= {key: _typed(key, value, where) for key, value in values.items() if key != "format_version"}
    reporters = recipe["report_to"] or []
    recipe["report_to"] = [
        name for name in ([reporters] if isinstance(reporters, str) else reporters) if name != "none"
    ]
    check_recipe(recipe)
    check_values(argparse.Namespace(**recipe))
    return recipe


def write_recipe(path: Path, values: Mapping[str, Any]) -> None:
    kept = {key: value for key, value in values.items() if key not in (*_ONE_OFF_KEYS, *OTHER_KEYS)}
    write_text(path, yaml.safe_dump({"format_version": FORMAT_VERSION, **kept}, sort_keys=False, allow_unicode=True))


def section_of(recipe: Mapping[str, Any], section: type, **changes: Any) -> Any:
    """The recipe's `ModelConfig` or `FactualDPOConfig`. The latter starts the process group, and needs the devices."""
    values = {field.name: recipe[field.name] for field in dataclasses.fields(section) if field.init} | changes
    try:
        return section(**json.loads(json.dumps(values)))  # a deep copy: they edit their dicts in place
    except (ValueError, TypeError) as error:
        raise UserError(str(error)) from None


def peft_config_of(recipe: Mapping[str, Any]) -> Any:
    return get_peft_config(section_of(recipe, ModelConfig))


def _default(field: dataclasses.Field[Any]) -> Any:
    value = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    return value.value if isinstance(value, Enum) else value


def _unknown_key(key: str, where: str) -> UserError:
    if key in OTHER_KEYS:
        return UserError(f"{where}: `{key}` is not a key here. {OTHER_KEYS[key]}")
    return UserError(f"{where}: unknown key `{key}`.{did_you_mean(key, FIELDS)}")


@functools.cache
def _adapter(key: str) -> TypeAdapter[Any]:
    # From the class: the flag parser narrows `field.type` in place.
    declared = ChainMap(*(inspect.get_annotations(kind) for section in _SECTIONS for kind in section.__mro__))
    annotation = Any if key == "parallelism_config" else declared[key]
    return TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True))


def _typed(key: str, value: Any, where: str) -> Any:
    if key not in FIELDS or (key in OTHER_KEYS and value is not None):
        raise _unknown_key(key, where)
    default = _default(FIELDS[key])
    if isinstance(value, Path):
        value = str(value)
    elif value is False and key.endswith("_strategy"):
        value = "no"  # YAML reads a bare `no` as false
    elif isinstance(value, str) and (
        isinstance(default, list) or key in ("lora_target_modules", "lora_modules_to_save")
    ):
        value = [value]
    elif isinstance(value, str) and value.startswith("{"):
        with suppress(ValueError):
            value = json.loads(value)
    if value is None and default is None:
        return None
    try:
        typed = _adapter(key).validate_python(value)
    except ValidationError as error:
        raise UserError(f"{where}: `{key}` cannot be {value!r}. {error.errors()[0]['msg']}.") from None
    if isinstance(value, bool) and not isinstance(typed, bool):
        raise UserError(f"{where}: `{key}` cannot be {str(value).lower()}; it is not a switch.")
    choices = FIELDS[key].metadata.get("choices")
    if choices and typed not in choices:
        raise UserError(f"{where}: `{key}` cannot be {value!r}. Choose from {', '.join(map(str, choices))}.")
    return typed.value if isinstance(typed, Enum) else typed
