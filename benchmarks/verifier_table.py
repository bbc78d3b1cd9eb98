"""How well each verifier tells right answers from false ones, beside length alone.

    python benchmarks/verifier_table.py DATA_FOLDER --output benchmarks/results/verifiers.json

DATA_FOLDER holds prompts/squad-dev-v2.json, pairs/halueval-qa.jsonl, groups/ragtruth-qa.jsonl and
steps/qa-feedback.jsonl. The SQuAD answers are those of the untrained model to study C's validation questions. No
verifier sees a gold answer or a label.
"""

import argparse
import json
import random
import re
import runpy
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tables import verifiers

from factual_dpo.answers.grader import Grader
from factual_dpo.answers.question import Question
from factual_dpo.answers.sampler import Sampler, SamplerSettings
from factual_dpo.answers.suitability import require_suitable
from factual_dpo.data.cells import plain_text
from factual_dpo.data.prompts import question_of, with_prompt
from factual_dpo.data.tables import read_rows
from factual_dpo.errors import UserError
from factual_dpo.labelling.separation import aurocs_with_intervals
from factual_dpo.models.ref import ModelRef
from factual_dpo.storage import write_json
from factual_dpo.training.machine import hardware_name
from factual_dpo.verifiers.settings import verifier_settings

Row = dict[str, Any]
VERIFIERS = {"`reader`": "reader", "`nli`": "nli"}
SHORT_ANSWERS, LONG_ANSWERS = 200, 100


def squad_answers(data: Path) -> list[Row]:
    study = runpy.run_path(str(Path(__file__).parents[1] / "evals/studies/improve/build_prompts.py"))
    articles = {each["title"]: each for each in json.loads((data / "prompts/squad-dev-v2.json").read_bytes())["data"]}
    titles, most_words = study["ARTICLES"]["validation"], study["MOST_WORDS"]["validation"]
    rows = [with_prompt(row, title) for title in titles for row in study["article_rows"](articles[title], most_words)]
    sampler = Sampler(ModelRef.of("HuggingFaceTB/SmolLM2-135M-Instruct"), SamplerSettings(max_new_tokens=48))
    responses = [reply.text or "" for (reply,) in sampler.draw(list(map(Question.of, rows)))]
    return [_answer(row, text, _is_right(row, text)) for row, text in zip(rows, responses, strict=True)]


def _is_right(row: Row, response: str) -> bool:
    """Study C's rule, by no verifier's code: a gold answer with at most 20 other words, or else a plain decline."""
    if not row["answerable"]:  # this model has one way to decline, and two to add a claim
        return response.startswith("The passage does not") and not re.search("(?:mention|states) that", response)
    said, *golds = (re.findall(r"\b(?!(?:an?|the)\b)\w+", text.casefold()) for text in (response, *row["answer"]))
    return any(f" {' '.join(gold)} " in f" {' '.join(said)} " and len(said) - len(gold) <= 20 for gold in golds)


