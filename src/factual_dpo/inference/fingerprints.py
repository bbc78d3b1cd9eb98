"""Content keys, for telling whether stored work still belongs to a model and its settings."""

import functools
import hashlib
import json
from pathlib import Path

import xxhash

_MODEL_FILES = ("*.safetensors", "pytorch_model*.bin", "*config.json", "tokenizer.json", "*.model", "*.jinja")


def content_key(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]


def model_fingerprint(name: str | Path) -> str:
    """A Hub id stands for itself. A folder's key changes with what its files hold, and not with where it lies."""
    folder = Path(name)
    if not folder.is_dir():
        return str(name)
    files = sorted({file for pattern in _MODEL_FILES for file in folder.glob(pattern)})
    return content_key([_file_hash(*file_stamp(file)) for file in files])


def file_stamp(file: Path) -> tuple[Path, int, int]:
    """Changes whenever the file is written."""
    return file.resolve(), file.stat().st_size, file.stat().st_ctime_ns


@functools.cache  # all runs of a sweep ask for the same base model's files
def _file_hash(file: Path, size: int, changed: int) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()
