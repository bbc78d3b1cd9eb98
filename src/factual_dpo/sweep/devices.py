"""How a run's processes start, and how a workstation's GPUs are shared among the runs that go side by side."""

import os
import socket
import sys
from dataclasses import dataclass
from pathlib import Path

from factual_dpo.data.yaml_files import read_yaml
from factual_dpo.errors import UserError
from factual_dpo.models.gpus import own_gpus

ACCELERATE = [sys.executable, "-m", "accelerate.commands.launch"]


@dataclass(frozen=True)
class Launch:
    """What a sweep needs to know of an accelerate config."""

    file: Path
    distributed: bool
    processes: int | None  # None: as many as there are GPUs
    same_network: bool
    is_sharded: bool = False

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
        return cls(file, distributed, processes, bool(values.get("same_network")), values["distributed_type"] == "FSDP")

    def command(self, processes: int, nodes: int = 1) -> list[str]:
        """The launcher, to which the caller adds where its ranks meet."""
        size = ["--num_processes", str(processes), "--num_machines", str(nodes)]
        return [*ACCELERATE, "--config_file", str(self.file), *size]


@dataclass(frozen=True)
class Slot:
    """Room for one run at a time."""

    gpus: tuple[str, ...]
    launch: Launch | None

    @property
    def environment(self) -> dict[str, str]:
        return {"CUDA_VISIBLE_DEVICES": ",".join(self.gpus)} if self.gpus else {}

    @property
    def processes(self) -> int:
        return (self.launch.processes or len(self.gpus) or 1) if self.launch else 1

    def launcher(self) -> list[str]:
        if self.launch is None:
            return [sys.executable]
        return [*self.launch.command(self.processes), "--main_process_port", str(_free_port())]

    def __str__(self) -> str:
        return f"GPU {','.join(self.gpus)}" if self.gpus else "the CPU"


def visible_gpus() -> list[str]:
    """Ours, as CUDA_VISIBLE_DEVICES names them."""
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [chosen.split(",")[index].strip() if chosen else str(index) for index in own_gpus()]


def processes_for(launch: Launch | None, use_cpu: bool) -> int:
    """How many train each run on this machine."""
    return Slot(tuple(visible_gpus() if launch and not use_cpu else ()), launch).processes


def divide(gpus: list[str], launch: Launch | None) -> list[Slot]:
    if not gpus:
        return [Slot((), launch)]
    each = (launch.processes or len(gpus)) if launch else 1
    if launch and each > len(gpus):
        raise UserError(
            f"`launch`: {launch.file} starts {each} processes, and this machine shows {len(gpus)} GPUs. "
            "Lower its `num_processes`."
        )
    return [Slot(tuple(gpus[first : first + each]), launch) for first in range(0, len(gpus) - each + 1, each)]


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