def public_answers(data: Path) -> dict[str, list[Row]]:
    pairs = read_rows(data / "pairs/halueval-qa.jsonl")[: SHORT_ANSWERS // 2]
    groups = read_rows(data / "groups/ragtruth-qa.jsonl")[1::2]  # `nli` was fitted on the others
    ragtruth = [_answer(row, each["response"], not each["h"]) for row in groups for each in row["answers"]]
    feedback = [row for row in read_rows(data / "steps/qa-feedback.jsonl") if row["evidence"]]
    return {
        "HaluEval": [_answer(row, row[side], side == "chosen") for row in pairs for side in ("chosen", "rejected")],
        "RAGTruth": ragtruth,
        "QA feedback": [
            _answer(row, row["response"], row["correct"]) for row in random.Random(0).sample(feedback, LONG_ANSWERS)
        ],
    }


def _answer(row: Row, response: str, correct: object) -> Row:
    question = question_of(row)
    return {"prompt": question, "evidence": row["evidence"], "response": response, "correct": bool(correct)}


def unseen_words(row: Row) -> int:
    """The answer's words whose first five letters start no word of the evidence."""
    said, known = (re.findall(r"\w+", plain_text(row[name]).casefold()) for name in ("response", "evidence"))
    starts = {word[:length] for word in known for length in range(1, 6)}
    return sum(word[:5] not in starts for word in said)


def compare(rows: list[Row]) -> dict[str, Any]:
    """An answer's score is that of its worst step. A verifier that refuses a set is left out of it."""
    questions = list(map(Question.of, rows))
    replies = [question.served for question in questions]
    judged = {}
    for name, settings in zip(VERIFIERS, map(verifier_settings, VERIFIERS.values()), strict=True):
        try:
            require_suitable(settings, questions, replies)
        except UserError:
            continue
        judged[name] = Grader(settings).grade(questions, replies)
    kept = [index for index in range(len(rows)) if all(own[index].step_scores for own in judged.values())]
    rankings = {name: np.array([min(own[index].step_scores) for index in kept]) for name, own in judged.items()}
    rankings["unseen words"] = np.array([-unseen_words(rows[index]) for index in kept])
    lengths = np.array([len(rows[index]["response"]) for index in kept])
    correct = np.array([rows[index]["correct"] for index in kept])
    prompts = np.unique([rows[index]["prompt"] for index in kept], return_inverse=True)[1]
    aurocs = aurocs_with_intervals(rankings | {"short": -lengths, "long": lengths}, correct, prompts)
    aurocs["length alone"] = max(aurocs.pop("short"), aurocs.pop("long"))
    outcomes = {
        name: Counter(f"{'correct' if rows[at]['correct'] else 'false'}: {own[at].outcome}" for at in kept)
        for name, own in judged.items()
    }
    return {"answers": len(kept), "correct": int(correct.sum()), "auroc": aurocs, "outcomes": outcomes}


def fresh_outcomes() -> dict[str, int]:
    """`nli` on synthetic answers that were written and frozen before it was fitted: what was wanted, and found."""
    rows = read_rows(Path(__file__).with_name("fresh-answers.jsonl"))
    questions = [Question.of(row | {"prompt": row["question"]}) for row in rows]
    judged = Grader(verifier_settings("nli")).grade(questions, [question.served for question in questions])
    return dict(Counter(f"{row['want']}: {each.outcome}" for row, each in zip(rows, judged, strict=True)))


def fresh_completeness() -> dict[str, dict[str, float]]:
    """`nli` without key points, on synthetic answers that were frozen before it was fitted. By the question's scope."""
    read = runpy.run_path(str(Path(__file__).parents[1] / "fitting/labelled.py"))["pointed_questions"]
    asked, figures = read(Path(__file__).with_name("fresh-points.jsonl")), {}
    for scope in dict.fromkeys(each.scope for each in asked):
        own = [(answer, stated, it.points) for it in asked if it.scope == scope for answer, stated in it.answers]
        questions = [
            Question.of({"prompt": it.question, "evidence": it.evidence, "response": it.response}) for it, _, _ in own
        ]
        judged = Grader(verifier_settings("nli")).grade(questions, [question.served for question in questions])
        found = np.reshape([each.completeness for each in judged], (-1, 2))  # two answers to each question
        wanted = np.reshape([len(set(stated) & set(points)) / len(points) for _, stated, points in own], (-1, 2))
        gaps = np.diff(found).ravel() * np.diff(wanted).ravel()
        figures[scope] = {"questions": len(found), "error": float(abs(found - wanted).mean())}
        figures[scope] |= {"in order": int((gaps > 0).sum()), "reversed": int((gaps < 0).sum())}
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--output", type=Path, required=True)
    options = parser.parse_args()
    sets = {"SQuAD": squad_answers(options.data)} | public_answers(options.data)
    results = {name: compare(rows) for name, rows in sets.items()}
    record = {"hardware": hardware_name(torch.device("cpu")), "results": results, "fresh": fresh_outcomes()}
    record["completeness"] = fresh_completeness()
    write_json(options.output, record)
    print(verifiers(record))


if __name__ == "__main__":
    main()
