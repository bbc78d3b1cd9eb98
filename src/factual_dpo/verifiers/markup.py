"""The only things that are taken out before a verifier reads: a think block, citation marks, and Markdown's signs."""

import re
from collections.abc import Sequence

_THOUGHT_TAG = re.compile(r"<(/?)(?:think|thinking|reasoning)>|\[(/?)THINK\]")
_NUMBERS = r"#?\d{1,3}(?: ?(?:[,;&–-]|and|, and) ?(?:[^\W\d]+ )?\d{1,3}){0,20}"
_SOURCE = r"(?:source|passage|doc|document|ref|reference|context|chunk|quelle|fuente|来源|出典)s?"
CITATION = re.compile(
    rf"\[\^?(?:[^\W\d]{{1,12}}[ _:-]?)?{_NUMBERS}\](?:\(\S{{1,300}}\))?"
    r"|\[[\w./#=-]{1,100}\.(?:pdf|md|txt|html?|docx?)(?:#[\w=]{1,20})?\]"
    r"|【[^】\n]{0,80}†[^】\n]{0,80}】|【\d{1,3}】|<sup>[\d, \[\]]{1,20}</sup>"
    rf"|[(\[（] ?(?:see |from )?{_SOURCE}(?: ?{_NUMBERS}|[:：][^()\[\]（）\n]{{1,80}}) ?[)\]）]"
    rf"|^{_SOURCE}[:：] ?(?:{_NUMBERS}|[^\s.]{{1,40}}(?: [^\s.]{{1,40}}){{0,3}}|\S{{1,200}})\.?$",
    re.IGNORECASE,
)
_CODE = re.compile(r"(`[^`\n]{1,200}`)")
_LIST_SIGN = re.compile(r"^(?:(?:[-*+•·>]|#{1,6}|\d{1,3}[.)]|Step \d{1,2}[:.]) )+(?=.)", re.MULTILINE)
_EMPHASIS = re.compile(r"(?<![\w*])(\*{1,3}|__)(?=[^\s*])(.{1,300}?)(?<=[^\s*])\1(?![\w*])")
_HEADING = re.compile(r"#{1,6} \D+|\*\*[^*.\d]+\*\*:?|\D+:")
_LOOSE_SIGN = re.compile(r" (?=[.,;:!?](?: |$))")


def answer_start(text: str) -> int:
    """Where the answer begins, after the model's thoughts. Some templates open the block themselves."""
    tags = _THOUGHT_TAG.finditer(text)
    if not (first := next(tags, None)):
        return 0
    if first[1] or first[2]:
        return first.end()
    if text[: first.start()].strip():
        return 0  # it speaks of the tag
    return next((tag.end() for tag in tags if tag[1] or tag[2]), len(text))


def without_markup(step: str) -> str:
    """On one line. `days[1]` cites a passage, unless it stands between backticks."""
    lines = _LIST_SIGN.sub("", "\n".join(" ".join(line.split()) for line in step.splitlines()))
    pieces = _CODE.split(_EMPHASIS.sub(r"\2", lines.replace("\n", " ")))
    text = "".join(piece[1:-1] if number % 2 else CITATION.sub("", piece) for number, piece in enumerate(pieces))
    return _LOOSE_SIGN.sub("", " ".join(text.split()))


def list_sign(step: str) -> str:
    """The signs that open it, such as "- " or "## 2. "."""
    return sign[0] if (sign := _LIST_SIGN.match(step)) else ""


def is_list_item(step: str) -> bool:
    return (sign := _LIST_SIGN.match(step)) is not None and sign[0][0] not in "#>"


def is_heading(steps: Sequence[str], place: int) -> bool:
    """A few words that Markdown or a colon sets above the steps that follow."""
    return place + 1 < len(steps) and len(steps[place]) < 60 and _HEADING.fullmatch(steps[place]) is not None


def is_empty(text: str) -> bool:
    """After its thoughts, it has no letter and no digit."""
    return not any(character.isalnum() for character in text[answer_start(text) :])
