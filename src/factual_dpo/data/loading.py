"""Pairs and groups from wherever the user has them, checked, in the one layout that the trainer takes."""

import functools
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from factual_dpo.console import notice_once
from factual_dpo.data.cells import is_blank, shown, structured
from factual_dpo.data.columns import plain_name
from factual_dpo.data.groups import answers_of, is_pair
from factual_dpo.data.layouts import has_prompt, standard_rows
from factual_dpo.data.messages import text_of
from factual_dpo.data.sources import open_source, require_split
from factual_dpo.data.tables import PlacedRows, Row, is_in_a_csv
from factual_dpo.errors import UserError

if TYPE_CHECKING:
    from datasets import Dataset

PLACE_COLUMN = "factual_dpo_read_from"  # a row's file and line, for faults that show only in its tokens
LABELS = "the labels `h_w` and `h_l`, or `h`"
# What must hold for all rows of a source or for none, and what to do if it does not.
_ALL_OR_NONE = {
    LABELS: "Label every answer (`factual-dpo label` can), or move the rows without labels to a source of their own.",
    "lists of messages": "With `apply_chat_template: false`, use plain strings in every row.",
}
_MEDIA_COLUMNS = {"image", "images", "video", "videos", "audio", "audios"}
# Columns whose text a user may expect the model to read.
_CONVERSATION_COLUMNS = {
    *("system", "system_prompt", "system_message", "instruction", "instructions", "input", "query", "question"),
    "ignored_prompt",
    *("history", "chat_history", "messages", "conversation", "conversations", "dialogue", "functions"),
    *("context", "contexts", "evidence", "document", "documents", "passage", "passages"),
    *("reasoning", "reasoning_content", "thinking", "chosen_reasoning", "rejected_reasoning"),
}


def load_pairs(
    source: "str | Path | Dataset",
    split: str = "train",
    *,
    config: str | None = None,
    columns: Mapping[str, str] | None = None,
    apply_chat_template: bool = True,
) -> "Dataset":
    """Read one split of a Hub data set or of a folder, a whole file, or a `Dataset`, in its stored order.

    A row comes back with `prompt`, and either `chosen` and `rejected` or `answers`. Texts are lists of messages; with
    `apply_chat_template=False`, strings stay strings. Labels come back as floats, and all other columns as they are.
    `config` names a Hub data set's configuration, and `columns` maps our column names to the data's, as in
    `{"chosen": "good"}`.
    """
    splits = open_source(source, config, columns)
    rows = checked_rows(splits[require_split(splits, split, source)](), apply_chat_template)
    return to_dataset(row for _, row in rows)


def in_memory_rows(dataset: Any) -> "Dataset":
    """What the trainer is given, as standard rows. Strings in TRL's own layouts stay raw, as they do in TRL."""
    if isinstance(dataset, str | PathLike | dict):
        raise UserError(
            f"The data must be one `datasets.Dataset`, not {type(dataset).__name__}. `load_pairs` gives one."
        )
    rows = open_source(dataset, None, None)["train"]()
    foreign = "prompt" not in dataset.column_names and not {"instruction", "query"}.isdisjoint(dataset.column_names)
    checked = checked_rows(rows, apply_chat_template=foreign, may_vary=[LABELS])
    return to_dataset(
        {name: value for name, value in row.items() if name not in _MEDIA_COLUMNS} | {PLACE_COLUMN: where}
        for where, row in checked
    )


def to_dataset(rows: Iterable[Row]) -> "Dataset":
    from datasets import Dataset

    from factual_dpo.data.arrow_rows import to_table

    # Without a fingerprint, `datasets` pickles the whole table to make one.
    return Dataset(to_table(rows), fingerprint=uuid.uuid4().hex[:16])


def checked_rows(
    rows: PlacedRows,
    apply_chat_template: bool = True,
    *,
    may_vary: Iterable[str] = (),
    warn: Callable[[str], object] = notice_once,
) -> PlacedRows:
    """Standard rows. Each column that looks like part of the conversation is in it, or is named once."""
    first_place: dict[tuple[str, bool], str] = {}
    named: set[str] = set()
    implicit: list[str] = []

    def require_alike(trait: str, present: bool, where: str, fix: str) -> None:
        first_place.setdefault((trait, present), where)
        if (trait, not present) in first_place and trait not in may_vary:
            lacking, having = first_place[trait, False], first_place[trait, True]
            raise UserError(f"{lacking}: this row lacks {trait}, unlike {having}. {fix}")

    def with_prompts() -> PlacedRows:
        for where, row in rows:
            if not has_prompt(row) and not first_place:
                implicit.append(where)
            require_alike("a `prompt`", has_prompt(row), where, "Give every row its prompt.")
            yield where, row

    for where, row in standard_rows(with_prompts(), apply_chat_template, warn):
        if where in implicit:
            warn(
                f"{where}: there is no `prompt` column, so the opening that both answers share is the prompt: "
                f"{shown(text_of(row['prompt']))}. If that is wrong, map yours with `--columns` or `dataset_columns`."
            )
        answers = answers_of(row)
        is_counted = any(answer.false_claims is not None for answer in answers)
        traits = (answers[0].h is not None, not isinstance(row["prompt"], str))
        for (trait, fix), present in zip(_ALL_OR_NONE.items(), traits, strict=True):
            if trait != LABELS or not is_counted:  # rows made to be priced may lie among unlabelled ones
                require_alike(trait, present, where, fix)
        if "rejected" not in named and _looks_like_several_answers(row, where):
            named.add("rejected")
            warn(
                f"{where}: `rejected` is text that looks like a list, and is read as one answer. If it holds several, "
                "save it as a list in JSONL or Parquet, or give each answer a row with `response` and `rank`."
            )
        for column in _unread_columns(row, where, named):
            named.add(column)
            warn(
                f"{where}: the model does not see the column `{column}`, which looks like part of the conversation. "
                "If it should, put its text into the prompt or the answer."
            )
        yield where, row


def _looks_like_several_answers(row: Row, where: str) -> bool:
    """A CSV cannot say whether brackets are part of an answer."""
    if not (is_pair(row) and is_in_a_csv(where)):
        return False
    chosen, rejected = (structured(answer.text) for answer in answers_of(row))
    return isinstance(chosen, str) and isinstance(rejected, list) and all(isinstance(item, str) for item in rejected)


def _unread_columns(row: Row, where: str, named: set[str]) -> list[str]:
    watched = [name for name in _watched(tuple(row)) if name not in named and not is_blank(row[name]) and row[name]]
    if not watched:
        return []
    if media := [name for name in watched if plain_name(name) in _MEDIA_COLUMNS]:
        raise UserError(f"{where}: it has `{media[0]}`, and images, video and audio are not supported. Use text only.")
    seen = _squeezed(" ".join(_strings([row["prompt"], *(answer.response for answer in answers_of(row))])))
    return [name for name in watched if not all(_squeezed(text) in seen for text in _strings(structured(row[name])))]


@functools.lru_cache(maxsize=64)
def _watched(names: tuple[str, ...]) -> list[str]:
    return [name for name in names if plain_name(name) in _CONVERSATION_COLUMNS | _MEDIA_COLUMNS]


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _strings([item for key, item in value.items() if key not in ("role", "from", "type")])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _strings(item)


def _squeezed(text: str) -> str:
    return "".join(text.split())
