"""The rule and threshold that turn step scores into a label, and where a label came from."""

import math
from pathlib import Path
from typing import Any

from factual_dpo.errors import UserError
from factual_dpo.verifiers.rules import DEFAULT_RULE, Threshold, check_rule, read_threshold

DEFAULT_THRESHOLD = 0.5


def choose_threshold(
    rule: str | None, threshold: float | None, threshold_file: str | Path | None, *, graded: bool = False
) -> Threshold:
    if threshold_file is not None:
        if rule is not None or threshold is not None:
            raise UserError("`threshold_file` names its own rule and threshold. Give it, or `rule` and `threshold`.")
        rule, threshold = read_threshold(threshold_file)
    check_rule(rule := rule or DEFAULT_RULE)
    if graded and rule == "sum":
        raise UserError("A graded label is 1 − score, and a sum can pass 1. Use another rule, or binary labels.")
    if threshold is None and rule == "sum":
        raise UserError("The sum has no natural threshold. Give `threshold`, or the file that `aggregate` writes.")
    threshold = DEFAULT_THRESHOLD if threshold is None else threshold
    if not 0 <= threshold <= (math.inf if rule == "sum" else 1):
        raise UserError(f"`threshold` is {threshold}. Scores are probabilities, from 0 to 1; a judge's 7 is 0.7.")
    return Threshold(rule, threshold)


def provenance(verifier: str | None, model: str | None, rule: str, threshold: float | None) -> dict[str, Any]:
    return {"label_verifier": verifier, "label_model": model, "label_rule": rule, "label_threshold": threshold}
