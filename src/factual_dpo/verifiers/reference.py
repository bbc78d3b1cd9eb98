"""The whole answer against a gold one. No match can be won by copying a passage that holds the gold answer."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

from factual_dpo.verifiers.interface import Answer, ScoredAnswer
from factual_dpo.verifiers.settings import VerifierSettings

# A number keeps its sign and its point: -5 is not 5, and 1.5 does not contain 5.
_WORD = re.compile(r"(?:(?<!\w)-)?\d+(?:\.\d+)?(?!\w)|[^\W_]+")
_THOUSANDS_COMMA = re.compile(r"(?<=\d),(?=\d{3}\b)")
_ARTICLES = {"a", "an", "the"}


class ReferenceVerifier:
    def __init__(self, settings: VerifierSettings) -> None:
        self.settings = settings

    def score(self, answers: Sequence[Answer]) -> list[ScoredAnswer]:
        return [
            ScoredAnswer(answer.steps, [max(self._match(answer.response, gold) for gold in answer.gold)])
            for answer in answers
        ]

    def _match(self, response: str, gold: str) -> float:
        match = self.settings.match
        if match == "math" or (match == "auto" and "\\boxed" in response):
            from factual_dpo.verifiers.answers import matches_math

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
