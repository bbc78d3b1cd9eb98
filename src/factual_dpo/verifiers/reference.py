"""What an answer claims, against a gold answer. No match can be won by copying a passage that holds the gold answer."""

import functools
import re
import threading
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any, ClassVar

from factual_dpo.errors import require_extra
from factual_dpo.verifiers.interface import Answer, ScoredAnswer, Verifier
from factual_dpo.verifiers.markup import answer_start
from factual_dpo.verifiers.matching import MATCHING_MODELS, NOT_THE_GOLD, Matcher, claiming, matched
from factual_dpo.verifiers.settings import VerifierSettings
from factual_dpo.verifiers.sorter import SORTER_MODEL, sort_answers
from factual_dpo.verifiers.terms import is_long, length, terms

# A number keeps its sign and its point: -5 is not 5, and 1.5 does not contain 5.
_WORD = re.compile(r"(?:(?<!\w)-)?\d+(?:\.\d+)?(?!\w)|[^\W_]+")
_THOUSANDS_COMMA = re.compile(r"(?<=\d),(?=\d{3}\b)")
_ARTICLES = {"a", "an", "the"}
_NO_GOLD = "Nothing supports it: the row has no answer to give."
_MATH_SECONDS = 5


class ReferenceVerifier(Verifier):
    takes: ClassVar = {"match", "max_extra_words"}
    needs, uses_gold, answer_tokens = "answer", True, 48

    @classmethod
    def helpers_for(cls, settings: VerifierSettings) -> tuple[str, ...]:
        return MATCHING_MODELS if settings.match == "auto" else (SORTER_MODEL,)

    @classmethod
    def unsuited_to(cls, settings: VerifierSettings, answers: Sequence[Answer]) -> str | None:
        golds = [
            min(each.gold, key=len) for each in answers if each.gold and "\\boxed" not in each.response + each.gold[0]
        ]
        if settings.match in ("auto", "exact", "contains") and sum(map(is_long, golds)) > len(golds) / 2:
            return "their gold answers are long, and it tells only whether one short answer is given. Use `judge`."
        unspaced = [gold for gold in golds if length(words := terms(gold)) < len(words)]
        if settings.match in ("contains", "f1") and len(unspaced) > len(golds) / 10:
            return f"`{settings.match}` compares words, and their script has no spaces. Use `--match auto`."
        return None

    def __init__(self, settings: VerifierSettings, device: str | None = None) -> None:
        super().__init__(settings, device)
        self._matcher = Matcher(settings, device)

    def score(self, answers: Sequence[Answer]) -> list[ScoredAnswer]:
        worked = list(map(self._as_mathematics, answers))
        others = [answer for answer, scored in zip(answers, worked, strict=True) if not scored]
        said = [claiming(each, each.answer.gold) for each in sort_answers(others, self.device)]
        cases = [(each.answer, each.text, each.answer.gold if each.claims else []) for each in said]
        if self.settings.match == "auto":
            gives = self._matcher.gives_any(cases)
        else:
            gives = [max((self._match(text, gold) for gold in golds), default=0.0) for _, text, golds in cases]
        rest = map(matched, said, gives, (NOT_THE_GOLD if each.gold else _NO_GOLD for each in others))
        return [scored or next(rest) for scored in worked]

    def _as_mathematics(self, answer: Answer) -> ScoredAnswer | None:
        """A solution is one step. Under `math`, a wrong answer without a box may still be a decline."""
        match, text = self.settings.match, answer.response[answer_start(answer.response) :].strip()
        if match == "math" or (match == "auto" and _is_worked(answer)):
            is_right = any(matches_math(text, gold) for gold in answer.gold)
            if is_right or _is_worked(answer):
                return ScoredAnswer([text], [float(is_right)], reasons=[NOT_THE_GOLD], completeness=float(is_right))
        return None

    def _match(self, response: str, gold: str) -> float:
        if (match := self.settings.match) == "math":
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


def _is_worked(answer: Answer) -> bool:
    return "\\boxed" in answer.response[answer_start(answer.response) :]


def _words(text: str) -> list[str]:
    """Without case, accents or punctuation."""
    letters = unicodedata.normalize("NFKD", text.casefold().replace("−", "-"))
    plain = "".join(letter for letter in letters if not unicodedata.combining(letter))
    return _WORD.findall(_THOUSANDS_COMMA.sub("", plain))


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
