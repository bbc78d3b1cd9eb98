"""`factual-dpo pairs`: from prompts or from answers to pairs of a factual and a hallucinated answer."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from factual_dpo.data.cells import as_number, is_blank, shown
from factual_dpo.data.prompts import conversation_of, read_prompts, warn_of_unshown_evidence
from factual_dpo.data.tables import Row
from factual_dpo.errors import UserError
from factual_dpo.labelling.candidates import Writer
from factual_dpo.labelling.files import checked_output, read_answers, require_needed_column
from factual_dpo.labelling.pair_rows import (
    group_row,
    is_factual,
    match_by_length,
    pair_row,
    prompt_columns,
    write_pairs,
)
from factual_dpo.labelling.score import score_rows
from factual_dpo.labelling.thresholds import choose_threshold
from factual_dpo.models.chat_template import template_options
from factual_dpo.models.replies import Prompt, Sampling
from factual_dpo.store import content_key
from factual_dpo.verifiers.claims import declines
from factual_dpo.verifiers.interface import response_of
from factual_dpo.verifiers.rules import Threshold, threshold_path
from factual_dpo.verifiers.settings import VerifierChoice, verifier_settings

T = TypeVar("T")


def build_pairs(
    source: str | Path,
    output: str | Path,
    *,
    model: str | None = None,
    base_url: str | None = None,
    extra_body: Mapping[str, Any] | str | None = None,
    vllm_url: str | None = None,
    verifier: VerifierChoice | None = None,
    prompt_template: str | None = None,
    samples: int = 4,
    temperature: float = 1.0,
    max_new_tokens: int = 512,
    seed: int = 0,
    keep_cut_off: bool = False,
    pairs_per_prompt: int = 1,
    groups: bool = False,
    rule: str | None = None,
    threshold: float | None = None,
    threshold_file: str | Path | None = None,
    columns: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """Write labelled pairs to `output`, and return the counts.

    With `model`, `source` holds prompts, which that model answers. Without, it holds answers, which `verifier`
    scores; without that too, they must have `step_scores`. With `groups`, a row holds all of a prompt's answers.
    """
    chosen = choose_threshold(rule, threshold, threshold_file)
    if pairs_per_prompt < 1:
        raise UserError("`pairs_per_prompt` must be at least 1.")
    if groups and pairs_per_prompt > 1:
        raise UserError("A group holds all of a prompt's answers. Give `groups` or `pairs_per_prompt`, not both.")
    if (base_url or extra_body or vllm_url) and not model:
        raise UserError(
            "`base_url`, `extra_body` and `vllm_url` need `model`, the name of the model that answers there."
        )
    if model and verifier is None:
        raise UserError("Sampled answers need scores. Choose a `verifier`: reader, nli, judge, reference or prm.")
    if model and samples < 2:
        raise UserError("A pair takes two answers, so `samples` must be at least 2.")
    settings = None if verifier is None else verifier_settings(verifier)
    placed = (read_prompts if model else read_answers)(source, columns, prompt_template)
    warn_of_unshown_evidence(placed)
    output = checked_output(
        output, source, placed, threshold_path(threshold_file), model, settings.model if settings else None
    )
    asked = [prompt_of(row, where) for where, row in placed]
    keys = [content_key(vars(prompt), row.get("evidence")) for prompt, (_, row) in zip(asked, placed, strict=True)]

    skipped: Counter[str] = Counter()
    failed: list[Row] = []
    if settings is None:
        answers = [_with_checked_scores(row, where) for where, row in placed]
    else:
        require_needed_column(placed, settings)
        rows = [row for _, row in placed]
        if model:
            sampling = Sampling(max_new_tokens, temperature, samples, seed)
            firsts = [indices[0] for indices in _gathered(keys, range(len(keys)))]
            prompts = [prompt_columns(rows[index]) | {"sampled_from": model} for index in firsts]
            writer = Writer(model, base_url, extra_body, sampling, keep_cut_off, vllm_url)
            texts, failed = writer.draw(prompts, [asked[index] for index in firsts], settings, skipped)
            rows = [row | {"response": text} for row, each in zip(prompts, texts, strict=True) for text in each]
            keys = [keys[index] for index, each in zip(firsts, texts, strict=True) for _ in each]
        answers = score_rows(rows, settings)

    written: list[Row] = []
    for group in _gathered(keys, answers):
        distinct = list({response_of(row).strip(): row for row in group if not row["score_error"]}.values())
        unjudged = [row for row in distinct if _declines_for_unknown_reasons(row, chosen)]
        skipped["an answer declines, and nothing says whether the evidence answers"] += len(unjudged)
        distinct = [row for row in distinct if row not in unjudged]
        factual = [is_factual(row, chosen) for row in distinct]
        if len(set(factual)) == 1:
            skipped[f"a prompt had only {'factual' if factual[0] else 'hallucinated'} answers"] += 1
        elif groups and distinct:
            written.append(group_row(distinct, chosen))
        else:
            matches = match_by_length([len(response_of(row)) for row in distinct], factual, pairs_per_prompt)
            written += [pair_row(distinct[good], distinct[bad], chosen) for good, bad in matches]
    scored = [row for row in answers if not row["score_error"]]
    summary = write_pairs(output, written, [row for row in answers if row["score_error"]] + failed, skipped)
    return summary | {"answers": len(scored), "factual_answers": sum(is_factual(row, chosen) for row in scored)}


def _declines_for_unknown_reasons(row: Row, chosen: Threshold) -> bool:
    """It is no hallucination, but as the better answer of every pair it would teach the model to say nothing else."""
    is_unknown = row.get("score_verifier") in ("nli", "judge") and row.get("score_answerable") is None
    return is_unknown and is_factual(row, chosen) and declines(response_of(row))


def prompt_of(row: Row, where: str) -> Prompt:
    """With the row's own options for the chat template; the defaults are added where it is rendered."""
    try:
        options = template_options({"enable_thinking": None}, row)
    except UserError as error:
        raise UserError(f"{where}: {error}") from None
    return Prompt(conversation_of(row), {name: value for name, value in options.items() if value is not None})


def _gathered(keys: Iterable[str], values: Iterable[T]) -> list[list[T]]:
    groups = defaultdict(list)
    for key, value in zip(keys, values, strict=True):
        groups[key].append(value)
    return list(groups.values())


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
