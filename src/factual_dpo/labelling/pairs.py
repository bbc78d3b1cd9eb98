"""`factual-dpo pairs`: from prompts or from answers to pairs of a factual and a hallucinated answer."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from factual_dpo.data.cells import as_number, is_blank, shown
from factual_dpo.data.prompts import conversation_of, read_prompts
from factual_dpo.data.tables import Row
from factual_dpo.errors import UserError
from factual_dpo.labelling.pair_rows import is_factual, pair_row, prompt_columns, write_pairs
from factual_dpo.labelling.pairing import match_by_length
from factual_dpo.labelling.rows import checked_output, read_answers, require_needed_column
from factual_dpo.labelling.sampling import Sampler
from factual_dpo.labelling.score import score_rows
from factual_dpo.labelling.thresholds import choose_threshold
from factual_dpo.store import content_key
from factual_dpo.verifiers.aggregation import Threshold
from factual_dpo.verifiers.interface import response_of
from factual_dpo.verifiers.settings import VerifierChoice, verifier_settings


def build_pairs(
    source: str | Path,
    output: str | Path,
    *,
    model: str | None = None,
    base_url: str | None = None,
    verifier: VerifierChoice | None = None,
    samples: int = 4,
    temperature: float = 1.0,
    max_new_tokens: int = 512,
    seed: int = 0,
    keep_cut_off: bool = False,
    pairs_per_prompt: int = 1,
    rule: str | None = None,
    threshold: float | None = None,
    threshold_file: str | Path | None = None,
    columns: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """Write labelled pairs to `output`, and return the counts.

    With `model`, `source` holds prompts, which that model answers. Without, it holds answers, which `verifier`
    scores; without that too, they must have `step_scores`.
    """
    chosen, output = choose_threshold(rule, threshold, threshold_file), checked_output(output, source)
    if pairs_per_prompt < 1:
        raise UserError("`pairs_per_prompt` must be at least 1.")
    if base_url and not model:
        raise UserError("`base_url` needs `model`, the name of the model that answers there.")
    skipped: Counter[str] = Counter()
    if verifier is None:
        if model:
            raise UserError("Sampled answers need scores. Choose a `verifier`: prm, nli, judge or reference.")
        answers = [_with_checked_scores(row, where) for where, row in read_answers(source, columns)]
    else:
        settings = verifier_settings(verifier)
        placed = read_prompts(source, columns) if model else read_answers(source, columns)
        require_needed_column(placed, settings)
        rows, failed = [row for _, row in placed], list[Row]()
        if model:
            if samples < 2:
                raise UserError("A pair takes two answers, so `samples` must be at least 2.")
            sampler = Sampler(model, base_url, samples, temperature, max_new_tokens, seed, keep_cut_off)
            prompts = [prompt_columns(group[0]) | {"sampled_from": model} for group in _by_prompt(rows)]
            texts, failed = sampler.draw(prompts, list(map(conversation_of, prompts)), settings, skipped)
            rows = [row | {"response": text} for row, each in zip(prompts, texts, strict=True) for text in each]
        answers = score_rows(rows, settings) + failed

    scored = [row for row in answers if not row["score_error"]]
    pairs = [pair for group in _by_prompt(scored) for pair in _pairs_of(group, chosen, pairs_per_prompt, skipped)]
    summary = write_pairs(output, pairs, [row for row in answers if row["score_error"]], skipped)
    return summary | {"answers": len(scored), "factual_answers": sum(is_factual(row, chosen) for row in scored)}


def _by_prompt(rows: list[Row]) -> list[list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[content_key(conversation_of(row), row.get("evidence"))].append(row)
    return list(groups.values())


def _pairs_of(group: list[Row], chosen: Threshold, most: int, skipped: Counter[str]) -> list[Row]:
    answers = list({response_of(row).strip(): row for row in group}.values())
    factual = [is_factual(row, chosen) for row in answers]
    if len(set(factual)) == 1:
        skipped[f"a prompt had only {'factual' if factual[0] else 'hallucinated'} answers"] += 1
    matches = match_by_length([len(response_of(row)) for row in answers], factual, most)
    return [pair_row(answers[good], answers[bad], chosen) for good, bad in matches]


def _with_checked_scores(row: Row, where: str) -> Row:
    if "step_scores" not in row:
        raise UserError(
            f"{where}: there is no column `step_scores`. Give a `verifier` to score these answers, "
            "or map the column with `--columns step_scores=YOURS`."
        )
    scores = row["step_scores"]
    if scores == [] or not response_of(row).strip():
        return row | {"score_error": "the answer has no steps"}
    if is_blank(scores):
        return row | {"score_error": row.get("score_error") or "the answer has no scores"}
    numbers = list(map(as_number, scores if isinstance(scores, list) else [scores]))
    if not all(0 <= number <= 1 for number in numbers):
        raise UserError(
            f"{where}: `step_scores` is {shown(scores)}. Each is a probability from 0 to 1, never NaN; "
            "for an answer without scores, write null."
        )
    return row | {"step_scores": numbers, "score_error": None}
