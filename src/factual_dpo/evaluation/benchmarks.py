"""Benchmarks: lm-eval writes the requests and grades the results. The prefix tree scores, and the sampler replies."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from factual_dpo.answers.question import Question
from factual_dpo.answers.sampler import Sampler, SamplerSettings
from factual_dpo.answers.workers import Devices
from factual_dpo.data.keys import question_key
from factual_dpo.data.tables import Row
from factual_dpo.errors import UserError
from factual_dpo.evaluation.journal import Journal, in_chunks, with_progress
from factual_dpo.evaluation.statistics import aggregate_with_interval, mean_with_interval
from factual_dpo.evaluation.targets import Policy
from factual_dpo.evaluation.tasks import ANY_REPLY, GENERATES, build_requests, score
from factual_dpo.models.ref import Loader
from factual_dpo.models.replies import Reply
from factual_dpo.store import content_key

_QUESTIONS_PER_CHUNK = 128
_END_OF_THOUGHT = "</think>"


@dataclass(frozen=True)
class Benchmark:
    """A task's questions, built once and asked of every model."""

    name: str
    task: Any
    items: list[Row]  # `id`, `prompt_id`, and a hash of the `content`
    requests: list[list[Any]]  # lm-eval's instances, for each item

    @property
    def section(self) -> str:
        return f"benchmark-{self.name}"

    @property
    def generates(self) -> bool:
        return self.task.OUTPUT_TYPE == GENERATES

    def grade(self, indices: Sequence[int], responses: Mapping[int, Any]) -> list[Row]:
        questions = [self.requests[index] for index in indices]
        if not self.generates:
            return list(map(self._row, score(self.task, questions, responses)))
        replies = {id(request): responses[id(request)] for (request,) in questions}
        # A failed reply is graded on a stand-in, only to learn which values it lacks.
        texts = {key: ANY_REPLY if reply.error else reply.text for key, reply in replies.items()}
        return [
            self._row(values, reply.error) | {"response": reply.text}
            for values, reply in zip(score(self.task, questions, texts), replies.values(), strict=True)
        ]

    def figures(self, rows: Sequence[Row]) -> dict[str, Any]:
        """The task's first metric as `value` and `interval`, and all of them under `metrics`."""
        metrics = {}
        for kind in ("metrics", "instructions"):
            for name in dict.fromkeys(name for row in rows for name in row.get(kind, ())):
                own = [(value, row["prompt_id"]) for row in rows for value in np.ravel(row[kind].get(name))]
                metrics[name] = mean_with_interval([value for value, _ in own], [prompt for _, prompt in own], name)
        for name in dict.fromkeys(name for row in rows for name in row["parts"]):
            scored = [row for row in rows if row["parts"].get(name) is not None]
            # Resampling a corpus of replies, as for BLEU, is too slow. Taken as one prompt, it gets no interval.
            prompts = [None if self.generates else row["prompt_id"] for row in scored]
            figure = mean_with_interval([], [])
            if scored:
                figure = aggregate_with_interval(
                    self._aggregate(name), [row["parts"][name] for row in scored], prompts, name
                )
            metrics[name] = figure | {"unscored": len(rows) - len(scored)}
        for name, figure in metrics.items():
            figure["higher_is_better"] = self.task.higher_is_better().get(_without_filter(name))
        listed = (name for known in self.task.aggregation() for name in metrics if _without_filter(name) == known)
        first = next(listed, next(iter(metrics)))
        return {**metrics[first], "metric": first, "metrics": metrics}

    def _aggregate(self, metric: str) -> Any:
        from lm_eval.api.metrics import mean

        return self.task.aggregation().get(_without_filter(metric), mean)

    def _row(self, values: Mapping[str, Any], error: str | None = None) -> Row:
        """A task's figure is a mean over items, one over their `instructions`, or made of `parts`, as an F1 is."""
        from lm_eval.api.metrics import mean

        def number(value: float) -> float | None:
            return float(value) if math.isfinite(value) and not error else None

        row: Row = {"metrics": {}, "parts": {}} | ({"error": error} if error else {})
        for name, value in values.items():
            if (aggregate := self._aggregate(name)) is mean:
                row["metrics"][name] = number(value)
            elif aggregate.__name__ == "agg_inst_level_acc":  # IFEval's, of which each of its variants has a copy
                row.setdefault("instructions", {})[name] = list(map(number, value))
            else:
                row["parts"][name] = None if error else _plain(value)
        return row


