"""Train, validation and test: the data's own splits, or held-out prompts where it has none."""

import unicodedata
import uuid
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import xxhash

from factual_dpo.console import notice
from factual_dpo.data.columns import plain_name
from factual_dpo.data.groups import answers_of
from factual_dpo.data.keys import asked_in, instructions
from factual_dpo.data.loading import LABELS, PLACE_COLUMN, checked_rows, to_dataset
from factual_dpo.data.sources import Splits, find_split, open_source, require_split
from factual_dpo.data.tables import Row
from factual_dpo.errors import UserError

if TYPE_CHECKING:
    from datasets import Dataset

HELD_OUT = ("validation", "test")
SPLITS = ("train", *HELD_OUT)


class _Origin(NamedTuple):
    source: int
    prompt: str
    asked: str  # the same where prompts differ only in their passages or their system prompt
    labelled: bool


def prompt_key(prompt: str | list[dict[str, Any]]) -> str:
    """A stable short id. A string and the user message that holds it share one, whatever their spacing."""
    turns = [("user", prompt)] if isinstance(prompt, str) else [(t["role"], t.get("content") or "") for t in prompt]
    text = "\n".join(f"{role} {' '.join(content.split())}" for role, content in turns)
    return xxhash.xxh3_64_hexdigest(unicodedata.normalize("NFC", text).encode())


def load_splits(
    source: str | Path | Sequence[str | Path],
    *,
    split_seed: int = 0,
    by_question: bool = True,
    config: str | None = None,
    columns: Mapping[str, str] | None = None,
    apply_chat_template: bool = True,
    train_split: str = "train",
    validation_size: float = 0.05,
    test_size: float = 0.05,
    partly_labelled: bool = False,
) -> dict[str, "Dataset"]:
    """A size below 1 is a share of the prompts, and any other a number of prompts. An empty split is left out.

    Several sources follow one another, and those that lack a split give it their prompts as one file would.
    """
    sizes = {"validation": validation_size, "test": test_size}
    for name, size in sizes.items():
        if not (0 <= size < 1 or (size >= 1 and float(size).is_integer())):
            raise UserError(f"`{name}_size` is {size}. Give a share of the prompts below 1, or a number of prompts.")
    names = [source] if isinstance(source, str | Path) else list(source)
    sources = _open_sources(names, config, columns, train_split)
    origins: dict[str, list[_Origin]] = {split: [] for split in SPLITS if any(split in each for each in sources)}
    may_vary = [LABELS] if partly_labelled else []

    def rows(split: str) -> Iterator[Row]:
        for number, own in enumerate(sources):
            for where, row in (
                checked_rows(own[split](), apply_chat_template, may_vary=may_vary) if split in own else ()
            ):
                keys = prompt_key(row["prompt"]), prompt_key(asked_in(row) if by_question else row["prompt"])
                origins[split].append(_Origin(number, *keys, answers_of(row)[0].h is not None))
                yield row | {PLACE_COLUMN: where}

    stored = {split: to_dataset(rows(split)) for split in origins}
    if len(sources) > 1 and not partly_labelled:
        _refuse_half_labelled(names, origins)
    homes = _homes(origins, sources, sizes, split_seed)
    train = stored.pop("train")
    parts = {split: [dataset] for split, dataset in stored.items()}
    for split in SPLITS:
        if indices := [index for index, home in enumerate(homes) if home == split]:
            whole = len(indices) == len(train)
            parts.setdefault(split, []).append(
                train if whole else train.select(indices, new_fingerprint=uuid.uuid4().hex[:16])
            )
    if "train" not in parts:
        prompts = len({origin.prompt for origin in origins["train"]})
        raise UserError(
            f"`validation_size` and `test_size` leave none of the {prompts} prompts to train on. Lower them."
        )
    return {
        split: own[0] if len(own) == 1 else to_dataset(chain(*own)) for split in SPLITS if (own := parts.get(split))
    }


