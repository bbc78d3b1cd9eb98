"""How well each verifier tells right answers from false ones, beside length alone: for docs/measurements.md.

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
from pathlib import Path
from typing import Any

import numpy as np
import torch

from factual_dpo.answers.grader import Grader
from factual_dpo.answers.question import Question
from factual_dpo.answers.sampler import Sampler, SamplerSettings
from factual_dpo.data.prompts import question_of, with_prompt
from factual_dpo.data.tables import read_rows
from factual_dpo.labelling.separation import aurocs_with_intervals
from factual_dpo.models.ref import ModelRef
from factual_dpo.storage import write_json
from factual_dpo.training.machine import hardware_name
from factual_dpo.verifiers.rules import log_product
from factual_dpo.verifiers.settings import verifier_settings

Row = dict[str, Any]
VERIFIERS = {
    "`reader`": {"kind": "reader"},
    "`nli`": {"kind": "nli", "max_chunks": 3},
    "`nli`, DeBERTa-v3-base": {"kind": "nli", "model": "MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli", "max_chunks": 3},
}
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
    groups = read_rows(data / "groups/ragtruth-qa.jsonl")
    ragtruth = [_answer(row, each["response"], not each["h"]) for row in groups for each in row["answers"]]
    feedback = [row for row in read_rows(data / "steps/qa-feedback.jsonl") if row["evidence"]]
    return {
        "HaluEval": [_answer(row, row[side], side == "chosen") for row in pairs for side in ("chosen", "rejected")],
        "RAGTruth": random.Random(0).sample(ragtruth, LONG_ANSWERS),
        "QA feedback": [
            _answer(row, row["response"], row["correct"]) for row in random.Random(0).sample(feedback, LONG_ANSWERS)
        ],
    }


def _answer(row: Row, response: str, correct: object) -> Row:
    question = question_of(row)
    return {"prompt": question, "evidence": row["evidence"], "response": response, "correct": bool(correct)}


def compare(rows: list[Row]) -> dict[str, Any]:
    """On the answers that every verifier scored."""
    questions = list(map(Question.of, rows))
    replies = [question.served for question in questions]
    scores = {name: Grader(verifier_settings(choice)).grade(questions, replies) for name, choice in VERIFIERS.items()}
    kept = [index for index in range(len(rows)) if all(own[index].step_scores for own in scores.values())]
    rankings = {name: np.array([log_product(own[index].step_scores) for index in kept]) for name, own in scores.items()}
    lengths = np.array([len(rows[index]["response"]) for index in kept])
    correct = np.array([rows[index]["correct"] for index in kept])
    prompts = np.unique([rows[index]["prompt"] for index in kept], return_inverse=True)[1]
    aurocs = aurocs_with_intervals(rankings | {"short": -lengths, "long": lengths}, correct, prompts)
    aurocs["length alone"] = max(aurocs.pop("short"), aurocs.pop("long"))
    return {"answers": len(kept), "correct": int(correct.sum()), "auroc": aurocs}


def render(record: dict[str, Any]) -> str:
    results = record["results"]
    lines = [["verifier", *(f"{name}, {result['answers']} answers" for name, result in results.items())]]
    lines.append(["---"] * len(lines[0]))
    for verifier in (*VERIFIERS, "length alone"):
        figures = (result["auroc"][verifier] for result in results.values())
        lines.append([verifier, *(f"{value:.2f} ({low:.2f} to {high:.2f})" for value, (low, high) in figures)])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--output", type=Path, required=True)
    options = parser.parse_args()
    sets = {"SQuAD": squad_answers(options.data)} | public_answers(options.data)
    results = {name: compare(rows) for name, rows in sets.items()}
    write_json(options.output, {"hardware": hardware_name(torch.device("cpu")), "results": results})
    print(render(json.loads(options.output.read_bytes())))


if __name__ == "__main__":
    main()
