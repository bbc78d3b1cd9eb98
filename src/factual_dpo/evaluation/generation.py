"""Generation: answer held-out prompts, then have a verifier say which are right, declined or hallucinated."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from factual_dpo.answers.grader import Grader
from factual_dpo.answers.judged import OUTCOMES, Judged
from factual_dpo.answers.question import Question
from factual_dpo.answers.sampler import Sampler, SamplerSettings, draw_ahead
from factual_dpo.answers.wording_measures import copied_share, is_repetitive
from factual_dpo.answers.workers import Devices
from factual_dpo.data.tables import Row
from factual_dpo.errors import UserError
from factual_dpo.evaluation.eval_set import EvalSet
from factual_dpo.evaluation.held_out import FOR_THE_VERIFIER, as_text
from factual_dpo.evaluation.journal import Journal
from factual_dpo.evaluation.suite import Generation
from factual_dpo.evaluation.targets import Policy
from factual_dpo.models.ref import Loader, ModelRef
from factual_dpo.models.replies import Reply
from factual_dpo.store import notice_reuse
from factual_dpo.verifiers.markup import is_empty

_OF_A_REPLY = ("response", "finished", "error", "tokens")  # in the order of its fields


def write_answers(policy: Policy, items: Sequence[Row], split: str, settings: Generation, loader: Loader) -> list[Row]:
    """The items with a greedy `response` each. They are kept apart from their scores: a new verifier reuses them."""
    sampler = _sampler(policy, settings, loader)

    def answer(missing: list[Row]) -> list[Row]:
        return [
            {"response": only.text, "tokens": only.tokens, "finished": only.finished}
            | ({"error": only.error} if only.error else {})
            for (only,) in sampler.draw(list(map(_question, missing)), f"Answering the {split} prompts")
        ]

    rows = _journal(policy, items, split, settings).fill(answer)
    return [item | {name: row.get(name) for name in _OF_A_REPLY} for item, row in zip(items, rows, strict=True)]


def answer_ahead(
    family: Sequence[Policy], eval_set: EvalSet, devices: Devices[Loader], shard: str | None = None
) -> None:
    """Spread over devices, or over an array's tasks, the answers that are still missing."""
    if not (settings := eval_set.suite.generation):
        return

    def missing(policy: Policy) -> list[Question]:
        journals = (_journal(policy, items, split, settings) for split, items in eval_set.prompts.items())
        return [_question(dict(item)) for journal in journals for item in journal.unfinished()]

    draw_ahead(
        [(_sampler(policy, settings, None), own) for policy in family if (own := missing(policy))], devices, shard
    )


def _journal(policy: Policy, items: Sequence[Row], split: str, settings: Generation) -> Journal:
    asked = [{name: value for name, value in item.items() if name not in FOR_THE_VERIFIER} for item in items]
    identity = policy.weights.key, *settings.writing, policy.tokens.chat_template_kwargs or {}
    return Journal(policy.folder / "work" / f"answers-{split}.jsonl", asked, identity, lambda row: "error" not in row)


def _sampler(policy: Policy, settings: Generation, loader: Loader | None) -> Sampler:
    if settings.vllm_url:
        refuse_other_weights(policy.weights)
    own = settings.model_dump(include={"batch_size"}, exclude_unset=True)
    own |= settings.model_dump(include={"max_new_tokens", "vllm_url"})
    own |= {"cache_dir": policy.recipe and policy.recipe.operation.cache_dir, "cache_tag": settings.verifier.cache_tag}
    own |= {"chat_template_kwargs": policy.tokens.chat_template_kwargs or {}}
    return Sampler(policy.weights, SamplerSettings.of(own), loader)


def refuse_other_weights(weights: ModelRef) -> None:
    """A vLLM server has the base as it is stored, so a verdict from there must be about that base."""
    if weights.four_bit or weights.options:
        key = "load_in_4bit" if weights.four_bit else "model_init_kwargs"
        raise UserError(
            f"With `{key}`, {weights.name} trains on other weights than a vLLM server has, so its answers would not "
            f"be those of the exported model. Train without `{key}`, or unset `vllm_url`."
        )


def grade_answers(policy: Policy, answers: Sequence[Row], section: str, grader: Grader) -> None:
    """Fill the policy's journal. Where the verifier fails, the answer stays unscored, and is tried next time."""

    def grade(missing: list[Row]) -> list[Row]:
        replies = [Reply(*(row[name] for name in _OF_A_REPLY)) for row in missing]
        return [_result(answer, grader) for answer in grader.grade(list(map(_question, missing)), replies)]

    file = policy.folder / f"{section}.jsonl"
    journal = Journal(
        file, answers, grader.key, lambda row: row["metrics"]["hallucinated"] is not None and "provisional" not in row
    )
    if grader.settings.base_url and len(journal.missing) < len(answers):
        notice_reuse(
            f"{policy.name}: the verdicts in {section} that were given before are kept.", grader.settings.model
        )
    journal.fill(grade)


def _question(item: Row) -> Question:
    return replace(Question.of(item), messages=item["prompt"])  # it is final already, and may be raw text


def _result(answer: Judged, grader: Grader) -> Row:
    question, reply, text = answer.question, answer.reply, answer.text
    metrics: dict[str, Any] = {
        **{name: None if answer.outcome == "unscored" else float(name == answer.outcome) for name in OUTCOMES},
        "refusal": float(any(part.kind == "decline" for part in answer.parts) and not is_empty(text)),
        "empty": float(is_empty(text)),
        "repetition": float(is_repetitive(text)),
        "length": reply.tokens,
        **({"copied": copied_share(text, " ".join(question.evidence))} if question.evidence else {}),
        **({"factuality_score": answer.factuality_score} if grader.settings.verifier_class.rates else {}),
        **({} if answer.completeness is None else {"completeness": answer.completeness}),
    }
    return {
        "metrics": dict.fromkeys(metrics) if reply.error else metrics,
        "prompt": as_text(question.messages),
        **{name: question.extra[name] for name in ("question", "evidence", "answer") if name in question.extra},
        "response": reply.text,
        "false_spans": answer.failed_sentences,
        "finished": reply.finished,
        "answerable": answer.answerable,
        "step_scores": answer.step_scores,
        "error": answer.error,
        **({"reviewed": True} if answer.verdict else {}),
        **({"provisional": True} if answer.provisional else {}),
    }
