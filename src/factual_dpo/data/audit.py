"""`factual-dpo audit`: is this data worth GPU hours? It loads no weights."""

import math
import random
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from tqdm.auto import tqdm

from factual_dpo.data.groups import (
    HALLUCINATED_FROM,
    Answer,
    Order,
    answers_of,
    as_rated,
    comparisons,
    label_counts,
    marks_of,
)
from factual_dpo.data.loading import checked_rows
from factual_dpo.data.messages import is_empty, text_of
from factual_dpo.data.sources import open_source
from factual_dpo.data.splits import prompt_key, stored_names
from factual_dpo.data.tables import Row
from factual_dpo.data.tokens import RenderedRow, encoded_groups, rendered_row
from factual_dpo.errors import UserError
from factual_dpo.models.chat_template import TemplateFault
from factual_dpo.models.ref import ModelRef

SAMPLE_SIZE = 2000
_EXAMPLES = 3
_CHARACTERS_PER_TOKEN = 4
_FEW_DIFFER = 0.1
_GIVE_AWAY = 0.2  # how far from 0.5 a length figure may lie
_MUCH_CUT = 0.01
_PRICED = Order(preference_weight=1.0)

_FAULT_ADVICE = {
    "duplicates": "Rows that repeat an earlier one: {}. They weigh double; remove them unless you mean that.",
    "opposite_preferences": "Rows that repeat an earlier one with the other answer chosen: {}. Keep one of each.",
    "identical_answers": "Rows with identical answers: {}. Training drops them; check how they were exported.",
    "empty_answers": "Rows with an empty answer: {}. Training drops them; fill them in or remove them.",
    "empty_prompts": "Rows with an empty prompt: {}. Training drops them; fill them in or remove them.",
    "contradictory_labels": "Rows with an answer that is labelled both factual and hallucinated: {}. Relabel them.",
    "contradictory_counts": "Rows with an answer whose `false_claims` contradict its label: {}. Correct one of them.",
    "without_comparison": "Groups whose answers all have one rank and label: {}. Only `sft_answers: best` uses them.",
    "refused_by_template": "Rows that the model's chat template cannot show whole: {}. Training refuses them.",
}


@dataclass
class Fault:
    count: int = 0
    examples: list[str] = field(default_factory=list)

    def add(self, where: str) -> None:
        self.count += 1
        if len(self.examples) < _EXAMPLES:
            self.examples.append(where)


class Tally:
    """One pass over the rows, keeping only hashes, lengths and a sample, so that any size fits in memory."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        # Of each comparison's two answers, in the raters' original order.
        self.labels: list[tuple[float, float]] = []
        self.characters: list[tuple[int, int]] = []
        self.rows = self.answers = self.answers_with_spans = self.answers_with_counts = self.stored_flipped = 0
        self.unlabelled = 0
        self.turning_prices: list[float] = []  # the λ/w at which each comparison that a price can turn does so
        self.prompts: set[str] = set()
        self.faults = {name: Fault() for name in _FAULT_ADVICE}
        self.notices: list[str] = []
        self.template_remarks: Counter[str] = Counter()
        self.sample: list[tuple[str, Row, RenderedRow | None]] = []
        self._seen: set[tuple[int, int]] = set()
        self._first_labels: dict[int, bool] = {}
        self._draw = random.Random(0)

    def add(self, where: str, row: Row) -> None:
        answers, prompt = answers_of(row), prompt_key(row["prompt"])
        labels, preference = marks_of(answers)
        keys = [xxhash.xxh3_64_intdigest(f"{prompt} {answer.response!r}".encode()) for answer in answers]
        compared = as_rated(comparisons(labels, preference, flipping=True), preference)
        pairs = [(keys[first], keys[second]) for first, second in compared]
        rounded = [label >= HALLUCINATED_FROM for label in labels]
        rendered = self._render(where, row) if self.tokenizer else None
        found = {
            "duplicates": bool(pairs) and self._seen.issuperset(pairs),
            "opposite_preferences": any(first != second and (second, first) in self._seen for first, second in pairs),
            "identical_answers": any(first == second for first, second in pairs),
            "empty_answers": any(is_empty(answer.response) for answer in answers),
            "empty_prompts": is_empty(row["prompt"]),
            "contradictory_labels": list(map(self._first_labels.setdefault, keys, rounded)) != rounded,
            "contradictory_counts": any(map(_count_contradicts_label, answers)),
            "without_comparison": not pairs,
        }
        for name, is_found in found.items():
            if is_found:
                self.faults[name].add(where)
        self._seen.update(pairs)
        self.rows += 1
        self.answers += len(answers)
        self.answers_with_spans += sum(bool(answer.false_spans) for answer in answers)
        self.answers_with_counts += sum(answer.false_claims is not None for answer in answers)
        self.unlabelled += answers[0].h is None
        claims, _ = _PRICED.marks(answers)
        self.turning_prices += [
            (preference[a] - preference[b]) / (claims[a] - claims[b])
            for a, b in compared
            if preference[a] > preference[b] and claims[a] > claims[b]
        ]
        self.stored_flipped += bool(row.get("flipped"))
        self.prompts.add(prompt)
        self.labels += [(labels[first], labels[second]) for first, second in compared]
        self.characters += [(len(answers[first].text), len(answers[second].text)) for first, second in compared]
        if self.rows <= SAMPLE_SIZE:
            self.sample.append((where, row, rendered))
        elif (slot := self._draw.randrange(self.rows)) < SAMPLE_SIZE:  # every row has the same chance
            self.sample[slot] = (where, row, rendered)

    def _render(self, where: str, row: Row) -> RenderedRow | None:
        """None if the model's chat template would lose a part of the row."""
        try:
            rendered = rendered_row(row, where, self.tokenizer, None)
        except TemplateFault as fault:
            if not (refused := self.faults["refused_by_template"]).count:
                self.notices.append(str(fault))
            refused.add(where)
            return None
        self.template_remarks.update(rendered.prompt.remarks)
        return rendered


