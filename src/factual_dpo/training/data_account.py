"""What is checked and printed about the data before training: an account of its rows, and the first as it is scored."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow.compute as pc
from rich.console import Console
from rich.text import Text

from factual_dpo.console import notice, print_table, printable, shortened
from factual_dpo.data.groups import LABEL_COMBINATIONS
from factual_dpo.data.tokens import TokenizedGroups, token_groups
from factual_dpo.errors import UserError
from factual_dpo.losses import LOSSES
from factual_dpo.recipes.recipe import LossKeys
from factual_dpo.training.objective import counted_tokens, imitated_tokens, token_weights

_PROMPT_CHARACTERS = 600
_SHOWN_TOKENS = 120  # of a stretch of one weight
_ROWS_SEARCHED = 1000  # for an example that shows a mask


def require_labels(splits: Mapping[str, TokenizedGroups], keys: LossKeys, *, mixed: bool = False) -> None:
    """In `mixed` data, whole sources may lack labels, and train as plain DPO. So may any rows where λ is a price."""
    mixed = mixed or bool(keys.order.preference_weight)
    for split, groups in splits.items():
        unlabelled, kept = groups.report["unlabelled"], len(groups.dataset)
        if keys.factuality_lambda and unlabelled and (not mixed or (split == "train" and unlabelled >= kept)):
            columns = groups.dataset.data
            first = columns["row"].to_numpy()[np.isnan(pc.list_element(columns["h"], 0).to_numpy())][0]
            raise UserError(
                f"`factuality_lambda` is {keys.factuality_lambda:g}, but {unlabelled} of the {kept} {split} rows have "
                f"no `h_w` and `h_l`, or `h`; the first is row {first} of that split, counting from 0. "
                "Label them with `factual-dpo label`, or set `factuality_lambda: 0` for plain DPO."
            )


def print_account(splits: Mapping[str, TokenizedGroups], keys: LossKeys, tokenizer: Any) -> None:
    reports = [groups.report for groups in splits.values()]
    lines = {"rows read": [report["read"] for report in reports]}
    for why in sorted({reason for report in reports for reason in report["dropped"]}):
        lines[f"dropped: {why}"] = [report["dropped"].get(why, 0) for report in reports]
    lines |= {name: [report[name] for report in reports] for name in ("kept", "truncated", "answers", "comparisons")}
    if keys.order.trains_best:
        lines["best answers"] = [report.get("best", 0) for report in reports]
        lines["best answers that are hallucinated"] = [report.get("best_hallucinated", 0) for report in reports]
    lines["flipped"] = [report["would_flip"] if keys.label_flipping else 0 for report in reports]
    for labels in LABEL_COMBINATIONS:
        lines[f"h_w,h_l = {labels}"] = [report["labels"][labels] for report in reports]
    rare = {"unlabelled": "no labels", "stored_flipped": "stored flipped, put back first"}
    for key, title in (rare | {"answers_with_spans": "answers with false spans"}).items():
        if any(report[key] for report in reports):
            lines[title] = [report[key] for report in reports]
    for remark in sorted({remark for report in reports for remark in report["remarks"]}):
        lines[remark] = [report["remarks"].get(remark, 0) for report in reports]
    print_table("Data", ["", *splits], [[name, *counts] for name, counts in lines.items()])
    if train := splits.get("train"):
        Console(soft_wrap=True).print(first_example(train, keys, tokenizer))
        _warn_of_idle_keys(train.report, keys)


def first_example(groups: TokenizedGroups, keys: LossKeys, tokenizer: Any) -> Text:
    """Brackets show what the colours do, for logs and for those who cannot tell red from green."""
    candidates = token_groups(
        groups.dataset, range(min(len(groups.dataset), _ROWS_SEARCHED if keys.factuality_mask else 1))
    )
    compared = [(it, pair) for it in candidates for pair, weight in it.comparisons(keys.order).items() if weight]
    if compared:
        masked = [(group, pair) for group, pair in compared if keys.factuality_mask and group.has_spans[pair[1]]]
        (group, pair), which = (masked or compared)[0], "masked comparison" if masked else "comparison"
        answers = dict(zip(pair, token_weights(counted_tokens(group, pair, keys), keys), strict=True))
    else:
        group, which = candidates[0], "best answer"
        answers = {index: imitated_tokens(group, index, keys) for index in group.best(keys.order)[:1]}
    prompt = shortened(tokenizer.decode(group.prompt_ids), _PROMPT_CHARACTERS)
    shown = Text(f"The first {which}, as it is scored. Only ⟦text in these brackets⟧ counts.\n")
    shown.append(f"prompt: {printable(prompt)}", "dim")
    for title, colour, (index, own) in zip(("raised", "lowered"), ("green", "red"), answers.items(), strict=False):
        shown.append(f"\n{title}: ")
        for weight, stretch in groupby(
            zip(own.tolist(), group.answer_ids[index].tolist(), strict=True), lambda it: it[0]
        ):
            ids = [token for _, token in stretch]
            parts = [ids] if len(ids) <= _SHOWN_TOKENS else [ids[: _SHOWN_TOKENS // 2], ids[-_SHOWN_TOKENS // 2 :]]
            text = printable(" […] ".join(map(tokenizer.decode, parts))).replace("\n", "\\n")
            scale = "" if weight == 1 else f"×{weight:g}"
            shown.append(
                f"⟦{text}⟧{scale}" if weight else text,
                (f"bold {colour}" if weight == 1 else colour) if weight else "dim",
            )
    return shown


def _warn_of_idle_keys(report: Mapping[str, Any], keys: LossKeys) -> None:
    if keys.factuality_mask and not report["answers_with_spans"]:
        notice("warning: `factuality_mask` changes nothing, because no training answer has false spans.")
    smoothed = [name for name, loss in LOSSES.items() if loss.takes_smoothing]
    if keys.label_smoothing and set(keys.loss_type).isdisjoint(smoothed):
        notice(f"warning: `label_smoothing` changes nothing here. As in TRL, only {', '.join(smoothed)} read it.")
    if keys.order.trains_best and not report.get("best"):
        notice("warning: the `sft` loss changes nothing, because every group's best answer has a `preference` of 0.")
    false_firsts = report["labels"]["1,1"] + (0 if keys.label_flipping else report["labels"]["1,0"])
    if "sft" in keys.loss_type and keys.sft_answers == "chosen" and false_firsts:
        notice(
            f"warning: the `sft` loss trains on a hallucinated answer in {false_firsts:,} comparisons. "
            "Set `sft_answers: factual` to leave those out."
        )
