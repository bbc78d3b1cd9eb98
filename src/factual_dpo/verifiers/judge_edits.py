"""Putting a judge's replacements into an answer. The rest stays as it is, but for what a dropped step leaves behind."""

import re
from collections.abc import Mapping, Sequence

from factual_dpo.verifiers.markup import answer_start, is_empty, is_list_item, list_sign
from factual_dpo.verifiers.steps import split_steps, step_offsets

_DROPPED = "\ud800"  # half of a character, which no text holds
_BREAK = re.compile(r"(\r?\n(?:[^\S\n]*\n)*)")
_NUMBERED = re.compile(r"(\s*(?:#{1,6} )?(?:\*\*)?(?:Step )?)(\d{1,3})[.):](?!\d)")
_LEADS_IN = re.compile(r"^#{1,6} |^\*\*[^*.]+\*\*$|[:：]\**$")
_MOST_GROWTH, _FREE_CHARACTERS = 3, 200  # a longer replacement is the judge's own answer, and no correction


def edited(text: str, steps: Sequence[str], replacements: Mapping[int, str]) -> str | None:
    """An empty replacement drops its step. None if no answer comes of it."""
    thoughts = answer_start(text)
    if not (spans := step_offsets(text, map(str.strip, steps), thoughts)):
        return None
    for number in sorted(replacements, reverse=True):
        start, end = spans[number]
        old, new = text[start:end], replacements[number].strip()
        if len(new) > _MOST_GROWTH * len(old) + _FREE_CHARACTERS:
            return None
        new = new if "\n" in old else " ".join(filter(None, map(str.strip, new.splitlines())))
        if sign := list_sign(old):
            new = new.removeprefix(list_sign(new))
        if is_empty(new):
            opens_line = not text[thoughts:start].rpartition("\n")[2].strip()
            sign, new = sign if opens_line else "", _DROPPED
        text = text[:start] + sign + new + text[end:]
    start, end = max(thoughts, text.rfind("\n", 0, spans[0][0]) + 1), len(text.rstrip())
    text = text[:start] + _closed_up(text[start:end]) + text[end:]
    # A tag that ends thoughts would hide all before it from the verifier.
    return None if is_empty(text) or answer_start(text) != thoughts else text


def _closed_up(text: str) -> str:
    pieces = _BREAK.split(text)
    lines, breaks = pieces[::2], ["", *pieces[1::2]]
    gone, following = set[int](), None
    for number, line in reversed(list(enumerate(lines))):
        leads_in = number + 1 in gone and _LEADS_IN.search(line.strip())
        if leads_in and (following is None or _ends_its_part(following, line, lines[number + 1])):
            start = split_steps(line, "sentences")[-1][0]
            lines[number] = line = line[:start] + list_sign(line[start:]) + _DROPPED
        if line.lstrip().removeprefix(list_sign(line.lstrip())).replace(_DROPPED, "").strip():
            following = line
        else:
            gone.add(number)
    kept, gap = "", ""
    for number, line in enumerate(_renumbered(lines, gone)):
        gap = max(gap, breaks[number], key=lambda each: each.count("\n"))  # a paragraph still ends
        if number not in gone:
            kept, gap = kept + (gap if kept else "") + _without_dropped(line), ""
    return kept


def _ends_its_part(following: str, lead_in: str, dropped: str) -> bool:
    """Whether all that stood under a heading or a lead-in is gone, where this line now follows it."""
    if lead_in.startswith("#"):
        return 0 < _depth(following, "#") <= _depth(lead_in, "#")
    if is_list_item(lead_in.lstrip()):
        return _depth(following, " \t") <= _depth(lead_in, " \t") < _depth(dropped, " \t")
    return is_list_item(dropped.lstrip()) and not is_list_item(following.lstrip())


def _depth(line: str, signs: str) -> int:
    return len(line) - len(line.lstrip(signs))


def _renumbered(lines: Sequence[str], gone: set[int]) -> list[str]:
    """A list that skips a number is not one that the model would write."""
    found, counts = list(lines), dict[str, tuple[int, int]]()  # of each level: its last number, and the items lost
    for place, line in enumerate(lines):
        if item := _NUMBERED.match(line):
            number, (last, lost) = int(item[2]), counts.get(item[1], (0, 0))
            lost = lost if number == last + 1 else 0
            counts[item[1]] = number, lost + (place in gone)
            found[place] = f"{item[1]}{number - lost}{line[item.end(2) :]}" if lost else line
    return found


def _without_dropped(line: str) -> str:
    first, *others = line.split(_DROPPED)
    joined = first + "".join(map(str.lstrip, others))
    return joined.rstrip() + others[-1] if others and not others[-1].strip() else joined
