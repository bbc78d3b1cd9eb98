"""A model can learn to please the verifier that made its labels. This finds one that training never saw."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from factual_dpo.answers.grader import Grader
from factual_dpo.answers.question import Question
from factual_dpo.data.tables import Row
from factual_dpo.evaluation.suite import Generation
from factual_dpo.verifiers.settings import VerifierSettings, verifier_settings
from factual_dpo.verifiers.steps import words_of

Labellers = Collection[tuple[str, str | None]]  # the kind and the model of each verifier that made training labels
_SHORT_GOLD = 25  # words; a right answer need not repeat a longer one
_ENOUGH_GOLD = 30  # rows, where they are fewer than half


@dataclass(frozen=True)
class SecondOpinion:
    grader: Grader
    items: list[Row]  # those of the test that it judges


def second_opinion_of(
    settings: Generation, items: list[Row], labellers: Labellers, cache_dir: str | None
) -> SecondOpinion | None:
    """The suite's own. By default gold answers, or else a local verifier, unless the first is new to the model."""
    chosen = settings.second_verifier
    if chosen is None:
        first = described(settings.verifier, items, labellers)
        if first["made_training_labels"] and not first["by_gold"]:
            chosen, items = _at_hand(settings, items, labellers)
    return SecondOpinion(settings.grader(cache_dir, chosen), items) if chosen and items else None


def described(verifier: VerifierSettings, items: Sequence[Row], labellers: Labellers) -> dict[str, Any]:
    """For summary.json, from which the verdict learns whose word this is."""
    has_gold = all(item.get("answer") or item.get("answerable") is False for item in items)
    is_unasked = has_gold and verifier.takes_gold and verifier.verifier_class.blind_to_gold  # its model
    return {
        "kind": verifier.kind,
        "model": verifier.model,
        "made_training_labels": not is_unasked and _made_labels(verifier, labellers),
        "by_gold": is_unasked or verifier.verifier_class.needs == "answer",
    }


def _at_hand(settings: Generation, items: list[Row], labellers: Labellers) -> tuple[VerifierSettings | None, list[Row]]:
    questions = list(map(Question.of, items))
    has_gold = [any(len(words_of(gold)) <= _SHORT_GOLD for gold in each.gold) for each in questions]
    settled = [
        item for item, gold, it in zip(items, has_gold, questions, strict=True) if gold or it.answerable is False
    ]
    if any(has_gold) and len(settled) >= min(len(items) / 2, _ENOUGH_GOLD):
        return verifier_settings("reference"), settled
    for verifier in (VerifierSettings(kind="nli", use_gold=True), VerifierSettings(kind="reader")):
        suits = verifier.kind == "nli" or settings.max_new_tokens <= verifier.verifier_class.answer_tokens
        if suits and not _made_labels(verifier, labellers):
            return verifier, [item for item, each in zip(items, questions, strict=True) if each.evidence]
    return None, []


def _made_labels(verifier: VerifierSettings, labellers: Labellers) -> bool:
    """One model has the same blind spots under another kind of verifier, or at another spelling of its folder."""
    names = (model or kind for kind, model in labellers)
    return Path(verifier.model or verifier.kind).expanduser().resolve() in {
        Path(name).expanduser().resolve() for name in names if name
    }
