"""`factual-dpo audit`: is this data worth GPU hours? It loads no weights."""

import math
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from factual_dpo.data.audit_counts import Fault, Tally, tally_rows
from factual_dpo.data.audit_warnings import audit_warnings
from factual_dpo.data.groups import answers_of, label_counts
from factual_dpo.data.loading import checked_rows
from factual_dpo.data.messages import text_of
from factual_dpo.data.sources import open_source
from factual_dpo.data.splits import prompt_key, stored_names
from factual_dpo.data.tables import PlacedRows, Row
from factual_dpo.data.tokens import encoded_groups, rendered_row
from factual_dpo.errors import UserError
from factual_dpo.models.chat_template import TemplateFault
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
    """Describe the pairs or groups that `load_pairs` would read, with `warnings` that say what to do.

    Tokens are counted with the tokenizer of `model`, and estimated from characters without one.
    """
    if max_length < 1:
        raise UserError(f"`max_length` is {max_length}. Give a number of tokens, such as 2048.")
    stored = open_source(source, config, columns)
    names = stored_names(stored, split, source)
    tokenizer = load_tokenizer(model, trust_remote_code=False) if model else None
    remarks: list[str] = []
    refused = Fault()
    rows = checked_rows(stored[names.pop("train")](), warn=remarks.append)
    tally = tally_rows(tqdm(_shown_whole(rows, tokenizer, refused, remarks), "Auditing", unit=" rows", disable=None))
    if not tally.labels:
        raise UserError(f"No row of {source} has two answers that differ in `preference` or `h`. Give them either.")
    prompts = {"train": tally.prompts} | {
        ours: {prompt_key(row["prompt"]) for _, row in checked_rows(stored[theirs]())} for ours, theirs in names.items()
    }
    splits = list(prompts)
    audit = {
        "pairs": len(tally.labels),
        **{name: getattr(tally, name) for name in ("rows", "answers", "answers_with_spans")},
        "prompts": {name: len(keys) for name, keys in prompts.items()},
        "shared_prompts": {
            f"{first},{second}": len(prompts[first] & prompts[second])
            for n, first in enumerate(splits)
            for second in splits[n + 1 :]
        },
        **_label_figures(tally),
        **{name: asdict(fault) for name, fault in tally.faults.items()},
        "refused_by_template": asdict(refused),
        "length": _length_figures(tally),
        "tokens": {"tokenizer": model, **_token_figures(tally.sample, tokenizer, max_length)},
    }
    return audit | {"warnings": [*remarks, *audit_warnings(audit)]}


def _shown_whole(rows: PlacedRows, tokenizer: Any, refused: Fault, remarks: list[str]) -> PlacedRows:
    """Pass the rows on, noting those of which the model's chat template would lose a part."""
    counts: Counter[str] = Counter()
    for where, row in rows:
        try:
            counts.update(rendered_row(row, where, tokenizer, None).prompt.remarks if tokenizer else ())
        except TemplateFault as fault:
            remarks += [] if refused.count else [str(fault)]
            refused.add(where)
        yield where, row
    remarks += [f"In {count:,} rows, {remark}." for remark, count in counts.items()]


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
    shown = []
    for where, row in sample if tokenizer else ():
        with suppress(TemplateFault):  # counted already
            shown.append((rendered_row(row, where, tokenizer, None), where))
    if shown:
        groups = encoded_groups(tokenizer, [row for row, _ in shown], [where for _, where in shown])
        counts = [list(map(len, [group.prompt_ids, *group.answer_ids])) for group in groups]
    else:
        texts = [[text_of(row["prompt"]), *(text_of(each.response) for each in answers_of(row))] for _, row in sample]
        counts = [[math.ceil(len(text) / _CHARACTERS_PER_TOKEN) for text in own] for own in texts]
    prompt, answers = (
        np.array([own[0] for own in counts]),
        np.array([count for own in counts for count in own[1:] or [0]]),
    )
    longest = prompt + np.array([max(own[1:], default=0) for own in counts])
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
