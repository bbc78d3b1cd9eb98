"""Judge served answers, or a model's own, and write what was found."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from factual_dpo.answers.grader import Grader
from factual_dpo.answers.judged import Judged, describe_counts
from factual_dpo.answers.question import read_questions, read_served, warn_of_unshown_evidence
from factual_dpo.answers.review import Review, write_sample
from factual_dpo.answers.sampler import Sampler
from factual_dpo.answers.suitability import require_suitable
from factual_dpo.check.correction import require_random
from factual_dpo.check.findings import Findings, outcome_of
from factual_dpo.check.grouping import groups_by
from factual_dpo.check.options import CheckOptions
from factual_dpo.check.page import render_check
from factual_dpo.claim import claim
from factual_dpo.data.tables import Row, write_rows
from factual_dpo.errors import UserError
from factual_dpo.labelling.output import writable_table
from factual_dpo.report.settings import file_name, verifier_name
from factual_dpo.storage import FORMAT_VERSION, write_json, write_text

_SUMMARY, _TABLE, _PAGE = _WRITTEN = "check.json", "answers.csv", "index.html"
_ONE_OF_SEVERAL = re.compile(r", completion \d+$")


def check_answers(source: Path, job: CheckOptions, next_command: str) -> Findings:
    """With a `model`, it answers each prompt greedily, and any served answers are left as they are."""
    settings, rule, folder = job.verifier, job.label_rule(), job.output_dir.expanduser()
    if job.model:
        questions = read_questions(source, job.columns, job.template(settings))
        warn_of_unshown_evidence(questions)
    else:
        questions, replies = read_served(source, job.columns, job.template(settings))
        replies = [replace(reply, steps=None) for reply in replies]  # a log's `steps` may be an agent's
        if all(reply.text is None for reply in replies):
            raise UserError(f"No row of {source} holds an answer. Name their column with `--columns response=YOURS`.")
    require_suitable(settings, questions, () if job.model else replies, or_gold=True)
    groups = groups_by(job.by, questions) if job.by else {}
    claim(folder, _WRITTEN, [source, job.review], by="check", dry_run=True)
    writable_table(folder / _TABLE)
    review = Review.read(job.review) if job.review and job.review.exists() else None
    sample_file = writable_table(job.review) if job.review and not review else None

    about = {"Data": f"{source.name}, {len(questions):,} rows", "Answers": "as they stand in the file"}
    if job.model:
        sampler = Sampler.beside(settings, job.model, max_new_tokens=job.answer_tokens, vllm_url=job.vllm_url)
        replies = [only for (only,) in sampler.draw(questions, "Answering")]
        about["Answers"] = f"written by {file_name(job.model)}, greedily and with at most {job.answer_tokens} tokens"
    if review:
        require_random(review)
        review.require_among(questions, replies)
    findings = Findings(Grader(settings, rule, empty_declines=True).grade(questions, replies), job, groups, review)
    # Declining needs no verifier, so what is left would look like a model that only declines.
    if 2 * sum(findings.unscored.values()) > len(questions) - findings.without_answer:
        raise UserError(f"Most answers have no score, so nothing was written. {describe_counts(findings.unscored)}")
    if sample_file:
        findings = replace(findings, drawn=write_sample(sample_file, questions, replies, job.review_size))

    about["Verifier"] = verifier_name(settings.kind, settings.model)
    about["Rule and threshold"] = f"{rule.name}, {rule.threshold:g}"
    claim(folder, _WRITTEN, by="check")
    write_json(folder / _SUMMARY, findings.record() | {"settings": about})
    write_rows(folder / _TABLE, _table_rows(findings.answers, job))
    write_text(folder / _PAGE, render_check(source.name, findings, about, next_command))
    return findings


def _table_rows(answers: Sequence[Judged], job: CheckOptions) -> list[Row]:
    """The user's own columns, and then ours. One of theirs that has a name of ours becomes `original_NAME`."""
    with_response = bool(job.model) or any(_ONE_OF_SEVERAL.search(each.question.where) for each in answers)
    theirs = {name: name for each in answers for name in each.question.original}
    for name in theirs.keys() & _our_columns(answers[0], with_response).keys():
        while theirs[name] in theirs:
            theirs[name] = f"original_{theirs[name]}"
    stamp = {} if "format_version" in theirs else {"format_version": FORMAT_VERSION}
    rows = [
        {theirs[name]: value for name, value in each.question.original.items()}
        | _our_columns(each, with_response)
        | stamp
        for each in answers
    ]
    return [dict.fromkeys(theirs.values()) | rows[0], *rows[1:]]  # the first row sets the order of the columns


def _our_columns(answer: Judged, with_response: bool) -> Row:
    def lines(texts: Sequence[str | None]) -> str:
        return "\n".join(" ".join((text or "").split()) for text in texts) if any(texts) else ""

    return ({"check_response": answer.text} if with_response else {}) | {
        "check_outcome": outcome_of(answer),
        "check_failed_sentences": lines([answer.text_of(part) for part in answer.false_claims]),
        "check_reasons": lines([part.reason for part in answer.false_claims]),
        "check_wrong_citations": lines([answer.text_of(part) for part in answer.parts if part.cites_wrongly]),
        "check_completeness": answer.completeness,
        "check_answerable": answer.answerable,
        "check_expected": answer.right_answer,
        "check_reviewed": True if answer.verdict else None,
        "check_error": answer.error,
    }
