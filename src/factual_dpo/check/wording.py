"""`check`'s findings in sentences and tables, which the terminal and the page share."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from factual_dpo.answers.judged import OUTCOMES
from factual_dpo.answers.review import HOW_TO_MARK
from factual_dpo.check.findings import Figures, Findings
from factual_dpo.console import shortened
from factual_dpo.report.measures import Cell
from factual_dpo.report.tables import Table


def headlines(findings: Findings) -> Iterator[str]:
    figure = findings.figures["all"]["hallucinated"]
    count, unscored = round(figure["value"] * figure["items"]), sum(findings.unscored.values())
    others = f" {unscored:,} more have no score." if unscored else ""
    share = _share(figure["value"], figure["interval"])
    yield f"{count:,} of {figure['items']:,} answers are hallucinated: {share}.{others}"
    if corrected := findings.corrected:
        yield f"Corrected for the verifier's errors: {_share(corrected.value, corrected.interval)}."
    if gate := findings.gate:
        rate = corrected.value if corrected else figure["value"]
        doubtful = ["the unscored answers"] if unscored else []
        doubtful += ["the later answers that the verifier failed"] if corrected and corrected.unreduced > rate else []
        counting = f", with {' and '.join(doubtful)} counted as hallucinated," if doubtful else ""
        verdict, side = ("Passed", "within") if gate["passed"] else ("Failed", "above")
        yield f"{verdict}: {gate['rate']:.2%}{counting} is {side} the limit of {gate['max_hallucinated']:.2%}."


def remarks(findings: Findings) -> Iterator[str]:
    if (corrected := findings.corrected) and findings.review:
        gone = len(findings.review.marks) - corrected.reviewed
        yield (
            f"Your verdicts on {corrected.reviewed:,} answers replace the verifier's. Among them, it passed "
            f"{corrected.missed:,} that are hallucinated, and failed {corrected.false_alarms:,} that are not."
            + (f" {gone:,} more that you marked are not in this log." if gone else "")
        )
        if corrected.later:
            yield (
                f"About {corrected.later:,} answers came after the sample was drawn, and the interval allows them to "
                f"be anything. If the verifier errs on them as on the others, it is "
                f"{_range(corrected.interval_if_alike)}. A new file for --review gets a sample of all."
            )
    if findings.drawn and findings.job.review:
        yield (
            f"To correct this rate, judge the {findings.drawn:,} answers in {findings.job.review.name}, and run this "
            f"again. {HOW_TO_MARK}"
        )
    if figure := findings.completeness:
        yield (
            f"Completeness: {_share(figure['value'], figure['interval'])} of the key points are stated, in the "
            f"{figure['items']:,} answers for which that is known."
        )
    if findings.copied is not None:
        yield f"Copied from the evidence: {findings.copied:.1%} of an answer's words, on average."
    if count := len(findings.citing_wrongly):
        yield f"{count:,} answers cite the wrong passage. That alone does not make them hallucinated."
    if findings.without_answer:
        yield f"{findings.without_answer:,} rows hold no answer, only null or a call to a tool, and are in no share."


def advice(findings: Findings) -> str:
    if not findings.figures["all"]["hallucinated"]["value"] and not findings.unscored:
        text = "There is nothing here for training to remove. With harder prompts, the next step would be"
    else:
        text = "To train a model that hallucinates less on such prompts, run this next, with your model as --model"
    again = " (add your --verifier_extra_body, which may hold a key and is not shown)"
    return f"{text}{again if findings.job.verifier.extra_body else ''}:"


def outcome_table(title: str, groups: Mapping[str, Figures]) -> Table:
    has_unscored = any(own["right"]["unscored"] for own in groups.values())
    rows = {
        name: [Cell(f"{own['right']['items']:,}"), *map(_cell, own.values())]
        + ([Cell(f"{own['right']['unscored']:,}")] if has_unscored else [])
        for name, own in groups.items()
    }
    return Table(title, ["Answers", *map(str.capitalize, OUTCOMES), *(["Unscored"] if has_unscored else [])], rows)


def worst_rows(findings: Findings) -> list[tuple[str, str]]:
    return [
        (shortened(each["question"], 200), f"{each['hallucinated']:,} of {each['answers']:,}")
        for each in findings.worst_questions
    ]


def _cell(figure: dict[str, Any]) -> Cell:
    return Cell("none") if figure["value"] is None else Cell(f"{figure['value']:.1%}", _range(figure["interval"]))


def _range(interval: Sequence[float] | None) -> str:
    return "{:.1f} to {:.1f}".format(*(100 * end for end in interval)) if interval else ""


def _share(value: float, interval: Sequence[float] | None) -> str:
    return f"{value:.1%}" + (f" (95% interval {_range(interval)})" if interval else "")
