"""Preference pairs from wherever the user has them, in the one layout that the trainer takes."""

import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from factual_dpo.console import notice
from factual_dpo.data.cells import as_flag, as_labels, shown
from factual_dpo.data.layouts import has_prompt, standard_pair
from factual_dpo.data.messages import text_of
from factual_dpo.data.sources import open_source, require_split
from factual_dpo.data.tables import PlacedRows, Row
from factual_dpo.errors import UserError

if TYPE_CHECKING:
    from datasets import Dataset

# What must hold for all rows or for none, and what to do if it does not.
_ALL_OR_NONE = {
    "the labels `h_w` and `h_l`": "Label every pair (`factual-dpo label` can), or remove the row.",
    "a `prompt`": "Give every row its prompt.",
    "lists of messages": "With `apply_chat_template: false`, use plain strings in every row.",
}


def load_pairs(
    source: str | Path,
    split: str = "train",
    *,
    config: str | None = None,
    columns: Mapping[str, str] | None = None,
    apply_chat_template: bool = True,
) -> "Dataset":
    """Read one split of a Hub data set or of a folder, or a whole file, in its stored order.

    `prompt`, `chosen` and `rejected` come back as lists of messages; with `apply_chat_template=False`, strings stay
    strings. The labels `h_w` and `h_l` come back as floats, and all other columns as they are. `config` names a Hub
    data set's configuration, and `columns` maps our column names to the data's, as in `{"chosen": "good"}`.
    """
    splits = open_source(source, config, columns)
    return to_dataset(splits[require_split(splits, split, source)](), apply_chat_template)


def to_dataset(rows: PlacedRows, apply_chat_template: bool) -> "Dataset":
    from datasets import Dataset

    from factual_dpo.data.arrow_rows import to_table

    table = to_table(pair for _, pair in checked_pairs(rows, apply_chat_template))
    # Without a fingerprint, `datasets` pickles the whole table to make one.
    return Dataset(table, fingerprint=uuid.uuid4().hex[:16])


def checked_pairs(rows: PlacedRows, apply_chat_template: bool = True) -> Iterator[tuple[str, Row]]:
    first_place: dict[tuple[str, bool], str] = {}
    for where, row in rows:
        pair = standard_pair(row, where, apply_chat_template)
        labels = as_labels(pair.pop("h_w", None), pair.pop("h_l", None), where)
        if labels:
            pair["h_w"], pair["h_l"] = labels
        if "flipped" in pair:
            pair["flipped"] = bool(as_flag(pair["flipped"], "flipped", where))
        if not first_place and not has_prompt(row):
            notice(
                f"{where}: there is no `prompt` column, so the opening that both answers share is the prompt: "
                f"{shown(text_of(pair['prompt']))}. If that is wrong, map yours with `--columns` or `dataset_columns`."
            )
        traits = (labels is not None, has_prompt(row), not isinstance(pair["prompt"], str))
        for (trait, fix), present in zip(_ALL_OR_NONE.items(), traits, strict=True):
            first_place.setdefault((trait, present), where)
            if (trait, not present) in first_place:
                raise UserError(
                    f"{first_place[trait, False]}: this row lacks {trait}, unlike {first_place[trait, True]}. {fix}"
                )
        yield where, pair
