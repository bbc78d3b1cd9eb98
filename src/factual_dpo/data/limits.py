"""The largest row that any reader takes. Real rows are a thousand times smaller."""

from typing import Any

from factual_dpo.errors import UserError

MAX_ROW_CHARACTERS = 4_000_000
MAX_ROW_DEPTH = 32
MAX_COLUMNS = 1000


def too_large(where: str) -> UserError:
    return UserError(
        f"{where}: the row is larger than the limit of {MAX_ROW_CHARACTERS:,} characters. "
        "Shorten or remove it, or close the quote that was left open."
    )


def too_deep(where: str) -> UserError:
    return UserError(f"{where}: the row is nested deeper than the limit of {MAX_ROW_DEPTH} levels. Flatten it.")


def check_width(columns: int, where: str) -> None:
    if columns > MAX_COLUMNS:
        raise UserError(f"{where}: more than the limit of {MAX_COLUMNS:,} columns. Remove those that you do not need.")


def check_row(row: Any, where: str) -> None:
    size, level = 0, [row]
    for _ in range(MAX_ROW_DEPTH + 1):
        size += sum(len(value) if isinstance(value, str | bytes) else 1 for value in level)
        if size > MAX_ROW_CHARACTERS:
            raise too_large(where)
        nested = [value for value in level if isinstance(value, dict | list | tuple)]
        if not nested:
            return
        level = [item for value in nested for item in (value.values() if isinstance(value, dict) else value)]
    raise too_deep(where)
