"""Where a prompt ends, in answers that may hold a copy of it."""

import re
from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

from factual_dpo.data.messages import Message, Text, message, with_system
from factual_dpo.errors import UserError

_TRANSCRIPT_TURN = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")
# Where a shared opening is cut, best first: after a question or a line, after a sentence, after a word.
_PROMPT_ENDS = [re.compile(pattern) for pattern in (r"\?(?=\s)|？|\S(?= *\n)", r"[.!:](?=\s)|[。！]", r"\S(?=\s)")]


def split_off_prompt(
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
