"""Chat messages in the spellings that data sets use, as plain `role` and `content`."""

from collections.abc import Mapping
from typing import Any

from factual_dpo.data.cells import shown
from factual_dpo.errors import UserError

Message = dict[str, Any]

_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "observation": "tool"}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "function")


def message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def with_system(prompt: list[Message], system: Any) -> list[Message]:
    """A row's `system` column goes before a prompt that has no system message of its own."""
    if isinstance(system, str) and system.strip() and prompt[0]["role"] != "system":
        return [message("system", system), *prompt]
    return prompt


def as_messages(value: Any, column: str, where: str) -> list[Message]:
    """One message or a list of them, in OpenAI's or ShareGPT's spelling."""
    items = [value] if isinstance(value, dict) else value
    if not isinstance(items, list) or not items or not all(isinstance(item, dict) for item in items):
        raise UserError(f"{where}: `{column}` is {shown(value)}. It must be text in quotes, or a list of messages.")
    return [_as_message(item, column, where) for item in items]


def text_of(value: str | list[Message]) -> str:
    """The words of a prompt or an answer, without roles."""
    return value if isinstance(value, str) else "\n".join(turn.get("content") or "" for turn in value)


def is_empty(value: str | list[Message]) -> bool:
    calls_a_tool = not isinstance(value, str) and any(turn.get("tool_calls") for turn in value)
    return not calls_a_tool and not text_of(value).strip()


def _as_message(item: Mapping[str, Any], column: str, where: str) -> Message:
    rest = {key: value for key, value in item.items() if value is not None}
    speaker = str(rest.pop("role", None) or rest.pop("from", None)).strip().lower()
    role = _ROLES.get(speaker, speaker)
    if role not in _KNOWN_ROLES:
        raise UserError(
            f"{where}: a message in `{column}` has the role {shown(speaker)}. Use system, user, assistant or tool."
        )
    content = rest.pop("content") if "content" in rest else rest.pop("value", "" if "tool_calls" in rest else None)
    if isinstance(content, list):  # Qwen3's template would render a list as nothing
        content = "".join(_text_part(part, column, where) for part in content)
    if not isinstance(content, str):
        raise UserError(f"{where}: a message in `{column}` has the content {shown(content)}. It must be text.")
    return message(role, content) | rest


def _text_part(part: Any, column: str, where: str) -> str:
    text = part.get("text") if isinstance(part, dict) else part
    if not isinstance(text, str):
        raise UserError(f"{where}: `{column}` holds {shown(part)}. Only text is supported, not images or audio.")
    return text
