"""Groups as token ids: TRL's tokens, truncated, with what each token is, and an account of every row."""

import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from os.path import commonprefix
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from filelock import FileLock

from factual_dpo import storage
from factual_dpo.console import notice
from factual_dpo.data import token_cache
from factual_dpo.data.groups import (
    F_DPO,
    HALLUCINATED_FROM,
    Answer,
    Comparison,
    Order,
    answers_of,
    as_rated,
    label_counts,
    marks_of,
)
from factual_dpo.data.loading import PLACE_COLUMN
from factual_dpo.data.messages import Text, is_empty, text_of
from factual_dpo.errors import UserError
from factual_dpo.models.chat_template import (
    RenderedAnswer,
    RenderedPrompt,
    Span,
    TemplateFault,
    encode,
    template_options,
)
from factual_dpo.models.turn_end import end_of_turn

if TYPE_CHECKING:
    from datasets import Dataset


class Kind(IntEnum):
    """What a token of an answer is."""

    OTHER_TURN = 0  # the user's or a tool's, or a header: it never counts
    TEXT = 1
    FALSE = 2  # it overlaps a false span
    ENDING = 3  # it closes a turn. Told from text only in an answer with false spans, where that matters


KEPT = pa.schema(
    {
        "prompt_ids": pa.list_(pa.int32()),
        "answer_ids": pa.list_(pa.list_(pa.int32())),
        "kinds": pa.list_(pa.list_(pa.uint8())),
        "h": pa.list_(pa.float64()),  # as the run's `Order` marks them: NaN without labels, and so for preferences
        "preference": pa.list_(pa.float64()),
        "has_spans": pa.list_(pa.bool_()),  # also where `max_length` has cut them off
        "needs_flipping": pa.bool_(),  # to have any comparison
        "row": pa.int64(),  # its index in the input
    }
)
_ACCOUNT = {
    "dropped": pa.string(),
    "remarks": pa.list_(pa.string()),
    "truncated": pa.bool_(),
    "stored_flipped": pa.bool_(),
    "would_flip": pa.int64(),
    "best_labels": pa.list_(pa.float64()),
    "rated_labels": pa.list_(pa.float64()),  # two for each comparison
}
_EVERY_ROW = pa.schema([*KEPT, *_ACCOUNT.items()])
_EQUAL_WORTH = "all answers have the same worth"


@dataclass(frozen=True)
class TokenGroup:
    prompt_ids: np.ndarray
    answer_ids: list[np.ndarray]
    kinds: list[np.ndarray]
    h: Sequence[float]
    preference: Sequence[float]
    has_spans: Sequence[bool]

    def comparisons(self, order: Order = F_DPO) -> dict[Comparison, float]:
        """Each with its weight. An answer is not compared with its own copy."""
        texts = [ids.tobytes() for ids in self.answer_ids]
        weights = order.weights(self.h, self.preference) if order.compares else {}
        return {(a, b): weight for (a, b), weight in weights.items() if texts[a] != texts[b]}

    def best(self, order: Order) -> list[int]:
        return [index for index in order.best(self.h, self.preference) if len(self.answer_ids[index])]


class NoRowsLeft(UserError):
    """Every row of a split is dropped."""


@dataclass(frozen=True)
class TokenizedGroups:
    dataset: "Dataset"  # the kept rows, in the columns of `KEPT`
    report: dict[str, Any]  # `truncated` and the counts after it are of the kept rows

    def unflipped(self) -> "TokenizedGroups":
        """Without the groups that only flipping gives a comparison."""
        idle = self.dataset.data.column("needs_flipping").to_numpy()
        if not idle.any():
            return self
        dropped = Counter(self.report["dropped"]) + Counter({"no preference, and flipping is off": int(idle.sum())})
        report = _with_rows_left(self.report | {"kept": int((~idle).sum()), "dropped": dict(dropped)}, None)
        return TokenizedGroups(self.dataset.select(np.flatnonzero(~idle), keep_in_memory=True), report)


def token_groups(dataset: "Dataset", rows: Sequence[int]) -> list[TokenGroup]:
    """Of a `TokenizedGroups.dataset`."""
    columns = dataset.with_format("arrow")[list(rows)]
    marks = zip(*(columns[name].to_pylist() for name in ("h", "preference", "has_spans")), strict=True)
    tokens = zip(*(columns[name].to_numpy() for name in ("prompt_ids", "answer_ids", "kinds")), strict=True)
    return [
        TokenGroup(prompt, list(answers), list(kinds), *own)
        for (prompt, answers, kinds), own in zip(tokens, marks, strict=True)
    ]


