"""Scoring that never pays twice, on every GPU. Scores are kept by content, so a rerun or a shard finds them."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, fields
from functools import partial
from operator import methodcaller
from typing import TypeVar

from tqdm.auto import tqdm

from factual_dpo.answers.workers import Devices
from factual_dpo.models.ref import free_memory
from factual_dpo.storage import cache_folder
from factual_dpo.store import Store, content_key, notice_reuse
from factual_dpo.verifiers.interface import Answer, ScoredAnswer, Verifier
from factual_dpo.verifiers.settings import VerifierSettings

MAX_ANSWER_CHARACTERS = 200_000
MAX_EVIDENCE_CHARACTERS = 1_000_000

Result = TypeVar("Result")


class _Holder:
    """The verifier on one device. It opens at its first use."""

    def __init__(self, settings: VerifierSettings, device: str | None = None) -> None:
        self._settings, self._device = settings, device
        # A user's code is taken now, as it is in the key: they may edit it while we sample.
        self._verifier = settings.verifier_class.open(settings) if settings.is_users_code else None

    def do(self, job: Callable[[Verifier], Result]) -> Result:
        self._verifier = self._verifier or self._settings.verifier_class.open(self._settings, self._device)
        return job(self._verifier)

    def release(self) -> None:
        if self._verifier and self._settings.loads_weights:
            self._verifier = None
            free_memory()


class Scorer:
    def __init__(self, settings: VerifierSettings) -> None:
        self._settings, self.key = settings, settings.key
        self._here = _Holder(settings)
        self._devices = Devices(self._here, partial(_Holder, settings) if settings.loads_weights else None)
        self._has_scored = False

    def score(self, answers: Sequence[Answer]) -> list[ScoredAnswer]:
        """No model loads if every answer is in the cache. A failure is kept too, unless a new try might succeed."""
        settings, folder = self._settings, cache_folder(self._settings.cache_dir) / "scores" / self.key
        keys = [content_key(*(getattr(answer, field.name) for field in fields(Answer))) for answer in answers]
        by_key = dict(zip(keys, answers, strict=True))
        store = Store.shared(folder, by_key)
        results = {key: ScoredAnswer(**record["scored"]) for key, record in store.records.items()}
        if results and not self._has_scored:
            found = f"{len(results):,} of {len(by_key):,} distinct answers were scored before, and come from {folder}."
            notice_reuse(found, settings.model)
        self._has_scored = True
        for key, answer in by_key.items():
            results |= {key: ScoredAnswer(answer.steps, None, fault)} if (fault := _fault(answer, settings)) else {}

        wanted = [key for key in by_key if key not in results]
        size = 16 * settings.concurrency if settings.base_url else 4 * settings.batch_size
        may_pass = settings.base_url or settings.verifier_class.fails_by_chance
        chunks = [wanted[start : start + size] for start in range(0, len(wanted), size)]
        jobs = [methodcaller("score", [by_key[key] for key in chunk]) for chunk in chunks]
        with tqdm(total=len(by_key), initial=len(results), desc="Scoring", unit="answer", disable=not wanted) as bar:
            for chunk, found in zip(chunks, self._devices.map(_Holder.do, jobs), strict=True):
                scored = dict(zip(chunk, map(_checked, found), strict=True))
                lasting = {key: it for key, it in scored.items() if not (may_pass and (it.error or it.provisional))}
                store.add({key: {"scored": asdict(it)} for key, it in lasting.items()})
                results.update(scored)
                bar.update(len(chunk))
        return [results[key] for key in keys]

    def ask(self, job: Callable[[Verifier], Result]) -> Result:
        """Of a verifier that scores too, since a card may not hold it twice."""
        (result,) = self._devices.map(_Holder.do, [job])
        return result

    def release(self) -> None:
        self._devices.close()
        self._here.release()


def _fault(answer: Answer, settings: VerifierSettings) -> str | None:
    if not any(step.strip() for step in answer.steps):
        return "the answer is empty, so it has no steps"
    if len(answer.response) > MAX_ANSWER_CHARACTERS:
        return f"the answer is longer than the limit of {MAX_ANSWER_CHARACTERS:,} characters"
    if len(answer.evidence) > MAX_EVIDENCE_CHARACTERS:
        return f"the evidence is longer than the limit of {MAX_EVIDENCE_CHARACTERS:,} characters"
    is_settled = answer.gold or answer.answerable is False or answer.empty_search  # by the row itself
    if settings.verifier_class.needs == "evidence" and not (answer.evidence or is_settled):
        return "the row has no `evidence`"
    if settings.verifier_class.needs == "answer" and not is_settled:
        return "the row has no gold `answer`"
    return None


def _checked(scored: ScoredAnswer) -> ScoredAnswer:
    if scored.step_scores is None:
        return scored
    if len(scored.step_scores) != len(scored.steps):
        return ScoredAnswer(scored.steps, None, "the verifier did not give one score a step")
    if not all(0 <= score <= 1 for score in scored.step_scores):
        return ScoredAnswer(scored.steps, None, "the verifier gave NaN or a score outside [0, 1]; try `dtype` float32")
    return scored
