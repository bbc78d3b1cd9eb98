"""Judge served answers, or a model's own, and write what was found."""

from pathlib import Path

from factual_dpo.answers.grader import Grader
from factual_dpo.answers.judged import describe_counts
from factual_dpo.answers.question import read_questions, read_served, warn_of_unshown_evidence
from factual_dpo.answers.sampler import Sampler
from factual_dpo.answers.suitability import require_suitable
from factual_dpo.check.findings import Findings
from factual_dpo.check.options import CheckOptions
from factual_dpo.check.page import render_check
from factual_dpo.claim import claim
from factual_dpo.data.columns import listed_columns
from factual_dpo.data.tables import Row, iter_rows
from factual_dpo.errors import UserError
from factual_dpo.labelling.output import writable_table, write_table
from factual_dpo.models.replies import Reply
from factual_dpo.report.settings import file_name, verifier_name
from factual_dpo.storage import write_json, write_text

_SUMMARY, _TABLE, _PAGE = _WRITTEN = "check.json", "answers.csv", "index.html"


def check_answers(source: Path, job: CheckOptions, next_command: str) -> Findings:
    """With a `model`, it answers each prompt greedily, and any served answers are left as they are."""
    settings, rule, folder = job.verifier, job.label_rule(), job.output_dir.expanduser()
    if job.model:
        questions = read_questions(source, job.columns, job.prompt_template)
        warn_of_unshown_evidence(questions)
    else:
        _require_responses(source, job)
        questions, replies = read_served(source, job.columns, job.prompt_template)
        replies = [Reply(reply.text) for reply in replies]  # a log's `steps` may be an agent's, and not the answer's
    require_suitable(settings, questions, () if job.model else replies, or_gold=True)
    claim(folder, _WRITTEN, [source], by="check", dry_run=True)
    writable_table(folder / _TABLE)

    about = {"Data": f"{source.name}, {len(questions):,} rows", "Answers": "as they stand in the file"}
    if job.model:
        sampler = Sampler.beside(settings, job.model, max_new_tokens=job.answer_tokens, vllm_url=job.vllm_url)
        replies = [only for (only,) in sampler.draw(questions, "Answering")]
        about["Answers"] = f"written by {file_name(job.model)}, greedily and with at most {job.answer_tokens} tokens"
    findings = Findings(Grader(settings, rule, empty_declines=True).grade(questions, replies), folder)
    # Declining needs no verifier, so what is left would look like a model that only declines.
    if 2 * sum(findings.unscored.values()) > len(questions):
        raise UserError(f"Most answers have no score, so nothing was written. {describe_counts(findings.unscored)}")

    about["Verifier"] = verifier_name(settings.kind, settings.model)
    about["Rule and threshold"] = f"{rule.name}, {rule.threshold:g}"
    claim(folder, _WRITTEN, by="check")
    write_json(folder / _SUMMARY, {"figures": findings.figures, "unscored": findings.unscored, "settings": about})
    write_table(folder / _TABLE, _table_rows(source, findings, with_response=bool(job.model)))
    write_text(folder / _PAGE, render_check(source.name, findings, about, next_command))
    return findings


def _require_responses(source: Path, job: CheckOptions) -> None:
    where, first = next(iter_rows(source, job.columns))
    if first.keys().isdisjoint({"response", "steps", "completions"}):
        raise UserError(
            f"{where}: there is no column `response`, only {listed_columns(first)}. Name the one that holds the "
            "served answers with `--columns response=YOURS`, or have a `--model` answer."
        )


def _table_rows(source: Path, findings: Findings, *, with_response: bool) -> list[Row]:
    """The user's own columns under their own names, and then ours."""
    given = dict(iter_rows(source))
    rows = []
    for each in findings.answers:
        where = each.question.where
        is_one_of_several = where not in given
        rows.append(
            given[where.rpartition(", completion")[0] if is_one_of_several else where]
            | ({"check_response": each.text} if with_response or is_one_of_several else {})
            | {
                "check_outcome": each.outcome,
                "check_failed_sentences": "\n".join(each.text[start:end] for start, end in each.failed_sentences),
                "check_completeness": each.completeness,
                "check_answerable": each.answerable,
                "check_expected": each.right_answer,
                "check_error": each.error,
            }
        )
    return rows
