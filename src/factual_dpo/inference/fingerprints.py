"""Content keys for the caches of replies and scores."""

import hashlib
import json
from pathlib import Path

_MODEL_FILES = {".safetensors", ".bin", ".json", ".jinja", ".model"}


def content_key(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]


def model_fingerprint(name: str) -> str:
    """A Hub id stands for itself. A folder's key changes when its files do, as after training into it again."""
    folder = Path(name)
    if not folder.is_dir():
        return name
    files = sorted(file for file in folder.iterdir() if file.suffix in _MODEL_FILES)
    return content_key(folder.resolve(), [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files])
