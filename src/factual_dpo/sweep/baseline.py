"""What makes a sweep's `dpo` arm DPO, whatever loss the recipe gives the other arms."""

from collections.abc import Collection
from typing import Any

from factual_dpo.recipes.recipe import LossKeys

_BLIND_TO_LABELS = {"factuality_mask": False, "sft_answers": "chosen"}
_PLAIN_SCORES = {"ld_alpha": None, "f_divergence_type": "reverse_kl"}
_CHOICE_OF_LOSS = {"loss_type", "loss_weights", "label_smoothing", "sft_answers", *_PLAIN_SCORES}


def as_plain_dpo(loss: LossKeys, variant_keys: Collection[str]) -> dict[str, Any]:
    """The keys to change. What a variant sets is in the arm's name, as in `dpo+hinge`, and stays."""
    plain: dict[str, Any] = dict(_BLIND_TO_LABELS)
    if _CHOICE_OF_LOSS.isdisjoint(variant_keys):
        plain |= _PLAIN_SCORES
        if set(loss.loss_type) - {"sft"} != {"sigmoid"}:
            plain |= _with_sigmoid(loss) | {"label_smoothing": 0.0}
    return {key: value for key, value in plain.items() if key not in variant_keys and getattr(loss, key) != value}


def _with_sigmoid(loss: LossKeys) -> dict[str, Any]:
    """An `sft` term beside a preference loss is a regulariser, so the baseline keeps it, at the same strength."""
    weights = loss.loss_weights or [1.0] * len(loss.loss_type)
    sft = sum(weight for name, weight in zip(loss.loss_type, weights, strict=True) if name == "sft")
    if 0 < sft < sum(weights):
        return {"loss_type": ["sigmoid", "sft"], "loss_weights": [sum(weights) - sft, sft]}
    return {"loss_type": ["sigmoid"], "loss_weights": None}
