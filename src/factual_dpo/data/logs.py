"""A log's rows under our names. Which column is what is decided once for the file, so that all rows are read alike."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from factual_dpo.console import notice_once
from factual_dpo.data.cells import as_flag, as_number, is_blank, plain_text, structured
from factual_dpo.data.columns import OTHER_NAMES, bare_name, renamed
from factual_dpo.data.exports import joined_batches, parsed, tool_results, turns_in, unwrapped
from factual_dpo.data.messages import Message, message
from factual_dpo.data.prompts import (
    PROMPT_COLUMNS,
    fill_template,
    passages_of,
    template_for,
    with_empty_searches,
    with_prompt,
)
from factual_dpo.data.tables import Row, is_in_a_csv
from factual_dpo.data.texts import Cell, holds_documents
from factual_dpo.errors import UserError
from factual_dpo.upgrades import with_passages_as_read

_CONVERSATIONS = ("prompt", "messages", "conversations", "conversation", "question")
_RAGAS_METRICS = ("faithfulness", "answer_relevancy", "answer_correctness", "context_precision", "context_recall")
_RECOGNISED_BY = 40  # characters at the start of a passage
_DEEPEVAL_JOIN = re.compile(r"(?<=[^\s|-])\|(?=[^\s|-])")  # between its passages in a CSV; a table's has spaces


class LogRow(NamedTuple):
    row: Row  # with a `prompt`, as text or as messages
    where: str
    original: Row


def read_log(
    originals: Iterable[tuple[str, Row]],
    columns: Mapping[str, str] | None,
    template: str | None = None,
    *,
    served: bool = False,
) -> list[LogRow]:
    """With `served`, the caller needs the answers that the assistant gave."""
    placed, columns = joined_batches(originals), columns or {}
    rows = [unwrapped(renamed(with_passages_as_read(row, where), columns)) for where, row in placed]
    sources = _sources(rows, columns, served)
    if told := [f"`{sources[ours]}` as `{ours}`" for ours in ("response", "answer") if sources.get(ours, ours) != ours]:
        notice_once(f"Reading {' and '.join(told)}. `--columns` maps them otherwise.")
    if "evidence" in sources and "evidence" not in columns:
        _join_renamed_passages(rows, sources["evidence"])
    saved = {ours for ours, theirs in sources.items() if _are_reprs(row.get(theirs) for row in rows)}
    for number, (where, _) in enumerate(placed):
        rows[number] = _with_conversation(_named(rows[number], sources, saved, columns, where), where)
    rows = with_empty_searches(rows)
    has_responses = any("response" in row for row in rows)
    is_shown = any(map(_shows_a_passage, rows)) or not any(row.get("evidence") for row in rows)
    log = []
    for (where, original), row in zip(placed, rows, strict=True):
        if has_responses and row.keys().isdisjoint(("response", "steps", "completions")):
            row["response"] = None
        made = with_prompt(row, where, template)
        if "prompt" not in row:
            made = _with_history(made, where)
        elif not is_shown and "prompt" not in renamed(original, columns):
            made = _with_passages(made, template, where)
        log.append(LogRow(made, where, original))
    return log


def _sources(rows: Sequence[Row], mapped: Mapping[str, str], served: bool) -> dict[str, str]:
    """For each of our names, the column that holds it."""
    names = {bare_name(name): name for name in dict.fromkeys(name for row in rows for name in row)}

    def has(*wanted: str) -> bool:
        return any(bare_name(name) in names for name in wanted)

    def values(column: str) -> Iterator[Any]:
        return (value for row in rows if not is_blank(value := row.get(column)))

    def fits(name: str) -> bool:
        """Some names are too common to be taken for ours wherever they stand."""
        cells = values(names[bare_name(name)])
        match name:
            case "input":
                return not has("instruction", *PROMPT_COLUMNS)
            case "result":
                return has("query", "source_documents")
            case "reference":
                return has("user_input", "contexts", "retrieved_contexts")
            case "answers":
                return any(map(_is_squads, cells))
            case "ground_truth":  # it may be a label
                return any(as_number(cell) not in (0, 1) or str(cell).lower() in ("yes", "no") for cell in cells)
        return True

    def find(ours: str, *, own: bool = True) -> str | None:
        if own and ours in mapped:
            return ours
        wanted = (ours, *OTHER_NAMES[ours]) if own else OTHER_NAMES[ours]
        found = [names[bare_name(name)] for name in wanted if has(name) and fits(name)]
        # DeepEval writes every column that it knows, and null in those that are not used.
        filled = (column for column in found if column == ours or any(True for _ in values(column)))
        return next(filled, found[0] if found else None)

    sources = {ours: theirs for ours in OTHER_NAMES if (theirs := find(ours))}
    if has("answer") and "answer" not in mapped and not has("steps", "completions"):
        other_gold, response = find("answer", own=False), sources.get("response")
        has_documents = any(map(holds_documents, values(sources.get("evidence", ""))))
        is_ragas = other_gold or has("ground_truth", *_RAGAS_METRICS) or (served and has("contexts"))
        is_langchain = has_documents or has("source_documents", "source_nodes") or (has("input") and has("context"))
        if response is None or bare_name(response) in ("output", "completion"):
            is_served = bool(is_ragas or is_langchain)
        else:
            is_served = bool(other_gold) and all(row.get("answer") == row.get(response) for row in rows)
        if is_served:
            del sources["answer"]
            sources |= {"response": "answer"} | ({"answer": other_gold} if other_gold else {})
    elif "answer" in mapped and "response" not in sources and has("original_answer") and not has("steps"):
        sources["response"] = "original_answer"  # another column is the gold one
    return sources


def _join_renamed_passages(rows: Sequence[Row], column: str) -> None:
    """Two names that no row fills at once are one column, as where logs were joined. Neither is an empty search."""
    known = {bare_name(name) for name in ("evidence", *OTHER_NAMES["evidence"])} - {"referencecontexts"}
    known -= {"context"} if bare_name(column) == "retrievalcontext" else set()  # these two hold the ideal passages
    for other in dict.fromkeys(name for row in rows for name in row if name != column and bare_name(name) in known):
        holders = [row for row in rows if not is_blank(row.get(other))]
        if all(is_blank(row.get(column)) for row in holders):
            for row in holders:
                row[column] = row[other]


def _is_squads(answers: Any) -> bool:
    answers = parsed(answers)
    first = answers[0] if isinstance(answers, list) and answers else answers
    return isinstance(first, dict) and "text" in first and ("answer_start" in first or isinstance(first["text"], list))


def _are_reprs(cells: Iterable[Any]) -> bool:
    """Whether a whole column is objects as pandas saves them. One answer that looks like one is still text."""
    filled = (cell for cell in cells if not is_blank(cell))
    return all(isinstance(cell, str) and cell[:2] != '{"' and isinstance(parsed(cell), dict) for cell in filled)


def _named(given: Row, sources: Mapping[str, str], saved: set[str], mapped: Mapping[str, str], where: str) -> Row:
    row = {name: value for name, value in given.items() if name != "answer" or sources.get("response") != "answer"}
    for ours, theirs in sources.items():
        if theirs not in given:
            continue
        cell = Cell(parsed(given[theirs]) if ours in saved else given[theirs], ours, mapped.get(ours, theirs), where)
        if ours in ("evidence", "key_points") or (ours == "answer" and (theirs != ours or _is_squads(cell.value))):
            cell = cell.unpacked()
        row[ours] = cell.value
        if ours == "answer" and (_is_squads(cell.value) or bare_name(theirs) == "answers"):
            row[ours] = list(dict.fromkeys(filter(None, cell.texts())))
            row |= {} if row[ours] or is_blank(cell.value) or "answerable" in sources else {"answerable": False}
        elif ours == "evidence" and bare_name(theirs) == "retrievalcontext" and isinstance(cell.value, str):
            row[ours] = _DEEPEVAL_JOIN.split(cell.value) if cell.value.strip() else cell.value
        elif ours in ("evidence", "key_points", "answer", "system"):
            cell.texts()  # here, an object that is not known is refused under the user's name for it
        elif ours == "response" and cell.value == "" and is_in_a_csv(where):
            row[ours] = None  # which is what pandas saves so
        elif ours in ("question", "response") and turns_in(cell.value, cell.column, where) is None:
            row[ours] = cell.text() if isinstance(cell.value, dict | list) else cell.value
    if "answerable" not in sources and (impossible := as_flag(row.get("is_impossible"), "is_impossible", where)):
        row["answerable"] = not impossible
    return row


def _with_conversation(row: Row, where: str) -> Row:
    """The assistant's last turn is the response, all before it the prompt, and what tools returned the evidence."""
    if "custom_id" in row and row.keys().isdisjoint((*_CONVERSATIONS, *PROMPT_COLUMNS)):
        raise UserError(f"{where}: a batch's output holds no questions. Put the batch's input into the same file.")
    if (said := turns_in(row.get("response"), "response", where)) is not None:
        row["response"] = said or None
    chats = {name: turns for name in _CONVERSATIONS if (turns := turns_in(row.get(name), name, where))}
    if "question" in chats:
        row["question"] = None  # it is the conversation's last
    turns = chats.get("prompt" if not is_blank(row.get("prompt")) else next(iter(chats), ""), [])
    if len(turns) > 1 and (last := turns[-1])["role"] == "assistant":
        given = plain_text(said[-1:] if said else row.get("response")).strip()
        if not given:
            row["response"] = [last] if last.get("tool_calls") else last["content"]
        if given in ("", last["content"].strip()):
            turns = turns[:-1]
        elif "prompt" not in chats:  # beside another response, it is the history, or it holds an earlier answer
            asked, asks = plain_text(row.get("question")), plain_text(turns[-2])
            turns = turns[:-1] if asked in asks else [*turns, message("user", asked)]
    if turns:
        row["prompt"] = turns
    if not row.get("evidence") and (results := tool_results([*turns, *(said or ())])) is not None:
        row["evidence"] = results
    return row


