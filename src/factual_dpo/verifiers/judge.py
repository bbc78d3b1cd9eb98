"""A language model reads the whole answer with its sources, and gives a verdict on each sentence."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from filelock import FileLock
from tqdm.auto import tqdm

from factual_dpo.console import notice_once
from factual_dpo.data.prompts import DECLINING_ANSWER
from factual_dpo.models.chat import ask_for_json, open_chat
from factual_dpo.models.endpoint import is_outage
from factual_dpo.models.replies import Prompt, Reply
from factual_dpo.storage import cache_folder, read_json, write_json
from factual_dpo.store import content_key
from factual_dpo.verifiers.interface import Answer, Faults, ScoredAnswer, Verifier
from factual_dpo.verifiers.judge_edits import edited
from factual_dpo.verifiers.judge_prompts import (
    Expectation,
    Replacements,
    Verdict,
    about_answer,
    about_question,
    for_correction,
    for_decline,
    is_grounded,
)
from factual_dpo.verifiers.settings import VerifierSettings

_LEAST_TOKENS, _TOKENS_A_VERDICT, _TOKENS_A_SENTENCE = 1024, 128, 80
_CHARACTERS_A_SENTENCE = 100


class JudgeVerifier(Verifier):
    takes: ClassVar = {"model", "steps", "use_gold", "base_url", "extra_body", "max_tokens", "rubric"}
    rates = writes = True

    def __init__(self, settings: VerifierSettings, device: str | None = None) -> None:
        self.settings, self._chat = settings, open_chat(settings.model_ref(device), settings)
        self._folder = cache_folder(settings.cache_dir) / "key_points" / self._chat.identity

    def score(self, answers: Sequence[Answer]) -> list[ScoredAnswer]:
        expected = self._expectations(answers)
        points = [
            answer.key_points or (each.key_points if isinstance(each, Expectation) else [])
            for answer, each in zip(answers, expected, strict=True)
        ]
        verdicts = ask_for_json(
            self._chat,
            [about_answer(answer, own, self.settings.rubric) for answer, own in zip(answers, points, strict=True)],
            Verdict,
            self.settings.max_tokens,
            usual_tokens=lambda index: _room_for(len(answers[index].steps)),
            check=lambda index, verdict: _require_fit(verdict, len(answers[index].steps), len(points[index])),
        )
        return [
            ScoredAnswer(answer.steps, None, f"judge: {verdict}")
            if isinstance(verdict, str)
            else _with_expectation(_scored(answer, verdict, own), answer, expectation)
            for answer, verdict, own, expectation in zip(answers, verdicts, points, expected, strict=True)
        ]

    def correct(self, answers: Sequence[Answer], faults: Sequence[Faults]) -> list[Reply | None]:
        prompts = [for_correction(*each, self.settings.rubric) for each in zip(answers, faults, strict=True)]
        return self._rewritten(prompts, answers, faults, "Correcting")

    def decline(self, answers: Sequence[Answer]) -> list[Reply | None]:
        stock = [replace(answer, response=DECLINING_ANSWER, steps=[DECLINING_ANSWER]) for answer in answers]
        return self._rewritten(list(map(for_decline, stock)), stock, [{0: None}] * len(stock), "Wording declines")

    def _rewritten(
        self, prompts: Sequence[Prompt], answers: Sequence[Answer], faults: Sequence[Faults], title: str
    ) -> list[Reply | None]:
        replies: list[Replacements | str] = []

        def room(index: int) -> int:
            steps, failed = answers[len(replies) + index].steps, faults[len(replies) + index]
            return _room_for(sum(1 + len(steps[number]) // _CHARACTERS_A_SENTENCE for number in failed))

        with tqdm(total=len(prompts), desc=title, unit="answer") as bar:
            while chunk := prompts[len(replies) : len(replies) + 16 * self.settings.concurrency]:
                limit = self.settings.max_tokens
                replies += ask_for_json(self._chat, chunk, Replacements, limit, usual_tokens=room, optional=True)
                bar.update(len(chunk))
        return list(map(_with_replacements, answers, faults, replies))

    def _expectations(self, answers: Sequence[Answer]) -> list[Expectation | str | None]:
        """Each, or why it failed. Kept by the question alone. The first to be written stands, for all jobs."""
        prompts = [about_question(each, self.settings.rubric) if _lacks_truth(each) else None for each in answers]
        files = [self._folder / f"{content_key(prompt.messages)}.json" if prompt else None for prompt in prompts]
        missing = {file: each for file, each in zip(files, prompts, strict=True) if file and each and not _stored(file)}
        replies = ask_for_json(self._chat, list(missing.values()), Expectation, self.settings.max_tokens, optional=True)
        faults = {}
        for file, reply in zip(missing, replies, strict=True):
            if isinstance(reply, str):
                faults[file] = f"judge: {reply}"
                notice_once(
                    "warning: the judge did not list the key points of some questions, so their answers are judged "
                    "without completeness." + ("" if self._chat.is_deterministic else " The same command asks again.")
                )
                continue
            with FileLock(self._folder.with_suffix(".lock")):
                if not _stored(file):
                    write_json(file, reply.model_dump())
        return [_stored(file) or faults[file] if file else None for file in files]


def _with_replacements(answer: Answer, faults: Faults, reply: Replacements | str) -> Reply | None:
    if isinstance(reply, str):
        return Reply(None, error=f"judge: {reply}") if is_outage(reply) else None
    given = [(each.number - 1, each.text or "") for each in reply.replacements if each.number - 1 in faults]
    if sorted(number for number, _ in given) != sorted(faults):
        return None
    text = edited(answer.response, answer.steps, dict(given))
    return Reply(text) if text else None


def _stored(file: Path) -> Expectation | None:
    record = file.exists() and read_json(file, damaged={})
    return Expectation.model_validate(record) if record else None


def _lacks_truth(answer: Answer) -> bool:
    """Whether the row leaves open anything that the judge is asked of a question."""
    return answer.answerable is not False and (not answer.key_points or (is_grounded(answer) and not answer.gold))


def _room_for(sentences: int) -> int:
    """Enough for a reason at every sentence. A power of two, since only calls with one limit run together."""
    return max(_LEAST_TOKENS, 1 << (_TOKENS_A_VERDICT + _TOKENS_A_SENTENCE * sentences - 1).bit_length())


def _require_fit(verdict: Verdict, sentences: int, key_points: int) -> None:
    if sorted(each.number for each in verdict.sentences) != list(range(1, sentences + 1)):
        raise ValueError("it does not have one entry for each sentence")
    if key_points and not all(1 <= number <= key_points for number in verdict.key_points_stated):
        raise ValueError("it names a key point that is not in the list")


def _scored(answer: Answer, verdict: Verdict, key_points: list[str]) -> ScoredAnswer:
    sentences = sorted(verdict.sentences, key=lambda each: each.number)
    return ScoredAnswer(
        answer.steps,
        [each.score for each in sentences],
        kinds=[each.kind for each in sentences],
        reasons=[(each.reason or "").strip() or None if each.score < 1 else None for each in sentences],
        wrong_citations=[each.number - 1 for each in sentences if each.wrong_citation],
        declined=verdict.declined or all(each.kind == "decline" for each in sentences),
        factuality_score=verdict.score,
        answerable=float(verdict.answerable) if is_grounded(answer) else None,
        completeness=len(set(verdict.key_points_stated)) / len(key_points) if key_points else None,
        key_points=key_points,
    )


def _with_expectation(scored: ScoredAnswer, answer: Answer, expectation: Expectation | str | None) -> ScoredAnswer:
    if not isinstance(expectation, Expectation):
        return replace(scored, provisional=expectation)
    if not is_grounded(answer):  # what the judge remembers does not make declining false, and is not to be trained on
        return scored
    return replace(scored, answerable=float(expectation.answerable), right_answer=expectation.right_answer)
