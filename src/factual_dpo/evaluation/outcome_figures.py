"""The three outcomes in stored rows of generated answers. Both `eval`'s summary and the report read them here."""

from collections.abc import Mapping, Sequence
from typing import Any

DEFAULT_RIGHT_TOLERANCE = 0.02
PARTS = {"answerable": True, "unanswerable": False}


def outcome_in(row: Mapping[str, Any]) -> str:
    return next((name for name in ("right", "declined", "hallucinated") if row["metrics"][name]), "unscored")


def by_answerability(rows: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """The rows whose question the evidence answers, and those where it does not. An empty part is left out."""
    parts = {name: [row for row in rows if row.get("answerable") is value] for name, value in PARTS.items()}
    return {name: own for name, own in parts.items() if own}
