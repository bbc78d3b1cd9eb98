"""Two ways to get the next token's logits for a batch of answers: on the prefix tree, and by the model's own cache."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from factual_dpo.logprobs.attention import Scoring, attend_under_mask
from factual_dpo.logprobs.forward import next_logits
from factual_dpo.logprobs.pack import Segments
from factual_dpo.logprobs.tree import build_tree, shared_length

_TOKENS_READ_AT_ONCE = {"cpu": 1024, "accelerator": 8192}
_LIVE_SHARE = 0.75  # once fewer of the kept prompts are still being answered, the others are dropped


class Bundle(NamedTuple):
    """A prompt, and how many answers to it are written side by side."""

    prompt: list[int]
    answers: int


class PaddedDecoder:
    """For any model. A prompt is read once, and its keys are then copied for each answer."""

    def __init__(self, model: Any, bundles: Sequence[Bundle]) -> None:
        self._model, self._bundles, self._cache = model, bundles, None
        self._sources = [number for number, bundle in enumerate(bundles) for _ in range(bundle.answers)]

    def read(self) -> Tensor:
        """Logits for the first token of each answer, bundle by bundle."""
        prompts, device = [bundle.prompt for bundle in self._bundles], self._model.device
        width = max(map(len, prompts))
        self._mask = torch.tensor([[0] * (width - len(own)) + [1] * len(own) for own in prompts], device=device)
        return self._run([[0] * (width - len(own)) + own for own in prompts])[self._sources]

    def go_on(self, kept: list[int], tokens: list[int]) -> Tensor:
        """Of the answers so far, those at `kept` get these tokens. Logits for their next ones."""
        rows = [self._sources[place] for place in kept]
        if rows != list(range(len(self._mask))):
            self._cache.reorder_cache(torch.tensor(rows, device=self._mask.device))  # type: ignore[attr-defined]
        self._mask = torch.nn.functional.pad(self._mask[rows], (0, 1), value=1)
        self._sources = list(range(len(kept)))
        return self._run([[token] for token in tokens])

    def _run(self, inputs: list[list[int]]) -> Tensor:
        output = self._model(
            input_ids=torch.tensor(inputs, device=self._mask.device),
            attention_mask=self._mask,
            position_ids=(self._mask.cumsum(-1) - 1).clamp(min=0)[:, -len(inputs[0]) :],
            cache=self._cache,
            use_cache=True,
            logits_to_keep=1,
        )
        self._cache = output.cache
        return output.logits[:, -1]


class TreeDecoder:
    """Prompts are read as a prefix tree, without padding. A bundle's answers then share one copy of its keys.

    A bundle has one row of keys: its prompt, right-aligned, and then a slot for each answer at each step. All heads of
    all its answers read that row in one pass. Only unfinished answers go through the model's other layers.
    """

    def __init__(self, model: Any, bundles: Sequence[Bundle], max_new_tokens: int) -> None:
        self._model, self._device = model, model.device
        self._prompts = [np.array(bundle.prompt) for bundle in bundles]
        self._width, self._slots = max(map(len, self._prompts)), max(bundle.answers for bundle in bundles)
        self._capacity = self._width + self._slots * (max_new_tokens - 1)
        self._lengths = self._tensor([len(prompt) for prompt in self._prompts])
        self._rows = np.repeat(np.arange(len(bundles)), [bundle.answers for bundle in bundles])  # of each answer
        self._own_slots = np.concatenate([np.arange(bundle.answers) for bundle in bundles])
        self._layers: dict[int, list[Tensor]] = {}  # keys and values, as (rows, heads, places, head size)
        self._step = -1

    def read(self) -> Tensor:
        logits = []
        for run in self._runs():
            tree = build_tree(self._prompts[run])
            # Padding repeats a real token's keys, so that no masked place holds NaN.
            self._reading = run, self._tensor([np.pad(own, (self._width - len(own), 0), "edge") for own in tree.paths])
            inputs = self._tensor(tree.tokens)[None], self._tensor(tree.positions)[None]
            segments = Segments(tree).to(self._device)
            logits.append(next_logits(self._model, *inputs, self._reading[1][:, -1], segments=segments, memory=self))
        return torch.cat(logits)[self._tensor(self._rows)]

    def go_on(self, kept: list[int], tokens: list[int]) -> Tensor:
        self._rows, self._own_slots, self._step = self._rows[kept], self._own_slots[kept], self._step + 1
        live, renumbered = np.unique(self._rows, return_inverse=True)
        if len(live) < _LIVE_SHARE * len(self._lengths):
            self._rows, self._lengths = renumbered, self._lengths[staying := self._tensor(live)]
            for layer, states in self._layers.items():
                self._layers[layer] = [own.index_select(0, staying) for own in states]
        self._answering = self._tensor(self._rows), self._tensor(self._own_slots)
        self._masks: dict[int | None, Tensor] = {}
        positions = self._lengths[self._answering[0]] + self._step
        everywhere = torch.arange(len(tokens), device=self._device)
        return next_logits(self._model, self._tensor([tokens]), positions[None], everywhere, segments=None, memory=self)

    def keep(self, layer: int, key: Tensor, value: Tensor) -> None:
        run, paths = self._reading
        if layer not in self._layers:
            shape = len(self._prompts), key.shape[1], self._capacity, key.shape[2]
            self._layers[layer] = [key.new_empty(shape), value.new_empty(shape)]
        for kept, states in zip(self._layers[layer], (key, value), strict=True):
            kept[run, :, : self._width] = states[paths].transpose(1, 2)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        (rows, slots), start = self._answering, self._width + self._step * self._slots
        keys, values = (kept[:, :, : start + self._slots] for kept in self._layers[layer])
        for kept, states in ((keys, key), (values, value)):
            kept[:, :, start:] = 0
            kept[rows, :, start + slots] = states
        (count, heads, _, size), sharing = keys.shape, query.shape[1] // key.shape[1]
        queries = query.new_zeros(count, heads, self._slots, sharing, size)
        queries[rows, :, slots] = query.unflatten(1, (heads, sharing))
        if scoring.window not in self._masks:
            self._masks[scoring.window] = self._mask(scoring.window, query.dtype).repeat_interleave(sharing, dim=2)
        output = attend_under_mask(queries.flatten(2, 3), keys, values, self._masks[scoring.window], scoring)
        return output.unflatten(2, (self._slots, sharing))[rows, :, slots].flatten(1, 2)

    def _mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        """To add to the scores: (rows, 1, slots, places)."""
        places = torch.arange(-self._width, (self._step + 1) * self._slots, device=self._device)
        slots = torch.arange(self._slots, device=self._device)[:, None]
        visible = (places >= -self._lengths[:, None, None, None]) & ((places < 0) | (places % self._slots == slots))
        if window:
            visible &= self._step - torch.where(places < 0, places, places // self._slots) < window
        return torch.where(visible, 0, -torch.inf).to(dtype)

    def _runs(self) -> Iterator[slice]:
        """Neighbouring prompts that make one tree."""
        most = _TOKENS_READ_AT_ONCE["cpu" if self._device.type == "cpu" else "accelerator"]
        start, size = 0, len(self._prompts[0])
        for number, prompt in enumerate(self._prompts[1:], 1):
            shared = shared_length(self._prompts[number - 1], prompt)
            size += len(prompt) - shared
            # A cut inside a shared passage would read it twice. Many leaves gather many keys, though.
            if size > (2 * most if 2 * shared > len(prompt) else most) or (number - start) * len(prompt) > 16 * most:
                yield slice(start, number)
                start, size = number, len(prompt)
        yield slice(start, len(self._prompts))

    def _tensor(self, values: Any) -> Tensor:
        return torch.from_numpy(np.array(values, dtype=np.int64)).to(self._device)