def stored_names(stored: Splits, train_split: str, source: str | Path) -> dict[str, str]:
    """Which of the source's splits serve as train, validation and test: `train_prefs` goes with `test_prefs`."""
    names = {"train": require_split(stored, train_split, source)}
    for ours in HELD_OUT:
        sibling = names["train"].replace("train", ours)
        theirs = sibling if sibling in stored and sibling != names["train"] else find_split(stored, ours)
        if theirs is not None and theirs not in names.values():
            names[ours] = theirs
    return names


def _open_sources(
    names: Sequence[str | Path], config: str | None, columns: Mapping[str, str] | None, train_split: str
) -> list[Splits]:
    """Each source's splits under our names. In a list, `columns` and `train_split` apply where they can."""
    sources, unused = [], dict(columns or {})
    for name in names:
        own_columns, own_split = columns, train_split
        if len(names) > 1:
            unmapped = open_source(name, config, None)
            own_split = "train" if list(unmapped) == ["train"] else train_split
        if len(names) > 1 and columns:
            _, first = next(unmapped[require_split(unmapped, own_split, name)]())
            present = set(map(plain_name, first))
            own_columns = {ours: theirs for ours, theirs in columns.items() if plain_name(str(theirs)) in present}
        unused = {ours: theirs for ours, theirs in unused.items() if ours not in (own_columns or {})}
        stored = open_source(name, config, own_columns)
        sources.append({ours: stored[theirs] for ours, theirs in stored_names(stored, own_split, name).items()})
    for ours, theirs in unused.items():
        raise UserError(f"No source has a column `{theirs}` to read as `{ours}`. Correct `dataset_columns`.")
    return sources


def _refuse_half_labelled(names: Sequence[str | Path], origins: Mapping[str, list[_Origin]]) -> None:
    labelled = {(origin.source, split) for split, own in origins.items() for origin in own if origin.labelled}
    found = {(it.source, (it.source, split) in labelled): split for split, own in origins.items() for it in own}
    for number, name in enumerate(names):
        if (number, True) in found and (number, False) in found:
            raise UserError(
                f"{name} has labels in its {found[number, True]} split and none in its {found[number, False]} split. "
                "Label that one too, with `factual-dpo label`."
            )


def _homes(
    origins: Mapping[str, list[_Origin]], sources: Sequence[Splits], sizes: Mapping[str, float], seed: int
) -> list[str | None]:
    """Where each training row goes. One whose prompt another source holds out goes nowhere."""
    holders: dict[str, set[int]] = {}
    for origin in (origin for split in HELD_OUT for origin in origins.get(split, ())):
        holders.setdefault(origin.prompt, set()).add(origin.source)
    leaks = [bool(holders.get(origin.prompt, set()) - {origin.source}) for origin in origins["train"]]
    if any(leaks):
        notice(f"{sum(leaks):,} training rows are left out, because another source holds their prompts out.")
    asked = {origin.prompt: origin.asked for origin in origins["train"]}
    apart, firsts = instructions(asked.values()), {asked[prompt]: prompt for prompt in sorted(asked, reverse=True)}
    # All prompts of a question go where the first of them goes.
    leader = {prompt: prompt if question in apart else firsts[question] for prompt, question in asked.items()}
    homes: dict[str, str] = {}
    for split, size in sizes.items():
        lacking = [split not in own and "validation" not in own for own in sources]
        keys = {
            leader[origin.prompt]
            for origin, leak in zip(origins["train"], leaks, strict=True)
            if lacking[origin.source] and not leak
        }
        count = int(size * len(keys) + 1e-9) if size < 1 else int(size)
        # Ordered by a hash, the split depends on neither the order of the rows nor any library's random numbers.
        order = sorted(keys - homes.keys(), key=lambda key: xxhash.xxh3_128_digest(f"{seed} {key}".encode()))
        homes |= dict.fromkeys(order[:count], split)
    return [
        None if leak else homes.get(leader[origin.prompt], "train")
        for origin, leak in zip(origins["train"], leaks, strict=True)
    ]
