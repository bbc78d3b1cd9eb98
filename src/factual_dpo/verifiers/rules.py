"""Six ways to turn an answer's step scores into one number, and the file that names the best one."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from factual_dpo import storage
from factual_dpo.errors import UserError, did_you_mean


def _product(scores: Sequence[float]) -> float:
    """Not `exp(log_product)`, which underflows just as soon and would move a lone score off its threshold."""
    return math.prod(sorted(scores))


_RULES: dict[str, Callable[[Sequence[float]], float]] = {
    "last": lambda scores: scores[-1],
    "mean": lambda scores: math.fsum(scores) / len(scores),
    "min": min,
    "product": _product,
    "sum": math.fsum,
    "max": max,
}
RULES = tuple(_RULES)
DEFAULT_RULE = "product"
THRESHOLD_FILE = "threshold.json"


class Threshold(NamedTuple):
    """An answer is factual where `aggregate(scores, rule) >= threshold`."""

    rule: str
    threshold: float


def log_product(scores: Sequence[float]) -> float:
    """Still ranks answers whose product is too small for a float."""
    return math.fsum(map(math.log, scores)) if min(scores) > 0 else -math.inf


def aggregate(scores: Sequence[float], rule: str) -> float:
    check_rule(rule)
    if not len(scores):
        raise UserError("An answer with no steps has no score to aggregate.")
    for score in scores:
        if not 0 <= score <= 1:
            raise UserError(f"A step score is {score}. Scores are probabilities, from 0 to 1.")
    return float(_RULES[rule](scores))


def check_rule(rule: str) -> None:
    if rule not in RULES:
        raise UserError(f"There is no rule `{rule}`. The rules are {', '.join(RULES)}.{did_you_mean(rule, RULES)}")


def write_threshold(path: Path, chosen: Threshold) -> None:
    storage.write_json(path, chosen._asdict())


def threshold_path(given: str | Path | None) -> Path | None:
    path = None if given is None else Path(given).expanduser()
    return path / THRESHOLD_FILE if path and path.is_dir() else path


def read_threshold(given: str | Path) -> Threshold:
    """From the file that `factual-dpo aggregate` writes, or from its folder."""
    path = threshold_path(given)
    if not path or not path.is_file():
        raise UserError(f"There is no file {path}. `factual-dpo aggregate` writes one, as {THRESHOLD_FILE}.")
    record = storage.read_json(path, damaged={})
    rule, threshold = record.get("rule"), record.get("threshold")
    if rule not in RULES or not isinstance(threshold, int | float) or not 0 <= threshold < math.inf:
        raise UserError(
            f"{path} needs a `rule` ({', '.join(RULES)}) and a number as `threshold`. "
            f"Use the {THRESHOLD_FILE} that `factual-dpo aggregate` writes."
        )
    return Threshold(rule, float(threshold))
