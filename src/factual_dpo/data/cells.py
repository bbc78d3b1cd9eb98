"""One value of a user's row, as the type that we need, however it was saved."""

import math
from typing import Any

from factual_dpo.errors import UserError

_TRUTH = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


def shown(value: Any) -> str:
    """A value, short enough for a message."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def is_blank(value: Any) -> bool:
    """Whether a number is missing: JSON writes null, a spreadsheet an empty cell, pandas NaN."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_number(value: Any) -> float:
    """The value as a number, or NaN if it is none. Ours lie in [0, 1], so a comma can only be a decimal comma."""
    if isinstance(value, str):
        word = value.strip().lower()
        value = _TRUTH.get(word, word.replace(",", "."))
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def as_label(value: Any, column: str, where: str) -> float | None:
    if is_blank(value):
        return None
    number = as_number(value)
    if not 0 <= number <= 1:
        raise UserError(
            f"{where}: `{column}` is {shown(value)}. A label is 0 (factual), 1 (hallucinated) or a number between."
        )
    return number


def as_labels(h_w: Any, h_l: Any, where: str) -> tuple[float, float] | None:
    """Both labels of a pair, or None if it has neither."""
    chosen, rejected = as_label(h_w, "h_w", where), as_label(h_l, "h_l", where)
    if chosen is not None and rejected is not None:
        return chosen, rejected
    if chosen is None and rejected is None:
        return None
    missing = "h_w" if chosen is None else "h_l"
    raise UserError(f"{where}: the label `{missing}` is missing. Set it to 0 (factual) or 1 (hallucinated).")


def as_flag(value: Any, column: str, where: str) -> bool | None:
    if is_blank(value):
        return None
    number = as_number(value)
    if number not in (0, 1):
        raise UserError(f"{where}: `{column}` is {shown(value)}. Write true or false, or 1 or 0.")
    return bool(number)
