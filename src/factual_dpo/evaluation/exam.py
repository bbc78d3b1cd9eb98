"""The items that a base model and its runs are all measured on. Built, and checked, before any weights load."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from factual_dpo.data.splits import load_splits, prompt_key
from factual_dpo.errors import UserError
from factual_dpo.evaluation.benchmarks import Benchmark, build_benchmark
from factual_dpo.evaluation.held_out import (
    SPLITS,
    TrainingData,
    as_text,
    pair_items,
    prompt_items,
    question_key,
    questions_of,
)
from factual_dpo.evaluation.journal import Row
from factual_dpo.evaluation.subjects import Subject, refuse_changed_inputs
from factual_dpo.evaluation.suite import Generation, Suite
from factual_dpo.recipes.inputs import Inputs
from factual_dpo.recipes.recipe import Recipe, TokenKeys
from factual_dpo.store import content_key

_UNTRAINED = TrainingData(set(), set(), set())


class HeldOut:
    """A suite's validation and test items. It needs no trained run, so a sweep checks it before it trains.

    `leave_out` holds the `question_key` of each prompt that is not to be asked.
    """

    def __init__(
        self, suite: Suite, inputs: Inputs | None, uses_chat: Callable[[], bool], leave_out: Collection[str] = ()
    ) -> None:
        self._suite = suite
        splits: Mapping[str, Any] = {}
        if suite.data:
            splits = load_splits(suite.data, columns=suite.columns, apply_chat_template=uses_chat())
        elif inputs:
            splits = inputs.splits
        self._rows = {split: splits[split] for split in SPLITS if split in splits}
        if suite.benchmarks and suite.benchmarks.only_test_questions and "test" not in self._rows:
            raise UserError("`only_test_questions` needs a test split: evaluate a run, or give the suite `data`.")
        prompts = self._load_prompts(suite.generation, uses_chat()) if suite.generation else {}

        asked = {split: rows["prompt"][:] for split, rows in self._rows.items() if suite.pairs}
        for split, items in prompts.items():
            asked[split] = [*asked.get(split, []), *(item["prompt"] for item in items)]
        keys = {split: {prompt_key(one): question_key(as_text(one)) for one in own} for split, own in asked.items()}
        self._kept = {
            split: {prompt_id: key for prompt_id, key in own.items() if key not in leave_out}
            for split, own in keys.items()
        }
        self.left_out = {split: count for split in keys if (count := len(keys[split]) - len(self._kept[split]))}
        self.emptied = [split for split in self.left_out if not self._kept[split]]
        self.prompts = self._first({split: self._without_left_out(split, items) for split, items in prompts.items()})
        self.warnings = [
            f"{count} {split} prompts were also in the training data, so they are left out for every arm."
            for split, count in self.left_out.items()
        ]

    def pairs(self, forms: Sequence[tuple[Any, TokenKeys]], cache_dir: str | None) -> list[dict[str, list[Row]]]:
        """For each tokenizer with its keys, the pairs of each split. They are the same pairs in every form."""
        found: list[dict[str, list[Row]]] = [{} for _ in forms]
        for split, rows in self._rows.items() if self._suite.pairs else ():
            versions = [self._without_left_out(split, pair_items(rows, *form, cache_dir, None)) for form in forms]
            shared = set.intersection(*({item["id"] for item in items} for items in versions))
            for own, items in zip(found, versions, strict=True):
                own[split] = [item for item in items if item["id"] in shared]
            if not shared and split not in self.emptied:
                self.warnings.append(f"No {split} pair has labels that differ, so none was evaluated.")
        if not (any(found[0].values()) or self.prompts or self._suite.benchmarks):
            if self.emptied:
                raise UserError(f"There is nothing to measure: {self.all_trained_on()}")
            cause = "no held-out pair has labels that differ" if self._rows else "there is no validation or test split"
            raise UserError(
                f"There is nothing to measure: {cause}. Name a suite with `data`, `benchmarks` or `generation`: "
                "as `suite` in a sweep file, or as `--suite` to `eval`."
            )
        return list(map(self._first, found))

    def all_trained_on(self) -> str:
        """What is wrong with the `emptied` splits, and the way out."""
        return (
            f"every {' and '.join(self.emptied)} prompt is also in the training data. "
            "Hold out other prompts, or name a suite whose `data` or `generation.prompts` does."
        )

    def seen_in(self, trained_on: Collection[str]) -> dict[str, int]:
        """How many of each split's prompts have one of these keys."""
        counts = {split: sum(key in trained_on for key in own.values()) for split, own in self._kept.items()}
        return {split: count for split, count in counts.items() if count}

    def test_questions(self) -> set[str]:
        return questions_of(self._rows["test"]["prompt"][:])

    def _without_left_out(self, split: str, items: Sequence[Row]) -> list[Row]:
        return [item for item in items if item["prompt_id"] in self._kept[split]]

    def _first(self, splits: Mapping[str, list[Row]]) -> dict[str, list[Row]]:
        return {split: items[: self._suite.limit] for split, items in splits.items() if items}

    def _load_prompts(self, settings: Generation, as_chat: bool) -> dict[str, list[Row]]:
        sources: dict[str, Any] = self._suite.given_prompts() or self._rows
        if not sources:
            raise UserError("There are no held-out prompts to answer. Name their files under `generation.prompts`.")
        prompts = {split: prompt_items(rows, as_chat, None) for split, rows in sources.items()}
        column = settings.verifier.needed_column
        for split, items in prompts.items():
            if column and not any(column in item for item in items):
                raise UserError(
                    f"The {settings.verifier.kind} verifier needs a column `{column}`, and the {split} prompts have "
                    "none. Add it, map yours under `columns`, name other `generation.prompts`, or use a judge."
                )
        return prompts


