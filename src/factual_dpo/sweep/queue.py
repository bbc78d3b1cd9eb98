"""Slurm's client commands, and which of a folder's jobs it still holds."""

import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from factual_dpo.errors import UserError
from factual_dpo.storage import read_json

STAGES = ("draw", "sample", "prepare", "train", "answer", "eval", "report", "shards", "merge")
_PATIENCE_SECONDS = 120.0
_SINFO_SECONDS = 10.0


@dataclass(frozen=True)
class QueuedJob:
    id: str  # "123", or "123_4" for a task of an array
    state: str  # PENDING, RUNNING, COMPLETING, ...
    script: Path

    @property
    def stage(self) -> str:
        return self.script.stem

    @property
    def array_id(self) -> str:
        return self.id.partition("_")[0]


def require_slurm() -> None:
    for program in ("sbatch", "squeue", "scancel", "sinfo"):
        if shutil.which(program) is None:
            raise UserError(
                f"--slurm needs `{program}`, which is not on the PATH. Run this on a login node, or drop --slurm."
            )


def call(*command: str, timeout: float = _PATIENCE_SECONDS) -> str:
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=timeout
        )
    except subprocess.TimeoutExpired:
        raise UserError(f"`{command[0]}` did not answer in {timeout:g} s. Is Slurm's controller up?") from None
    if done.returncode:
        raise UserError(f"`{command[0]}` failed: {done.stderr.strip()}")
    return done.stdout


def cluster_has_gpus() -> bool:
    return "gpu" in call("sinfo", "--noheader", "--all", "--format=%G")


def node_sizes(partitions: str | None) -> list[tuple[int, int, str]]:
    """Each node's CPUs, megabytes and `Gres`, in these partitions or the default one. Empty if Slurm does not say."""
    try:
        listing = call("sinfo", "--noheader", "--all", "--Node", "--format=%P %c %m %G", timeout=_SINFO_SECONDS)
    except (UserError, OSError):
        return []
    return [
        (int(cpus), int(megabytes), gres)
        for name, cpus, megabytes, gres in re.findall(r"^(\S+) (\d+)\+? (\d+)\+? (.*)$", listing, re.MULTILINE)
        if (name.rstrip("*") in partitions.split(",") if partitions else name.endswith("*"))
    ]


def job_name(jobs_folder: Path, stage: str) -> str:
    return f"{re.sub(r'[^A-Za-z0-9._-]+', '-', jobs_folder.parent.name)[:40]}-{stage}"


def submissions(jobs_folder: Path) -> list[Path]:
    """Each submission keeps its scripts and logs in a numbered folder."""
    return sorted(jobs_folder.glob("slurm-[0-9][0-9][0-9][0-9]"))


def queued_jobs(jobs_folder: Path, timeout: float = _PATIENCE_SECONDS) -> list[QueuedJob]:
    """Jobs are known by their script's path. A stored id could be lost in a crash, or given to another job later."""
    if not submissions(jobs_folder) or shutil.which("squeue") is None:
        return []
    names = ",".join(job_name(jobs_folder, stage) for stage in STAGES)
    listing = call("squeue", "--noheader", "--all", "--array", f"--name={names}", "--format=%i %T %o", timeout=timeout)
    rows = (line.split(" ", 2) for line in listing.splitlines())
    jobs = (QueuedJob(row[0], row[1], Path(row[2])) for row in rows if len(row) == 3)
    return [job for job in jobs if job.script.parent.parent == jobs_folder]


def queued_runs(jobs: list[QueuedJob]) -> dict[str, QueuedJob]:
    """The training tasks among them, by the name of their run."""
    tasks = [job for job in jobs if job.stage == "train"]
    names = {script: read_json(script.with_suffix(".json"))["runs"] for script in {job.script for job in tasks}}
    return {names[job.script][int(job.id.partition("_")[2])]: job for job in tasks}
