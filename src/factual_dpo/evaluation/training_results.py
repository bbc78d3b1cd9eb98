"""What training left in each run's folder."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from factual_dpo.data.yaml_files import read_yaml
from factual_dpo.errors import NewerFormatError, UserError
from factual_dpo.runs.folders import SweepFolder, SweepRun

# At the final step, on the validation pairs whose labels differ, factual answer first: they mean the same in every arm.
FINAL_METRICS = ("reward_margin", "accuracy", "factual_logratio", "hallucinated_logratio")
CURVES = ("loss", "labels_differ/margin", "labels_differ/factual_logratio")


@dataclass
class TrainedRun:
    run: SweepRun
    status: str = "damaged"  # until its files have been read
    step: int = 0
    max_steps: int | None = None
    error: str | None = None
    final: dict[str, float] = field(default_factory=dict)
    pairs_per_step: int | None = None
    training_pairs: dict[str, int] = field(default_factory=dict)
    curves: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=CURVES, dtype=float))  # by step
    is_sft: bool = False  # it compares no answers, so λ only chose what it imitates


@contextmanager
def skip_if_damaged(path: Path, sweep: SweepFolder, damaged: list[str]) -> Iterator[None]:
    """Read a result file inside this block: one that is torn, or is not ours, is added to `damaged`."""
    try:
        yield
    except NewerFormatError:
        raise  # a verdict without that file would mislead
    except (ValueError, KeyError, TypeError, AttributeError, OSError):
        damaged.append(str(path.relative_to(sweep.path)))


def read_trained_run(sweep: SweepFolder, run: SweepRun, damaged: list[str]) -> TrainedRun:
    folder, trained = sweep.folder_of(run), TrainedRun(run)
    with skip_if_damaged(folder.summary_file if folder.finished else folder.progress_file, sweep, damaged):
        if folder.finished:
            summary = folder.summary()
            steps, validation = int(summary["steps"]), summary.get("validation") or {}
            final = {name: validation.get(f"labels_differ/{name.removeprefix('reward_')}") for name in FINAL_METRICS}
            final = dict(pd.Series(final, dtype=float).dropna().items())
            pairs = dict(summary.get("data", {}).get("train", {}))
            trained = TrainedRun(run, "finished", steps, steps, None, final, summary.get("pairs_per_step"), pairs)
        else:
            progress = folder.progress()
            trained = TrainedRun(run, progress.status, progress.step, progress.max_steps, progress.error)
    with skip_if_damaged(folder.metrics_file, sweep, damaged):
        trained.curves = pd.DataFrame(folder.metrics(), columns=["step", *CURVES], dtype=float).groupby("step").last()
    with suppress(UserError, OSError):  # not started, or damaged
        trained.is_sft = read_yaml(folder.recipe_file).get("loss_type") in ("sft", ["sft"])
    return trained
