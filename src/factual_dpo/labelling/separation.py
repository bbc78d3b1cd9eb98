"""How well one number for each answer tells correct from incorrect. The question is the independent unit."""

from collections.abc import Mapping

import numpy as np
from sklearn.metrics import roc_curve

_RESAMPLES = 1000


def weighted_auroc(ranks: np.ndarray, correct: np.ndarray, weights: np.ndarray) -> float:
    """The chance that a correct answer outranks an incorrect one, a tie counting half; NaN without both.

    Equal values share a rank. Ranked once, a resample costs linear time, which scikit-learn's sort would not.
    """
    right, wrong = np.bincount(ranks, weights * correct), np.bincount(ranks, weights * ~correct)
    pairs = right.sum() * wrong.sum()
    return float((right * (np.cumsum(wrong) - wrong / 2)).sum() / pairs) if pairs else np.nan


def aurocs_with_intervals(
    values: Mapping[str, np.ndarray], correct: np.ndarray, question: np.ndarray
) -> dict[str, tuple[float, list[float] | None]]:
    """For each name, the AUROC and its 95% bootstrap interval. A single question has no interval."""
    ranks = [np.unique(column, return_inverse=True)[1] for column in values.values()]
    count = question.max() + 1
    random = np.random.default_rng(0)
    resampled = np.empty((_RESAMPLES, len(ranks)))
    for row in resampled:
        weights = np.bincount(random.integers(count, size=count), minlength=count)[question].astype(float)
        row[:] = [weighted_auroc(column, correct, weights) for column in ranks]
    intervals = np.nanquantile(resampled, [0.025, 0.975], axis=0).T.tolist()
    return {
        name: (weighted_auroc(column, correct, np.ones(len(correct))), interval if count > 1 else None)
        for name, column, interval in zip(values, ranks, intervals, strict=True)
    }


def best_of_n(values: np.ndarray, correct: np.ndarray, question: np.ndarray) -> float | None:
    """How often the top answer is correct, among questions with several. Tied answers share the pick."""
    several = np.bincount(question) > 1
    if not several.any():
        return None
    top = np.full(len(several), -np.inf)
    np.maximum.at(top, question, values)
    picked = values == top[question]
    return float((np.bincount(question, picked & correct) / np.bincount(question, picked))[several].mean())


def choosing_half(correct: np.ndarray, question: np.ndarray) -> np.ndarray:
    """Whether each answer's question is in the half that chooses thresholds. Both halves are equally hard."""
    share_correct = np.bincount(question, correct) / np.bincount(question)
    chooses = np.zeros(len(share_correct), dtype=bool)
    chooses[np.argsort(share_correct, kind="stable")[::2]] = True
    return chooses[question]


def held_out_threshold(values: np.ndarray, correct: np.ndarray, chooses: np.ndarray) -> dict[str, float | None]:
    """The threshold with the best balanced accuracy on one half, and its precision and recall on the other."""
    if any(len(set(correct[half])) < 2 for half in (chooses, ~chooses)):
        return dict.fromkeys(("threshold", "precision", "recall"))
    false_rate, true_rate, cuts = roc_curve(correct[chooses], values[chooses], drop_intermediate=False)
    best = 1 + int(np.argmax((true_rate - false_rate)[1:]))  # the first cut is infinite
    # Halfway to the next value down, so that no answer that chose the threshold sits on it.
    halfway = cuts[best : best + 2].mean()
    threshold = float(cuts[best] if halfway in cuts[best + 1 : best + 2] else halfway)
    passed, truth = values[~chooses] >= threshold, correct[~chooses]
    precision = float(truth[passed].mean()) if passed.any() else None
    return {"threshold": threshold, "precision": precision, "recall": float(passed[truth].mean())}
