"""The command lines of a sweep's stages, which are the same on a workstation and in a batch script."""

import sys
from pathlib import Path

from factual_dpo.sweep.plan import Sweep

TRAIN = ["-m", "factual_dpo.train"]


def train_arguments(recipe_file: Path, *, reference_only: bool = False) -> list[str]:
    """What follows `python` or the launcher."""
    return [*TRAIN, "--config", str(recipe_file), *(["--reference_only", "true"] if reference_only else [])]


def stage_command(stage: str, sweep: Sweep) -> list[str]:
    """The suite is named, since it may hold an import path, which `eval` does not take from a folder."""
    suite = [f"--suite={sweep.suite}"] if stage == "eval" and sweep.suite else []
    return [sys.executable, "-m", "factual_dpo", stage, str(sweep.folder.path), *suite]
