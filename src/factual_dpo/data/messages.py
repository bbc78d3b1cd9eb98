"""Chat messages in the spellings that data sets use, as plain `role` and `content`."""

import json
import re
from collections.abc import Mapping
from typing import Any

from factual_dpo.data.cells import shown, structured
from factual_dpo.errors import UserError
from factual_dpo.models.chat_template import ANSWER_TURN_BREAK
from factual_dpo.models.chat_template import Message as Message
from factual_dpo.models.chat_template import Text as Text

_CALLING_ROLES = ("function_call", "tool_call")
_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "bot", "model", "ai", *_CALLING_ROLES), "assistant"),
    **dict.fromkeys(("observation", "tool_response"), "tool"),
}
SYSTEM_ROLES = ("system", "developer")
_KNOWN_ROLES = (*SYSTEM_ROLES, "user", "assistant", "tool", "ipython", "function")
_MESSAGES_AS_JSON = re.compile(r"""\s*\[\s*\{(?=.*["'](?:role|from|type)["']\s*:)""", re.DOTALL)


def message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def with_system(prompt: list[Message], system: Any) -> list[Message]:
    """A row's `system` column goes before a prompt that has no system message of its own."""
    if isinstance(system, str) and system.strip() and prompt[0]["role"] != "system":
        return [message("system", system), *prompt]
    return prompt


def decoded(value: Any) -> Any:
    """Messages, or text in parts, that were stored as JSON text. Any other text stays text."""
    if isinstance(value, str) and _MESSAGES_AS_JSON.match(value):
        parsed = structured(value)
        if isinstance(parsed, list) and all(isinstance(item, dict) for item in parsed):
            are_parts = all(item.keys() == {"type", "text"} and item["type"] == "text" for item in parsed)
            return parsed if are_parts or all(_speaker(item) in _KNOWN_ROLES for item in parsed) else value
    return value


def as_text(value: Any, column: str, where: str) -> Text:
    """A prompt or an answer: a string, text in parts, or messages."""
    value = decoded(value)
    if value is None:
        raise UserError(f"{where}: `{column}` has no value. Fill it in, or remove the row.")
    if isinstance(value, str) or type(value) is int:  # a whole number is spelled one way only; `1.50` has lost its zero
        return str(value)
    if isinstance(value, list) and value and all(map(_is_part, value)):
        return "".join(_text_part(part, column, where) for part in value)
    return as_messages(value, column, where)


def as_messages(value: Any, column: str, where: str) -> list[Message]:
    """One message or a list of them, in OpenAI's, ShareGPT's or ms-swift's spelling."""
    items = [value] if isinstance(value, dict) else value
    if not isinstance(items, list) or not items or not all(isinstance(item, dict) for item in items):
        raise UserError(f"{where}: `{column}` is {shown(value)}. It must be text in quotes, or a list of messages.")
    turns: list[Message] = []
    for item in items:
        turn = _as_message(item, column, where)
        # A call that is a message of its own belongs to the assistant's turn before it.
        if _raw_speaker(item) in _CALLING_ROLES and turns and turns[-1]["role"] == "assistant":
            turns[-1]["tool_calls"] = [*turns[-1].get("tool_calls", []), *turn["tool_calls"]]
        else:
            turns.append(turn)
    return turns


def text_of(value: Text) -> str:
    """The words of a prompt or an answer, without roles."""
    return value if isinstance(value, str) else "\n".join(turn.get("content") or "" for turn in value)


def answer_text(answer: Text) -> str:
    """What the assistant itself says in an answer."""
    if isinstance(answer, str):
        return answer
    return ANSWER_TURN_BREAK.join(turn["content"] for turn in answer if turn["role"] == "assistant" and turn["content"])


def is_empty(value: Text) -> bool:
    calls_a_tool = not isinstance(value, str) and any(turn.get("tool_calls") for turn in value)
    return not calls_a_tool and not text_of(value).strip()


def _raw_speaker(item: Mapping[str, Any]) -> str:
    return str(item.get("role") or item.get("from")).strip().lower()


def _speaker(item: Mapping[str, Any]) -> str:
    return _ROLES.get(_raw_speaker(item), _raw_speaker(item))


def _as_message(item: Mapping[str, Any], column: str, where: str) -> Message:
    role = _speaker(item)
    if role not in _KNOWN_ROLES:
        raise UserError(
            f"{where}: a message in `{column}` has the role {shown(role)}. Use system, user, assistant or tool."
        )
    rest = {key: value for key, value in item.items() if value is not None and key not in ("role", "from")}
    if "function_call" in rest:  # OpenAI's spelling before `tool_calls`
        rest["tool_calls"] = _calls(rest.pop("function_call"), column, where)
    holder = next((key for key in ("content", "value", "parts", "refusal") if key in rest), None)
    content = rest.pop(holder) if holder else "" if "tool_calls" in rest else None
    if _raw_speaker(item) in _CALLING_ROLES:
        content, rest["tool_calls"] = "", _calls(content, column, where)
    elif role == "tool" and not isinstance(content, str | None) and not _is_parts(content):
        content = json.dumps(content, ensure_ascii=False)  # a tool's result, left as an object
    elif isinstance(content, list):  # Qwen3's template would render a list as nothing
        thoughts = [part for part in content if isinstance(part, dict) and isinstance(part.get("thinking"), str)]
        rest |= {"reasoning_content": "".join(part["thinking"] for part in thoughts)} if thoughts else {}
        content = "".join(_text_part(part, column, where) for part in content if part not in thoughts)
    if not isinstance(content, str):
        raise UserError(f"{where}: a message in `{column}` has the content {shown(content)}. It must be text.")
    if isinstance(rest.get("tool_calls"), str):
        rest["tool_calls"] = structured(rest["tool_calls"]) or []
    calls = rest.get("tool_calls", [])
    if not isinstance(calls, list) or not all(map(_is_call, calls)):
        raise _bad_call(calls, column, where)
    return message(role, content) | rest


def _calls(value: Any, column: str, where: str) -> list[dict[str, Any]]:
    parsed = structured(value)
    calls = parsed if isinstance(parsed, list) else [parsed]
    if not calls or not all(map(_is_call, calls)):
        raise _bad_call(value, column, where)
    return [call if "function" in call else {"type": "function", "function": call} for call in calls]


def _is_call(call: Any) -> bool:
    function = isinstance(call, dict) and (call.get("function") or call)
    return isinstance(function, dict) and isinstance(function.get("name"), str)


def _bad_call(value: Any, column: str, where: str) -> UserError:
    return UserError(
        f"{where}: a tool call in `{column}` is {shown(value)}. Write it as JSON, with a `name` and `arguments`."
    )


def _is_part(item: Any) -> bool:
    return isinstance(item, dict) and not (item.get("role") or item.get("from")) and ("text" in item or "type" in item)


def _is_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, str) or _is_part(part) for part in content)


def _text_part(part: Any, column: str, where: str) -> str:
    text = part
    if isinstance(part, dict):  # Parquet gives every part every key
        text = part.get({"refusal": "refusal", "text": "value"}.get(str(part.get("type")), "text"))
        text = part.get("text") if text is None else text
    if not isinstance(text, str):
        raise UserError(f"{where}: `{column}` holds {shown(part)}. Only text is supported, not images or audio.")
    return text
