"""What `check` found, as figures with their intervals."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

from factual_dpo.answers.judged import OUTCOMES, Judged, count_errors
from factual_dpo.answers.question import NO_ANSWER
from factual_dpo.answers.review import Review
from factual_dpo.answers.wording_measures import copied_share
from factual_dpo.check.correction import Correction, corrected_rate
from factual_dpo.check.options import CheckOptions
from factual_dpo.evaluation.outcome_figures import PARTS
from factual_dpo.evaluation.statistics import mean_with_interval
from factual_dpo.store import content_key
from factual_dpo.verifiers.markup import answer_start

Figures = dict[str, dict[str, Any]]  # by outcome
_MOST_QUESTIONS = 10


@dataclass(frozen=True)
class Findings:
    judged: list[Judged]  # by the verifier alone, one for each answer of the log
    job: CheckOptions
    groups: dict[str, list[int]]  # the numbers of the answers, with `--by`
    review: Review | None = None
    drawn: int = 0  # answers that this run has written to the file `--review`

    @cached_property
    def answers(self) -> list[Judged]:
        return list(map(self.review.applied, self.judged)) if self.review else self.judged

    @cached_property
    def figures(self) -> dict[str, Figures]:
        """Each outcome's share, for all questions and by whether the evidence answers."""
        parts = {
            name: [number for number, each in enumerate(self.answers) if name == "all" or each.answerable is flag]
            for name, flag in {"all": None, **PARTS}.items()
        }
        found = {name: self._shares(own) for name, own in parts.items()}
        return {name: own for name, own in found.items() if own["right"]["items"]}

    @cached_property
    def by_group(self) -> dict[str, Figures]:
        return {name: self._shares(own) for name, own in self.groups.items()}

    @cached_property
    def without_answer(self) -> int:
        return sum(each.error == NO_ANSWER for each in self.answers)

    @cached_property
    def unscored(self) -> dict[str, int]:
        return count_errors(each for each in self.answers if outcome_of(each) == "unscored")

    @cached_property
    def completeness(self) -> dict[str, Any] | None:
        figure = mean_with_interval([each.completeness for each in self.answers], self._prompts, "completeness")
        return figure if figure["items"] else None

    @cached_property
    def copied(self) -> float | None:
        """Among the answers that have passages and do not decline."""
        shares = [
            copied_share(each.text[answer_start(each.text) :], "\n\n".join(each.question.evidence))
            for each in self.answers
            if each.question.evidence and each.outcome in ("right", "hallucinated")
        ]
        return fmean(shares) if shares else None

    @cached_property
    def citing_wrongly(self) -> list[Judged]:
        return [each for each in self.answers if any(part.cites_wrongly for part in each.parts)]

    @cached_property
    def worst_questions(self) -> list[dict[str, Any]]:
        """Those with the most hallucinated answers. Where each was asked once, none stands out."""
        wordings: dict[str, str] = {}
        asked, failed = Counter[str](), Counter[str]()
        for each in self.answers:
            if each.outcome != "unscored":
                wording = " ".join(each.question.asked.split())
                question = wordings.setdefault(wording.casefold().rstrip(" ?"), wording)
                asked[question] += 1
                failed[question] += each.outcome == "hallucinated"
        worst = sorted((it for it in asked if failed[it] and asked[it] > 1), key=lambda it: (-failed[it], asked[it]))
        return [{"question": it, "answers": asked[it], "hallucinated": failed[it]} for it in worst[:_MOST_QUESTIONS]]

    @cached_property
    def corrected(self) -> Correction | None:
        if not self.review:
            return None
        own = [pair for pair in zip(self.judged, self._prompts, strict=True) if pair[0].reply.text is not None]
        keys = [self.review.key_of(each.question, each.text) for each, _ in own]
        flags = [None if each.outcome == "unscored" else each.outcome == "hallucinated" for each, _ in own]
        return corrected_rate(keys, flags, [prompt for _, prompt in own], self.review)

    @cached_property
    def gate(self) -> dict[str, Any] | None:
        """What nobody has judged counts against the log, or a verifier that breaks down would let any log pass."""
        if (limit := self.job.max_hallucinated) is None:
            return None
        figure, unscored = self.figures["all"]["hallucinated"], sum(self.unscored.values())
        known = self.corrected.unreduced if self.corrected else figure["value"]
        rate = round((known * figure["items"] + unscored) / (figure["items"] + unscored), 12)
        return {"max_hallucinated": limit, "rate": rate, "passed": rate <= round(limit, 12)}

    def record(self) -> dict[str, Any]:
        return {
            "figures": self.figures,
            "unscored": self.unscored,
            "without_answer": self.without_answer,
            "completeness": self.completeness,
            "copied": self.copied,
            "wrong_citations": len(self.citing_wrongly),
            "worst_questions": self.worst_questions,
            "by": {"column": self.job.by, "groups": self.by_group} if self.groups else None,
            "corrected": self.corrected and asdict(self.corrected),
            "gate": self.gate,
        }

    @cached_property
    def _prompts(self) -> list[int]:
        """A prompt counts as one draw, however often it was asked."""
        keys = [content_key(each.question.messages) for each in self.answers]
        numbers = {key: number for number, key in enumerate(sorted(set(keys)))}
        return [numbers[key] for key in keys]

    def _shares(self, numbers: Sequence[int]) -> Figures:
        own = [number for number in numbers if self.answers[number].error != NO_ANSWER]
        outcomes, prompts = [self.answers[number].outcome for number in own], [self._prompts[number] for number in own]
        return {
            name: mean_with_interval(
                [None if it == "unscored" else float(it == name) for it in outcomes], prompts, name
            )
            for name in OUTCOMES
        }


def outcome_of(answer: Judged) -> str:
    return "no answer" if answer.error == NO_ANSWER else answer.outcome
