"""`factual-dpo score`: a score for each step of each answer."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from factual_dpo.data.tables import Row
from factual_dpo.errors import UserError
from factual_dpo.labelling.rows import checked_output, read_answers, require_needed_column, write_output
from factual_dpo.labelling.score_cache import count_errors, score_with_cache
from factual_dpo.models.files import fetch_model
from factual_dpo.verifiers.base import ScoredAnswer, VerifierSettings
from factual_dpo.verifiers.interface import response_of
from factual_dpo.verifiers.settings import VerifierChoice, verifier_settings

SCORE_COLUMNS = (
    "steps",
    "step_offsets",
    "step_scores",
    "factuality_score",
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
    rows, output = _checked_rows(source, settings, columns), checked_output(output, source)
    if shard is not None:
        index, count = _parse_shard(shard)
        rows = rows[index::count]
    scored = score_rows(rows, settings)
    errors = count_errors([row["score_error"] for row in scored])
    if shard is None:
        if sum(errors.values()) == len(rows):
            raise UserError(f"No answer could be scored, so nothing was written. {describe_counts(errors)}")
        write_output(output, scored)
    return {"answers": len(rows), "unscored": errors, "output": str(output) if shard is None else None}


def prepare_shards(
    source: str | Path, output: str | Path, verifier: VerifierChoice, columns: Mapping[str, str] | None
) -> VerifierSettings:
    """Check the job and fetch its model, for nodes without a network."""
    settings = verifier_settings(verifier)
    _checked_rows(source, settings, columns)
    checked_output(output, source)
    if settings.loads_weights:
        fetch_model(str(settings.model))
    return settings


def score_rows(rows: list[Row], settings: VerifierSettings) -> list[Row]:
    results = score_with_cache(settings, rows)
    return [_with_scores(row, result, settings) for row, result in zip(rows, results, strict=True)]


def describe_counts(counts: Mapping[str, int]) -> str:
    return "; ".join(f"{count:,} × {reason}" for reason, count in counts.items() if count) + "."


def _checked_rows(source: str | Path, settings: VerifierSettings, columns: Mapping[str, str] | None) -> list[Row]:
    placed = read_answers(source, columns)
    require_needed_column(placed, settings)
    return [row for _, row in placed]


def _with_scores(row: Row, result: ScoredAnswer, settings: VerifierSettings) -> Row:
    response = response_of(row)
    kept = {name: value for name, value in row.items() if name not in SCORE_COLUMNS}
    if row.get("steps") and row["steps"] != result.steps:
        kept.setdefault("original_steps", row["steps"])
    return kept | {
        "response": row.get("response") or response,
        "steps": result.steps,
        "step_offsets": _offsets(response, result.steps),
        "step_scores": result.step_scores,
        **({"factuality_score": result.factuality_score} if settings.kind == "judge" else {}),
        "score_error": result.error,
        "score_verifier": settings.kind,
        "score_model": settings.model,
    }


def _offsets(response: str, steps: list[str]) -> list[list[int]] | None:
    """None where given steps are not passages of the response."""
    offsets, position = [], 0
    for step in steps:
        if (start := response.find(step, position)) < 0:
            return None
        offsets.append([start, position := start + len(step)])
    return offsets


def _parse_shard(shard: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", shard)
    if not match or int(match[1]) >= int(match[2]):
        raise UserError(f"`shard` is `{shard}`. Write INDEX/COUNT and count from 0, as in 0/4 to 3/4.")
    return int(match[1]), int(match[2])
