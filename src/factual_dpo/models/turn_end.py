"""The token that ends an assistant's turn. Training teaches the template's, which need not be the tokenizer's EOS."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from jinja2 import TemplateError

_ANSWER = "⦃answer⦄"


def end_of_turn(tokenizer: Any, template: str | None = None) -> str:
    """The special token that the chat template puts right after an answer, or else the EOS."""
    return _closing_token(tokenizer, template, str(tokenizer.chat_template)) or str(tokenizer.eos_token or "")


@lru_cache(maxsize=4)  # it is asked for each row; a tokenizer's own template may be replaced meanwhile
def _closing_token(tokenizer: Any, template: str | None, _own_template: str) -> str:
    turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _ANSWER}]
    try:
        text = tokenizer.apply_chat_template(turns, chat_template=template, tokenize=False)
    except (TemplateError, TypeError, ValueError):  # it has none, or one that needs more than this
        text = ""
    ending = text.partition(_ANSWER)[2].lstrip()
    closing = (token for token in tokenizer.get_added_vocab() if token.strip() and ending.startswith(token))
    return str(max(closing, key=len, default=""))


def stop_tokens(tokenizer: Any, configured: int | Sequence[int] | None, template: str | None = None) -> list[int]:
    """The end of a turn first, and then the EOS and those of a generation config."""
    ending = tokenizer.get_added_vocab().get(end_of_turn(tokenizer, template))
    tokens = [ending, tokenizer.eos_token_id, *(configured if isinstance(configured, Sequence) else [configured])]
    return [token for token in dict.fromkeys(tokens) if token is not None]
