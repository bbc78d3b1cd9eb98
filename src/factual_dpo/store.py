"""Results kept by the content that decided them: scores, replies and evaluation rows."""

import hashlib
import json
import uuid
from collections.abc import Callable, Container, Iterable, Mapping
from pathlib import Path
from typing import Any

from factual_dpo.console import notice
from factual_dpo.storage import append_records, read_records, write_records

Record = dict[str, Any]


def content_key(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]


class Store:
    """Records by key, a line each, written as they arrive. A damaged line is only a miss.

    It finds the records of `journal` and of the `others`, or only the `wanted` ones, and adds to `journal`.
    """

    def __init__(self, journal: Path, others: Iterable[Path], wanted: Container[str] | None = None) -> None:
        self._journal = journal
        self.records: dict[str, Record] = {
            record["key"]: record
            for file in (*others, journal)
            for record in read_records(file, damaged={})
            if "key" in record and (wanted is None or record["key"] in wanted)
        }

    @classmethod
    def shared(cls, folder: Path, wanted: Container[str] | None = None) -> "Store":
        """Each writer has a journal of its own in the folder, so that shards need no common lock."""
        return cls(folder / f"{uuid.uuid4().hex}.jsonl", sorted(folder.glob("*.jsonl")), wanted)

    def add(self, results: Mapping[str, Mapping[str, Any]]) -> None:
        records = {key: {**result, "key": key} for key, result in results.items()}
        append_records(self._journal, records.values())
        self.records |= records

    def keep_only(self, keep: Callable[[Record], bool], spare: Path) -> None:
        """Leave just these records in the journal, and the others in `spare`."""
        kept = {key: record for key, record in self.records.items() if keep(record)}
        present = [record.get("key") for record in read_records(self._journal, damaged={})]
        if len(present) != len(kept) or set(present) != kept.keys():
            write_records(spare, self.records.values())  # first, and all of them: a kill between the two loses nothing
            write_records(self._journal, kept.values())
        if not kept:
            self._journal.unlink(missing_ok=True)
        self.records = kept


def notice_reuse(what: str, model: str | None) -> None:
    """Say that results were found. A folder's weights are part of their key; a mere name can come to mean others."""
    advice = f" If `{model}` has new weights since, start afresh with --cache_tag NAME, or a suite's `cache_tag`."
    notice(what + (advice if model and not Path(model).is_dir() else ""))
