"""A user's own verifier: `verify(question, evidence, response)`, which names the false spans of an answer."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from factual_dpo import import_paths
from factual_dpo.errors import describe_invalid
from factual_dpo.verifiers.interface import Answer, ScoredAnswer, Verifier
from factual_dpo.verifiers.settings import VerifierSettings
from factual_dpo.verifiers.sorter import SORTER_MODEL, declines


class _Result(BaseModel):
    model_config = ConfigDict(extra="forbid")  # a misspelt `declined` would pass for none
    false_spans: list[tuple[int, int]]
    declined: bool | None = None
    completeness: Annotated[float, Field(ge=0, le=1)] | None = None
    answerable: bool | None = None


class FunctionVerifier(Verifier):
    step_unit, helper_models = "whole", (SORTER_MODEL,)
    uses_gold = fails_by_chance = True

    def __init__(self, settings: VerifierSettings, device: str | None = None) -> None:
        self.settings, self._verify = settings, import_paths.load(settings.kind)

    def score(self, answers: Sequence[Answer]) -> list[ScoredAnswer]:
        return list(map(self._score, answers))

    def _score(self, answer: Answer) -> ScoredAnswer:
        def unscored(cause: str) -> ScoredAnswer:
            return ScoredAnswer(answer.steps, None, f"{self.settings.kind} {cause}")

        try:
            returned: Any = self._verify(answer.question, list(answer.passages), answer.response)
        except Exception as error:
            return unscored(f"raised {import_paths.describe_exception(error)}")
        if not isinstance(returned, dict):
            return unscored(f"returned a {type(returned).__name__}, and not a dict with `false_spans`")
        try:
            result = _Result.model_validate(returned)
        except ValidationError as error:
            return unscored(f"returned a wrong dict: {describe_invalid(error.errors()[0], _Result.model_fields)[:-1]}")
        text, spans = answer.response, result.false_spans
        if not all(0 <= start < end <= len(text) and text[start:end].strip() for start, end in spans):
            return unscored("returned a false span that is not a stretch of the response's text")

        steps = _cut_at(text, spans)
        declined = declines(text) if result.declined is None else result.declined
        return ScoredAnswer(
            [step for step, _ in steps],
            [float(not is_false) for _, is_false in steps],
            answerable=None if result.answerable is None else float(result.answerable),
            declined=declined and not spans,
            completeness=result.completeness,
        )


def _cut_at(text: str, spans: Sequence[tuple[int, int]]) -> list[tuple[str, bool]]:
    """Each false span is a step, and so is each stretch between two. Spans that overlap are one."""
    cuts = [0]
    for start, end in sorted(spans):
        if len(cuts) > 1 and start < cuts[-1]:
            cuts[-1] = max(cuts[-1], end)
        else:
            cuts += [start, end]
    pieces = (text[start:end].strip() for start, end in pairwise([*cuts, len(text)]))
    return [(piece, number % 2 == 1) for number, piece in enumerate(pieces) if piece]
