"""Held-out pairs: is the factual answer the likelier one, and how far has each answer drifted?"""

import math
from collections.abc import Sequence
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import Any

import numpy as np

from factual_dpo.answers.workers import Devices
from factual_dpo.data.tables import Row
from factual_dpo.evaluation.journal import Journal
from factual_dpo.evaluation.targets import Policy
from factual_dpo.models.ref import Loader, ModelRef

_PAIRS_PER_CHUNK = 256


def score_pairs(policy: Policy, items: Sequence[Row], split: str, devices: Devices[Loader], base_folder: Path) -> None:
    """Fill the policy's journal. The base model's log-probs are kept in `base_folder`, for all of its runs."""
    base = policy.weights.base
    title = f"{policy.name}: {split} pairs"
    stored = Journal(base_folder / "work" / f"reference-{base.key}-{split}.jsonl", items, base.key)
    rows = stored.fill(partial(_logps, base), _PAIRS_PER_CHUNK, title, devices.map)
    references = {row["id"]: row["logps"] for row in rows}
    beta = policy.recipe.loss.beta if policy.recipe else None
    journal = Journal(policy.folder / f"pairs-{split}.jsonl", items, [policy.weights.key, beta])
    if policy.weights == base:
        journal.fill(lambda own: [_result(it, references[it["id"]], references[it["id"]], beta) for it in own])
    else:
        journal.fill(partial(_measured, policy.weights, references, beta), _PAIRS_PER_CHUNK, title, devices.map)


def answer_logps(model: Any, items: Sequence[Row]) -> Any:
    """An array with a row for each pair: the log-probs of its factual and its hallucinated answer."""
    from factual_dpo.logprobs.packer import ScoredSequence, score_sequences

    sides = [(item, side) for item in items for side in ("factual", "hallucinated")]
    sequences = [(tuple(item["prompt_ids"] + item[f"{side}_ids"]), len(item["prompt_ids"])) for item, side in sides]
    distinct = list(dict.fromkeys(sequences))  # a group's answer is in several comparisons
    logps = dict(
        zip(distinct, score_sequences(model, list(starmap(ScoredSequence, distinct))).token_logps, strict=True)
    )
    own = [
        np.delete(logps[sequence], item.get(f"{side}_others", [])).sum()
        for sequence, (item, side) in zip(sequences, sides, strict=True)
    ]
    return np.reshape(own, (-1, 2))


def _logps(weights: ModelRef, loader: Loader, items: list[Row]) -> list[Row]:
    return [{"logps": logps} for logps in answer_logps(loader.load(weights)[0], items).tolist()]


def _measured(weights: ModelRef, references: Row, beta: float | None, loader: Loader, items: list[Row]) -> list[Row]:
    scored = zip(items, _logps(weights, loader, items), strict=True)
    return [_result(item, row["logps"], references[item["id"]], beta) for item, row in scored]


def _result(item: Row, own: list[float], reference: list[float], beta: float | None) -> Row:
    factual, hallucinated = own
    per_token = [
        logp / (len(item[f"{side}_ids"]) - len(item.get(f"{side}_others", ())))
        for side, logp in zip(("factual", "hallucinated"), own, strict=True)
    ]
    metrics = {"accuracy": float(factual > hallucinated), "accuracy_per_token": float(per_token[0] > per_token[1])}
    if beta is not None:  # a plain model has no reference to drift from
        ratios = factual - reference[0], hallucinated - reference[1]
        metrics |= {
            "margin": beta * (ratios[0] - ratios[1]),
            "factual_logratio": ratios[0],
            "hallucinated_logratio": ratios[1],
        }
    return {"metrics": metrics if all(map(math.isfinite, own + reference)) else dict.fromkeys(metrics)}
