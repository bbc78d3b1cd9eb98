"""Checkpoints that are whole or absent, that come on time, and a stop that all ranks make at one step."""

import shutil
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import rotate_checkpoints

from factual_dpo.runs.folders import StoppedOnRequest, checkpoints_in
from factual_dpo.storage import publish

STAGING = ".partial-checkpoint"


def last_checkpoint(folder: Path) -> Path | None:
    whole = [path for path in checkpoints_in(folder) if (path / TRAINER_STATE_NAME).exists()]
    return whole[-1] if whole else None


def publish_checkpoint(args: Any, state: Any) -> None:
    """Move the checkpoint that all ranks have written out of staging, and only then drop older ones."""
    folder, name = Path(args.output_dir), f"checkpoint-{state.global_step}"
    staged = folder / STAGING / name
    if args.should_save:
        state.save_to_json(staged / TRAINER_STATE_NAME)  # again, now that it names the best checkpoint's real place
        shutil.rmtree(folder / name, ignore_errors=True)
        publish(staged, folder / name)
        shutil.rmtree(folder / STAGING, ignore_errors=True)
        rotate_checkpoints(
            output_dir=str(folder),
            save_total_limit=args.save_total_limit,
            best_model_checkpoint=state.best_model_checkpoint,
        )


def on_any_rank(flag: bool, args: Any) -> bool:
    if args.world_size == 1:
        return flag
    votes = torch.tensor(float(flag), device=args.device)
    torch.distributed.all_reduce(votes)
    return bool(votes)


class CheckpointTimer(TrainerCallback):
    def __init__(self) -> None:
        self._last_saved = time.monotonic()

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._last_saved = time.monotonic()

    on_save = on_train_begin

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        overdue = time.monotonic() - self._last_saved > 60 * args.checkpoint_minutes
        if args.save_strategy != "no" and on_any_rank(overdue, args):
            control.should_save = True


class StopRequest(TrainerCallback):
    """Save and stop at the end of a step, once any rank has met a signal or the stop file."""

    def __init__(self, stop_file: Path) -> None:
        self._stop_file = stop_file
        self._training = self._signalled = self._stopping = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        on_main_thread = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1) if on_main_thread else ()
        previous = {number: signal.signal(number, self._on_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _on_signal(self, *_: Any) -> None:
        if not self._training:
            raise StoppedOnRequest  # there is nothing to save yet
        self._signalled = True

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._training = True

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        requested = on_any_rank(self._signalled or self._stop_file.exists(), args)
        if requested and state.global_step < state.max_steps:
            self._stopping = control.should_save = True

    def on_save(self, *_: Any, **__: Any) -> None:
        if self._stopping:
            raise StoppedOnRequest  # `should_training_stop` would make `train` return as if it had finished
