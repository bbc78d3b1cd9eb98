"""A user's own verifier: `verify(question, evidence, response)`, which names the false spans of an answer."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from factual_dpo import import_paths
from factual_dpo.errors import describe_invalid
from factual_dpo.verifiers.interface import Answer, ScoredAnswer, Verifier
from factual_dpo.verifiers.settings import VerifierSettings
from factual_dpo.verifiers.sorter import SORTER_MODEL, declining


class _Result(BaseModel):
    model_config = ConfigDict(extra="forbid")  # a misspelt `declined` would pass for none
    false_spans: list[tuple[int, int]]
    declined: bool | None = None
    completeness: Annotated[float, Field(ge=0, le=1)] | None = None
    answerable: bool | None = None


class FunctionVerifier(Verifier):
    step_unit, helper_models = "whole", (SORTER_MODEL,)
    uses_gold = fails_by_chance = True
    unlisted_points = 5

    def __init__(self, settings: VerifierSettings, device: str | None = None) -> None:
        self.settings, self._verify = settings, import_paths.load(settings.kind)

    def score(self, answers: Sequence[Answer]) -> list[ScoredAnswer]:
        results = list(map(self._result, answers))
        unsaid = [
            answer.response
            for answer, result in zip(answers, results, strict=True)
            if isinstance(result, _Result) and result.declined is None and not (result.false_spans or _quotes(answer))
        ]
        declines = dict(zip(unsaid, declining(unsaid), strict=True))
        return [
            _scored(answer, result, declines.get(answer.response, False))
            if isinstance(result, _Result)
            else ScoredAnswer(answer.steps, None, f"{self.settings.kind} {result}")
            for answer, result in zip(answers, results, strict=True)
        ]

    def _result(self, answer: Answer) -> _Result | str:
        """Or why there is none."""
        try:
            returned: Any = self._verify(answer.question, list(answer.passages), answer.response)
        except Exception as error:
            return f"raised {import_paths.describe_exception(error)}"
        if not isinstance(returned, dict):
            return f"returned a {type(returned).__name__}, and not a dict with `false_spans`"
        try:
            result = _Result.model_validate(returned)
        except ValidationError as error:
            return f"returned a wrong dict: {describe_invalid(error.errors()[0], _Result.model_fields)[:-1]}"
        text = answer.response
        if not all(0 <= start < end <= len(text) and text[start:end].strip() for start, end in result.false_spans):
            return "returned a false span that is not a stretch of the response's text"
        return result


def _quotes(answer: Answer) -> bool:
    """Then it claims something, and no model need say so."""
    return answer.response.strip(" .\n") in answer.evidence


def _scored(answer: Answer, result: _Result, declines: bool) -> ScoredAnswer:
    steps = _cut_at(answer.response, result.false_spans)
    return ScoredAnswer(
        [step for step, _ in steps],
        [float(not is_false) for _, is_false in steps],
        answerable=None if result.answerable is None else float(result.answerable),
        declined=(declines if result.declined is None else result.declined) and not result.false_spans,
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
