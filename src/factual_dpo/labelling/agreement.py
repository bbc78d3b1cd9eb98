"""How well a verifier's labels agree with another's: the user's marks on a blind sample, or the data's own."""

from collections.abc import Sequence
from typing import Any

from factual_dpo.answers.judged import Judged
from factual_dpo.answers.review import Review


def agreement_with_marks(answers: Sequence[Judged], review: Review) -> dict[str, Any] | None:
    """`answers` are as the verifier judged them. None if it has scored no marked one."""
    found = {key: each for each in answers if (key := review.key_of(each.question, each.text)) in review.marks}
    if not (scored := [each for each in found.values() if not each.error]):
        return None
    figures = agreement(scored, [not review.applied(each).h for each in scored])
    return figures | {"unmatched": len(review.marks) - len(found)}


def agreement(answers: Sequence[Judged], truths: Sequence[bool]) -> dict[str, Any]:
    """The length-only AUROC takes whichever of short and long predicts better: it is the figure to beat."""
    from scipy.stats import binomtest
    from sklearn.metrics import cohen_kappa_score, roc_auc_score

    labels = [not answer.h for answer in answers]
    agreed = sum(label == truth for label, truth in zip(labels, truths, strict=True))
    interval = binomtest(agreed, len(truths)).proportion_ci(method="wilson")
    figures = {
        "answers": len(truths),
        "agreement": agreed / len(truths),
        "interval": [float(interval.low), float(interval.high)],
    }
    if len(set(truths)) == 1:
        return figures | dict.fromkeys(("kappa", "auroc", "length_auroc"))
    by_length = float(roc_auc_score(truths, [len(answer.text) for answer in answers]))
    return figures | {
        "kappa": float(cohen_kappa_score(truths, labels)),
        "auroc": float(roc_auc_score(truths, [answer.score for answer in answers])),
        "length_auroc": max(by_length, 1 - by_length),
    }
