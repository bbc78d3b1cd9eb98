"""`check`'s page: each failed sentence beside its evidence."""

from dataclasses import dataclass

from factual_dpo.answers.judged import Judged
from factual_dpo.check.findings import Findings
from factual_dpo.report.marked_text import Answer, Asked
from factual_dpo.report.page import render

_MOST_SHOWN = {"hallucinated": 500, "declined": 20, "right": 20, "unscored": 20}


@dataclass(frozen=True)
class Example:
    place: str
    asked: Asked
    answer: Answer
    expected_is: str


def render_check(name: str, findings: Findings, settings: dict[str, str], command: str) -> str:
    groups = {}
    for outcome, most in _MOST_SHOWN.items():
        if own := [each for each in findings.answers if each.outcome == outcome]:
            groups[outcome] = len(own), [_example(each, name) for each in own[:most]]
    return render(
        "check.html.jinja",
        name=name,
        finding=findings.sentence,
        table=findings.table,
        shares={part: {key: it["value"] for key, it in own.items()} for part, own in findings.figures.items()},
        unscored=findings.unscored,
        advice=findings.advice,
        command=command,
        groups=groups,
        settings=settings,
    )


def _example(answer: Judged, file: str) -> Example:
    question = answer.question
    row = question.extra | {"question": question.asked, "answerable": answer.answerable}
    return Example(
        question.where.rpartition(file)[2].lstrip(",: ").capitalize(),
        Asked.of(row if question.gold else row | {"answer": answer.right_answer}),
        Answer.of(answer.text, answer.outcome, answer.failed_sentences),
        "Gold answer" if question.gold else "The verifier's answer",
    )
