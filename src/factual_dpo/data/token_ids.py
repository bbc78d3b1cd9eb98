"""Text to token ids, by TRL's rules, many rows to one call of the tokenizer."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jinja2 import TemplateError

from factual_dpo.errors import UserError
from factual_dpo.models.chat_template import encode, template_options

Text = str | list[dict[str, Any]]


class PairIds(NamedTuple):
    prompt: list[int]
    chosen: list[int]
    rejected: list[int]


def encode_pairs(
    tokenizer: Any, rows: Sequence[Mapping[str, Any]], places: Sequence[str], shared: Mapping[str, Any] | None
) -> list[PairIds]:
    """The ids of each row's three parts. `places` name the rows in messages."""
    groups: dict[str, list[int]] = defaultdict(list)
    for index, row in enumerate(rows):
        try:
            groups[repr(template_options(shared, row))].append(index)
        except (ValueError, AttributeError):
            raise UserError(
                f"{places[index]}: `tools` must be a JSON list, and `chat_template_kwargs` a JSON object."
            ) from None
    encoded: dict[int, PairIds] = {}
    for members in groups.values():
        options = template_options(shared, rows[members[0]])
        try:
            encoded.update(zip(members, _encode_alike(tokenizer, [rows[i] for i in members], options), strict=True))
        except UserError:
            raise
        except (TemplateError, TypeError, ValueError) as error:
            if len(members) == 1:
                raise UserError(f"{places[members[0]]}: the model's chat template refuses it: {error}") from None
            for index in members:  # one at a time, to name the row
                encode_pairs(tokenizer, [rows[index]], [places[index]], shared)
            raise
    return [encoded[index] for index in range(len(rows))]


def common_prefix_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    if second[: len(first)] == first:
        return len(first)
    return next((n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(second))


def _encode_alike(tokenizer: Any, rows: Sequence[Mapping[str, Any]], options: Mapping[str, Any]) -> list[PairIds]:
    prompts = encode(tokenizer, [row["prompt"] for row in rows], options, is_prompt=True)
    wholes = [
        encode(
            tokenizer,
            [row["prompt"] + _ending_once(row[side], tokenizer.eos_token or "") for row in rows],
            options,
            is_prompt=False,
        )
        for side in ("chosen", "rejected")
    ]
    pairs = []
    for prompt, chosen, rejected in zip(prompts, *wholes, strict=True):
        # Tokens may merge across the end of the prompt; the answers then begin where the ids part.
        start = min(common_prefix_length(prompt, chosen), common_prefix_length(prompt, rejected))
        pairs.append(PairIds(prompt[:start], chosen[start:], rejected[start:]))
    return pairs


def _ending_once(answer: Text, eos: str) -> Text:
    """The answer in the form that leaves it with one end-of-turn token: a template adds its own."""
    if isinstance(answer, str):
        return answer if answer.rstrip().endswith(eos) else answer + eos
    content = (answer[-1].get("content") or "").rstrip()
    if eos and content.endswith(eos):
        return [*answer[:-1], answer[-1] | {"content": content.removesuffix(eos)}]
    return answer
