"""A conversation as the model reads it."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from factual_dpo.errors import UserError


def prompt_token_ids(tokenizer: Any, prompt: Any, chat_template_kwargs: Mapping[str, Any] | None = None) -> list[int]:
    """The prompt as training sees it, for generation."""
    return encode(tokenizer, [prompt], template_options(chat_template_kwargs, {}), is_prompt=True)[0]


def template_options(shared: Mapping[str, Any] | None, row: Mapping[str, Any]) -> dict[str, Any]:
    """What the chat template is given for one row. With thinking on, Qwen3 would score an empty think block."""
    tools, own = (_parsed(row.get(column)) for column in ("tools", "chat_template_kwargs"))
    # Arrow gives every row every key, with None where the row had none.
    own = {key: value for key, value in (own or {}).items() if value is not None}
    return {"enable_thinking": False, **({"tools": tools} if tools else {}), **(shared or {}), **own}


def encode(tokenizer: Any, texts: Sequence[Any], options: Mapping[str, Any], *, is_prompt: bool) -> list[list[int]]:
    """Strings as they are, and conversations through the chat template."""
    quiet = {"verbose": False, "return_attention_mask": False}
    if isinstance(texts[0], str):
        ids = tokenizer(text=list(texts), **quiet)["input_ids"]
        doubled = [tokenizer.bos_token_id] * 2  # formatted text brings its own BOS
        return [row[1:] if row[:2] == doubled else row for row in ids]
    if not (tokenizer.chat_template or options.get("chat_template")):
        raise UserError(
            f"The tokenizer of {tokenizer.name_or_path or 'this model'} has no chat template. Use the model's "
            "instruct version, or plain-string rows with `apply_chat_template: false`."
        )
    options = {**options, "add_generation_prompt": is_prompt, "tokenizer_kwargs": quiet}
    return tokenizer.apply_chat_template(list(texts), tokenize=True, return_dict=False, **options)


def _parsed(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) and value else value
