"""Judge served answers, or a model's own, and write what was found."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from factual_dpo.check.findings import Checked, Findings
from factual_dpo.check.page import render_check
from factual_dpo.data.columns import listed_columns
from factual_dpo.data.prompts import conversation_of, read_prompts, warn_of_unshown_evidence
from factual_dpo.data.tables import iter_rows
from factual_dpo.errors import UserError
from factual_dpo.improve.options import grounded_verifier, usual_tokens
from factual_dpo.improve.splitting import require_truth
from factual_dpo.labelling.files import (
    Placed,
    describe_counts,
    read_answers,
    refuse_replacing,
    writable_table,
    write_output,
)
from factual_dpo.labelling.score_cache import score_with_cache
from factual_dpo.labelling.thresholds import choose_threshold
from factual_dpo.models.chat import open_chat
from factual_dpo.models.chat_template import template_options
from factual_dpo.models.replies import Prompt, Reply, Sampling
from factual_dpo.report.settings import file_name, verifier_name
from factual_dpo.storage import is_stamped, write_json, write_text
from factual_dpo.verifiers.interface import ScoredAnswer, response_of
from factual_dpo.verifiers.outcomes import declining_if_empty
from factual_dpo.verifiers.settings import VerifierChoice, VerifierSettings

_TABLE, _PAGE, _SUMMARY = "answers.csv", "index.html", "check.json"


def check_answers(
    source: Path,
    *,
    verifier: VerifierChoice,
    output_dir: Path,
    next_command: str,
    model: str | None = None,
    columns: Mapping[str, str] | None = None,
    prompt_template: str | None = None,
    max_new_tokens: int | None = None,
    rule: str | None = None,
    threshold: float | None = None,
    vllm_url: str | None = None,
) -> Findings:
    """With `model`, it answers each prompt greedily, and any served answers are left as they are."""
    settings, chosen = grounded_verifier(verifier), choose_threshold(rule or "min", threshold, None)
    if not model and (vllm_url or max_new_tokens):
        raise UserError("`--vllm_url` and `--max_new_tokens` are for the answers that a `--model` writes.")
    if (max_new_tokens := usual_tokens(settings) if max_new_tokens is None else max_new_tokens) < 1:
        raise UserError("`--max_new_tokens` must be at least 1.")
    placed = (read_prompts if model else _served_answers)(source, columns, prompt_template)
    require_truth(placed, settings)
    if model:
        warn_of_unshown_evidence(placed)
    folder = _checked_folder(output_dir.expanduser(), source)

    if model:
        replies = _answer(placed, model, Sampling(max_new_tokens), settings, vllm_url)
    else:
        replies = [Reply(response_of(row)) for _, row in placed]
    asked = [
        declining_if_empty(row | {"response": reply.text, "steps": None})
        for (_, row), reply in zip(placed, replies, strict=True)
        if reply.text is not None
    ]
    scores = iter(score_with_cache(settings, asked))
    findings = Findings(
        [
            Checked(
                where, row, reply, ScoredAnswer([], None, reply.error) if reply.text is None else next(scores), chosen
            )
            for (where, row), reply in zip(placed, replies, strict=True)
        ],
        folder,
    )
    # Declining needs no verifier, so what is left would look like a model that only declines.
    if 2 * sum(findings.unscored.values()) > len(placed):
        raise UserError(f"Most answers have no score, so nothing was written. {describe_counts(findings.unscored)}")

    about = {"Data": f"{source.name}, {len(placed):,} rows", "Answers": "as they stand in the file"}
    if model:
        about["Answers"] = f"written by {file_name(model)}, greedily and with at most {max_new_tokens} tokens"
    about["Verifier"] = verifier_name(settings.kind, settings.model)
    about["Rule and threshold"] = f"{chosen.rule}, {chosen.threshold:g}"
    write_json(folder / _SUMMARY, {"figures": findings.figures, "unscored": findings.unscored, "settings": about})
    write_output(folder / _TABLE, _table_rows(source, findings, with_response=bool(model)))
    write_text(folder / _PAGE, render_check(source.name, findings, about, next_command))
    return findings


def _served_answers(source: Path, columns: Mapping[str, str] | None, template: str | None) -> Placed:
    where, first = next(iter_rows(source, columns))
    if first.keys().isdisjoint({"response", "steps", "completions"}):
        raise UserError(
            f"{where}: there is no column `response`, only {listed_columns(first)}. Name the one that holds the "
            "served answers with `--columns response=YOURS`, or have a `--model` answer."
        )
    return read_answers(source, columns, template)


def _checked_folder(folder: Path, source: Path) -> Path:
    written = [folder / name for name in (_TABLE, _PAGE, _SUMMARY)]
    refuse_replacing(written, [source], "Give another `--output_dir`.")
    if not is_stamped(folder / _SUMMARY) and (taken := next(filter(Path.exists, written), None)):
        raise UserError(f"`check` did not write {taken}, and would replace it. Give another `--output_dir`.")
    writable_table(written[0])
    return folder


def _answer(
    placed: Placed, model: str, sampling: Sampling, settings: VerifierSettings, vllm_url: str | None
) -> list[Reply]:
    """The model lives only in here, so that the verifier gets its memory."""
    prompts = [Prompt(conversation_of(row), template_options({}, row)) for _, row in placed]
    chat = open_chat(model, vllm_url=vllm_url, **settings.chat_options())
    return [only for (only,) in chat.sample(prompts, sampling, title="Answering")]


def _table_rows(source: Path, findings: Findings, *, with_response: bool) -> list[dict[str, Any]]:
    """The user's own columns under their own names, and then ours."""
    given = dict(iter_rows(source))
    rows = []
    for each in findings.answers:
        is_one_of_several = each.where not in given
        own = {"check_response": each.text} if with_response or is_one_of_several else {}
        rows.append(
            given[each.where.rpartition(", completion")[0] if is_one_of_several else each.where]
            | own
            | {
                "check_outcome": each.outcome,
                "check_failed_sentences": "\n".join(each.text[start:end] for start, end in each.false_spans),
                "check_answerable": each.answerable,
                "check_expected": each.expected,
                "check_error": each.scored.error,
            }
        )
    return rows
