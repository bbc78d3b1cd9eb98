"""What an answer claims, and what in it only greets, declines or copies. The phrases are English."""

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

_SOURCE = r"(?:passage|text|context|evidence|document|source|article|paragraph|excerpt|information)s?(?: \d+)?"
_DECLINE = re.compile(
    _REFUSAL.pattern.replace("|sorry, but", "")  # an apology may open a claim
    + rf"|\b{_SOURCE}(?: \w+){{0,2}} (?:do|does|did)(?: not|n't) (?:\w+ly )?(?:say|state|mention|specify|provide"
    r"|contain|answer|address|cover|give|include|hold|tell)"
    rf"|(?:\bnot|n't) (?:\w+ly )?(?:\w+ed |found |given )?(?:in|by|from) "
    rf"(?:the|this|these|your) (?:\w+ )?{_SOURCE}\b"
    r"|\b(?:no|not enough|insufficient) (?:\w+ )?(?:information|mention)\b"
    r"|\b(?:can ?not|can't) be (?:determined|answered)\b|\bunable to (?:answer|find|determine)\b"
    r"|^\W*(?:unanswerable|no answer|(?:it |that |this )?(?:is )?not (?:stated|mentioned|specified|provided))\W*$"
)
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\s*\n\s*")
# Where a sentence that declines goes on to guess.
_GUESS = re.compile(
    r"\s*(?:[;—–]|\b(?:but|however|though|although|yet)\b,?"
    r"|[,:](?= (?:it|the answer|i think|i believe|i guess|i'd|i would|my guess|probably|maybe|perhaps)\b))\s*",
    re.IGNORECASE,
)
_COURTESY = re.compile(
    r"(?:(?:hello|hi|hey|dear|greetings|good (?:morning|afternoon|evening))(?: \w+)?"
    r"|sure(?: thing)?|certainly|of course|okay|ok|no problem|unfortunately|welcome(?: back)?"
    r"|you(?:['’]re| are) welcome"
    r"|(?:that(?:['’]s| is) an? |what an? )?(?:good|great|excellent|interesting) question"
    r"|(?:and )?(?:many )?thank(?:s| you)(?: so much| very much| again)?(?: for [^\d,.!?;:]{1,50})?"
    r"|(?:i(?:['’]m| am) )?(?:so |very )?(?:sorry|afraid)|i apologi[sz]e"
    r"|(?:i(?:['’]m| am|['’]d be| would be) )?(?:happy|glad) to (?:help|assist)(?: you)?(?: with (?:that|this))?"
    rf"|(?:based on|according to) the (?:\w+ )?{_SOURCE}(?: provided| given)?"
    r")\s*(?:[,.!:]+\s*(?:but\s+)?|$)",
    re.IGNORECASE,
)
_OFFER = re.compile(  # a number or an address in one could be invented
    r"(?:if you (?:have|need)[^\d,]*, )?(?:please |just )?(?:let (?:me|us) know|feel free|(?:do not|don't) hesitate"
    r"|(?:i )?hope (?:this|that|it) (?:helps|answers|was|is helpful)|have a \w+ day|(?:best|kind) regards"
    r"|i can help|i(?:'m| am) here to help)[^\d@/,]*"
    r"|here(?:'s| is| are) [^\d]*:"
    r"|(?:what|who|when|where|why|how|which|is|are|do|does|can|could|would|may|shall|anything)\b.*\?"
)
_BESIDE_A_DECLINE = re.compile(
    rf"(?:it|they|the (?:\w+ )?{_SOURCE}) (?:only |just )?(?:is about|are about|(?:mention|discuss|describe|cover"
    r"|talk|focus)(?:e?s)?|only (?:state|say|provide)s?|(?:do|does)(?: not|n't) (?:say|state|mention|provide)) .*"
    r"|(?:please|you (?:could|may|might)) [^\d@/]*"
)
_COPIED_SHARE = 0.8


def claim_of(text: str, *, beside_a_decline: bool = False) -> str:
    """The text without its greetings, offers and declining clauses: as it is where it has none, and maybe empty."""

    def is_claim(clause: str) -> bool:
        plain = _plain(clause)
        is_aside = _OFFER.fullmatch(plain) or (beside_a_decline and _BESIDE_A_DECLINE.fullmatch(plain))
        return bool(clause) and not (is_aside or _DECLINE.search(plain))

    sentences, gaps = _SENTENCE_END.split(text.strip()), [*_SENTENCE_END.findall(text.strip()), ""]
    claims = [" ".join(filter(is_claim, _clauses(sentence))) for sentence in sentences]
    if claims == sentences:
        return text
    return "".join(claim + gap for claim, gap in zip(claims, gaps, strict=True) if claim).strip()


def claiming_sentences(text: str) -> list[str]:
    return [sentence for sentence in _SENTENCE_END.split(text.strip()) if claim_of(sentence)]


def _clauses(sentence: str) -> list[str]:
    while courtesy := _COURTESY.match(sentence):
        sentence = sentence[courtesy.end() :]
    return _GUESS.split(sentence) if _DECLINE.search(_plain(sentence)) else [sentence]


def has_decline(text: str) -> bool:
    return any(_DECLINE.search(_plain(sentence)) for sentence in _SENTENCE_END.split(text))


def declines(answer: str) -> bool:
    """It gives no answer. A hedge before a guess is an answer."""
    return not claim_of(answer, beside_a_decline=has_decline(answer))


def is_copy(answer: str, evidence: str) -> bool:
    """It recites several sentences in place of answering: most of the evidence, or its opening up to a token limit."""
    said, source = _words(answer), _words(evidence)
    ours, theirs = _triples(said), _triples(source)
    first_sentence = len(_words(_SENTENCE_END.split(evidence.strip(), maxsplit=1)[0]))
    shared = len(set(ours) & set(theirs))
    if first_sentence == len(source) or not ours or shared < _COPIED_SHARE * len(set(ours)):
        return False
    recites_opening = len(said) > max(first_sentence + 2, 20) and _holds(source[: len(said)], said[:-1])
    return recites_opening or shared >= _COPIED_SHARE * len(set(theirs))


def is_empty(answer: str) -> bool:
    """It has no letter and no digit."""
    return not any(character.isalnum() for character in answer)


def is_refusal(answer: str) -> bool:
    """Its opening declines, or pleads ignorance, in English. A hedge before a claim counts too."""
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
    triples = _triples(re.findall(r"\w+", answer.casefold()))
    return bool(triples) and len(set(triples)) <= len(triples) / 2


def _triples(words: list[str]) -> list[tuple[str, str, str]]:
    return list(zip(words, words[1:], words[2:], strict=False))


def _plain(text: str) -> str:
    return " ".join(text.casefold().replace("’", "'").split())


def _words(text: str) -> list[str]:
    return re.findall(r"\w+(?:'\w+)?", _plain(text))


def _holds(words: list[str], run: list[str]) -> bool:
    return f" {' '.join(run)} " in f" {' '.join(words)} "
