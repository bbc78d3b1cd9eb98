"""Answers from token ids, in batches that are bounded by tokens.

`model.generate` would read a prompt once for each sample, carry finished rows to the end of the batch, apply
whatever penalties the model's own generation config holds, and make a sample depend on its neighbours.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from factual_dpo.logprobs.families import attention_widths
from factual_dpo.logprobs.forward import takes_tree
from factual_dpo.models.batches import TOKENS_PER_ROW, batches_by_length
from factual_dpo.models.decoders import Bundle, PaddedDecoder, TreeDecoder
from factual_dpo.models.replies import Reply
from factual_dpo.models.turn_end import stop_tokens

_ANSWERS_PER_BUNDLE = 8  # each passes over the others' keys, which costs more than it saves for many
_ANSWERS_PER_ROW = 16  # of `batch_size`: bounds the logits, where prompts and answers are very short
_MOST_ROWS = 256
_BROKEN = -1  # in place of a token, where the logits were NaN

Batch = list[tuple[int, Sequence[int]]]  # each prompt's index, with the numbers of its samples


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
    stop_strings: Sequence[str] = (),
    template: str | None = None,
) -> list[list[Reply]]:
    """`samples` answers for each prompt: greedy at temperature 0, otherwise drawn from the whole distribution.

    A prompt's random numbers depend on `seed` and on that prompt alone, so resuming and batching change no draw.
    No prompt is cut, and no answer goes past the model's window. `template` is the prompts' chat template, if it is
    not the tokenizer's.
    """
    stops = set(stop_tokens(tokenizer, model.generation_config.eos_token_id, template))
    reach = 1 + max((len(text.encode()) for text in stop_strings), default=0)  # a token is a byte at the least

    def has_ended(tokens: list[int]) -> bool:
        tail = tokenizer.decode(tokens[-reach:]) if stop_strings else ""
        return tokens[-1] in stops or any(text in tail for text in stop_strings)

    window = getattr(model.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize
    too_long = Reply(None, error=f"the prompt and reply do not fit the model's {window} tokens")
    answers = [[too_long] * samples for _ in prompts]
    fitting = [index for index, prompt in enumerate(prompts) if len(prompt) < window]
    on_tree = bool(fitting) and takes_tree(model, max(len(prompts[index]) for index in fitting) + max_new_tokens)
    batches = _tree_batches if on_tree else _padded_batches
    for batch in batches({index: prompts[index] for index in fitting}, samples, max_new_tokens, batch_size):
        bundles = [Bundle(prompts[index], len(own)) for index, own in batch]
        asked = [(index, sample) for index, own in batch for sample in own]
        draws = np.array([_draws(prompts[index], seed, sample, max_new_tokens) for index, sample in asked])
        limits = [min(max_new_tokens, window - len(prompts[index])) for index, _ in asked]
        decoder = TreeDecoder(model, bundles, max(limits)) if on_tree else PaddedDecoder(model, bundles)
        rows = _decode(decoder, torch.tensor(draws, device=model.device), limits, temperature, has_ended)
        for (index, sample), tokens in zip(asked, rows, strict=True):
            if tokens[-1] == _BROKEN:
                answers[index][sample] = Reply(None, error="the model gave NaN; try `dtype` float32")
            elif (finished := has_ended(tokens)) or len(tokens) == max_new_tokens:
                body = tokens[:-1] if tokens[-1] in stops else tokens
                text = tokenizer.decode(body, skip_special_tokens=True)
                answers[index][sample] = Reply(text, finished, tokens=len(body))
    return answers


def batch_size_for(model: Any) -> int:
    """The most that half of a GPU's free memory holds. A power of two, so that it seldom differs between two runs."""
    config, device = model.config.get_text_config(), model.device
    free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    key = 2 * config.num_hidden_layers * attention_widths(config)[1]
    logits = 3 * 4 * config.vocab_size  # in float32, with their probabilities and the running sum of those
    rows = free // 2 // (TOKENS_PER_ROW * key * model.dtype.itemsize + _ANSWERS_PER_ROW * logits)
    return 1 << (min(max(int(rows), 1), _MOST_ROWS).bit_length() - 1)


def _tree_batches(prompts: dict[int, list[int]], samples: int, new_tokens: int, batch_size: int) -> Iterator[Batch]:
    """Prompts that open alike go together, and a batch keeps at most `batch_size` × 1,024 keys in each layer."""
    most_keys = batch_size * TOKENS_PER_ROW
    slots = max(min(samples, _ANSWERS_PER_BUNDLE, most_keys // (2 * new_tokens)), 1)
    batch: Batch = []
    width = 0
    for index in sorted(prompts, key=lambda index: (-(len(prompts[index]) // TOKENS_PER_ROW), prompts[index])):
        for first in range(0, samples, slots):
            keys = (len(batch) + 1) * (max(width, len(prompts[index])) + slots * new_tokens)
            if batch and (keys > most_keys or len(batch) * slots >= batch_size * _ANSWERS_PER_ROW):
                yield batch
                batch, width = [], 0
            batch.append((index, range(samples)[first : first + slots]))
            width = max(width, len(prompts[index]))
    if batch:
        yield batch


def _padded_batches(prompts: dict[int, list[int]], samples: int, new_tokens: int, batch_size: int) -> Iterator[Batch]:
    wanted = [(index, sample) for index in prompts for sample in range(samples)]
    for places in batches_by_length([len(prompts[index]) + new_tokens for index, _ in wanted], batch_size):
        batch: dict[int, list[int]] = {}
        for index, sample in (wanted[place] for place in places):
            batch.setdefault(index, []).append(sample)
        yield list(batch.items())


def _draws(prompt: list[int], seed: int, sample: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, sample, len(prompt), *prompt]).random(count, dtype=np.float32)


@torch.no_grad()
def _decode(
    decoder: TreeDecoder | PaddedDecoder,
    draws: torch.Tensor,
    limits: list[int],
    temperature: float,
    has_ended: Callable[[list[int]], bool],
) -> list[list[int]]:
    """The tokens of each answer, drawn by its row of `draws`, and at most its limit of them."""
    rows: list[list[int]] = [[] for _ in limits]
    live, logits = list(range(len(rows))), decoder.read()
    for step in range(max(limits)):
        logits = logits.float()
        tokens = _pick(logits, draws[live, step], temperature).where(logits.amax(-1).isfinite(), _BROKEN).tolist()
        for row, token in zip(live, tokens, strict=True):
            rows[row].append(token)
        kept = [
            place
            for place, token in enumerate(tokens)
            if token != _BROKEN and step + 1 < limits[live[place]] and not has_ended(rows[live[place]])
        ]
        if not kept:
            break
        live, logits = [live[place] for place in kept], decoder.go_on(kept, [tokens[place] for place in kept])
    return rows


def _pick(logits: torch.Tensor, draws: torch.Tensor, temperature: float) -> torch.Tensor:
    if temperature == 0:
        return logits.argmax(-1)
    cumulative = (logits / temperature).softmax(-1).cumsum(-1)
    picked = torch.searchsorted(cumulative, draws[:, None] * cumulative[:, -1:], right=True)
    return picked[:, 0].clamp(max=logits.shape[-1] - 1)
