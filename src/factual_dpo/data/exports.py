"""What libraries wrap a request and its answer in: OpenAI's objects, LangSmith's runs and LangChain's messages."""

import json
import re
from collections.abc import Iterable
from typing import Any

from factual_dpo.data.cells import held_text, is_blank, plain_text, structured
from factual_dpo.data.messages import Message, as_messages, message
from factual_dpo.data.tables import Row
from factual_dpo.errors import UserError

_OBJECT = re.compile(r"\s*(?:\{|\[\s*[{\[(]|\[?[A-Z]\w*\(\w+=)")
_REQUESTS = ("request", "body", "inputs", "input")
_RESULTS = ("response", "outputs", "output", "completion", "result")
_OF_A_REQUEST = {"messages", "input", "question", "query", "user_input"}
_ANSWERS = ("response", "answer", "result", "output", "output_text", "generation")
# As `json_normalize` and LangSmith's `to_pandas` name them.
_FLAT = re.compile(r"(inputs|outputs|reference|reference_outputs|request|response|body)\.(.+)")
_LISTS = ("response.choices", "response.output", "request.tools", "body.tools")
_SPEAKERS = {"human": "user", "ai": "assistant", "system": "system", "tool": "tool", "function": "tool"}
_SEARCHES = ("file_search_call", "web_search_call")


def parsed(value: Any) -> Any:
    return structured(value) if isinstance(value, str) and _OBJECT.match(value) else value


def joined_batches(placed: Iterable[tuple[str, Row]]) -> list[tuple[str, Row]]:
    """OpenAI's batch output has no questions. With the batch's input in the same file, each request gets its result."""
    rows: list[tuple[str, Row]] = []
    waiting: dict[tuple[str, bool], int] = {}
    for where, row in placed:
        if isinstance(name := row.get("custom_id"), str) and (asks := "body" in row) != ("response" in row):
            if (other := waiting.pop((name, not asks), None)) is not None:
                rows[other] = rows[other][0], rows[other][1] | row
                continue
            waiting[name, asks] = len(rows)
        rows.append((where, row))
    return rows


def unwrapped(row: Row) -> Row:
    """With the parts of its request and its result as columns. Its own columns come first, and stay."""
    given, found = dict(row), Row()
    for name, value in row.items():
        if (flat := _FLAT.fullmatch(name)) and (is_blank(whole := row.get(flat[1])) or isinstance(whole, dict)):
            value = parsed(value) if name in _LISTS else value
            given[flat[1]] = (given[flat[1]] if isinstance(given.get(flat[1]), dict) else {}) | {flat[2]: value}
    wrappers = {name: value for name in (*_REQUESTS, *_RESULTS) if isinstance(value := parsed(given.get(name)), dict)}
    taken = []
    for name, wrapper in wrappers.items():
        if name in _REQUESTS and (name == "inputs" or not _OF_A_REQUEST.isdisjoint(wrapper)):
            found |= _request(wrapper)
            taken.append(name)
        elif name in _RESULTS and (name == "outputs" or _is_result(wrapper)):
            found |= _result(wrapper)
            taken.append(name)
    if "response" not in row and _is_result(own := {name: parsed(row.get(name)) for name in ("choices", "output")}):
        found |= _result(own) | _request({"instructions": row.get("instructions")})
    for name in ("reference_outputs", "reference"):
        if isinstance(expected := parsed(given.get(name)), dict) and (key := _first(expected, _ANSWERS)):
            found["reference_answer"] = expected[key]
    displaced = {name: f"original_{name}" for name in taken if name in ("response", "input")}
    own = {displaced.get(name, name): value for name, value in row.items()}
    return own | {name: value for name, value in found.items() if name not in own}


def _first(row: Row, names: Iterable[str]) -> str | None:
    return next((name for name in names if name in row), None)


def _request(request: Row) -> Row:
    kept = {name: value for name, value in request.items() if name not in ("instructions", "tools", "text")}
    # A hosted tool, such as `file_search`, is nothing that a chat template could show.
    tools = [tool for tool in _objects(request.get("tools")) if tool.get("function")]
    system = request.get("instructions")
    return kept | ({"tools": tools} if tools else {}) | ({"system": system} if isinstance(system, str) else {})


def _objects(value: Any) -> list[Row]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _is_result(value: Row) -> bool:
    is_completion = any("message" in each or "finish_reason" in each for each in _objects(value.get("choices")))
    is_response = any("type" in item for item in _objects(value.get("output")))
    is_batch, has_sources = {"status_code", "body"} <= value.keys(), {"source_nodes", "source_documents"} & value.keys()
    return is_completion or is_response or is_batch or bool(has_sources) or _is_failure(value)


