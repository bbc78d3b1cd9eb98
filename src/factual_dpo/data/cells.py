"""One value of a user's row, as the type that we need, however it was saved."""

import json
import math
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from factual_dpo.data.reprs import from_repr
from factual_dpo.errors import UserError

_TRUTH = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_STRUCTURE = re.compile(r"\s*(?:[\[{]|[A-Z]\w*\(\w+=)")
# Of a message, a part of one, LangChain's document and LlamaIndex's node. The last three hold another of them.
_TEXT_KEYS = ("page_content", "pageContent", "content", "text", "node", "text_resource", "kwargs")


def shown(value: Any) -> str:
    """A value, short enough for a message."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def is_blank(value: Any) -> bool:
    """Whether a number is missing: JSON writes null, a spreadsheet an empty cell, pandas NaN."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def plain_text(value: Any, unknown: Callable[[dict[str, Any]], str] = repr) -> str:
    """The text of a string, a number, a message, a document, or a list of these. Any other object is `unknown`."""
    if isinstance(value, list):
        return "\n\n".join(filter(None, (plain_text(item, unknown) for item in value)))
    if isinstance(value, dict):
        return unknown(value) if (held := held_text(value)) is None else plain_text(held, unknown)
    return "" if value is None else str(value)


def held_text(value: dict[str, Any]) -> Any:
    """What an object holds as its text, or None if it is of no kind that we know."""
    keys = [key for key in (*_TEXT_KEYS, *["value"] * (value.get("type") == "text")) if key in value]
    return next((value[key] for key in keys if value[key] is not None), "" if keys or not value else None)


def as_number(value: Any) -> float:
    """The value as a number, or NaN if it is none. A comma is a decimal comma."""
    if isinstance(value, str):
        word = value.strip().lower()
        value = _TRUTH.get(word, word.replace(",", "."))
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def as_score(value: Any, column: str, where: str) -> float:
    """A number of any size, such as a rank or a reward."""
    if isinstance(value, str) and _MAYBE_THOUSANDS.fullmatch(value.strip()):
        raise UserError(
            f"{where}: `{column}` is {shown(value)}, which can be read in two ways. "
            "Write it with a decimal point, and without a separator for thousands."
        )
    if not math.isfinite(number := as_number(value)):
        raise UserError(f"{where}: `{column}` is {shown(value)}. It must be a number.")
    return number


def as_label(value: Any, column: str, where: str) -> float | None:
    if is_blank(value):
        return None
    number = as_number(value)
    if not 0 <= number <= 1:
        raise UserError(
            f"{where}: `{column}` is {shown(value)}. A label is 0 (factual), 1 (hallucinated) or a number between."
        )
    return number


def as_count(value: Any, column: str, where: str) -> int | None:
    if is_blank(value):
        return None
    number = as_number(value)
    if not (0 <= number < 2**31 and number.is_integer()):
        raise UserError(f"{where}: `{column}` is {shown(value)}. It is a count: write 0, 1, 2 and so on.")
    return int(number)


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


def structured(value: Any) -> Any:
    """A list or an object that was stored as text, in JSON's spelling or Python's, which pandas writes."""
    if isinstance(value, str) and _STRUCTURE.match(value):
        for parse in (json.loads, from_repr):
            with suppress(ValueError, RecursionError):
                return parse(value.strip())
    return value


def as_spans(value: Any, text: str, column: str, where: str) -> list[list[int]]:
    """Stretches of `text`, each a start and an end in characters. They may overlap."""
    given = [] if is_blank(value) else structured(value)
    if isinstance(given, list):
        given = [[span.get("start"), span.get("end")] if isinstance(span, dict) else span for span in given]
    if not isinstance(given, list) or not all(_is_span(span) for span in given):
        raise UserError(f"{where}: `{column}` is {shown(value)}. Write a list of [start, end], as in [[9, 19]].")
    for start, end in given:
        if not 0 <= start < end <= len(text):
            raise UserError(
                f"{where}: the span [{start}, {end}] of `{column}` is not a stretch of its answer, which has "
                f"{len(text)} characters. Count characters, not bytes, from 0 at the start of the answer."
            )
    return [[int(start), int(end)] for start, end in given]


def _is_span(span: Any) -> bool:
    is_pair = isinstance(span, list | tuple) and len(span) == 2
    return is_pair and all(type(end) is int or (type(end) is float and end.is_integer()) for end in span)
