"""The one reader and writer of users' tables: JSONL, JSON, CSV and TSV, gzipped or not, and Parquet."""

import gzip
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO, cast

from factual_dpo import storage
from factual_dpo.data.cells import is_blank
from factual_dpo.data.columns import renamed, unmatched, unmatched_column
from factual_dpo.data.csv_rows import csv_rows, write_csv
from factual_dpo.data.json_rows import json_rows
from factual_dpo.data.limits import check_width
from factual_dpo.errors import UserError

Row = dict[str, Any]
PlacedRows = Iterator[tuple[str, Row]]  # each row with its place, as in "pairs.jsonl, line 7"

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_SUFFIXES = (".jsonl", ".json", ".ndjson", ".parquet", *_SEPARATORS)
_MOST_PACKED = 30  # characters for a byte on disk, in a table that has to be read at once


def table_suffix(path: Path) -> str | None:
    """The suffix that says a file's format, or None if it is no table."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return suffix if suffix in _SUFFIXES and not path.name.lower().endswith(".parquet.gz") else None


def is_in_a_csv(where: str) -> bool:
    return bool(re.search(r"\.[ct]sv(\.gz)?, line \d+$", where, re.IGNORECASE))


def read_rows(path: str | Path, columns: Mapping[str, str] | None = None) -> list[Row]:
    return [row for _, row in iter_rows(path, columns)]


def iter_rows(path: str | Path, columns: Mapping[str, str] | None = None) -> PlacedRows:
    """Each row that is not empty, under our column names. `columns` maps our names to the file's."""
    return mapped_rows(iter_originals(path, columns), columns)


def iter_originals(path: str | Path, columns: Mapping[str, str] | None = None) -> PlacedRows:
    """The same rows as the file has them."""
    path = Path(path).expanduser()
    if not path.exists() or path.is_dir():
        raise UserError(f"There is no file {path}." + (" It is a folder: name a file in it." if path.is_dir() else ""))
    return tidy_rows(_stored_rows(path, columns), columns, str(path))


def mapped_rows(rows: Iterable[tuple[str, Row]], columns: Mapping[str, str] | None) -> PlacedRows:
    return ((where, renamed(row, columns)) for where, row in rows)


def tidy_rows(rows: Iterable[tuple[str, Row]], columns: Mapping[str, str] | None, name: str) -> PlacedRows:
    """What every source's rows go through, a file's or the Hub's. None comes until each mapped column is found."""
    is_empty, lacking = True, dict(columns or {})
    names: set[str] = set()
    waiting: list[tuple[str, Row]] = []
    for where, row in rows:
        names.update(row)
        check_width(len(names), where)
        if all(map(is_blank, row.values())):
            continue
        if isinstance(row.get("format_version"), int):
            storage.check_format_version(row, where)
        waiting.append((where, row))
        is_empty, lacking = False, unmatched(row, lacking)
        if not lacking:
            yield from waiting
            waiting.clear()
    if is_empty:
        raise UserError(f"{name} is empty: it has no rows.")
    for ours, theirs in lacking.items():
        raise unmatched_column(ours, theirs, waiting[0][1], waiting[0][0])


def write_rows(path: str | Path, rows: Iterable[Mapping[str, Any]]) -> None:
    """Write a table whole or not at all, in the format of its suffix."""
    path = Path(path).expanduser()
    suffix = _known_suffix(path)
    with storage.atomic(path) as scratch:
        if suffix == ".parquet":
            from factual_dpo.data.arrow_rows import write_parquet

            write_parquet(scratch, rows)
        elif suffix in _SEPARATORS:
            with _open_text(scratch, "wt", "utf-8-sig", "") as stream:  # Excel needs the mark to see UTF-8
                write_csv(stream, list(rows), _SEPARATORS[suffix])
        else:
            lines = (json.dumps(row, ensure_ascii=False, default=str) for row in rows)
            with _open_text(scratch, "wt", "utf-8", "") as stream:
                if suffix == ".json":
                    stream.write("[\n" + ",\n".join(lines) + "\n]\n")
                else:
                    stream.writelines(line + "\n" for line in lines)


def _known_suffix(path: Path) -> str:
    suffix = table_suffix(path)
    if suffix is None:
        raise UserError(f"{path} is not in a known format. Save it as .jsonl, .json, .csv, .tsv or .parquet.")
    return suffix


def _open_text(path: Path, mode: str, encoding: str, newline: str | None) -> TextIO:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return cast(TextIO, opener(path, mode, encoding=encoding, newline=newline))


def _stored_rows(path: Path, columns: Mapping[str, str] | None) -> PlacedRows:
    suffix = _known_suffix(path)
    if suffix == ".parquet":
        from factual_dpo.data.arrow_rows import parquet_rows

        yield from parquet_rows(path)
        return
    try:
        with _open_text(path, "rt", "utf-8-sig", None) as stream:
            if suffix in _SEPARATORS:
                yield from csv_rows(stream, str(path), columns, _SEPARATORS[suffix])
            else:
                yield from json_rows(stream, str(path), _MOST_PACKED * path.stat().st_size * (suffix == ".json"))
    except UnicodeDecodeError:
        raise UserError(
            f'{path} is not UTF-8 text. Save it with the encoding UTF-8 (in Excel, as "CSV UTF-8"); '
            "if it is gzipped, end its name in .gz."
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is not a whole gzip file ({error}). Copy it again, or drop the .gz.") from None
