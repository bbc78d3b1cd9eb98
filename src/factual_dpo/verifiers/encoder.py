"""A small multilingual encoder, and the weights that the scripts in `fitting/` fitted on it."""

import functools
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from factual_dpo.models.ref import ModelRef
from factual_dpo.store import content_key

if TYPE_CHECKING:
    from numpy import ndarray
    from torch import Tensor

ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
FITTED = Path(__file__).with_name("fitted")
HEADS = {
    "sentence": ("claim", "decline", "neither"),
    "request": ("open", "yes_no", "whole"),
    "scope": ("one", "parts", "broad"),
    "language": ("english", "other"),
}
_LAYER = 9  # the last layers keep a sentence's topic, and lose what kind of sentence it is
_MOST_TOKENS, _BATCH = 256, 64
_SURELY_FOREIGN = 0.9


class Encoded(NamedTuple):
    meaning: "ndarray"  # of length 1, so that a product of two is their cosine
    tokens: "ndarray"  # the same for each token, in its context
    chances: dict[str, float]  # of each class of each head

    @property
    def is_english(self) -> bool:
        return self.chances["other"] < _SURELY_FOREIGN


class Encoder:
    def __init__(self, device: str | None) -> None:
        from transformers import AutoModel

        model = ModelRef(ENCODER, dtype="float32", device=device)
        self._tokenizer, self._model = model.tokenizer(), model.load(AutoModel)

    def states(self, texts: Sequence[str]) -> "list[tuple[Tensor, Tensor]]":
        """For each text, its tokens' states for the heads, and its meaning."""
        import torch

        from factual_dpo.models.batches import batches_by_length, padded_inputs

        rows = self._tokenizer(list(texts), truncation=True, max_length=_MOST_TOKENS)["input_ids"] if texts else []
        found, device = {}, self._model.device
        for batch in batches_by_length(list(map(len, rows)), _BATCH, small=device.type == "cpu"):
            inputs = padded_inputs([rows[index] for index in batch], self._tokenizer.pad_token_id, device)
            with torch.no_grad():
                layers = self._model(**inputs, output_hidden_states=True).hidden_states
            for index, middle, last in zip(batch, layers[_LAYER].cpu(), layers[-1].cpu(), strict=True):
                mean = last[: len(rows[index])].mean(0)
                found[index] = middle[: len(rows[index])], mean / mean.norm()
        return [found[index] for index in range(len(rows))]


def head_logits(weights: "Mapping[str, Tensor]", head: str, states: "Sequence[Tensor]") -> "Tensor":
    """Pooled by the maximum as well as the mean, since a few words can make a long courtesy a claim."""
    import torch

    hidden = (torch.cat(list(states)) @ weights[f"{head}.inner"] + weights[f"{head}.inner_bias"]).relu()
    owners = torch.repeat_interleave(torch.tensor(list(map(len, states))))[:, None].expand_as(hidden)
    empty = hidden.new_zeros(len(states), hidden.shape[1])
    pooled = [empty.scatter_reduce(0, owners, hidden, how, include_self=False) for how in ("mean", "amax")]
    return torch.cat(pooled, 1) @ weights[f"{head}.outer"] + weights[f"{head}.outer_bias"]


def encode(texts: Sequence[str], device: str | None = None) -> dict[str, Encoded]:
    """The encoder loads at its first use, and stays: it is small beside any model that answers."""
    if not (distinct := list(dict.fromkeys(texts))):
        return {}
    from torch.nn.functional import normalize

    encoder, weights = _loaded(device)
    states, meanings = zip(*encoder.states(distinct), strict=True)
    chances = {
        name: column.tolist()
        for head, names in HEADS.items()
        for name, column in zip(names, head_logits(weights, head, states).softmax(1).T, strict=True)
    }
    return {
        text: Encoded(
            meanings[number].numpy(),
            normalize(states[number][1:-1]).numpy(),
            {name: own[number] for name, own in chances.items()},
        )
        for number, text in enumerate(distinct)
    }


@functools.cache
def _loaded(device: str | None) -> "tuple[Encoder, dict[str, Tensor]]":
    from safetensors.torch import load_file

    return Encoder(device), {name: each.float() for name, each in load_file(FITTED / "heads.safetensors").items()}


@functools.cache
def fitted_key() -> str:
    return content_key([file.read_bytes().hex() for file in sorted(FITTED.iterdir())])


def logit(chance: float) -> float:
    """Within ±7, since a model's surest readings are no better than its sure ones."""
    return math.log((chance + 1e-3) / (1 - chance + 1e-3))


def fitted_chance(name: str, features: Mapping[str, float], weights: Mapping[str, float] | None = None) -> float:
    """By one of the logistic regressions."""
    weights = weights or _regressions()[name]
    return 1 / (1 + math.exp(-sum(weights[feature] * value for feature, value in features.items())))


@functools.cache
def _regressions() -> dict[str, dict[str, float]]:
    return json.loads((FITTED / "regressions.json").read_bytes())
