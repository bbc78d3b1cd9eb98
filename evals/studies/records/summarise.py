"""Study D's figures on test, with the arm "clean or not" beside the sweep's own, and a sample to read blind.

python evals/studies/records/summarise.py WORK_FOLDER
"""

import random
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from factual_dpo.data.tables import write_rows
from factual_dpo.decision.verdict import judge_model
from factual_dpo.evaluation.reading import read_beside_base, read_results
from factual_dpo.evaluation.results import BASE, Arm
from factual_dpo.runs.folders import SweepFolder
from factual_dpo.storage import read_records

SECTION, METRICS = "generation-test", ("hallucinated", "completeness", "length")
SFT, PROMPTS_TO_READ = "lambda-20+sft", 50


def clean_or_not(work: Path, base: Arm) -> Arm:
    arm = Arm("clean-or-not")
    for folder in sorted((work / arm.label).glob("seed-*")):
        run = read_beside_base(folder / "eval", base.evaluations[0].folder).arms["run"]
        arm.evaluations[int(folder.name.removeprefix("seed-"))] = run.evaluations[0]
    return arm


def figures(arms: dict[str, Arm]) -> Iterator[dict[str, Any]]:
    for label, arm in arms.items():
        for against in ("", *(name for name in (BASE, SFT) if label not in (BASE, name))):
            for metric in METRICS:
                found = arm.minus(arms[against], SECTION, metric) if against else arm.mean(SECTION, metric)
                if found and found.interval:
                    low, high = found.interval
                    row = {"arm": label, "metric": metric, "against": against, "seeds": found.seeds}
                    yield row | {"value": found.value, "low": low, "high": high}


def to_read(base: Arm, shipped: Arm) -> list[dict[str, Any]]:
    """Two answers to each of some test prompts, shuffled. The shipped arm's come from its seeds in turn."""
    draw, rows = random.Random(0), []
    answers = {
        arm.label: [
            {row["id"]: row for row in read_records(done.folder / f"{SECTION}.jsonl")}
            for done in arm.evaluations.values()
        ]
        for arm in (base, shipped)
    }
    for number, item in enumerate(draw.sample(sorted(answers[BASE][0]), PROMPTS_TO_READ)):
        for label, seeds in answers.items():
            row = seeds[number % len(seeds)][item]
            rows.append({"arm": label, "id": item, "evidence": row["evidence"], "response": row["response"]})
    draw.shuffle(rows)
    return rows


def main(work: Path) -> None:
    (results,) = read_results(SweepFolder(work / "sweep"))
    base, shipped = results.arms[BASE], results.arms[str(judge_model(results).ship)]
    write_rows(work / "intervals.csv", list(figures(results.arms | {"clean-or-not": clean_or_not(work, base)})))
    write_rows(work / "to-read.jsonl", to_read(base, shipped))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
