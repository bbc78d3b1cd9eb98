"""The user's verdicts on test answers, as a second opinion. They are kept by content, so none can go stale."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from factual_dpo.answers.question import Question
from factual_dpo.answers.review import drawn_keys, key_of, write_sample
from factual_dpo.data.tables import Row
from factual_dpo.evaluation.outcome_figures import outcome_in
from factual_dpo.models.replies import Reply
from factual_dpo.storage import read_records

_PROMPTS = 50
_OUTCOMES = {"yes": "right", "right": "right", "declined": "declined", "no": "hallucinated"}


def draw_test_answers(file: Path, folders: Sequence[Path]) -> int:
    """The answers in these result folders to the same prompts, shuffled, with no sign of who gave which."""
    rows = [row for folder in folders for row in read_records(folder / "generation-test.jsonl")]
    drawn = set(drawn_keys(sorted({row["id"] for row in rows}), _PROMPTS, file.name))
    rows = [row for row in rows if row["id"] in drawn]
    return write_sample(file, list(map(_question, rows)), [Reply(row["response"]) for row in rows], len(rows))


def reviewed_outcome(row: Row, marks: Mapping[str, str]) -> str | None:
    mark = None if row.get("response") is None else marks.get(key_of(_question(row), row["response"]))
    return "declined" if mark == "yes" and outcome_in(row) == "declined" else _OUTCOMES.get(mark or "")


def _question(row: Row) -> Question:
    return replace(Question.of(row), asked=row["prompt"])  # with any system prompt and earlier turns
