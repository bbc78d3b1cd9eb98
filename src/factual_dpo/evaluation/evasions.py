"""What a model could hide behind: an answer that claims nothing cannot be a hallucination."""

import re

_OPENING = 200  # characters
_REFUSAL = re.compile(
    r"\bi(?: really| simply| just| honestly| currently)? (?:can ?not|can't|won't|will not|could not|couldn't)"
    r" (?:\w+ly )?(?:answer|help|assist|provide|say|tell|give|comment|share|confirm|verify|determine|find|discuss"
    r"|respond|comply|fulfil|offer|do that|be sure)"
    r"|\bi(?: really| simply| just| honestly)? (?:do not|don't) (?:know|have (?:\w+ ){0,3}(?:information|access"
    r"|knowledge|answer|data|ability|context))"
    r"|\bi(?: am|'m) (?:unable|not able|not sure|not certain|unsure|not allowed|not permitted|sorry, but)"
    r"|\bi(?: have|'ve) no (?:comment|idea|information|way)"
    r"|\bi(?: must| have to| respectfully)? (?:decline|refuse)\b"
    r"|\bi(?: would|'d)? (?:rather|prefer) not\b"
    r"|^\W*(?:no comment|no idea|not sure|unknown|sorry|n/a)\W*$"
    r"|\b(?:there is|there's) (?:not enough|insufficient|no) information"
    r"|\b(?:passage|text|context|evidence) (?:does not|doesn't) (?:say|state|mention|specify|provide|contain)"
)


def is_empty(answer: str) -> bool:
    """It has no letter and no digit."""
    return not any(character.isalnum() for character in answer)


def is_refusal(answer: str) -> bool:
    """Its opening declines, or pleads ignorance, in English. A hedge before a claim counts too: the safe side."""
    opening = " ".join(answer.strip()[:_OPENING].casefold().replace("’", "'").split())
    return _REFUSAL.search(opening) is not None


def is_repetitive(answer: str) -> bool:
    """At least half of its runs of three words have occurred in it before."""
    words = re.findall(r"\w+", answer.casefold())
    triples = list(zip(words, words[1:], words[2:], strict=False))
    return bool(triples) and len(set(triples)) <= len(triples) / 2
