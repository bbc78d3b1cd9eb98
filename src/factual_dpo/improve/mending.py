"""The answers that a group lacks, in the model's own voice: a sample without its false parts, and a decline."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain, zip_longest

from factual_dpo.answers.grader import Grader
from factual_dpo.answers.judged import Judged
from factual_dpo.answers.question import Question
from factual_dpo.data.cells import plain_text
from factual_dpo.data.prompts import DECLINING_ANSWER
from factual_dpo.errors import UserError, require_extra
from factual_dpo.improve.worth import Rated, is_broken
from factual_dpo.models.replies import Reply
from factual_dpo.verifiers.clauses import openings
from factual_dpo.verifiers.steps import words_of

_MOST_CUTS = 6  # for one prompt; each is verified
_TELLING = 4  # words
_SHORT = 200  # characters of a decline that may serve other questions


class Mender:
    def __init__(self, grader: Grader, rate: Callable[[Judged], Rated]) -> None:
        self._grader, self._rate = grader, rate
        self.errors: Counter[str] = Counter()

    def mended(self, samples: Sequence[Sequence[Judged]]) -> list[Judged | None]:
        """For each prompt's samples: the best one as the judge corrects it, or else the best that a cut leaves."""
        faulty = [self._worth_mending(own) for own in samples]
        corrections = iter(self._grader.corrections([own[0] for own in faulty if own]))
        found = self._best_of(faulty, [[next(corrections)] if own else [] for own in faulty])
        cuts = self._best_of(faulty, [[] if it else _cuts(own) for own, it in zip(faulty, found, strict=True)])
        return [corrected or cut for corrected, cut in zip(found, cuts, strict=True)]

    def declines(
        self, samples: Sequence[Sequence[Judged]], answerable: Sequence[bool | None], given: str
    ) -> list[str | None]:
        """The user's own sentence, or ours where a prompt in English asks for it. Else, where no sample declines: the
        judge's, or the one that the model says most in that language. Ours is the last resort."""
        if given != DECLINING_ANSWER:
            return [None if can is None else given for can in answerable]
        found: dict[int, str] = {}
        lacking: dict[int, str] = {}  # with its language
        asks_ours = [given in plain_text(own[0].question.messages) for own in samples]
        for number in (number for number, can in enumerate(answerable) if can is not None):
            if (language := _language_of(samples[number])) == "en" and asks_ours[number]:
                found[number] = given
            elif not any(map(_declines, samples[number])):
                lacking[number] = language

        silent = [number for number in lacking if not answerable[number]]  # only there is a decline worth two calls
        written = self._grader.declines([samples[number][0].question for number in silent])
        graded = self._graded([samples[number] for number in silent], [[reply] for reply in written])
        judges = {number: it.text for number, own in zip(silent, graded, strict=True) for it in own if _declines(it)}
        said = Counter(text for own in samples for text in {each.text for each in own if _declines(each)})
        usual = [text for text, count in said.most_common() if count > 1 and len(text) <= _SHORT]
        in_language = {"en": given} | {_language(text): text for text in reversed(usual)}
        for number, language in lacking.items():
            found[number] = judges.get(number) or in_language.get(language) or given * asks_ours[number]
        return [found.get(number) or None for number in range(len(samples))]

    def _worth_mending(self, samples: Sequence[Judged]) -> list[Judged]:
        """The best first. None, where a sample is right and complete already."""
        usable = [(each, self._rate(each)) for each in samples if each.outcome != "unscored" and not is_broken(each)]
        if any(not it.h and it.preference and each.completeness in (None, 1) for each, it in usable):
            return []
        usable.sort(key=lambda pair: (pair[1].false_claims - pair[1].preference, -pair[0].support))
        return [each for each, _ in usable if each.false_claims and each.answerable is not False]

    def _best_of(
        self, samples: Sequence[Sequence[Judged]], replies: Sequence[Sequence[Reply | None]]
    ) -> list[Judged | None]:
        def merit(answer: Judged) -> tuple[float, ...]:
            return self._rate(answer).preference, round(answer.support, 1), len(answer.text)

        right = ([it for it in own if it.outcome == "right" and merit(it)[0]] for own in self._graded(samples, replies))
        return [max(own, key=merit, default=None) for own in right]

    def _graded(
        self, samples: Sequence[Sequence[Judged]], replies: Sequence[Sequence[Reply | None]]
    ) -> list[list[Judged]]:
        asked = [(number, reply) for number, own in enumerate(replies) for reply in own if reply]
        judged = self._grader.grade([samples[number][0].question for number, _ in asked], [it for _, it in asked])
        self.errors.update(each.error for each in judged if each.error)
        found: list[list[Judged]] = [[] for _ in replies]
        for (number, _), each in zip(asked, judged, strict=True):
            found[number].append(each)
        return found


def _cuts(samples: Sequence[Judged]) -> list[Reply]:
    """Each sample up to its first false span, and then further: a verifier of sentences does not say which clause
    is false."""

    def of(sample: Judged) -> list[str]:
        start, end = min(sample.false_spans)
        ends = list(openings(sample.text, "\n".join(sample.question.evidence)))
        return [text for at, text in ends if at <= start][-1:] + [text for at, text in ends if start < at < end]

    in_turn = filter(None, chain.from_iterable(zip_longest(*map(of, samples))))
    return list(map(Reply, dict.fromkeys(in_turn)))[:_MOST_CUTS]


def _language_of(samples: Sequence[Judged]) -> str:
    """The question's. Of a very short one, its answers show it better."""
    asked = samples[0].question.asked
    return _language(asked if len(words_of(asked)) >= _TELLING else " ".join([asked, *(it.text for it in samples)]))


def _language(text: str) -> str:
    require_extra("py3langid", "label")
    from py3langid import classify

    return str(classify(text)[0])


def _declines(answer: Judged) -> bool:
    return answer.outcome == "declined" and bool(answer.text) and answer.reply.finished and not is_broken(answer)


def require_declining(question: Question, grader: Grader, declining_answer: str) -> None:
    """Were it taken for a claim, a model that learnt to say it would be measured as hallucinating."""
    (judged,) = grader.grade([question], [Reply(declining_answer)])
    grader.release()
    if judged.outcome in ("right", "hallucinated"):
        raise UserError(
            f"The {grader.settings.kind} verifier takes `declining_answer` for a claim. Word it more like "
            f'"{DECLINING_ANSWER}" Nothing was sampled or trained.'
        )
