"""Where pairs come from: a file, a folder of split files, or the Hub. Each is a set of named splits."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from itertools import count
from os import PathLike
from pathlib import Path
from typing import Any

from factual_dpo.data.columns import plain_name
from factual_dpo.data.limits import check_row
from factual_dpo.data.tables import PlacedRows, iter_originals, mapped_rows, table_suffix, tidy_rows
from factual_dpo.errors import UserError

Splits = dict[str, Callable[[], PlacedRows]]

_SPELLINGS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev", "eval"),
    "test": ("test", "testing"),
}
_SHARD = re.compile(r"-\d{5}-of-\d{5}.*|(?<=train)[-_.]\d+$")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def open_source(source: Any, config: str | None, columns: Mapping[str, str] | None) -> Splits:
    """A single file, or a `Dataset` in memory, is the split `train`."""
    stored = open_originals(source, config, columns)
    splits: Splits = {name: functools.partial(_mapped, rows, columns) for name, rows in stored.items()}
    if not isinstance(source, str | PathLike) or plain_name(str((columns or {}).get("prompt"))) != "instruction":
        return splits
    return {name: functools.partial(_as_alpaca, rows) for name, rows in splits.items()}


def open_originals(source: Any, config: str | None, columns: Mapping[str, str] | None) -> Splits:
    """The same rows as the source has them."""
    is_stored = isinstance(source, str | PathLike)
    return _stored_splits(source, config, columns) if is_stored else _memory_splits(source, columns)


def _mapped(rows: Callable[[], PlacedRows], columns: Mapping[str, str] | None) -> PlacedRows:
    return mapped_rows(rows(), columns)


def _as_alpaca(rows: Callable[[], PlacedRows]) -> PlacedRows:
    """An `instruction` that is mapped to `prompt` still takes its `input` along."""
    for where, row in rows():
        yield where, {"instruction" if name == "prompt" else name: value for name, value in row.items()}


def _memory_splits(source: Any, columns: Mapping[str, str] | None) -> Splits:
    from datasets import Dataset, DatasetDict

    if isinstance(source, DatasetDict):
        return _dataset_splits(source, "the data set", columns)
    if not isinstance(source, Dataset):
        raise UserError(
            f"The data must be a `datasets.Dataset`, not {type(source).__name__}; streams are not supported."
        )
    places = (f"Row {index} of the data set (counting from 0)" for index in range(len(source)))
    return {"train": lambda: tidy_rows(_dataset_rows(source, places), columns, "The data set")}


def _stored_splits(source: Any, config: str | None, columns: Mapping[str, str] | None) -> Splits:
    path = Path(source).expanduser()
    if path.is_dir():
        return _folder_splits(path / config if config else path, columns)
    if path.exists():
        return {"train": functools.partial(iter_originals, path, columns)}
    if table_suffix(path) or not _HUB_ID.fullmatch(str(source)):
        raise UserError(f"There is no file or folder {source}. Check the path; a Hub id has the form `owner/name`.")
    return _dataset_splits(_from_hub(str(source), config), str(source), columns)


def find_split(splits: Splits, wanted: str) -> str | None:
    """The source's name for a split: `validation` may be `dev`, and `train` may be `pairs_train`."""
    spellings = _SPELLINGS.get(wanted, (wanted,))
    for spelling in spellings:
        for name in splits:
            if name.lower() == spelling.lower():
                return name
    partial = [name for name in splits if not set(spellings).isdisjoint(re.split(r"[-_. ]", name.lower()))]
    return partial[0] if len(partial) == 1 else None


def require_split(splits: Splits, wanted: str, source: object) -> str:
    name = find_split(splits, wanted)
    if name is None:
        raise UserError(
            f"{source} has no split `{wanted}`, only {', '.join(splits)}. Name one of these (in a recipe, "
            "with `dataset_train_split`), or one file."
        )
    return name


def _folder_splits(folder: Path, columns: Mapping[str, str] | None) -> Splits:
    if (folder / "dataset_dict.json").exists() or (folder / "state.json").exists():
        from datasets import DatasetDict, load_from_disk

        saved = load_from_disk(str(folder))
        return _dataset_splits(saved if isinstance(saved, DatasetDict) else {"train": saved}, str(folder), columns)
    split_names = {name for spellings in _SPELLINGS.values() for name in spellings}
    files: dict[str, list[Path]] = defaultdict(list)
    for file in sorted([*folder.glob("*"), *folder.glob("*/*")]):
        suffix = table_suffix(file)
        inside = file.parent.name.lower() if file.parent != folder else ""
        if suffix and not file.name.startswith(".") and inside in ("", "data", *split_names):
            stem = file.name[: file.name.lower().rindex(suffix)]
            files[inside if inside in split_names else _SHARD.sub("", stem)].append(file)
    if not files:
        raise UserError(f"{folder} holds no data files. It needs train.jsonl, or a .json, .csv or .parquet file.")
    splits: Splits = {name: functools.partial(_shard_rows, shards, columns) for name, shards in files.items()}
    if len(splits) == 1 and not any(find_split(splits, name) for name in _SPELLINGS):
        return {"train": splits.popitem()[1]}
    return splits


def _shard_rows(shards: list[Path], columns: Mapping[str, str] | None) -> PlacedRows:
    if len({(shard.parent, "".join(shard.suffixes[-1:])) for shard in shards}) > 1:
        raise UserError(f"{' and '.join(map(str, shards[:4]))} hold the same split. Keep one, or name the file.")
    for shard in shards:
        yield from iter_originals(shard, columns)


def _from_hub(name: str, config: str | None) -> Mapping[str, Any]:
    import datasets
    from datasets.exceptions import DatasetsError

    try:
        return datasets.load_dataset(name, config)
    except (DatasetsError, OSError, ValueError, RuntimeError) as error:
        raise UserError(
            f"There is no file or folder {name}, and the Hub did not give a data set of that name: "
            f"{str(error).strip()[:400]}\nCheck the name and the network. If the data set is gated or private, "
            "ask for access on its page and run `hf auth login`."
        ) from None


def _dataset_splits(datasets: Mapping[str, Any], name: str, columns: Mapping[str, str] | None) -> Splits:
    def rows(split: str) -> PlacedRows:
        places = (f"{name}, split {split}, row {number}" for number in count(1))
        return tidy_rows(_dataset_rows(datasets[split], places), columns, f"The split {split} of {name}")

    return {str(split): functools.partial(rows, split) for split in datasets}


def _dataset_rows(dataset: Any, places: Iterable[str]) -> PlacedRows:
    from factual_dpo.data.arrow_rows import padded_columns, without_padding

    padded = padded_columns(dataset.data.schema)
    for row, where in zip(dataset.with_format(None), places, strict=False):
        check_row(row, where)
        yield where, row | {name: without_padding(row[name], kind) for name, kind in padded.items()}
