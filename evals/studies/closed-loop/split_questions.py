"""Split HaluEval's questions for the closed-loop study: python split_questions.py halueval-qa.jsonl FOLDER

The training file keeps only the prompt and the evidence, so that no label and no gold answer can reach training.
A question is held out only if the study's metric fails both a copy of its passage and an echo of the question.
"""

import random
import sys
from pathlib import Path
from typing import Any

from factual_dpo.data.tables import read_rows, write_rows
from factual_dpo.data.yaml_files import read_yaml
from factual_dpo.verifiers.scoring import open_verifier, score_answers
from factual_dpo.verifiers.settings import VerifierSettings

TRAIN, VALIDATION, TEST = 200, 100, 150
INSTRUCTION = "\n\nAnswer in one short sentence."


def copying_wins(row: dict[str, Any], verifier: Any) -> bool:
    copies = row["evidence"], row["prompt"].removeprefix(row["evidence"])
    answers = [{"prompt": row["prompt"], "response": copy, "answer": row["chosen"]} for copy in copies]
    return any(scored.step_scores != [0.0] for scored in score_answers(verifier, answers))


def main(source: Path, folder: Path) -> None:
    metric = read_yaml(Path(__file__).with_name("suite.yaml"))["generation"]["verifier"]
    verifier = open_verifier(VerifierSettings(**metric))
    rows = list({row["evidence"]: row for row in read_rows(source)}.values())  # no passage in two splits
    random.Random(0).shuffle(rows)
    held_out = [row for row in reversed(rows) if not copying_wins(row, verifier)][: VALIDATION + TEST]
    train = [row for row in rows if row not in held_out][:TRAIN]
    if len(train) + len(held_out) < TRAIN + VALIDATION + TEST:
        sys.exit(f"{source} has too few questions. The study is made for 500.")
    prompts = [{"prompt": row["prompt"] + INSTRUCTION, "evidence": row["evidence"]} for row in train]
    write_rows(folder / "train.jsonl", prompts)
    golds = [{"prompt": row["prompt"] + INSTRUCTION, "answer": row["chosen"]} for row in held_out]
    write_rows(folder / "validation.jsonl", golds[:VALIDATION])
    write_rows(folder / "test.jsonl", golds[VALIDATION:])


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
