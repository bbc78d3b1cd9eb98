"""Rows in the layouts of other trainers, as standard rows: a `prompt`, with `chosen` and `rejected` or `answers`."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from os.path import commonprefix
from typing import Any

from factual_dpo.console import notice_once
from factual_dpo.data.cells import (
    as_count,
    as_flag,
    as_label,
    as_labels,
    as_score,
    as_spans,
    is_blank,
    shown,
    structured,
)
from factual_dpo.data.columns import missing_column, plain_name
from factual_dpo.data.messages import (
    Message,
    Text,
    answer_text,
    as_messages,
    as_text,
    decoded,
    message,
    text_of,
    with_system,
)
from factual_dpo.data.prompts import in_our_names, with_prompt
from factual_dpo.data.tables import PlacedRows, Row
from factual_dpo.errors import UserError
from factual_dpo.store import content_key

# The first that a row has is its prompt. `instruction` is Alpaca's, and `query` ms-swift's.
_PROMPT_COLUMNS = ("prompt", "conversations", "messages", "instruction", "query")
# With one of these beside plain answers, a shared opening such as "It is" must not be taken for the prompt.
_UNMAPPED_PROMPTS = {"question", "instruction", "input", "query", "problem"}
_ANSWER_LISTS = ("answers", "responses", "completions")
_RESPONSE_KEYS = ("response", "completion", "answer", "text", "content")
_PREFERENCE_SIGNS = {"preference": 1, "rank": -1, "score": 1, "overall_score": 1, "rating": 1, "reward": 1}
_MARKS = ("h", "false_spans", "false_claims", *_PREFERENCE_SIGNS)
_SIDES = {"chosen": "h_w", "rejected": "h_l"}
# HelpSteer3's and HelpSteer2's. Below 0 the first is the better one.
_SIDE_BY_SIDE = (("response1", "response2", "overall_preference"), ("response_1", "response_2", "preference_strength"))
_TRANSCRIPT_TURN = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")
# Where a shared opening is cut, best first: after a question or a line, after a sentence, after a word.
_PROMPT_ENDS = [re.compile(pattern) for pattern in (r"\?(?=\s)|？|\S(?= *\n)", r"[.!:](?=\s)|[。！]", r"\S(?=\s)")]


def has_prompt(row: Mapping[str, Any]) -> bool:
    """Whether the row says where its prompt ends. If not, it is what two strings have in common."""
    is_named = any(name in row for name in _PROMPT_COLUMNS) or _asks_of_passages(row)
    return is_named or not isinstance(decoded(row.get("chosen")), str)


def _asks_of_passages(row: Mapping[str, Any]) -> bool:
    if "question" not in row or any(name in row for name in _PROMPT_COLUMNS):
        return False
    return "evidence" in in_our_names(row) and not isinstance(decoded(row.get("chosen")), list)


def standard_rows(
    rows: Iterable[tuple[str, Row]], apply_chat_template: bool = True, warn: Callable[[str], object] = notice_once
) -> PlacedRows:
    """Texts become lists of messages, unless all of a row's are strings and no template is wanted.

    Rows of one answer each are gathered by their prompt, and come last, each at the place of its first answer.
    """
    gathered: dict[str, list[tuple[str, Row]]] = {}
    unpaired: list[str] = []
    count = 0
    for where, row in rows:
        own, count = _in_our_names(with_prompt(row, where) if _asks_of_passages(row) else row, where), count + 1
        if _is_thumb(row) and is_blank(row["label"]):
            unpaired.append(where)
        elif _is_one_answer(own):
            shared = [_take_prompt(dict(own), where), *map(own.get, ("system", "tools", "chat_template_kwargs"))]
            gathered.setdefault(content_key(shared, own.get("evidence")), []).append((where, own))
        else:
            yield where, _standard(own, where, apply_chat_template)
    for members in gathered.values():
        where, first = members[0]
        # Users rate what they happen to be served, so most prompts of such a log have one answer.
        if len(members) == 1 and any(not is_blank(first.get(name)) for name in _PREFERENCE_SIGNS):
            unpaired.append(where)
        else:
            yield where, _gathered_group(members, apply_chat_template)
    if unpaired:
        found = f"{len(unpaired):,} of {count:,} rows, such as {unpaired[0]}, are unpaired"
        if len(unpaired) == count:
            raise UserError(f"{found}: a group needs at least two answers to compare. Rate more for each prompt.")
        warn(f"{found}, and are left out: their prompt has no two rated answers to compare.")


def _standard(row: Row, where: str, apply_chat_template: bool) -> Row:
    listed = next((name for name in _ANSWER_LISTS if not is_blank(row.get(name))), None)
    if listed and is_blank(row.get("chosen")) and is_blank(row.get("rejected")):
        entries = _listed_answers(row, listed, where)
        places = [f"{where}, answer {number}" for number in range(1, len(entries) + 1)]
        return _group(row | {"answers": entries}, entries, where, places, apply_chat_template)
    for name in _SIDES:
        if name not in row:
            raise missing_column(name, row, where)
    sides = {side: _alternatives(row[side]) for side in _SIDES}
    if all(len(answers) == 1 for answers in sides.values()):
        return _pair(row | {side: answers[0] for side, answers in sides.items()}, where, apply_chat_template)
    entries = _answers_of_sides(row, sides, where)
    return _group(row, entries, where, [where] * len(entries), apply_chat_template)


def _pair(row: Row, where: str, apply_chat_template: bool) -> Row:
    rest = dict(row)
    answers = [as_text(rest.pop(side), side, where) for side in _SIDES]
    prompt, answers = _texts(rest, answers, row, where, apply_chat_template)
    if labels := as_labels(_only(rest.pop("h_w", None)), _only(rest.pop("h_l", None)), where):
        rest["h_w"], rest["h_l"] = labels
    if "flipped" in rest:
        rest["flipped"] = bool(as_flag(rest["flipped"], "flipped", where))
    for side, answer in zip(_SIDES, answers, strict=True):
        if (column := f"{side}_false_spans") in rest:
            rest[column] = as_spans(rest[column], answer_text(answer), column, where)
        if (column := f"{side}_false_claims") in rest:
            rest[column] = as_count(_only(rest[column]), column, where)
    uncounted = [column for side in _SIDES if rest.get(column := f"{side}_false_claims") is None]
    if len(uncounted) == 1 and not labels:
        raise UserError(f"{where}: `{uncounted[0]}` is missing, though the other answer has a count. Give both.")
    return {"prompt": prompt, "chosen": answers[0], "rejected": answers[1]} | rest


def _group(row: Row, entries: list[Row], where: str, places: list[str], apply_chat_template: bool) -> Row:
    if len(entries) < 2:
        raise UserError(
            f"{where}: a group needs at least two answers to compare, and this prompt has {len(entries)}. "
            "Add an answer, or remove the row."
        )
    rest = {name: value for name, value in row.items() if name not in (*_SIDES, "answers")}
    responses = [_take_response(entry, place) for entry, place in zip(entries, places, strict=True)]
    prompt, responses = _texts(rest, responses, row, where, apply_chat_template)
    answers = [_marked(*each) for each in zip(responses, entries, places, strict=True)]
    # Where an answer has no count, its `h` stands in.
    for mark in ("h", "preference", *([] if "h" in answers[0] else ["false_claims"])):
        lacking = [place for answer, place in zip(answers, places, strict=True) if answer.get(mark) is None]
        if 0 < len(lacking) < len(answers):
            fix = f"{'Rank' if mark == 'preference' else 'Label'} every answer of the group, or none."
            raise UserError(f"{lacking[0]}: `{mark}` is missing, though other answers have it. {fix}")
    return {"prompt": prompt, "answers": answers} | rest


def _texts(rest: Row, answers: list[Text], row: Row, where: str, apply_chat_template: bool) -> tuple[Text, list[Text]]:
    """The prompt, which it takes out of `rest`, and the answers without it."""
    plain = all(isinstance(answer, str) for answer in answers)
    # Whole conversations bring their own question, and any other column beside them is at most a copy of it.
    are_whole = not plain and all(isinstance(answer, list) and answer[0]["role"] != "assistant" for answer in answers)
    given = _take_prompt(rest, where, _PROMPT_COLUMNS[:2] if are_whole else _PROMPT_COLUMNS, required=plain)
    if given is None and plain and ("chosen" not in row or not _UNMAPPED_PROMPTS.isdisjoint(map(str.lower, rest))):
        raise missing_column("prompt", row, where)
    prompt, answers = _split_off_prompt(given, answers, rest.get("system"), where, apply_chat_template)
    if prompt is None:
        raise missing_column("prompt", row, where)
    if are_whole and isinstance(given, str) and given.strip() not in text_of(prompt):
        rest["ignored_prompt"] = given  # so that it is named, and not lost
    return prompt, answers


def _split_off_prompt(
    prompt: Text | None, answers: Sequence[Text], system: Any, where: str, apply_chat_template: bool
) -> tuple[Text | None, list[Text]]:
    """The prompt, or None if none is given or shared, and what each answer adds to it."""
    strings = [answer for answer in answers if isinstance(answer, str)]
    if prompt is None and len(strings) == len(answers):
        if apply_chat_template and all(text.lstrip().startswith("Human:") for text in strings):
            answers = list(map(_from_transcript, strings))
        elif cut := _prompt_end(commonprefix(strings)):
            prompt = strings[0][:cut]
            answers = [text[cut:].lstrip() if apply_chat_template else text[cut:] for text in strings]
        else:
            return None, list(answers)
    if not apply_chat_template and all(isinstance(text, str) for text in (prompt, *answers)):
        return prompt, list(answers)
    turns, replies = _as_conversation(prompt, answers, where)
    return with_system(turns, system) if turns else None, list(replies)


def _from_transcript(text: str) -> list[Message]:
    """The `Human: ... Assistant: ...` strings of Anthropic's hh-rlhf."""
    _, *parts = _TRANSCRIPT_TURN.split(text.lstrip())
    turns = zip(parts[::2], parts[1::2], strict=True)
    return [message("user" if speaker == "Human" else "assistant", content) for speaker, content in turns]


