"""Means and paired differences with 95% intervals, over prompts and over training seeds.

Prompts are resampled whole, since the items of one prompt are not independent. Seeds are too few to resample (three
seeds have ten resamples, and their interval is far too narrow), so their spread widens the interval by Student's t.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr, stdtrit

_RESAMPLES = 2000
_TAIL = 0.025


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: tuple[float, float] | None  # a single prompt has none
    prompts: int
    seeds: int

    def within(self, least: float, most: float) -> "Estimate":
        """Cut to what is possible: the seeds' part of an interval does not know that a share ends at 0 and 1."""
        if self.interval is None:
            return self
        return replace(self, interval=(max(self.interval[0], least), min(self.interval[1], most)))


def mean_with_interval(values: Sequence[float | None], prompt_ids: Sequence[Any]) -> dict[str, Any]:
    """One model's mean over its `items` scored values. None is unscored: counted apart, never read as 0.

    `value` is None where nothing was scored, and `interval` where fewer than two prompts were.
    """
    numbers = np.array(values, dtype=float)
    mean = estimate(numbers, prompt_ids)
    scored = int(np.isfinite(numbers).sum())
    return {
        "value": mean.value if mean else None,
        "interval": list(mean.interval) if mean and mean.interval else None,
        "items": scored,
        "unscored": len(numbers) - scored,
    }


def paired_difference(arm: ArrayLike, control: ArrayLike, prompt_ids: ArrayLike, best_of: int = 1) -> Estimate | None:
    """Arm minus control on the items that both have scored. A control with one row stands against every seed."""
    return estimate(np.asarray(arm, dtype=float) - np.asarray(control, dtype=float), prompt_ids, best_of)


def estimate(values: ArrayLike, prompt_ids: ArrayLike, best_of: int = 1) -> Estimate | None:
    """The mean of a seeds × items table in which NaN is unscored, or None if all of it is.

    `best_of` is the number of arms from which this one was picked, on other prompts but with these very seeds.
    """
    table = np.atleast_2d(np.asarray(values, dtype=float))
    scored = np.isfinite(table)
    if not scored.any():
        return None
    seeds, items = scored.any(axis=1), scored.any(axis=0)
    table, scored = table[seeds][:, items], scored[seeds][:, items]
    _, prompt_of_item = np.unique(np.asarray(prompt_ids)[items], return_inverse=True)
    sums = np.array([np.bincount(prompt_of_item, row) for row in np.where(scored, table, 0.0)])
    counts = np.array([np.bincount(prompt_of_item, row) for row in scored])

    seed_count, prompt_count = sums.shape
    value = float(sums.sum() / counts.sum())
    if prompt_count < 2:
        return Estimate(value, None, prompt_count, seed_count)
    low, high = _bootstrap_prompts(sums.sum(axis=0), counts.sum(axis=0))
    seed_reach = _seed_reach(sums, counts, best_of)
    interval = value - float(np.hypot(value - low, seed_reach)), value + float(np.hypot(high - value, seed_reach))
    return Estimate(value, interval, prompt_count, seed_count)


def _bootstrap_prompts(sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
    prompts = len(sums)
    draws = _draws(prompts)
    drawn_items = counts.sum() if np.ptp(counts) == 0 else np.einsum("rp,p->r", draws, counts)
    means = np.einsum("rp,p->r", draws, sums) / drawn_items
    # Plain percentiles are too narrow for few prompts; these "expanded" ones reach as far as Student's t would.
    tail = ndtr(stdtrit(prompts - 1, _TAIL) * np.sqrt(prompts / (prompts - 1)))
    return np.quantile(means, [tail, 1 - tail])


@lru_cache(maxsize=8)
def _draws(prompts: int) -> np.ndarray:
    """How often each resample holds each prompt. Seeded, so that the same results always give the same interval."""
    random = np.random.default_rng(0)
    draws = np.empty((_RESAMPLES, prompts), dtype=np.uint8)
    for row in draws:
        row[:] = np.bincount(random.integers(prompts, size=prompts), minlength=prompts)
    return draws


def _seed_reach(sums: np.ndarray, counts: np.ndarray, best_of: int) -> float:
    """The half-width that the spread between seeds adds."""
    seeds, prompts = sums.shape
    if seeds < 2:
        return 0.0
    totals = counts.sum(axis=1, keepdims=True)
    seed_means = sums.sum(axis=1, keepdims=True) / totals
    between_seeds = seed_means.var(ddof=1) / seeds
    # Part of that spread is the luck of single items, which the prompts' interval holds already. Taking all of it off
    # covers too rarely, as a few seeds often agree by chance; taking none off covers 99.5% where seeds do not matter.
    # Two seeds agree by chance so often that only the wide side is safe.
    discount = 0.5 if seeds > 2 else 0.0
    residuals = (sums - seed_means * counts) / totals
    item_luck = residuals.var(axis=0, ddof=1).sum() / seeds * prompts / (prompts - 1)
    # Lucky seeds are lucky on validation and on test alike, so the arms picked from share the 5% (Bonferroni).
    tail = min(_TAIL, 2 * _TAIL / best_of)
    return float(stdtrit(seeds - 1, 1 - tail) * np.sqrt(max(between_seeds - discount * item_luck, 0.0)))
