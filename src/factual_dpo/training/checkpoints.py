"""Checkpoints that are whole or absent, that come on time, and a stop that all ranks make at one step."""

import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import broadcast_object_list
from transformers import TrainerCallback
from transformers.trainer import TRAINER_STATE_NAME

from factual_dpo.errors import UserError
from factual_dpo.runs.folders import STAGING, StoppedOnRequest, checkpoints_in
from factual_dpo.storage import publish


def publish_checkpoint(args: Any, state: Any, seal: Callable[[Path], None]) -> None:
    """Move the checkpoint that all ranks have written out of staging, and only then drop older ones."""
    folder, name = Path(args.output_dir), f"checkpoint-{state.global_step}"
    staged = folder / STAGING / name
    if args.should_save:
        state.save_to_json(staged / TRAINER_STATE_NAME)  # again, now that it names the best checkpoint's real place
        seal(staged)
        shutil.rmtree(folder / name, ignore_errors=True)
        publish(staged, folder / name)
        shutil.rmtree(folder / STAGING, ignore_errors=True)
        if (args.save_total_limit or 0) > 0:
            _drop_oldest(args, folder / name, state.best_model_checkpoint)


def _drop_oldest(args: Any, newest: Path, best: str | None) -> None:
    """transformers would take the highest number for the newest, though that one may be damaged or another run's."""
    named = args.resume_from_checkpoint  # the user's input: it is neither counted nor removed
    counted = [path for path in checkpoints_in(newest.parent) if path.resolve() != Path(str(named)).resolve()]
    spare = [path for path in counted if path not in (newest, Path(best or newest))]
    for path in spare[: max(len(counted) - args.save_total_limit, 0)]:
        shutil.rmtree(path, ignore_errors=True)


def on_main_rank(args: Any, action: Callable[[], Any]) -> Any:
    """Its result, or its refusal, on every rank: the others must not wait for a rank that has given up."""
    outcome: list[Any] = [None, None]
    if args.process_index == 0:
        try:
            outcome[0] = action()
        except (UserError, OSError) as error:
            outcome[1] = error if isinstance(error, UserError) else UserError(str(error))
    result, refusal = broadcast_object_list(outcome)
    if refusal:
        raise refusal from None
    return result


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

    def on_save(self, args: Any, *_: Any, **__: Any) -> None:
        if not self._stopping:
            return
        way_on = ""
        if args.save_only_model:
            way_on = "The weights are saved, but with `save_only_model` the run cannot be resumed."
        elif self._stop_file.exists():
            way_on = f"Remove {self._stop_file}, and the same command goes on from the last checkpoint."
        raise StoppedOnRequest(way_on)  # `should_training_stop` would make `train` return as if it had finished