def _count_contradicts_label(answer: Answer) -> bool:
    """A label of 1 contradicts no count, since an answer that wrongly declines makes no claim."""
    return bool(answer.false_claims) and answer.h == 0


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
    tally = Tally(ModelRef(model).tokenizer() if model else None)
    rows = checked_rows(stored[names.pop("train")](), warn=tally.notices.append)
    for where, row in tqdm(rows, "Auditing", unit=" rows", disable=None):
        tally.add(where, row)
    if not tally.labels:
        raise UserError(f"No row of {source} has two answers that differ in `preference` or `h`. Give them either.")
    prompts = {"train": tally.prompts} | {
        ours: {prompt_key(row["prompt"]) for _, row in checked_rows(stored[theirs]())} for ours, theirs in names.items()
    }
    audit = {
        "pairs": len(tally.labels),
        **{name: getattr(tally, name) for name in ("rows", "answers", "answers_with_spans", "answers_with_counts")},
        "prompts": {name: len(keys) for name, keys in prompts.items()},
        "shared_prompts": {
            f"{first},{second}": len(prompts[first] & prompts[second]) for first, second in combinations(prompts, 2)
        },
        **_label_figures(tally),
        **{name: asdict(fault) for name, fault in tally.faults.items()},
        "length": _length_figures(tally),
        "tokens": {"tokenizer": model, **_token_figures(tally, max_length)},
    }
    remarks = [f"In {count:,} rows, {remark}." for remark, count in tally.template_remarks.items()]
    return audit | {"warnings": [*tally.notices, *remarks, *_warnings(audit)]}


def _label_figures(tally: Tally) -> dict[str, Any]:
    h_w, h_l = np.array(tally.labels).T
    prices = tally.turning_prices
    return {
        "labelled": tally.unlabelled < tally.rows,
        "unlabelled_rows": tally.unlabelled,
        "turning_prices": np.quantile(prices, [0, 0.5, 1]).tolist() if prices else None,
        "labels": label_counts(h_w, h_l),
        "stored_flipped": tally.stored_flipped,
        "share_would_flip": float((h_w > h_l).mean()),
        "share_lambda_acts_on": float((np.abs(h_w - h_l) > 0).mean()),
    }


def _length_figures(tally: Tally) -> dict[str, Any]:
    """What length in characters gives away. Equal lengths count half, so that 0.5 always means nothing."""
    from sklearn.metrics import roc_auc_score

    labels, characters = np.array(tally.labels), np.array(tally.characters)
    known = ~np.isnan(labels)
    chosen_longer = (np.sign(characters[:, 0] - characters[:, 1]) + 1) / 2
    hallucinated = labels[known] >= 0.5
    has_both = hallucinated.any() and not hallucinated.all()
    differ = np.abs(labels[:, 0] - labels[:, 1]) > 0
    worse_longer = np.where(labels[:, 0] > labels[:, 1], chosen_longer, 1 - chosen_longer)[differ]
    return {
        "auroc": float(roc_auc_score(hallucinated, characters[known])) if has_both else None,
        "share_hallucinated_longer": float(worse_longer.mean()) if differ.any() else None,
        "share_chosen_longer": float(chosen_longer.mean()),
    }


