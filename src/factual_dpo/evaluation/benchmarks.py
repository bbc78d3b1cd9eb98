"""Benchmarks: lm-eval writes the requests and grades the results, and the prefix tree scores them."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from factual_dpo.data.keys import question_key
from factual_dpo.data.tables import Row
from factual_dpo.errors import UserError
from factual_dpo.evaluation.journal import Journal, in_chunks
from factual_dpo.evaluation.statistics import aggregate_with_interval, mean_with_interval
from factual_dpo.store import content_key

_QUESTIONS_PER_CHUNK = 128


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

    def averages(self, metric: str) -> bool:
        """Whether the task's figure is the items' mean. A perplexity or an F1 is not."""
        from lm_eval.api.metrics import mean

        return self.task.aggregation().get(metric, mean) is mean

    def grade(self, index: int, responses: Sequence[Any]) -> Row:
        graded = self.task.process_results(self.requests[index][0].doc, list(responses))
        return {
            "metrics": {
                name: float(value) if math.isfinite(value) else None
                for name, value in graded.items()
                if self.averages(name)
            },
            "parts": {name: _plain(value) for name, value in graded.items() if not self.averages(name)},
        }

    def figures(self, rows: Sequence[Row]) -> dict[str, Any]:
        """The task's first metric as `value` and `interval`, and all of them under `metrics`."""
        prompts = [row["prompt_id"] for row in rows]
        metrics = {
            name: mean_with_interval([row["metrics"].get(name) for row in rows], prompts, name)
            for name in rows[0]["metrics"]
        }
        for name in rows[0]["parts"]:
            parts = [row["parts"][name] for row in rows]
            metrics[name] = aggregate_with_interval(self.task.aggregation()[name], parts, prompts, name)
        first = next((name for name in self.task.aggregation() if name in metrics), next(iter(metrics)))
        return {**metrics[first], "metric": first, "metrics": metrics}


def build_benchmark(name: str, task: Any, limit: int | None, only: set[str] | None = None) -> Benchmark:
    """The task's first `limit` questions, of those whose key is in `only` if that is given."""
    task.build_all_requests(limit=limit if only is None else None)
    by_question = defaultdict(list)
    for request in task.instances:
        by_question[request.doc_id].append(request)
    items, requests = [], []
    for number, asked in by_question.items():
        key = question_key(_question(task, asked[0]))
        if only is None or key in only:
            content = content_key([request.args for request in asked], asked[0].doc)
            items.append({"id": str(number), "prompt_id": key, "content": content})
            requests.append(asked)
    if not items:
        raise UserError(f"No question of `{name}` is in the data's test split. Turn `only_test_questions` off.")
    return Benchmark(name, task, items[:limit], requests[:limit])


def score_benchmarks(
    benchmarks: Sequence[Benchmark],
    folder: Path,
    weights_key: str,
    load: Callable[[], tuple[Any, Any]],
    trained_on: set[str],
    title: str,
) -> None:
    """Fill every task's journal. The tasks go together, so that a question which two of them ask is computed once."""
    from factual_dpo.evaluation.tree_lm import TreeLM

    journals = []
    for benchmark in benchmarks:
        items = [item | {"seen": item["prompt_id"] in trained_on} for item in benchmark.items]
        journals.append(Journal(folder / f"{benchmark.section}.jsonl", items, weights_key))
    missing = [set(journal.missing) for journal in journals]
    for chunk in in_chunks(sorted(set().union(*missing)), _QUESTIONS_PER_CHUNK, title):
        wanted = [[index for index in chunk if index in indices] for indices in missing]
        asked = [
            request
            for benchmark, indices in zip(benchmarks, wanted, strict=True)
            for index in indices
            for request in benchmark.requests[index]
        ]
        responses = _respond(TreeLM(*load()), asked)
        for benchmark, journal, indices in zip(benchmarks, journals, wanted, strict=True):
            results = [
                benchmark.grade(index, [responses[id(request)] for request in benchmark.requests[index]])
                | {"seen_in_training": benchmark.items[index]["prompt_id"] in trained_on}
                for index in indices
            ]
            journal.add(indices, results)


def _respond(model: Any, requests: Sequence[Any]) -> Mapping[int, Any]:
    responses: dict[int, Any] = {}
    for kind in {request.request_type for request in requests}:
        alike = [request for request in requests if request.request_type == kind]
        responses.update(zip(map(id, alike), getattr(model, kind)(alike, disable_tqdm=True), strict=True))
    return responses


def _question(task: Any, request: Any) -> str:
    """The bare question, without the task's primer: the text that training data could share with it."""
    columns = [task.config.doc_to_decontamination_query, "question", "query"]
    texts = [request.doc.get(column) for column in columns if isinstance(column, str)]
    return next((text for text in texts if isinstance(text, str)), request.args[0] or repr(request.args))


def _plain(value: Any) -> Any:
    return [_plain(part) for part in value] if isinstance(value, tuple | list) else np.asarray(value).tolist()
