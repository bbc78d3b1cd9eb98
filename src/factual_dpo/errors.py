"""Errors that a user can fix. The command line prints them without a traceback."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from importlib.util import find_spec
from typing import Any


class UserError(ValueError):
    """Bad input or a bad set-up. The message names the key, file or row, and the fix."""


class NewerFormatError(UserError):
    """A later release wrote the file. It is sound, so it must never be treated as damaged."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence, with its leading space, that offers the nearest known name; empty if none is near."""
    nearest = get_close_matches(name, list(known), n=1)
    return f" Did you mean `{nearest[0]}`?" if nearest else ""


def require_extra(module: str, extra: str) -> None:
    """Call before importing an optional dependency."""
    if find_spec(module) is None:
        raise UserError(
            f"This needs `{module}`, from the `{extra}` extra. In a clone of factual-dpo, run: pip install '.[{extra}]'"
        )


def refuse_faults(faults: Iterable[str]) -> None:
    """Raise them all at once, if there are any, so that each does not cost a start of its own."""
    if listed := list(dict.fromkeys(faults)):
        raise UserError("\n".join(listed))


def describe_invalid(problem: Mapping[str, Any], known: Iterable[str] = ()) -> str:
    """One of pydantic's findings in the file's own terms. It never repeats a value, which could be a secret."""
    path = problem["loc"]
    key = ".".join(part for part in path if isinstance(part, str) and part != "[key]")
    match problem["type"] if key else None:
        case "extra_forbidden":
            name = str(path[-1])
            return f"unknown key `{key}`.{did_you_mean(name, set(known) - {name})}"
        case "missing":
            return f"`{key}` is missing." + (f" Add it as a list, as in `{key}: [...]`." if key.endswith("s") else "")
        case "list_type":
            return f"`{key}` must be a list. Put it in square brackets."
        case "model_type" | "dict_type":
            return f"`{key}` must hold `key: value` lines."
    entry = f", entry {path[-1] + 1}" if path and isinstance(path[-1], int) else ""
    return (f"`{key}`{entry}: " if key else "") + problem["msg"].removeprefix("Value error, ").rstrip(".") + "."
