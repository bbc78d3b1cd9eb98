"""Does a response give the right answer? Words decide where they are certain, and otherwise an NLI model does."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

from factual_dpo.models.ref import ModelRef
from factual_dpo.verifiers.entailment import ENGLISH_NLI, MULTILINGUAL_NLI, Entailer, Entailment, Pair
from factual_dpo.verifiers.interface import Answer, ScoredAnswer
from factual_dpo.verifiers.markup import without_markup
from factual_dpo.verifiers.settings import VerifierSettings
from factual_dpo.verifiers.sorter import SORTER_MODEL, Said, Sentence
from factual_dpo.verifiers.steps import split_steps
from factual_dpo.verifiers.terms import certainly_gives, find, is_latin, length, specifics, terms, yes_or_no

Case = tuple[Answer, str, str]  # an answer, what it claims, and the right answer

MATCHING_MODELS = (SORTER_MODEL, ENGLISH_NLI, MULTILINGUAL_NLI)
NOT_THE_GOLD = "It does not give the gold answer."
_QUESTION_CHARACTERS = 300  # of a longer prompt, its end
_SENTENCE_WORDS = 4
_COPIED_SHARE = 0.8
_loaded: WeakValueDictionary[ModelRef, Entailer] = WeakValueDictionary()


def shared_entailer(model: ModelRef, batch_size: int) -> Entailer:
    """Loaded once, for as long as anyone holds it."""
    entailer = _loaded[model] = _loaded.get(model) or Entailer(model, batch_size)
    return entailer


class Matcher:
    """`Matcher(settings).gives([(answer, "Two weeks.", "14 days")])` is the probability for each case."""

    def __init__(self, settings: VerifierSettings, device: str | None = None) -> None:
        self._settings, self._device = settings, device
        self._entailers: dict[str, Entailer] = {}

    def gives(self, cases: Sequence[Case]) -> list[float]:
        by_words = [self._by_words(*case) for case in cases]
        by_meaning = iter(self._by_meaning([case for case, it in zip(cases, by_words, strict=True) if it is None]))
        return [next(by_meaning) if it is None else float(it) for it in by_words]

    def gives_any(self, cases: Sequence[tuple[Answer, str, Sequence[str]]]) -> list[float]:
        """Of several right answers, any one will do. The others are not read where one is certain."""
        rights = [
            [right for right in own if self._by_words(answer, claim, right)][:1] or own for answer, claim, own in cases
        ]
        each = [(answer, claim, right) for (answer, claim, _), own in zip(cases, rights, strict=True) for right in own]
        found = iter(self.gives(each))
        return [max((next(found) for _ in own), default=0.0) for own in rights]

    def entails(self, pairs: Sequence[Pair], names: Sequence[str] = ()) -> list[Entailment]:
        """By each pair's named model, or the one for its script. Of a long hypothesis, every part must follow."""
        names = names or [ENGLISH_NLI if all(map(is_latin, pair)) else MULTILINGUAL_NLI for pair in pairs]
        found: dict[Pair, Entailment] = {}
        for name in dict.fromkeys(names):
            if name not in self._entailers:
                model = self._settings.model_ref(self._device, name)
                self._entailers[name] = shared_entailer(model, self._settings.batch_size)
            entailer = self._entailers[name]
            own = [pair for pair, its in zip(pairs, names, strict=True) if its == name]
            parts = {pair: _fitting(pair[1], entailer) for pair in own}
            read = iter(entailer.read([(pair[0], part) for pair, its in parts.items() for part in its]))
            found |= {pair: min(next(read) for _ in its) for pair, its in parts.items()}
        return [found[pair] for pair in pairs]

    def _by_words(self, answer: Answer, claim: str, right: str) -> bool | None:
        found = certainly_gives(answer.question, claim, right)
        return False if found is None and recites(answer, claim, right, self._settings.max_extra_words) else found

    def _by_meaning(self, cases: Sequence[Case]) -> list[float]:
        pairs = [(in_context(answer, claim), in_context(answer, right)) for answer, claim, right in cases]
        forth = self.entails(pairs)
        # A gold answer that is a sentence often says more than was asked, so a right response may only follow from it.
        shorter = [at for at, case in enumerate(cases) if forth[at].entails < 0.5 and _may_say_less(*case)]
        likely = [at for at in range(len(cases)) if forth[at].entails >= 0.5]
        back = dict(zip(likely + shorter, self.entails([pairs[at][::-1] for at in likely + shorter]), strict=True))
        shorter = [at for at in shorter if back[at].entails >= 0.5]
        restated = self.entails([(short_question(cases[at][0]), cases[at][1]) for at in shorter])

        chances = [each.entails for each in forth]
        for at in likely:  # the model takes "5 or 6" for 5, but not 5 for "5 or 6"
            agrees = back[at].entails if _offers_another(*cases[at][1:]) else 1 - back[at].contradicts
            chances[at] = min(chances[at], agrees)
        for at, from_the_question in zip(shorter, restated, strict=True):
            chances[at] = min(back[at].entails, 1 - from_the_question.entails)
        return chances


