"""Each claim against the evidence, by an NLI model or a fact checker; and the whole answer against the question."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar

from factual_dpo.verifiers import relevance
from factual_dpo.verifiers.encoder import encode
from factual_dpo.verifiers.entailment import ENGLISH_NLI, MULTILINGUAL_NLI, QNLI, Entailment
from factual_dpo.verifiers.evidence import Evidence, chunks_of, stems_of
from factual_dpo.verifiers.interface import Answer, ScoredAnswer, Verifier
from factual_dpo.verifiers.key_points import Candidates, stating_claim
from factual_dpo.verifiers.markup import is_heading
from factual_dpo.verifiers.matching import MATCHING_MODELS, NOT_THE_GOLD, Matcher, claiming, matched, short_question
from factual_dpo.verifiers.settings import VerifierSettings
from factual_dpo.verifiers.sorter import Said, Sentence, sort_answers
from factual_dpo.verifiers.steps import split_steps, words_of
from factual_dpo.verifiers.support import Claim, supports_of
from factual_dpo.verifiers.terms import certainly_gives

if TYPE_CHECKING:
    from factual_dpo.verifiers.fact_checkers import FactChecker

_SHORT_FIRST_CLAIM, _FRAGMENT, _SHORT_GOLD = 8, 4, 25  # words
_MAYBE_A_CLAIM, _SURE = 0.1, 0.95
_NO_EVIDENCE = "There is no evidence for it."


class NliVerifier(Verifier):
    takes: ClassVar = {"model", "steps", "use_gold", "nli_family", "chunk_sentences", "max_chunks"}
    default_model, needs, helper_models = ENGLISH_NLI, "evidence", (*MATCHING_MODELS, QNLI)

    def __init__(self, settings: VerifierSettings, device: str | None = None) -> None:
        super().__init__(settings, device)
        self._matcher = Matcher(settings, device)

    def score(self, answers: Sequence[Answer]) -> list[ScoredAnswer]:
        said, claims = self.read(answers)
        golds = [each.answer.gold if each.claims and _gold_decides(each.answer) else [] for each in said]
        gives = self._matcher.gives_any([(it.answer, it.text, own) for it, own in zip(said, golds, strict=True)])
        scored = list(map(self._scored, said, claims, gives, self.relevance(claims)))
        return self._with_given_points(said, claims, self._with_guessed_points(answers, claims, scored))

    def read(self, answers: Sequence[Answer]) -> tuple[list[Said], list[list[Claim]]]:
        """Each answer's sentences, and its claims as the NLI model reads them: none, where it has no sources."""
        said = [claiming(each, each.answer.gold) for each in sort_answers(answers, self.device)]
        keys = [(tuple(_sources(answer)), short_question(answer)) for answer in answers]
        chunks = {key: chunks_of(key[0], self.settings.chunk_sentences) for key in dict.fromkeys(keys)}
        texts = [text for key, own in chunks.items() for text in (key[1], *own)]
        encoded = encode(texts + [it.text for each in said for it in each.sentences if _may_claim(it)], self.device)
        evidence = {key: Evidence(own, key[1], encoded) for key, own in chunks.items() if own}

        waiting = {}
        for row, (each, key) in enumerate(zip(said, keys, strict=True)):
            doubtful = [(step, it) for step, it in enumerate(each.sentences) if _may_claim(it) and key in evidence]
            for number, (step, it) in enumerate(doubtful):
                places = evidence[key].nearest(it.text, encoded[it.text].meaning, self.settings.max_chunks)
                claim = Claim(it.text, encoded[it.text], it.claims, evidence[key], places, Entailment(0), Entailment(0))
                waiting[row, step] = claim, len(words_of(it.text)) <= (_FRAGMENT if number else _SHORT_FIRST_CLAIM)
        read = dict(zip(waiting, self._entailed(list(waiting.values())), strict=True))

        for (row, step), claim in read.items():
            sentences, steps = said[row].sentences, answers[row].steps
            sentences[step] = _by_evidence(sentences[step], claim, opens=is_heading(steps, step))
        return said, [
            [read[row, step] for step, kind in enumerate(each.kinds) if kind == "claim" and (row, step) in read]
            for row, each in enumerate(said)
        ]

    def relevance(self, claims: Sequence[Sequence[Claim]]) -> list[dict[str, float] | None]:
        """Each answer's features. None where there is nothing to ask: it has no claims, or any claim answers."""
        asked = {row: own for row, own in enumerate(claims) if own and not own[0].evidence.is_asked_whole}
        pairs = [(own[0].evidence.question, relevance.as_answer(own)) for own in asked.values()]
        found = dict(zip(asked, self._matcher.entails(pairs, [QNLI] * len(pairs)), strict=True))
        features = {row: relevance.features_of(own, found[row].entails) for row, own in asked.items()}
        return [features.get(row) for row in range(len(claims))]

    def candidates(self, answers: Mapping[Evidence, Answer]) -> dict[Evidence, tuple[Candidates, list[float]]]:
        """What could be each question's key points, and the QNLI model's reading of them."""
        found = {it: Candidates(it, _sources(answer), self._among(it, answer)) for it, answer in answers.items()}
        pairs = [pair for own in found.values() for pair in own.to_read]
        read = iter(self._matcher.entails(pairs, [QNLI] * len(pairs)))
        return {it: (own, [next(read).entails for _ in own.to_read]) for it, own in found.items()}

    def _among(self, evidence: Evidence, answer: Answer) -> int:
        """How many chunks are the passages'. Those of the history and of gold answers come after them."""
        return len(chunks_of(answer.passages, self.settings.chunk_sentences)) or len(evidence.chunks)

    def _entailed(self, claims: Sequence[tuple[Claim, bool]]) -> list[Claim]:
        """Each claim comes with whether it is so short that it means little without the question."""
        forms = [(it.text, _as_answer(it) if is_short else it.text) for it, is_short in claims]
        if self._checker:
            asked = [(claim.evidence.text, form) for (claim, _), (_, form) in zip(claims, forms, strict=True)]
            found = map(Entailment, self._checker.supports(asked))
            return [replace(claim, as_answer=next(found)) for claim, _ in claims]
        most = self.settings.max_chunks
        read = self._against(
            [(it, own, it.evidence.premise(it.places, most)) for (it, _), own in zip(claims, forms, strict=True)]
        )
        # Other sentences in the premise can make the model doubt even a copy, so the best chunk gets a turn alone.
        doubted = [at for at, claim in enumerate(read) if claim.alone.entails < 0.5 and len(claim.places) > 1]
        again = self._against([(read[at], forms[at], read[at].evidence.chunks[read[at].places[0]]) for at in doubted])
        for at, claim in zip(doubted, again, strict=True):
            read[at] = claim if claim.alone.entails >= 0.5 else read[at]
        return read

    def _against(self, cases: Sequence[tuple[Claim, tuple[str, str], str]]) -> list[Claim]:
        """Each is a claim, its form alone and as an answer, and a premise."""
        pairs = [(premise, form) for _, forms, premise in cases for form in forms]
        read = iter(self._matcher.entails(pairs, [self._model_for(claim) for claim, forms, _ in cases for _ in forms]))
        return [replace(claim, alone=next(read), as_answer=next(read)) for claim, _, _ in cases]

    def _model_for(self, claim: Claim) -> str:
        is_english = claim.evidence.encoded[claim.places[0]].is_english
        is_english &= claim.encoded.is_english or len(words_of(claim.text)) <= 2  # a name is in no language
        return MULTILINGUAL_NLI if self.settings.model == ENGLISH_NLI and not is_english else str(self.settings.model)

    def _checked(self, claims: Sequence[Claim]) -> list[tuple[float, str]]:
        """A fact checker was trained on just this, so its word stands."""
        supports = [claim.as_answer.entails for claim in claims] if self._checker else supports_of(claims)
        return [(support, claim.reason) for support, claim in zip(supports, claims, strict=True)]

    def _scored(self, said: Said, claims: list[Claim], gives: float, features: dict[str, float] | None) -> ScoredAnswer:
        answer, checked = said.answer, self._checked(claims)
        if not claims:
            count = len(said.claims)
            return said.scored([0.0] * count, [_NO_EVIDENCE] * count, completeness=0.0)
        answers_it = not features or relevance.answers_it(features, said.kinds)
        if _gold_decides(answer) and (answers_it or gives >= 0.5):
            is_gold = (any(certainly_gives(answer.question, it.text, gold) for gold in answer.gold) for it in claims)
            checked = [(1.0, "") if certain else own for own, certain in zip(checked, is_gold, strict=True)]
            return matched(said, gives, NOT_THE_GOLD, checked)

        answers_it = answers_it and not relevance.recites(claims, self._among(claims[0].evidence, answer))
        return said.scored(*zip(*checked, strict=True), declined=not answers_it)

    def _with_guessed_points(
        self, answers: Sequence[Answer], claims: Sequence[Sequence[Claim]], scored: list[ScoredAnswer]
    ) -> list[ScoredAnswer]:
        """Where the row lists none. A claim that fails still states its point, unless the point contradicts it."""
        rows = [row for row, it in enumerate(scored) if it.completeness is None and not _given_points(answers[row])]
        read = self.candidates({claims[row][0].evidence: answers[row] for row in rows})
        points = {evidence: own.chosen(chances) for evidence, (own, chances) in read.items()}
        passes = {row: _passes(scored[row]) for row in rows}
        stated, doubted = Counter[int](), []
        for row in rows:
            for point in () if scored[row].declined else points[claims[row][0].evidence]:
                if (at := stating_claim(claims[row], point)) is not None:
                    stated[row] += 1
                    doubted += [(row, point, claims[row][at])] * (not passes[row][at])
        pairs = [(claim.evidence.chunks[point], claim.text) for _, point, claim in doubted]
        for (row, *_), found in zip(doubted, self._matcher.entails(pairs), strict=True):
            stated[row] -= found.contradicts >= 0.5

        for row in rows:
            own, evidence = scored[row], claims[row][0].evidence
            # What answers the question states a point, though it may rest on another sentence.
            answers_it = not own.declined and any(passes[row])
            texts = [evidence.chunks[at] for at in points[evidence]]
            scored[row] = replace(own, key_points=texts, completeness=max(stated[row], answers_it) / len(texts))
        return scored

    def _with_given_points(
        self, said: Sequence[Said], claims: Sequence[Sequence[Claim]], scored: list[ScoredAnswer]
    ) -> list[ScoredAnswer]:
        """The row's own key points, or a long gold answer's sentences, must follow from the claims.

        A sentence that also invents something still states its points: that is the trade which λ prices.
        """
        asked = {}
        for row, (each, own) in enumerate(zip(said, scored, strict=True)):
            if points := _given_points(each.answer):
                is_whole = claims[row] and claims[row][0].evidence.is_asked_whole
                premise = each.text if is_whole else f"{short_question(each.answer)} {each.text}"
                asked[row] = [(premise, point) for point in points if each.text]
                scored[row] = replace(own, key_points=points)
        found = iter(self._matcher.entails([pair for pairs in asked.values() for pair in pairs]))
        for row, pairs in asked.items():
            stated = sum(next(found).entails >= 0.5 for _ in pairs)
            scored[row] = replace(scored[row], completeness=stated / len(scored[row].key_points))
        return scored

    @cached_property
    def _checker(self) -> "FactChecker | None":
        from factual_dpo.verifiers.fact_checkers import FactChecker, family_of

        return None if family_of(self.settings) == "nli" else FactChecker(self.settings, self.device)


