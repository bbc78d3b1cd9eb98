"""`factual-dpo pairs`: from prompts or from answers to pairs of a factual and a hallucinated answer."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

from factual_dpo.answers.grader import Grader
from factual_dpo.answers.judged import Judged, parts_of
from factual_dpo.answers.question import (
    Question,
    read_questions,
    read_served,
    warn_of_unshown_evidence,
)
from factual_dpo.answers.suitability import require_suitable
from factual_dpo.data.cells import as_flag, as_number, is_blank, shown
from factual_dpo.errors import UserError
from factual_dpo.labelling.options import PairsOptions
from factual_dpo.labelling.output import Output
from factual_dpo.labelling.pair_rows import PairMaker, group_row, pair_row, unanswered
from factual_dpo.labelling.scored_answers import step_kinds
from factual_dpo.models.replies import Reply
from factual_dpo.store import content_key
from factual_dpo.verifiers.interface import ScoredAnswer
from factual_dpo.verifiers.rules import Rule
from factual_dpo.verifiers.sorter import declining
from factual_dpo.verifiers.steps import split_steps

T = TypeVar("T")


def build_pairs(source: str | Path, output: str | Path, **options: Any) -> dict[str, Any]:
    """Write labelled pairs to `output`, and return the counts. The `options` are the command's flags.

    With `model`, `source` holds prompts, which that model answers. Without, it holds answers, which `verifier`
    scores; without that too, they must have `step_scores`. With `groups`, a row holds all of a prompt's answers.

        build_pairs("prompts.jsonl", "pairs.jsonl", model="Qwen/Qwen3-8B", verifier="nli", samples=8)
    """
    job = PairsOptions.of(options)
    settings, rule = job.verifier, job.label_rule()
    if job.model:
        questions = read_questions(source, job.columns, job.template(settings))
    else:
        questions, replies = read_served(source, job.columns, job.template(settings))
    warn_of_unshown_evidence(questions)
    rows = [question.extra for question in questions]
    maker = PairMaker(Output(output, source, rows, job.threshold_file, job.model, settings and settings.model))
    if settings:
        require_suitable(settings, questions, () if job.model else replies)
    if settings and job.model:
        firsts = [unanswered(own[0], sampled_from=job.model) for own in _by_prompt(questions, questions)]
        texts = maker.draw(firsts, firsts, job)
        questions = [each.with_response(text) for each, own in zip(firsts, texts, strict=True) for text in own]
        replies = [Reply(text) for own in texts for text in own]
    if settings:
        answers = Grader(settings, rule).grade(questions, replies)
    else:
        answers = [_as_scored(question, reply, rule) for question, reply in zip(questions, replies, strict=True)]

    scored = maker.without_unscored(answers)
    for own in _by_prompt([answer.question for answer in scored], scored):
        distinct = list({answer.text.strip(): answer for answer in own}.values())
        # It is no hallucination, but as the better answer of every pair it would teach the model to say nothing else.
        usable = [each for each in distinct if not (each.declined and each.answerable is None and not each.h)]
        maker.skipped["an answer declines, and nothing says whether the evidence answers"] += len(distinct) - len(
            usable
        )
        factual = [not answer.h for answer in usable]
        if len(set(factual)) == 1:
            maker.skipped[f"a prompt had only {'factual' if factual[0] else 'hallucinated'} answers"] += 1
        elif job.groups and usable:
            maker.rows.append(group_row(usable))
        else:
            matches = match_by_length([len(answer.text) for answer in usable], factual, job.pairs_per_prompt)
            maker.rows += [pair_row(usable[good], usable[bad]) for good, bad in matches]
    return maker.write() | {"answers": len(scored), "factual_answers": sum(not answer.h for answer in scored)}


def match_by_length(lengths: Sequence[int], factual: Sequence[bool], most: int) -> list[tuple[int, int]]:
    """Up to `most` (factual, hallucinated) indices, the nearest in ratio of lengths first. No answer serves twice."""
    # In this order, the nearest answers of different kinds are always neighbours.
    free = sorted(range(len(lengths)), key=lambda index: lengths[index])
    matches: list[tuple[int, int]] = []
    while len(matches) < most:
        mixed = [(shorter, longer) for shorter, longer in pairwise(free) if factual[shorter] != factual[longer]]
        if not mixed:
            break
        shorter, longer = min(mixed, key=lambda pair: (lengths[pair[1]] + 1) / (lengths[pair[0]] + 1))
        matches.append((shorter, longer) if factual[shorter] else (longer, shorter))
        free = [index for index in free if index not in (shorter, longer)]
    return matches


def _by_prompt(questions: Iterable[Question], values: Iterable[T]) -> list[list[T]]:
    groups = defaultdict(list)
    for question, value in zip(questions, values, strict=True):
        groups[content_key(vars(question.prompt()), question.evidence)].append(value)
    return list(groups.values())


def _as_scored(question: Question, reply: Reply, rule: Rule) -> Judged:
    """From a row that `score`, or another tool, has scored."""
    row, where, text = question.extra, question.where, reply.text or ""
    if "step_scores" not in row:
        raise UserError(
            f"{where}: there is no column `step_scores`. Give a `verifier` to score these answers, "
            "or map the column with `--columns step_scores=YOURS`."
        )
    scores = row["step_scores"]
    judged = Judged(question, reply, rule, (row.get("score_verifier"), row.get("score_model")))
    if scores == [] or not text.strip():
        return replace(judged, error="the answer has no steps")
    if is_blank(scores):
        return replace(judged, error=row.get("score_error") or "the answer has no scores")
    numbers = list(map(as_number, scores if isinstance(scores, list) else [scores]))
    if not all(0 <= number <= 1 for number in numbers):
        raise UserError(
            f"{where}: `step_scores` is {shown(scores)}. Each is a probability from 0 to 1, never NaN; "
            "for an answer without scores, write null."
        )
    # Scores that come without steps, as search-and-learn's do, are of paragraphs.
    steps = reply.steps or [text[start:end] for start, end in split_steps(text, "paragraphs")]
    declined, answerable = (as_flag(row.get(name), name, where) for name in ("score_declined", "score_answerable"))
    if declined is None:
        declined = bool(row.get("score_verifier")) and declining([text])[0]
    kinds = step_kinds(row, len(numbers), where) or (["decline"] * len(numbers) if declined else None)
    parts = parts_of(text, ScoredAnswer(steps, numbers, kinds=kinds))
    return replace(judged, parts=parts, declined=declined, answerable=answerable)
