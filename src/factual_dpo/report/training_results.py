"""What training left in each run's folder."""

from dataclasses import dataclass, field

import pandas as pd

from factual_dpo.evaluation.results import gap_if_damaged
from factual_dpo.runs.folders import SweepFolder, SweepRun

# At the final step, on the validation pairs whose labels differ, factual answer first: they mean the same in every arm.
FINAL_METRICS = {
    "reward_margin": "labels_differ/margin",
    "accuracy": "labels_differ/accuracy",
    "factual_logratio": "labels_differ/factual_logratio",
    "hallucinated_logratio": "labels_differ/hallucinated_logratio",
}
CURVES = ("loss", "labels_differ/margin", "labels_differ/factual_logratio")
_DATA_COUNTS = ("read", "kept", "stored_flipped", "would_flip")


@dataclass
class TrainedRun:
    run: SweepRun
    status: str = "damaged"  # until its files have been read
    step: int = 0
    max_steps: int | None = None
    error: str | None = None
    final: dict[str, float] = field(default_factory=dict)
    training_pairs: dict[str, int] = field(default_factory=dict)
    curves: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=CURVES, dtype=float))  # by step


def read_trained_run(sweep: SweepFolder, run: SweepRun, gaps: list[str]) -> TrainedRun:
    folder, trained = sweep.folder_of(run), TrainedRun(run)
    if folder.finished:
        with gap_if_damaged(folder.summary_file, sweep, gaps):
            summary = folder.summary()
            validation = pd.Series(summary.get("validation") or {}).reindex(FINAL_METRICS.values()).astype(float)
            counts = summary.get("data", {}).get("train", {})
            trained = TrainedRun(
                run,
                "finished",
                step=int(summary["steps"]),
                max_steps=int(summary["steps"]),
                final=dict(validation.set_axis(list(FINAL_METRICS)).dropna().items()),
                training_pairs={name: int(counts[name]) for name in _DATA_COUNTS if name in counts},
            )
    else:
        with gap_if_damaged(folder.progress_file, sweep, gaps):
            progress = folder.progress()
            trained = TrainedRun(run, progress.status, progress.step, progress.max_steps, progress.error)
    with gap_if_damaged(folder.metrics_file, sweep, gaps):
        rows = pd.DataFrame(folder.metrics(), columns=["step", *CURVES], dtype=float)
        trained.curves = rows.groupby("step").last()
    return trained
