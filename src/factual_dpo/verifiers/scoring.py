"""The way in to the verifiers: open one, and score rows with it. `outcomes` decides what they are asked."""

from collections.abc import Mapping, Sequence
from typing import Any

from factual_dpo.data.cells import is_blank, plain_text
from factual_dpo.data.prompts import question_of
from factual_dpo.verifiers.interface import Answer, ScoredAnswer, Verifier, response_of
from factual_dpo.verifiers.settings import VerifierSettings
from factual_dpo.verifiers.steps import split_steps

MAX_ANSWER_CHARACTERS = 200_000
MAX_EVIDENCE_CHARACTERS = 1_000_000
CLAIMS = "<claims>"  # in place of the steps, where some of an answer claims nothing
_USUAL_UNIT = {"prm": "paragraphs", "nli": "sentences", "judge": "whole", "reference": "whole", "reader": "whole"}


def open_verifier(settings: VerifierSettings, device: str | None = None) -> Verifier:
    if settings.kind == "nli":
        from factual_dpo.verifiers.fact_checkers import FactChecker, family_of
        from factual_dpo.verifiers.nli import NliVerifier

        return (NliVerifier if family_of(settings) == "nli" else FactChecker)(settings, device)
    if settings.kind == "prm":
        from factual_dpo.verifiers.prm import PrmVerifier

        return PrmVerifier(settings, device)
    if settings.kind == "judge":
        from factual_dpo.verifiers.judge import JudgeVerifier

        return JudgeVerifier(settings, device)
    if settings.kind == "reader":
        from factual_dpo.verifiers.reader import ReaderVerifier

        return ReaderVerifier(settings, device)
    from factual_dpo.verifiers.reference import ReferenceVerifier

    return ReferenceVerifier(settings)


def score_answers(verifier: Verifier, rows: Sequence[Mapping[str, Any]]) -> list[ScoredAnswer]:
    """Score rows with `prompt` and `response` or `steps`, and maybe `evidence` and a gold `answer`."""
    answers = [answer_of(row, verifier.settings) for row in rows]
    problems = [_problem(answer, verifier.settings) for answer in answers]
    scored = iter(verifier.score([answer for answer, problem in zip(answers, problems, strict=True) if not problem]))
    return [
        ScoredAnswer(answer.steps, None, problem) if problem else _checked(next(scored))
        for answer, problem in zip(answers, problems, strict=True)
    ]


def _steps(row: Mapping[str, Any], settings: VerifierSettings) -> list[str]:
    if isinstance(row.get(CLAIMS), list):
        return row[CLAIMS]
    if row.get("steps") and settings.steps == "auto" and settings.kind not in ("reference", "reader"):
        return [plain_text(step) for step in row["steps"]]
    response = response_of(row)
    unit = _USUAL_UNIT[settings.kind] if settings.steps == "auto" else settings.steps
    spans = split_steps(response, unit if len(response) <= MAX_ANSWER_CHARACTERS else "whole")
    return [response[start:end] for start, end in spans]


def answer_of(row: Mapping[str, Any], settings: VerifierSettings) -> Answer:
    gold = None if is_blank(row.get("answer")) else row["answer"]
    return Answer(
        prompt=row["prompt"] if isinstance(row["prompt"], list) else plain_text(row["prompt"]),
        response=response_of(row),
        steps=_steps(row, settings),
        evidence=plain_text(row.get("evidence")).strip() or None,
        gold=[text for each in (gold if isinstance(gold, list) else [gold]) if (text := plain_text(each).strip())],
        question=question_of(row),
    )


def is_past_limits(answer: Answer) -> bool:
    return len(answer.response) > MAX_ANSWER_CHARACTERS or len(answer.evidence or "") > MAX_EVIDENCE_CHARACTERS


def _problem(answer: Answer, settings: VerifierSettings) -> str | None:
    if not any(step.strip() for step in answer.steps):
        return "the answer is empty, so it has no steps"
    if len(answer.response) > MAX_ANSWER_CHARACTERS:
        return f"the answer is longer than the limit of {MAX_ANSWER_CHARACTERS:,} characters"
    if len(answer.evidence or "") > MAX_EVIDENCE_CHARACTERS:
        return f"the evidence is longer than the limit of {MAX_EVIDENCE_CHARACTERS:,} characters"
    if settings.needed_column == "evidence" and not answer.evidence:
        return "the row has no `evidence`"
    if settings.kind == "reference" and not answer.gold:
        return "the row has no gold `answer`"
    return None


def _checked(scored: ScoredAnswer) -> ScoredAnswer:
    if scored.step_scores is None:
        return scored
    if len(scored.step_scores) != len(scored.steps):
        return ScoredAnswer(scored.steps, None, "the verifier did not give one score a step")
    if not all(0 <= score <= 1 for score in scored.step_scores):
        return ScoredAnswer(scored.steps, None, "the verifier gave NaN or a score outside [0, 1]; try `dtype` float32")
    return scored
