"""What an audit's figures mean for training, and what to do about each."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

_FEW_DIFFER = 0.1
_GIVE_AWAY = 0.2  # how far from 0.5 a length figure may lie
_MUCH_CUT = 0.01

_FAULT_ADVICE = {
    "duplicates": "Rows that repeat an earlier one: {}. They weigh double; remove them unless you mean that.",
    "opposite_preferences": "Rows that repeat an earlier one with the other answer chosen: {}. Keep one of each.",
    "identical_answers": "Rows with identical answers: {}. Training drops them; check how they were exported.",
    "empty_answers": "Rows with an empty answer: {}. Training drops them; fill them in or remove them.",
    "empty_prompts": "Rows with an empty prompt: {}. Training drops them; fill them in or remove them.",
    "contradictory_labels": "Rows with an answer that is labelled both factual and hallucinated: {}. Relabel them.",
    "without_comparison": "Groups whose answers all have one rank and label: {}. Training drops them.",
    "refused_by_template": "Rows that the model's chat template cannot show whole: {}. Training refuses them.",
}


def audit_warnings(audit: Mapping[str, Any]) -> list[str]:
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
