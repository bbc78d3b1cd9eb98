"""The same groups without their worth, so that an answer is only clean or not.

python evals/studies/records/clean_or_not.py GROUPS_FOLDER OUTPUT_DIR
"""

import sys
from pathlib import Path

from factual_dpo.storage import read_records, write_records


def main(source: Path, folder: Path) -> None:
    for file in source.glob("*.jsonl"):
        groups = read_records(file)
        for answer in (answer for group in groups for answer in group["answers"]):
            del answer["preference"], answer["false_claims"]
        write_records(folder / file.name, groups)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
