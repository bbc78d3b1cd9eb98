"""The user's prompts, checked and split before any model loads."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from factual_dpo.answers.options import LogOptions
from factual_dpo.answers.question import Question, warn_of_unshown_evidence
from factual_dpo.answers.suitability import require_suitable
from factual_dpo.console import notice
from factual_dpo.data.cells import is_blank
from factual_dpo.data.keys import question_key
from factual_dpo.data.logs import read_log
from factual_dpo.data.prompts import OUR_TEMPLATES, fill_template
from factual_dpo.data.sources import open_originals
from factual_dpo.data.splits import HELD_OUT, SPLITS, stored_names
from factual_dpo.data.tables import Row
from factual_dpo.errors import UserError
from factual_dpo.evaluation.held_out import FOR_THE_VERIFIER, as_text
from factual_dpo.improve.holding_out import LEAST_PROMPTS, Keyed, hold_out
from factual_dpo.improve.job import JobFolder
from factual_dpo.storage import read_records
from factual_dpo.store import content_key
from factual_dpo.verifiers.settings import VerifierSettings
from factual_dpo.verifiers.steps import words_of

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.2, 1000
_NARROW_ENOUGH = 200  # test questions
_KEPT = ("prompt", "system", "tools", "chat_template_kwargs", *FOR_THE_VERIFIER)


def split_prompts(source: str | Path, options: LogOptions, folder: JobFolder | None = None) -> dict[str, list[Row]]:
    """Each distinct prompt once. A folder's own splits are kept, and one that it lacks is taken from its train.

    A job that has sampled for these prompts, in `folder`, keeps the splits that it has.
    """
    placed = _read(source, options)
    given: dict[str, list[Keyed]] = {}
    seen: dict[str, Question] = {}
    for split in (name for name in reversed(SPLITS) if name in placed):  # a prompt in two splits stays held out
        distinct = {question_key(as_text(each.messages)): each for each in reversed(placed[split])}
        given[split] = [Keyed.of(each) for key, each in distinct.items() if key not in seen]
        seen = distinct | seen
    if repeats := sum(map(len, placed.values())) - len(seen):
        notice(f"{repeats:,} rows repeat another's prompt, and are left out.")

    if folder and (stored := _stored_splits(folder, given)):
        _describe({split: [Keyed.of(Question.of(row)) for row in rows] for split, rows in stored.items()})
        return stored
    splits = hold_out(given, min(max(round(_HELD_OUT_SHARE * len(seen)), LEAST_PROMPTS), _MOST_HELD_OUT))
    if repeats := len(seen) - sum(map(len, splits.values())):
        notice(f"{repeats:,} rows ask a question that another split holds out, and are left out.")
    _check_sizes(source, splits)
    _describe(splits)
    places = {id(question): key for key, question in seen.items()}
    ordered = {
        split: sorted((row.question for row in splits[split]), key=lambda it: places[id(it)]) for split in SPLITS
    }
    return {split: list(map(_slim, questions)) for split, questions in ordered.items()}


def _read(source: str | Path, options: LogOptions) -> dict[str, list[Question]]:
    """The splits are read as one log, so that a column means the same in each."""
    stored = open_originals(source, None, options.columns)
    originals = {split: list(stored[name]()) for split, name in stored_names(stored, "train", source).items()}
    template = options.template(options.verifier)
    log = read_log((row for rows in originals.values() for row in rows), options.columns, template)
    homes = {where: split for split, rows in originals.items() for where, _ in rows}
    placed: dict[str, list[Question]] = {split: [] for split in originals}
    for row, where, _ in log:
        placed[homes[where]].append(Question.of(row, where))
    for questions in placed.values():
        _check_columns(questions, options.verifier)
    everything = [question for questions in placed.values() for question in questions]
    warn_of_unshown_evidence(everything)
    if not any(question.evidence for question in everything):
        notice(
            f"warning: no row of {source} has `evidence`, so no answer is checked against a passage. If yours has "
            "another name, map it with `--columns evidence=YOURS`."
        )
    return placed


def _check_columns(questions: list[Question], verifier: VerifierSettings) -> None:
    require_suitable(verifier, questions, or_gold=True)
    if questions and all(question.answerable is False for question in questions):
        raise UserError(
            f"{questions[0].where}: `answerable` is false here and in every other row. A model would learn only to "
            "decline, and no loss of right answers could be measured. Add questions that their passages answer."
        )


def _slim(question: Question) -> Row:
    row = question.extra | {"question": question.asked, "key_points": question.key_points or None}
    row |= {"evidence": question.evidence} if isinstance(row.get("evidence"), list | dict) else {}
    return {name: row[name] for name in _KEPT if not is_blank(row.get(name))}


def _stored_splits(folder: JobFolder, given: Mapping[str, Sequence[Keyed]]) -> dict[str, list[Row]] | None:
    def content(question: Question) -> str:
        prompt = question.prompt()
        said = [turn | {"content": _in_no_template_of_ours(turn["content"], question)} for turn in prompt.messages]
        return content_key(
            said, prompt.options, question.evidence, question.gold, question.answerable, question.key_points
        )

    def words(question: Question) -> str:
        return content_key(words_of(as_text(question.messages)))

    if not folder.record_file(1).exists():
        return None
    stored = {split: read_records(folder.prompts_file(split)) for split in SPLITS}
    were = {split: {content(Question.of(row)) for row in rows} for split, rows in stored.items()}
    known = set().union(*were.values())
    # Earlier releases took prompts with the same words, such as those about C and C++, for repeats.
    taken = {words(Question.of(row)) for rows in stored.values() for row in rows}
    are = {
        split: {key for row in rows if (key := content(row.question)) in known or words(row.question) not in taken}
        for split, rows in given.items()
    }
    if known != set().union(*are.values()) or any(were[split] != are[split] for split in HELD_OUT if split in are):
        return None
    for row in (row for rows in stored.values() for row in rows):
        row.pop("format_version", None)
    return stored


def _in_no_template_of_ours(text: str, question: Question) -> str:
    """A job keeps the default template that it began with."""
    ours = (fill_template(template, question.asked, question.evidence) for template in OUR_TEMPLATES)
    return question.asked if question.evidence and text in ours else text


def _check_sizes(source: str | Path, splits: Mapping[str, Sequence[Keyed]]) -> None:
    if min(map(len, splits.values())) < LEAST_PROMPTS:
        counts = ", ".join(f"{len(splits[split])} for {split}" for split in SPLITS)
        raise UserError(
            f"{source} has too few distinct prompts to measure anything: {counts}. Each split needs at least "
            f"{LEAST_PROMPTS}, with questions of its own, and a few hundred in all give a useful result."
        )


def _describe(splits: Mapping[str, Sequence[Keyed]]) -> None:
    """What the held-out prompts still share with training."""
    asked = {row.asked for row in splits["train"]}
    passages = {passage for row in splits["train"] for passage in row.passages}
    for split in HELD_OUT:
        rows = splits[split]
        shared = {
            "their question": sum(row.asked in asked for row in rows),
            "a passage": sum(not passages.isdisjoint(row.passages) for row in rows),
        }
        for what, count in shared.items():
            if count:
                notice(f"warning: {count:,} of the {len(rows):,} {split} prompts share {what} with a training prompt.")
    count = len({row.passages if row.asked in asked else row.asked for row in splits["test"]})
    if count < _NARROW_ENOUGH:
        notice(f"With {count} test questions, a share is uncertain by up to {100 / count**0.5:.0f} points either way.")
