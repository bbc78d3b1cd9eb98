"""The items that a base model and its runs are all measured on. Built, and checked, before any weights load."""

from collections.abc import Mapping, Sequence
from typing import Any

from factual_dpo.data.splits import load_splits
from factual_dpo.errors import UserError
from factual_dpo.evaluation.benchmarks import Benchmark, build_benchmark
from factual_dpo.evaluation.held_out import SPLITS, TrainingData, pair_items, prompt_items, questions_of
from factual_dpo.evaluation.journal import Row
from factual_dpo.evaluation.subjects import Subject, refuse_changed_inputs
from factual_dpo.evaluation.suite import Generation, Suite
from factual_dpo.recipes.inputs import Inputs
from factual_dpo.recipes.recipe import Recipe
from factual_dpo.store import content_key

_UNTRAINED = TrainingData(set(), set(), set())


class Exam:
    def __init__(self, family: Sequence[Subject], suite: Suite, tasks: Mapping[str, Any], cache_dir: str | None):
        self.suite = suite
        self.warnings: list[str] = []
        self._cache_dir = cache_dir
        self._inputs: dict[str, Inputs] = {}
        self._trained_on: dict[Inputs, TrainingData] = {}
        self._pairs: dict[str, dict[str, list[Row]]] = {}
        self._base = family[0]
        for subject in family:
            if subject.recipe:
                refuse_changed_inputs(subject.recipe, self._inputs_of(subject.recipe), subject.weights)
        self._held_out = self._load_held_out()
        self.prompts = self._load_prompts(suite.generation) if suite.generation else {}
        self.benchmarks = self._build_benchmarks(tasks)
        pairs = [self.pairs(subject) for subject in family]
        if not (all(pairs) or self.prompts or self.benchmarks):
            raise UserError(
                "There is nothing to measure: no held-out pair has labels that differ. "
                "Give `--tasks`, or a `--suite` with `data`, `benchmarks` or `generation`."
            )

    def pairs(self, subject: Subject) -> dict[str, list[Row]]:
        """The held-out pairs of each split, in the tokens that the subject was trained on."""
        if not (self.suite.pairs and self._held_out):
            return {}
        weights = subject.weights
        key = content_key(weights.start, weights.revision, subject.tokens)
        if key not in self._pairs:
            tokenizer = weights.base.tokenizer()
            self._pairs[key] = {}
            for split, rows in self._held_out.items():
                if items := pair_items(rows, tokenizer, subject.tokens, self._cache_dir, self.suite.limit):
                    self._pairs[key][split] = items
                else:
                    self.warnings.append(f"No {split} pair has labels that differ, so none was evaluated.")
        return self._pairs[key]

    def held_out_prompts(self) -> dict[str, list[Any]]:
        prompts = {split: rows["prompt"][:] for split, rows in self._held_out.items() if self.suite.pairs}
        for split, items in self.prompts.items():
            prompts[split] = prompts.get(split, []) + [item["prompt"] for item in items]
        return prompts

    def training_data(self, subject: Subject) -> TrainingData:
        """What the subject trained on. A base model answers for its first run, so that all arms flag the same items."""
        if subject.recipe is None:
            return _UNTRAINED
        if (inputs := self._inputs_of(subject.recipe)) not in self._trained_on:
            self._trained_on[inputs] = TrainingData.of(inputs.splits["train"])
        return self._trained_on[inputs]

    def _inputs_of(self, recipe: Recipe) -> Inputs:
        return self._inputs.setdefault(content_key(recipe.data), Inputs(recipe))

    def _load_held_out(self) -> dict[str, Any]:
        splits: Mapping[str, Any] = {}
        if self.suite.data:
            splits = load_splits(self.suite.data, columns=self.suite.columns, apply_chat_template=self._uses_chat())
        elif self._base.recipe:
            splits = self._inputs_of(self._base.recipe).splits
        return {split: splits[split] for split in SPLITS if split in splits}

    def _uses_chat(self) -> bool:
        if self._base.recipe:
            return self._base.recipe.data.apply_chat_template
        return self._base.weights.tokenizer().chat_template is not None

    def _load_prompts(self, settings: Generation) -> dict[str, list[Row]]:
        sources: dict[str, Any] = self.suite.given_prompts() or self._held_out
        if not sources:
            raise UserError("There are no held-out prompts to answer. Name their files under `generation.prompts`.")
        as_chat = self._uses_chat()
        prompts = {split: prompt_items(rows, as_chat, self.suite.limit) for split, rows in sources.items()}
        column = settings.verifier.needed_column
        for split, items in prompts.items():
            if column and not any(column in item for item in items):
                raise UserError(
                    f"The {settings.verifier.kind} verifier needs a column `{column}`, and the {split} prompts have "
                    "none. Add it, map yours under `columns`, name other `generation.prompts`, or use a judge."
                )
        return prompts

    def _build_benchmarks(self, tasks: Mapping[str, Any]) -> list[Benchmark]:
        only = None
        if self.suite.benchmarks and self.suite.benchmarks.only_test_questions:
            if "test" not in self._held_out:
                raise UserError("`only_test_questions` needs a test split: evaluate a run, or give the suite `data`.")
            only = questions_of(self._held_out["test"]["prompt"][:])
        return [build_benchmark(name, task, self.suite.limit, only) for name, task in tasks.items()]
