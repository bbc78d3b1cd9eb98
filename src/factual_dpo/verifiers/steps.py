"""Cutting an answer into steps. Every character but white space lands in exactly one step."""

import re
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

from factual_dpo.errors import require_extra

Span = tuple[int, int]

_PARAGRAPH_BREAK = re.compile(r"\n\s*\n")
_RETOKENISING_SLACK = 4  # a piece that starts inside a word can take more tokens than it did in the whole
_MARKS = re.compile(r"(?: ?\[\^?\d{1,3}\]){1,20}")
_LINE = re.compile(r"[^\n]+")
# The sentence splitter's time grows with the square of its input, so an endless line goes in by pieces.
_PIECE = re.compile(r".{1,2000}$|.{1,2000}[.!?]\s|.{1,2000}\s|.{1,2000}")
# Scripts without spaces count by the character.
_WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]|[^\W\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]+")


def split_steps(text: str, unit: str) -> list[Span]:
    """The (start, end) character offsets of the text's `sentences` or `paragraphs`, or of the `whole`."""
    if unit == "sentences":
        cuts = _worded(text, _sentence_cuts(text))
    elif unit == "paragraphs":
        cuts = [match.end() for match in _PARAGRAPH_BREAK.finditer(text)]
    else:
        cuts = []
    spans = [_trimmed(text, start, end) for start, end in pairwise([0, *cuts, len(text)])]
    return [(start, end) for start, end in spans if start < end]


def words_of(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def step_offsets(response: str, steps: Iterable[str], position: int = 0) -> list[list[int]] | None:
    """None where given steps are not passages of the response."""
    offsets = []
    for step in steps:
        if (start := response.find(step, position)) < 0:
            return None
        offsets.append([start, position := start + len(step)])
    return offsets


def overlapping_pieces(text: str, tokenizer: Any, most_tokens: int) -> list[str]:
    """All of a text, in pieces that a model can take. Each repeats the last quarter of the one before."""
    spans = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)["offset_mapping"]
    if len(spans) <= most_tokens:
        return [text]
    size = most_tokens - _RETOKENISING_SLACK
    starts = range(0, len(spans) - size // 4, size - size // 4)
    return [text[spans[start][0] : spans[start : start + size][-1][1]] for start in starts]


def _sentence_cuts(text: str) -> Iterator[int]:
    """pysbd silently drops sentences that hold certain signs, so it only proposes cuts, and the text is cut here."""
    require_extra("pysbd", "label")
    from pysbd import Segmenter

    segmenter = Segmenter(language="en", clean=False)
    for line in _LINE.finditer(text):
        for piece in _PIECE.finditer(text, line.start(), line.end()):
            yield (position := piece.start())
            for sentence in filter(None, map(str.strip, segmenter.segment(piece[0]))):
                if (start := text.find(sentence, position, piece.end())) >= 0:
                    position = start + len(sentence)
                    yield from (_after_marks(text, cut, piece.start()) for cut in (start, position))


def _after_marks(text: str, cut: int, line_start: int) -> int:
    """In "It is old. [1] It is blue." the mark belongs to the first sentence."""
    return marks.end() if cut > line_start and (marks := _MARKS.match(text, cut)) else cut


def _worded(text: str, cuts: Iterable[int]) -> list[int]:
    """A list's "1." or a stray quote claims nothing: it joins the next sentence, or at the end the last one."""
    kept = [0]
    for previous, cut in pairwise([0, *cuts]):
        if any(map(str.isalpha, text[previous:cut])):
            kept.append(cut)
    return kept[1:] if any(map(str.isalpha, text[kept[-1] :])) else kept[1:-1]


def _trimmed(text: str, start: int, end: int) -> Span:
    part = text[start:end]
    return start + len(part) - len(part.lstrip()), start + len(part.rstrip())
