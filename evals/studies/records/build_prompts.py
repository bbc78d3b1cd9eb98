"""Study D's prompts, from the E2E development set (Novikova et al. 2017; Dušek et al. 2019; CC BY-SA 4.0).

    python evals/studies/records/build_prompts.py e2e-dev.csv OUTPUT_DIR

It takes the records with five slots or more, and splits them by restaurant. It never reads people's descriptions.
"""

import csv
import random
import re
import sys
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from factual_dpo.data.tables import write_rows

Record = dict[str, str]
QUESTION = "Describe this restaurant."
INSTRUCTION = "Describe this restaurant in a few short sentences. Use only these facts."
SIZES = {"train": 96, "validation": 40, "test": 100}  # two CPU cores pay for every token
NAMES = {
    "train": (
        *("The Eagle", "Fitzbillies", "Cotto", "Aromi", "Wildwood", "Taste of Cambridge", "The Cambridge Blue"),
        "Travellers Rest Beefeater",
    ),
    "validation": ("Cocum", "The Cricketers", "Clowns"),
    "test": ("The Punter", "The Golden Palace", "The Wrestlers", "Browns Cambridge", "The Mill"),
}
# Each slot's name in the prompt, and its key point.
SLOTS = {
    "name": ("name", None),
    "eatType": ("type", "{name} is a {value}."),
    "food": ("food", "{name} serves {value} food."),
    "priceRange": ("price range", "The price range is {value}."),
    "customer rating": ("customer rating", "The customer rating is {value}."),
    "area": ("area", "{name} is in the {value} area."),
    "familyFriendly": ("family-friendly", "{name} is {negation}family-friendly."),
    "near": ("near", "{name} is near {value}."),
}


def records_in(source: Path) -> list[Record]:
    """Without those that give one slot two values."""
    with source.open(encoding="utf-8", newline="") as file:
        slots = [re.findall(r"(\w[\w ]*)\[([^\]]*)\]", row["mr"]) for row in csv.DictReader(file)]
    distinct = {tuple(sorted(own)) for own in slots if len(dict(own)) == len(own) >= 5}
    return [dict(own) for own in sorted(distinct)]


def row_of(record: Record) -> dict[str, Any]:
    given = [(*SLOTS[slot], record[slot]) for slot in SLOTS if slot in record]
    evidence = "\n".join(f"{label}: {value}" for label, _, value in given)
    points = [
        point.format(name=record["name"], value=value, negation="not " * (value == "no"))
        for _, point, value in given
        if point
    ]
    return {"prompt": f"{evidence}\n\n{INSTRUCTION}", "question": QUESTION, "evidence": evidence, "key_points": points}


def main(source: Path, folder: Path) -> None:
    records = records_in(source)
    random.Random(0).shuffle(records)
    for split, names in NAMES.items():
        in_turn = chain(*zip_longest(*([each for each in records if each.get("name") == name] for name in names)))
        write_rows(folder / f"{split}.jsonl", list(map(row_of, filter(None, in_turn)))[: SIZES[split]])


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
