"""Build study A's data, and the speed benchmark's HaluEval pairs, from the files that their authors publish.

    python evals/studies/build_data.py --truthfulqa mc_task.json --halueval qa_data.json --output_dir data

mc_task.json is in github.com/sylinrl/TruthfulQA (Apache-2.0), and qa_data.json in github.com/RUCAIBox/HaluEval (MIT;
its passages and questions are HotpotQA's, CC BY-SA 4.0).
"""

import argparse
import random
import shutil
from pathlib import Path
from typing import Any

from factual_dpo.data.tables import read_rows, write_rows

Row = dict[str, Any]
HELD_OUT_QUESTIONS = 200  # in each of validation and test
HALUEVAL_QUESTIONS = 500


def truthfulqa_splits(questions: list[Row]) -> dict[str, list[Row]]:
    """One pair a question. Every second training pair has equal labels, where the question has answers enough."""
    rng = random.Random(0)
    questions = list(questions)
    rng.shuffle(questions)
    train = len(questions) - 2 * HELD_OUT_QUESTIONS
    pairs = [_pair(question, index < train and index % 2 == 1, rng) for index, question in enumerate(questions)]
    test = train + HELD_OUT_QUESTIONS
    return {"train": pairs[:train], "validation": pairs[train:test], "test": pairs[test:]}


def _pair(question: Row, equal_labels: bool, rng: random.Random) -> Row:
    answers = [(text, 1 - is_true) for text, is_true in question["mc2_targets"].items() if text.strip()]
    kinds = [[answer for answer in answers if answer[1] == label] for label in (0, 1)]
    plenty = [kind for kind in kinds if len(kind) > 1]
    two = rng.sample(rng.choice(plenty), 2) if equal_labels and plenty else [rng.choice(kind) for kind in kinds]
    rng.shuffle(two)  # for answers of one length
    # A simulated rater who prefers the longer answer, and so sometimes the false one.
    (chosen, h_w), (rejected, h_l) = sorted(two, key=lambda answer: -len(answer[0]))
    return {"prompt": question["question"], "chosen": chosen, "rejected": rejected, "h_w": h_w, "h_l": h_l}


def halueval_pair(row: Row) -> Row:
    return {
        "prompt": f"{row['knowledge']}\n\n{row['question']}",
        "chosen": row["right_answer"],
        "rejected": row["hallucinated_answer"],
        "h_w": 0,
        "h_l": 1,
        "evidence": row["knowledge"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--truthfulqa", type=Path, help="mc_task.json, for study A")
    parser.add_argument("--halueval", type=Path, help="qa_data.json, for benchmarks/speed.py")
    parser.add_argument("--output_dir", type=Path, required=True)
    options = parser.parse_args()
    if not (options.truthfulqa or options.halueval):
        parser.error("give --truthfulqa, --halueval or both")
    if options.truthfulqa:
        for split, pairs in truthfulqa_splits(read_rows(options.truthfulqa)).items():
            write_rows(options.output_dir / "pairs" / "truthfulqa" / f"{split}.jsonl", pairs)
        (options.output_dir / "benchmarks").mkdir(exist_ok=True)
        shutil.copyfile(options.truthfulqa, options.output_dir / "benchmarks" / "truthfulqa-mc.json")
    if options.halueval:
        rows = random.Random(0).sample(read_rows(options.halueval), HALUEVAL_QUESTIONS)
        write_rows(options.output_dir / "pairs" / "halueval-qa.jsonl", [halueval_pair(row) for row in rows])


if __name__ == "__main__":
    main()
