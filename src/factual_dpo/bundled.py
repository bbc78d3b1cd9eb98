"""The recipes, launch configs, suites and examples that ship with the package."""

import filecmp
import shutil
from pathlib import Path

from factual_dpo.errors import UserError
from factual_dpo.storage import atomic

_FOLDERS = ("recipes", "launch", "evals", "examples")


def bundled(relative: str) -> Path:
    """A shipped file or folder, by its path in the repository."""
    package = Path(__file__).parent
    in_wheel = package / "_bundled"
    return (in_wheel if in_wheel.is_dir() else package.parents[1]) / relative


def write_out(destination: Path) -> int:
    """Copy them all to a folder, to be edited. Returns how many there are."""
    files = [file for folder in _FOLDERS for file in sorted(bundled(folder).rglob("*")) if file.is_file()]
    copies = {file: destination / file.relative_to(bundled("")) for file in files if file.suffix != ".pyc"}
    for file, copy in copies.items():
        if (copy.exists() or copy.is_symlink()) and not (copy.is_file() and filecmp.cmp(file, copy, shallow=False)):
            raise UserError(f"{copy} exists and differs from the shipped file. Nothing was written; use a new folder.")
    for file, copy in copies.items():
        if not copy.exists():
            with atomic(copy) as scratch:
                shutil.copy(file, scratch)
    return len(copies)
