"""`factual-dpo audit`: is this data worth GPU hours? It loads no weights."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from factual_dpo.data.audit_counts import Tally, tally_pairs
from factual_dpo.data.audit_warnings import audit_warnings
from factual_dpo.data.messages import text_of
from factual_dpo.data.pairs import checked_pairs
from factual_dpo.data.sources import open_source
from factual_dpo.data.splits import prompt_key, stored_names
from factual_dpo.data.tables import Row
from factual_dpo.data.token_ids import encode_pairs
from factual_dpo.data.tokens import label_counts
from factual_dpo.errors import UserError
from factual_dpo.models.files import load_tokenizer

_CHARACTERS_PER_TOKEN = 4


def audit_pairs(
    source: str | Path,
    *,
    model: str | None = None,
    max_length: int = 2048,
    split: str = "train",
    config: str | None = None,
    columns: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """Describe the pairs that `load_pairs` would read, with `warnings` that say what to do.

    Tokens are counted with the tokenizer of `model`, and estimated from characters without one.
    """
    if max_length < 1:
        raise UserError(f"`max_length` is {max_length}. Give a number of tokens, such as 2048.")
    stored = open_source(source, config, columns)
    names = stored_names(stored, split, source)
    tokenizer = load_tokenizer(model, trust_remote_code=False) if model else None
    pairs = checked_pairs(stored[names.pop("train")]())
    tally = tally_pairs(tqdm(pairs, "Auditing", unit=" pairs", disable=None))
    prompts = {"train": tally.prompts} | {
        ours: {prompt_key(pair["prompt"]) for _, pair in checked_pairs(stored[theirs]())}
        for ours, theirs in names.items()
    }
    splits = list(prompts)
    audit = {
        "pairs": len(tally.labels),
        "prompts": {name: len(keys) for name, keys in prompts.items()},
        "shared_prompts": {
            f"{first},{second}": len(prompts[first] & prompts[second])
            for n, first in enumerate(splits)
            for second in splits[n + 1 :]
        },
        **_label_figures(tally),
        **{name: asdict(fault) for name, fault in tally.faults.items()},
        "length": _length_figures(tally),
        "tokens": {"tokenizer": model, **_token_figures(tally.sample, tokenizer, max_length)},
    }
    return audit | {"warnings": audit_warnings(audit)}


def _label_figures(tally: Tally) -> dict[str, Any]:
    h_w, h_l = np.array(tally.labels).T
    return {
        "labelled": not np.isnan(h_w).any(),
        "labels": label_counts(h_w, h_l),
        "stored_flipped": tally.stored_flipped,
        "share_would_flip": float((h_w > h_l).mean()),
        "share_lambda_acts_on": float((np.abs(h_w - h_l) > 0).mean()),
    }


def _length_figures(tally: Tally) -> dict[str, Any]:
    """What length in characters gives away. Equal lengths count half, so that 0.5 always means nothing."""
    from sklearn.metrics import roc_auc_score

    labels, characters = np.array(tally.labels), np.array(tally.characters)
    chosen_longer = (np.sign(characters[:, 0] - characters[:, 1]) + 1) / 2
    hallucinated = (labels >= 0.5).ravel()
    has_both = hallucinated.any() and not hallucinated.all()
    differ = np.abs(labels[:, 0] - labels[:, 1]) > 0
    worse_longer = np.where(labels[:, 0] > labels[:, 1], chosen_longer, 1 - chosen_longer)[differ]
    return {
        "auroc": float(roc_auc_score(hallucinated, characters.ravel())) if has_both else None,
        "share_hallucinated_longer": float(worse_longer.mean()) if differ.any() else None,
        "share_chosen_longer": float(chosen_longer.mean()),
    }


def _token_figures(sample: list[tuple[str, Row]], tokenizer: Any, max_length: int) -> dict[str, Any]:
    if tokenizer is None:
        texts = [[text_of(pair[part]) for part in ("prompt", "chosen", "rejected")] for _, pair in sample]
        counts = np.array([[math.ceil(len(text) / _CHARACTERS_PER_TOKEN) for text in row] for row in texts])
    else:
        encoded = []
        for start in range(0, len(sample), 256):
            places, rows = zip(*sample[start : start + 256], strict=True)
            encoded += [list(map(len, ids)) for ids in encode_pairs(tokenizer, rows, places, None)]
        counts = np.array(encoded)
    prompt, answers = counts[:, 0], counts[:, 1:]
    longest = prompt + answers.max(axis=1)
    return {
        "sampled_pairs": len(sample),
        "max_length": max_length,
        "prompt": _spread(prompt),
        "answer": _spread(answers),
        "prompt_and_longer_answer": _spread(longest),
        "share_truncated": float(((longest > max_length) & (prompt < max_length)).mean()),
        "share_without_answer": float((prompt >= max_length).mean()),
    }


def _spread(counts: np.ndarray) -> dict[str, int]:
    figures = np.quantile(counts, [0.5, 0.95, 1], method="higher").tolist()
    return dict(zip(("median", "p95", "max"), figures, strict=True))
