"""`factual-dpo label`: labels and false spans for pairs and groups that exist."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from factual_dpo.data.cells import as_flag, as_label, structured
from factual_dpo.data.groups import answers_of, as_rated, comparisons, is_pair, label_counts, marks_of
from factual_dpo.data.layouts import standard_rows
from factual_dpo.data.messages import Text, message
from factual_dpo.data.prompts import conversation_of, in_our_names
from factual_dpo.data.sources import open_source, require_split
from factual_dpo.data.tables import Row
from factual_dpo.errors import UserError
from factual_dpo.labelling.agreement import LabelledAnswer, agreement, agreement_with_marks, read_marks, write_review
from factual_dpo.labelling.files import (
    Placed,
    checked_output,
    count_errors,
    describe_counts,
    require_needed_column,
    set_aside,
    writable_table,
    write_output,
)
from factual_dpo.labelling.pair_rows import name_beside_answers
from factual_dpo.labelling.score_cache import score_with_cache
from factual_dpo.labelling.thresholds import choose_threshold, provenance
from factual_dpo.verifiers.rules import aggregate, threshold_path
from factual_dpo.verifiers.settings import VerifierChoice, verifier_settings
from factual_dpo.verifiers.spans import false_spans

_STALE = ("false_spans", "chosen_false_spans", "rejected_false_spans", "score_error")
_SIDES = {"chosen": "w", "rejected": "l"}
_OF_A_PAIR = {*_SIDES, "flipped", *(f"{name}_{side}" for name in ("h", "original_h", "label_score") for side in "wl")}
_INDEX, _GIVEN = "<index in the source>", "<given label>"  # they ride through `standard_rows`, and are not written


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
    groups: bool = False,
    review: str | Path | None = None,
    review_size: int = 100,
    split: str = "train",
    columns: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """Write the pairs and groups of `source` to `output` with labels and false spans; return the counts.

    Pairs keep their own layout, unless `groups` is set. If the file `review` does not exist, a blind sample is written
    there. If it does, its marks are compared.
    """
    settings = verifier_settings(verifier)
    chosen = choose_threshold(rule, threshold, threshold_file, graded=graded)
    if not 0 <= min_label_gap <= 1 or review_size < 1:
        raise UserError("`min_label_gap` must be from 0 to 1, and `review_size` at least 1.")
    splits = open_source(source, None, columns)
    placed = list(splits[require_split(splits, split, source)]())
    review = None if review is None else writable_table(review)
    output = checked_output(output, source, placed, threshold_path(threshold_file), review, settings.model)
    marks = read_marks(review) if review and review.exists() else None
    standard = _read(placed, groups)
    asked = [answer for _, row, _ in standard for answer in _to_verify(row)]
    whole = [(where, in_our_names(row | answer)) for where, row, _ in standard for answer in row["answers"]]
    require_needed_column(whole, settings)
    for where, row in whole:
        as_flag(row.get("answerable"), "answerable", where)
    results = iter(zip(asked, score_with_cache(settings, asked), strict=True))

    origin = provenance(settings.kind, settings.model, chosen.rule, None if graded else chosen.threshold)
    written: list[Row] = []
    unscored: list[Row] = []
    judged: list[LabelledAnswer] = []
    compared: list[tuple[LabelledAnswer, bool]] = []
    labels: list[tuple[float, float]] = []
    group_count = 0
    for _, group, pair in standard:
        own = [(answer, *next(results)) for answer in group["answers"]]
        scored = [(answer, seen, result) for answer, seen, result in own if not result.error]
        if error := next((result.error for *_, result in own if result.error), None):
            left = [answer for answer, _, result in own if result.error or len(scored) < 2]
            unscored.append((pair or _plain(group | {"answers": left})) | {"score_error": error})
        if len(scored) < 2:
            continue
        scores = [aggregate(result.step_scores or [], chosen.rule) for *_, result in scored]
        new = graded_labels(scores, min_label_gap) if graded else [int(score < chosen.threshold) for score in scores]
        answers = []
        for (answer, seen, result), score, label in zip(scored, scores, new, strict=True):
            judged.append(LabelledAnswer(seen, score, score >= chosen.threshold))
            if "h" in answer:
                compared.append((judged[-1], answer["h"] < 0.5))
            spans = false_spans(seen["response"], result.steps, result.step_scores or [], chosen)
            earlier = {"original_h": answer["h"]} if "h" in answer and "original_h" not in answer else {}
            answers.append(answer | earlier | {"h": label, "false_spans": spans, "label_score": score})
        group = group | {"answers": answers}
        written.append((_labelled_pair(pair, answers) if pair else _plain(group)) | origin)
        group_count += pair is None
        labels += [(new[first], new[second]) for first, second in ([(0, 1)] if pair else _comparisons(group))]

    errors, unscored_path = count_errors(unscored), set_aside(output, unscored)
    if not written:
        raise UserError(f"No pair could be labelled; they are in {unscored_path}. {describe_counts(errors)}")
    write_output(output, written)
    summary = {
        "pairs": len(labels),
        "groups": group_count,
        "labels": label_counts(*np.array(labels).reshape(-1, 2).T),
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


def graded_labels(scores: Sequence[float], gap: float) -> list[float]:
    """Answers closer than `gap` get the same label, so that noise neither flips them nor earns a margin."""
    ties: list[list[float]] = []
    for score in sorted(scores):
        if ties and round(score - ties[-1][-1], 9) < gap:  # a judge's 0.7 − 0.6 is a whole 0.1
            ties[-1].append(score)
        else:
            ties.append([score])
    labels = {score: fmean(1 - each for each in tie) for tie in ties for score in tie}
    return [labels[score] for score in scores]


def _read(placed: Placed, groups: bool) -> list[tuple[str, Row, Row | None]]:
    """Each row's place, the row as a group, and for one that is to stay a pair, the row as the source has it."""
    marked = []
    for index, (where, row) in enumerate(placed):
        row = _hiding_label(row, where, index) if "response" in row else _without(row, *_STALE)
        if isinstance(listed := structured(row.get("answers")), list) and not is_pair(row):
            row["answers"] = [_hiding_label(each, where, index) if isinstance(each, dict) else each for each in listed]
        marked.append((where, row | {_INDEX: index}))

    rows = []
    for where, row in standard_rows(marked):
        pair = _without(placed[row[_INDEX]][1], *_STALE) if is_pair(row) and not groups else None
        if is_pair(row):
            earlier = (
                {name: row[f"{name}_{side}"] for name in ("h", "original_h") if f"{name}_{side}" in row}
                for side in "wl"
            )
            answers = [
                {"response": answer.response, "preference": answer.preference} | own
                for answer, own in zip(answers_of(row), earlier, strict=True)
            ]
            row = {name_beside_answers(name): value for name, value in row.items()}
        else:
            answers = [_showing_label(answer) for answer in row["answers"]]
        shared = _without(row, *_OF_A_PAIR, _INDEX, _GIVEN, "h", "answers")
        rows.append((where, {"prompt": row["prompt"], "answers": answers} | shared, pair))
    return rows


