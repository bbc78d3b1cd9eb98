"""Rows to and from spreadsheet text. A cell stays text unless it holds a list or messages."""

import csv
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any, TextIO

from factual_dpo.data.cells import shown, structured
from factual_dpo.data.columns import LIST_COLUMNS, OUR_COLUMNS, path_root, plain_name, renamed
from factual_dpo.data.limits import MAX_ROW_CHARACTERS, check_row, check_width, too_large
from factual_dpo.errors import UserError

_LINES_BEFORE_HEADER = 20
_WRAPPERS = ("inputs", "request", "body")
_OF_LOGS = {"query", "user_input", *_WRAPPERS}
# A spreadsheet runs such a cell as a formula. Writing adds one apostrophe, and reading takes it off again.
_FORMULA = re.compile(r"'*(?:[\t\r]|\s*[=+\-@])")
_MESSAGES = re.compile(r"""\s*\[?\s*\{\s*["'](?:role|content|from|messages)["']\s*:""")
# These may hold one text or several. A list without quotes, such as the interval [0, 1], is one text.
_TEXT_OR_LIST = ("answer", "evidence")
_QUOTED_LIST = re.compile(r"""\s*(?:[\[{][\[{\s]*["']|\[\]$)""")


def csv_rows(
    stream: TextIO, name: str, columns: Mapping[str, str] | None, usual_separator: str
) -> Iterator[tuple[str, dict[str, Any]]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = _bounded_lines(stream, name)
    top = list(islice(lines, _LINES_BEFORE_HEADER + 1))
    if not any(line.strip() for line in top):
        return
    mapped = [name for theirs in (columns or {}).values() for name in (str(theirs), path_root(str(theirs)))]
    known = OUR_COLUMNS | _OF_LOGS | set(map(plain_name, mapped))
    skipped, separator = _find_header(top, known, usual_separator)
    padded = all(cell.startswith(" ") for cell in top[skipped].split(separator)[1:]) and separator in top[skipped]
    where, row_size = f"{name}, line {skipped + 1}", 0

    def measured(line: str) -> str:  # quoted line breaks can spread one row over any number of lines
        nonlocal row_size
        row_size += len(line)
        if row_size > MAX_ROW_CHARACTERS:
            raise too_large(where)
        return line

    body = map(measured, chain(top[skipped:], lines))
    reader = csv.reader(body, delimiter=separator, skipinitialspace=padded, strict=True)
    try:
        header = [cell.strip() for cell in next(reader)]
        while header and not header[-1]:
            header.pop()
        ours = _our_names(header, columns, where)
        where = f"{name}, line {skipped + reader.line_num + 1}"
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield where, _row(header, ours, cells, separator, where)
            where, row_size = f"{name}, line {skipped + reader.line_num + 1}", 0
    except csv.Error as error:
        raise UserError(f'{where}: broken quoting ({error}). Close the quote; inside quotes, write " as "".') from None


def write_csv(stream: TextIO, rows: Sequence[Mapping[str, Any]], separator: str) -> None:
    header = list(dict.fromkeys(name for row in rows for name in row))
    # Text is always quoted: where `;` is the separator, a spreadsheet would start a new cell inside it.
    writer = csv.writer(stream, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_cell, header))
    writer.writerows([_cell(_exact(row, name), name) for name in header] for row in rows)


def _exact(row: Mapping[str, Any], column: str) -> Any:
    """The value in a form that reads back the same."""
    value = row.get(column)
    if column in _TEXT_OR_LIST and isinstance(value, list):
        return [item if isinstance(item, list | dict) else "" if item is None else str(item) for item in value]
    if isinstance(value, str) and "\r" in value and row.get(f"{column}_false_spans"):
        return [{"role": "assistant", "content": value}]  # a cell's "\r\n" is read as "\n", which would move the spans
    return value


def _cell(value: Any, column: str = "") -> Any:
    if isinstance(value, list | tuple | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "'" + value if isinstance(value, str) and _needs_apostrophe(value, column) else value


def _needs_apostrophe(text: str, column: str) -> bool:
    """Text that would be taken for a formula, or by us for a list, gets one."""
    return bool(_FORMULA.match(text)) or (column not in LIST_COLUMNS and _looks_parsed(text.lstrip("'"), column))


def _looks_parsed(text: str, column: str) -> bool:
    pattern = _QUOTED_LIST if column in _TEXT_OR_LIST else _MESSAGES
    return column in OUR_COLUMNS and bool(pattern.match(text))


def _bounded_lines(stream: TextIO, name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_large(f"{name}, line {number}")
        yield line


def _find_header(top: list[str], known: frozenset[str], usual_separator: str) -> tuple[int, str]:
    """The header's line and separator: the first line that names a column of ours, beside another if any does."""
    candidates = []
    for number, line in enumerate(top):
        for separator in (usual_separator, ",", ";", "\t"):
            names = [plain_name(cell.strip().strip('"')) for cell in line[:10_000].split(separator)]
            names = [name for name in names if name]
            is_ours = any(name in known or path_root(name) in _WRAPPERS for name in names)
            # Without a column of ours, the likeliest header still serves to show the user which names were found.
            several = len(names) > 1 and not (is_ours and number and _is_prompt_list(top[0]))
            candidates.append(((is_ours, several, bool(names), -number, len(names)), number, separator))
    return max(candidates, key=lambda candidate: candidate[0])[1:]


def _is_prompt_list(line: str) -> bool:
    """Whether this is the header of a list of prompts, in which any later line is text."""
    return plain_name(line.strip().strip('"')) == "prompt"


def _our_names(header: list[str], columns: Mapping[str, str] | None, where: str) -> dict[str, str]:
    named = [name for name in header if name]
    check_width(len(named), where)
    if len(set(named)) < len(named):
        twice = next(name for n, name in enumerate(named) if name in named[:n])
        raise UserError(f"{where}: two columns are named {shown(twice)}. Rename one.")
    return {theirs: ours for ours, theirs in renamed({name: name for name in named}, columns).items()}


def _row(header: list[str], ours: dict[str, str], cells: list[str], separator: str, where: str) -> dict[str, Any]:
    width = len(header)
    if any(cell.strip() for cell in cells[width:]):
        raise UserError(
            f"{where}: {len(cells)} cells under {width} column names. Put text that holds {separator!r} in quotes."
        )
    if len(cells) == 1 and width > 2:  # spreadsheets may leave off empty cells at the end, but not all of them
        raise UserError(f"{where}: {shown(cells[0])} is no row of the {width} columns. Remove or complete the line.")
    row: dict[str, Any] = dict.fromkeys(ours)
    for name, cell in zip(header, cells, strict=False):
        if name:
            row[name] = _value(cell, ours[name], where)
    return row


def _value(cell: str, column: str, where: str) -> Any:
    if cell.startswith("'") and _needs_apostrophe(cell, column):
        return cell[1:]
    if column in LIST_COLUMNS and not cell.strip():
        return None
    is_list = column in LIST_COLUMNS and cell.lstrip()[:1] in "[{"
    if not is_list and not _looks_parsed(cell, column):
        return cell
    if isinstance(value := structured(cell), list | dict):
        check_row(value, where)
        return value
    if column in _TEXT_OR_LIST:
        return cell
    raise UserError(f"{where}: `{column}` holds {shown(cell)}, which is not a JSON list. Save the table as JSONL.")
