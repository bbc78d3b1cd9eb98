"""`factual-dpo label`: labels and false spans for pairs and groups that exist."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from factual_dpo.answers.grader import Grader
from factual_dpo.answers.judged import Judged, describe_counts
from factual_dpo.answers.question import Question
from factual_dpo.answers.review import Review, write_sample
from factual_dpo.answers.suitability import require_suitable
from factual_dpo.data.cells import as_label, structured
from factual_dpo.data.groups import answers_of, as_rated, comparisons, is_pair, label_counts, marks_of
from factual_dpo.data.layouts import standard_rows
from factual_dpo.data.messages import Text, message
from factual_dpo.data.prompts import conversation_of, in_our_names, with_empty_searches
from factual_dpo.data.sources import open_source, require_split
from factual_dpo.data.tables import Row
from factual_dpo.errors import UserError
from factual_dpo.labelling.agreement import agreement, agreement_with_marks
from factual_dpo.labelling.options import LabelOptions
from factual_dpo.labelling.output import Output, writable_table
from factual_dpo.labelling.pair_rows import name_beside_answers
from factual_dpo.models.replies import Reply

_STALE = ("score_error", *(f"{of}false_{it}" for of in ("", "chosen_", "rejected_") for it in ("spans", "claims")))
_SIDES = {"chosen": "w", "rejected": "l"}
_OF_A_PAIR = {*_SIDES, "flipped", *(f"{name}_{side}" for name in ("h", "original_h", "label_score") for side in "wl")}
_INDEX, _GIVEN = "<index in the source>", "<given label>"  # they ride through `standard_rows`, and are not written


def label_pairs(source: str | Path, output: str | Path, **options: Any) -> dict[str, Any]:
    """Write the pairs and groups of `source` to `output` with labels and false spans, and return the counts.

    The `options` are the command's flags. Pairs keep their own layout, unless `groups` is set. If the file `review`
    does not exist, a blind sample is written there. If it does, its marks replace the verifier's labels.

        label_pairs("pairs.jsonl", "labelled.jsonl", verifier="nli", graded=True)
    """
    job = LabelOptions.of(options)
    splits, rule = open_source(source, None, job.columns), job.label_rule()
    placed = list(splits[require_split(splits, job.split, source)]())
    review = Review.read(job.review) if job.review and job.review.exists() else None
    sample_file = writable_table(job.review) if job.review and not review else None
    table = Output(output, source, [row for _, row in placed], job.threshold_file, job.review, job.verifier.model)
    standard = _read(placed, job.groups)
    asked = [(in_our_names(group | own), where) for where, group, _ in standard for own in group["answers"]]
    questions = list(map(Question.of, with_empty_searches([row for row, _ in asked]), [where for _, where in asked]))
    replies = [Reply(answer.text) for _, group, _ in standard for answer in answers_of(group)]
    require_suitable(job.verifier, questions, replies)
    if review:
        review.require_among(questions, replies)
    judged = Grader(job.verifier, rule).grade(questions, replies)
    results = iter(judged)

    threshold = None if job.graded else rule.threshold
    written: list[Row] = []
    unscored: list[Row] = []
    compared: list[tuple[Judged, bool]] = []
    labels: list[tuple[float, float]] = []
    for _, group, pair in standard:
        own = [(entry, next(results)) for entry in group["answers"]]
        compared += [(answer, entry["h"] < 0.5) for entry, answer in own if "h" in entry and not answer.error]
        own = [(entry, review.applied(answer)) for entry, answer in own] if review else own
        scored = [(entry, answer) for entry, answer in own if not answer.error]
        if error := next((answer.error for _, answer in own if answer.error), None):
            left = [entry for entry, answer in own if answer.error or len(scored) < 2]
            unscored.append((pair or _plain(group | {"answers": left})) | {"score_error": error})
        if len(scored) < 2:
            continue
        answers = [answer for _, answer in scored]
        new = graded_labels([it.score for it in answers], job.min_label_gap) if job.graded else [it.h for it in answers]
        group = group | {"answers": [_labelled(*each, h) for each, h in zip(scored, new, strict=True)]}
        row = _labelled_pair(pair, group["answers"]) if pair else _plain(group)
        written.append(row | answers[0].provenance | {"label_threshold": threshold})
        labels += [(new[first], new[second]) for first, second in ([(0, 1)] if pair else _comparisons(group))]

    errors = dict(Counter(row["score_error"] for row in unscored).most_common())
    unscored_file = table.set_aside(unscored)
    if not written:
        raise UserError(f"No pair could be labelled; they are in {unscored_file}. {describe_counts(errors)}")
    table.write(written)
    summary = {
        "pairs": len(labels),
        "groups": sum("h_w" not in row for row in written),
        "labels": label_counts(*np.array(labels).reshape(-1, 2).T),
        "rule": rule.name,
        "threshold": threshold,
        "unscored": errors,
        "unscored_file": unscored_file,
        "output": str(table.path),
    }
    if compared:
        summary["agreement_with_data"] = agreement([each for each, _ in compared], [truth for _, truth in compared])
    if review and (figures := agreement_with_marks(judged, review)):
        summary["agreement_with_marks"] = figures
    if sample_file:
        summary["review_answers"] = write_sample(sample_file, questions, replies, job.review_size)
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


def _read(placed: Sequence[tuple[str, Row]], groups: bool) -> list[tuple[str, Row, Row | None]]:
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


def _labelled(entry: Row, answer: Judged, h: float) -> Row:
    earlier = {"original_h": entry["h"]} if "h" in entry and "original_h" not in entry else {}
    return entry | earlier | {"h": h, "false_spans": answer.false_spans, "label_score": answer.score}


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