def _hiding_label(answer: Row, where: str, index: int) -> Row:
    """To be trained on, a group needs all of its labels, and answers in rows of their own need one. Not so here."""
    return _without(answer, *_STALE) | {"h": None, _GIVEN: (index, as_label(answer.get("h"), "h", where))}


def _showing_label(answer: Row) -> Row:
    _, label = answer.get(_GIVEN, (None, None))
    return _without(answer, _INDEX, _GIVEN, *_STALE) | ({} if label is None else {"h": label})


def _without(row: Row, *names: str) -> Row:
    return {name: value for name, value in row.items() if name not in names}


def _to_verify(group: Row) -> list[Row]:
    """All that a verifier sees: the assistant's turns, and never the labels, nor which answer was preferred."""
    return [
        {name: in_our_names(group | entry).get(name) for name in ("evidence", "answer", "question", "answerable")}
        | {"prompt": group["prompt"], "response": answer.text}
        for entry, answer in zip(group["answers"], answers_of(group), strict=True)
    ]


def _comparisons(group: Row) -> list[tuple[int, int]]:
    labels, preferences = marks_of(answers_of(group))
    return as_rated(comparisons(labels, preferences, flipping=True), preferences)


def _labelled_pair(row: Row, answers: Sequence[Row]) -> Row:
    for (side, letter), answer in zip(_SIDES.items(), answers, strict=True):
        row = row | {f"{name}_{letter}": answer[name] for name in ("original_h", "h", "label_score") if name in answer}
        row[f"{side}_false_spans"] = answer["false_spans"]
    return row


def _plain(group: Row) -> Row:
    """With a string wherever one says the same as the messages."""

    def text(turns: Text, rebuilt: Any) -> Text:
        said = turns if isinstance(turns, str) else turns[-1]["content"]
        return said if rebuilt(said) == turns else turns

    answers = [
        answer | {"response": text(answer["response"], lambda said: [message("assistant", said)])}
        for answer in group["answers"]
    ]
    prompt = text(group["prompt"], lambda said: conversation_of(group | {"prompt": said}))
    return group | {"prompt": prompt, "answers": answers}
