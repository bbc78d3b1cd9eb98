"""Pairs as token ids: TRL's tokens, truncated, with an account of every row, and cached by content."""

import math
import tempfile
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from filelock import FileLock

from factual_dpo import storage
from factual_dpo.console import notice
from factual_dpo.data import token_cache
from factual_dpo.data.cells import as_flag, as_labels, shown
from factual_dpo.data.messages import is_empty, text_of
from factual_dpo.data.token_ids import PairIds, Text, encode_pairs
from factual_dpo.errors import UserError
from factual_dpo.models.chat_template import template_options

if TYPE_CHECKING:
    from datasets import Dataset

TEXT_COLUMNS = ("prompt", "chosen", "rejected")
# Everything in a row that training depends on.
TRAINING_COLUMNS = (*TEXT_COLUMNS, "h_w", "h_l", "flipped", "tools", "chat_template_kwargs")
LABEL_COMBINATIONS = ("0,0", "0,1", "1,0", "1,1")

_ID_COLUMNS = ("prompt_ids", "chosen_ids", "rejected_ids")
_KEPT = pa.schema(
    dict.fromkeys(_ID_COLUMNS, pa.list_(pa.int32())) | {"h_w": pa.float64(), "h_l": pa.float64(), "row": pa.int64()}
)
_EVERY_ROW = pa.schema([*_KEPT, ("dropped", pa.string()), ("truncated", pa.bool_()), ("stored_flipped", pa.bool_())])
_USE_LOAD_PAIRS = "Read the data with `factual_dpo.load_pairs`, which converts other layouts."


@dataclass(frozen=True)
class TokenizedPairs:
    dataset: "Dataset"  # the kept pairs, in the raters' original order; `row` is the index in the input
    report: dict[str, Any]  # `truncated` and the counts after it are of the kept pairs
    fingerprint: str  # of the kept tokens and labels


def tokenize_pairs(
    dataset: "Dataset",
    tokenizer: Any,
    *,
    max_length: int | None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    cache_dir: str | Path | None = None,
    num_proc: int | None = None,
) -> TokenizedPairs:
    from datasets import Dataset

    check_layout(dataset)
    _warn_if_formatted(dataset.with_format(None)[0]["prompt"], tokenizer)
    data_hash = token_cache.content_hash(dataset, TRAINING_COLUMNS)
    key = token_cache.cache_key(data_hash, tokenizer, [max_length, template_options(chat_template_kwargs, {})])
    file = storage.cache_folder(cache_dir) / "tokens" / f"{key}.arrow"
    entry = token_cache.read_entry(file)
    if entry is None:
        file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(file.with_suffix(".lock")):  # of several ranks or jobs, one works and the others wait
            entry = token_cache.read_entry(file)
            if entry is None:
                settings = {"tokenizer": tokenizer, "max_length": max_length, "shared": chat_template_kwargs}
                entry = _tokenize_into(file, dataset, settings, num_proc)
                token_cache.write_entry(file, entry)
    report = entry["report"]
    if not report["kept"]:
        reasons = ", ".join(f"{reason}: {count}" for reason, count in report["dropped"].items())
        fix = f"Raise `max_length`, now {max_length}." if "max_length" in reasons else "Check the data's columns."
        raise UserError(f"None of the {report['read']} pairs is left ({reasons}). {fix}")
    return TokenizedPairs(Dataset.from_file(str(file)), report, entry["fingerprint"])


def label_counts(h_w: np.ndarray, h_l: np.ndarray) -> dict[str, int]:
    """Pairs by their labels, graded ones rounded. Unlabelled pairs (NaN) are left out."""
    combination = (2 * (h_w >= 0.5) + (h_l >= 0.5))[~np.isnan(h_w)]
    return dict(zip(LABEL_COMBINATIONS, np.bincount(combination, minlength=4).tolist(), strict=True))


def check_layout(dataset: Any) -> None:
    from datasets import Dataset

    if not isinstance(dataset, Dataset):
        raise UserError(
            f"The pairs must be one `datasets.Dataset`, not {type(dataset).__name__}; streams are not supported. "
            + _USE_LOAD_PAIRS
        )
    if not len(dataset):
        raise UserError("The data set is empty: it has no pairs.")
    for name in ("image", "images"):
        if name in dataset.column_names:
            raise UserError(f"The data has the column `{name}`, and images are not supported. Use text-only pairs.")
    for name in TEXT_COLUMNS:
        if name not in dataset.column_names:
            raise UserError(f"The data has no `{name}` column, only {dataset.column_names}. {_USE_LOAD_PAIRS}")
    prompt = dataset.with_format(None)[0]["prompt"]
    _check_text(prompt, "prompt", isinstance(prompt, str), _place(0))


def _warn_if_formatted(prompt: Text, tokenizer: Any) -> None:
    if not isinstance(prompt, str) and tokenizer.eos_token and tokenizer.eos_token in text_of(prompt):
        notice(
            f"warning: the first prompt holds {tokenizer.eos_token}, so it looks formatted already. "
            "If it is, set `apply_chat_template: false`."
        )


def _place(index: int) -> str:
    return f"Row {index} of the data set (counting from 0)"


