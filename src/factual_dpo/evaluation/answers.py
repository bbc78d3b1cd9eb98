"""Generation: answer held-out prompts, then have a verifier say which are right, declined or hallucinated."""

from collections.abc import Callable, Sequence
from typing import Any

from factual_dpo.console import notice_once
from factual_dpo.data.cells import plain_text
from factual_dpo.evaluation.held_out import FOR_THE_VERIFIER, as_text
from factual_dpo.evaluation.journal import Journal, Row
from factual_dpo.evaluation.subjects import Subject
from factual_dpo.evaluation.suite import Generation
from factual_dpo.evaluation.weights import Loader
from factual_dpo.models.chat import BATCHES_PER_CHUNK, reply_locally
from factual_dpo.models.chat_template import template_options
from factual_dpo.models.replies import Prompt, Sampling
from factual_dpo.models.vllm import VllmServer
from factual_dpo.store import notice_reuse
from factual_dpo.verifiers.claims import claim_of, is_copy, is_echo, is_empty, is_refusal, is_repetitive
from factual_dpo.verifiers.interface import ScoredAnswer
from factual_dpo.verifiers.outcomes import OUTCOMES, declining_if_empty, is_answerable, judge_answers, outcome_of
from factual_dpo.verifiers.rules import Threshold
from factual_dpo.verifiers.scoring import score_answers
from factual_dpo.verifiers.spans import failed_sentences

_ANSWERS_PER_CHUNK = 128


def write_answers(
    subject: Subject, items: Sequence[Row], split: str, settings: Generation, loader: Loader
) -> list[Row]:
    """The items with a greedy `response` each. They are kept apart from their scores: a new verifier reuses them."""
    template_kwargs = subject.tokens.chat_template_kwargs or {}

    def answer(chunk: list[Row]) -> list[Row]:
        prompts = [Prompt(item["prompt"], template_options(template_kwargs, item)) for item in chunk]
        sampling = Sampling(settings.max_new_tokens)
        if settings.vllm_url:
            replies = _server_of(subject, settings.vllm_url).sample(prompts, sampling)
        else:
            replies = reply_locally(*loader.load(subject.weights), prompts, sampling, settings.batch_size)
        return [
            {"response": only.text, "tokens": only.tokens, "finished": only.finished}
            | ({"error": only.error} if only.error else {})
            for (only,) in replies
        ]

    asked = [{name: value for name, value in item.items() if name not in FOR_THE_VERIFIER} for item in items]
    identity = subject.weights.key, *settings.writing, template_kwargs
    journal = Journal(
        subject.folder / "work" / f"answers-{split}.jsonl", asked, identity, usable=lambda row: "error" not in row
    )
    # Prompts that open alike are read together.
    rows = journal.fill(
        answer, BATCHES_PER_CHUNK * settings.batch_size, f"{subject.name}: {split} answers", by="prompt"
    )
    return [
        item | {name: row[name] for name in ("response", "tokens", "finished", "error") if name in row}
        for item, row in zip(items, rows, strict=True)
    ]


def _server_of(subject: Subject, url: str) -> VllmServer:
    weights = subject.weights
    if weights.four_bit:
        notice_once("These runs trained on 4-bit weights. The answers come from the weights as the server loaded them.")
    cache_dir = subject.recipe.operation.cache_dir if subject.recipe else None
    return VllmServer(url, weights.files, weights.tokenizer(), cache_dir)


def verify_answers(
    subject: Subject, answers: Sequence[Row], split: str, settings: Generation, verifier: Callable[[], Any]
) -> None:
    """Fill the subject's journal. Where the verifier fails, the answer stays unscored, and is tried next time."""

    def verify(chunk: list[Row]) -> list[Row]:
        said = [row for row in chunk if not row.get("error")]
        asked = list(map(declining_if_empty, said))
        verdicts = judge_answers(settings.verifier, asked, lambda rows: score_answers(verifier(), rows))
        by_id = {row["id"]: verdict for row, verdict in zip(said, verdicts, strict=True)}
        return [_result(row, by_id.get(row["id"]), settings) for row in chunk]

    def usable(row: Row) -> bool:
        if "right" not in row["metrics"] and _is_judged_otherwise_now(by_item[row["id"]]):
            return False
        return row["metrics"]["hallucinated"] is not None

    by_item = {row["id"]: row for row in answers}
    identity = settings.verifier.fingerprint(), settings.rule, settings.threshold
    journal = Journal(subject.folder / f"generation-{split}.jsonl", answers, identity, usable)
    if settings.verifier.base_url and len(journal.missing) < len(answers):
        notice_reuse(f"{subject.name}: the {split} verdicts that were given before are kept.", settings.verifier.model)
    journal.fill(verify, _ANSWERS_PER_CHUNK, f"{subject.name}: verifying {split} answers")


def _is_judged_otherwise_now(answer: Row) -> bool:
    """The first release failed greetings, passed copies, and took an echo or a hedged guess for a refusal."""
    response = answer["response"] or ""
    return (
        claim_of(response) != response or is_refusal(response) or is_copy(response, plain_text(answer.get("evidence")))
    )


def _result(answer: Row, verdict: ScoredAnswer | None, settings: Generation) -> Row:
    response = answer["response"] or ""
    chosen = Threshold(settings.rule, settings.threshold)
    outcome = verdict and outcome_of(verdict, chosen)
    metrics: dict[str, Any] = {
        **{str(name): float(name == outcome) if outcome else None for name in OUTCOMES},
        "refusal": float(is_refusal(response) and not is_echo(response, answer["prompt"])),
        "empty": float(is_empty(response)),
        "repetition": float(is_repetitive(response)),
        "length": answer["tokens"],
    }
    if settings.verifier.kind == "judge":
        metrics["factuality_score"] = verdict and verdict.factuality_score
    return {
        "metrics": dict.fromkeys(metrics) if answer.get("error") else metrics,
        "prompt": as_text(answer["prompt"]),
        **{name: answer[name] for name in ("question", "evidence", "answer") if name in answer},
        "response": answer["response"],
        "false_spans": failed_sentences(response, verdict, chosen) if verdict else [],
        "finished": answer["finished"],
        "answerable": verdict and is_answerable(verdict),
        "step_scores": verdict and verdict.step_scores,
        "error": answer.get("error") or (verdict and verdict.error),
    }
