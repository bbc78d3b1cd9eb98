"""The three outcomes in stored rows of generated answers. Both `eval`'s summary and the report read them here."""

from collections.abc import Mapping, Sequence
from typing import Any

DEFAULT_TOLERANCES = {"right": 0.02, "completeness": 0.02, "helpfulness": 0.05}
SECOND_OPINION = "second_opinion-test"  # the section of the test answers as another verifier judges them
REVIEWED = "-reviewed"  # ends the name of a section with the user's own verdicts
PARTS = {"answerable": True, "unanswerable": False}


def outcome_in(row: Mapping[str, Any]) -> str:
    return next((name for name in ("right", "declined", "hallucinated") if row["metrics"][name]), "unscored")


def completeness_in(row: Mapping[str, Any]) -> float | None:
    """An answer that fails must not drop out of the mean. Only an unanswerable question has nothing to state."""
    given = 0.0 if row["metrics"].get("empty") else row["metrics"].get("completeness")
    if row.get("answerable") is False:
        return None
    return 0.0 if given is None and outcome_in(row) in ("declined", "hallucinated") else given


def by_answerability(rows: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """The rows whose question the evidence answers, and those where it does not. An empty part is left out."""
    parts = {name: [row for row in rows if row.get("answerable") is value] for name, value in PARTS.items()}
    return {name: own for name, own in parts.items() if own}
