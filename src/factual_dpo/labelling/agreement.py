"""How well a verifier's labels agree with another's: the user's marks on a blind sample, or the data's own."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from factual_dpo.answers.judged import Judged
from factual_dpo.data.cells import as_flag, plain_text
from factual_dpo.data.tables import iter_rows, write_rows
from factual_dpo.errors import UserError
from factual_dpo.store import content_key


def _shown(answer: Judged) -> dict[str, str]:
    texts = {name: plain_text(answer.question.extra.get(name)) for name in ("prompt", "evidence", "answer")}
    return {name: text for name, text in (texts | {"response": answer.text}).items() if text}


def _id(answer: Judged) -> str:
    return "a" + content_key(_shown(answer))[:15]  # the letter keeps a spreadsheet from reading a number


def write_review(path: Path, answers: Sequence[Judged], size: int) -> int:
    """Single answers in a random order, with no sign of their label, their score or their side of the pair."""
    distinct = {_id(answer): answer for answer in answers}
    sample = random.Random(0).sample(sorted(distinct), min(size, len(distinct)))
    write_rows(path, [{"id": key, **_shown(distinct[key]), "correct": ""} for key in sample])
    return len(sample)


def read_marks(path: Path) -> dict[str, bool]:
    marks = {}
    for where, row in iter_rows(path):
        if not {"id", "correct"} <= row.keys():
            raise UserError(f"{where}: a sample to review has `id` and `correct`. Name a new file to get one.")
        if (mark := as_flag(row["correct"], "correct", where)) is not None:
            marks[str(row["id"]).strip()] = mark
    if not marks:
        raise UserError(f"{path} has no marks yet. Write yes or no under `correct`, or name a new file for a sample.")
    return marks


def agreement_with_marks(answers: Sequence[Judged], marks: dict[str, bool], path: Path) -> dict[str, Any]:
    marked = {key: answer for answer in answers if (key := _id(answer)) in marks}
    if not marked:
        raise UserError(f"No marked answer of {path} is among these pairs. Name the sample that was drawn from them.")
    figures = agreement(list(marked.values()), [marks[key] for key in marked])
    return figures | {"unmatched": len(marks) - len(marked)}


def agreement(answers: Sequence[Judged], truths: Sequence[bool]) -> dict[str, Any]:
    """The length-only AUROC takes whichever of short and long predicts better: it is the figure to beat."""
    from scipy.stats import binomtest
    from sklearn.metrics import cohen_kappa_score, roc_auc_score

    labels = [not answer.h for answer in answers]
    agreed = sum(label == truth for label, truth in zip(labels, truths, strict=True))
    interval = binomtest(agreed, len(truths)).proportion_ci(method="wilson")
    figures = {
        "answers": len(truths),
        "agreement": agreed / len(truths),
        "interval": [float(interval.low), float(interval.high)],
    }
    if len(set(truths)) == 1:
        return figures | dict.fromkeys(("kappa", "auroc", "length_auroc"))
    by_length = float(roc_auc_score(truths, [len(answer.text) for answer in answers]))
    return figures | {
        "kappa": float(cohen_kappa_score(truths, labels)),
        "auroc": float(roc_auc_score(truths, [answer.score for answer in answers])),
        "length_auroc": max(by_length, 1 - by_length),
    }
