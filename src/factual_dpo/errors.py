"""Errors that a user can fix. The command line prints them without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec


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
