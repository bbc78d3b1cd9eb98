"""One row in any of the common preference layouts, as `prompt`, `chosen` and `rejected`."""

import re
from collections.abc import Mapping
from typing import Any

from factual_dpo.data.columns import missing_column
from factual_dpo.data.messages import Message, as_messages, message, with_system
from factual_dpo.data.token_ids import Text, common_prefix_length
from factual_dpo.errors import UserError

_PROMPT_COLUMNS = ("prompt", "conversations")
# With one of these beside plain answers, a shared opening such as "It is" must not be taken for the prompt.
_UNMAPPED_PROMPTS = {"question", "instruction", "input", "query", "problem"}
_TRANSCRIPT_TURN = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")
# Where a shared opening is cut, best first: after a question or a line, after a sentence, after a word.
_PROMPT_ENDS = [re.compile(pattern) for pattern in (r"\?(?=\s)|？|\S(?= *\n)", r"[.!:](?=\s)|[。！]", r"\S(?=\s)")]


def has_prompt(row: Mapping[str, Any]) -> bool:
    """Whether the row says where its prompt ends. If not, it is what two strings have in common."""
    return any(name in row for name in (*_PROMPT_COLUMNS, "preferred_output")) or not isinstance(row.get("chosen"), str)


def standard_pair(row: Mapping[str, Any], where: str, apply_chat_template: bool = True) -> dict[str, Any]:
    """The row with its three texts as message lists, or as raw strings if they were and no template is wanted."""
    rest = _from_openai(row, where) if "preferred_output" in row else dict(row)
    for name in ("chosen", "rejected"):
        if name not in rest:
            raise missing_column(name, row, where)
    prompt_column = next((name for name in _PROMPT_COLUMNS if name in rest), None)
    chosen, rejected = (_as_text(rest.pop(name), name, where) for name in ("chosen", "rejected"))
    prompt: Text | None = None
    if prompt_column and (rest[prompt_column] is not None or isinstance(chosen, str)):
        prompt = _as_text(rest[prompt_column], prompt_column, where)
    rest.pop(prompt_column or "prompt", None)

    if prompt is None and isinstance(chosen, str) and isinstance(rejected, str):
        if apply_chat_template and chosen.lstrip().startswith("Human:") and rejected.lstrip().startswith("Human:"):
            chosen, rejected = _from_transcript(chosen), _from_transcript(rejected)
        else:
            cut = _prompt_end(chosen, rejected)
            if not cut or not _UNMAPPED_PROMPTS.isdisjoint(name.lower() for name in rest):
                raise missing_column("prompt", row, where)
            prompt, chosen, rejected = chosen[:cut], chosen[cut:], rejected[cut:]
            if apply_chat_template:
                chosen, rejected = chosen.lstrip(), rejected.lstrip()
    if apply_chat_template or not all(isinstance(text, str) for text in (prompt, chosen, rejected)):
        prompt, chosen, rejected = _as_conversation(prompt, chosen, rejected, where)
        if not prompt:
            raise missing_column("prompt", row, where)
        prompt = with_system(prompt, rest.get("system"))
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected} | rest


def _as_text(value: Any, column: str, where: str) -> Text:
    if isinstance(value, str):
        return value
    if value is None:
        raise UserError(f"{where}: `{column}` has no value. Fill it in, or remove the row.")
    # A whole number is spelled one way only; `1.50` has already lost its zero.
    return str(value) if type(value) is int else as_messages(value, column, where)


def _from_openai(row: Mapping[str, Any], where: str) -> dict[str, Any]:
    for name in ("input", "non_preferred_output"):
        if name not in row:
            raise missing_column(name, row, where)
    rest = dict(row)
    request = rest.pop("input")
    if isinstance(request, dict) and "messages" in request:
        rest |= {"tools": request["tools"]} if request.get("tools") else {}
        request = request["messages"]
    answers = {"chosen": rest.pop("preferred_output"), "rejected": rest.pop("non_preferred_output")}
    return rest | {"prompt": request} | answers


def _from_transcript(text: str) -> list[Message]:
    """The `Human: ... Assistant: ...` strings of Anthropic's hh-rlhf."""
    _, *parts = _TRANSCRIPT_TURN.split(text.lstrip())
    turns = zip(parts[::2], parts[1::2], strict=True)
    return [message("user" if speaker == "Human" else "assistant", content) for speaker, content in turns]


def _prompt_end(chosen: str, rejected: str) -> int:
    shared = chosen[: common_prefix_length(chosen, rejected)]
    for pattern in _PROMPT_ENDS:
        if ends := [match.end() for match in pattern.finditer(shared)]:
            return ends[-1]
    return 0


def _as_conversation(
    prompt: Text | None, chosen: Text, rejected: Text, where: str
) -> tuple[list[Message], list[Message], list[Message]]:
    """The answers may be whole conversations, with or without a copy of the question in `prompt`."""
    first, second = ([message("assistant", text)] if isinstance(text, str) else text for text in (chosen, rejected))
    given = [message("user", prompt)] if isinstance(prompt, str) else prompt or []
    if given and first[0]["role"] == second[0]["role"] == "assistant" and first[: len(given)] != given:
        return given, first, second
    start = min(common_prefix_length(first, second), len(first) - 1, len(second) - 1)
    while start >= 0 and not first[start]["role"] == second[start]["role"] == "assistant":
        start -= 1
    if start < 0:
        raise UserError(
            f"{where}: `chosen` and `rejected` must be the same conversation up to a turn of the assistant's. "
            "Give both one question, or remove the row."
        )
    shared = first[:start]
    if not isinstance(prompt, str) and shared[: len(given)] != given:
        if given[-len(shared) :] == shared:
            shared = given
        elif all(turn["role"] == "system" for turn in given):
            shared = given + shared
        else:
            raise UserError(f"{where}: `prompt` differs from the question inside `chosen`. Keep only one of them.")
    return shared, first[start:], second[start:]
