"""A sweep on one machine: reference passes, then the runs side by side, then evaluation and the report."""

import signal
import subprocess
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TaskID, TextColumn
from rich.progress import Progress as Bars

from factual_dpo.console import notice
from factual_dpo.errors import UserError
from factual_dpo.runs.folders import STOPPED_EXIT_CODE, RunFolder
from factual_dpo.runs.twins import copy_twins
from factual_dpo.storage import is_locked
from factual_dpo.sweep import commands, processes
from factual_dpo.sweep.attempts import begin_attempt, describe_exit, end_attempt, read_progress
from factual_dpo.sweep.devices import Slot
from factual_dpo.sweep.plan import Sweep
from factual_dpo.sweep.planned_runs import PlannedRun

_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class _Task:
    name: str
    arguments: list[str]
    log_file: Path
    folder: RunFolder | None = None  # a reference pass has none

    @property
    def busy_elsewhere(self) -> bool:
        return self.folder is not None and is_locked(self.folder.path)


@dataclass(frozen=True)
class _Child:
    task: _Task
    process: subprocess.Popen[bytes]
    bar: TaskID


@dataclass(frozen=True)
class SweepResult:
    output_dir: Path
    failures: dict[str, str] = field(default_factory=dict)  # a run's or a stage's name, and the cause
    stopped: bool = False  # on request; the same call goes on from there
    job_ids: dict[str, str] = field(default_factory=dict)  # by stage, for a submission to Slurm

    @property
    def exit_code(self) -> int:
        return 1 if self.failures else STOPPED_EXIT_CODE if self.stopped else 0


def run_locally(
    plan: Sweep,
    references: Sequence[PlannedRun],
    todo: Sequence[PlannedRun],
    slots: Sequence[Slot],
    stages: Sequence[str],
) -> SweepResult:
    sweep = plan.folder
    reference_tasks = [
        _Task(
            f"reference log-probs of {entry.run.model}",
            commands.train_arguments(entry.recipe_file, reference_only=True),
            sweep.reference_log_file(entry.run),
        )
        for entry in references
    ]
    run_tasks = [
        _Task(entry.run.name, commands.train_arguments(entry.recipe_file), entry.folder.log_file, entry.folder)
        for entry in todo
    ]
    with processes.stop_signals() as signals:
        pool = _Pool(slots, signals)
        pool.run(reference_tasks)
        pool.run(run_tasks)
        copy_twins(sweep)
        for stage in stages:
            if not signals and any(sweep.folder_of(run).finished or stage == "report" for run in sweep.runs()):
                exit_code = _run_stage(commands.stage_command(stage, plan), signals)
                if exit_code and not signals:
                    pool.failures[stage] = f"exit code {exit_code}; its message is above"
    return SweepResult(sweep.path, pool.failures, stopped=pool.stopped or bool(signals))


def _run_stage(command: list[str], signals: list[int]) -> int:
    """Evaluation keeps each item as it goes, so it is simply ended on request."""
    process = processes.start(command, {}, log_file=None)
    try:
        while process.poll() is None and not signals:
            time.sleep(_POLL_SECONDS)
    finally:
        processes.end(process)
    return process.returncode


class _Pool:
    """Keeps every slot busy until the tasks are done or a signal says to stop."""

    def __init__(self, slots: Sequence[Slot], signals: list[int]) -> None:
        self.slots, self.signals = slots, signals
        self.failures: dict[str, str] = {}
        self.stopped = False
        self.children: dict[Slot, _Child] = {}
        self.waiting: deque[_Task] = deque()
        self.put_back: set[str] = set()
        self.signals_obeyed = 0
        console = Console(stderr=True)
        columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
        self.bars = Bars(*columns, console=console, transient=True, disable=not console.is_terminal)

    def run(self, tasks: Sequence[_Task]) -> None:
        self.waiting = deque(tasks)
        for task in tasks:
            if task.busy_elsewhere:
                notice(f"{task.name} is already running in another process; the report will wait for it.")
        try:
            with self.bars:
                while self.children or (self.waiting and not self.signals):
                    self._start_what_fits()
                    time.sleep(_POLL_SECONDS)
                    self._obey_signals()
                    self._collect()
        finally:
            for child in self.children.values():
                processes.end(child.process)

    def _start_what_fits(self) -> None:
        for _ in range(len(self.waiting)):
            free = [slot for slot in self.slots if slot not in self.children]
            if not free or self.signals:
                return
            task = self.waiting.popleft()
            try:
                if task.busy_elsewhere:
                    self.waiting.append(task)
                elif not (task.folder and task.folder.finished):
                    self._start(task, free[0])
            except (OSError, UserError) as error:  # one unwritable folder does not stop the others
                self._fail(task, str(error))

    def _start(self, task: _Task, slot: Slot) -> None:
        if task.folder:
            begin_attempt(task.folder)
        process = processes.start([*slot.launcher(), *task.arguments], slot.environment, task.log_file)
        self.children[slot] = _Child(task, process, self.bars.add_task(task.name, total=None))
        notice(f"started {task.name} on {slot}")

    def _obey_signals(self) -> None:
        if len(self.signals) == self.signals_obeyed:
            return
        # Only a second Ctrl-C gives up on saving: `timeout` and a closing terminal send their signal twice.
        impatient = self.signals_obeyed > 0 and self.signals[-1] == signal.SIGINT
        self.signals_obeyed = len(self.signals)
        for child in self.children.values():
            if child.task.folder:
                child.task.folder.stop_file.touch()
            if impatient or not child.task.folder:
                processes.end(child.process)
        if not impatient:
            notice("Stopping: each run saves at the end of its step. Press Ctrl-C again to end them without saving.")

    def _collect(self) -> None:
        for slot, child in list(self.children.items()):
            exit_code = child.process.poll()
            if exit_code is not None:
                del self.children[slot]
                self.bars.remove_task(child.bar)
                self._conclude(child.task, exit_code)
            elif child.task.folder and not self.bars.disable:
                with suppress(OSError):
                    progress = read_progress(child.task.folder)
                    self.bars.update(child.bar, completed=progress.step, total=progress.max_steps)

    def _conclude(self, task: _Task, exit_code: int) -> None:
        if task.folder is None:
            if exit_code and not self.signals:
                cause = describe_exit(exit_code, task.log_file)
                notice(f"The {task.name} failed ({cause}; see {task.log_file}). Its runs will try for themselves.")
            return
        try:
            progress = end_attempt(task.folder, exit_code)
        except (OSError, UserError) as error:
            self._fail(task, f"{describe_exit(exit_code, task.log_file)}; {error}")
            return
        if progress.status == "finished":
            notice(f"finished {task.name}; {len(self.waiting) + len(self.children)} to go")
        elif progress.status == "stopped":
            self.stopped = True
            notice(f"stopped {task.name} at step {progress.step}")
        elif progress.status == "running" and task.name not in self.put_back:
            # Another process got there first, or a rank has outlived its launcher.
            notice(f"{task.name} is running in another process; the report will wait for it.")
            self.put_back.add(task.name)
            self.waiting.append(task)
        else:
            self._fail(task, progress.error or describe_exit(exit_code, task.log_file))

    def _fail(self, task: _Task, cause: str) -> None:
        self.failures[task.name] = cause
        notice(f"failed {task.name}: {cause}\n  log: {task.log_file}")
