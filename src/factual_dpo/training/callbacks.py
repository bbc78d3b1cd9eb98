"""Callbacks that tell how a run goes, in its files and in the terminal, and the one that stops it early."""

import time
from typing import Any

from tqdm.auto import tqdm
from transformers import ProgressCallback, TrainerCallback

from factual_dpo.recipes.recipe import Recipe
from factual_dpo.runs.folders import Progress, RunFolder
from factual_dpo.storage import append_records, write_records

_EVALUATIONS = 0.1  # of the run, between two of them


class MetricsFile(TrainerCallback):
    """One row for each logged step, also across a resume."""

    def __init__(self) -> None:
        self._folder: RunFolder | None = None
        self._last_step = -1

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_world_process_zero:
            self._folder = RunFolder(args.output_dir)
            # From the checkpoint, which may be another folder's; the steps after it are about to be taken again.
            rows: dict[int, dict[str, Any]] = {}
            for logs in state.log_history:
                if "train_runtime" not in logs:
                    rows.setdefault(logs["step"], {"step": logs["step"]}).update(logs)
            write_records(self._folder.metrics_file, rows.values())
            self._last_step = max(rows, default=-1)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if self._folder is None or "train_runtime" in logs:  # the closing totals belong to no step
            return
        row = {"step": state.global_step, **logs}
        if state.global_step == self._last_step:
            *earlier, last = self._folder.metrics()
            write_records(self._folder.metrics_file, [*earlier, last | row])
        else:
            append_records(self._folder.metrics_file, [row])
        self._last_step = state.global_step


class ProgressFile(TrainerCallback):
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._started, self._first_step = 0.0, 0

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._started, self._first_step = time.monotonic(), state.global_step
        self.on_step_end(args, state, control)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_world_process_zero:
            taken, left = state.global_step - self._first_step, state.max_steps - state.global_step
            seconds_left = (time.monotonic() - self._started) / taken * left if taken else None
            self._folder.record(Progress("running", state.global_step, state.max_steps, seconds_left))


class BriefProgress(ProgressCallback):
    """A bar with the few figures that matter, where transformers would print every metric at every log."""

    _SHOWN = ("loss", "rewards/margins", "labels_differ/accuracy", "labels_differ/factual_logratio")

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_world_process_zero:
            self.current_step = state.global_step
            self.training_bar = tqdm(
                total=state.max_steps, initial=state.global_step, desc="Training", disable=args.disable_tqdm
            )

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        for prefix, title in (("", "train"), ("eval_", "validation")):
            figures = ", ".join(f"{name} {logs[prefix + name]:.3f}" for name in self._SHOWN if prefix + name in logs)
            if not figures or not state.is_world_process_zero:
                continue
            if prefix or args.disable_tqdm:
                tqdm.write(f"step {state.global_step}, {title}: {figures}")
            else:
                self.training_bar.set_postfix_str(figures)


def early_stopping_arguments(recipe: Recipe) -> dict[str, Any]:
    """The best weights must be in a checkpoint, so one is saved at each evaluation."""
    if recipe.schedule.early_stopping_patience is None:
        return {}
    strategy = "epoch" if recipe.passed_on["eval_strategy"] == "epoch" else "steps"
    steps = recipe.passed_on["eval_steps"] or _EVALUATIONS
    timing = {"eval_strategy": strategy, "save_strategy": strategy, "eval_steps": steps, "save_steps": steps}
    return timing | {"load_best_model_at_end": True}


class EarlyStopping(TrainerCallback):
    """It counts in the run's log, which checkpoints hold. transformers' own would start from 0 after a resume."""

    def __init__(self, patience: int) -> None:
        self._patience = patience

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        name, sign = f"eval_{args.metric_for_best_model.removeprefix('eval_')}", -1 if args.greater_is_better else 1
        values = list(
            {row["step"]: sign * row[name] for row in state.log_history if name in row and row["step"]}.values()
        )
        if values and len(values) - 1 - values.index(min(values)) >= self._patience:
            control.should_training_stop = True

    on_train_begin = on_evaluate  # the last checkpoint may be that of the stop
