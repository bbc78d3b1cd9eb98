"""Each item's result, kept as it arrives, so that a killed evaluation goes on where it stopped."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from factual_dpo.console import printable
from factual_dpo.data.tables import Row
from factual_dpo.store import Store, content_key

_SET_ASIDE = "set-aside"


class Journal:
    """One row for each item. A row's `key` is a hash of all that decided it, so a stale one is never reused.

    The file holds only the rows that are wanted now, since the report reads all of it. The others are set aside, and
    come back when they are wanted again: a quick look with `--limit` costs nothing that was paid for.
    """

    def __init__(
        self, path: Path, items: Sequence[Mapping[str, Any]], settings: object, usable: Callable[[Row], bool] = bool
    ) -> None:
        self.path = path
        self._items = items
        shared = content_key(settings)
        self._keys = [content_key(shared, item) for item in items]
        wanted = set(self._keys)
        self._keep: Callable[[Row], bool] = lambda row: row["key"] in wanted and usable(row)

    @cached_property
    def _store(self) -> Store:
        return _tidied(self.path, self._keep)

    def unfinished(self) -> list[Mapping[str, Any]]:
        """The items without a row. This changes no file, so an array's tasks can all ask at once."""
        done = {key for key, row in _opened(self.path).records.items() if self._keep(row)}
        return [item for key, item in zip(self._keys, self._items, strict=True) if key not in done]

    @property
    def missing(self) -> list[int]:
        records = self._store.records
        return [index for index, key in enumerate(self._keys) if key not in records]

    def add(self, indices: Sequence[int], results: Iterable[Mapping[str, Any]]) -> None:
        self._store.add(
            {
                self._keys[index]: {name: self._items[index][name] for name in ("id", "prompt_id")} | dict(result)
                for index, result in zip(indices, results, strict=True)
            }
        )

    def fill(
        self,
        compute: Callable[..., Iterable[Mapping[str, Any]]],
        size: int | None = None,
        title: str = "",
        spread: Callable[..., Iterable[Any]] = map,
    ) -> list[Row]:
        """Compute what is missing, and return every item's row. Work that keeps no cache goes `size` at a time."""
        missing = self.missing
        chunks = in_chunks(missing, size or len(missing) or 1)
        results = spread(compute, [[self._items[index] for index in indices] for indices in chunks])
        for indices, own in zip(with_progress(chunks, title) if size else chunks, results, strict=True):
            self.add(indices, own)
        return [self._store.records[key] for key in self._keys]


def in_chunks(values: Sequence[int], size: int) -> list[Sequence[int]]:
    return [values[start : start + size] for start in range(0, len(values), size)]


def with_progress(chunks: Sequence[Any], title: str) -> Iterable[Any]:
    return tqdm(chunks, printable(title), leave=False, disable=None if chunks else True)


def set_aside(path: Path) -> None:
    """Take a whole journal out of the report's sight."""
    _tidied(path, lambda _: False)


def _opened(path: Path) -> Store:
    return Store(path, [_spare(path)])


def _tidied(path: Path, keep: Callable[[Row], bool]) -> Store:
    (store := _opened(path)).keep_only(keep, _spare(path))
    return store


def _spare(path: Path) -> Path:
    return path.parent / _SET_ASIDE / path.name
