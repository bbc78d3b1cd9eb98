"""`factual-dpo score`: a score for each step of each answer."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from factual_dpo.data.tables import Row
from factual_dpo.errors import UserError
from factual_dpo.labelling.files import (
    checked_output,
    count_errors,
    describe_counts,
    read_answers,
    require_needed_column,
    write_output,
)
from factual_dpo.labelling.score_cache import score_with_cache
from factual_dpo.models.files import fetch_model
from factual_dpo.verifiers.interface import ScoredAnswer, response_of
from factual_dpo.verifiers.outcomes import is_answerable
from factual_dpo.verifiers.settings import VerifierChoice, VerifierSettings, verifier_settings
from factual_dpo.verifiers.steps import step_offsets

SCORE_COLUMNS = (
    "steps",
    "step_offsets",
    "step_scores",
    "factuality_score",
    "score_answerable",
    "score_error",
    "score_verifier",
    "score_model",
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
    settings = verifier_settings(verifier)
    rows, output = _checked_job(source, output, settings, columns)
    if shard is not None:
        index, count = _parse_shard(shard)
        rows = rows[index::count]
    scored = score_rows(rows, settings)
    errors = count_errors(scored)
    if shard is None:
        if sum(errors.values()) == len(rows):
            raise UserError(f"No answer could be scored, so nothing was written. {describe_counts(errors)}")
        write_output(output, scored)
    return {"answers": len(rows), "unscored": errors, "output": str(output) if shard is None else None}


def prepare_shards(
    source: str | Path, output: str | Path, verifier: VerifierChoice, columns: Mapping[str, str] | None, slurm: Path
) -> VerifierSettings:
    """Check the job and fetch its model, for nodes without a network."""
    settings = verifier_settings(verifier)
    _checked_job(source, output, settings, columns, slurm)
    if settings.loads_weights:
        fetch_model(str(settings.model))
    return settings


def score_rows(rows: list[Row], settings: VerifierSettings) -> list[Row]:
    results = score_with_cache(settings, rows)
    return [_with_scores(row, result, settings) for row, result in zip(rows, results, strict=True)]


def _checked_job(
    source: str | Path, output: str | Path, settings: VerifierSettings, columns: Mapping[str, str] | None, *read: Path
) -> tuple[list[Row], Path]:
    placed = read_answers(source, columns)
    require_needed_column(placed, settings)
    return [row for _, row in placed], checked_output(output, source, placed, settings.model, *read)


def _with_scores(row: Row, result: ScoredAnswer, settings: VerifierSettings) -> Row:
    response, answerable = response_of(row), is_answerable(result)
    kept = {name: value for name, value in row.items() if name not in SCORE_COLUMNS}
    if row.get("steps") and row["steps"] != result.steps:
        kept.setdefault("original_steps", row["steps"])
    return kept | {
        "response": row.get("response") or response,
        "steps": result.steps,
        "step_offsets": step_offsets(response, result.steps),
        "step_scores": result.step_scores,
        **({"factuality_score": result.factuality_score} if settings.kind == "judge" else {}),
        **({"score_answerable": answerable} if settings.reads_question or answerable is False else {}),
        "score_error": result.error,
        "score_verifier": settings.kind,
        "score_model": settings.model,
    }


def _parse_shard(shard: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", shard)
    if not match or int(match[1]) >= int(match[2]):
        raise UserError(f"`shard` is `{shard}`. Write INDEX/COUNT and count from 0, as in 0/4 to 3/4.")
    return int(match[1]), int(match[2])
