"""Answers with step scores and a correctness flag, from our rows or from search-and-learn's."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import numpy as np
from tqdm.auto import tqdm

from factual_dpo.answers.question import one_row_an_answer
from factual_dpo.data.cells import as_flag, as_number, is_blank, shown, structured
from factual_dpo.data.columns import missing_column
from factual_dpo.data.prompts import PROMPT_COLUMNS
from factual_dpo.data.splits import prompt_key
from factual_dpo.data.tables import iter_rows
from factual_dpo.errors import UserError
from factual_dpo.verifiers.interface import Kind
from factual_dpo.verifiers.reference import matches_math

MAX_STEPS = 10_000


@dataclass(frozen=True)
class ScoredAnswers:
    step_scores: list[list[float]]
    correct: np.ndarray
    question: np.ndarray  # numbered from 0, in an order that does not depend on the file's
    unscored: int


def read_scored_answers(path: str | Path, columns: Mapping[str, str] | None) -> ScoredAnswers:
    step_scores, correct, questions, unscored = [], [], [], 0
    for number, (place, row) in enumerate(
        tqdm(iter_rows(path, columns), "Checking answers", unit=" rows", disable=None)
    ):
        question = _question_key(row, number, place)
        for where, answer in [(place, row)] if "step_scores" in row else one_row_an_answer(row, place):
            if "step_scores" not in answer:
                raise missing_column("scores" if "completions" in row else "step_scores", row, place)
            if answer["step_scores"] is None:
                unscored += 1
                continue
            scores = _checked_scores(answer["step_scores"], where)
            kinds = step_kinds(answer, len(scores), where) or []
            step_scores.append([score for score, kind in zip(scores, kinds, strict=False) if kind == "claim"] or scores)
            correct.append(_is_correct(answer, where))
            questions.append(question)
    if not step_scores:
        raise UserError(f"None of the {unscored} answers in {path} is scored. Run `factual-dpo score` on them first.")
    if len(set(correct)) == 1:
        raise UserError(
            f"All {len(correct)} scored answers in {path} are {'correct' if correct[0] else 'incorrect'}. "
            "Comparing rules needs both correct and incorrect answers."
        )
    return ScoredAnswers(step_scores, np.array(correct), np.unique(questions, return_inverse=True)[1], unscored)


def step_kinds(row: Mapping[str, Any], count: int, where: str) -> list[Kind] | None:
    """The rules aggregate an answer's claims, and not its greetings."""
    if is_blank(kinds := structured(row.get("step_kinds"))):
        return None
    if not isinstance(kinds, list) or len(kinds) != count or not all(kind in get_args(Kind) for kind in kinds):
        raise UserError(f"{where}: `step_kinds` is {shown(kinds)}. Each step is one of {', '.join(get_args(Kind))}.")
    return kinds


def _question_key(row: Mapping[str, Any], number: int, where: str) -> str:
    """Without a column for it, each row is a question of its own."""
    column = next((name for name in PROMPT_COLUMNS if name in row), None)
    if column and is_blank(row[column]):
        raise UserError(f"{where}: `{column}` has no value. Fill it in: it says which answers share a question.")
    question = row[column] if column else {"row": number}
    return prompt_key(question if isinstance(question, str) else json.dumps(question, sort_keys=True, default=str))


def _checked_scores(values: Any, where: str) -> list[float]:
    if not isinstance(values, list):
        raise UserError(f"{where}: the step scores are {shown(values)}. Write them as a list, such as [0.9, 0.4].")
    if not values:
        raise UserError(f"{where}: the answer has no steps. Remove it, or set its scores to null to skip it.")
    if len(values) > MAX_STEPS:
        raise UserError(f"{where}: {len(values):,} steps are more than the limit of {MAX_STEPS:,}. Remove the answer.")
    scores = [as_number(value) for value in values]
    for step, (value, score) in enumerate(zip(values, scores, strict=True), 1):
        if np.isnan(score):
            raise UserError(
                f"{where}: the score of step {step} is {shown(value)}, not a number (NaN). "
                "Score the answer again, or set its scores to null to skip it."
            )
        if not 0 <= score <= 1:
            raise UserError(
                f"{where}: the score of step {step} is {shown(value)}, outside [0, 1]. "
                "Scores are probabilities: apply a sigmoid to logits, and divide percentages by 100."
            )
    return scores


def _is_correct(answer: Mapping[str, Any], where: str) -> bool:
    if "correct" in answer:
        flag = as_flag(answer["correct"], "correct", where)
        if flag is None:
            raise UserError(f"{where}: `correct` has no value. Write true or false, or remove the row.")
        return flag
    if "answer" not in answer or "response" not in answer:
        raise missing_column("correct", answer, where)
    if is_blank(answer["answer"]) or not isinstance(answer["response"], str):
        raise UserError(f"{where}: without `correct`, it needs a gold `answer` and the response as text.")
    return matches_math(answer["response"], str(answer["answer"]))
