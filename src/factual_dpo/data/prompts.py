"""Prompts as users have them: ready-made, or a question with passages. For labelling, evaluation and `improve`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from factual_dpo.data.cells import as_flag, is_blank, plain_text, structured
from factual_dpo.data.columns import missing_column, plain_name
from factual_dpo.data.messages import Message, as_text, message, with_system
from factual_dpo.data.tables import Row, iter_rows
from factual_dpo.errors import UserError

PROMPT_COLUMNS = ("prompt", "problem", "question")
DECLINING_ANSWER = "The passage does not say."
# The instruction comes first. After the question, it made SmolLM2-135M decline 89% of the answerable ones.
DEFAULT_TEMPLATE = (
    "Use the passage to answer the question in a few words. If the passage does not hold the answer, "
    f'reply "{DECLINING_ANSWER}"\n\n'
    "Passage: {evidence}\n\nQuestion: {question}"
)
_PLACES = re.compile(r"\{(question|evidence)\}")
# What retrieval logs call them. Each stands in where ours is missing.
_OTHER_NAMES = {
    "evidence": ("passages", "passage", "contexts", "context", "retrieved_contexts", "documents"),
    "question": ("query", "user_input"),
    "answerable": ("answerable",),
}


def read_prompts(
    source: str | Path, columns: Mapping[str, str] | None, template: str | None = None
) -> list[tuple[str, Row]]:
    """Each row with its place, and its `prompt` as text or as messages."""
    return [(where, with_prompt(row, where, template)) for where, row in iter_rows(source, columns)]


def with_prompt(row: Row, where: str, template: str | None = None) -> Row:
    row = in_our_names(row)
    present = [name for name in PROMPT_COLUMNS if name in row]
    if not present:
        raise missing_column("prompt", row, where)
    column = next((name for name in present if not is_blank(row[name])), None)
    if column is None:
        raise UserError(f"{where}: `{present[0]}` is empty. Fill it in, or remove the row.")
    if "answerable" in row:
        row["answerable"] = as_flag(row["answerable"], "answerable", where)
    prompt = as_text(row[column], column, where)
    # A search that found nothing is a case of its own, in which the model should decline too.
    if column == "question" and isinstance(prompt, str) and ("evidence" in row or template):
        prompt = fill_template(template or DEFAULT_TEMPLATE, prompt, row.get("evidence"))
    return row | {"prompt": prompt}


def in_our_names(row: Mapping[str, Any]) -> Row:
    """With `evidence`, `question` and `answerable` beside the columns that hold them under other names."""
    names, added = {plain_name(name): name for name in row}, {}
    for ours, others in _OTHER_NAMES.items():
        if ours not in row and (theirs := next((names[name] for name in others if name in names), None)):
            added[ours] = structured(row[theirs]) if ours == "evidence" else row[theirs]
    return {**row, **added}


def check_template(template: str) -> str:
    if missing := {"question", "evidence"} - set(_PLACES.findall(template)):
        raise UserError(f"`prompt_template` has no {{{min(missing)}}}. It needs both {{question}} and {{evidence}}.")
    return template


def fill_template(template: str, question: str, evidence: Any) -> str:
    """In one pass, so that braces in the texts, and any others in the template, stay as they are."""
    texts = {"question": question.strip(), "evidence": plain_text(evidence).strip()}
    return _PLACES.sub(lambda place: texts[place[1]], check_template(template))


def conversation_of(row: Mapping[str, Any]) -> list[Message]:
    """The prompt as training sees it."""
    prompt = row["prompt"]
    return with_system([message("user", prompt)] if isinstance(prompt, str) else prompt, row.get("system"))


def question_of(row: Mapping[str, Any]) -> str:
    """The row's `question`, or else the user's last turn without the passages in it."""
    if not is_blank(row.get("question")):
        return plain_text(row["question"]).strip()
    asked = plain_text([turn for turn in conversation_of(row) if turn["role"] == "user"][-1:])
    for passage in passages_of(row):
        asked = asked.replace(passage.strip(), "")
    return asked.strip()


def passages_of(row: Mapping[str, Any]) -> list[str]:
    evidence = row.get("evidence")
    return [text for text in map(plain_text, evidence if isinstance(evidence, list) else [evidence]) if text.strip()]