def _token_figures(tally: Tally, max_length: int) -> dict[str, Any]:
    if shown := [(rendered, where) for where, _, rendered in tally.sample if rendered]:
        groups = encoded_groups(tally.tokenizer, [rendered for rendered, _ in shown], [where for _, where in shown])
        counts = [list(map(len, [group.prompt_ids, *group.answer_ids])) for group in groups]
    else:
        texts = [[row["prompt"], *(answer.response for answer in answers_of(row))] for _, row, _ in tally.sample]
        counts = [[math.ceil(len(text_of(text)) / _CHARACTERS_PER_TOKEN) for text in own] for own in texts]
    prompt = np.array([own[0] for own in counts])
    answers = np.array([count for own in counts for count in own[1:] or [0]])
    longest = prompt + np.array([max(own[1:], default=0) for own in counts])
    return {
        "sampled_pairs": len(tally.sample),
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


def _warnings(audit: Mapping[str, Any]) -> list[str]:
    """What the figures mean for training, and what to do about each."""
    faults = [
        advice.format(f"{audit[name]['count']:,}, the first at {audit[name]['examples'][0]}")
        for name, advice in _FAULT_ADVICE.items()
        if audit[name]["count"]
    ]
    leaks = [
        f"Prompts that {splits.replace(',', ' and ')} share: {count:,}. Held-out figures will look too good. "
        "Remove them from one, or pass a single file, which is split by prompt."
        for splits, count in audit["shared_prompts"].items()
        if count
    ]
    return [*_about_labels(audit), *_about_length(audit), *faults, *leaks, *_about_cuts(audit["tokens"])]


def _about_labels(audit: Mapping[str, Any]) -> Iterator[str]:
    if not audit["labelled"]:
        yield (
            "The rows have no `h_w` and `h_l`, or `h`, so they train as plain DPO only. Add labels with "
            "`factual-dpo label`, or map yours with `--columns h_w=YOURS --columns h_l=YOURS`."
        )
    elif audit["share_lambda_acts_on"] < _FEW_DIFFER:
        yield (
            f"The labels differ in {audit['share_lambda_acts_on']:.1%} of the pairs, and λ acts on no others. "
            "Add pairs of a factual and a hallucinated answer with `factual-dpo pairs`."
        )
    elif audit["share_would_flip"] > 0.9 * audit["share_lambda_acts_on"]:
        yield (
            "Where labels differ, the chosen answer is nearly always the hallucinated one. "
            "Check that 1 means hallucinated in your labels, not factual."
        )
    if audit["stored_flipped"]:
        yield (
            f"Pairs stored as flipped: {audit['stored_flipped']:,}. They are put back in their original order, which "
            "the `dpo` arm then learns. Judge λ against `lambda-0`, not against `dpo`."
        )


def _about_length(audit: Mapping[str, Any]) -> Iterator[str]:
    length, pairs = audit["length"], audit["pairs"]
    share = length["share_hallucinated_longer"]
    if _gives_away(length["auroc"], pairs) or _gives_away(share, pairs * audit["share_lambda_acts_on"]):
        figures = [f"AUROC {length['auroc']:.2f}"] if length["auroc"] is not None else []
        figures += [f"the hallucinated answer is the longer in {share:.0%} of the pairs"] if share is not None else []
        yield (
            f"Length alone gives the label away ({'; '.join(figures)}). The model can learn length and not truth. "
            "Pair answers of similar length, as `factual-dpo pairs` does, and watch the length of what it generates."
        )
    elif _gives_away(length["share_chosen_longer"], pairs):
        yield (
            f"The chosen answer is the longer in {length['share_chosen_longer']:.0%} of the pairs, so the preference "
            "teaches length. Watch the length of what the model generates."
        )


def _gives_away(figure: float | None, pairs: float) -> bool:
    """Far from 0.5, and by more than two standard errors of a coin."""
    return figure is not None and pairs > 0 and abs(figure - 0.5) >= max(_GIVE_AWAY, 1 / math.sqrt(pairs))


def _about_cuts(tokens: Mapping[str, Any]) -> Iterator[str]:
    if tokens["share_truncated"] + tokens["share_without_answer"] >= _MUCH_CUT:
        yield (
            f"A `max_length` of {tokens['max_length']} cuts an answer in {tokens['share_truncated']:.1%} of the pairs "
            f"and leaves {tokens['share_without_answer']:.1%} without any. A label may be about the part that is cut. "
            f"Raise it: the longest pair seen has {tokens['prompt_and_longer_answer']['max']:,} tokens."
        )
