"""The ways in which chat templates want the same conversation spelled: its roles, tool calls and reasoning."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import Any

Message = dict[str, Any]
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_INLINE = "<think>"
_LIKE_ROLES = {"developer": "system", "ipython": "tool", "function": "tool"}


@dataclass(frozen=True)
class Spelling:
    own_roles: tuple[str, ...]  # the rare roles that the template knows
    reasoning_in: str | None = None  # a message's key, or think tags in its content; None leaves it where it is
    arguments_as_text: bool = False
    null_content: bool = False  # beside a tool call
    thinks_from: int | None = None  # from this message on, an assistant's turn without reasoning gets an empty one
    template: str | None = None

    def __call__(self, conversation: list[Message], options: Mapping[str, Any]) -> tuple[list[Message], dict[str, Any]]:
        """The conversation and the template's options in this spelling."""
        changes: dict[str, Any] = {"chat_template": self.template} if self.template else {}
        if self.null_content and isinstance(tools := options.get("tools"), list):
            changes["tools"] = [
                tool if "function" in tool else {"type": "function", "function": tool} for tool in tools
            ]
        return [self._turn(turn, index) for index, turn in enumerate(conversation)], {**options, **changes}

    def _turn(self, given: Message, index: int) -> Message:
        turn = dict(given)
        if turn["role"] not in self.own_roles:
            turn["role"] = _LIKE_ROLES.get(turn["role"], turn["role"])
        if turn["role"] != "assistant":
            return turn
        if self.reasoning_in:
            reasoning, content = _parted(turn)
            turn = {key: value for key, value in turn.items() if key not in REASONING_KEYS} | {"content": content}
            if reasoning or (self.thinks_from is not None and index >= self.thinks_from):
                inline = {"content": f"<think>\n{reasoning}\n</think>\n\n{content}"}
                turn |= inline if self.reasoning_in == _INLINE else {self.reasoning_in: reasoning}
        if turn.get("tool_calls"):
            turn["tool_calls"] = list(map(self._call, turn["tool_calls"]))
            turn["content"] = turn.get("content") or (None if self.null_content else "")
        return turn

    def _call(self, call: Mapping[str, Any]) -> dict[str, Any]:
        function = call.get("function") or call
        arguments = arguments_of(function)
        if self.arguments_as_text and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        rest = {key: value for key, value in call.items() if key not in ("name", "arguments")}
        return {"type": "function", **rest, "function": {"name": function["name"], "arguments": arguments}}


def arguments_of(function: Mapping[str, Any]) -> Any:
    """As an object. OpenAI stores them as JSON text, which most templates would teach as one quoted string."""
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError):
            return json.loads(arguments)
    return arguments


def spellings(
    tokenizer: Any, conversation: list[Message], options: Mapping[str, Any], *, answer_from: int | None = None
) -> Iterator[Spelling]:
    """The plainest first. With `answer_from`, also those that only an answer needs."""
    source = str(options.get("chat_template") or tokenizer.chat_template)
    own_roles = tuple(role for role in ("developer", "ipython") if f"'{role}'" in source or f'"{role}"' in source)
    yield Spelling(own_roles)
    assistants = [turn for turn in conversation if turn["role"] == "assistant"]
    homes = [None, *REASONING_KEYS, _INLINE] if any(_parted(turn)[0] for turn in assistants) else [None]
    switches = (False, True) if options.get("tools") or any(turn.get("tool_calls") for turn in assistants) else (False,)
    templates = [None] if answer_from is None or options.get("chat_template") else _with_training_template(tokenizer)
    for template in templates:
        for home, as_text, null_content in product(homes, switches, switches):
            if template or home or as_text or null_content:
                yield Spelling(own_roles, home, as_text, null_content, template=template)
        if answer_from is not None:
            for as_text in switches:
                yield Spelling(own_roles, _INLINE, as_text, thinks_from=answer_from, template=template)


def _with_training_template(tokenizer: Any) -> Iterator[str | None]:
    """The model's own template, then TRL's variant of it that keeps the reasoning of every turn."""
    yield None
    from trl.chat_template_utils import get_training_chat_template

    try:
        template = get_training_chat_template(tokenizer)
    except Exception:  # it has none, and on the way has run the template on conversations of its own
        return
    if template:
        yield template


def _parted(turn: Message) -> tuple[str, str]:
    """A turn's reasoning and the rest of its content."""
    content = turn.get("content") or ""
    if given := [turn[key] for key in REASONING_KEYS if isinstance(turn.get(key), str) and turn[key].strip()]:
        return "\n".join(dict.fromkeys(given)), content
    thought, closed, rest = content.partition("</think>")
    return (thought.replace("<think>", "", 1).strip(), rest.lstrip("\n")) if closed else ("", content)
