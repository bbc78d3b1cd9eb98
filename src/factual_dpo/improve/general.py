"""General preference data, mixed into each round's groups so that the model stays a good assistant."""

import random
from collections.abc import Mapping

from factual_dpo.answers.question import Question
from factual_dpo.console import say
from factual_dpo.data.groups import answers_of
from factual_dpo.data.keys import asked_in, question_key
from factual_dpo.data.loading import load_pairs
from factual_dpo.data.splits import HELD_OUT
from factual_dpo.data.tables import Row
from factual_dpo.errors import UserError
from factual_dpo.improve.options import ImproveOptions

GENERAL = "general"  # kept beside the splits of the prompts, since a compute node may have no network


def general_groups(options: ImproveOptions, recipe: Row, splits: Mapping[str, list[Row]]) -> list[Row]:
    """A fixed draw from `general_data`, or else from the recipe's `dataset_name`, without any held-out question."""
    keys: Row = {"dataset_name": options.general_data} if options.general_data else recipe
    if not (names := keys.get("dataset_name")):
        return []
    names = names if isinstance(names, list) else [names]
    settings: Row = {"config": keys.get("dataset_config"), "columns": keys.get("dataset_columns")}
    sources = [load_pairs(name, keys.get("dataset_train_split", "train"), **settings) for name in names]
    held_out = [Question.of(row) for split in HELD_OUT for row in splits[split]]
    taken = {question_key(text) for each in held_out for text in (each.asked, asked_in({"prompt": each.messages}))}
    places = [(source, number) for source in sources for number in range(len(source))]
    random.Random(0).shuffle(places)
    groups: list[Row] = []
    for row in (source[number] for source, number in places):
        if len(groups) == (options.general_rows or len(splits["train"])):
            break
        if question_key(asked_in(row)) not in taken and question_key(asked_in({"prompt": row["prompt"]})) not in taken:
            groups.append(_group(row))
    if not groups:
        raise UserError(f"Every row of {', '.join(map(str, names))} asks a held-out question, so none can be mixed in.")
    say(f"{len(groups):,} of the {len(places):,} rows of {', '.join(map(str, names))} are mixed into each round.")
    return groups


def _group(row: Row) -> Row:
    answers = [
        {name: value for name, value in vars(answer).items() if value is not None} | {"origin": GENERAL}
        for answer in answers_of(row)
    ]
    return {"prompt": row["prompt"], "answers": answers} | {
        name: row[name] for name in ("tools", "chat_template_kwargs") if row.get(name)
    }