def _shows_a_passage(row: Row) -> bool:
    if not isinstance(turns := row.get("prompt"), list):
        return False
    text = "".join(plain_text(turns).split())
    starts = ("".join(passage.split())[:_RECOGNISED_BY] for passage in passages_of(row))
    return any(start in text for start in starts if start) or tool_results(turns) is not None


def _with_passages(row: Row, template: str | None, where: str) -> Row:
    """A chat that was logged apart from its passages gets them, or a model would be trained to answer without."""
    turns = list(row["prompt"])
    last = max((number for number, turn in enumerate(turns) if turn["role"] == "user"), default=None)
    if last is None:
        return row
    asked = turns[last]["content"]
    turns[last] = message("user", fill_template(template_for(row, template), asked, passages_of(row, where)))
    return row | {"prompt": turns, "question": row.get("question") or asked}


def _with_history(row: Row, where: str) -> Row:
    """Earlier turns, as messages or as [question, answer], go before a prompt that we made."""
    if not isinstance(row["prompt"], str):
        return row
    column = "chat_history" if "chat_history" in row else "history"
    earlier, turns = structured(row.get(column)), list[Message]()
    if isinstance(earlier, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in earlier):
        for first, second in earlier:
            is_role = first in ("human", "user", "ai", "assistant", "system")
            own = [message(first, second)] if is_role else [message("user", first), message("assistant", second)]
            turns += turns_in(own, column, where) or []
    else:
        turns = turns_in(earlier, column, where) or []
    if [turn["content"] for turn in turns[-2:]] == [row.get("question"), row.get("response")]:
        turns = turns[:-2]  # LangChain's memory already holds this exchange
    return row | {"prompt": [*turns, message("user", row["prompt"])]} if turns else row