def _check_text(value: Any, column: str, is_string: bool, where: str) -> None:
    if is_string:
        fits = isinstance(value, str)
    else:
        fits = isinstance(value, list) and bool(value) and all(map(_is_text_message, value))
    if not fits:
        raise UserError(
            f"{where}: `{column}` is {shown(value)}, but prompt and answers must be all strings, "
            f"or all lists of messages with a role and a string as content. {_USE_LOAD_PAIRS}"
        )


def _is_text_message(turn: Any) -> bool:
    return isinstance(turn, dict) and "role" in turn and isinstance(turn.get("content") or "", str)


def _tokenize_into(file: Path, dataset: "Dataset", settings: dict[str, Any], num_proc: int | None) -> dict[str, Any]:
    """Rows pass through files a batch at a time, so memory does not grow with the data."""
    from datasets import Features

    used = [name for name in TRAINING_COLUMNS if name in dataset.column_names]
    text = dataset.with_format(None).select_columns(used)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=file.parent, ignore_cleanup_errors=True) as folder:
        every_row = text.map(
            _tokenize_batch,
            fn_kwargs=settings | {"is_string": isinstance(text[0]["prompt"], str)},
            batched=True,
            batch_size=256,
            with_indices=True,
            remove_columns=used,
            features=Features.from_arrow_schema(_EVERY_ROW),
            num_proc=num_proc if num_proc and num_proc > 1 else None,
            cache_file_name=str(Path(folder) / "rows.arrow"),
            new_fingerprint=file.stem,
            desc="Tokenising",
        )
        return _write_kept(every_row.data.table, file)


def _tokenize_batch(
    batch: Mapping[str, list[Any]],
    indices: list[int],
    *,
    tokenizer: Any,
    max_length: int | None,
    shared: Mapping[str, Any] | None,
    is_string: bool,
) -> pa.Table:
    rows = [dict(zip(batch, values, strict=True)) for values in zip(*(batch[name] for name in batch), strict=True)]
    places = [_place(index) for index in indices]
    for row, where in zip(rows, places, strict=True):
        for column in TEXT_COLUMNS:
            _check_text(row[column], column, is_string, where)
        if not is_string and row["chosen"][0]["role"] in ("system", "user"):
            raise UserError(f"{where}: `chosen` is a whole conversation, not an answer. {_USE_LOAD_PAIRS}")
    records = []
    for index, where, row, ids in zip(
        indices, places, rows, encode_pairs(tokenizer, rows, places, shared), strict=True
    ):
        h_w, h_l = as_labels(row.get("h_w"), row.get("h_l"), where) or (math.nan, math.nan)
        flipped = bool(as_flag(row.get("flipped"), "flipped", where))
        if flipped:
            ids, h_w, h_l = PairIds(ids.prompt, ids.rejected, ids.chosen), h_l, h_w
        room = None if max_length is None else max(max_length - len(ids.prompt), 0)
        cut = PairIds(ids.prompt, ids.chosen[:room], ids.rejected[:room])
        values = [*cut, h_w, h_l, index, _reason_to_drop(row, ids, cut), cut != ids, flipped]
        records.append(dict(zip(_EVERY_ROW.names, values, strict=True)))
    return pa.Table.from_pylist(records, _EVERY_ROW)


def _reason_to_drop(row: Mapping[str, Any], whole: PairIds, cut: PairIds) -> str | None:
    if is_empty(row["prompt"]) or not whole.prompt:
        return "empty prompt"
    if is_empty(row["chosen"]) or is_empty(row["rejected"]) or not whole.chosen or not whole.rejected:
        return "empty answer"
    if whole.chosen == whole.rejected:
        return "identical answers"
    if not cut.chosen:
        return "no answer within max_length"
    if cut.chosen == cut.rejected:
        return "identical within max_length"
    return None


def _write_kept(every_row: pa.Table, file: Path) -> dict[str, Any]:
    digests = {name: (xxhash.xxh3_128(), xxhash.xxh3_128()) for name in _ID_COLUMNS}
    with storage.atomic(file) as scratch, scratch.open("wb") as stream, pa.ipc.new_stream(stream, _KEPT) as writer:
        for batch in every_row.to_batches():
            kept = batch.filter(pc.is_null(batch["dropped"])).select(_KEPT.names).cast(_KEPT)
            if kept.num_rows:
                writer.write_batch(kept)
            for name, (lengths, ids) in digests.items():  # apart, so that batch sizes leave no trace
                lengths.update(kept[name].value_lengths().to_numpy().tobytes())
                ids.update(kept[name].flatten().to_numpy().tobytes())
    facts = every_row.drop_columns(list(_ID_COLUMNS)).filter(pc.is_null(every_row["dropped"]))
    h_w, h_l = facts["h_w"].to_numpy(), facts["h_l"].to_numpy()
    report = {
        "read": every_row.num_rows,
        "kept": facts.num_rows,
        "dropped": dict(Counter(every_row["dropped"].drop_null().to_pylist())),
        "truncated": int(facts["truncated"].to_numpy().sum()),
        "stored_flipped": int(facts["stored_flipped"].to_numpy().sum()),
        "would_flip": int((h_w > h_l).sum()),
        "unlabelled": int(np.isnan(h_w).sum()),
        "labels": label_counts(h_w, h_l),
    }
    parts = [digest.digest() for pair in digests.values() for digest in pair] + [h_w.tobytes(), h_l.tobytes()]
    return {"report": report, "fingerprint": xxhash.xxh3_128_hexdigest(b"".join(parts))}
