"""The words in which a run's prompts were put, for whoever is to ask the exported model in the same way."""

import json
from collections import Counter
from pathlib import Path

from factual_dpo.data.cells import plain_text
from factual_dpo.data.prompts import conversation_of, passages_of, question_of
from factual_dpo.data.tables import Row
from factual_dpo.recipes.recipe import Recipe
from factual_dpo.storage import read_records

_LEAST_SHARE = 0.5  # of the prompts, so that no text of a single row is published


def training_prompt(recipe: Recipe) -> list[dict[str, str]] | None:
    """Of a run of `improve`: the messages that most of its prompts share, with {question} and {evidence} in them."""
    files = (Path(name).parent / "prompts" / "train.jsonl" for name in recipe.data.names)
    rows = [row for file in files if (file.parents[1] / "job.json").exists() for row in read_records(file)]
    for frame, count in Counter(json.dumps(_frame_of(row)) for row in rows).most_common(1):
        if count > _LEAST_SHARE * len(rows):
            return list(json.loads(frame))
    return None


def _frame_of(row: Row) -> list[dict[str, str]]:
    turns = [{"role": turn["role"], "content": plain_text([turn])} for turn in conversation_of(row)]
    passages = [plain_text(row.get("evidence")), *sorted(passages_of(row), key=len, reverse=True)]
    for turn in turns:
        for passage in filter(None, map(str.strip, passages)):
            turn["content"] = turn["content"].replace(passage, "{evidence}")
    before, found, after = turns[-1]["content"].rpartition(question_of(row))
    turns[-1]["content"] = before + "{question}" * bool(found) + after
    return turns
