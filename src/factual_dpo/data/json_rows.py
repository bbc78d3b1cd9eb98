"""Rows from JSON text: one a line, one array, indented objects in a row, or one object that is a table."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, TextIO

from factual_dpo.data.cells import shown
from factual_dpo.data.json_tables import table_in
from factual_dpo.data.limits import MAX_ROW_CHARACTERS, MAX_ROW_DEPTH, check_row, too_deep, too_large
from factual_dpo.errors import UserError

_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")  # files joined with `cat` keep their byte-order marks
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_DECODER = json.JSONDecoder()
_CHUNK = 1 << 20


def json_rows(stream: TextIO, name: str, largest_table: int = 0) -> Iterator[tuple[str, dict[str, Any]]]:
    """A file of one object that holds all the rows is read at once, up to `largest_table` characters."""
    text, rows = _whole_table(stream, largest_table)
    if rows is None:
        yield from _rows_in_turn(text, stream, name)
        return
    for number, row in enumerate(rows, 1):
        check_row(row, where := f"{name}, row {number}")
        _check_characters(row, where)
        yield where, row


def _whole_table(stream: TextIO, largest: int) -> tuple[str, list[dict[str, Any]] | None]:
    """The text that it took from the stream, or the rows."""
    text = stream.read(MAX_ROW_CHARACTERS)
    start = len(text) - len(text.lstrip())
    for size in (0, largest) if text.startswith("{", start) else ():
        text += "".join(islice(iter(lambda: stream.read(_CHUNK), ""), -(-size // _CHUNK)))
        with suppress(ValueError, RecursionError):  # reading it row by row says what is wrong
            whole, end = _DECODER.raw_decode(text, start)
            text += stream.read(_CHUNK)
            rows = None if text[end:].strip() else table_in(whole)
            return (text, None) if rows is None else ("", rows)
    return text, None


def _rows_in_turn(window: str, stream: TextIO, name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Reads through a window that always holds a whole row, so that a large array needs no more memory than lines."""
    position, line, count = 0, 1, 0
    in_array = exhausted = False
    while True:
        if not exhausted and len(window) - position <= MAX_ROW_CHARACTERS:
            more = stream.read(MAX_ROW_CHARACTERS + 1)
            window, position, exhausted = window[position:] + more, 0, not more
            continue
        where = f"{name}, line {line}" + (f", row {count + 1}" if in_array else "")
        if position == len(window):
            if in_array:
                raise UserError(f"{where}: the file ends before its closing `]`. It was cut off; copy it again.")
            return
        end = _BETWEEN_ROWS.match(window, position).end()  # type: ignore[union-attr]
        if end == position and window[position] == ("]" if in_array else "["):
            in_array, end = not in_array, position + 1
        elif end == position:
            row, end = _decode_row(window, position, where, exhausted)
            count += 1
            yield where, row
        line += window.count("\n", position, end)
        position = end


def _decode_row(window: str, start: int, where: str, exhausted: bool) -> tuple[dict[str, Any], int]:
    try:
        row, end = _DECODER.raw_decode(window, start)
    except RecursionError:
        raise too_deep(where) from None
    except json.JSONDecodeError as error:
        # A line break ends a string with another error, so this one ran to the end of the window.
        ran_out = error.msg.startswith("Unterminated") or error.pos - start > MAX_ROW_CHARACTERS - 10
        if ran_out and (not exhausted or len(window) - start > MAX_ROW_CHARACTERS):
            raise too_large(where) from None
        raise UserError(
            f"{where}: not valid JSON ({error.msg.removesuffix(' at')}, at {shown(window[error.pos :][:30])}). "
            "Each row is one object in double quotes, with no comments and no comma before its `}`."
        ) from None
    if not isinstance(row, dict):
        raise UserError(f'{where}: the row is {shown(row)}. It must be a JSON object, such as {{"prompt": "..."}}.')
    if end - start > MAX_ROW_CHARACTERS:
        raise too_large(where)
    if window.count("[", start, end) + window.count("{", start, end) > MAX_ROW_DEPTH:
        check_row(row, where)
    if _SURROGATE.search(window, start, end):
        _check_characters(row, where)
    return row, end


def _check_characters(row: dict[str, Any], where: str) -> None:
    try:
        json.dumps(row, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])
        raise UserError(f"{where}: the text holds {half}, half of a character that was cut. Remove it.") from None