def tokenize_groups(
    dataset: "Dataset",
    tokenizer: Any,
    *,
    max_length: int | None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    cache_dir: str | Path | None = None,
    num_proc: int | None = None,
    order: Order = F_DPO,
) -> TokenizedGroups:
    """Of the standard rows in `dataset`, those that train in this order. The result is cached by content."""
    from datasets import Dataset

    _warn_if_formatted(dataset.with_format(None)[0]["prompt"], tokenizer)
    used = token_cache.training_columns(dataset) + token_cache.span_columns(dataset)
    used += token_cache.count_columns(dataset) if order.preference_weight else []
    data_hash = token_cache.content_hash(dataset, used)
    stored = order if order.trains_best else replace(order, flipping=True)  # DPO and F-DPO share one file
    key = token_cache.cache_key(data_hash, tokenizer, [max_length, template_options(chat_template_kwargs, {}), stored])
    file = storage.cache_folder(cache_dir) / "tokens" / f"{key}.arrow"
    entry = token_cache.read_entry(file)
    if entry is None:
        file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(file.with_suffix(".lock")):  # of several ranks or jobs, one works and the others wait
            entry = token_cache.read_entry(file)
            if entry is None:
                text = dataset.select_columns([name for name in dataset.column_names if name in (*used, PLACE_COLUMN)])
                settings = {"tokenizer": tokenizer, "max_length": max_length, "shared": chat_template_kwargs}
                settings["order"] = stored
                entry = {"report": _tokenize_into(file, text.with_format(None), settings, num_proc)}
                token_cache.write_entry(file, entry)
    report = _with_rows_left(entry["report"], max_length)
    groups = TokenizedGroups(Dataset.from_file(str(file)), report)
    return groups if order == stored else groups.unflipped()


@dataclass(frozen=True)
class RenderedRow:
    prompt: RenderedPrompt
    answers: list[Answer]  # those that are not empty
    renderings: list[RenderedAnswer]


def rendered_row(row: Mapping[str, Any], where: str, tokenizer: Any, shared: Mapping[str, Any] | None) -> RenderedRow:
    """The one check, for `train` and `audit`, that all of a row reaches the model."""
    answers = [answer for answer in answers_of(row) if not is_empty(answer.response)]
    try:
        prompt = RenderedPrompt(tokenizer, row["prompt"], template_options(shared, row))
        whole = ((prompt.answer(answer.response), answer.cut_off) for answer in answers)
        return RenderedRow(prompt, answers, [it.unended() if cut_off else it for it, cut_off in whole])
    except TemplateFault as fault:
        raise TemplateFault(f"{where}: {fault}") from None


def encoded_groups(tokenizer: Any, rows: Sequence[RenderedRow], places: Sequence[str]) -> list[TokenGroup]:
    """Whole, before any is cut. All texts of a kind go to the tokenizer in one call."""
    wanted: dict[tuple[bool, bool], dict[str, None]] = {}
    for row in rows:
        for way, text in _texts_to_encode(row):
            wanted.setdefault(way, {})[text] = None
    encoded = {}
    for (raw, offsets), texts in wanted.items():
        ids, characters = encode(tokenizer, list(texts), raw=raw, offsets=offsets)
        for number, text in enumerate(texts):
            encoded[(raw, offsets), text] = ids[number], characters[number] if offsets else None
    return [
        _group(row, [encoded[key] for key in _texts_to_encode(row)], where)
        for row, where in zip(rows, places, strict=True)
    ]


def _texts_to_encode(row: RenderedRow) -> Iterator[tuple[tuple[bool, bool], str]]:
    """The prompt, then each whole conversation; with whether it is raw text, and needs its tokens' characters."""
    yield (row.prompt.is_raw, False), row.prompt.text
    for answer, rendering in zip(row.answers, row.renderings, strict=True):
        several_turns = not isinstance(answer.response, str) and len(answer.response) > 1
        yield (row.prompt.is_raw, several_turns or bool(answer.false_spans)), rendering.text


