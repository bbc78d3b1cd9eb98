"""The report's figures and table as one W&B run, in the group of the sweep's other runs."""

from pathlib import Path
from typing import Any

from factual_dpo.decision.verdict import ModelVerdict


def log_summary(
    folder: Path,
    project: str,
    sweep_name: str,
    verdicts: list[ModelVerdict],
    plots: dict[str, Path],
    rows: list[dict[str, Any]],
) -> None:
    import wandb

    from factual_dpo.tracking import open_wandb_run

    config = {"sweep": sweep_name, "models": [verdict.model for verdict in verdicts]}
    with open_wandb_run(
        folder, project=project, group=sweep_name, name=f"{sweep_name}/report", config=config, job_type="report"
    ) as run:
        table = wandb.Table(columns=list(rows[0]), data=[list(row.values()) for row in rows])
        run.log({"results": table, **{name: wandb.Image(str(path)) for name, path in plots.items()}})
        run.summary.update({f"verdict/{verdict.model}": verdict.sentence for verdict in verdicts})
        run.summary.update({f"decision/{verdict.model}": verdict.decision for verdict in verdicts})
