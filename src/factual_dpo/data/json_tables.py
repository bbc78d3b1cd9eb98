"""A JSON file whose one object is a whole table: pandas' orients, a data set around its rows, and SQuAD's articles."""

from collections.abc import Iterable
from typing import Any

_ASKING = {"prompt", "question", "query", "user_input", "input"}
_OF_A_ROW = _ASKING | {"problem", "messages", "conversations", "chosen", "response", "output", "choices", "inputs"}
_HOLDERS = ("data", "examples", "testCases", "test_cases", "goldens", "samples", "records", "rows", "results")


def table_in(whole: dict[str, Any]) -> list[dict[str, Any]] | None:
    """Its rows, or None if it is a row itself."""
    values = list(whole.values())
    if _OF_A_ROW.isdisjoint(whole):
        if _all(names := whole.get("columns"), str) and _all(data := whole.get("data"), list):
            return [dict(zip(names or (), cells, strict=False)) for cells in data or ()]
        if holder := next((name for name in _HOLDERS if _all(whole.get(name), dict)), None):
            return [row for each in whole[holder] for row in _questions_on(each)]
    if _all(values, dict):
        if _are_numbers(whole) or (_OF_A_ROW.isdisjoint(whole) and _all_ask(values)):
            return values
        index = values[0].keys()
        is_index = _are_numbers(index) or (len(whole) > 1 and not _ASKING.isdisjoint(whole))
        if is_index and all(column.keys() == index for column in values):
            return [{name: column[key] for name, column in whole.items()} for key in index]
    is_square = _all(values, list) and len(set(map(len, values))) == 1
    if is_square and any(_all(whole.get(name), str) for name in _ASKING):  # Ragas's dict of columns
        return [dict(zip(whole, cells, strict=True)) for cells in zip(*values, strict=True)]
    return None


def _all(items: Any, kind: type) -> bool:
    return isinstance(items, list) and bool(items) and all(isinstance(item, kind) for item in items)


def _all_ask(rows: list[dict[str, Any]]) -> bool:
    return all(row.keys() == rows[0].keys() and not _ASKING.isdisjoint(row) for row in rows)


def _are_numbers(keys: Iterable[str]) -> bool:
    return bool(keys) and all(map(str.isdigit, keys))


def _questions_on(article: dict[str, Any]) -> list[dict[str, Any]]:
    paragraphs: Any = article.get("paragraphs")
    if not (
        _all(paragraphs, dict) and all(each.get("qas") == [] or _all(each.get("qas"), dict) for each in paragraphs)
    ):
        return [article]
    shared = {name: value for name, value in article.items() if name != "paragraphs"}
    return [shared | {"context": each.get("context")} | asked for each in paragraphs for asked in each["qas"]]
