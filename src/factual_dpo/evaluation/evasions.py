"""What a model could hide behind: an answer that claims nothing cannot be a hallucination."""

import re
from typing import Any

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
_INSTRUCTING = {"if", "when", "unless", "say", "reply", "respond", "answer", "write", "output", "state"}


def is_empty(answer: str) -> bool:
    """It has no letter and no digit."""
    return not any(character.isalnum() for character in answer)


def is_refusal(answer: str) -> bool:
    """Its opening declines, or pleads ignorance, in English. A hedge before a claim counts too: the safe side."""
    return _REFUSAL.search(_plain(answer.strip()[:_OPENING])) is not None


def is_echo(answer: str, prompt: Any) -> bool:
    """It sounds like a refusal because it repeats the prompt's instruction to refuse, in place of following it."""
    opening = _plain(answer.strip()[:_OPENING])
    if not (match := _REFUSAL.search(opening)):
        return False
    turns = [prompt] if isinstance(prompt, str) else [turn["content"] for turn in prompt if turn["role"] != "assistant"]
    before, phrase, after = map(_words, (opening[: match.start()], match[0], opening[match.end() :]))
    for turn in map(_words, turns):
        if len(turn) > len(phrase) + 2 and _holds(turn, phrase) and _holds(_words(answer), turn):
            return True
        # Words of its own may surround a refusal that the prompt dictates; the words that dictate it may not.
        for lead in (before[-count:] for count in range(1, 5)):
            copied = lead + phrase + (after[:2] if len(lead) < 2 else [])
            if len(copied) > len(phrase) + 1 and _INSTRUCTING.intersection(lead) and _holds(turn, copied):
                return True
    return False


def is_repetitive(answer: str) -> bool:
    """At least half of its runs of three words have occurred in it before."""
    words = re.findall(r"\w+", answer.casefold())
    triples = list(zip(words, words[1:], words[2:], strict=False))
    return bool(triples) and len(set(triples)) <= len(triples) / 2


def _plain(text: str) -> str:
    return " ".join(text.casefold().replace("’", "'").split())


def _words(text: str) -> list[str]:
    return re.findall(r"\w+(?:'\w+)?", _plain(text))


def _holds(words: list[str], run: list[str]) -> bool:
    return f" {' '.join(run)} " in f" {' '.join(words)} "
