"""The rule and threshold that turn step scores into a label and false spans, and where a label came from."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from factual_dpo.errors import UserError
from factual_dpo.verifiers.rules import DEFAULT_RULE, Threshold, aggregate, check_rule, read_threshold
from factual_dpo.verifiers.steps import split_steps, step_offsets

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


def false_spans(response: str, steps: object, scores: Sequence[float], chosen: Threshold) -> list[list[int]]:
    """Of a hallucinated answer, the steps below the threshold, or else the worst. All of it, if they are not in it."""
    if aggregate(scores, chosen.rule) >= chosen.threshold:
        return []
    spans = None
    if steps is None:  # scores that come without steps, as search-and-learn's do, are of paragraphs
        spans = [list(span) for span in split_steps(response, "paragraphs")]
    elif isinstance(steps, list):
        spans = step_offsets(response, [step.strip() for step in steps])
    if spans is None or len(spans) != len(scores) or all(start == end for start, end in spans):
        return [list(span) for span in split_steps(response, "whole")]
    scored = [(score, span) for score, span in zip(scores, spans, strict=True) if span[0] < span[1]]
    return [span for score, span in scored if score < chosen.threshold] or [min(scored)[1]]


def provenance(verifier: str | None, model: str | None, rule: str, threshold: float | None) -> dict[str, Any]:
    return {"label_verifier": verifier, "label_model": model, "label_rule": rule, "label_threshold": threshold}
