"""TRL's preference losses, with the factuality margin of F-DPO (Chaduvula et al., arXiv 2601.03027).

Each gives a loss for each comparison. Tensors of shape (comparisons, 2) hold the preferred answer first.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, sigmoid
from torch.nn.functional import logsigmoid

from factual_dpo.recipes.recipe import LossKeys


@dataclass(frozen=True)
class Compared:
    logratios: Tensor  # log π − log ref of the tokens that count
    lengths: Tensor  # how many those are
    delta_h: Tensor
    keys: LossKeys

    @cached_property
    def scores(self) -> Tensor:
        return DIVERGENCES[self.keys.f_divergence_type](self.logratios, self.keys.f_alpha_divergence_coef)

    @cached_property
    def logit(self) -> Tensor:
        """β times the margin by which the first answer wins, beyond the λ·Δh that it must."""
        margin = self.scores[:, 0] - self.scores[:, 1]
        return self.keys.beta * (margin - self.keys.factuality_lambda * self.delta_h)

    @property
    def margin_per_token(self) -> Tensor:
        first, second = (self.scores / self.lengths.clamp(min=1)).unbind(1)
        return first - second

    @property
    def rewards(self) -> tuple[Tensor, ...]:
        return (self.keys.beta * self.logratios).unbind(1)


def _robust(it: Compared) -> Tensor:
    noise = it.keys.label_smoothing
    return (noise * logsigmoid(-it.logit) - (1 - noise) * logsigmoid(it.logit)) / (1 - 2 * noise)


def _exo_pair(it: Compared) -> Tensor:
    """The divergence of the policy's odds for the two answers from the smoothed label's."""
    log_odds = logsigmoid(torch.stack([it.logit, -it.logit], dim=1))
    label = log_odds.new_tensor([1 - it.keys.label_smoothing, it.keys.label_smoothing])
    return (log_odds.exp() * (log_odds - label.log())).sum(1)


def _discopop(it: Compared) -> Tensor:
    blend = sigmoid(it.logit / it.keys.discopop_tau)
    return blend * torch.exp(-it.logit) - (1 - blend) * logsigmoid(it.logit)


def _udpo(it: Compared) -> Tensor:
    odds = it.keys.label_smoothing / (1 - it.keys.label_smoothing)
    mislabelled = logsigmoid(-it.logit) + (math.log(odds) if odds else -math.inf)
    return -torch.logaddexp(logsigmoid(it.logit), mislabelled) * (1 + math.sqrt(odds)) / (1 - math.sqrt(odds))


def _nca_pair(it: Compared) -> Tensor:
    first, second = it.rewards
    return -logsigmoid(first) - (logsigmoid(-first) + logsigmoid(-second)) / 2


def _bco_pair(it: Compared) -> Tensor:
    first, second = it.rewards
    return -logsigmoid(first) - logsigmoid(-second)


def _sppo_hard(it: Compared) -> Tensor:
    first, second = it.rewards
    return ((first - 0.5) ** 2 + (second + 0.5) ** 2) / it.keys.beta**2


def _apo_zero(it: Compared) -> Tensor:
    first, second = it.rewards
    return sigmoid(-first) + sigmoid(second)


def _apo_down(it: Compared) -> Tensor:
    first, second = it.rewards
    return sigmoid(first) + sigmoid(second - first)


def _alpha_divergence(logratios: Tensor, alpha: float) -> Tensor:
    if abs(alpha - 1) < 1e-6:
        return logratios
    return torch.expm1(((alpha - 1) * logratios).clamp(max=80)) / (alpha - 1)  # e^80 is still a float32


# `sft` is not among them: it is a mean over a whole step's tokens, not over comparisons.
LOSSES: dict[str, Callable[[Compared], Tensor]] = {
    "sigmoid": lambda it: -logsigmoid(it.logit),
    "hinge": lambda it: torch.relu(1 - it.logit),
    "robust": _robust,
    "exo_pair": _exo_pair,
    "discopop": _discopop,
    "udpo": _udpo,
    "ipo": lambda it: (it.margin_per_token - 0.5 / it.keys.beta) ** 2,
    "sigmoid_norm": lambda it: -logsigmoid(it.keys.beta * it.margin_per_token),
    "nca_pair": _nca_pair,
    "bco_pair": _bco_pair,
    "sppo_hard": _sppo_hard,
    "apo_zero": _apo_zero,
    "apo_down": _apo_down,
}
# An answer's score from its log-ratio: the slope of f at the ratio of the two probabilities.
DIVERGENCES: dict[str, Callable[[Tensor, float], Tensor]] = {
    "reverse_kl": lambda logratios, _: logratios,
    "forward_kl": lambda logratios, _: -torch.expm1(-logratios),
    "js_divergence": lambda logratios, _: math.log(2) + logsigmoid(logratios),
    "alpha_divergence": _alpha_divergence,
}
