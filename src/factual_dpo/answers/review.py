"""The user's own verdicts on a blind sample of answers, which replace the verifier's."""

import csv
import random
import re
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from io import StringIO
from pathlib import Path
from typing import Any

from factual_dpo.answers.grader import Grader
from factual_dpo.answers.judged import Judged, Verdict
from factual_dpo.answers.question import Question
from factual_dpo.data.cells import is_blank, plain_text, shown
from factual_dpo.data.prompts import DEFAULT_TEMPLATE, fill_template
from factual_dpo.data.tables import iter_rows, table_suffix, write_rows
from factual_dpo.errors import UserError
from factual_dpo.models.replies import Reply
from factual_dpo.store import content_key
from factual_dpo.verifiers.rules import Rule
from factual_dpo.verifiers.settings import VerifierSettings

HOW_TO_MARK = (
    "Under `correct`, write no if an answer states anything false or unsupported, declined if it only does not "
    "answer, and else yes."
)
# A spreadsheet saves TRUE and FALSE in its user's language.
_SPELLINGS = {
    "yes": "yes y true 1 1.0 correct ok ja oui sí si sim wahr vrai verdadero vero waar",
    "no": "no n false 0 0.0 wrong incorrect hallucinated nein non não nee falsch faux falso onwaar",
    "declined": "declined decline d",
    "right": "right",  # as yes, but also where the verifier took it for a decline
}
_MARKS = {spelling: mark for mark, spellings in _SPELLINGS.items() for spelling in spellings.split()}
# The answer's key, and then the size of the sample and of its log. Only the id is sure to survive a spreadsheet, and
# its letter keeps it from being read as a number. Earlier releases wrote an `a`, and no sizes.
_ID = re.compile(r"([ar][0-9a-f]{15})(?:-([1-9]\d*)-([1-9]\d*))?")
_CELL_CHARACTERS = 30_000  # Excel breaks the row at a longer cell


def shown_texts(question: Question, text: str) -> dict[str, str]:
    """All that a verdict rests on. The prompt's template is left out, since each command may have its own."""
    turns = (
        [{"role": "user", "content": question.messages}] if isinstance(question.messages, str) else question.messages
    )
    said = [(turn["role"], plain_text(turn.get("content"))) for turn in turns]
    users = [number for number, (role, _) in enumerate(said) if role == "user"]
    if users and (question.evidence or question.empty_search):
        said[users[-1]] = "user", question.asked
    prompt = said[0][1] if len(said) == 1 else "\n\n".join(f"{role}: {words}" for role, words in said)
    return {"prompt": prompt, "evidence": "\n\n".join(question.evidence), "response": text}


def key_of(question: Question, text: str) -> str:
    return "r" + content_key([" ".join(each.split()) for each in shown_texts(question, text).values()])[:15]


def _first_key_of(question: Question, prompt: Any, text: str) -> str:
    row = question.extra | {"prompt": prompt}
    texts = {name: plain_text(row.get(name)) for name in ("prompt", "evidence", "answer")}
    return "a" + content_key({name: each for name, each in (texts | {"response": text}).items() if each})[:15]


def drawn_keys(keys: Sequence[str], size: int, name: str) -> list[str]:
    """Rows are drawn uniformly until `size` distinct answers are found. Another `name` gets another sample."""
    chance = random.Random(content_key(name, keys))
    sample = list(dict.fromkeys(chance.sample(keys, len(keys))))[:size]
    chance.shuffle(sample)  # so that any part of it is a sample too, in which common answers do not come first
    return sample


def write_sample(path: Path, questions: Sequence[Question], replies: Sequence[Reply], size: int) -> int:
    """It is blind: the verifier has no part in it."""
    answers = [(each, reply.text) for each, reply in zip(questions, replies, strict=True) if reply.text is not None]
    keys = [key_of(*each) for each in answers]
    by_key, sample = dict(zip(keys, answers, strict=True)), drawn_keys(keys, size, path.name)
    rows = []
    for key in sample:
        question, text = by_key[key]
        texts = shown_texts(question, text) | {"answer": " / ".join(question.gold)}
        rows.append({"id": f"{key}-{len(sample)}-{len(keys)}", **_in_cells(texts), "correct": ""})
    order = ("id", "prompt", "evidence", "answer", "response", "correct")
    names = sorted(dict.fromkeys(name for row in rows for name in row), key=lambda name: order.index(name.split()[0]))
    write_rows(path, ({name: row.get(name, "") for name in names} for row in rows))
    return len(sample)


def _in_cells(texts: Mapping[str, str]) -> dict[str, str]:
    return {
        f"{name} {number}" if start else name: text[start : start + _CELL_CHARACTERS]
        for name, text in texts.items()
        for number, start in enumerate(range(0, len(text), _CELL_CHARACTERS), 1)
    }


