"""`--by`: the group of each answer, by a column of its row."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from factual_dpo.answers.question import Question
from factual_dpo.data.cells import as_number, is_blank
from factual_dpo.data.columns import listed_columns, plain_name, renamed
from factual_dpo.errors import UserError

_MISSING, _MOST_GROUPS = "(no value)", 36
_BY = "<by>"
_DATE = re.compile(r"((?:19|20)\d\d)[-/](0[1-9]|1[0-2])(?:$|[-/][0-3]\d(?:$|[T ]))")
_EPOCH = 1e9, 2.2e9  # seconds, from 2001 to 2039
_ID = re.compile(r"(?:^|[\W_])(?i:id)$|[a-z]I[dD]$")
_MOSTLY = 0.8


def groups_by(column: str, questions: Sequence[Question]) -> dict[str, list[int]]:
    """The answers' numbers by group: months in order, and else the largest first. A long tail is one group."""
    values = _values(column, questions)
    if all(map(is_blank, values)) and plain_name(column) == "month":
        values = _timestamps(questions) or values
    if all(map(is_blank, values)):
        first = questions[0]
        raise UserError(
            f"`--by {column}`: no row has a value there. The columns of {first.where} are "
            f"{listed_columns(first.original)}. A path into an object has dots, as in `metadata.model`."
        )
    months = _months(column, values)
    names = months or list(map(_name, values))
    counts = Counter(name for name in names if name != _MISSING)
    kept = sorted(counts)[-_MOST_GROUPS:] if months else [name for name, _ in counts.most_common(_MOST_GROUPS)]
    others = f"({len(counts) - len(kept):,} others)"
    groups: dict[str, list[int]] = {name: [] for name in (*kept, others, _MISSING)}
    for number, name in enumerate(names):
        groups[name if name in groups else others].append(number)
    return {name: own for name, own in groups.items() if own}


def _values(column: str, questions: Sequence[Question]) -> list[Any]:
    """A name or a path, as `--columns` takes them. Our name for a column serves too."""
    return [renamed(each.original, {_BY: column}).get(_BY, each.extra.get(column)) for each in questions]


def _timestamps(questions: Sequence[Question]) -> list[Any] | None:
    names = [name for name in questions[0].original if _months(name, _values(name, questions[:200]))]
    if len(names) > 1:
        raise UserError(f"`--by month`: there are timestamps in {listed_columns(names)}. Give `--by` one of these.")
    return _values(names[0], questions) if names else None


def _months(column: str, values: Sequence[Any]) -> list[str] | None:
    """None unless it is a column of timestamps."""
    months = [None if _ID.search(column) else _month(value) for value in values]
    if not any(months) or sum(map(bool, months)) < _MOSTLY * sum(not is_blank(value) for value in values):
        return None
    return [month or _MISSING for month in months]


def _month(value: Any) -> str | None:
    """As it is written. An epoch, in seconds or down to nanoseconds, is in UTC."""
    if found := _DATE.match(str(value).strip()):
        return f"{found[1]}-{found[2]}"
    number = as_number(value)
    seconds = next((it for unit in (1, 1e3, 1e6, 1e9) if _EPOCH[0] <= (it := number / unit) < _EPOCH[1]), None)
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m}" if seconds else None


def _name(value: Any) -> str:
    if is_blank(value):
        return _MISSING
    if isinstance(value, float) and value.is_integer():  # pandas writes 3.0 in a column that has gaps
        value = int(value)
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else str(value).strip()