def claiming(said: Said, rights: Sequence[str]) -> Said:
    """A sentence that is certainly a right answer claims it, though it looks like a greeting, a decline or markup."""

    def settled(step: str, sentence: Sentence) -> Sentence:
        plain = without_markup(step)
        for text in dict.fromkeys((plain, step)):
            if any(certainly_gives(said.answer.question, text, right) for right in rights):
                return replace(sentence, text=text, claims=1.0)
        words = terms(plain)
        rivals = (right for right in rights if words and len(words) == len(terms(right)))
        if any(certainly_gives(said.answer.question, plain, right) is False for right in rivals):  # O- for O+
            return replace(sentence, text=plain, claims=1.0)
        # The "Yes" of "Yes, there is no limit" is no courtesy where the answer is yes or no.
        return replace(sentence, text=plain) if any(map(yes_or_no, rights)) else sentence

    return replace(said, sentences=list(map(settled, said.answer.steps, said.sentences))) if rights else said


def matched(said: Said, gives: float, why: str, checked: Sequence[tuple[float, str]] = (), **more: Any) -> ScoredAnswer:
    """From P(it gives the right answer), and where they were `checked`, each claim's own support and reason.

    A wrong answer is laid to its least supported claims.
    """
    own = list(checked) or [(1.0, why)] * len(said.claims)
    worst = min(own, default=(0.0,))[0]
    places = [place for place, (support, _) in enumerate(own) if support == worst]
    for place in places if gives < 0.5 else places[:1]:
        own[place] = min(own[place], (gives, why))
    completeness = float(gives >= 0.5 and bool(own))
    return said.scored(
        [support for support, _ in own], [reason for _, reason in own], completeness=completeness, **more
    )


def recites(answer: Answer, claim: str, right: str, most_extra: int) -> bool:
    """It copies several sentences, much of them beside the question. Else copying would always win."""
    said, wanted, asked = terms(claim), terms(right), terms(answer.question)
    if length(said) <= most_extra:
        return False
    holds_passages = not answer.passages and find(wanted, asked) is not None  # they have no column of their own
    known = {*wanted, *(() if holds_passages else asked)}
    if length(term for term in said if term not in known) <= most_extra or len(split_steps(claim, "sentences")) < 2:
        return False
    source = terms(" ".join([*answer.sources, answer.question]))
    ours, theirs = (set(zip(words, words[1:], words[2:], strict=False)) for words in (said, source))
    return len(ours & theirs) >= _COPIED_SHARE * len(ours)


def in_context(answer: Answer, text: str) -> str:
    """A bare name or number is nothing to entail, until it stands beside its question."""
    return f"Question: {short_question(answer)} Answer: {text}"


def short_question(answer: Answer) -> str:
    question = answer.question
    return question if len(question) <= _QUESTION_CHARACTERS else question[-_QUESTION_CHARACTERS:].rpartition("\n")[2]


def _may_say_less(answer: Answer, claim: str, right: str) -> bool:
    """The right answer is a sentence and no list, and the claim has one of its new names or numbers, if it has any."""
    if max(length(terms(part)) for part in re.split(r"[,;，、；]| and ", right)) < _SENTENCE_WORDS:
        return False
    new = specifics(right).difference(terms(short_question(answer)))
    return not new or not new.isdisjoint(terms(claim))


def _offers_another(claim: str, right: str) -> bool:
    said, wanted = terms(claim), terms(right)
    return any(find(run, said) is not None for run in ([*wanted, "or"], ["or", *wanted]))


def _fitting(hypothesis: str, entailer: Entailer) -> list[str]:
    if entailer.fits(hypothesis):
        return [hypothesis]
    middle = len(hypothesis) // 2
    ends = (hypothesis.find(end, middle, middle + middle // 2) for end in (". ", "。", " "))
    cut = next((end + 1 for end in ends if end >= 0), middle)
    return [*_fitting(hypothesis[:cut], entailer), *_fitting(hypothesis[cut:], entailer)]
