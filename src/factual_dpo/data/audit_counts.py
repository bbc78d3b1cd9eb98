"""One pass over the rows, keeping only hashes, lengths and a sample, so that any size fits in memory."""

import random
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import xxhash

from factual_dpo.data.groups import HALLUCINATED_FROM, answers_of, as_rated, comparisons, marks_of
from factual_dpo.data.messages import is_empty
from factual_dpo.data.splits import prompt_key
from factual_dpo.data.tables import Row

SAMPLE_SIZE = 2000
_FAULTS = (
    "duplicates",
    "opposite_preferences",
    "identical_answers",
    "empty_answers",
    "empty_prompts",
    "contradictory_labels",
    "without_comparison",
)
_EXAMPLES = 3


@dataclass
class Fault:
    count: int = 0
    examples: list[str] = field(default_factory=list)

    def add(self, where: str) -> None:
        self.count += 1
        if len(self.examples) < _EXAMPLES:
            self.examples.append(where)


@dataclass
class Tally:
    """Labels and lengths are of each comparison's two answers, in the raters' original order."""

    labels: list[tuple[float, float]] = field(default_factory=list)
    characters: list[tuple[int, int]] = field(default_factory=list)
    rows: int = 0
    answers: int = 0
    answers_with_spans: int = 0
    stored_flipped: int = 0
    prompts: set[str] = field(default_factory=set)
    faults: dict[str, Fault] = field(default_factory=lambda: {name: Fault() for name in _FAULTS})
    sample: list[tuple[str, Row]] = field(default_factory=list)


def tally_rows(rows: Iterable[tuple[str, Row]]) -> Tally:
    tally = Tally()
    seen: set[tuple[int, int]] = set()
    first_labels: dict[int, bool] = {}
    draw = random.Random(0)
    for where, row in rows:
        answers, prompt = answers_of(row), prompt_key(row["prompt"])
        labels, preference = marks_of(answers)
        keys = [_answer_key(prompt, answer.response) for answer in answers]
        compared = as_rated(comparisons(labels, preference, flipping=True), preference)
        pairs = [(keys[first], keys[second]) for first, second in compared]
        rounded = [label >= HALLUCINATED_FROM for label in labels]
        found = {
            "duplicates": bool(pairs) and seen.issuperset(pairs),
            "opposite_preferences": any(first != second and (second, first) in seen for first, second in pairs),
            "identical_answers": any(first == second for first, second in pairs),
            "empty_answers": any(is_empty(answer.response) for answer in answers),
            "empty_prompts": is_empty(row["prompt"]),
            "contradictory_labels": list(map(first_labels.setdefault, keys, rounded)) != rounded,
            "without_comparison": not pairs,
        }
        for name, is_found in found.items():
            if is_found:
                tally.faults[name].add(where)
        seen.update(pairs)
        tally.rows += 1
        tally.answers += len(answers)
        tally.answers_with_spans += sum(bool(answer.false_spans) for answer in answers)
        tally.stored_flipped += bool(row.get("flipped"))
        tally.prompts.add(prompt)
        tally.labels += [(labels[first], labels[second]) for first, second in compared]
        tally.characters += [(len(answers[first].text), len(answers[second].text)) for first, second in compared]
        if tally.rows <= SAMPLE_SIZE:
            tally.sample.append((where, row))
        elif (slot := draw.randrange(tally.rows)) < SAMPLE_SIZE:  # every row has the same chance
            tally.sample[slot] = (where, row)
    return tally


def _answer_key(prompt: str, answer: Any) -> int:
    return xxhash.xxh3_64_intdigest(f"{prompt} {answer!r}".encode())
