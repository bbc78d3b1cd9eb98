"""Files of prompts, for labelling and for evaluation."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from factual_dpo.data.cells import is_blank
from factual_dpo.data.columns import missing_column
from factual_dpo.data.messages import Message, as_text, message, with_system
from factual_dpo.data.tables import Row, iter_rows
from factual_dpo.errors import UserError

PROMPT_COLUMNS = ("prompt", "problem", "question")


def read_prompts(source: str | Path, columns: Mapping[str, str] | None) -> list[tuple[str, Row]]:
    """Each row with its place, and its `prompt` as text or as messages."""
    return [(where, _with_prompt(row, where)) for where, row in iter_rows(source, columns)]


def conversation_of(row: Mapping[str, Any]) -> list[Message]:
    """The prompt as training sees it."""
    prompt = row["prompt"]
    return with_system([message("user", prompt)] if isinstance(prompt, str) else prompt, row.get("system"))


def _with_prompt(row: Row, where: str) -> Row:
    column = next((name for name in PROMPT_COLUMNS if name in row), None)
    if column is None:
        raise missing_column("prompt", row, where)
    prompt = row[column]
    if is_blank(prompt):
        raise UserError(f"{where}: `{column}` is empty. Fill it in, or remove the row.")
    return row | {"prompt": as_text(prompt, column, where)}
