"""Each PRM family's input, and where in it each step's score is read.

Places come from how the text was built, never from a search for a marker: steps may hold the markers too.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from factual_dpo.data.messages import message

QWEN_SYSTEM = "Please reason step by step, and put your final answer within \\boxed{}."
QWEN_MARKER = "<extra_0>"
SHEPHERD_TAG = " ки"


@dataclass(frozen=True)
class PrmInput:
    tokens: list[int]
    places: list[int]  # one for each step


def last_token(tokenizer: Any, text: str) -> int:
    return int(tokenizer.encode(text, add_special_tokens=False)[-1])


def _qwen(tokenizer: Any, question: str, steps: list[str]) -> PrmInput | None:
    marked = [step.strip() + QWEN_MARKER for step in steps]
    turns = [message("system", QWEN_SYSTEM), message("user", question), message("assistant", "".join(marked))]
    text = tokenizer.apply_chat_template(turns, tokenize=False)
    start = text.rfind("".join(marked))
    ends = [start + end for end in accumulate(map(len, marked))]
    return _located(tokenizer, text, ends, tokenizer.get_added_vocab().get(QWEN_MARKER), add_special_tokens=False)


def _math_shepherd(tokenizer: Any, question: str, steps: list[str]) -> PrmInput | None:
    lines = [("\n" if index else f"{question} ") + step.strip() + SHEPHERD_TAG for index, step in enumerate(steps)]
    tag = last_token(tokenizer, "a" + SHEPHERD_TAG)
    return _located(tokenizer, "".join(lines), list(accumulate(map(len, lines))), tag, add_special_tokens=True)


def _rlhflow(tokenizer: Any, question: str, steps: list[str]) -> PrmInput | None:
    turns, ends = [], []
    for index, step in enumerate(steps):
        turns.append(message("user", step if index else f"{question} {step}"))
        ends.append(len(tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)) + len("+"))
        turns.append(message("assistant", "+"))
    text = tokenizer.apply_chat_template(turns, tokenize=False)
    replies = _located(tokenizer, text, ends, last_token(tokenizer, "+"), add_special_tokens=False)
    return replies and PrmInput(replies.tokens, [place - 1 for place in replies.places])  # what predicts each reply


def _token_classifier(tokenizer: Any, question: str, steps: list[str]) -> PrmInput:
    """Every part is tokenised alone, as TRL's PRM trainer did."""
    prompt, separator, *parts = tokenizer([question, "\n", *steps], add_special_tokens=False)["input_ids"]
    tokens = prompt if tokenizer.bos_token_id is None else [tokenizer.bos_token_id, *prompt]
    places = []
    for part in parts:
        tokens += part + separator
        places.append(len(tokens) - 1)
    return PrmInput(tokens, places)


def _located(
    tokenizer: Any, text: str, ends: list[int], marker: int | None, *, add_special_tokens: bool
) -> PrmInput | None:
    """None unless the token that closes at each of these characters is the marker."""
    encoded = tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)
    places = [encoded.char_to_token(end - 1) if 0 < end <= len(text) else None for end in ends]
    if any(place is None or encoded["input_ids"][place] != marker for place in places):
        return None
    return PrmInput(encoded["input_ids"], [int(place or 0) for place in places])


INPUT_BUILDERS: dict[str, Callable[[Any, str, list[str]], PrmInput | None]] = {
    "qwen": _qwen,
    "math_shepherd": _math_shepherd,
    "rlhflow": _rlhflow,
    "token_classifier": _token_classifier,
}
