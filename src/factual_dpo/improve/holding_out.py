"""Which prompts are held out. All rows of a question go one way, and those of a passage wherever the data allows."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from scipy.cluster.hierarchy import DisjointSet

from factual_dpo.answers.question import Question
from factual_dpo.data.keys import question_key
from factual_dpo.data.messages import SYSTEM_ROLES
from factual_dpo.data.splits import SPLITS
from factual_dpo.store import content_key

LEAST_PROMPTS = 10  # in each split
_MOST_OVER = 1.25  # times the size that a held-out split is to have


@dataclass(frozen=True)
class Keyed:
    question: Question
    asked: str
    passages: frozenset[str]
    others: frozenset[str]  # earlier questions of its conversation, or the lines of a prompt that hides its question

    @classmethod
    def of(cls, question: Question) -> "Keyed":
        turns = [] if isinstance(question.messages, str) else question.messages
        if question.extra.get("question"):
            others = [turn["content"] for turn in turns if turn["role"] == "user"][:-1]
        else:
            own = (turn["content"] for turn in turns if turn["role"] in (*SYSTEM_ROLES, "user"))
            others = [line for content in own for line in content.splitlines()]
        passages = (content_key(words) for passage in question.evidence if (words := passage.casefold().split()))
        lines = (question_key(text) for text in others if text.strip())
        return cls(question, question_key(question.asked), frozenset(passages), frozenset(lines))


def hold_out(given: Mapping[str, Sequence[Keyed]], size: int) -> dict[str, list[Keyed]]:
    """The three splits. One that is not `given` gets about `size` rows of train. Too few rows give too small splits."""
    counts = Counter(row.asked for rows in given.values() for row in rows)
    # "Summarise this." is no question of its own, and its rows can only be told apart by their passages.
    instructions = {asked for asked, count in counts.items() if count > size}
    # A smaller held-out split is better than one that shares its passages.
    ways = [(size, math.inf), (max(size // 2, LEAST_PROMPTS), math.inf), (size, size)]
    attempts = [(set[str](), *way) for way in (*ways, (size, 0))]
    attempts += [(instructions, *way) for way in ways if instructions]
    fallback = None
    for released, wanted, largest in attempts:
        splits = _without_repeats(given, released)
        lacking = [split for split in reversed(SPLITS) if split not in splits]
        groups = _groups(splits["train"], released, largest) if lacking else []
        is_fair = True
        for split in lacking:
            splits[split], groups, has_its_share = _take(groups, wanted)
            splits["train"], is_fair = [row for group in groups for row in group], is_fair and has_its_share
        if min(map(len, splits.values())) >= LEAST_PROMPTS and (is_fair or not largest):
            return splits
        fallback = splits if not largest else fallback
    return fallback or splits


def _unit(row: Keyed, released: set[str]) -> str:
    return content_key(row.asked, sorted(row.passages or row.others)) if row.asked in released else row.asked


def _without_repeats(given: Mapping[str, Sequence[Keyed]], released: set[str]) -> dict[str, list[Keyed]]:
    """A question in two splits stays held out."""
    splits: dict[str, list[Keyed]] = {}
    seen: set[str] = set()
    for split in (name for name in reversed(SPLITS) if name in given):
        splits[split] = [row for row in given[split] if _unit(row, released) not in seen]
        seen |= {_unit(row, released) for row in given[split]}
    return splits


def _groups(rows: Sequence[Keyed], released: set[str], largest: float) -> list[list[Keyed]]:
    """Questions joined by what they share, the rarest first, and never into more than `largest` rows.

    The order is a hash's, so that of the file does not matter.
    """
    units = [_unit(row, released) for row in rows]
    sizes, joined = Counter(units), DisjointSet(sorted(set(units)))
    for linked in _links(rows, units):
        roots = sorted({joined[unit] for unit in linked})
        if (size := sum(sizes[root] for root in roots)) <= largest:
            for root in roots[1:]:
                joined.merge(roots[0], root)
            sizes[joined[roots[0]]] = size
    groups = defaultdict(list)
    for row, unit in zip(rows, units, strict=True):
        groups[joined[unit]].append(row)
    return [groups[root] for root in sorted(groups, key=content_key)]


def _links(rows: Sequence[Keyed], units: Sequence[str]) -> Iterator[set[str]]:
    uses = Counter(key for row in rows for key in {row.asked, *row.others})
    holders = defaultdict(set)
    for row, unit in zip(rows, units, strict=True):
        # A line of most prompts is their template's.
        for key in (*row.passages, *(key for key in (unit, *row.others) if 2 * uses[key] <= len(rows))):
            holders[key].add(unit)
    shared = (key for key, own in holders.items() if len(own) > 1)
    return (holders[key] for key in sorted(shared, key=lambda key: (len(holders[key]), key)))


def _take(groups: list[list[Keyed]], size: int) -> tuple[list[Keyed], list[list[Keyed]], bool]:
    """The rows taken, the groups left, and whether enough were found.

    Rows without passages are the easiest to hold out, so they get only their share.
    """
    grounded = [any(row.passages for row in group) for group in groups]
    total = sum(map(len, groups)) or 1
    share = round(size * sum(len(group) for group, has in zip(groups, grounded, strict=True) if has) / total)
    taken: list[Keyed] = []
    left = dict(enumerate(groups))

    def fill(kind: bool, wanted: int) -> int:
        for number, group in list(left.items()):
            if grounded[number] == kind and len(taken) < wanted and len(taken) + len(group) <= _MOST_OVER * size:
                taken.extend(left.pop(number))
        return len(taken)

    has_its_share = 2 * fill(True, share) >= share
    fill(False, size)
    return taken, list(left.values()), 2 * fill(True, size) >= size and has_its_share
