"""The hallucination rate, corrected for the verifier's errors by the user's verdicts on a random sample.

This is prediction-powered inference, with the verifier's verdict as the stratum. A reviewed answer is known. The others
are hallucinated as often as the reviewed ones were to which the verifier gave the same verdict. Each of the two shares
has Clopper-Pearson limits, which keep their width where the user and the verifier never disagreed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import brentq
from scipy.special import betaincinv, ndtri

from factual_dpo.answers.review import Review
from factual_dpo.errors import UserError
from factual_dpo.evaluation.statistics import estimate

_TAIL = 0.025


@dataclass(frozen=True)
class Correction:
    value: float
    interval: tuple[float, float]
    reviewed: int  # distinct answers
    missed: int  # of those, the hallucinations that the verifier passed
    false_alarms: int
    later: int  # answers that the log has gained since the sample was drawn
    interval_if_alike: tuple[float, float]  # if the verifier errs on the later answers as on the others
    unreduced: float  # the value, if the verifier was right to fail each of the later answers that it failed


def require_random(review: Review) -> None:
    """Someone who marks only the faults means yes by a blank, and would be told that every answer is false."""
    if review.skips_rows and len(review.marks) > 2 and set(review.marks.values()) == {"no"}:
        raise UserError(
            f"{review.path} marks only hallucinated answers, with blanks between them. A blank means not judged, so "
            "write yes for the others that you have read."
        )


def corrected_rate(
    keys: Sequence[str], flags: Sequence[bool | None], prompts: Sequence[Any], review: Review
) -> Correction:
    """For each answer of the log, in order: its key, whether the verifier fails it (None: unscored), and its prompt."""
    distinct, first, of_row, counts = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    marks = [review.marks.get(key) for key in distinct.tolist()]
    marked, truth = np.array([mark is not None for mark in marks]), np.array([mark == "no" for mark in marks])
    listed = np.array([key in review.listed for key in distinct.tolist()])
    flag = np.array(flags, dtype=float)[first]
    still_there = listed.sum() / len(review.listed)
    weights = _weights(counts, review.size * still_there, int(marked.sum()), by_row=bool(review.drawn_from))

    total = counts[marked | np.isfinite(flag)].sum()
    expected = np.where(marked, truth, flag)  # for each answer, the chance that it is hallucinated
    reaches = []
    for verdict in (0.0, 1.0):
        if (rest := ~marked & (flag == verdict)).any():
            seen = marked & (flag == verdict)
            share, low, high = _share(truth[seen], weights[seen], counts[rest], verdict)
            expected[rest] = share
            reaches.append(counts[rest].sum() / total * np.array([share - low, high - share]))
    value = float(np.nansum(counts * expected) / total)
    down, up = np.linalg.norm([*reaches, _reach_of_log(value, expected[of_row], np.asarray(prompts))], axis=0)

    # The sample says nothing of answers that could not be drawn, so the interval allows them to be anything.
    unknown = ~marked[of_row] & np.isfinite(flag[of_row])
    later = min(max(len(keys) - round((review.drawn_from or len(keys)) * still_there), 0), int(unknown.sum()))
    cleared = np.where(unknown & (flag[of_row] == 1), 1 - expected[of_row], 0.0)
    return Correction(
        value,
        _around(value, down + later / total, up + later / total),
        int(marked.sum()),
        int((marked & truth & (flag == 0)).sum()),
        int((marked & ~truth & (flag == 1)).sum()),
        later,
        _around(value, down, up),
        float(value + _sum_of_later(cleared, of_row, listed, later) / total),
    )


def _weights(counts: np.ndarray, drawn: float, marked: int, *, by_row: bool) -> np.ndarray:
    """How many unreviewed rows each answer would stand for. A common one was likelier to be drawn."""
    chance = np.full(len(counts), min(drawn / len(counts), 1.0))
    if by_row and drawn < len(counts):
        rate = brentq(lambda rate: -np.expm1(-rate * counts).sum() - drawn, 0, 50)
        chance = -np.expm1(-rate * counts)
    chance = np.minimum(chance * marked / drawn, 1 - 1e-9)
    return counts * (1 - chance) / chance


def _share(truths: np.ndarray, weights: np.ndarray, rest: np.ndarray, verdict: float) -> tuple[float, float, float]:
    """Of hallucinations among the `rest`, with its limits. Without a reviewed answer, the verifier's word stands."""
    if not len(truths):
        return verdict, 0.0, 1.0
    share = float(np.average(truths, weights=weights))
    size = 1 / sum((each**2).sum() / each.sum() ** 2 for each in (weights, rest))  # the rest is a sample too
    hits = share * size
    low = betaincinv(hits, size - hits + 1, _TAIL) if truths.any() else 0.0
    high = 1.0 if truths.all() else betaincinv(hits + 1, max(size - hits, 1e-9), 1 - _TAIL)
    return share, float(low), float(high)


def _reach_of_log(value: float, expected: np.ndarray, prompts: np.ndarray) -> np.ndarray:
    """The log is itself a sample of questions. Its true outcomes vary more than the `expected` ones do."""
    found, is_known = estimate(expected, prompts, "hallucinated"), np.isfinite(expected)
    low, high = (found and found.interval) or (0.0, 1.0)
    shares = np.unique(prompts[is_known], return_counts=True)[1] / is_known.sum()
    least = ndtri(1 - _TAIL) * np.sqrt(max(value * (1 - value), 0.0)) * np.linalg.norm(shares)
    return np.maximum([value - low, high - value], least)


def _sum_of_later(values: np.ndarray, of_row: np.ndarray, listed: np.ndarray, later: int) -> float:
    """They are the last rows or the first, if all of the sample lies in the others. Otherwise, the worst."""
    old = len(values) - later
    for earlier, newer in ((slice(old), slice(old, None)), (slice(later, None), slice(later))):
        if np.isin(np.flatnonzero(listed), of_row[earlier]).all():
            return float(values[newer].sum())
    return float(np.sort(values)[old:].sum())


def _around(value: float, down: float, up: float) -> tuple[float, float]:
    return float(max(value - down, 0.0)), float(min(value + up, 1.0))