def _group(row: RenderedRow, encoded: list[tuple[list[int], list[Span] | None]], where: str) -> TokenGroup:
    (prompt, *wholes), (_, *offsets) = map(list, zip(*encoded, strict=True))
    if sanitized := row.prompt.sanitized_ids():
        for number, (answer, rendering) in enumerate(zip(row.answers, row.renderings, strict=True)):
            own = row.prompt.sanitized_ids(answer.response) if rendering.as_given else wholes[number]
            if (own != wholes[number] or sanitized != prompt) and (offsets[number] or not rendering.as_given):
                raise UserError(f"{where}: its text holds a control token, which hides where its parts lie. Remove it.")
            wholes[number] = own
        prompt = sanitized
    # Tokens may merge across the end of the prompt; the answers then begin where the ids part.
    start = min(
        (len(prompt) if ids[: len(prompt)] == prompt else len(commonprefix([prompt, ids])) for ids in wholes),
        default=len(prompt),
    )
    kinds = [
        _kinds(np.array(characters[start:]).reshape(-1, 2), answer, rendering)
        if characters
        else np.full(len(ids) - start, Kind.TEXT, np.uint8)
        for ids, characters, answer, rendering in zip(wholes, offsets, row.answers, row.renderings, strict=True)
    ]
    answer_ids = [np.array(ids[start:], np.int32) for ids in wholes]
    has_spans = [bool(answer.false_spans) for answer in row.answers]
    return TokenGroup(np.array(prompt[:start], np.int32), answer_ids, kinds, *marks_of(row.answers), has_spans)


def _kinds(offsets: np.ndarray, answer: Answer, rendering: RenderedAnswer) -> np.ndarray:
    starts, ends = offsets.T
    kinds = np.full(len(offsets), Kind.OTHER_TURN, np.uint8)
    for start, end in rendering.turns:  # some tokenizers give white space no width
        kinds[(starts < end) & (np.maximum(ends, starts + 1) > start)] = Kind.TEXT
    if answer.false_spans:
        for start, end in rendering.endings:
            kinds[(starts >= start) & (starts < end)] = Kind.ENDING
        for start, end in rendering.places(answer.false_spans):
            kinds[(starts < end) & (ends > start)] = Kind.FALSE
    return kinds


def _with_rows_left(report: dict[str, Any], max_length: int | None) -> dict[str, Any]:
    if not report["kept"]:
        reasons = ", ".join(f"{reason}: {count}" for reason, count in report["dropped"].items())
        fix = "Check the data's columns: a group's answers need `h` or `preference`, with values that differ."
        fix = f"Raise `max_length`, now {max_length}." if max_length and "max_length" in reasons else fix
        fix = "Choose another `factuality_lambda` or `preference_weight`." if _EQUAL_WORTH in reasons else fix
        raise NoRowsLeft(f"None of the {report['read']} rows is left ({reasons}). {fix}")
    return report


def _warn_if_formatted(prompt: Text, tokenizer: Any) -> None:
    if not isinstance(prompt, str) and (closing := end_of_turn(tokenizer)) and closing in text_of(prompt):
        notice(
            f"warning: the first prompt holds {closing}, so it looks formatted already. "
            "If it is, set `apply_chat_template: false`."
        )


def _tokenize_into(file: Path, text: "Dataset", settings: dict[str, Any], num_proc: int | None) -> dict[str, Any]:
    """Rows pass through files a batch at a time, so memory does not grow with the data."""
    from datasets import Features

    with tempfile.TemporaryDirectory(prefix=".partial-", dir=file.parent, ignore_cleanup_errors=True) as folder:
        every_row = text.map(
            _tokenize_batch,
            fn_kwargs=settings,
            batched=True,
            batch_size=256,
            with_indices=True,
            remove_columns=text.column_names,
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
    order: Order,
) -> pa.Table:
    rows = [dict(zip(batch, values, strict=True)) for values in zip(*(batch[name] for name in batch), strict=True)]
    places = [
        row.get(PLACE_COLUMN) or f"Row {n} of the data set (counting from 0)"
        for row, n in zip(rows, indices, strict=True)
    ]
    rendered = [rendered_row(row, where, tokenizer, shared) for row, where in zip(rows, places, strict=True)]
    records = [
        _record(row, text, whole, max_length, order) | {"row": index}
        for row, text, whole, index in zip(
            rows, rendered, encoded_groups(tokenizer, rendered, places), indices, strict=True
        )
    ]
    return pa.Table.from_pylist(records, _EVERY_ROW)


