"""`factual-dpo label`: `h_w` and `h_l` for pairs that exist."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from factual_dpo.data.cells import as_labels
from factual_dpo.data.groups import label_counts
from factual_dpo.data.layouts import standard_rows
from factual_dpo.data.sources import open_source, require_split
from factual_dpo.data.tables import Row
from factual_dpo.errors import UserError
from factual_dpo.labelling.agreement import LabelledAnswer, agreement, agreement_with_marks, read_marks, write_review
from factual_dpo.labelling.rows import checked_output, require_needed_column, set_aside, write_output
from factual_dpo.labelling.score import describe_counts
from factual_dpo.labelling.score_cache import count_errors, score_with_cache
from factual_dpo.labelling.thresholds import choose_threshold, provenance
from factual_dpo.verifiers.aggregation import aggregate
from factual_dpo.verifiers.interface import text_of
from factual_dpo.verifiers.settings import VerifierChoice, verifier_settings


def label_pairs(
    source: str | Path,
    output: str | Path,
    *,
    verifier: VerifierChoice,
    rule: str | None = None,
    threshold: float | None = None,
    threshold_file: str | Path | None = None,
    graded: bool = False,
    min_label_gap: float = 0.1,
    review: str | Path | None = None,
    review_size: int = 100,
    split: str = "train",
    columns: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """Write the pairs of `source`, in their own layout and order, to `output` with labels; return the counts.

    If the file `review` does not exist, a blind sample is written there. If it does, its marks are compared.
    """
    settings = verifier_settings(verifier)
    chosen = choose_threshold(rule, threshold, threshold_file, graded=graded)
    if not 0 <= min_label_gap <= 1 or review_size < 1:
        raise UserError("`min_label_gap` must be from 0 to 1, and `review_size` at least 1.")
    output = checked_output(output, source)
    review = None if review is None else checked_output(review, output)
    marks = read_marks(review) if review and review.exists() else None

    splits = open_source(source, None, columns)
    placed = list(splits[require_split(splits, split, source)]())
    require_needed_column(placed, settings)
    given = [as_labels(row.get("h_w"), row.get("h_l"), where) for where, row in placed]
    answers = [answer for where, row in placed for answer in _both_answers(row, where)]
    results = score_with_cache(settings, answers)

    origin = provenance(settings.kind, settings.model, chosen.rule, None if graded else chosen.threshold)
    pairs: list[Row] = []
    unscored: list[Row] = []
    judged: list[LabelledAnswer] = []
    compared: list[tuple[LabelledAnswer, bool]] = []
    for index, ((_, row), before) in enumerate(zip(placed, given, strict=True)):
        sides = slice(2 * index, 2 * index + 2)
        if error := next(filter(None, (result.error for result in results[sides])), None):
            unscored.append(row | {"score_error": error})
            continue
        scores = [aggregate(result.step_scores or [], chosen.rule) for result in results[sides]]
        both = [LabelledAnswer(*each, each[1] >= chosen.threshold) for each in zip(answers[sides], scores, strict=True)]
        judged += both
        labels = graded_labels(*scores, gap=min_label_gap) if graded else [int(not each.factual) for each in both]
        pairs.append(_with_labels(row, before, labels, scores) | origin)
        if before:
            compared += [(answer, label < 0.5) for answer, label in zip(both, before, strict=True)]

    errors, unscored_path = count_errors([row["score_error"] for row in unscored]), set_aside(output, unscored)
    if not pairs:
        raise UserError(f"No pair could be labelled; they are in {unscored_path}. {describe_counts(errors)}")
    write_output(output, pairs)
    summary = {
        "pairs": len(pairs),
        "labels": label_counts(*np.array([(pair["h_w"], pair["h_l"]) for pair in pairs]).T),
        "rule": chosen.rule,
        "threshold": origin["label_threshold"],
        "unscored": errors,
        "unscored_file": unscored_path,
        "output": str(output),
    }
    if compared:
        summary["agreement_with_data"] = agreement([each for each, _ in compared], [truth for _, truth in compared])
    if review and marks:
        summary["agreement_with_marks"] = agreement_with_marks(judged, marks, review)
    elif review:
        summary["review_answers"] = write_review(review, judged, review_size)
    return summary


def graded_labels(chosen_score: float, rejected_score: float, *, gap: float) -> list[float]:
    """A tie gives both the same label, so that noise neither flips the pair nor earns a margin."""
    labels = [1 - chosen_score, 1 - rejected_score]
    is_tie = round(abs(chosen_score - rejected_score), 9) < gap  # a judge's 0.7 − 0.6 is a whole 0.1
    return [sum(labels) / 2] * 2 if is_tie else labels


def _both_answers(row: Row, where: str) -> list[Row]:
    """All that a verifier sees: never the labels, nor which answer was chosen."""
    ((_, pair),) = standard_rows([(where, row)])
    shared = {name: pair.get(name) for name in ("prompt", "evidence", "answer")}
    return [shared | {"response": text_of(pair[side])} for side in ("chosen", "rejected")]


def _with_labels(row: Row, before: tuple[float, float] | None, labels: list[Any], scores: list[float]) -> Row:
    earlier = {"original_h_w": before[0], "original_h_l": before[1]} if before and "original_h_w" not in row else {}
    kept = {name: value for name, value in row.items() if name != "score_error"}
    return kept | earlier | {"h_w": labels[0], "h_l": labels[1], "label_score_w": scores[0], "label_score_l": scores[1]}
