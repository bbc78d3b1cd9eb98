"""`factual-dpo aggregate`: which way of combining step scores tells correct answers from incorrect ones?"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from factual_dpo import storage
from factual_dpo.claim import claim
from factual_dpo.figures import save_figure
from factual_dpo.labelling.scored_answers import ScoredAnswers, read_scored_answers
from factual_dpo.labelling.separation import aurocs_with_intervals, best_of_n, choosing_half, held_out_threshold
from factual_dpo.verifiers.rules import DEFAULT_RULE, RULES, THRESHOLD_FILE, Rule, aggregate, log_product

_TITLES = {
    "last": "Last PRM score",
    "mean": "Average of PRM scores",
    "min": "Minimum of PRM scores",
    "product": "Product of PRM scores",
    "sum": "Sum of PRM scores",
    "max": "Maximum of PRM scores",
}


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
    written = ["summary.json", THRESHOLD_FILE, "histograms.png", "histograms.pdf"]
    claim(folder, written, [scores], by="aggregate", dry_run=True)
    answers = read_scored_answers(scores, columns)
    values = {rule: np.array([aggregate(steps, rule) for steps in answers.step_scores]) for rule in RULES}
    summary = _summarise(answers, values)
    with storage.locked(folder):
        claim(folder, written, by="aggregate", proof=["histograms.pdf"])
        storage.write_json(folder / "summary.json", summary)
        picture, _ = save_figure(draw_histograms(values, answers.correct, summary["auroc"]), folder / "histograms")
        threshold = summary["rules"][summary["best_rule"]]["threshold"]
        if threshold is None:
            (folder / THRESHOLD_FILE).unlink(missing_ok=True)  # an earlier file's would be taken for this one's
        else:
            Rule(summary["best_rule"], threshold).write(folder / THRESHOLD_FILE)
    if wandb_project:
        _log_to_wandb(folder, wandb_project, Path(scores).name, summary, picture)
    return summary


def _summarise(answers: ScoredAnswers, values: Mapping[str, np.ndarray]) -> dict[str, Any]:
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


def draw_histograms(values: Mapping[str, np.ndarray], correct: np.ndarray, auroc: Mapping[str, float]) -> Figure:
    figure = Figure(figsize=(12, 6.6), layout="constrained")
    for axes, (rule, title) in zip(figure.subplots(2, 3).flat, _TITLES.items(), strict=True):
        # A few long answers stretch the sum's axis, so it needs finer bins.
        right_edge, bins = (max(float(values[rule].max()), 1.0), 60) if rule == "sum" else (1.0, 25)
        edges = np.linspace(0, right_edge, bins + 1).tolist()
        for label, colour, members in (("Correct", "tab:blue", correct), ("Incorrect", "tab:red", ~correct)):
            axes.hist(values[rule][members], edges, density=True, alpha=0.55, color=colour, label=label)
        axes.set(title=title, xlabel="Score", ylabel="Density", xlim=(0, right_edge))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(title=f"AUROC {auroc[rule]:.3f}", frameon=False)
    return figure
