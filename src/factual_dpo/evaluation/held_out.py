"""The items that every arm is measured on, and the questions that a run trained on."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from factual_dpo.data.prompts import conversation_of, in_our_names
from factual_dpo.data.splits import prompt_key
from factual_dpo.evaluation.journal import Row
from factual_dpo.recipes.recipe import TokenKeys
from factual_dpo.store import content_key

SPLITS = ("validation", "test")
FOR_THE_VERIFIER = ("evidence", "answer", "question", "answerable")  # the model sees none of these columns


@dataclass(frozen=True)
class TrainingData:
    questions: set[str]  # see `questions_of`
    prompts: set[str]  # the `question_key` of each whole prompt
    labelled_by: set[tuple[str, str | None]]  # the kind and the model of each verifier

    @classmethod
    def of(cls, rows: Any) -> "TrainingData":
        labellers: set[tuple[str, str | None]] = set()
        if "label_verifier" in rows.column_names:
            models = rows["label_model"][:] if "label_model" in rows.column_names else [None] * len(rows)
            labellers = {(kind, model or None) for kind, model in zip(rows["label_verifier"][:], models, strict=True)}
        prompts = rows["prompt"][:]
        return cls(questions_of(prompts), {question_key(as_text(prompt)) for prompt in prompts}, labellers)


def question_key(text: str) -> str:
    """The same for two spellings that differ in case, spacing or punctuation."""
    return content_key(re.findall(r"\w+", text.casefold()))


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


def prompt_items(rows: Iterable[Mapping[str, Any]], as_chat: bool, limit: int | None) -> list[Row]:
    """Each distinct prompt once, with what the chat template and a verifier may need."""
    items: dict[str, Row] = {}
    for row in map(in_our_names, rows):
        prompt = conversation_of(row) if as_chat else row["prompt"]
        key = prompt_key(prompt)
        extras = (*FOR_THE_VERIFIER, "tools", "chat_template_kwargs")
        given = {name: row[name] for name in extras if row.get(name) is not None}
        items.setdefault(key, {"id": key, "prompt_id": key, "prompt": prompt, **given})
        if len(items) == limit:
            break
    return list(items.values())


def pair_items(
    rows: Any, tokenizer: Any, keys: TokenKeys, cache_dir: str | None, limit: int | None, *, any_labels: bool = False
) -> list[Row]:
    """The comparisons whose labels differ, factual answer first. Data with no labels gives all, preferred first."""
    from factual_dpo.data.tokens import Kind, token_groups, tokenize_groups

    tokenized = tokenize_groups(
        rows,
        tokenizer,
        max_length=keys.max_length,
        chat_template_kwargs=keys.chat_template_kwargs,
        cache_dir=cache_dir,
    )
    unlabelled = any_labels or tokenized.report["unlabelled"] == tokenized.report["kept"]
    prompts = rows["prompt"][:]
    items = []
    for index, row in enumerate(tokenized.dataset["row"][:]):
        (group,), key = token_groups(tokenized.dataset, [index]), prompt_key(prompts[row])
        for first, second in group.comparisons(flipping=True):
            if not (unlabelled or group.h[first] < group.h[second]):
                continue
            name = f"{key}-{row}" + (f"-{first}-{second}" if len(group.h) > 2 else "")
            item = {"id": name, "prompt_id": key, "prompt_ids": group.prompt_ids.tolist()}
            for side, answer in (("factual", first), ("hallucinated", second)):
                item[f"{side}_ids"] = group.answer_ids[answer].tolist()
                if others := np.flatnonzero(group.kinds[answer] == Kind.OTHER_TURN).tolist():
                    item[f"{side}_others"] = others  # the tokens that are not the assistant's
            items.append(item)
        if limit is not None and len(items) >= limit:
            break
    return items[:limit]
