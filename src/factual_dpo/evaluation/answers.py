"""Generation: answer held-out prompts, then have a verifier say which answers are hallucinated."""

from collections.abc import Callable, Sequence
from typing import Any

from factual_dpo.evaluation.evasions import is_empty, is_refusal, is_repetitive
from factual_dpo.evaluation.held_out import as_text
from factual_dpo.evaluation.journal import Journal, Row
from factual_dpo.evaluation.subjects import Subject
from factual_dpo.evaluation.suite import Generation
from factual_dpo.evaluation.weights import Loader
from factual_dpo.verifiers.aggregation import aggregate
from factual_dpo.verifiers.base import score_answers

_BATCHES_PER_CHUNK = 4  # enough prompts to sort into batches of like length
_ANSWERS_PER_CHUNK = 128


def write_answers(
    subject: Subject, items: Sequence[Row], split: str, settings: Generation, loader: Loader
) -> list[Row]:
    """The items with a greedy `response` each. They are kept apart from their scores: a new verifier reuses them."""
    template_kwargs = subject.tokens.chat_template_kwargs or {}

    def answer(chunk: list[Row]) -> list[Row]:
        from factual_dpo.models.chat_template import prompt_token_ids, template_options
        from factual_dpo.models.generation import generate

        model, tokenizer = loader.load(subject.weights)
        prompts = [
            prompt_token_ids(tokenizer, item["prompt"], template_options(template_kwargs, item)) for item in chunk
        ]
        answers = generate(
            model, tokenizer, prompts, max_new_tokens=settings.max_new_tokens, batch_size=settings.batch_size
        )
        return [{"response": only.text, "tokens": only.tokens, "finished": only.finished} for (only,) in answers]

    asked = [{name: value for name, value in item.items() if name not in ("evidence", "answer")} for item in items]
    identity = subject.weights.key, settings.max_new_tokens, template_kwargs
    journal = Journal(subject.folder / "work" / f"answers-{split}.jsonl", asked, identity)
    rows = journal.fill(answer, _BATCHES_PER_CHUNK * settings.batch_size, f"{subject.name}: {split} answers")
    return [
        item | {name: row[name] for name in ("response", "tokens", "finished")}
        for item, row in zip(items, rows, strict=True)
    ]


def verify_answers(
    subject: Subject, answers: Sequence[Row], split: str, settings: Generation, verifier: Callable[[], Any]
) -> None:
    """Fill the subject's journal. Where the verifier fails, the answer stays unscored, and is tried next time."""

    def verify(chunk: list[Row]) -> list[Row]:
        claims = [row for row in chunk if not is_empty(row["response"]) and not is_refusal(row["response"])]
        verdicts = score_answers(verifier(), claims) if claims else []
        by_id = {row["id"]: verdict for row, verdict in zip(claims, verdicts, strict=True)}
        return [_result(row, by_id.get(row["id"]), settings) for row in chunk]

    identity = settings.verifier.fingerprint(), settings.rule, settings.threshold
    journal = Journal(
        subject.folder / f"generation-{split}.jsonl",
        answers,
        identity,
        usable=lambda row: row["metrics"]["hallucinated"] is not None,
    )
    journal.fill(verify, _ANSWERS_PER_CHUNK, f"{subject.name}: verifying {split} answers")


def _result(answer: Row, verdict: Any, settings: Generation) -> Row:
    response = answer["response"]
    hallucinated: float | None = 0.0  # with no verdict, it claimed nothing
    if verdict is not None:
        scores = verdict.step_scores
        hallucinated = float(aggregate(scores, settings.rule) < settings.threshold) if scores else None
    metrics = {
        "hallucinated": hallucinated,
        "refusal": float(is_refusal(response)),
        "empty": float(is_empty(response)),
        "repetition": float(is_repetitive(response)),
        "length": answer["tokens"],
    }
    if settings.verifier.kind == "judge":
        metrics["factuality_score"] = verdict and verdict.factuality_score
    return {
        "metrics": metrics,
        "prompt": as_text(answer["prompt"]),
        "response": response,
        "finished": answer["finished"],
        "step_scores": verdict and verdict.step_scores,
        "error": verdict and verdict.error,
    }
