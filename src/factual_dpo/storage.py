"""Our own files: written whole or not at all, versioned, and locked against a second writer."""

import errno
import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock, Timeout

from factual_dpo.errors import NewerFormatError, UserError
from factual_dpo.upgrades import upgraded

FORMAT_VERSION = 2
_LOCK_NAME = ".lock"
_FULL_OR_CLOSED = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)
# The last two are how torch.save reports a short write.
_WRITE_FAILURE = re.compile("|".join([*map(os.strerror, _FULL_OR_CLOSED), "failed writing file", "unexpected pos"]))


def cache_folder(chosen: str | Path | None = None) -> Path:
    """Where caches live: the chosen folder, else `$FACTUAL_DPO_CACHE`, else beside Hugging Face's own."""
    from huggingface_hub.constants import HF_HOME

    return Path(chosen or os.environ.get("FACTUAL_DPO_CACHE") or Path(HF_HOME) / "factual-dpo").expanduser()


@contextmanager
def naming_failed_write(path: Path) -> Iterator[None]:
    """A full disk's error names no file, and safetensors and torch raise kinds of their own for it."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if not _WRITE_FAILURE.search(str(error)):
            raise
        raise UserError(
            f"Cannot write {path}: {error}\nCheck its disk's free space, your quota and the folder's permissions. "
            "Finished work is kept, and the same command goes on from there."
        ) from None


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path for a file or a folder, which becomes `path` only if the block finishes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".partial-{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        with naming_failed_write(path):
            yield scratch
            publish(scratch, path)
    finally:
        if scratch.is_dir():
            shutil.rmtree(scratch, ignore_errors=True)
        else:
            scratch.unlink(missing_ok=True)


def publish(scratch: Path, path: Path) -> None:
    """Flush a finished file or folder to disk, then give it its real name."""
    for file in scratch.rglob("*") if scratch.is_dir() else [scratch]:
        if file.is_file():
            with file.open("rb") as stream:
                os.fsync(stream.fileno())
    scratch.replace(path)


def file_hash(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, record: Mapping[str, Any]) -> None:
    write_text(path, json.dumps(_stamped(record), indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path, damaged: dict[str, Any] | None = None) -> dict[str, Any]:
    """With `damaged`, that stands in for a file that cannot be read."""
    return _parse(path.read_bytes(), path, str(path), damaged)


def write_records(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    with atomic(path) as scratch, scratch.open("wb") as stream:
        stream.writelines(map(_line, records))


def append_records(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    """Add lines to a journal, after dropping the half line that a killed writer may have left."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with naming_failed_write(path), path.open("a+b") as stream:
        stream.seek(max(stream.tell() - 1, 0))
        if stream.read(1) not in (b"", b"\n"):
            stream.seek(0)
            stream.truncate(stream.read().rfind(b"\n") + 1)
        stream.writelines(map(_line, records))


def read_records(path: Path, damaged: dict[str, Any] | None = None) -> list[dict[str, Any]]:
    """A journal's whole lines, with `damaged` as in `read_json`. One that does not exist yet is empty."""
    if not path.exists():
        return []
    with path.open("rb") as stream:
        lines = (entry for entry in enumerate(stream, 1) if entry[1].endswith(b"\n"))
        return [_parse(line, path, f"{path}, line {number}", damaged) for number, line in lines]


def in_current_format(record: dict[str, Any], path: Path, where: str | None = None) -> dict[str, Any]:
    """Every stored record is read through here: an older one is upgraded, and a newer one refused."""
    check_format_version(record, where or str(path))
    return record if record.get("format_version") == FORMAT_VERSION else upgraded(record, path)


def check_format_version(record: Mapping[str, Any], where: str) -> None:
    version = record.get("format_version", FORMAT_VERSION)
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise NewerFormatError(
            f"{where} has format_version {version}, and this release reads up to {FORMAT_VERSION}. Upgrade factual-dpo."
        )


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the folder's only writer. The kernel holds the lock, so a killed process leaves none behind."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / _LOCK_NAME)
    try:
        lock.acquire(timeout=2)  # `is_locked` holds it for an instant
    except Timeout:
        raise UserError(f"Another process is working in {folder}. Wait for it, or use another folder.") from None
    try:
        yield
    finally:
        lock.release()


def is_locked(folder: Path) -> bool:
    if not (folder / _LOCK_NAME).exists():
        return False
    try:
        with FileLock(folder / _LOCK_NAME, timeout=0):
            return False
    except Timeout:
        return True
    except OSError:  # a read-only copy has no writer
        return False


def _stamped(record: Mapping[str, Any]) -> dict[str, Any]:
    return {"format_version": None, **record} | {"format_version": FORMAT_VERSION}


def _line(record: Mapping[str, Any]) -> bytes:
    return (json.dumps(_stamped(record), ensure_ascii=False) + "\n").encode()


def _parse(raw: bytes, path: Path, where: str, damaged: dict[str, Any] | None) -> dict[str, Any]:
    try:
        if not isinstance(record := json.loads(raw), dict):
            raise ValueError("it holds no JSON object")
        return in_current_format(record, path, where)
    except NewerFormatError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:  # the last three from an upgrade
        if damaged is not None:
            return damaged
        raise UserError(f"{where} is damaged ({error}). Restore it, or delete it to have it made again.") from None
