"""A command's flags, made from the record of its options, so that each default and each help text stands once."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, get_args

import typer
from pydantic.fields import FieldInfo

from factual_dpo.data.columns import parse_columns
from factual_dpo.errors import UserError
from factual_dpo.options import Options
from factual_dpo.verifiers.settings import CHOICES, VerifierSettings

Columns = Annotated[
    list[str] | None, typer.Option("--columns", help="Map a column name, as OURS=YOURS. May be repeated.")
]
_OF_THE_VERIFIER = "verifier_"
_VERIFIER_FLAGS = {
    "kind": "--verifier",
    "model": "--verifier_model",
    "base_url": "--verifier_url",
    "extra_body": "--verifier_extra_body",
    "use_gold": "--use_gold/--ignore_gold",
}


def with_flags(record: type[Options] = Options) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Show typer the record's fields and the verifier's, in place of the command's `**flags`."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        own = [each for each in inspect.signature(command).parameters.values() if each.kind != each.VAR_KEYWORD]
        fields = sorted(record.model_fields.items(), key=lambda item: not item[1].is_required())
        own += [_parameter(name, f"--{name}", field) for name, field in fields if name != "verifier"]
        for name in dict.fromkeys([*_VERIFIER_FLAGS, *VerifierSettings.model_fields]):
            flag, field = _VERIFIER_FLAGS.get(name, f"--{name}"), VerifierSettings.model_fields[name]
            own.append(_parameter(_OF_THE_VERIFIER + name, flag, field, panel="Verifier"))
        command.__signature__ = inspect.Signature(own)  # type: ignore[attr-defined]
        command.__annotations__ = {each.name: each.annotation for each in own}
        return command

    return decorate


def given_options(flags: Mapping[str, Any], *, needs_verifier: bool = True) -> dict[str, Any]:
    """Those that the user set, as a library function takes them."""
    given = {name: value for name, value in flags.items() if value is not None}
    options = {name: value for name, value in given.items() if not name.startswith(_OF_THE_VERIFIER)}
    verifier = {name.removeprefix(_OF_THE_VERIFIER): value for name, value in given.items() if name not in options}
    if "kind" not in verifier and (needs_verifier or verifier):
        raise UserError(f"Choose a verifier with --verifier: {CHOICES}.")
    if "columns" in options:
        options["columns"] = parse_columns(options["columns"])
    return options | ({"verifier": verifier} if verifier else {})


def as_arguments(options: Mapping[str, Any], names: Mapping[str, str] | None = None) -> Iterator[str]:
    """The way back, for a command that we print or submit."""
    for name, value in options.items():
        flag = (names or {}).get(name, f"--{name}")
        if name == "verifier":
            yield from as_arguments(value, _VERIFIER_FLAGS)
        elif name == "columns":
            yield from (f"{flag}={ours}={theirs}" for ours, theirs in value.items())
        else:
            yield flag.split("/")[not value] if isinstance(value, bool) else f"{flag}={value}"


def _parameter(name: str, flag: str, field: FieldInfo, panel: str | None = None) -> inspect.Parameter:
    """An unset flag is None, and the record then has the default."""
    kinds = [field.annotation] if isinstance(field.default, list) else [field.annotation, *get_args(field.annotation)]
    kind: Any = list[str] if name == "columns" else next((it for it in (bool, int, float, Path) if it in kinds), str)
    default = ",".join(map(str, field.default)) if isinstance(field.default, list) else field.default
    has_default = not field.is_required() and default not in (None, "auto") and default is not False
    text = f"{field.description} Default: {default}" if has_default else field.description
    annotation = Annotated[kind | None, typer.Option(flag, help=text, rich_help_panel=panel)]
    unset = inspect.Parameter.empty if field.is_required() and not panel else None
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=unset, annotation=annotation)