def _prompt_end(shared: str) -> int:
    for pattern in _PROMPT_ENDS:
        if ends := [match.end() for match in pattern.finditer(shared)]:
            return ends[-1]
    return 0


def _as_conversation(
    prompt: Text | None, answers: Sequence[Text], where: str
) -> tuple[list[Message], list[list[Message]]]:
    """The answers may be whole conversations, with or without a copy of the question in `prompt`."""
    wholes = [[message("assistant", text)] if isinstance(text, str) else text for text in answers]
    given = [message("user", prompt)] if isinstance(prompt, str) else prompt or []

    def all_answer_at(place: int) -> bool:
        return all(whole[place]["role"] == "assistant" for whole in wholes)

    if given and all_answer_at(0) and wholes[0][: len(given)] != given:
        # `messages` often ends with a copy of the chosen answer.
        copied = next((len(whole) for whole in wholes if given[-len(whole) :] == whole and len(given) > len(whole)), 0)
        return given[: len(given) - copied], wholes
    start = min(map(len, wholes)) - 1
    start = next((n for n in range(start) if any(whole[n] != wholes[0][n] for whole in wholes)), start)
    while start >= 0 and not all_answer_at(start):
        start -= 1
    if start < 0:
        raise UserError(
            f"{where}: the answers must be the same conversation up to a turn of the assistant's, or begin with such a "
            "turn. Give them one question, or remove the row."
        )
    shared = wholes[0][:start]
    if not isinstance(prompt, str) and shared[: len(given)] != given and given not in wholes:
        if given[-len(shared) :] == shared:
            shared = given
        elif all(turn["role"] == "system" for turn in given):
            shared = given + shared
        else:
            raise UserError(f"{where}: `prompt` differs from the question inside `chosen`. Keep only one of them.")
    return shared, [whole[start:] for whole in wholes]


