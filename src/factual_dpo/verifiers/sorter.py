"""What in an answer claims something, what declines, and what does neither. By a small model, in any language."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from factual_dpo.verifiers.encoder import ENCODER, encode
from factual_dpo.verifiers.interface import Answer, Kind, ScoredAnswer
from factual_dpo.verifiers.markup import answer_start, is_list_item, without_markup
from factual_dpo.verifiers.steps import split_steps

SORTER_MODEL = ENCODER
CLAIM_FROM = 0.35  # below a half: in doubt, a sentence is a claim
_SURELY_NONE = 0.05
_LONGEST_ASIDE = 400  # characters; the model was fitted on nothing longer, and reads only so far
_CLAUSE_END = re.compile(r"(?:[,;—–] |[，；])(?=.)")
_MARKDOWN_SIGNS = "-–—*_=|:.#`~ "


@dataclass(frozen=True)
class Sentence:
    text: str  # without markup, and without an opening or a closing clause that surely claims nothing
    claims: float  # the probability that it does
    otherwise: Kind

    @property
    def kind(self) -> Kind:
        return "claim" if self.claims >= CLAIM_FROM else self.otherwise


@dataclass(frozen=True)
class Said:
    answer: Answer
    sentences: list[Sentence]  # one for each step

    @property
    def kinds(self) -> list[Kind]:
        return [sentence.kind for sentence in self.sentences]

    @property
    def claims(self) -> list[str]:
        return [sentence.text for sentence in self.sentences if sentence.kind == "claim"]

    @property
    def text(self) -> str:
        return " ".join(self.claims)

    def scored(self, supports: Sequence[float], reasons: Sequence[str | None] = (), **more: Any) -> ScoredAnswer:
        """From a support, and perhaps a reason, for each claim. An answer without a claim declines."""
        more.setdefault("declined", not self.claims)
        support, reason = iter(supports), iter(reasons)
        return ScoredAnswer(
            self.answer.steps,
            [next(support) if kind == "claim" else 1.0 for kind in self.kinds],
            kinds=self.kinds,
            reasons=[next(reason, None) if kind == "claim" else None for kind in self.kinds],
            **more,
        )


def sort_answers(answers: Sequence[Answer], device: str | None = None) -> list[Said]:
    sentences = iter(sort_sentences([step for answer in answers for step in answer.steps], device))
    return [Said(answer, [next(sentences) for _ in answer.steps]) for answer in answers]


def declining(responses: Sequence[str]) -> list[bool]:
    """Whether each claims nothing."""
    said = [response[answer_start(response) :] for response in responses]
    steps = [[text[start:end] for start, end in split_steps(text, "sentences")] for text in said]
    sentences = iter(sort_sentences([step for own in steps for step in own]))
    return ["claim" not in [next(sentences).kind for _ in own] for own in steps]


def sort_sentences(steps: Sequence[str], device: str | None = None) -> list[Sentence]:
    """A claim loses a greeting or a hedge at either end, where the model is sure of both it and the rest."""
    texts = list(map(without_markup, steps))
    chances = _chances(texts, device)
    cores = {text: text for text in texts if chances[text]["claim"] >= _SURELY_NONE}
    for at_start in (True, True, False):
        cuts = {text: cut for text, core in cores.items() if (cut := _cut(core, at_start))}
        chances |= _chances([aside for aside, _ in cuts.values() if aside not in chances], device)
        rests = {text: rest for text, (aside, rest) in cuts.items() if chances[aside]["claim"] < _SURELY_NONE}
        chances |= _chances([rest for rest in rests.values() if rest not in chances], device)
        cores |= {text: rest for text, rest in rests.items() if chances[rest]["claim"] > 1 - _SURELY_NONE}

    sentences = []
    for step, text in zip(steps, texts, strict=True):
        own, core = chances[text], cores.get(text, text)
        # "A passport" says nothing until it stands in a list.
        is_item = is_list_item(step) and own["neither"] < 1 and not text.endswith((":", "?"))
        claims = max(own["claim"] + is_item * own["neither"], chances[core]["claim"])
        sentences.append(Sentence(core, claims, "decline" if own["decline"] > own["neither"] else "neither"))
    return sentences


def _chances(texts: Sequence[str], device: str | None) -> dict[str, Mapping[str, float]]:
    signs = {text for text in texts if not text.strip(_MARKDOWN_SIGNS)}  # a rule, or what a lone citation leaves
    encoded = encode([text for text in texts if len(text) <= _LONGEST_ASIDE and text not in signs], device)
    return {
        text: encoded[text].chances
        if text in encoded
        else {"claim": float(text not in signs), "decline": 0.0, "neither": float(text in signs)}
        for text in texts
    }


def _cut(text: str, at_start: bool) -> tuple[str, str] | None:
    """Its first or its last clause, and the rest."""
    if not (ends := list(_CLAUSE_END.finditer(text))):
        return None
    if at_start:
        return text[: ends[0].end()].strip(), text[ends[0].end() :]
    return text[ends[-1].end() :], text[: ends[-1].start()].strip() + "."
