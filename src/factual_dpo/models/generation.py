"""Batched decoding from token ids.

`model.generate` would read a prompt once for each sample, carry finished rows to the end of the batch, apply
whatever penalties the model's own generation config holds, and make a sample depend on its neighbours.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from factual_dpo.errors import UserError
from factual_dpo.models.batches import batches_by_length

_BROKEN = -1  # in place of a token, where the logits were NaN


@dataclass(frozen=True)
class Generation:
    text: str
    tokens: int  # without the end-of-turn token
    finished: bool  # False where `max_new_tokens` cut it off
    error: str | None = None  # why it is no answer at all


def generate(
    model: Any,
    tokenizer: Any,
    prompts: Sequence[list[int]],
    *,
    max_new_tokens: int,
    temperature: float = 0.0,
    samples: int = 1,
    batch_size: int = 32,
    seed: int = 0,
) -> list[list[Generation]]:
    """`samples` answers for each prompt: greedy at temperature 0, otherwise drawn from the whole distribution.

    A prompt's random numbers depend on `seed` and on that prompt alone, so resuming and batching change no draw.
    No prompt is cut, and no answer goes past the model's window.
    """
    if min(max_new_tokens, samples, batch_size) < 1 or not temperature >= 0 or seed < 0:
        raise UserError(
            "`max_new_tokens`, `samples` and `batch_size` must be at least 1; `temperature` and `seed` at least 0."
        )
    stops = _stop_tokens(model, tokenizer)
    window = getattr(model.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize
    too_long = Generation("", 0, False, f"the prompt and reply do not fit the model's {window} tokens")
    answers = [[too_long] * samples for _ in prompts]
    wanted = [
        (index, sample) for index, prompt in enumerate(prompts) if len(prompt) < window for sample in range(samples)
    ]
    for batch in batches_by_length([len(prompts[index]) for index, _ in wanted], batch_size):
        asked = [wanted[place] for place in batch]
        draws = [_draws(prompts[index], seed, sample, max_new_tokens) for index, sample in asked]
        rows = _decode(model, [prompts[index] for index, _ in asked], np.array(draws), temperature, stops, window)
        for (index, sample), tokens in zip(asked, rows, strict=True):
            finished = tokens[-1] in stops
            if tokens[-1] == _BROKEN:
                answers[index][sample] = Generation("", 0, False, "the model gave NaN; try `dtype` float32")
            elif finished or len(tokens) == max_new_tokens:
                body = tokens[:-1] if finished else tokens
                answers[index][sample] = Generation(
                    tokenizer.decode(body, skip_special_tokens=True), len(body), finished
                )
    return answers


def _stop_tokens(model: Any, tokenizer: Any) -> set[int]:
    configured = model.generation_config.eos_token_id
    tokens = [*(configured if isinstance(configured, list) else [configured]), tokenizer.eos_token_id]
    return {token for token in tokens if token is not None}


def _draws(prompt: list[int], seed: int, sample: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, sample, len(prompt), *prompt]).random(count, dtype=np.float32)


@torch.no_grad()
def _decode(
    model: Any, asked: list[list[int]], numbers: np.ndarray, temperature: float, stops: set[int], window: int
) -> list[list[int]]:
    """One row of tokens for each prompt that is `asked`, drawn by its row of `numbers`. Equal prompts are read once."""
    prompts = [list(prompt) for prompt in dict.fromkeys(map(tuple, asked))]
    device, width = model.device, max(map(len, prompts))
    inputs = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=device)
    draws, cache = torch.tensor(numbers, device=device), None

    rows: list[list[int]] = [[] for _ in draws]
    live = list(range(len(draws)))
    sources = [prompts.index(list(prompt)) for prompt in asked]  # the batch row that each live row continues
    for step in range(draws.shape[1]):
        positions = (mask.cumsum(-1) - 1).clamp(min=0)[:, -inputs.shape[1] :]
        output = model(
            input_ids=inputs,
            attention_mask=mask,
            position_ids=positions,
            cache=cache,
            use_cache=True,
            logits_to_keep=1,
        )
        cache = output.cache
        logits = output.logits[sources, -1].float()
        tokens = _pick(logits, draws[live, step], temperature).where(logits.amax(-1).isfinite(), _BROKEN).tolist()
        for row, token in zip(live, tokens, strict=True):
            rows[row].append(token)

        going_on = [
            place
            for place, token in enumerate(tokens)
            if token not in stops and token != _BROKEN and len(asked[live[place]]) + step + 1 < window
        ]
        if not going_on:
            break
        kept = [sources[place] for place in going_on]
        if kept != list(range(len(mask))):
            cache.reorder_cache(torch.tensor(kept, device=device))
        mask = torch.nn.functional.pad(mask[kept], (0, 1), value=1)
        inputs = torch.tensor([[tokens[place]] for place in going_on], device=device)
        live, sources = [live[place] for place in going_on], list(range(len(going_on)))
    return rows


def _pick(logits: torch.Tensor, draws: torch.Tensor, temperature: float) -> torch.Tensor:
    if temperature == 0:
        return logits.argmax(-1)
    cumulative = (logits / temperature).softmax(-1).cumsum(-1)
    picked = torch.searchsorted(cumulative, draws[:, None] * cumulative[:, -1:], right=True)
    return picked[:, 0].clamp(max=logits.shape[-1] - 1)