def _take_prompt(
    rest: Row, where: str, columns: Iterable[str] = _PROMPT_COLUMNS, *, required: bool = True
) -> Text | None:
    present = [name for name in columns if name in rest]
    column = next((name for name in present if rest[name] is not None), present[0] if present and required else None)
    if column is None:
        rest.pop("prompt", None)
        return None
    prompt = as_text(rest.pop(column), column, where)
    rest.pop("prompt", None)
    if isinstance(prompt, str) and column == "instruction" and not is_blank(rest.get("input")):
        prompt = "\n".join(filter(None, [prompt, str(rest.pop("input"))]))
    if isinstance(prompt, str) and (history := _history(rest.get("history"), column, where)):
        del rest["history"]
        return [*history, message("user", prompt)]
    return prompt


def _history(value: Any, beside: str, where: str) -> list[Message]:
    """Earlier turns, as [question, answer] lists or as messages. Beside a `prompt`, the name may mean anything."""
    turns = [] if is_blank(value) else structured(value)
    if isinstance(turns, list) and all(isinstance(turn, list | tuple) and len(turn) == 2 for turn in turns):
        return [
            message(role, str(said)) for turn in turns for role, said in zip(("user", "assistant"), turn, strict=True)
        ]
    return [] if beside == "prompt" else as_messages(turns, "history", where)