def _is_failure(result: Row) -> bool:
    """What an API returns in place of a completion."""
    error = result.get("error")
    return isinstance(error, dict) and {"message", "type"} <= error.keys() and not result.get("choices")


def _result(result: Row) -> Row:
    """Whatever a result calls its text, that is what was served, and never a gold answer."""
    if {"status_code", "body"} <= result.keys():  # a batch's; a request that failed has an error for its body
        body = result.get("body")
        return _result(body) if isinstance(body, dict) and _is_result(body) else {"response": None}
    if choices := _objects(result.get("choices")):
        said = choices[0].get("message")
        return {"response": [said] if said else choices[0].get("text")}
    if any("type" in item for item in _objects(result.get("output"))):
        return {"response": result["output"]} | _request({"instructions": result.get("instructions")})
    if _is_failure(result):
        return {"response": None}
    rest = {name: value for name, value in result.items() if name not in _ANSWERS}
    return rest | ({"response": result[key]} if (key := _first(result, _ANSWERS)) else {})


def turns_in(value: Any, column: str, where: str) -> list[Message] | None:
    """The messages of a cell, or None if it holds something else. A turn that says nothing is left out."""
    items = parsed(value)
    items = items[0] if isinstance(items, list) and len(items) == 1 and isinstance(items[0], list) else items
    items = [items] if isinstance(items, dict) else items
    if not isinstance(items, list) or not items or not all(isinstance(item, dict) for item in items):
        return None
    spelled = list(map(_as_chat, items))
    if None in spelled:
        return None
    turns = [turn for own in spelled for turn in own or ()]
    try:
        return as_messages(turns, column, where) if turns else []
    except UserError:
        if isinstance(value, str) and column in ("question", "response"):
            return None  # an assistant may well be asked for JSON, such as {"from": "Rome"}
        raise


def _as_chat(item: Row) -> list[Row] | None:
    kind = str(item.get("type"))
    if item.get("role") or item.get("from"):
        if "blocks" in item:  # LlamaIndex's
            return [{"role": item.get("role"), "content": item["blocks"]}]
        holders = ("content", "value", "parts", "refusal", "tool_calls", "function_call")
        if item.get("role") == "assistant" and all(item.get(key) is None for key in holders):
            return []
        return [{key: value for key, value in item.items() if key not in ("type", "status", "annotations", "id")}]
    if kind == "constructor" and isinstance(item.get("kwargs"), dict) and isinstance(item.get("id"), list):
        return _as_chat({"type": "".join(map(str, item["id"][-1:]))} | item["kwargs"])
    if kind == "function_call":
        return [_calling([item | {"id": item.get("call_id")}])]
    if kind == "function_call_output":
        return [{"role": "tool", "content": item.get("output") or "", "tool_call_id": item.get("call_id")}]
    if kind in _SEARCHES:  # its results are null unless the request asked for them
        call = _calling([{"name": kind.removesuffix("_call"), "arguments": {"queries": item.get("queries")}}])
        found = item.get("results")
        return [] if found is None else [call, message("tool", json.dumps(found, ensure_ascii=False))]
    if kind == "reasoning":
        return []
    data = item["data"] if isinstance(item.get("data"), dict) else item
    if "content" in data and (role := _SPEAKERS.get(kind.lower().removesuffix("chunk").removesuffix("message"))):
        calls = _objects(data.get("tool_calls"))
        return [(_calling(calls) if calls else {}) | {"role": role, "content": data.get("content") or ""}]
    return None


def _calling(calls: list[Row]) -> Row:
    def spelled(call: Row) -> Row:
        function = {"name": call.get("name"), "arguments": call.get("arguments", call.get("args"))}
        return {"type": "function", "function": function} | ({"id": call["id"]} if call.get("id") else {})

    return {"role": "assistant", "content": "", "tool_calls": list(map(spelled, calls))}


def tool_results(turns: Iterable[Message]) -> list[str] | None:
    """What tools returned since the user last spoke, or else before, with a passage for each item of a list."""
    exchanges: list[list[str]] = [[]]
    for turn in turns:
        if turn["role"] == "user":
            exchanges.append([])
        elif turn["role"] in ("tool", "function", "ipython"):
            exchanges[-1].append(turn["content"])
    results = exchanges[-1] or [result for exchange in exchanges for result in exchange]
    return [passage for result in results for passage in _passages(result)] if results else None


def _passages(result: str) -> list[str]:
    """The assistant read a tool's object as JSON, so that is its text."""

    def text(item: Any) -> str:
        is_text = is_blank(item) or isinstance(held_text(item) if isinstance(item, dict) else item, str)
        return plain_text(item) if is_text else json.dumps(item, ensure_ascii=False)

    items = structured(result)
    return list(map(text, items)) if isinstance(items, list) else [result]
