"""How often `check --review`'s interval holds the true rate, on synthetic logs.

    python benchmarks/review_coverage.py [TRIALS]

Each trial draws a log of questions from a population with a known rate, lets a verifier err on it, draws the sample as
`--review` does, and marks it truthfully. The interval should hold the rate of that log, and that of the population.
"""

import itertools
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from factual_dpo.answers.review import Review, drawn_keys
from factual_dpo.check.correction import Correction, corrected_rate

RATES = (0.005, 0.05, 0.2, 0.5)
ERRORS = ((0.0, 0.0), (0.1, 0.02), (0.4, 0.15))  # the shares of hallucinations missed, and of other answers failed
SIZES = (10, 30, 100, 300)
LOGS = ("distinct answers", "repeated answers", "repeated, a third marked", "grown by a tenth")
ANSWERS = 2000  # distinct ones


@dataclass(frozen=True)
class Case:
    rate: float
    errors: tuple[float, float]
    size: int
    log: str = LOGS[0]
    answers: int = ANSWERS


def trial(case: Case, chance: np.random.Generator) -> tuple[Correction, float, float]:
    """The correction, the log's true rate, and the verifier's."""
    truth = chance.random(case.answers) < case.rate
    flags = truth ^ (chance.random(case.answers) < np.where(truth, *case.errors))
    times = np.maximum(case.answers // 8 // np.arange(1, case.answers + 1), 1) if "repeated" in case.log else 1  # Zipf
    rows = chance.permutation(np.repeat(np.arange(case.answers), times))
    keys = list(map(str, rows.tolist()))
    drawn_from = round(len(rows) / 1.1) if "grown" in case.log else len(rows)
    if "grown" in case.log:  # the worst that can happen: hallucinations of a new kind, which the verifier misses
        truth[rows[drawn_from:]], flags[rows[drawn_from:]] = True, False
    sample = drawn_keys(keys[:drawn_from], case.size, str(chance.random()))
    marked = sample[: len(sample) // 3] if "third" in case.log else sample
    marks = {key: "no" if truth[int(key)] else "yes" for key in marked}
    review = Review(Path(), marks, set(sample), len(sample), drawn_from)
    return corrected_rate(keys, flags[rows].tolist(), rows, review), truth[rows].mean(), flags[rows].mean()


def measure(case: Case, trials: int, seed: int = 0) -> dict[str, float]:
    chance = np.random.default_rng(seed)
    found, in_log, by_verifier = zip(*(trial(case, chance) for _ in range(trials)), strict=True)
    low, high = np.array([each.interval for each in found]).T
    population = np.array(in_log) if "grown" in case.log else case.rate
    return {
        "log": np.mean((low <= in_log) & (high >= in_log)),
        "population": np.mean((low <= population) & (high >= population)),
        "width": np.mean(high - low),
        "bias": np.mean([each.value for each in found]) - np.mean(in_log),
        "verifier's bias": np.mean(by_verifier) - np.mean(in_log),
    }


def main(trials: int) -> None:
    print("| log | sample | holds the log's rate: mean, lowest | the population's | mean width | largest bias |")
    print("|---|---|---|---|---|---|")
    for seed, (log, size) in enumerate(itertools.product(LOGS, SIZES)):
        cells = [measure(Case(*each, size, log), trials, seed) for each in itertools.product(RATES, ERRORS)]
        own = {name: np.array([cell[name] for cell in cells]) for name in cells[0]}
        covers = " | ".join(f"{own[name].mean():.1%}, {own[name].min():.1%}" for name in ("log", "population"))
        print(f"| {log} | {size} | {covers} | {own['width'].mean():.1%} | {abs(own['bias']).max():.1%} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 200)
