"""Reference log-probs on disk, by content: a folder for each model, in which each answer is keyed by its tokens."""

import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from factual_dpo.console import notice
from factual_dpo.logprobs.tree import Indices
from factual_dpo.storage import FORMAT_VERSION, atomic, check_format_version
from factual_dpo.training.steps import GroupTable, ranges

Keys = NDArray[np.uint64]


class Found(NamedTuple):
    """What one file holds of the answers that were asked for."""

    answers: Indices
    logps: NDArray[np.float32]


def answer_keys(table: GroupTable) -> Keys:
    """For each answer, a hash of its tokens and its prompt's."""
    keys = []
    for start in range(0, len(table), 4096):
        for group in table.groups(np.arange(start, min(start + 4096, len(table)))):
            seed = xxhash.xxh3_64_intdigest(group.prompt_ids.astype("<i4").data)
            keys += [xxhash.xxh3_64_intdigest(ids.astype("<i4").data, seed) for ids in group.answer_ids]
    return np.array(keys, dtype=np.uint64)


class ReferenceCache:
    """Files are only ever added, each whole, so any number of jobs can read and write at once."""

    def __init__(self, root: Path, model_key: str) -> None:
        self._sums_folder = root / "reference" / model_key
        self._folder = self._sums_folder / "tokens"

    def tokens(self, keys: Keys) -> Iterator[Found]:
        """With a log-prob for each token of each answer."""
        for stored in _read_all(self._folder, ("keys", "lengths", "logps")):
            answers, places = _matches(keys, stored["keys"])
            ends = stored["lengths"].cumsum()
            yield Found(answers, stored["logps"][ranges((ends - stored["lengths"])[places], ends[places])])

    def sums(self, keys: Keys) -> Iterator[Found]:
        """The first release's files, which have one log-prob for each answer."""
        for stored in _read_all(self._sums_folder, ("keys", "logps")):
            answers, places = _matches(keys, stored["keys"])
            yield Found(answers, stored["logps"][places])

    def add(self, keys: Keys, lengths: Indices, logps: NDArray[np.float32]) -> None:
        with atomic(self._folder / f"{xxhash.xxh3_64_hexdigest(keys.tobytes())}.npz") as scratch:
            np.savez(scratch, format_version=FORMAT_VERSION, keys=keys, lengths=lengths, logps=logps)


def _matches(wanted: Keys, known: Keys) -> tuple[Indices, Indices]:
    """The indices of the wanted keys that are known, and their places there."""
    order = np.argsort(known)
    places = order[np.searchsorted(known, wanted, sorter=order).clip(max=len(known) - 1)]
    answers = np.flatnonzero(known[places] == wanted)
    return answers, places[answers]


def _read_all(folder: Path, names: tuple[str, ...]) -> Iterator[dict[str, np.ndarray]]:
    for file in sorted(folder.glob("[!.]*.npz")):
        try:
            with file.open("rb") as stream, np.load(stream) as stored:
                version, arrays = (
                    int(stored["format_version"]),
                    {name: stored[name] for name in names if name in stored},
                )
        except (zipfile.BadZipFile, ValueError, KeyError, EOFError):
            version, arrays = FORMAT_VERSION, {}
        except FileNotFoundError:  # another job found it damaged first
            continue
        check_format_version({"format_version": version}, str(file))
        if len(arrays) == len(names):
            yield arrays
        else:
            notice(f"{file} is damaged; its reference log-probs are computed again.")
            file.unlink(missing_ok=True)
