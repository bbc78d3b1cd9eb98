"""Generation: answer held-out prompts, then have a verifier say which answers are hallucinated."""

from collections.abc import Callable, Sequence
from typing import Any

from factual_dpo.evaluation.evasions import is_echo, is_empty, is_refusal, is_repetitive
from factual_dpo.evaluation.held_out import as_text
from factual_dpo.evaluation.journal import Journal, Row
from factual_dpo.evaluation.subjects import Subject
from factual_dpo.evaluation.suite import Generation
from factual_dpo.evaluation.weights import Loader
from factual_dpo.models.chat import BATCHES_PER_CHUNK, reply_locally
from factual_dpo.models.chat_template import template_options
from factual_dpo.models.replies import Prompt, Sampling
from factual_dpo.store import notice_reuse
from factual_dpo.verifiers.rules import aggregate
from factual_dpo.verifiers.scoring import score_answers

_ANSWERS_PER_CHUNK = 128


def write_answers(
    subject: Subject, items: Sequence[Row], split: str, settings: Generation, loader: Loader
) -> list[Row]:
    """The items with a greedy `response` each. They are kept apart from their scores: a new verifier reuses them."""
    template_kwargs = subject.tokens.chat_template_kwargs or {}

    def answer(chunk: list[Row]) -> list[Row]:
        prompts = [Prompt(item["prompt"], template_options(template_kwargs, item)) for item in chunk]
        sampling = Sampling(settings.max_new_tokens)
        return [
            {"response": only.text, "tokens": only.tokens, "finished": only.finished}
            | ({"error": only.error} if only.error else {})
            for (only,) in reply_locally(*loader.load(subject.weights), prompts, sampling, settings.batch_size)
        ]

    asked = [{name: value for name, value in item.items() if name not in ("evidence", "answer")} for item in items]
    identity = subject.weights.key, settings.max_new_tokens, template_kwargs
    journal = Journal(
        subject.folder / "work" / f"answers-{split}.jsonl", asked, identity, usable=lambda row: "error" not in row
    )
    rows = journal.fill(answer, BATCHES_PER_CHUNK * settings.batch_size, f"{subject.name}: {split} answers")
    return [
        item | {name: row[name] for name in ("response", "tokens", "finished", "error") if name in row}
        for item, row in zip(items, rows, strict=True)
    ]


def verify_answers(
    subject: Subject, answers: Sequence[Row], split: str, settings: Generation, verifier: Callable[[], Any]
) -> None:
    """Fill the subject's journal. Where the verifier fails, the answer stays unscored, and is tried next time."""

    def verify(chunk: list[Row]) -> list[Row]:
        claims = [
            row for row in chunk if not (row.get("error") or is_empty(row["response"]) or is_refusal(row["response"]))
        ]
        verdicts = score_answers(verifier(), claims) if claims else []
        by_id = {row["id"]: verdict for row, verdict in zip(claims, verdicts, strict=True)}
        return [_result(row, by_id.get(row["id"]), row["id"] in echoes, settings) for row in chunk]

    def usable(row: Row) -> bool:  # the first release took an echo for a refusal
        return row["metrics"]["hallucinated"] is not None and not (row["metrics"]["refusal"] and row["id"] in echoes)

    echoes = {row["id"] for row in answers if is_echo(row["response"] or "", row["prompt"])}
    identity = settings.verifier.fingerprint(), settings.rule, settings.threshold
    journal = Journal(subject.folder / f"generation-{split}.jsonl", answers, identity, usable)
    if settings.verifier.base_url and len(journal.missing) < len(answers):
        notice_reuse(f"{subject.name}: the {split} verdicts that were given before are kept.", settings.verifier.model)
    journal.fill(verify, _ANSWERS_PER_CHUNK, f"{subject.name}: verifying {split} answers")


def _result(answer: Row, verdict: Any, is_an_echo: bool, settings: Generation) -> Row:
    response = answer["response"] or ""
    hallucinated: float | None = float(is_an_echo)  # with no verdict it claimed nothing, but an echo is a failed answer
    if verdict is not None:
        scores = verdict.step_scores
        hallucinated = float(aggregate(scores, settings.rule) < settings.threshold) if scores else None
    metrics = {
        "hallucinated": hallucinated,
        "refusal": float(is_refusal(response) and not is_an_echo),
        "empty": float(is_empty(response)),
        "repetition": float(is_repetitive(response)),
        "length": answer["tokens"],
    }
    if settings.verifier.kind == "judge":
        metrics["factuality_score"] = verdict and verdict.factuality_score
    return {
        "metrics": dict.fromkeys(metrics) if answer.get("error") else metrics,
        "prompt": as_text(answer["prompt"]),
        "response": answer["response"],
        "finished": answer["finished"],
        "step_scores": verdict and verdict.step_scores,
        "error": answer.get("error") or (verdict and verdict.error),
    }
