"""`factual-dpo aggregate`: which way of combining step scores tells correct answers from incorrect ones?"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from factual_dpo import storage
from factual_dpo.errors import UserError
from factual_dpo.figures import save_figure
from factual_dpo.labelling.aggregate_figure import draw_histograms
from factual_dpo.labelling.aggregate_rows import JudgedAnswers, read_judged_answers
from factual_dpo.labelling.aggregate_statistics import (
    aurocs_with_intervals,
    best_of_n,
    choosing_half,
    held_out_threshold,
)
from factual_dpo.verifiers.aggregation import (
    DEFAULT_RULE,
    RULES,
    THRESHOLD_FILE,
    Threshold,
    aggregate,
    log_product,
    write_threshold,
)


def aggregate_scores(
    scores: str | Path,
    output_dir: str | Path,
    *,
    columns: Mapping[str, str] | None = None,
    wandb_project: str | None = None,
) -> dict[str, Any]:
    """Compare the six rules on a file of scored answers whose correctness is known, and return the summary.

    Writes `summary.json`, `histograms.png`, `histograms.pdf` and `threshold.json`, which `label` takes.
    """
    folder = Path(output_dir).expanduser()
    summary_file = folder / "summary.json"
    if summary_file.exists() and b'"auroc"' not in summary_file.read_bytes():
        raise UserError(f"{summary_file} is another command's result. Choose another --output_dir.")
    answers = read_judged_answers(scores, columns)
    values = {rule: np.array([aggregate(steps, rule) for steps in answers.step_scores]) for rule in RULES}
    summary = _summarise(answers, values)
    with storage.locked(folder):
        picture, _ = save_figure(draw_histograms(values, answers.correct, summary["auroc"]), folder / "histograms")
        threshold = summary["rules"][summary["best_rule"]]["threshold"]
        if threshold is None:
            (folder / THRESHOLD_FILE).unlink(missing_ok=True)  # an earlier file's would be taken for this one's
        else:
            write_threshold(folder / THRESHOLD_FILE, Threshold(summary["best_rule"], threshold))
        storage.write_json(summary_file, summary)
    if wandb_project:
        _log_to_wandb(folder, wandb_project, Path(scores).name, summary, picture)
    return summary


def _summarise(answers: JudgedAnswers, values: Mapping[str, np.ndarray]) -> dict[str, Any]:
    correct, question = answers.correct, answers.question
    rankings = {
        **values,
        "product": np.array([log_product(steps) for steps in answers.step_scores]),
        "step_count": np.array([len(steps) for steps in answers.step_scores]),
    }
    aurocs = aurocs_with_intervals(rankings, correct, question)
    chooses = choosing_half(correct, question)
    summary = {
        "answers": len(correct),
        "correct": int(correct.sum()),
        "unscored": answers.unscored,
        "questions": int(question.max()) + 1,
        "auroc": {rule: aurocs[rule][0] for rule in RULES},
        "best_rule": max(RULES, key=lambda rule: (aurocs[rule][0], rule == DEFAULT_RULE)),
        "rules": {
            rule: {
                "interval": aurocs[rule][1],
                "best_of_n": best_of_n(rankings[rule], correct, question),
                **held_out_threshold(values[rule], correct, chooses),
            }
            for rule in RULES
        },
        "step_count": {"auroc": aurocs["step_count"][0], "interval": aurocs["step_count"][1]},
        "best_of_n": {
            "random": best_of_n(np.zeros(len(correct)), correct, question),
            "oracle": best_of_n(correct.astype(float), correct, question),
        },
    }
    return summary | {"warnings": _warnings(summary)}


def _warnings(summary: Mapping[str, Any]) -> list[str]:
    rule = summary["best_rule"]
    best, by_length = summary["rules"][rule], summary["step_count"]["auroc"]
    lowest = best["interval"][0] if best["interval"] else summary["auroc"][rule]
    warnings = []
    if lowest <= 0.5:
        warnings.append(
            "No rule is clearly better than chance. Try another verifier before you label with these scores, "
            "and check that a high score means a good step."
        )
    elif lowest <= max(by_length, 1 - by_length):
        warnings.append(
            f"The best rule, {rule}, is not clearly better than counting steps. Its labels may teach length, not truth."
        )
    if best["threshold"] is None:
        warnings.append(
            f"There are too few questions to choose a threshold on one half and measure it on the other, so there is "
            f"no {THRESHOLD_FILE}. Each half needs a correct and an incorrect answer."
        )
    return warnings


def _log_to_wandb(folder: Path, project: str, name: str, summary: Mapping[str, Any], picture: Path) -> None:
    import wandb

    from factual_dpo.tracking import open_wandb_run

    config = {"scores": name, "answers": summary["answers"], "questions": summary["questions"]}
    with open_wandb_run(folder, project=project, name=f"aggregate-{name}", config=config, job_type="aggregate") as run:
        aurocs = {f"auroc/{rule}": value for rule, value in summary["auroc"].items()}
        run.log(aurocs | {"auroc/step_count": summary["step_count"]["auroc"], "histograms": wandb.Image(str(picture))})