def _passes(scored: ScoredAnswer) -> list[bool]:
    """For each of its claims."""
    steps = zip(scored.step_scores or (), scored.kinds or (), strict=True)
    return [support >= 0.5 for support, kind in steps if kind == "claim"]


def _sources(answer: Answer) -> list[str]:
    return [*answer.sources, *(f"{short_question(answer)} {gold}" for gold in answer.gold)]


def _as_answer(claim: Claim) -> str:
    return claim.text if claim.evidence.is_asked_whole else f"{claim.evidence.question} {claim.text}"


def _may_claim(sentence: Sentence) -> bool:
    return sentence.claims >= _MAYBE_A_CLAIM


def _by_evidence(sentence: Sentence, claim: Claim, *, opens: bool) -> Sentence:
    """A heading with no word of its own claims nothing. A doubtful sentence claims what the evidence says or denies."""
    if opens and claim.evidence.stems.issuperset(stems_of(sentence.text)) and not claim.is_altered_copy:
        return replace(sentence, claims=0.0, otherwise="neither")
    return replace(sentence, claims=1.0) if max(claim.as_answer) > _SURE else sentence


def _gold_decides(answer: Answer) -> bool:
    """A long one is only evidence: a right answer may say other things."""
    return any(len(words_of(gold)) <= _SHORT_GOLD for gold in answer.gold)


def _given_points(answer: Answer) -> list[str]:
    if answer.key_points or not answer.gold or _gold_decides(answer):
        return answer.key_points
    return [answer.gold[0][start:end] for start, end in split_steps(answer.gold[0], "sentences")]
