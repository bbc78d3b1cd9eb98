"""What the trainer accepts as data, and the account of it that is printed before training."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from datasets import Dataset

from factual_dpo.console import print_table
from factual_dpo.data.tokens import LABEL_COMBINATIONS, TokenizedPairs, tokenize_pairs
from factual_dpo.errors import UserError
from factual_dpo.training.table import TOKEN_COLUMNS


def is_tokenized(dataset: Any) -> bool:
    return isinstance(dataset, Dataset) and set(dataset.column_names) == {*TOKEN_COLUMNS, "h_w", "h_l", "row"}


def tokenize_for_training(dataset: Dataset, tokenizer: Any, settings: Mapping[str, Any]) -> TokenizedPairs:
    return tokenize_pairs(
        dataset,
        tokenizer,
        max_length=settings["max_length"],
        chat_template_kwargs=settings["chat_template_kwargs"],
        cache_dir=settings["cache_dir"],
        num_proc=settings["dataset_num_proc"],
    )


def require_labels(tokenized: Dataset, factuality_lambda: float, split: str) -> None:
    columns = tokenized.with_format("arrow")[:]
    unlabelled = columns["row"].to_numpy()[np.isnan(columns["h_w"].to_numpy())]
    if factuality_lambda and len(unlabelled):
        raise UserError(
            f"`factuality_lambda` is {factuality_lambda:g}, but {len(unlabelled)} of the {len(tokenized)} {split} "
            f"pairs have no `h_w` and `h_l`; the first is row {unlabelled[0]} of that split, counting from 0. "
            "Label them with `factual-dpo label`, or set `factuality_lambda: 0` for plain DPO."
        )


def print_account(reports: Mapping[str, Mapping[str, Any]], *, label_flipping: bool) -> None:
    """`reports` maps each split to its `TokenizedPairs.report`."""
    columns = list(reports.values())
    reasons = sorted({reason for report in columns for reason in report["dropped"]})
    lines = {"rows read": [report["read"] for report in columns]}
    lines |= {f"dropped: {why}": [report["dropped"].get(why, 0) for report in columns] for why in reasons}
    lines |= {name: [report[name] for report in columns] for name in ("kept", "truncated")}
    lines["flipped"] = [report["would_flip"] if label_flipping else 0 for report in columns]
    for labels in LABEL_COMBINATIONS:
        lines[f"h_w,h_l = {labels}"] = [report["labels"][labels] for report in columns]
    for title, key in (("no labels", "unlabelled"), ("stored flipped, put back first", "stored_flipped")):
        if any(report[key] for report in columns):
            lines[title] = [report[key] for report in columns]
    print_table("Pairs", ["", *reports], [[name, *counts] for name, counts in lines.items()])
