"""Fit the `nli` verifier's two logistic regressions: is a claim supported, and does it answer the question?

    python fitting/regressions.py DATA_FOLDER

Run it after `heads.py`. It prints cross-validated figures, and takes about 25 minutes on one core. DATA_FOLDER holds
groups/ragtruth-qa.jsonl.
"""

import argparse
import json
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from labelled import Labelled, among_other_passages, public_answers, synthetic_answers
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from tqdm.auto import tqdm

from factual_dpo.answers.judged import offsets_in
from factual_dpo.verifiers import relevance, support
from factual_dpo.verifiers.encoder import FITTED
from factual_dpo.verifiers.nli import NliVerifier
from factual_dpo.verifiers.settings import verifier_settings
from factual_dpo.verifiers.sorter import Said

FOLDS, CHUNK = 5, 64
WEIGHTS = {"ragtruth": 1.0, "answers": 1.0, "long evidence": 1.0, "summaries": 0.5}
MISS = 2.0  # what a missed false claim costs against a false alarm; it makes RAGTruth's rate come out near people's
TAKEN_FOR_NO_ANSWER = 2.0  # and an answer that is taken for none, against the opposite
Example = tuple[dict[str, float], bool, float]  # features, a label, a weight
Weights = dict[str, float]


class Read(NamedTuple):
    labelled: Labelled
    said: Said
    claims: list[support.Claim]
    relevance: dict[str, float] | None


def read(answers: Sequence[Labelled]) -> list[Read]:
    verifier, found = NliVerifier(verifier_settings("nli")), []
    for start in tqdm(range(0, len(answers), CHUNK), "Reading"):
        chunk = answers[start : start + CHUNK]
        said, claims = verifier.read([each.answer for each in chunk])
        found += map(Read, chunk, said, claims, verifier.relevance(claims))
    return found


def of_support(each: Read) -> list[Example]:
    labelled, said, claims, _ = each
    spans = offsets_in(labelled.response, said.answer.steps)
    claimed = [span for span, kind in zip(spans, said.kinds, strict=True) if kind == "claim"]
    false = [any(start < last and first < end for start, end in labelled.false_spans) for first, last in claimed]
    weight = WEIGHTS[labelled.source]
    return [(own, not bad, weight * MISS**bad) for own, bad in zip(support.features_of(claims), false, strict=True)]


def of_relevance(each: Read) -> list[Example]:
    if not each.relevance or each.labelled.outcome == "hallucinated":
        return []
    answers_it = each.labelled.outcome == "right"
    return [(each.relevance, answers_it, TAKEN_FOR_NO_ANSWER**answers_it)]


def fit(examples: Iterable[Example], strength: float) -> Weights:
    features, labels, weights = zip(*examples, strict=True)
    rows = np.array([list(own.values()) for own in features])
    scale = np.where(["bias" in name for name in features[0]], 0.1, rows.std(0))  # a bias is hardly shrunk
    model = LogisticRegression(C=strength, fit_intercept=False, max_iter=5000).fit(rows / scale, labels, weights)
    return {name: round(float(weight), 3) for name, weight in zip(features[0], model.coef_[0] / scale, strict=True)}


def fit_both(answers: Sequence[Read]) -> dict[str, Weights]:
    supports, relevances = (
        chain.from_iterable(map(examples_of, answers)) for examples_of in (of_support, of_relevance)
    )
    return {"support": fit(supports, 0.1), "relevance": fit(relevances, 0.3)}


def store(regressions: dict[str, Weights]) -> None:
    file = FITTED / "regressions.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | regressions, indent=2) + "\n", encoding="utf-8")


def judged(each: Read, weights: dict[str, Weights]) -> tuple[float, str]:
    """Its lowest support, and its outcome."""
    _, said, claims, features = each
    lowest = min(support.supports_of(claims, weights["support"]), default=1.0)
    if lowest < 0.5 or not claims:
        return lowest, "hallucinated" if claims else "declined"
    answers_it = not features or relevance.answers_it(features, said.kinds, weights["relevance"])
    return lowest, "right" if answers_it else "declined"


def cross_validate(answers: Sequence[Read]) -> None:
    folds = [fit_both([each for each in answers if each.labelled.group % FOLDS != fold]) for fold in range(FOLDS)]
    for source in WEIGHTS:
        own = [each for each in answers if each.labelled.source == source]
        lowest, found = map(np.array, zip(*(judged(it, folds[it.labelled.group % FOLDS]) for it in own), strict=True))
        wanted = np.array([each.labelled.outcome for each in own])
        false, flagged = wanted == "hallucinated", found == "hallucinated"
        print(
            f"{source}: AUROC {roc_auc_score(~false, lowest):.3f}, outcomes right {np.mean(found == wanted):.1%}, "
            f"hallucinations found {flagged[false].mean():.1%}, rate {flagged.mean():.1%} for {false.mean():.1%}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    synthetic = synthetic_answers()
    answers = read(public_answers(parser.parse_args().data) + synthetic + among_other_passages(synthetic))
    cross_validate(answers)
    store(fit_both(answers))


if __name__ == "__main__":
    main()