def _in_our_names(row: Row, where: str) -> Row:
    """The answers of OpenAI's, ms-swift's, HelpSteer's and LLaMA-Factory's old layout, as `chosen` and `rejected`."""
    rest = dict(row)
    if _is_thumb(row):
        thumb = as_flag(rest.pop("label"), "label", where)
        return rest | {"preference": thumb}
    if rest.get("preferred_output") is not None:
        for name in ("input", "non_preferred_output"):
            if name not in row:
                raise missing_column(name, row, where)
        request = structured(rest.pop("input"))
        if isinstance(request, dict) and "messages" in request:
            rest |= {"tools": request["tools"]} if request.get("tools") else {}
            request = request["messages"]
        answers = {"chosen": rest.pop("preferred_output"), "rejected": rest.pop("non_preferred_output")}
        return rest | {"prompt": request} | answers
    if rest.get("chosen") is not None:
        return rest
    for first, second, strength in _SIDE_BY_SIDE:
        if {first, second, strength} <= rest.keys():
            answers = {"chosen": rest.pop(first), "rejected": rest.pop(second)}
            rest |= {"prompt": rest.pop("context")} if "prompt" not in rest and "context" in rest else {}
            if not (lead := as_score(rest[strength], strength, where)):
                return rest | {"answers": [{"response": tied, "preference": 0} for tied in answers.values()]}
            return rest | (answers if lead < 0 else dict(zip(_SIDES, reversed(answers.values()), strict=True)))
    if rest.get("rejected_messages") is not None and "messages" in rest:
        return _swap_in(rest, chosen="messages", rejected="rejected_messages")
    if rest.get("rejected_response") is not None:
        if holder := next((name for name in ("response", "chosen_response") if rest.get(name) is not None), None):
            return _swap_in(rest, chosen=holder, rejected="rejected_response")
        if holder := next((name for name in ("messages", "conversations") if rest.get(name) is not None), None):
            *asked, last = as_messages(decoded(rest.pop(holder)), holder, where)
            if not asked or last["role"] != "assistant":
                raise UserError(f"{where}: beside `rejected_response`, `{holder}` must end with the chosen answer.")
            return _swap_in(rest, rejected="rejected_response") | {"prompt": asked, "chosen": [last]}
    if "chosen" not in rest and isinstance(output := structured(rest.get("output")), list) and len(output) == 2:
        del rest["output"]
        return rest | dict(zip(_SIDES, output, strict=True))
    return rest


def _is_thumb(row: Row) -> bool:
    """TRL's unpaired layout."""
    return {"completion", "label"} <= row.keys() and row.keys().isdisjoint((*_SIDES, *_PREFERENCE_SIGNS))


def _swap_in(row: Row, **columns: str) -> Row:
    kept = {name: value for name, value in row.items() if name not in columns.values()}
    return kept | {ours: row[theirs] for ours, theirs in columns.items()}


def _alternatives(value: Any) -> list[Any]:
    """Several answers in one column: strings, conversations, or turns of the assistant's that nothing lies between."""
    items = decoded(value)
    if not isinstance(items, list) or not items:
        return [value]
    if all(isinstance(item, str | list) for item in items) or (len(items) > 1 and all(map(_is_lone_reply, items))):
        return items
    return [items]


def _is_lone_reply(item: Any) -> bool:
    speaker = isinstance(item, dict) and str(item.get("role") or item.get("from")).lower()
    return speaker in ("assistant", "gpt") and not item.get("tool_calls")


