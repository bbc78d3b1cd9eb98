"""Reference log-probs on disk, by content: a folder for each model, in which each answer is keyed by its tokens."""

import zipfile
from pathlib import Path

import numpy as np
import xxhash
from datasets import Dataset
from numpy.typing import NDArray

from factual_dpo.console import notice
from factual_dpo.storage import FORMAT_VERSION, atomic, check_format_version
from factual_dpo.training.table import TOKEN_COLUMNS

Keys = NDArray[np.uint64]


def answer_keys(dataset: Dataset) -> Keys:
    """(pairs, 2 answers), each a hash of the answer's tokens and its prompt's."""
    keys = []
    for batch in dataset.select_columns(list(TOKEN_COLUMNS)).with_format("arrow").iter(4096):
        columns = (batch[name].to_numpy() for name in TOKEN_COLUMNS)
        for prompt, *answers in zip(*columns, strict=True):
            seed = xxhash.xxh3_64_intdigest(prompt.astype("<i4").data)
            keys.append([xxhash.xxh3_64_intdigest(answer.astype("<i4").data, seed) for answer in answers])
    return np.array(keys, dtype=np.uint64)


class ReferenceCache:
    """Files are only ever added, each whole, so any number of jobs can read and write at once."""

    def __init__(self, root: Path, fingerprint: str) -> None:
        self.folder = root / "reference" / fingerprint

    def look_up(self, keys: Keys) -> NDArray[np.float32]:
        """NaN where the cache has nothing."""
        parts = [part for file in sorted(self.folder.glob("[!.]*.npz")) if (part := self._read(file))]
        if not parts:
            return np.full(keys.shape, np.nan, dtype=np.float32)
        known, first = np.unique(np.concatenate([part[0] for part in parts]), return_index=True)
        logps = np.concatenate([part[1] for part in parts])[first]
        places = np.searchsorted(known, keys).clip(max=len(known) - 1)
        return np.where(known[places] == keys, logps[places], np.float32(np.nan))

    def add(self, keys: Keys, logps: NDArray[np.float32]) -> None:
        keys = keys.ravel()
        with atomic(self.folder / f"{xxhash.xxh3_64_hexdigest(keys.tobytes())}.npz") as scratch:
            np.savez(scratch, format_version=FORMAT_VERSION, keys=keys, logps=logps.ravel())

    @staticmethod
    def _read(file: Path) -> tuple[Keys, NDArray[np.float32]] | None:
        try:
            with file.open("rb") as stream, np.load(stream) as stored:
                version, keys, logps = int(stored["format_version"]), stored["keys"], stored["logps"]
        except (zipfile.BadZipFile, ValueError, KeyError, EOFError):
            notice(f"{file} is damaged; its reference log-probs are computed again.")
            file.unlink(missing_ok=True)
            return None
        except FileNotFoundError:  # another job found it damaged first
            return None
        check_format_version({"format_version": version}, str(file))
        return keys, logps
