"""From scored answers to the rows that `pairs` and `pairs corrupt` write: pairs of a like length, or groups."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from factual_dpo.data.cells import is_blank, structured
from factual_dpo.data.messages import answer_text
from factual_dpo.data.tables import Row
from factual_dpo.errors import UserError
from factual_dpo.labelling.files import count_errors, describe_counts, set_aside, write_output
from factual_dpo.labelling.score import SCORE_COLUMNS
from factual_dpo.labelling.thresholds import provenance
from factual_dpo.verifiers.interface import answer_in, response_of
from factual_dpo.verifiers.rules import Threshold, aggregate
from factual_dpo.verifiers.spans import false_spans

# These describe an answer or a pair of the input, and would be false of a new one.
_STALE = {
    *SCORE_COLUMNS,
    *("response", "original_steps", "chosen", "rejected", "flipped", "synthetic"),
    *("h", "h_w", "h_l", "original_h", "original_h_w", "original_h_l", "label_score", "label_score_w", "label_score_l"),
    *("false_spans", "chosen_false_spans", "rejected_false_spans"),
}
_TRUE_OF_ONE_ANSWER = ("correct", "preference")
_READ_WITH_A_GROUP = ("answers", "scores", "ranks", "ratings", "rewards", "preferences")


def prompt_columns(row: Row) -> Row:
    return {name: row[name] for name in _lasting(row) if name not in _TRUE_OF_ONE_ANSWER}


def name_beside_answers(column: str) -> str:
    """Some of a user's lists would be read as the group's own."""
    return f"original_{column}" if column in _READ_WITH_A_GROUP else column


def is_factual(row: Row, chosen: Threshold) -> bool:
    return aggregate(row["step_scores"], chosen.rule) >= chosen.threshold


def match_by_length(lengths: Sequence[int], factual: Sequence[bool], most: int) -> list[tuple[int, int]]:
    """Up to `most` (factual, hallucinated) indices, the nearest in ratio of lengths first. No answer serves twice."""
    # In this order, the nearest answers of different kinds are always neighbours.
    free = sorted(range(len(lengths)), key=lambda index: lengths[index])
    matches: list[tuple[int, int]] = []
    while len(matches) < most:
        mixed = [(shorter, longer) for shorter, longer in pairwise(free) if factual[shorter] != factual[longer]]
        if not mixed:
            break
        shorter, longer = min(mixed, key=lambda pair: (lengths[pair[1]] + 1) / (lengths[pair[0]] + 1))
        matches.append((shorter, longer) if factual[shorter] else (longer, shorter))
        free = [index for index in free if index not in (shorter, longer)]
    return matches


def pair_row(factual: Row, hallucinated: Row, chosen: Threshold) -> Row:
    """A column on which the two answers differ is kept twice, as `chosen_NAME` and `rejected_NAME`."""
    good, bad = _labelled(factual, chosen), _labelled(hallucinated, chosen)
    pair = {"prompt": factual["prompt"], "chosen": good["response"], "rejected": bad["response"]}
    for name in _lasting(factual | hallucinated):
        if factual.get(name) == hallucinated.get(name):
            pair[name] = factual.get(name)
        else:
            pair |= {f"chosen_{name}": factual.get(name), f"rejected_{name}": hallucinated.get(name)}
    return pair | {
        "h_w": 0,
        "h_l": 1,
        "chosen_false_spans": good["false_spans"],
        "rejected_false_spans": bad["false_spans"],
        "label_score_w": good["label_score"],
        "label_score_l": bad["label_score"],
        **provenance(factual.get("score_verifier"), factual.get("score_model"), *chosen),
    }


def group_row(rows: Sequence[Row], chosen: Threshold) -> Row:
    """A column on which the answers differ is kept with each of them."""
    first = rows[0]
    group: Row = {"prompt": first["prompt"], "answers": [_labelled(row, chosen) for row in rows]}
    for name in dict.fromkeys(name for row in rows for name in _lasting(row) if name != "prompt"):
        if name != "preference" and all(row.get(name) == first.get(name) for row in rows):
            group[name_beside_answers(name)] = first.get(name)
        else:
            for answer, row in zip(group["answers"], rows, strict=True):
                answer |= {} if is_blank(row.get(name)) else {name: row[name]}
    return group | provenance(first.get("score_verifier"), first.get("score_model"), *chosen)


def write_pairs(output: Path, rows: list[Row], unscored: list[Row], skipped: Counter[str]) -> dict[str, Any]:
    """In groups, each factual answer with each hallucinated one counts as a pair."""
    errors, unscored_path = count_errors(unscored), set_aside(output, unscored)
    if not rows:
        raise UserError(f"No pair could be made. {describe_counts(dict(skipped) | errors)}")
    write_output(output, rows)
    differences = [len(answer_text(good)) - len(answer_text(bad)) for row in rows for good, bad in _pairs_in(row)]
    return {
        "pairs": len(differences),
        "groups": sum("chosen" not in row for row in rows),
        "chosen_longer": sum(difference > 0 for difference in differences),
        "rejected_longer": sum(difference < 0 for difference in differences),
        "skipped": dict(+skipped),
        "unscored": errors,
        "unscored_file": unscored_path,
        "output": str(output),
    }


def _lasting(row: Row) -> list[str]:
    listed = structured(row.get("answers"))  # a group's are stale; a data set's gold answers are not
    is_group = isinstance(listed, list) and any(isinstance(each, dict) and "response" in each for each in listed)
    return [name for name in row if name not in _STALE and not (name == "answers" and is_group)]


def _labelled(row: Row, chosen: Threshold) -> Row:
    return {
        "response": answer_in(row),
        "h": int(not is_factual(row, chosen)),
        "false_spans": false_spans(response_of(row), row.get("steps"), row["step_scores"], chosen),
        "label_score": aggregate(row["step_scores"], chosen.rule),
    }


def _pairs_in(row: Row) -> list[tuple[Any, Any]]:
    if "chosen" in row:
        return [(row["chosen"], row["rejected"])]
    answers = row["answers"]
    return [(good["response"], bad["response"]) for good in answers for bad in answers if good["h"] < bad["h"]]