def _record(
    row: Mapping[str, Any], rendered: RenderedRow, whole: TokenGroup, max_length: int | None, order: Order
) -> dict[str, Any]:
    whole = replace(whole, h=order.marks(rendered.answers)[0])
    room = None if max_length is None else max(max_length - len(whole.prompt_ids), 0)
    cut = replace(whole, answer_ids=[ids[:room] for ids in whole.answer_ids], kinds=[own[:room] for own in whole.kinds])
    flipped = [pair for pair, weight in cut.comparisons(order).items() if weight or order.keeps_ties]
    unflipped, best = cut.comparisons(Order(flipping=False)), cut.best(order)
    remarks = {
        **dict.fromkeys(rendered.prompt.remarks, True),
        "an empty answer is left out of its group": len(rendered.answers) < len(answers_of(row)),
        "all of an answer's false spans are cut off or blank": any(
            has_spans and Kind.FALSE not in kinds for has_spans, kinds in zip(cut.has_spans, cut.kinds, strict=True)
        ),
        token_cache.UNLIKE_TRL: not all(
            rendering.as_given and len(rendering.turns) == 1 for rendering in rendered.renderings
        ),
    }
    return vars(cut) | {
        "needs_flipping": not unflipped,
        "dropped": None
        if (flipped or best) and len(whole.prompt_ids) and not is_empty(row["prompt"])
        else _reason_to_drop(row, whole, room, order),
        "remarks": [remark for remark, applies in remarks.items() if applies],
        "truncated": room is not None and any(len(ids) > room for ids in whole.answer_ids),
        "stored_flipped": bool(row.get("flipped")),
        "would_flip": len(set(flipped) - set(unflipped)),
        "rated_labels": [cut.h[index] for pair in as_rated(flipped, cut.preference) for index in pair],
        "best_labels": [cut.h[index] for index in best],
    }


def _reason_to_drop(row: Mapping[str, Any], whole: TokenGroup, room: int | None, order: Order) -> str:
    if is_empty(row["prompt"]) or not len(whole.prompt_ids):
        return "empty prompt"
    if len(whole.answer_ids) < 2:
        return "empty answer"
    if whole.best(order):
        return "no answer within max_length"
    if not order.compares:
        return "no best answer with a `preference` other than 0"
    if not any((weights := order.weights(whole.h, whole.preference)).values()):
        return _EQUAL_WORTH if weights else "no two answers differ in preference or label"
    if not any(whole.comparisons(order).values()):
        return "identical answers"
    return "identical within max_length" if room else "no answer within max_length"


def _write_kept(every_row: pa.Table, file: Path) -> dict[str, Any]:
    with storage.atomic(file) as scratch, scratch.open("wb") as stream, pa.ipc.new_stream(stream, KEPT) as writer:
        for batch in every_row.to_batches():
            if (kept := batch.filter(pc.is_null(batch["dropped"])).select(KEPT.names).cast(KEPT)).num_rows:
                writer.write_batch(kept)
    facts = every_row.select([*_ACCOUNT, "h", "has_spans"]).filter(pc.is_null(every_row["dropped"]))
    h_w, h_l = pc.list_flatten(facts["rated_labels"]).to_numpy().reshape(-1, 2).T
    best = pc.list_flatten(facts["best_labels"]).to_numpy()
    return {
        "read": every_row.num_rows,
        "kept": facts.num_rows,
        "dropped": dict(Counter(every_row["dropped"].drop_null().to_pylist())),
        **{name: int(facts[name].to_numpy().sum()) for name in ("truncated", "stored_flipped", "would_flip")},
        "unlabelled": int(np.isnan(pc.list_element(facts["h"], 0).to_numpy()).sum()),
        "labels": label_counts(h_w, h_l),
        "answers": len(pc.list_flatten(facts["h"])),
        "answers_with_spans": int(pc.list_flatten(facts["has_spans"]).to_numpy().sum()),
        "comparisons": len(h_w),
        **({"best": len(best), "best_hallucinated": int((best >= HALLUCINATED_FROM).sum())} if len(best) else {}),
        "remarks": dict(Counter(pc.list_flatten(facts["remarks"]).to_pylist())),
    }
