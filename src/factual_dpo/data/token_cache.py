"""Tokenised groups on disk, found by the content that they were made from."""

import json
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from factual_dpo import storage
from factual_dpo.errors import UserError

if TYPE_CHECKING:
    from datasets import Dataset

UNLIKE_TRL = "tokenised unlike TRL, so that only the assistant's words count, after the generation prompt"
_PAIR_COLUMNS = ("prompt", "chosen", "rejected", "h_w", "h_l", "flipped", "tools", "chat_template_kwargs")
_RULES_VERSION = 3  # raise it whenever the same text would get other tokens


def training_columns(dataset: "Dataset") -> list[str]:
    """All that training reads, but a pair's spans and counts. Beside pairs alone, `answers` is the user's column."""
    only_pairs = "chosen" in dataset.column_names and not dataset.data.column("chosen").null_count
    return [name for name in (*_PAIR_COLUMNS, *([] if only_pairs else ["answers"])) if name in dataset.column_names]


def span_columns(dataset: "Dataset") -> list[str]:
    return [name for name in ("chosen_false_spans", "rejected_false_spans") if name in dataset.column_names]


def count_columns(dataset: "Dataset") -> list[str]:
    return [name for name in ("chosen_false_claims", "rejected_false_claims") if name in dataset.column_names]


def content_hash(dataset: "Dataset", columns: Sequence[str]) -> str:
    """A hash of the values in these columns, wherever they came from."""
    digest = xxhash.xxh3_128()
    for batch in dataset.with_format(None).select_columns(columns).iter(1000) if columns else ():
        digest.update(json.dumps([[name, batch[name]] for name in columns], default=str).encode())
    return digest.hexdigest()


def cache_key(data_hash: str, tokenizer: Any, settings: Any) -> str:
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        # Padding and truncation are left over from the tokenizer's last call.
        rules = json.loads(backend.to_str()) | {"padding": None, "truncation": None}
    else:
        rules = [tokenizer.name_or_path, tokenizer.get_vocab()]
    template = str(tokenizer.chat_template)
    # Trainers fill in a missing pad token, which changes no ids.
    specials = {k: v for k, v in tokenizer.special_tokens_map.items() if k != "pad_token" or k in template}
    switches = [getattr(tokenizer, name, None) for name in ("split_special_tokens", "sanitize_control_tokens")]
    versions = [_RULES_VERSION, storage.FORMAT_VERSION, version("transformers")]
    parts = [data_hash, rules, template, specials, switches, settings, versions]
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, default=str).encode())


def read_entry(tokens_file: Path) -> dict[str, Any] | None:
    """What was recorded about a tokens file; None if either is missing or torn, so that both are made again."""
    try:
        entry = storage.read_json(tokens_file.with_suffix(".json"))
        return entry if entry.get("checksum") == storage.file_hash(tokens_file) else None
    except (FileNotFoundError, UserError):
        return None


def write_entry(tokens_file: Path, entry: dict[str, Any]) -> None:
    storage.write_json(tokens_file.with_suffix(".json"), entry | {"checksum": storage.file_hash(tokens_file)})


def splits_hash(splits: Mapping[str, "Dataset"], columns_of: Callable[["Dataset"], list[str]]) -> str:
    hashes = {name: content_hash(split, columns_of(split)) for name, split in splits.items()}
    return xxhash.xxh3_128_hexdigest(repr(hashes).encode())
