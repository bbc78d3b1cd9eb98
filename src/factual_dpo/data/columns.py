"""Column names: ours, the user's spellings of them, and the option that maps theirs to ours."""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

from factual_dpo.data.cells import structured
from factual_dpo.errors import UserError

# These are recognised in any case and with spaces. Every other column keeps the name that the user gave it.
LIST_COLUMNS = frozenset({"steps", "step_scores", "completions", "scores", "tools", "chat_template_kwargs"})
OUR_COLUMNS = LIST_COLUMNS | {
    *("prompt", "chosen", "rejected", "h_w", "h_l", "flipped", "system"),
    *("conversations", "messages", "input", "preferred_output", "non_preferred_output"),
    *("response", "evidence", "answer", "correct", "problem", "question", "id"),
}
# What logs call them. The first that a file has stands in where ours is missing.
OTHER_NAMES = {
    "question": ("query", "user_input", "input"),
    "evidence": (
        *("retrieval_context", "retrieved_contexts", "source_documents", "source_nodes"),
        *("passages", "passage", "contexts", "context", "documents", "reference_contexts"),
    ),
    "response": ("actual_output", "result", "output", "completion"),
    "answer": ("ground_truth", "ground_truths", "reference", "expected_output", "reference_answer", "answers"),
    "answerable": (),
    "key_points": (),
    "system": ("system_prompt",),
}
_STEP = re.compile(r"[^.\[\]]+")
_MISSING = object()


def plain_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


@functools.lru_cache(maxsize=4096)
def bare_name(name: str) -> str:
    """The same for `actual_output`, `actualOutput` and `Actual Output`."""
    return plain_name(name).replace("_", "")


def parse_columns(pairs: Iterable[str] | None) -> dict[str, str]:
    """`["chosen=good", "rejected=bad"]` as a mapping from our names to the file's."""
    columns = {}
    for pair in pairs or ():
        for item in re.split(r",(?=\s*\w+=)", pair):
            ours, _, theirs = (part.strip() for part in item.partition("="))
            if not ours or not theirs:
                raise UserError(f"--columns takes OURS=YOURS, as in `--columns chosen=good`, not `{item}`.")
            columns[ours] = theirs
    return columns


def renamed(row: Mapping[str, Any], columns: Mapping[str, str] | None) -> dict[str, Any]:
    """A column that is mapped changes its name. A part of one, named by its path, is copied."""
    mapping = tuple((columns or {}).items())
    new = dict(zip(_new_names(tuple(row), mapping), row.values(), strict=True))
    for ours, theirs in mapping:
        if ours not in new and (value := _value_at(row, str(theirs))) is not _MISSING:
            new[ours] = value
    return new


def path_root(path: str) -> str:
    return "".join(_STEP.findall(path)[:1])


def unmatched(row: Mapping[str, Any], columns: Mapping[str, str]) -> dict[str, str]:
    return {ours: theirs for ours, theirs in columns.items() if _value_at(row, str(theirs)) is _MISSING}


def _value_at(row: Mapping[str, Any], path: str) -> Any:
    """`outputs.docs.0.text`. Without an index, a step is taken in every item of a list."""
    names = {bare_name(name): name for name in row}
    steps = _STEP.findall(path)
    for count in range(len(steps), 0, -1):  # a column's own name may have dots
        if (name := names.get(bare_name(path if count == len(steps) else ".".join(steps[:count])))) is not None:
            return _follow(row[name], steps[count:])
    return _MISSING


def _follow(value: Any, steps: list[str]) -> Any:
    if not steps:
        return value
    value, (step, *rest) = structured(value), steps
    if isinstance(value, dict):
        return _follow(value[step], rest) if step in value else _MISSING
    if not isinstance(value, list):
        return _MISSING
    if re.fullmatch(r"-?\d{1,9}", step):
        return _follow(value[int(step)], rest) if -len(value) <= int(step) < len(value) else _MISSING
    found = [_follow(item, rest if step == "*" else steps) for item in value]
    is_found = any(item is not _MISSING for item in found)
    return [None if item is _MISSING else item for item in found] if is_found else _MISSING


def unmatched_column(ours: str, theirs: str, row: Mapping[str, Any], where: str) -> UserError:
    """A mistyped label column would leave pairs unlabelled."""
    inner = _value_at(row, root := path_root(str(theirs)))
    while isinstance(inner := structured(inner), list) and inner:
        inner = inner[0]
    names = [f"{root}.{key}" for key in inner] if isinstance(inner, dict) else row
    return UserError(f"{where}: there is no column `{theirs}` to read as `{ours}`, only {listed_columns(names)}.")


def missing_column(name: str, row: Mapping[str, Any], where: str) -> UserError:
    return UserError(
        f"{where}: there is no column `{name}`, only {listed_columns(row)}. If yours has another name, map it with "
        f"`--columns {name}=YOURS`; in a recipe, with `dataset_columns: {{{name}: YOURS}}`; "
        "in a suite, under `columns`."
    )


def listed_columns(names: Iterable[str]) -> str:
    return ", ".join(f"`{name[:40]}`" for name in list(names)[:20])


@functools.lru_cache(maxsize=256)
def _new_names(names: tuple[str, ...], columns: tuple[tuple[str, str], ...]) -> tuple[str, ...]:
    wanted = dict(columns)
    wanted |= {ours: ours for ours in sorted(OUR_COLUMNS) if ours not in wanted}
    new: dict[str, str] = {}
    for ours, theirs in wanted.items():
        matches = [name for name in names if name not in new and plain_name(name) == plain_name(str(theirs))]
        if matches:
            new[theirs if theirs in matches else matches[0]] = ours
    # An `answer` that something else is read from is no gold answer.
    if any(ours != "answer" and plain_name(path_root(str(theirs))) == "answer" for ours, theirs in columns):
        new = {name: ours for name, ours in new.items() if ours != "answer" or ours in dict(columns)}
        columns += (("answer", ""),)
    # A column whose name went to a mapped one is kept beside it.
    return tuple(new.get(name) or (f"original_{name}" if name in dict(columns) else name) for name in names)
