"""`factual-dpo status`: how far each run is, from its files and Slurm's queue. It imports nothing heavy."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from factual_dpo.console import notice, print_table, say
from factual_dpo.errors import UserError
from factual_dpo.runs.folders import RunFolder, SweepFolder
from factual_dpo.storage import is_locked
from factual_dpo.sweep.attempts import read_progress
from factual_dpo.sweep.queue import QueuedJob, queued_jobs, queued_runs

_QUEUE_PATIENCE_SECONDS = 3.0
_KILLED = "it ended without saving (a kill, a time limit or a lost node)"


@dataclass(frozen=True)
class RunStatus:
    name: str
    state: str  # pending, queued, running, stopped, killed, failed or finished
    step: int
    max_steps: int | None
    seconds_left: float | None
    cause: str | None
    log: Path
    job_id: str | None
    evaluated: bool


def sweep_status(output_dir: str | Path) -> list[RunStatus]:
    """The state of each run of a sweep, or of the one run in that folder."""
    sweep, alone = SweepFolder(output_dir), RunFolder(output_dir)
    if not sweep.manifest_file.exists() and (alone.progress_file.exists() or alone.finished):
        return [_status(alone.path.resolve().name, alone, None)]
    if not sweep.manifest_file.exists() and is_locked(sweep.jobs_folder):
        notice("The sweep is still checking and downloading its inputs. No run has started.")
        return []
    runs = sweep.runs()
    try:
        queued = queued_runs(queued_jobs(sweep.jobs_folder, timeout=_QUEUE_PATIENCE_SECONDS))
    except UserError as error:
        notice(f"{error} Queued runs show as pending.")
        queued = {}
    # Until it has its copy, a run is as far as the one that trains for it.
    sources = {name: twin["same_as"] for name, twin in sweep.manifest()["twins"].items()}
    names = [run.name if sweep.folder_of(run).finished else sources.get(run.name, run.name) for run in runs]
    return [
        _status(run.name, RunFolder(sweep.path / name), queued.get(name)) for run, name in zip(runs, names, strict=True)
    ]


def _status(name: str, folder: RunFolder, job: QueuedJob | None) -> RunStatus:
    progress = read_progress(folder)
    state: str = progress.status
    # Slurm knows better than the lock, which some shared file systems keep to one node.
    if job and state != "finished" and job.state != "COMPLETING":
        state = "queued" if job.state == "PENDING" else "running"
    return RunStatus(
        name=name,
        state=state,
        step=progress.step,
        max_steps=progress.max_steps,
        seconds_left=progress.seconds_left if state == "running" else None,
        cause={"failed": progress.error or "unknown", "killed": _KILLED}.get(state),
        log=folder.log_file,
        job_id=job.id if job else None,
        evaluated=folder.evaluated,
    )


def print_status(output_dir: Path, runs: Sequence[RunStatus]) -> None:
    rows = [
        (
            run.name,
            run.state,
            f"{run.step}/{run.max_steps}" if run.max_steps else "",
            "" if run.seconds_left is None else timedelta(seconds=round(run.seconds_left)),
            "yes" if run.evaluated else "",
            run.job_id or "",
        )
        for run in runs
    ]
    columns = 6 if any(run.job_id for run in runs) else 5
    header = ["run", "state", "step", "time left", "evaluated", "job"]
    print_table(str(output_dir), header[:columns], (row[:columns] for row in rows))
    say(", ".join(f"{count} {state}" for state, count in Counter(run.state for run in runs).items()))
    for run in runs:
        if run.cause:
            say(f"{run.name} {run.state}: {run.cause}" + (f"\n  log: {run.log}" if run.log.exists() else ""))
    if (page := SweepFolder(output_dir).report_folder / "index.html").exists():
        say(f"report: {page}")
