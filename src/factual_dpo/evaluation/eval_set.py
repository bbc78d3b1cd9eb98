"""The items that a base model and its runs are all measured on. Built, and checked, before any weights load."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from factual_dpo.data.tables import Row
from factual_dpo.evaluation.benchmarks import Benchmark, build_benchmark
from factual_dpo.evaluation.held_out import HeldOut, TrainingData
from factual_dpo.evaluation.stored_runs import refuse_changed, run_of
from factual_dpo.evaluation.suite import Suite
from factual_dpo.evaluation.targets import Policy
from factual_dpo.recipes.inputs import Inputs
from factual_dpo.recipes.recipe import Recipe, TokenKeys
from factual_dpo.store import content_key

_UNTRAINED = TrainingData(set(), set(), set())


class EvalSet:
    """The base model, which comes first, sets the items. A sweep's are without its plain arms' training prompts."""

    def __init__(
        self, family: Sequence[Policy], suite: Suite, tasks: Mapping[str, Any], cache_dir: str | None, of_sweep: bool
    ) -> None:
        self.suite, self.of_sweep = suite, of_sweep
        self._inputs: dict[str, Inputs] = {}
        self._trained_on: dict[Inputs, TrainingData] = {}
        self._base = base = family[0]
        self.grader = suite.generation and suite.generation.grader(cache_dir)
        for policy in family:
            if policy.recipe and (trained := policy.weights.trained) and (run := run_of(trained)):
                refuse_changed(run, policy.recipe, self._inputs_of(policy.recipe))
        inputs = self._inputs_of(base.recipe) if base.recipe else None
        self.held_out = HeldOut(suite, inputs, self._uses_chat, self.training_data(base).prompts if of_sweep else ())
        self.prompts = self.held_out.prompts
        self.benchmarks = self._build_benchmarks(tasks)
        unlike = {self._form_of(policy): policy for policy in family}
        has_pairs = suite.pairs and bool(inputs or suite.data)
        forms = [(one.weights.base.tokenizer() if has_pairs else None, self._tokens_of(one)) for one in unlike.values()]
        self._pairs = dict(zip(unlike, self.held_out.pairs(forms, cache_dir), strict=True))

    @cached_property
    def keys(self) -> dict[str, str]:
        """For each section, a hash of its items and of all that scores them. Equal keys make results comparable."""
        keys = {f"pairs-{split}": content_key(items) for split, items in self.pairs(self._base).items()}
        keys |= {benchmark.section: content_key(benchmark.items) for benchmark in self.benchmarks}
        if (settings := self.suite.generation) and self.grader:
            for split, items in self.prompts.items():
                keys[f"generation-{split}"] = content_key(items, *settings.writing, self.grader.key)
                if judge := self.suite.helpfulness:
                    keys[f"helpfulness-{split}"] = content_key(items, *settings.writing, judge.key)
        return keys

    def pairs(self, policy: Policy) -> dict[str, list[Row]]:
        """The held-out pairs of each split, in the chat template that the policy was trained with."""
        return self._pairs[self._form_of(policy)]

    def training_data(self, policy: Policy) -> TrainingData:
        """What it trained on. A base model answers for its first run, so that all arms flag the same items."""
        if policy.recipe is None:
            return _UNTRAINED
        if (inputs := self._inputs_of(policy.recipe)) not in self._trained_on:
            self._trained_on[inputs] = TrainingData.of(inputs.splits["train"])
        return self._trained_on[inputs]

    def _tokens_of(self, policy: Policy) -> TokenKeys:
        """A variant's own `max_length` would cut its answers elsewhere, and drop other pairs."""
        return replace(policy.tokens, max_length=self._base.tokens.max_length)

    def _form_of(self, policy: Policy) -> str:
        return content_key(policy.weights.name, policy.weights.revision, self._tokens_of(policy))

    def _inputs_of(self, recipe: Recipe) -> Inputs:
        return self._inputs.setdefault(content_key(recipe.data), Inputs(recipe))

    def _uses_chat(self) -> bool:
        if self._base.recipe:
            return self._base.recipe.data.apply_chat_template
        return self._base.weights.tokenizer().chat_template is not None

    def _build_benchmarks(self, tasks: Mapping[str, Any]) -> list[Benchmark]:
        settings = self.suite.benchmarks
        only = self.held_out.test_questions() if settings and settings.only_test_questions else None
        return [build_benchmark(name, task, self.suite.limit, only, self._uses_chat) for name, task in tasks.items()]
