"""Where an answer's clauses end: the unit of a false claim, and the places at which an answer can be cut off."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from factual_dpo.verifiers.markup import answer_start
from factual_dpo.verifiers.steps import split_steps, words_of

# Signs end a clause in any language. Only in English do we know the words that do.
_CLAUSE_END = re.compile(r"[,;] | ?[—–] | ?—|[，；]| (?=(?:and|but|which|while|where|because) )")
# Any other may only part two adjectives, as in "fresh and cheap food".
_SURE_END = re.compile(r"(?!, | and )|, (?:and|but|or|so|which|wh[eo]\w*|while|with|known|\w+ing|\w+ated) ")
_LAST_WORD = re.compile(r"(\w+)\W*?(?:[.!?](?!\w)|$)", re.MULTILINE)
# After these, the main clause is still to come: "The Mill, a pub, is ..." and "Located in Leeds, it is ...".
_APPOSITION = re.compile(r"(?:\S+ ){0,2}\S+, (?:an?|the|which) |(?:\S+ ){0,3}\S+, (?:\w+ed|\w+ing|known) ")
_OPENING_PHRASE = re.compile(r"\W*(?:\w+(?:ed|ing)|Known|In|On|At|Near|With|For|As|If|When|While|Although|Despite) ")
_UNFINISHED = re.compile(r"\b(?:an? [\w-]+|(?:both|between)(?: \S+){1,3})$|\([^)]*$|:$|\ban? [\w-]+, [\w-]+$")
_LEAST_WORDS = 3
_IDEOGRAPH = re.compile("[\u3040-\u30ff\u3400-\u9fff]")


def count_clauses(text: str, spans: Sequence[Sequence[int]]) -> int:
    """Spans that lie in one clause count as one."""
    ends = [end for _, end in split_steps(text, "sentences")] + [it.start() for it in _CLAUSE_END.finditer(text)]
    gaps = ((before[1] - 1, after[0]) for before, after in pairwise(sorted(spans, key=tuple)))
    return bool(spans) + sum(any(start <= end <= stop for end in ends) for start, stop in gaps)


def openings(text: str, evidence: str) -> Iterator[tuple[int, str]]:
    """Each start of the text that can stand alone, the shortest first: where it ends, and the start as a whole text.

    A doubtful clause must end in a number, or in a word that ends a sentence of the evidence too.
    """
    first, last_words = answer_start(text), set(_LAST_WORD.findall(evidence.casefold()))
    for start, end in split_steps(text[first:], "sentences"):
        sentence, start = text[first + start : first + end], first + start
        pending = 2 if _APPOSITION.match(sentence) else 1 if _OPENING_PHRASE.match(sentence) else 0
        for found in _CLAUSE_END.finditer(sentence):
            words = words_of(kept := sentence[: found.start()])
            if kept.count(",") < pending or len(words) < _LEAST_WORDS:
                continue
            is_end = _SURE_END.match(sentence, found.start()) or words[-1] in last_words or words[-1].isdigit()
            if is_end and not _UNFINISHED.search(kept) and _is_closed(opening := text[:start] + kept):
                yield len(opening), opening + ("。" if _IDEOGRAPH.search(kept[-3:]) else ".")
        if not sentence.rstrip("*_").endswith((":", "：")) and _is_closed(opening := text[: first + end]):
            yield len(opening), opening


def _is_closed(text: str) -> bool:
    """No quotation, bold text, code or JSON is left open."""
    is_paired = all(text.count(left) == text.count(right) for left, right in ("{}", "[]", "“”", "「」"))
    return is_paired and not any(text.count(sign) % 2 for sign in ('"', "**", "`"))
