"""Scoring that never pays twice. Scores are kept by content, so a rerun, a shard or a new threshold finds them."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, fields
from functools import partial
from queue import Empty, SimpleQueue
from threading import Event
from typing import Any

from tqdm.auto import tqdm

from factual_dpo.data.cells import plain_text
from factual_dpo.storage import cache_folder
from factual_dpo.store import Store, content_key, notice_reuse
from factual_dpo.verifiers.interface import ScoredAnswer, Verifier, response_of
from factual_dpo.verifiers.outcomes import judge_answers
from factual_dpo.verifiers.scoring import CLAIMS, open_verifier, score_answers
from factual_dpo.verifiers.settings import VerifierSettings

Row = Mapping[str, Any]
_SCORED_COLUMNS = ("prompt", "response", "steps", "evidence", "answer")


def score_with_cache(settings: VerifierSettings, rows: Sequence[Row]) -> list[ScoredAnswer]:
    return judge_answers(settings, rows, partial(_verifiers_scores, settings))


def _verifiers_scores(settings: VerifierSettings, rows: Sequence[Row]) -> list[ScoredAnswer]:
    """No model loads if every answer is there. Only an endpoint's failures are tried again: others would recur."""
    folder = cache_folder(settings.cache_dir) / "scores" / settings.fingerprint()
    keys = [_key(row) for row in rows]
    by_key = dict(zip(keys, rows, strict=True))
    store = Store.shared(folder, by_key)
    results = {
        key: ScoredAnswer(**{field.name: record[field.name] for field in fields(ScoredAnswer) if field.name in record})
        for key, record in store.records.items()
    }
    if results:
        found = f"{len(results):,} of {len(by_key):,} distinct answers were scored before, and come from {folder}."
        notice_reuse(found, settings.model)

    wanted = [key for key in by_key if key not in results]
    size = 16 * settings.concurrency if settings.base_url else 4 * settings.batch_size
    with tqdm(total=len(by_key), initial=len(results), desc="Scoring", unit="answer", disable=not wanted) as progress:

        def score_chunk(verifier: Verifier, chunk: list[str]) -> None:
            scored = dict(zip(chunk, score_answers(verifier, [by_key[key] for key in chunk]), strict=True))
            store.add({key: asdict(each) for key, each in scored.items() if not (each.error and settings.base_url)})
            results.update(scored)
            progress.update(len(chunk))

        if chunks := [wanted[start : start + size] for start in range(0, len(wanted), size)]:
            verifiers = [open_verifier(settings, device) for device in _devices(settings)[: len(chunks)]]
            _share_out(chunks, verifiers, score_chunk)
    return [results[key] for key in keys]


def _key(row: Row) -> str:
    if row.get("response") and response_of(row) != plain_text(row["response"]):  # the first release scored every turn
        row = {**row, "response": response_of(row)}
    return content_key([row.get(column) for column in _SCORED_COLUMNS], *([row[CLAIMS]] if CLAIMS in row else []))


def _devices(settings: VerifierSettings) -> Sequence[str | None]:
    if not settings.loads_weights:
        return [None]
    from factual_dpo.models.loading import visible_devices

    return visible_devices()


def _share_out(
    chunks: list[list[str]], verifiers: list[Verifier], score_chunk: Callable[[Verifier, list[str]], None]
) -> None:
    """Each device takes the next chunk when it is free. The first works in this thread, where Ctrl-C arrives."""
    waiting: SimpleQueue[list[str]] = SimpleQueue()
    for chunk in chunks:
        waiting.put(chunk)
    ended = Event()

    def work(verifier: Verifier) -> None:
        try:
            while not ended.is_set():
                score_chunk(verifier, waiting.get_nowait())
        except Empty:
            pass
        finally:
            ended.set()

    with ThreadPoolExecutor(len(verifiers)) as pool:
        others = [pool.submit(work, verifier) for verifier in verifiers[1:]]
        work(verifiers[0])
        for other in others:
            other.result()
