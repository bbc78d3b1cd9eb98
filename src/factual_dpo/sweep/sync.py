"""`factual-dpo sync`: upload what jobs without a network logged to W&B offline."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Sequence
from contextlib import closing, suppress
from itertools import groupby
from pathlib import Path

from factual_dpo.console import notice, say
from factual_dpo.errors import UserError
from factual_dpo.runs.folders import SweepFolder
from factual_dpo.storage import is_locked
from factual_dpo.sweep import processes
from factual_dpo.sweep.queue import queued_jobs, queued_runs

_WANDB = [sys.executable, "-m", "wandb"]
_ONLINE = {"WANDB_MODE": "online", "WANDB_SILENT": "false"}
_WATCH_SECONDS = 60.0
# W&B retries an unreachable server for far longer than anyone waits.
_PATIENCE_SECONDS = 60.0
_PATIENCE_SECONDS_A_FILE = 10.0


def sync_runs(output_dir: str | Path, *, watch: bool = False) -> int:
    """Upload each offline log under the folder that is new or has grown, and return how many there were.

    With `watch`, follow the running ones as they are written, until nothing is running or queued there.
    """
    folder = Path(output_dir).resolve()
    if not folder.is_dir():
        raise UserError(f"There is no folder {output_dir}. Give the `output_dir` of a sweep or of a run.")
    uploaded: set[Path] = set()
    with closing(_Followers()) as followers:
        while True:
            # Asked first, so that the last pass sees the last lines.
            going_on, running = _activity(folder) if watch else (False, set())
            live = {log for run in running for log in _logs(run)[-1:]}
            uploaded.update(followers.keep_only(live))
            new = [log for log in _logs(folder) if _is_new(log)]
            try:
                _upload([log for log in new if log not in live])
                uploaded.update(log for log in new if log not in live)
                followers.follow([log for log in new if log in live])
            except UserError as error:
                if not (going_on and uploaded):  # a failure of the first try is a wrong set-up, not a blip
                    raise
                notice(f"{error} Trying again later.")
            if not going_on:
                break
            time.sleep(_WATCH_SECONDS)
    say(f"Uploaded {len(uploaded)} offline W&B logs." if uploaded else f"No offline W&B log in {output_dir} is new.")
    return len(uploaded)


class _Followers:
    """W&B's live uploader for each growing log. Uploading such a log again and again would repeat its rows."""

    def __init__(self) -> None:
        self.processes: dict[Path, subprocess.Popen[bytes]] = {}

    def follow(self, logs: Sequence[Path]) -> None:
        for log in logs:
            if log not in self.processes:
                _marker(log).unlink(missing_ok=True)
                self.processes[log] = processes.start([*_WANDB, "beta", "sync", "--live", str(log)], _ONLINE, None)

    def keep_only(self, live: Collection[Path]) -> list[Path]:
        """Returns the logs that were followed to their end. The follower of a killed run would wait for ever."""
        ended = [log for log in self.processes if log not in live]
        for log in ended:
            with suppress(subprocess.TimeoutExpired):
                self.processes[log].wait(_PATIENCE_SECONDS)
            processes.end(self.processes.pop(log))
        return [log for log in ended if not _is_new(log)]

    def close(self) -> None:
        for process in self.processes.values():
            processes.end(process)


def _activity(folder: Path) -> tuple[bool, set[Path]]:
    """Whether more is to come, and the folders of the runs that are training now."""
    sweep = SweepFolder(folder)
    runs = [sweep.folder_of(run).path for run in sweep.runs()] if sweep.manifest_file.exists() else [folder]
    running = set(filter(is_locked, runs))
    try:
        jobs = queued_jobs(sweep.jobs_folder)
    except UserError as error:
        notice(str(error))
        return True, running
    running |= {folder / name for name, job in queued_runs(jobs).items() if job.state == "RUNNING"}
    return bool(jobs or running or is_locked(sweep.jobs_folder)), running


def _marker(log: Path) -> Path:
    return log.with_suffix(".wandb.synced")


def _logs(folder: Path) -> list[Path]:
    """Each run's in the order of their starts, which their names hold."""
    return sorted(folder.glob("**/offline-run-*/*.wandb"))


def _is_new(log: Path) -> bool:
    written = log.stat()
    return written.st_size > 0 and (not _marker(log).exists() or written.st_mtime > _marker(log).stat().st_mtime)


def _upload(logs: Sequence[Path]) -> None:
    """A resumed run has a log for each start. They go in order, each in a call of its own, past any torn one."""
    queues = [list(starts) for _, starts in groupby(logs, key=lambda log: log.parents[1])]
    refused: list[Path] = []
    while queues:
        refused += _upload_together([queue[0] for queue in queues])
        queues = [queue[1:] for queue in queues if queue[1:] and queue[0] not in refused]
    if refused:
        raise UserError(
            f"W&B did not take {len(refused)} logs, such as {refused[0]}; its reason is above. "
            "If this machine is not logged in, run `wandb login`."
        )


def _upload_together(logs: Sequence[Path]) -> list[Path]:
    """Returns the refused ones. W&B's mark on the others is dated by the log, which shows when the log has grown."""
    read_at = {log: log.stat().st_mtime_ns for log in logs}
    for log in logs:
        _marker(log).unlink(missing_ok=True)
    lines = _call_wandb(logs)
    for log in logs:
        # The log of a live or a killed run ends in the middle of a record. W&B sends all before it, and complains.
        torn = [line for line in lines if log.parent.name in line and "incomplete record" in line]
        lines = [line for line in lines if line not in torn]
        if torn or _marker(log).exists():
            _marker(log).touch()
            os.utime(_marker(log), ns=(read_at[log], read_at[log]))
    notice("\n".join(lines))
    return [log for log in logs if not _marker(log).exists()]


def _call_wandb(logs: Sequence[Path]) -> list[str]:
    patience = _PATIENCE_SECONDS + _PATIENCE_SECONDS_A_FILE * len(logs)
    with tempfile.NamedTemporaryFile() as output:
        process = processes.start([*_WANDB, "sync", *map(str, logs)], _ONLINE, Path(output.name))
        try:
            process.wait(patience)
        except subprocess.TimeoutExpired:
            raise UserError(
                f"W&B did not take the logs in {patience:g} s. Check this machine's network; the same command goes on."
            ) from None
        finally:
            processes.end(process)
        return output.read().decode(errors="replace").splitlines()
