"""Prompts as users have them: ready-made, or a question with passages. For labelling, evaluation and `improve`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from factual_dpo.data.cells import as_flag, is_blank, plain_text
from factual_dpo.data.columns import OTHER_NAMES, bare_name, missing_column
from factual_dpo.data.messages import SYSTEM_ROLES, Message, as_text, message, with_system
from factual_dpo.data.tables import Row
from factual_dpo.data.texts import Cell
from factual_dpo.errors import UserError

PROMPT_COLUMNS = ("prompt", "problem", "question")
DECLINING_ANSWER = "The passage does not say."
FEW_WORDS = " in a few words"
# The instruction comes first. After the question, it made SmolLM2-135M decline 89% of the answerable ones.
DEFAULT_TEMPLATE = (
    f"Use the passage to answer the question{FEW_WORDS}. If the passage does not hold the answer, "
    f'reply "{DECLINING_ANSWER}"\n\n'
    "Passage: {evidence}\n\nQuestion: {question}"
)
LONG_TEMPLATE = DEFAULT_TEMPLATE.replace(FEW_WORDS, "")
_BARE_TEMPLATE = "Passage: {evidence}\n\nQuestion: {question}"
OUR_TEMPLATES = (DEFAULT_TEMPLATE, LONG_TEMPLATE, _BARE_TEMPLATE)
_NOT_CHOSEN = (None, LONG_TEMPLATE)  # by the user
_PLACES = re.compile(r"\{(question|evidence)\}")
_PASSAGE_NUMBER = re.compile(r"\[\d+\]")
# In training data, `input` is Alpaca's, and there are no served answers.
_BESIDE_PAIRS = {
    "evidence": OTHER_NAMES["evidence"],
    "question": ("query", "user_input"),
    "answerable": (),
    "key_points": (),
}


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
    if column == "question" and isinstance(prompt, str) and ("evidence" in row or template not in _NOT_CHOSEN):
        prompt = fill_template(template_for(row, template), prompt, passages_of(row, where))
    return row | {"prompt": prompt}


def template_for(row: Mapping[str, Any], template: str | None) -> str:
    """A system prompt is the user's own instruction, so no template of ours adds another."""
    turns = row["prompt"] if isinstance(row.get("prompt"), list) else []
    is_instructed = not is_blank(row.get("system")) or any(turn["role"] in SYSTEM_ROLES for turn in turns)
    return _BARE_TEMPLATE if is_instructed and template in _NOT_CHOSEN else template or DEFAULT_TEMPLATE


def in_our_names(row: Mapping[str, Any]) -> Row:
    """With `evidence`, `question` and the like beside the columns that hold them under other names."""
    names, added = {bare_name(name): name for name in row}, {}
    for ours, others in _BESIDE_PAIRS.items():
        if ours not in row and (found := [names[name] for name in map(bare_name, (ours, *others)) if name in names]):
            cell = Cell(row[found[0]], ours, found[0], "A row")
            added[ours] = (cell.unpacked() if ours == "evidence" else cell).value
    return {**row, **added}


def with_empty_searches(rows: Sequence[Row]) -> list[Row]:
    """Where some rows were to be answered from passages, a row without any gets the empty list as its `evidence`."""
    if all(is_blank(row.get("evidence")) for row in rows):
        return list(rows)
    return [row | {"evidence": []} if is_blank(row.get("evidence")) else row for row in rows]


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
    asked = whole = plain_text([turn for turn in conversation_of(row) if turn["role"] == "user"][-1:])
    for passage in sorted(passages_of(row), key=len, reverse=True):
        asked = asked.replace(passage.strip(), "")
    return (asked if asked == whole else _PASSAGE_NUMBER.sub("", asked)).strip()


def passages_of(row: Mapping[str, Any], where: str = "A row") -> list[str]:
    """A blank one keeps its place, so that "[3]" in an answer still means the third."""
    passages = Cell(row.get("evidence"), "evidence", "evidence", where).texts()
    while passages and not passages[-1].strip():
        passages.pop()
    return passages


def golds_of(row: Mapping[str, Any], where: str) -> list[str]:
    return list(filter(None, map(str.strip, Cell(row.get("answer"), "answer", "answer", where).texts())))


def key_points_of(row: Mapping[str, Any], where: str) -> list[str]:
    """A list, or text with one on each line."""
    cell = Cell(row.get("key_points"), "key_points", "key_points", where).unpacked()
    return list(filter(None, map(str.strip, cell.value.splitlines() if isinstance(cell.value, str) else cell.texts())))
