"""The three outcomes in stored rows of generated answers. Both `eval`'s summary and the report read them here."""

from collections.abc import Mapping, Sequence
from typing import Any

DEFAULT_RIGHT_TOLERANCE = 0.02
PARTS = {"answerable": True, "unanswerable": False}


def with_outcomes(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """A row of the first release has `hallucinated`, `refusal` and `empty`, from which the other two follow."""
    if "right" in metrics or "hallucinated" not in metrics:
        return dict(metrics)
    if metrics["hallucinated"] is None:
        return {**metrics, "right": None, "declined": None}
    declined = float(any(metrics.get(name) for name in ("refusal", "empty")) and not metrics["hallucinated"])
    return {**metrics, "right": 1 - metrics["hallucinated"] - declined, "declined": declined}


def outcome_in(row: Mapping[str, Any]) -> str:
    metrics = with_outcomes(row["metrics"])
    return next((name for name in ("right", "declined", "hallucinated") if metrics.get(name)), "unscored")


def by_answerability(rows: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """The rows whose question the evidence answers, and those where it does not. An empty part is left out."""
    parts = {name: [row for row in rows if row.get("answerable") is value] for name, value in PARTS.items()}
    return {name: own for name, own in parts.items() if own}
