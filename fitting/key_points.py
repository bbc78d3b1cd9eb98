"""Fit how `nli` guesses key points: is a sentence of the evidence one, and does an answer state it?

    python fitting/key_points.py

Run it after `heads.py` and `regressions.py`. It takes about 15 minutes on one core.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from labelled import Pointed, pointed_questions
from regressions import Example, fit, store
from tqdm.auto import tqdm

from factual_dpo.verifiers.evidence import Evidence
from factual_dpo.verifiers.key_points import Candidates, features_of_stating
from factual_dpo.verifiers.nli import NliVerifier
from factual_dpo.verifiers.settings import verifier_settings
from factual_dpo.verifiers.support import Claim

STRENGTH = 0.3


class Read(NamedTuple):
    question: Pointed
    evidence: Evidence
    claims: list[list[Claim]]  # of each answer
    chances: dict[int, float]  # the QNLI model's, by chunk


def read(question: Pointed, verifier: NliVerifier) -> Read | None:
    answers = [each.answer for each, _ in question.answers]
    if not any(claims := verifier.read(answers)[1]):
        return None
    evidence = next(filter(None, claims))[0].evidence
    ((candidates, chances),) = verifier.candidates({evidence: answers[0]}).values()
    return Read(question, evidence, claims, dict(zip(candidates.places, chances, strict=False)))


def of_key_points(each: Read) -> Iterator[Example]:
    """With the passages apart, and again as one paragraph, as a log may hold them."""
    passages, evidence = each.question.answers[0][0].evidence, each.evidence
    for sources in () if evidence.is_asked_whole else (passages, [" ".join(passages)]):
        candidates = Candidates(evidence, sources, len(evidence.chunks))
        chances = [each.chances[place] for place in candidates.places if each.chances]
        for place, features in zip(candidates.places, candidates.features(chances), strict=True):
            yield features, _is_among(evidence.chunks[place], each.question.points), 0.5


def of_stating(each: Read) -> Iterator[Example]:
    """Against all of the evidence, and against the point alone. What else an answer says is then an invention."""
    evidence = each.evidence
    encoded = dict(zip([evidence.question, *evidence.chunks], [evidence.asked, *evidence.encoded], strict=True))
    for claims, (_, stated) in zip(each.claims, each.question.answers, strict=True):
        for place, chunk in enumerate(evidence.chunks):
            if claims and _is_among(chunk, each.question.points):
                alone = [
                    replace(it, evidence=Evidence([chunk], evidence.question, encoded), places=[0]) for it in claims
                ]
                yield features_of_stating(claims, place), _is_among(chunk, stated), 0.5
                yield features_of_stating(alone, 0), _is_among(chunk, stated), 0.5


def _is_among(chunk: str, sentences: list[str]) -> bool:
    return any(chunk in sentence for sentence in sentences)


def main() -> None:
    verifier = NliVerifier(verifier_settings("nli"))
    questions = list(filter(None, (read(each, verifier) for each in tqdm(pointed_questions(), "Reading"))))
    wanted = {"key point": of_key_points, "stated": of_stating}
    store(
        {name: fit(chain.from_iterable(map(examples_of, questions)), STRENGTH) for name, examples_of in wanted.items()}
    )


if __name__ == "__main__":
    main()
