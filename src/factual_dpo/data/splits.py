"""Train, validation and test: the data's own splits, or held-out prompts where it has none."""

import unicodedata
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from factual_dpo.data.pairs import to_dataset
from factual_dpo.data.sources import Splits, find_split, open_source, require_split
from factual_dpo.errors import UserError

if TYPE_CHECKING:
    from datasets import Dataset

HELD_OUT = ("validation", "test")


def prompt_key(prompt: str | list[dict[str, Any]]) -> str:
    """A stable short id. A string and the user message that holds it share one, whatever their spacing."""
    turns = [("user", prompt)] if isinstance(prompt, str) else [(t["role"], t.get("content") or "") for t in prompt]
    text = "\n".join(f"{role} {' '.join(content.split())}" for role, content in turns)
    return xxhash.xxh3_64_hexdigest(unicodedata.normalize("NFC", text).encode())


def load_splits(
    source: str | Path,
    *,
    split_seed: int = 0,
    config: str | None = None,
    columns: Mapping[str, str] | None = None,
    apply_chat_template: bool = True,
    train_split: str = "train",
    validation_size: float = 0.05,
    test_size: float = 0.05,
) -> dict[str, "Dataset"]:
    """A size below 1 is a share of the prompts, and any other a number of prompts. An empty split is left out."""
    sizes = {"validation": validation_size, "test": test_size}
    for name, size in sizes.items():
        if not (0 <= size < 1 or (size >= 1 and float(size).is_integer())):
            raise UserError(f"`{name}_size` is {size}. Give a share of the prompts below 1, or a number of prompts.")
    stored = open_source(source, config, columns)
    names = stored_names(stored, train_split, source)
    splits = {ours: to_dataset(stored[theirs](), apply_chat_template) for ours, theirs in names.items()}
    if "validation" not in splits:
        wanted = {name: size for name, size in sizes.items() if name not in splits and size}
        splits |= _hold_out(splits["train"], wanted, split_seed) if wanted else {}
    return {name: splits[name] for name in ("train", *HELD_OUT) if name in splits}


def stored_names(stored: Splits, train_split: str, source: str | Path) -> dict[str, str]:
    """Which of the source's splits serve as train, validation and test: `train_prefs` goes with `test_prefs`."""
    names = {"train": require_split(stored, train_split, source)}
    for ours in HELD_OUT:
        sibling = names["train"].replace("train", ours)
        theirs = sibling if sibling in stored and sibling != names["train"] else find_split(stored, ours)
        if theirs is not None and theirs not in names.values():
            names[ours] = theirs
    return names


def _hold_out(pairs: "Dataset", sizes: Mapping[str, float], seed: int) -> dict[str, "Dataset"]:
    batches = pairs.select_columns("prompt").iter(1000)
    keys = [prompt_key(prompt) for batch in batches for prompt in batch["prompt"]]
    # Ordered by a hash, the split depends on neither the order of the rows nor any library's random numbers.
    order = sorted(set(keys), key=lambda key: xxhash.xxh3_128_digest(f"{seed} {key}".encode()))
    homes: dict[str, str] = {}
    for name, size in sizes.items():
        count = int(size * len(order) + 1e-9) if size < 1 else int(size)
        homes |= dict.fromkeys(order[len(homes) : len(homes) + count], name)
    if len(homes) == len(order):
        raise UserError(
            f"`validation_size` and `test_size` leave none of the {len(order)} prompts to train on. Lower them."
        )
    rows: dict[str, list[int]] = {}
    for index, key in enumerate(keys):
        rows.setdefault(homes.get(key, "train"), []).append(index)
    return {name: pairs.select(indices, new_fingerprint=uuid.uuid4().hex[:16]) for name, indices in rows.items()}
