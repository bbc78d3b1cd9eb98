"""The labelled answers that the local verifier is fitted on. The other half of each public set is for testing."""

import json
import re
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from factual_dpo.answers.grader import answer_of
from factual_dpo.answers.question import Question
from factual_dpo.data.tables import read_rows
from factual_dpo.models.replies import Reply
from factual_dpo.verifiers.interface import Answer
from factual_dpo.verifiers.settings import verifier_settings

POINTS = Path(__file__).with_name("points.jsonl")


class Labelled(NamedTuple):
    source: str
    group: int  # answers from the same evidence
    question: str
    evidence: str | list[str]
    response: str
    outcome: str
    false_spans: list[list[int]]

    @property
    def answer(self) -> Answer:
        question = Question.of({"prompt": self.question, "evidence": self.evidence})
        return answer_of(question, Reply(self.response), verifier_settings("nli"))


class Pointed(NamedTuple):
    """A question with the sentences that a complete answer uses, and answers with those that each states."""

    scope: str
    question: str
    points: list[str]
    answers: list[tuple[Labelled, list[str]]]


def pointed_questions(file: Path = POINTS) -> list[Pointed]:
    """Model-written and model-labelled. A letter stands for each sentence of a row's passages."""
    found = []
    for group, row in enumerate(read_rows(file)):
        sentences = {letter: text for passage in row["passages"] for letter, text in passage.items()}
        passages = [" ".join(passage.values()) for passage in row["passages"]]
        for each in row["questions"]:
            answers = [
                (Labelled("points", group, each["question"], passages, text, "", []), [sentences[it] for it in stated])
                for text, stated in each["answers"]
            ]
            found.append(Pointed(each["scope"], each["question"], [sentences[it] for it in each["points"]], answers))
    return found


def synthetic_answers() -> list[Labelled]:
    """Model-written and model-labelled. False words stand between ⟦ and ⟧."""
    found = []
    for name in ("answers", "summaries"):
        for group, row in enumerate(
            map(json.loads, Path(__file__).with_name(f"{name}.jsonl").read_bytes().splitlines())
        ):
            for _, question, marked, outcome in row["answers"]:
                pieces = re.split("[⟦⟧]", marked)
                ends = list(accumulate(map(len, pieces)))
                spans = [ends[number : number + 2] for number in range(0, len(ends) - 1, 2)]
                found.append(Labelled(name, group, question, row["evidence"], "".join(pieces), outcome, spans))
    return found


def among_other_passages(answers: list[Labelled]) -> list[Labelled]:
    """The short synthetic answers again, as after a search that also found passages on other things."""
    short = [each for each in answers if each.source == "answers"]
    passages = {each.group: list(each.evidence) for each in short}

    def found(group: int) -> list[str]:
        return [text for step in (7, 13, 0, 19, 29) for text in passages[(group + step) % len(passages)]]

    return [each._replace(source="long evidence", evidence=found(each.group)) for each in short]


def public_answers(data: Path) -> list[Labelled]:
    """RAGTruth's questions on even lines, counting from 0. People labelled their answers."""
    return [
        Labelled(
            "ragtruth",
            group,
            row["question"],
            row["evidence"],
            each["response"],
            "hallucinated" if each["h"] else "right",
            each.get("false_spans") or [],
        )
        for group, row in enumerate(read_rows(data / "groups/ragtruth-qa.jsonl")[::2])
        for each in row["answers"]
    ]