def _only(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _answers_of_sides(row: Row, sides: Mapping[str, list[Any]], where: str) -> list[Row]:
    """It takes their labels and spans out of `row`: one label for all of a side's answers, or one for each."""
    flipped = bool(as_flag(row.pop("flipped", None), "flipped", where))
    entries = []
    for side, answers in sides.items():
        names = _SIDES[side], f"{side}_false_claims", f"{side}_false_spans"
        labels, counts, spans = (structured(row.pop(name, None)) for name in names)
        labels, counts = (own if isinstance(own, list) else [own] * len(answers) for own in (labels, counts))
        spans = spans if len(answers) > 1 and not is_blank(spans) and spans != [] else [spans] * len(answers)
        for name, values in zip(names, (labels, counts, spans), strict=True):
            if not isinstance(values, list) or len(values) != len(answers):
                raise UserError(f"{where}: `{name}` needs one entry for each of the {len(answers)} `{side}` answers.")
        entries += [
            {"response": answer, "h": label, "preference": int((side == "chosen") != flipped), "false_spans": own}
            | ({} if count is None else {"false_claims": count})
            for answer, label, count, own in zip(answers, labels, counts, spans, strict=True)
        ]
    return entries


def _listed_answers(row: Row, column: str, where: str) -> list[Row]:
    """It takes them out of `row`, with any lists beside them that have an entry for each, such as `scores`."""
    items = structured(row.pop(column))
    if not isinstance(items, list):
        raise UserError(f'{where}: `{column}` is {shown(items)}. Write a list, as in [{{"response": "…", "h": 0}}, …].')
    entries = [dict(item) if isinstance(item, dict) else {"response": item} for item in items]
    for mark in _MARKS:
        for name in (mark, f"{mark}s"):
            if isinstance(values := structured(row.get(name)), list):
                if len(values) != len(entries):
                    raise UserError(f"{where}: `{name}` needs one entry for each of the {len(entries)} answers.")
                entries = [{mark: value} | entry for entry, value in zip(entries, values, strict=True)]
                del row[name]
    return entries


def _is_one_answer(row: Row) -> bool:
    names = {plain_name(name) for name in row}
    holds_several = any(not is_blank(row.get(name)) for name in (*_SIDES, *_ANSWER_LISTS))
    return not holds_several and not names.isdisjoint(_RESPONSE_KEYS[:3]) and not names.isdisjoint(_MARKS)


def _gathered_group(members: list[tuple[str, Row]], apply_chat_template: bool) -> Row:
    """A column stays with the group if all of its rows agree on it, and with each answer if not."""
    where, first = members[0]
    response = next(name for key in _RESPONSE_KEYS for name in first if plain_name(name) == key)
    own = {name for name in first if name == response or plain_name(name) in _MARKS}
    shared = {
        name: first[name]
        for name in first
        if name not in own and all(row.get(name) == first[name] for _, row in members)
    }
    entries = [
        {plain_name(name) if name in own else name: value for name, value in row.items() if name not in shared}
        for _, row in members
    ]
    return _group(shared, entries, where, [place for place, _ in members], apply_chat_template)


def _take_response(entry: Row, where: str) -> Text:
    key = next((key for key in _RESPONSE_KEYS if entry.get(key) is not None), "response")
    return as_text(entry.pop(key, None), key, where)


def _marked(response: Text, entry: Row, where: str) -> Row:
    answer: Row = {"response": response}
    if (label := as_label(entry.pop("h", None), "h", where)) is not None:
        answer["h"] = label
    if key := next((key for key in _PREFERENCE_SIGNS if not is_blank(entry.get(key))), None):
        answer["preference"] = _PREFERENCE_SIGNS[key] * as_score(entry[key], key, where)
    entry.pop("preference", None)
    if (spans := entry.pop("false_spans", None)) is not None:
        answer["false_spans"] = as_spans(spans, answer_text(response), "false_spans", where)
    if "cut_off" in entry:
        entry["cut_off"] = as_flag(entry["cut_off"], "cut_off", where)
    if "false_claims" in entry:
        entry["false_claims"] = as_count(entry["false_claims"], "false_claims", where)
    return answer | entry
