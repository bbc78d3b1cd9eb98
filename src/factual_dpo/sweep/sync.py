"""`factual-dpo sync`: upload what jobs without a network logged to W&B offline."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from factual_dpo.console import notice, say
from factual_dpo.errors import UserError
from factual_dpo.runs import SweepFolder
from factual_dpo.storage import is_locked
from factual_dpo.sweep import processes
from factual_dpo.sweep.layout import jobs_folder
from factual_dpo.sweep.queue import queued_jobs

_WATCH_SECONDS = 120.0
# W&B retries an unreachable server for far longer than anyone waits.
_PATIENCE_SECONDS = 60.0
_PATIENCE_SECONDS_A_FILE = 10.0


def sync_runs(output_dir: str | Path, *, watch: bool = False) -> int:
    """Upload each offline log under the folder that is new or has grown, and return how many there were.

    With `watch`, do so every two minutes until nothing is running or queued there.
    """
    folder = Path(output_dir).resolve()
    if not folder.is_dir():
        raise UserError(f"There is no folder {output_dir}. Give the `output_dir` of a sweep or of a run.")
    uploaded: set[Path] = set()
    while True:
        going_on = watch and _is_active(folder)  # asked first, so that the last pass sees the last lines
        if files := _new_logs(folder):
            try:
                _upload(files)
                uploaded.update(files)
            except UserError as error:
                if not (going_on and uploaded):  # a failure of the first try is a wrong set-up, not a blip
                    raise
                notice(f"{error} Trying again later.")
        if not going_on:
            break
        time.sleep(_WATCH_SECONDS)
    say(f"Uploaded {len(uploaded)} offline W&B logs." if uploaded else f"No offline W&B log in {output_dir} is new.")
    return len(uploaded)


def _is_active(folder: Path) -> bool:
    sweep = SweepFolder(folder)
    runs = [sweep.folder_of(run).path for run in sweep.runs()] if sweep.manifest_file.exists() else []
    if any(map(is_locked, [folder, jobs_folder(sweep), *runs])):
        return True
    try:
        return bool(queued_jobs(jobs_folder(sweep)))
    except UserError as error:
        notice(str(error))
        return True


def _marker(log: Path) -> Path:
    return log.with_suffix(".wandb.synced")


def _new_logs(folder: Path) -> list[Path]:
    logs = sorted(folder.glob("**/offline-run-*/*.wandb"))
    return [log for log in logs if not _marker(log).exists() or log.stat().st_mtime > _marker(log).stat().st_mtime]


def _upload(logs: Sequence[Path]) -> None:
    """W&B marks a log as done even while its run goes on. Dating the mark by the log shows when it has grown."""
    read_at = {log: log.stat().st_mtime_ns for log in logs}
    for log in logs:
        _marker(log).unlink(missing_ok=True)
    patience = _PATIENCE_SECONDS + _PATIENCE_SECONDS_A_FILE * len(logs)
    command = [sys.executable, "-m", "wandb", "sync", *map(str, logs)]
    process = processes.start(command, {"WANDB_MODE": "online"}, log_file=None)
    try:
        process.wait(patience)
    except subprocess.TimeoutExpired:
        raise UserError(
            f"W&B did not take the logs in {patience:g} s. Check this machine's network; the same command goes on."
        ) from None
    finally:
        processes.end(process)
        for log in logs:
            if _marker(log).exists():
                os.utime(_marker(log), ns=(read_at[log], read_at[log]))
    if refused := [log for log in logs if not _marker(log).exists()]:
        raise UserError(
            f"W&B did not take {len(refused)} of {len(logs)} logs, such as {refused[0]}; its reason is above. "
            "If this machine is not logged in, run `wandb login`."
        )
