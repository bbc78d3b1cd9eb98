"""`check`'s page: each failed sentence, with the reason, beside its evidence."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from factual_dpo.answers.judged import Judged, listed_counts
from factual_dpo.answers.review import key_of, shown_texts
from factual_dpo.check import wording
from factual_dpo.check.findings import Figures, Findings, outcome_of
from factual_dpo.console import shortened
from factual_dpo.report.marked_text import Answer, Asked
from factual_dpo.report.page import render

_MOST_SHOWN = {"hallucinated": 500, "wrong citations": 50, "declined": 20, "right": 20, "unscored": 20}
_QUOTED, _REASON = 60, 600  # characters


@dataclass(frozen=True)
class Example:
    place: str
    asked: Asked
    answer: Answer
    expected_is: str
    notes: list[tuple[str, str]]  # a piece of the answer, which may be empty, and what there is to say of it


def render_check(name: str, findings: Findings, settings: dict[str, str], command: str) -> str:
    sections = {}
    for title, most in _MOST_SHOWN.items():
        own = [each for each in findings.answers if outcome_of(each) == title]
        if own := findings.citing_wrongly if title == "wrong citations" else own:
            commonest = sorted(_repeats(own), key=len, reverse=True)
            sections[title] = len(own), len(commonest) > most, [_example(each, name) for each in commonest[:most]]
    return render(
        "check.html.jinja",
        name=name,
        headlines=list(wording.headlines(findings)),
        remarks=list(wording.remarks(findings)),
        table=wording.outcome_table("Questions", findings.figures),
        shares=_shares(findings.figures),
        by=findings.groups and wording.outcome_table(str(findings.job.by), findings.by_group),
        by_shares=_shares(findings.by_group),
        worst=wording.worst_rows(findings),
        unscored=listed_counts(findings.unscored),
        advice=wording.advice(findings),
        command=command,
        sections=sections,
        settings=settings,
    )


def _shares(groups: Mapping[str, Figures]) -> dict[str, dict[str, float]]:
    return {name: {outcome: it["value"] or 0.0 for outcome, it in own.items()} for name, own in groups.items()}


def _repeats(answers: Sequence[Judged]) -> list[list[Judged]]:
    found: dict[str, list[Judged]] = {}
    for each in answers:
        found.setdefault(key_of(each.question, each.text), []).append(each)
    return list(found.values())


def _example(repeats: Sequence[Judged], file: str) -> Example:
    answer, question = repeats[0], repeats[0].question
    row = shown_texts(question, "") | {"answer": question.gold or answer.right_answer, "answerable": answer.answerable}
    return Example(
        question.where.rpartition(file)[2].lstrip(",: ").capitalize()
        + (f" and {len(repeats) - 1:,} more" if repeats[1:] else ""),
        Asked.of(row),
        Answer.of(answer.text, answer.outcome, [part.span for part in answer.false_claims if part.span]),
        "Gold answer" if question.gold else "The verifier's answer",
        [(shortened(piece, _QUOTED), shortened(note, _REASON)) for piece, note in _notes(answer)],
    )


def _notes(answer: Judged) -> Iterator[tuple[str, str]]:
    failed = answer.false_claims
    for part in failed:
        if part.reason:
            yield answer.text_of(part) if failed[1:] else "", part.reason
    for part in answer.parts:
        if part.cites_wrongly:
            yield answer.text_of(part), "It cites the wrong passage."
    if answer.error or answer.verdict:
        yield "", answer.error or "This is your own verdict."
