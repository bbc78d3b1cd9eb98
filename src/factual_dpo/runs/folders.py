"""The folders of a run and of a sweep: what each file is called, and how to read it without torch."""

import re
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from factual_dpo.errors import UserError
from factual_dpo.storage import is_locked, read_json, read_records, write_json

STOPPED_EXIT_CODE = 75  # EX_TEMPFAIL: saved on request, and the same command goes on from there
STAGING = ".partial-checkpoint"  # where a checkpoint lies until it is whole
RESUME_RECORD = "resume.json"  # in each checkpoint
JOBS_FOLDER = "jobs"  # what a sweep needs to start its runs; runs and reports never read it

Status = Literal["pending", "running", "stopped", "killed", "failed", "finished"]


class StoppedOnRequest(BaseException):
    """Training has saved and left off; any text says what a resume needs. Like Ctrl-C, it passes `except Exception`."""


def arm_name(factuality_lambda: float, label_flipping: bool) -> str:
    if label_flipping:
        return f"lambda-{factuality_lambda:g}"
    return f"lambda-{factuality_lambda:g}-unflipped" if factuality_lambda else "dpo"


def checkpoints_in(folder: Path) -> list[Path]:
    """Oldest first."""
    found = [path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name.partition("-")[2]))


@dataclass(frozen=True)
class Progress:
    status: Status = "pending"
    step: int = 0
    max_steps: int | None = None
    seconds_left: float | None = None
    error: str | None = None
    updated: float = field(default_factory=time.time)


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.recipe_file = self.path / "recipe.yaml"
        self.identity_file = self.path / "identity.json"
        self.progress_file = self.path / "progress.json"
        self.metrics_file = self.path / "metrics.jsonl"
        self.summary_file = self.path / "summary.json"
        self.tracking_file = self.path / "wandb.json"
        self.stop_file = self.path / "STOP"
        self.log_file = self.path / "train.log"
        self.eval_folder = self.path / "eval"

    @property
    def finished(self) -> bool:
        return self.summary_file.exists()

    @property
    def evaluated(self) -> bool:
        try:
            return bool(read_json(self.eval_folder / "summary.json").get("complete"))
        except (OSError, UserError):
            return False

    def summary(self) -> dict[str, Any]:
        return read_json(self.summary_file)

    def metrics(self) -> list[dict[str, Any]]:
        return read_records(self.metrics_file)

    def progress(self) -> Progress:
        """The last recorded progress, corrected by the facts: a summary means finished, a free lock means dead."""
        recorded = read_json(self.progress_file) if self.progress_file.exists() else {}
        recorded.pop("format_version", None)
        if self.finished:
            recorded.update(status="finished", seconds_left=None, error=None)
        elif is_locked(self.path):
            recorded.update(status="running", error=None)
        elif recorded.get("status") in ("running", "finished"):
            recorded.update(status="killed", seconds_left=None)
        return Progress(**recorded)

    def record(self, progress: Progress) -> None:
        write_json(self.progress_file, asdict(progress))


@dataclass(frozen=True)
class SweepRun:
    model: str  # the name of the model's folder
    arm: str  # "dpo" or "lambda-N"
    factuality_lambda: float
    seed: int
    variant: str | None = None

    @property
    def label(self) -> str:
        """The arm, told apart from the same arm of other variants."""
        return f"{self.arm}+{self.variant}" if self.variant else self.arm

    @property
    def name(self) -> str:
        """The run's folder, relative to the sweep's."""
        return f"{self.model}/{self.label}/seed-{self.seed}"


class SweepFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.manifest_file = self.path / "sweep.json"
        self.report_folder = self.path / "report"
        self.jobs_folder = self.path.resolve() / JOBS_FOLDER

    def manifest(self) -> dict[str, Any]:
        if not self.manifest_file.exists():
            raise UserError(f"{self.path} has no sweep.json, so it is not a sweep. Give a sweep's `output_dir`.")
        if "runs" not in (manifest := read_json(self.manifest_file, damaged={})):
            raise UserError(f"{self.manifest_file} is damaged or no sweep's. Move it away, and run the sweep again.")
        return manifest

    def runs(self) -> list[SweepRun]:
        """Every planned run, started or not."""
        return [SweepRun(**entry) for entry in self.manifest()["runs"]]

    def record(self, name: str, runs: list[SweepRun], **settings: Any) -> None:
        settings = {"grid": {}, "twins": {}, "about": {}} | settings
        write_json(self.manifest_file, {"name": name, **settings, "runs": [asdict(run) for run in runs]})

    def folder_of(self, run: SweepRun) -> RunFolder:
        return RunFolder(self.path / run.name)

    def base_eval_folder(self, model: str) -> Path:
        return self.path / model / "base" / "eval"

    def planned_recipe_file(self, run: SweepRun) -> Path:
        return self.jobs_folder / "recipes" / f"{run.name}.yaml"

    def reference_log_file(self, run: SweepRun) -> Path:
        return self.jobs_folder / f"reference-{run.model}{f'+{run.variant}' if run.variant else ''}.log"
