"""The command lines of a sweep's stages, which are the same on a workstation and in a batch script."""

import sys
from dataclasses import dataclass
from pathlib import Path

from factual_dpo.data.yaml_files import read_yaml
from factual_dpo.errors import UserError
from factual_dpo.sweep.plan import Sweep

TRAIN = ["-m", "factual_dpo.train"]
ACCELERATE = [sys.executable, "-m", "accelerate.commands.launch"]


@dataclass(frozen=True)
class Launch:
    """What a sweep needs to know of an accelerate config."""

    file: Path
    distributed: bool
    processes: int | None  # None: as many as there are GPUs
    same_network: bool

    @classmethod
    def read(cls, file: Path) -> "Launch":
        values = read_yaml(file)
        if "distributed_type" not in values:
            raise UserError(f"`launch`: {file} has no `distributed_type`, so it is not an accelerate config.")
        distributed = values["distributed_type"] not in ("NO", False)
        processes = values.get("num_processes") if distributed else 1
        if processes in ("auto", -1):
            processes = None
        if processes is not None and (not isinstance(processes, int) or processes < 1):
            raise UserError(f"`launch`: `num_processes` in {file} must be 1 or more, or `auto`.")
        return cls(file, distributed, processes, bool(values.get("same_network")))

    def command(self, processes: int, nodes: int = 1) -> list[str]:
        """The launcher, to which the caller adds where its ranks meet."""
        size = ["--num_processes", str(processes), "--num_machines", str(nodes)]
        return [*ACCELERATE, "--config_file", str(self.file), *size]


def train_arguments(recipe_file: Path, *, reference_only: bool = False) -> list[str]:
    """What follows `python` or the launcher."""
    return [*TRAIN, "--config", str(recipe_file), *(["--reference_only", "true"] if reference_only else [])]


def stage_command(stage: str, sweep: Sweep) -> list[str]:
    """The suite is named, since it may hold an import path, which `eval` does not take from a folder."""
    suite = [f"--suite={sweep.suite}"] if stage == "eval" and sweep.suite else []
    return [sys.executable, "-m", "factual_dpo", stage, str(sweep.folder.path), *suite]
