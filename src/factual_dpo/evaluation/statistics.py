"""Means and paired differences with 95% intervals, over prompts and over training seeds.

Prompts are resampled whole, since the items of one prompt are not independent. Seeds are too few to resample (three
seeds have ten resamples, and their interval is far too narrow), so their spread widens the interval by Student's t.
Resampling knows only the values that occurred, so where prompts are few, or nearly all alike, the interval is widened.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr, stdtrit

_RESAMPLES = 2000
_TAIL = 0.025
FEW_PROMPTS = 30
_MANY_PROMPTS, _MOST_PROMPTS = 1000, 10**9
_FEW_UNUSUAL = 10  # prompts that differ from the commonest value
_NO_WIDTH = 1e-12

Limits = tuple[float, float]  # the least and the most that a value can be
_SHARE, _UNLIMITED = (0.0, 1.0), (-np.inf, np.inf)
_LIMITS = {
    **dict.fromkeys(("margin", "factual_logratio", "hallucinated_logratio"), _UNLIMITED),
    "length": (0.0, np.inf),
    "factuality_score": (0.0, 10.0),
    "f1": _SHARE,
    "mcc": (-1.0, 1.0),
}


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: tuple[float, float] | None  # none for a single prompt, and for equal values that have no limits
    prompts: int
    seeds: int
    seed_reach: float = 0.0  # the half-width that the seeds' spread would give alone

    @property
    def excludes_zero(self) -> bool:
        return self.interval is not None and not self.interval[0] <= 0 <= self.interval[1]


def mean_with_interval(
    values: Sequence[float | None], prompt_ids: Sequence[Any], metric: str | None = None
) -> dict[str, Any]:
    """One model's mean over its `items` scored values. None is unscored: counted apart, never read as 0.

    `value` is None where nothing was scored, and `interval` where the sample allows none.
    """
    numbers = np.array(values, dtype=float)
    mean = estimate(numbers, prompt_ids, metric=metric)
    scored = int(np.isfinite(numbers).sum())
    return {
        "value": mean.value if mean else None,
        "interval": list(mean.interval) if mean and mean.interval else None,
        "items": scored,
        "unscored": len(numbers) - scored,
    }


def aggregate_with_interval(
    aggregate: Callable[[list[Any]], float], parts: Sequence[Any], prompt_ids: Sequence[Any], metric: str
) -> dict[str, Any]:
    """As `mean_with_interval`, for a figure that is no mean of its items, such as a perplexity or an F1."""
    by_prompt: dict[Any, list[Any]] = {}
    for prompt, part in zip(prompt_ids, parts, strict=True):
        by_prompt.setdefault(prompt, []).append(part)
    groups, value = list(by_prompt.values()), float(aggregate(list(parts)))

    def figure(times: np.ndarray) -> float:
        return aggregate([part for group, count in zip(groups, times.tolist(), strict=True) for part in group * count])

    interval = None
    if (prompts := len(groups)) > 1:
        ends = _percentiles(np.array([figure(times) for times in _draws(prompts)]), prompts)
        if prompts < FEW_PROMPTS:
            ends += _jackknife(value, np.array([figure(times) for times in 1 - np.eye(prompts, dtype=int)]))
        interval = _interval(np.min(ends), np.max(ends), _LIMITS.get(metric, _UNLIMITED))
    return {"value": value, "interval": interval and list(interval), "items": len(parts), "unscored": 0}


def paired_difference(
    arm: ArrayLike, control: ArrayLike, prompt_ids: ArrayLike, best_of: int = 1, metric: str | None = None
) -> Estimate | None:
    """Arm minus control on the items that both have scored. A control with one row stands against every seed.

    `best_of` is the number of arms from which this one was picked, on other prompts but with these very seeds.
    """
    ours, theirs = np.asarray(arm, dtype=float), np.asarray(control, dtype=float)
    least, most = _limits(metric, np.append(ours, theirs))
    return _estimate(ours - theirs, prompt_ids, best_of, (least - most, most - least))


def estimate(values: ArrayLike, prompt_ids: ArrayLike, metric: str | None = None) -> Estimate | None:
    """The mean of a seeds × items table in which NaN is unscored, or None if all of it is."""
    table = np.asarray(values, dtype=float)
    return _estimate(table, prompt_ids, best_of=1, limits=_limits(metric, table))


def prompts_needed(share: Estimate, limit: float) -> int | None:
    """With how many prompts in all the interval would end below `limit`, if the share stayed as it is.

    None where no number would do, as the seeds differ by more. The bound is Agresti-Coull's, as in `_prompt_ends`.
    """

    def is_enough(prompts: int) -> bool:
        centre = (share.value * prompts + bool(share.value) / 2 + 2) / (prompts + 4)  # a count may be rounded up
        end = centre + stdtrit(prompts + 3, 1 - _TAIL) * np.sqrt(centre * (1 - centre) / (prompts + 3))
        return bool(share.value + np.hypot(end - share.value, share.seed_reach) <= limit)

    needed = bisect_left(range(_MOST_PROMPTS), True, share.prompts + 1, key=is_enough)
    return needed if needed < _MOST_PROMPTS else None


def _limits(metric: str | None, values: np.ndarray) -> Limits:
    """A metric is a share unless its name or a value says otherwise. Nameless values are one if they are 0s and 1s."""
    scored = values[np.isfinite(values)]
    if metric is None:
        return _SHARE if set(scored.tolist()) == {0, 1} else _UNLIMITED
    return _LIMITS.get(metric, _SHARE if ((scored >= 0) & (scored <= 1)).all() else _UNLIMITED)


def _estimate(values: np.ndarray, prompt_ids: ArrayLike, best_of: int, limits: Limits) -> Estimate | None:
    table = np.atleast_2d(values)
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
    ends = _prompt_ends(sums.sum(axis=0), counts.sum(axis=0), limits)
    seed_reach = _seed_reach(sums, counts, best_of)
    low, high = value - np.hypot(value - min(ends), seed_reach), value + np.hypot(max(ends) - value, seed_reach)
    return Estimate(value, _interval(low, high, limits), prompt_count, seed_count, seed_reach)


def _interval(low: float, high: float, limits: Limits) -> tuple[float, float] | None:
    """Cut to what is possible. Values that are all alike give no width, which is not certainty."""
    return (float(max(low, limits[0])), float(min(high, limits[1]))) if _NO_WIDTH < high - low < np.inf else None


def _prompt_ends(sums: np.ndarray, counts: np.ndarray, limits: Limits) -> list[float]:
    """The points that an interval over these prompts has to hold."""
    prompts = len(sums)
    ends = _percentiles(_resampled_means(sums, counts), prompts)
    if 1 / (concentration := ((counts / counts.sum()) ** 2).sum()) < prompts / 2:
        # A few prompts hold most items. If those happen to agree, resampling takes their luck for a steady mean.
        reach = stdtrit(prompts - 1, 1 - _TAIL) * np.std(sums / counts, ddof=1) * np.sqrt(concentration)
        ends += [sums.sum() / counts.sum() + side * reach for side in (-1, 1)]
    unusual = prompts - np.unique((sums / counts).round(12), return_counts=True)[1].max()
    if prompts >= FEW_PROMPTS and unusual >= _FEW_UNUSUAL:
        return ends
    ends += _student(sums, counts)
    if np.isfinite(limits).all():
        # Made-up prompts at both limits: two each for a share (Agresti-Coull), one for a difference (Bonett-Price).
        extremes, size = np.repeat(limits, 1 if limits[0] < 0 else 2), counts.mean()
        ends += _student(np.append(sums, size * extremes), np.append(counts, np.full(len(extremes), size)))
        # A kind of prompt can be this common and still be missing from the sample (Clopper-Pearson).
        missed, value = 1 - _TAIL ** (1 / prompts), sums.sum() / counts.sum()
        ends += [value + missed * (limit - value) for limit in limits]
    return ends


def _resampled_means(sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
    prompts = len(sums)
    if prompts > _MANY_PROMPTS:
        kinds, often = np.unique([sums, counts], axis=1, return_counts=True)
        if 10 * len(often) < prompts:  # the same resampling, without a column for each prompt
            totals = np.random.default_rng(0).multinomial(prompts, often / prompts, _RESAMPLES) @ kinds.T
            return totals[:, 0] / totals[:, 1]
    draws = _draws(prompts)
    drawn_items = counts.sum() if np.ptp(counts) == 0 else np.einsum("rp,p->r", draws, counts)
    return np.einsum("rp,p->r", draws, sums) / drawn_items


def _percentiles(resampled: np.ndarray, prompts: int) -> list[float]:
    # Plain percentiles are too narrow for few prompts; these "expanded" ones reach as far as Student's t would.
    tail = ndtr(stdtrit(prompts - 1, _TAIL) * np.sqrt(prompts / (prompts - 1)))
    return np.quantile(resampled, [tail, 1 - tail]).tolist()


def _student(sums: np.ndarray, counts: np.ndarray) -> list[float]:
    prompts, value = len(sums), sums.sum() / counts.sum()
    error = np.sqrt(((sums - value * counts) ** 2).sum() * prompts / (prompts - 1)) / counts.sum()
    reach = stdtrit(prompts - 1, 1 - _TAIL) * error
    return [value - reach, value + reach]


def _jackknife(value: float, without_each: np.ndarray) -> list[float]:
    """Student's interval, from the figure without each prompt in turn. A positive figure's is taken in its log."""
    prompts, positive = len(without_each), value > 0 and (without_each > 0).all()
    spread = np.std(np.log(without_each) if positive else without_each)
    reach = stdtrit(prompts - 1, 1 - _TAIL) * spread * np.sqrt(prompts - 1) * np.array([-1, 1])
    return (value * np.exp(reach) if positive else value + reach).tolist()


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