def build_benchmark(
    name: str, task: Any, limit: int | None, only: set[str] | None, uses_chat: Callable[[], bool]
) -> Benchmark:
    """The task's first `limit` questions, of those whose key is in `only` if that is given."""
    items, requests = [], []
    for asked in build_requests(task, limit if only is None else None, task.OUTPUT_TYPE == GENERATES and uses_chat()):
        key = question_key(_question(task, asked[0]))
        if only is None or key in only:
            content = content_key([request.args for request in asked], asked[0].doc)
            items.append({"id": str(asked[0].doc_id), "prompt_id": key, "content": content})
            requests.append(asked)
    if not items:
        raise UserError(f"No question of `{name}` is in the data's test split. Turn `only_test_questions` off.")
    return Benchmark(name, task, items[:limit], requests[:limit])


def score_benchmarks(
    benchmarks: Sequence[Benchmark], policy: Policy, devices: Devices[Loader], trained_on: set[str]
) -> None:
    """Fill every task's journal. The tasks go together, so that a question which two of them ask is computed once."""
    journals = []
    for benchmark in benchmarks:
        items = [item | {"seen": item["prompt_id"] in trained_on} for item in benchmark.items]
        weights = policy.weights.key
        settings = (weights, policy.tokens.chat_template_kwargs) if benchmark.generates else weights
        file = policy.folder / f"{benchmark.section}.jsonl"
        journals.append(Journal(file, items, settings, usable=lambda row: "error" not in row))
    missing = [set(journal.missing) for journal in journals]
    chunks = in_chunks(sorted(set().union(*missing)), _QUESTIONS_PER_CHUNK)
    plan = [[[index for index in chunk if index in indices] for indices in missing] for chunk in chunks]
    requests = [
        [it for task, own in zip(benchmarks, wanted, strict=True) for index in own for it in task.requests[index]]
        for wanted in plan
    ]
    replies = devices.map(partial(_respond, policy), requests)
    for wanted, asked, found in zip(with_progress(plan, f"{policy.name}: benchmarks"), requests, replies, strict=True):
        responses = dict(zip(map(id, asked), found, strict=True))
        for benchmark, journal, indices in zip(benchmarks, journals, wanted, strict=True):
            results = [
                row | {"seen_in_training": benchmark.items[index]["prompt_id"] in trained_on}
                for index, row in zip(indices, benchmark.grade(indices, responses), strict=True)
            ]
            journal.add(indices, results)


def _respond(policy: Policy, loader: Loader, requests: Sequence[Any]) -> list[Any]:
    from factual_dpo.evaluation.tree_lm import TreeLM

    kinds: dict[tuple[str, str], list[Any]] = {}
    for request in requests:
        decoding = content_key(request.args[1]) if request.request_type == GENERATES else ""
        kinds.setdefault((request.request_type, decoding), []).append(request)
    responses: dict[int, Any] = {}
    for (kind, _), alike in kinds.items():
        if kind == GENERATES:
            found = _replies(policy, loader, alike)
        else:
            found = getattr(TreeLM(*loader.load(policy.weights)), kind)(alike, disable_tqdm=True)
        responses.update(zip(map(id, alike), found, strict=True))
    return [responses[id(request)] for request in requests]


def _replies(policy: Policy, loader: Loader, requests: Sequence[Any]) -> Iterator[Reply]:
    """To requests that are decoded alike: without the model's thoughts, and up to the task's first stop string."""
    from lm_eval.defaults import DEFAULT_MAX_GEN_TOKS
    from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text

    decoding = normalize_gen_kwargs(requests[0].args[1], DEFAULT_MAX_GEN_TOKS)
    stop, template_kwargs = list(filter(None, decoding["until"])), policy.tokens.chat_template_kwargs or {}
    cache_dir = policy.recipe.operation.cache_dir if policy.recipe else None
    settings = SamplerSettings(
        max_new_tokens=decoding["max_gen_toks"],
        stop=() if template_kwargs.get("enable_thinking") else tuple(stop),  # one in a thought ends nothing
        chat_template_kwargs=template_kwargs,
        cache_dir=Path(cache_dir) if cache_dir else None,
    )
    questions = [Question(request.args[0]) for request in requests]
    for (reply,) in Sampler(policy.weights, settings, loader).draw(questions, title=""):
        thought = _END_OF_THOUGHT if _END_OF_THOUGHT in (reply.text or "") else None
        yield replace(reply, text=reply.text and postprocess_generated_text(reply.text, stop, thought))


def _without_filter(metric: str) -> str:
    return metric.partition(",")[0]


def _question(task: Any, request: Any) -> str:
    """The bare question, without the task's primer: the text that training data could share with it."""
    columns = [task.config.doc_to_decontamination_query, "question", "query"]
    texts = [request.doc.get(column) for column in columns if isinstance(column, str)]
    prompt = request.args[0][-1]["content"] if isinstance(request.args[0], list) else request.args[0]
    return next((text for text in texts if isinstance(text, str)), prompt or repr(request.args))


def _plain(value: Any) -> Any:
    return [_plain(part) for part in value] if isinstance(value, tuple | list) else np.asarray(value).tolist()
