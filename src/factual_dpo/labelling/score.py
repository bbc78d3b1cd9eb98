"""`factual-dpo score`: a score for each step of each answer."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from factual_dpo.answers.grader import Grader
from factual_dpo.answers.judged import Judged, count_errors, describe_counts
from factual_dpo.answers.question import read_served
from factual_dpo.answers.suitability import require_suitable
from factual_dpo.answers.workers import slice_of
from factual_dpo.data.tables import Row
from factual_dpo.errors import UserError
from factual_dpo.labelling.output import Output
from factual_dpo.verifiers.settings import VerifierChoice, VerifierSettings, verifier_settings

SCORE_COLUMNS = (
    *("steps", "step_offsets", "step_scores", "step_kinds", "step_reasons", "factuality_score"),
    *("score_answerable", "score_declined", "score_completeness", "score_error", "score_verifier", "score_model"),
)


def score_file(
    source: str | Path,
    output: str | Path,
    *,
    verifier: VerifierChoice,
    columns: Mapping[str, str] | None = None,
    shard: str | None = None,
) -> dict[str, Any]:
    """Write the answers of `source` to `output` with their `steps` and `step_scores`, and return the counts.

    `verifier` is a kind, such as "nli", or settings, such as `{"kind": "prm", "model": ...}`. With `shard="0/4"`,
    a quarter is scored into the cache and nothing is written; a last call without `shard` collects them all.
    """
    job = ScoreJob(source, output, verifier_settings(verifier), columns)
    part = slice(None) if shard is None else slice_of(shard)
    judged = Grader(job.settings).grade(job.questions[part], job.replies[part])
    errors = count_errors(judged)
    if shard is None:
        if sum(errors.values()) == len(judged):
            raise UserError(f"No answer could be scored, so nothing was written. {describe_counts(errors)}")
        job.output.write(_scored_row(answer, job.settings) for answer in judged)
    return {"answers": len(judged), "unscored": errors, "output": str(job.output.path) if shard is None else None}


class ScoreJob:
    """Read and checked, with no model loaded."""

    def __init__(
        self,
        source: str | Path,
        output: str | Path,
        settings: VerifierSettings,
        columns: Mapping[str, str] | None,
        *also_read: Path,
    ) -> None:
        self.settings, (self.questions, self.replies) = settings, read_served(source, columns)
        require_suitable(settings, self.questions, self.replies)
        self.output = Output(output, source, [each.extra for each in self.questions], settings.model, *also_read)


def _scored_row(answer: Judged, settings: VerifierSettings) -> Row:
    row, verifier = answer.question.extra, settings.verifier_class
    kept = {name: value for name, value in row.items() if name not in SCORE_COLUMNS}
    if row.get("steps") and row["steps"] != answer.steps:
        kept.setdefault("original_steps", row["steps"])
    of_facts = {
        "step_kinds": [part.kind for part in answer.parts] or None,
        "step_reasons": [part.reason if part in answer.failed else None for part in answer.parts] or None,
        "score_answerable": answer.answerable,
        "score_declined": answer.declined,
        "score_completeness": answer.completeness,
    }
    return kept | {
        "response": row.get("response") or answer.reply.text,
        "steps": answer.steps,
        "step_offsets": answer.step_offsets,
        "step_scores": answer.step_scores,
        **({"factuality_score": answer.factuality_score} if verifier.rates else {}),
        **(of_facts if verifier.judges_facts else {}),
        "score_error": answer.error,
        "score_verifier": settings.kind,
        "score_model": settings.model,
    }
