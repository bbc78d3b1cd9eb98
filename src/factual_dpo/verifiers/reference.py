"""The whole answer against a gold one. No match can be won by copying a passage that holds the gold answer."""

import functools
import re
import threading
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any, ClassVar

from factual_dpo.errors import require_extra
from factual_dpo.verifiers.interface import Answer, ScoredAnswer, Verifier
from factual_dpo.verifiers.settings import VerifierSettings

# A number keeps its sign and its point: -5 is not 5, and 1.5 does not contain 5.
_WORD = re.compile(r"(?:(?<!\w)-)?\d+(?:\.\d+)?(?!\w)|[^\W_]+")
_THOUSANDS_COMMA = re.compile(r"(?<=\d),(?=\d{3}\b)")
_HYPHENATED_UNIT = re.compile(r"(?<=\d-)[a-z]+")
_ARTICLES = {"a", "an", "the"}
_LINKING_WORDS = {*_ARTICLES, "of", "in", "on", "at", "to", "by", "for", "and", "or", "is", "was", "are", "were", "s"}
_NAME_OR_NUMBER = re.compile(r"(?<=[\w,] )[A-Z]\w+|\d+(?:[.,]\d+)*|\b(?:not|never)\b")
_MATH_SECONDS = 5


class ReferenceVerifier(Verifier):
    takes: ClassVar = {"match", "max_extra_words"}
    needs, uses_gold, answer_tokens = "answer", True, 48

    @classmethod
    def is_worked_solution(cls, settings: VerifierSettings, response: str) -> bool:
        return settings.match == "math" or "\\boxed" in response

    def score(self, answers: Sequence[Answer]) -> list[ScoredAnswer]:
        return [
            ScoredAnswer(answer.steps, [max(self._match(answer.response, gold) for gold in answer.gold)])
            for answer in answers
        ]

    def _match(self, response: str, gold: str) -> float:
        match = self.settings.match
        if match == "math" or (match == "auto" and "\\boxed" in response):
            return float(matches_math(response, gold))
        wanted = _words(gold)
        if not wanted:  # a gold answer of signs alone, such as "%"
            return float(response.strip() == gold)
        said = _words(response)
        if content := [word for word in wanted if word not in _ARTICLES]:  # otherwise it is the option "A"
            wanted, said = content, [word for word in said if word not in _ARTICLES]
        elif match != "f1":
            match = "exact"  # nearly every sentence contains an article
        if match == "exact":
            return float(said == wanted)
        if match == "f1":
            return 2 * (Counter(said) & Counter(wanted)).total() / (len(said) + len(wanted))
        concise = len(said) - len(wanted) <= self.settings.max_extra_words
        return float(concise and f" {' '.join(wanted)} " in f" {' '.join(said)} ")


def _words(text: str) -> list[str]:
    """Without case, accents or punctuation."""
    letters = unicodedata.normalize("NFKD", text.casefold().replace("−", "-"))
    plain = "".join(letter for letter in letters if not unicodedata.combining(letter))
    return _WORD.findall(_THOUSANDS_COMMA.sub("", plain))


def match_to(right: str, answer: Answer, most_extra: int) -> float:
    """How well an answer gives the `right` one, from 0 to 1. It may repeat the question, as a whole sentence does."""
    asked, said = set(_words(answer.question)), _words(answer.response)
    whole = set(_words(right))
    wanted = whole - _LINKING_WORDS - asked or whole - _LINKING_WORDS
    if not wanted:  # a sign, or the option "A"
        return float(answer.response.strip(" .") == right.strip(" ."))
    missed = wanted.difference(said)
    # "A 24-month warranty" gives "24 months", and the other way round.
    missed -= {f"{unit}s" for unit in _HYPHENATED_UNIT.findall(answer.response.casefold())}
    missed -= {unit for unit in _HYPHENATED_UNIT.findall(right.casefold()) if f"{unit}s" in said}
    score = 0.0 if any(word[-1].isdigit() for word in missed) else (1 - len(missed) / len(wanted)) ** 2
    known = {*asked, *whole, *_words(answer.evidence)}
    if answer.evidence and not known.issuperset(_words(" ".join(_NAME_OR_NUMBER.findall(answer.response)))):
        score /= 4  # it adds a name, a number or a denial of its own
    extra = sum(word not in asked and word not in whole and word not in _LINKING_WORDS for word in said)
    return score if extra <= most_extra else score * most_extra / extra


def matches_math(response: str, gold: str) -> bool:
    """Only the last box counts: math-verify would merge two boxes into a set. Without one, only the last line."""
    require_extra("math_verify", "label")
    final = last_box(response)
    if final is None:
        final = response.strip().rpartition("\n")[2]
    return _equal(final, gold.strip())


def last_box(text: str) -> str | None:
    r"""The last `\boxed{...}` that is closed, with its braces."""
    end = len(text)
    while (start := text.rfind("\\boxed", 0, end)) >= 0:
        depth = 0
        for position in range(start, end):
            if text[position] in "{}" and text[position - 1] != "\\":
                depth += 1 if text[position] == "{" else -1
                if depth == 0:
                    return text[start : position + 1]
        end = start
    return None


@functools.lru_cache(maxsize=10_000)  # the answers to one question often agree
def _equal(final: str, gold: str) -> bool:
    from math_verify import verify

    # Outside math delimiters, `2\sqrt{2}` would be read as 2.
    expected = _parse(last_box(gold) or (gold if "$" in gold.replace("\\$", "") else f"${gold}$"))
    return bool(verify(expected, _parse(final), timeout_seconds=_timeout()))


@functools.lru_cache(maxsize=10_000)
def _parse(text: str) -> Any:
    from math_verify import parse

    return parse(text, parsing_timeout=_timeout())


def _timeout() -> int | None:
    """Its time limit is a signal, which only the main thread can take."""
    return _MATH_SECONDS if threading.current_thread() is threading.main_thread() else None