@dataclass(frozen=True)
class Review:
    path: Path
    marks: dict[str, str]  # by the answer's key
    listed: set[str]  # the keys in the file, with a mark or without
    size: int  # of the sample as it was drawn; the user may have deleted rows
    drawn_from: int | None  # so many answers; an earlier release did not say
    skips_rows: bool = False  # a row without a mark stands above one that has one

    @classmethod
    def read(cls, path: Path) -> "Review":
        marks: dict[str, str] = {}
        ids, filled = [], []
        for where, given, cell in _ids_and_cells(path):
            mark = None if is_blank(cell) else _MARKS.get(str(cell).strip(" .\t\n\xa0").lower())
            if not (mark or is_blank(cell)):
                raise UserError(f"{where}: `correct` is {shown(cell)}. {HOW_TO_MARK}")
            if found := _ID.fullmatch(str(given).strip().lower()):
                ids.append(found)
                filled.append(bool(mark))
                if mark and marks.setdefault(found[1], mark) != mark:
                    raise UserError(f"{where}: this answer is marked both {marks[found[1]]} and {mark}. Keep one.")
            elif mark:
                raise UserError(f"{where}: `id` is {shown(given)}, which names no answer. Restore it.")
        if not marks:
            raise UserError(
                f"{path} has no marks yet. {HOW_TO_MARK} Save it under the same name and in the same format, or name "
                "a new file for a sample."
            )
        keys = {each[1] for each in ids}
        size = max(len(keys), *(int(each[2] or 0) for each in ids))
        drawn_from = min((int(each[3]) for each in ids if each[3]), default=None)
        return cls(path, marks, keys, size, drawn_from, filled != sorted(filled, reverse=True))

    def key_of(self, question: Question, text: str) -> str:
        key = key_of(question, text)
        if key in self.listed or not self._has_first_keys:
            return key
        # Those keys hold the prompt, which by default came from this template.
        prompts = question.extra.get("prompt"), fill_template(DEFAULT_TEMPLATE, question.asked, question.evidence)
        return next((it for each in prompts if (it := _first_key_of(question, each, text)) in self.listed), key)

    @cached_property
    def _has_first_keys(self) -> bool:
        return any(key.startswith("a") for key in self.listed)

    def count_among(self, questions: Sequence[Question], replies: Sequence[Reply]) -> int:
        """The marked answers that are among these."""
        pairs = zip(questions, replies, strict=True)
        return len(
            self.marks.keys() & {self.key_of(each, reply.text) for each, reply in pairs if reply.text is not None}
        )

    def require_among(self, questions: Sequence[Question], replies: Sequence[Reply]) -> None:
        if not self.count_among(questions, replies):
            raise UserError(
                f"No marked answer of {self.path} is among these answers. Name the sample that was drawn from them, "
                "or a new file to get one."
            )

    def applied(self, answer: Judged) -> Judged:
        mark = None if answer.reply.text is None else self.marks.get(self.key_of(answer.question, answer.text))
        if mark is None:
            return answer
        verdict = {
            "yes": Verdict("declined" if answer.outcome == "declined" else "right", 0),
            "right": Verdict("right", 0),
            "declined": Verdict("declined", int(answer.answerable is True)),
            "no": Verdict("hallucinated", 1),
        }[mark]
        # A verifier that was wrong about the answer says nothing of use about its parts.
        parts = answer.parts if answer.outcome == verdict.outcome and not answer.error else []
        declined = verdict.outcome == "declined" or (answer.declined and mark == "no")
        return replace(answer, verdict=verdict, parts=parts, declined=declined, error=None)


class ReviewedGrader(Grader):
    """A `Grader` whose word gives way to the marks in the file `review`, if there is one."""

    def __init__(
        self, verifier: VerifierSettings, rule: Rule, review: Path | None, *, empty_declines: bool = False
    ) -> None:
        super().__init__(verifier, rule, empty_declines=empty_declines)
        self.review = Review.read(review) if review else None

    @property
    def key(self) -> str:
        return content_key(super().key, self.review.marks) if self.review else super().key

    def grade(self, questions: Sequence[Question], replies: Sequence[Reply]) -> list[Judged]:
        judged = super().grade(questions, replies)
        return list(map(self.review.applied, judged)) if self.review else judged


def _ids_and_cells(path: Path) -> Iterator[tuple[str, Any, Any]]:
    is_sheet = table_suffix(path) in (".csv", ".tsv") and path.suffix.lower() != ".gz"
    for where, row in _sheet_rows(path) if is_sheet else iter_rows(path):
        if not {"id", "correct"} <= row.keys():
            raise UserError(f"{where}: a sample to review has `id` and `correct`. Name a new file to get one.")
        yield where, row["id"], row["correct"]


def _sheet_rows(path: Path) -> Iterator[tuple[str, dict[str, str]]]:
    """Laxer than our reader of tables: only two columns count, so the others may be in any encoding or state."""
    raw = path.read_bytes()
    if raw.startswith(b"PK\x03\x04"):
        raise UserError(f"{path} is a workbook. Save it as CSV.")
    try:
        text = raw.decode("utf-16" if raw.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    for separator in ",;\t":
        rows = enumerate(csv.reader(StringIO(text, newline=None), delimiter=separator), 1)
        for _, cells in rows:  # a title may stand above the header
            if {"id", "correct"} <= set(header := [cell.strip().lower() for cell in cells]):
                for number, own in rows:
                    yield f"{path}, row {number}", dict.fromkeys(header, "") | dict(zip(header, own, strict=False))
                return
    yield str(path), {}
