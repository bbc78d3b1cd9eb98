"""Six ways to turn an answer's step scores into one number, and that number into a label."""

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
DEFAULT_RULE = "min"  # one unsupported claim fails an answer, and length alone never does
DEFAULT_THRESHOLD = 0.5
THRESHOLD_FILE = "threshold.json"


class Rule(NamedTuple):
    """An answer is factual where `aggregate(scores, name) >= threshold`."""

    name: str = DEFAULT_RULE
    threshold: float = DEFAULT_THRESHOLD

    @classmethod
    def of(cls, name: str | None, threshold: float | None) -> "Rule":
        """From what a user gave, which may be nothing."""
        check_rule(name := name or DEFAULT_RULE)
        if threshold is None and name == "sum":
            raise UserError("The sum has no natural threshold. Give `threshold`, or the file that `aggregate` writes.")
        threshold = DEFAULT_THRESHOLD if threshold is None else threshold
        if not 0 <= threshold <= (math.inf if name == "sum" else 1):
            raise UserError(f"`threshold` is {threshold}. Scores are probabilities, from 0 to 1; a judge's 7 is 0.7.")
        return cls(name, threshold)

    @classmethod
    def read(cls, path: Path) -> "Rule":
        """From the file that `factual-dpo aggregate` writes."""
        if not path.is_file():
            raise UserError(f"There is no file {path}. `factual-dpo aggregate` writes one, as {THRESHOLD_FILE}.")
        record = storage.read_json(path, damaged={})
        if record.get("rule") not in RULES or not isinstance(record.get("threshold"), int | float):
            raise UserError(
                f"{path} needs a `rule` ({', '.join(RULES)}) and a number as `threshold`. "
                f"Use the {THRESHOLD_FILE} that `factual-dpo aggregate` writes."
            )
        return cls.of(record["rule"], float(record["threshold"]))

    def write(self, path: Path) -> None:
        storage.write_json(path, {"rule": self.name, "threshold": self.threshold})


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
