"""The items that every arm is measured on, and the questions that a run trained on."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from factual_dpo.data.cells import is_blank
from factual_dpo.data.keys import asked_in, instructions, question_key
from factual_dpo.data.prompts import conversation_of, in_our_names, with_empty_searches
from factual_dpo.data.splits import HELD_OUT, load_splits, prompt_key
from factual_dpo.data.tables import Row
from factual_dpo.errors import UserError
from factual_dpo.evaluation.suite import Generation, Suite
from factual_dpo.recipes.inputs import Inputs
from factual_dpo.recipes.recipe import TokenKeys
from factual_dpo.verifiers.settings import verifier_settings

FOR_THE_VERIFIER = ("evidence", "answer", "question", "answerable", "key_points")  # the model sees none of these


@dataclass(frozen=True)
class TrainingData:
    questions: set[str]  # see `questions_of`
    prompts: set[str]  # the `question_key` of each whole prompt, and of what it asks
    labelled_by: set[tuple[str, str | None]]  # the kind and the model of each verifier

    @classmethod
    def of(cls, rows: Any) -> "TrainingData":
        labellers: set[tuple[str, str | None]] = set()
        if "label_verifier" in rows.column_names:
            models = rows["label_model"][:] if "label_model" in rows.column_names else [None] * len(rows)
            labellers = {(kind, model or None) for kind, model in zip(rows["label_verifier"][:], models, strict=True)}
        asked = dict(map(_keys_of, _asking(rows)))
        prompts = {*asked, *(set(asked.values()) - instructions(asked.values()))}
        return cls(questions_of(rows["prompt"][:]), prompts, labellers)


class HeldOut:
    """A suite's validation and test items. It needs no trained run, so a sweep checks it before it trains.

    `leave_out` holds the `question_key` of each prompt and each question that is not to be asked.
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
        self._rows = {split: splits[split] for split in HELD_OUT if split in splits}
        if suite.benchmarks and suite.benchmarks.only_test_questions and "test" not in self._rows:
            raise UserError("`only_test_questions` needs a test split: evaluate a run, or give the suite `data`.")
        prompts = self._load_prompts(suite.generation, uses_chat()) if suite.generation else {}

        asked = {split: _asking(rows) for split, rows in self._rows.items() if suite.pairs}
        for split, items in prompts.items():
            asked[split] = [*asked.get(split, []), *items]
        keys = {split: {prompt_key(row["prompt"]): set(_keys_of(row)) for row in own} for split, own in asked.items()}
        self._kept = {
            split: {prompt_id: both for prompt_id, both in own.items() if not any(key in leave_out for key in both)}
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
            versions = [self._without_left_out(split, pair_items(rows, *form, cache_dir)) for form in forms]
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
        counts = {
            split: sum(any(key in trained_on for key in both) for both in own.values())
            for split, own in self._kept.items()
        }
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
        prompts = {split: prompt_items(rows, as_chat) for split, rows in sources.items()}
        for split, items in prompts.items():
            require_column(settings, split, items)
        return prompts


def require_column(settings: Generation | None, split: str, items: Sequence[Row]) -> None:
    column = settings and verifier_settings(settings.verifier).verifier_class.needs
    if settings and column and not any(column in item for item in items):
        raise UserError(
            f"The {settings.verifier.kind} verifier needs a column `{column}`, and the {split} prompts have "
            "none. Add it, map yours under `columns`, name other `generation.prompts`, or use a judge."
        )


def _asking(rows: Any) -> list[Row]:
    names = [name for name in ("prompt", "question") if name in rows.column_names]
    return [dict(zip(names, cells, strict=True)) for cells in zip(*(rows[name][:] for name in names), strict=True)]


def _keys_of(row: Row) -> tuple[str, str]:
    return question_key(as_text(row["prompt"])), question_key(asked_in(row))


def questions_of(prompts: Iterable[Any]) -> set[str]:
    """Keys of all that could be a benchmark's question: each user turn, and each of its lines."""
    keys = set()
    for prompt in prompts:
        turns = [prompt] if isinstance(prompt, str) else [turn["content"] for turn in prompt if turn["role"] == "user"]
        keys |= {question_key(text) for turn in turns for text in {str(turn), *str(turn).splitlines()} if text.strip()}
    return keys


def as_text(prompt: Any) -> str:
    if isinstance(prompt, str):
        return prompt
    if len(prompt) == 1:
        return str(prompt[0]["content"])
    return "\n\n".join(f"{turn['role']}: {turn['content']}" for turn in prompt)


def prompt_items(rows: Iterable[Mapping[str, Any]], as_chat: bool) -> list[Row]:
    """Each distinct prompt once, with what the chat template and a verifier may need."""
    items: dict[str, Row] = {}
    for row in with_empty_searches(list(map(in_our_names, rows))):
        prompt = conversation_of(row) if as_chat else row["prompt"]
        key = prompt_key(prompt)
        extras = (*FOR_THE_VERIFIER, "tools", "chat_template_kwargs")
        given = {name: row[name] for name in extras if not is_blank(row.get(name))}
        items.setdefault(key, {"id": key, "prompt_id": key, "prompt": prompt, **given})
    return list(items.values())


def pair_items(
    rows: Any, tokenizer: Any, keys: TokenKeys, cache_dir: str | None, *, any_labels: bool = False
) -> list[Row]:
    """The comparisons whose labels differ, factual answer first. Data with no labels gives all, preferred first."""
    from factual_dpo.data.tokens import Kind, token_groups, tokenize_groups

    tokenized = tokenize_groups(
        rows, tokenizer, max_length=keys.max_length, chat_template_kwargs=keys.chat_template_kwargs, cache_dir=cache_dir
    )
    unlabelled = any_labels or tokenized.report["unlabelled"] == tokenized.report["kept"]
    prompts = rows["prompt"][:]
    items = []
    for index, row in enumerate(tokenized.dataset["row"][:]):
        (group,), key = token_groups(tokenized.dataset, [index]), prompt_key(prompts[row])
        for first, second in group.comparisons():
            if not (unlabelled or group.h[first] < group.h[second]):
                continue
            name = f"{key}-{row}" + (f"-{first}-{second}" if len(group.h) > 2 else "")
            item = {"id": name, "prompt_id": key, "prompt_ids": group.prompt_ids.tolist()}
            for side, answer in (("factual", first), ("hallucinated", second)):
                item[f"{side}_ids"] = group.answer_ids[answer].tolist()
                if others := np.flatnonzero(group.kinds[answer] == Kind.OTHER_TURN).tolist():
                    item[f"{side}_others"] = others  # the tokens that are not the assistant's
            items.append(item)
    return items