class Exam:
    """The first subject, the base model, sets the items. A sweep's are without the prompts of its plain arms' data."""

    def __init__(
        self, family: Sequence[Subject], suite: Suite, tasks: Mapping[str, Any], cache_dir: str | None, of_sweep: bool
    ) -> None:
        self.suite, self.of_sweep = suite, of_sweep
        self._inputs: dict[str, Inputs] = {}
        self._trained_on: dict[Inputs, TrainingData] = {}
        self._base = base = family[0]
        for subject in family:
            if subject.recipe:
                refuse_changed_inputs(subject.recipe, self._inputs_of(subject.recipe), subject.weights)
        inputs = self._inputs_of(base.recipe) if base.recipe else None
        self.held_out = HeldOut(suite, inputs, self._uses_chat, self.training_data(base).prompts if of_sweep else ())
        self.prompts = self.held_out.prompts
        self.benchmarks = self._build_benchmarks(tasks)
        unlike = {self._form_of(subject): subject for subject in family}
        has_pairs = suite.pairs and bool(inputs or suite.data)
        forms = [(one.weights.base.tokenizer() if has_pairs else None, self._tokens_of(one)) for one in unlike.values()]
        self._pairs = dict(zip(unlike, self.held_out.pairs(forms, cache_dir), strict=True))

    @cached_property
    def keys(self) -> dict[str, str]:
        """For each section, a hash of its items and of all that scores them. Equal keys make results comparable."""
        keys = {f"pairs-{split}": content_key(items) for split, items in self.pairs(self._base).items()}
        keys |= {benchmark.section: content_key(benchmark.items) for benchmark in self.benchmarks}
        if settings := self.suite.generation:
            scoring = settings.verifier.fingerprint(), settings.rule, settings.threshold
            for split, items in self.prompts.items():
                keys[f"generation-{split}"] = content_key(items, *settings.writing, scoring)
                if judge := self.suite.helpfulness:
                    keys[f"helpfulness-{split}"] = content_key(items, *settings.writing, judge.model_dump())
        return keys

    def pairs(self, subject: Subject) -> dict[str, list[Row]]:
        """The held-out pairs of each split, in the chat template that the subject was trained with."""
        return self._pairs[self._form_of(subject)]

    def training_data(self, subject: Subject) -> TrainingData:
        """What the subject trained on. A base model answers for its first run, so that all arms flag the same items."""
        if subject.recipe is None:
            return _UNTRAINED
        if (inputs := self._inputs_of(subject.recipe)) not in self._trained_on:
            self._trained_on[inputs] = TrainingData.of(inputs.splits["train"])
        return self._trained_on[inputs]

    def _tokens_of(self, subject: Subject) -> TokenKeys:
        """A variant's own `max_length` would cut its answers elsewhere, and drop other pairs."""
        return replace(subject.tokens, max_length=self._base.tokens.max_length)

    def _form_of(self, subject: Subject) -> str:
        return content_key(subject.weights.start, subject.weights.revision, self._tokens_of(subject))

    def _inputs_of(self, recipe: Recipe) -> Inputs:
        return self._inputs.setdefault(content_key(recipe.data), Inputs(recipe))

    def _uses_chat(self) -> bool:
        if self._base.recipe:
            return self._base.recipe.data.apply_chat_template
        return self._base.weights.tokenizer().chat_template is not None

    def _build_benchmarks(self, tasks: Mapping[str, Any]) -> list[Benchmark]:
        settings = self.suite.benchmarks
        only = self.held_out.test_questions() if settings and settings.only_test_questions else None
        return [build_benchmark(name, task, self.suite.limit, only) for name, task in tasks.items()]
