"""The user's prompts, checked and split before any model loads."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from factual_dpo.answers.options import LogOptions
from factual_dpo.answers.question import Question, warn_of_unshown_evidence
from factual_dpo.answers.suitability import require_suitable
from factual_dpo.console import notice
from factual_dpo.data.cells import is_blank, plain_text
from factual_dpo.data.prompts import question_of, with_prompt
from factual_dpo.data.sources import open_source
from factual_dpo.data.splits import HELD_OUT, SPLITS, stored_names
from factual_dpo.data.tables import Row
from factual_dpo.errors import UserError
from factual_dpo.evaluation.held_out import FOR_THE_VERIFIER, as_text, question_key
from factual_dpo.store import content_key
from factual_dpo.verifiers.settings import VerifierSettings

LEAST_PROMPTS = 10  # in each split
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.2, 1000
_NARROW_ENOUGH = 200  # test prompts
_KEPT = ("prompt", "system", "tools", "chat_template_kwargs", *FOR_THE_VERIFIER)


def split_prompts(source: str | Path, options: LogOptions) -> dict[str, list[Row]]:
    """Each distinct prompt once. A folder's own splits are kept, and one that it lacks is taken from its train."""
    stored = open_source(source, None, options.columns)
    placed = {
        split: [Question.of(with_prompt(row, where, options.prompt_template), where) for where, row in stored[name]()]
        for split, name in stored_names(stored, "train", source).items()
    }
    for rows in placed.values():
        _check_columns(rows, options.verifier)
    everything = [entry for rows in placed.values() for entry in rows]
    warn_of_unshown_evidence(everything)
    if not any(question.evidence for question in everything):
        notice(
            f"warning: no row of {source} has `evidence`, so no answer is checked against a passage. If yours has "
            "another name, map it with `--columns evidence=YOURS`."
        )

    splits: dict[str, list[Row]] = {}
    seen: set[str] = set()
    for split in (name for name in reversed(SPLITS) if name in placed):  # a prompt in two splits stays held out
        distinct = {question_key(as_text(each.messages)): each.extra for each in reversed(placed[split])}
        splits[split] = [_slim(row) for key, row in sorted(distinct.items()) if key not in seen]
        seen |= distinct.keys()
    if repeats := sum(map(len, placed.values())) - len(seen):
        notice(f"{repeats:,} rows repeat another's prompt, and are left out.")
    size = min(max(round(_HELD_OUT_SHARE * len(seen)), LEAST_PROMPTS), _MOST_HELD_OUT)
    for split in (name for name in HELD_OUT if name not in splits):
        splits[split], splits["train"] = _hold_out(splits["train"], size)
    _check_sizes(source, splits)
    return {split: splits[split] for split in SPLITS}


def _check_columns(questions: list[Question], verifier: VerifierSettings) -> None:
    require_suitable(verifier, questions, or_gold=True)
    if questions and all(question.answerable is False for question in questions):
        raise UserError(
            f"{questions[0].where}: `answerable` is false here and in every other row. A model would learn only to "
            "decline, and no loss of right answers could be measured. Add questions that their passages answer."
        )


def _slim(row: Row) -> Row:
    return {name: row[name] for name in _KEPT if not is_blank(row.get(name))}


def _hold_out(rows: list[Row], size: int) -> tuple[list[Row], list[Row]]:
    """All questions on a passage go one way, unless a few passages serve them all. Then all rows of a question do."""
    keys = [content_key(plain_text(row.get("evidence")).split()) for row in rows]
    if max(Counter(keys).values(), default=0) > size / 2:
        keys = [question_key(question_of(row)) for row in rows]
    held_out, count = set(), 0
    for key, members in sorted(Counter(keys).items()):  # by a hash, so the order of the rows does not matter
        if count < size:
            held_out.add(key)
            count += members
    taken = [row for row, key in zip(rows, keys, strict=True) if key in held_out]
    return taken, [row for row, key in zip(rows, keys, strict=True) if key not in held_out]


def _check_sizes(source: str | Path, splits: Mapping[str, list[Row]]) -> None:
    if min(map(len, splits.values())) < LEAST_PROMPTS:
        counts = ", ".join(f"{len(splits[split])} for {split}" for split in SPLITS)
        raise UserError(
            f"{source} has too few distinct prompts to measure anything: {counts}. Each split needs at least "
            f"{LEAST_PROMPTS}, and a few hundred in all give a useful result."
        )
    if (count := len(splits["test"])) < _NARROW_ENOUGH:
        notice(f"With {count} test prompts, a share is uncertain by up to {100 / count**0.5:.0f} points either way.")
