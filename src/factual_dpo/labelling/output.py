"""The table that a labelling command writes, and beside it the rows that could not be scored."""

import glob
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from factual_dpo.claim import claim
from factual_dpo.data.cells import as_number, is_blank
from factual_dpo.data.sources import find_split
from factual_dpo.data.tables import Row, table_suffix, write_rows
from factual_dpo.errors import UserError
from factual_dpo.storage import FORMAT_VERSION, atomic
from factual_dpo.store import content_key

_FIX = "Name another file."


class Output:
    """Made before the work, to find out now that the result cannot be written, or would destroy something."""

    def __init__(self, path: str | Path, source: str | Path, rows: Sequence[Row], *also_read: Any) -> None:
        self.path, origin = writable_table(path), Path(source).expanduser()
        # In a folder of its own, where it cannot be taken for one of the splits beside it.
        self.unscored_file = self.path.parent / "unscored" / self.path.name
        are_splits = _is_split(self.path) and _is_split(origin) and self.path.parent.samefile(origin.parent)
        self._reads = [origin, origin.parent if are_splits else None, *also_read]
        # Among a data set's files, only what was made from these very rows may be made again.
        self._writer = f"labelling of {content_key(rows)[:8]}"
        self._claim_table(dry_run=True)
        self._claim_unscored(dry_run=True)

    def write(self, rows: Iterable[Mapping[str, Any]]) -> None:
        self._claim_table()
        write_table(self.path, rows)

    def set_aside(self, unscored: Sequence[Row]) -> str | None:
        if not unscored:
            self.unscored_file.unlink(missing_ok=True)  # an earlier run's, whose rows have been scored since
            return None
        self._claim_unscored()
        write_table(self.unscored_file, unscored)
        return str(self.unscored_file)

    def _claim_table(self, dry_run: bool = False) -> None:
        names = [glob.escape(self.path.name)]
        claim(self.path.parent, names, self._reads, by=self._writer, fix=_FIX, named=True, dry_run=dry_run)

    def _claim_unscored(self, dry_run: bool = False) -> None:
        names = [glob.escape(self.path.name)]
        claim(self.unscored_file.parent, names, self._reads, by="labelling", fix=_FIX, dry_run=dry_run)


def writable_table(given: str | Path) -> Path:
    path = Path(given).expanduser()
    if table_suffix(path) is None or path.is_dir():
        raise UserError(f"The output {path} must be a file that ends in .jsonl, .json, .csv, .tsv or .parquet.")
    with atomic(probe := path.with_name(f".probe-{path.name}")) as scratch:
        scratch.touch()
    probe.unlink(missing_ok=True)
    return path


def write_table(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    def stamped(row: Mapping[str, Any]) -> Row:
        theirs = row.get("format_version")
        is_ours = is_blank(theirs) or as_number(theirs) in range(1, FORMAT_VERSION + 1)
        return {**row, **({} if is_ours else {"original_format_version": theirs}), "format_version": FORMAT_VERSION}

    write_rows(path, map(stamped, rows))


def _is_split(file: Path) -> bool:
    name: Any = file.name.partition(".")[0]
    return name.isalpha() and any(find_split({name: name}, usual) for usual in ("train", "validation", "test"))
