"""A model's files, short of loading its weights: the download, its config and tokenizer, and their fingerprint."""

import functools
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

from factual_dpo.errors import UserError
from factual_dpo.store import content_key

_MODEL_FILES = ("*.safetensors", "pytorch_model*.bin", "*config.json", "tokenizer.json", "*.model", "*.jinja")


def fetch_model(name: str, revision: str | None = None) -> None:
    """Download a model ahead of a job that has no network."""
    from huggingface_hub import constants, list_repo_files, snapshot_download

    if Path(name).expanduser().is_dir():
        return
    with explained_loading(name):
        try:
            files = [] if constants.HF_HUB_OFFLINE else list_repo_files(name, revision=revision)
        except Exception:  # the Hub is out of reach, or refuses: `snapshot_download` tries the cache, or says which
            files = []
        is_pickled = files and not any(file.endswith(".safetensors") for file in files)
        weights = "pytorch_model*.bin" if is_pickled else "model*.safetensors"
        patterns = [weights, "*.json", "*.txt", "*.model", "*.jinja", "*.py"]
        snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*")


@contextmanager
def explained_loading(name: str, called: str = "the model") -> Iterator[None]:
    from huggingface_hub.errors import GatedRepoError

    try:
        yield
    except (OSError, ValueError) as error:
        if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
            fix = f"{name} is gated. Accept its licence at https://huggingface.co/{name}, then run `hf auth login`."
        else:
            cause = str(error).strip().partition("\n")[0]
            fix = f"{cause}\nGive a model's folder, or a Hub id that is reachable or already downloaded."
        raise UserError(f"Cannot load {called} `{name}`: {fix}") from None


def load_config(name: str, called: str = "the model", **options: Any) -> Any:
    from transformers import AutoConfig

    with explained_loading(name, called):
        return AutoConfig.from_pretrained(name, **options)


def load_tokenizer(name: str, called: str = "the model", **options: Any) -> Any:
    from transformers import AutoTokenizer

    with explained_loading(name, called):
        return AutoTokenizer.from_pretrained(name, **options)


def model_fingerprint(name: str | Path) -> str:
    """A Hub id stands for itself. A folder's key changes with what its files hold, and not with where it lies."""
    folder = Path(name)
    if not folder.is_dir():
        return str(name)
    files = sorted({file for pattern in _MODEL_FILES for file in folder.glob(pattern)})
    return content_key([_file_hash(*_file_stamp(file)) for file in files])


def _file_stamp(file: Path) -> tuple[Path, int, int]:
    """Changes whenever the file is written."""
    return file.resolve(), file.stat().st_size, file.stat().st_ctime_ns


@functools.cache  # all runs of a sweep ask for the same base model's files
def _file_hash(file: Path, size: int, changed: int) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()
