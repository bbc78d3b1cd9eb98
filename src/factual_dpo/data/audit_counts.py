"""One pass over the pairs, keeping only hashes, lengths and a sample, so that any size fits in memory."""

import math
import random
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import xxhash

from factual_dpo.data.messages import is_empty, text_of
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
    """Labels and lengths are (chosen, rejected), in the raters' original order."""

    labels: list[tuple[float, float]] = field(default_factory=list)
    characters: list[tuple[int, int]] = field(default_factory=list)
    stored_flipped: int = 0
    prompts: set[str] = field(default_factory=set)
    faults: dict[str, Fault] = field(default_factory=lambda: {name: Fault() for name in _FAULTS})
    sample: list[tuple[str, Row]] = field(default_factory=list)


def tally_pairs(pairs: Iterable[tuple[str, Row]]) -> Tally:
    tally = Tally()
    seen_pairs: set[tuple[int, int]] = set()
    first_labels: dict[int, bool] = {}
    draw = random.Random(0)
    for number, (where, pair) in enumerate(pairs):
        answers, labels = (pair["chosen"], pair["rejected"]), (pair.get("h_w", math.nan), pair.get("h_l", math.nan))
        if pair.get("flipped"):
            answers, labels = answers[::-1], labels[::-1]
            tally.stored_flipped += 1
        prompt = prompt_key(pair["prompt"])
        first, second = (_answer_key(prompt, answer) for answer in answers)
        found = {
            "duplicates": (first, second) in seen_pairs,
            "opposite_preferences": first != second and (second, first) in seen_pairs,
            "identical_answers": first == second,
            "empty_answers": any(map(is_empty, answers)),
            "empty_prompts": is_empty(pair["prompt"]),
        }
        rounded = [(key, label >= 0.5) for key, label in zip((first, second), labels, strict=True)]
        earlier = [(key, first_labels.setdefault(key, label)) for key, label in rounded]
        found["contradictory_labels"] = earlier != rounded
        for name, is_found in found.items():
            if is_found:
                tally.faults[name].add(where)
        seen_pairs.add((first, second))
        tally.prompts.add(prompt)
        tally.labels.append(labels)
        tally.characters.append((len(text_of(answers[0])), len(text_of(answers[1]))))
        if number < SAMPLE_SIZE:
            tally.sample.append((where, pair))
        elif (slot := draw.randrange(number + 1)) < SAMPLE_SIZE:  # every row has the same chance
            tally.sample[slot] = (where, pair)
    return tally


def _answer_key(prompt: str, answer: Any) -> int:
    return xxhash.xxh3_64_intdigest(f"{prompt} {answer!r}".encode())
