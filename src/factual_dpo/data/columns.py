"""Column names: ours, the user's spellings of them, and the option that maps theirs to ours."""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

from factual_dpo.errors import UserError

# These are recognised in any case and with spaces. Every other column keeps the name that the user gave it.
LIST_COLUMNS = frozenset({"steps", "step_scores", "completions", "scores", "tools", "chat_template_kwargs"})
OUR_COLUMNS = LIST_COLUMNS | {
    *("prompt", "chosen", "rejected", "h_w", "h_l", "flipped", "system"),
    *("conversations", "messages", "input", "preferred_output", "non_preferred_output"),
    *("response", "evidence", "answer", "correct", "problem", "question", "id"),
}


def plain_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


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
    names = _new_names(tuple(row), tuple((columns or {}).items()))
    return dict(zip(names, row.values(), strict=True))


def check_mapped(names: Iterable[str], columns: Mapping[str, str] | None, where: str) -> None:
    """Refuse a mapping from a column that is not there: a mistyped label column would leave pairs unlabelled."""
    names = list(names)
    present = {plain_name(name) for name in names}
    for ours, theirs in (columns or {}).items():
        if plain_name(str(theirs)) not in present:
            raise UserError(
                f"{where}: there is no column `{theirs}` to read as `{ours}`, only {listed_columns(names)}."
            )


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
    # A column whose name went to a mapped one is kept beside it.
    return tuple(new.get(name) or (f"original_{name}" if name in dict(columns) else name) for name in names)
