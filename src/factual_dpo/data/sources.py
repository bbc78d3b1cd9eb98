"""Where pairs come from: a file, a folder of split files, or the Hub. Each is a set of named splits."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from factual_dpo.data.limits import check_row
from factual_dpo.data.tables import PlacedRows, iter_rows, table_suffix, tidy_rows
from factual_dpo.errors import UserError

Splits = dict[str, Callable[[], PlacedRows]]

_SPELLINGS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev", "eval"),
    "test": ("test", "testing"),
}
_SHARD = re.compile(r"-\d{5}-of-\d{5}.*|(?<=train)[-_.]\d+$")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def open_source(source: str | Path, config: str | None, columns: Mapping[str, str] | None) -> Splits:
    """A single file is the split `train`."""
    path = Path(source).expanduser()
    if path.is_dir():
        return _folder_splits(path / config if config else path, columns)
    if path.exists():
        return {"train": functools.partial(iter_rows, path, columns)}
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


def require_split(splits: Splits, wanted: str, source: str | Path) -> str:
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
        yield from iter_rows(shard, columns)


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
    def checked_rows(split: str) -> PlacedRows:
        for number, row in enumerate(datasets[split], 1):
            check_row(row, where := f"{name}, split {split}, row {number}")
            yield where, row

    def rows(split: str) -> PlacedRows:
        return tidy_rows(checked_rows(split), columns, f"The split {split} of {name}")

    return {str(split): functools.partial(rows, split) for split in datasets}
