"""Every loss: TRL's, with the factuality margin of F-DPO (Chaduvula et al., arXiv 2601.03027), and the user's own.

Each gives a loss for each comparison. Tensors of shape (comparisons, 2) hold the preferred answer first.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, sigmoid
from torch.nn.functional import logsigmoid

from factual_dpo import import_paths
from factual_dpo.errors import UserError, did_you_mean


@dataclass(frozen=True)
class Compared:
    """Some comparisons of two answers, the preferred one first. A loss of your own gives a loss for each of them:

        def hinge(compared: Compared) -> Tensor:
            m = compared.logratios[:, 0] - compared.logratios[:, 1]
            return (1 - compared.beta * (m - compared.factuality_lambda * compared.delta_h)).relu()

    In my_losses.py, that is `loss_type: [my_losses:hinge]`.
    """

    logratios: Tensor  # (n, 2): log π − log ref of the tokens that count
    lengths: Tensor  # (n, 2): how many those are
    delta_h: Tensor  # (n,): the second answer's label less the first's; 0 without labels. If priced, never below 0
    beta: float
    factuality_lambda: float


@dataclass(frozen=True)
class Terms(Compared):
    """What the built-in losses are written in."""

    keys: Any  # the recipe's `LossKeys`

    @cached_property
    def scores(self) -> Tensor:
        return DIVERGENCES[self.keys.f_divergence_type](self.logratios, self.keys.f_alpha_divergence_coef)

    @cached_property
    def logit(self) -> Tensor:
        """β times the margin by which the first answer wins, beyond the λ·Δh that it must."""
        return self.beta * (self.scores[:, 0] - self.scores[:, 1] - self.factuality_lambda * self.delta_h)

    @property
    def margin_per_token(self) -> Tensor:
        first, second = (self.scores / self.lengths.clamp(min=1)).unbind(1)
        return first - second

    @property
    def rewards(self) -> tuple[Tensor, ...]:
        return (self.beta * self.logratios).unbind(1)


@dataclass(frozen=True)
class Loss:
    function: Callable[[Terms], Tensor] | None  # None for `sft`, a mean over a step's tokens and not over comparisons
    takes_lambda: bool | None = False  # None: it ignores λ, and may be added to a loss that takes it
    takes_smoothing: bool = False
    takes_divergence: bool = False
    source_key: str | None = None  # of the user's own


def _robust(it: Terms) -> Tensor:
    noise = it.keys.label_smoothing
    return (noise * logsigmoid(-it.logit) - (1 - noise) * logsigmoid(it.logit)) / (1 - 2 * noise)


def _exo_pair(it: Terms) -> Tensor:
    """The divergence of the policy's odds for the two answers from the smoothed label's."""
    log_odds = logsigmoid(torch.stack([it.logit, -it.logit], dim=1))
    label = log_odds.new_tensor([1 - it.keys.label_smoothing, it.keys.label_smoothing])
    return (log_odds.exp() * (log_odds - label.log())).sum(1)


def _discopop(it: Terms) -> Tensor:
    blend = sigmoid(it.logit / it.keys.discopop_tau)
    return blend * torch.exp(-it.logit) - (1 - blend) * logsigmoid(it.logit)


def _udpo(it: Terms) -> Tensor:
    odds = it.keys.label_smoothing / (1 - it.keys.label_smoothing)
    mislabelled = logsigmoid(-it.logit) + (math.log(odds) if odds else -math.inf)
    return -torch.logaddexp(logsigmoid(it.logit), mislabelled) * (1 + math.sqrt(odds)) / (1 - math.sqrt(odds))


def _nca_pair(it: Terms) -> Tensor:
    first, second = it.rewards
    return -logsigmoid(first) - (logsigmoid(-first) + logsigmoid(-second)) / 2


def _bco_pair(it: Terms) -> Tensor:
    first, second = it.rewards
    return -logsigmoid(first) - logsigmoid(-second)


def _sppo_hard(it: Terms) -> Tensor:
    first, second = it.rewards
    return ((first - 0.5) ** 2 + (second + 0.5) ** 2) / it.beta**2


def _apo_zero(it: Terms) -> Tensor:
    first, second = it.rewards
    return sigmoid(-first) + sigmoid(second)


def _apo_down(it: Terms) -> Tensor:
    first, second = it.rewards
    return sigmoid(first) + sigmoid(second - first)


def _alpha_divergence(logratios: Tensor, alpha: float) -> Tensor:
    if abs(alpha - 1) < 1e-6:
        return logratios
    return torch.expm1(((alpha - 1) * logratios).clamp(max=80)) / (alpha - 1)  # e^80 is still a float32


# λ shifts the margin between two answers' log-ratios, so it means something only to losses that read nothing else.
LOSSES = {
    "sigmoid": Loss(lambda it: -logsigmoid(it.logit), takes_lambda=True, takes_divergence=True),
    "hinge": Loss(lambda it: torch.relu(1 - it.logit), takes_lambda=True, takes_divergence=True),
    "robust": Loss(_robust, takes_lambda=True, takes_smoothing=True, takes_divergence=True),
    "exo_pair": Loss(_exo_pair, takes_lambda=True, takes_smoothing=True, takes_divergence=True),
    "discopop": Loss(_discopop, takes_lambda=True, takes_divergence=True),
    "udpo": Loss(_udpo, takes_lambda=True, takes_smoothing=True, takes_divergence=True),
    "ipo": Loss(lambda it: (it.margin_per_token - 0.5 / it.beta) ** 2, takes_divergence=True),
    "sigmoid_norm": Loss(lambda it: -logsigmoid(it.beta * it.margin_per_token), takes_divergence=True),
    "nca_pair": Loss(_nca_pair),
    "bco_pair": Loss(_bco_pair),
    "sppo_hard": Loss(_sppo_hard),
    "apo_zero": Loss(_apo_zero),
    "apo_down": Loss(_apo_down),
    "sft": Loss(None, takes_lambda=None, takes_divergence=True),
}
# An answer's score from its log-ratio: the slope of f at the ratio of the two probabilities.
DIVERGENCES: dict[str, Callable[[Tensor, float], Tensor]] = {
    "reverse_kl": lambda logratios, _: logratios,
    "forward_kl": lambda logratios, _: -torch.expm1(-logratios),
    "js_divergence": lambda logratios, _: math.log(2) + logsigmoid(logratios),
    "alpha_divergence": _alpha_divergence,
}


def loss_named(name: str) -> Loss:
    """An import path is followed, which runs code. So the name must never come from a stored recipe."""
    if name in LOSSES:
        return LOSSES[name]
    if not import_paths.is_import_path(name):
        raise UserError(
            f"`loss_type` cannot be `{name}`.{did_you_mean(name, LOSSES)} Choose from {', '.join(LOSSES)}, "
            "or name a function of your own as `package.module:function`."
        )
    own = _OwnLoss(name, import_paths.load(name))
    own.refuse_unfit()
    return Loss(own, takes_lambda=own.reads_lambda() or None, source_key=import_paths.source_key(name))


@dataclass(frozen=True)
class _OwnLoss:
    path: str
    function: Callable[[Compared], Any]

    def __call__(self, it: Compared) -> Tensor:
        if not (count := len(it.logratios)):  # a filler pack
            return it.logratios[:, 0]
        # Copies, so that a change in place reaches no other loss.
        given = Compared(it.logratios.clone(), it.lengths.clone(), it.delta_h.clone(), it.beta, it.factuality_lambda)
        try:
            losses = self.function(given)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise self._fault(f"raised {import_paths.describe_exception(error)}.") from error
        if not isinstance(losses, Tensor) or losses.shape != (count,):
            found = f"shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else f"a {type(losses).__name__}"
            raise self._fault(f"must return one loss for each comparison, a tensor of shape ({count},), not {found}.")
        if it.logratios.requires_grad and not losses.requires_grad:
            raise self._fault("has no gradient. Compute it from `logratios` in torch, without `detach` or `item`.")
        return losses

    @torch.inference_mode(False)  # also turns gradients on
    def refuse_unfit(self) -> None:
        """Tried in float32, as training calls it, and in float64, as the metrics do."""
        it = _trial(torch.float32)
        losses = self(replace(it, logratios=it.logratios.requires_grad_()))
        try:
            (gradient,) = torch.autograd.grad(losses.sum(), it.logratios)
        except RuntimeError as error:
            raise self._fault(f"has no gradient: {error}") from None
        if not gradient.any():
            raise self._fault("has a gradient of 0 everywhere, so it would change no weight.")
        alone = torch.cat([self(_trial(rows=slice(row, row + 1))) for row in range(len(losses))])
        if not torch.allclose(alone, self(_trial()), atol=1e-6, equal_nan=True):
            raise self._fault(
                "gives a comparison another loss alone than among others. It sees one pack at a time, so a mean, a "
                "sort or a random draw would make the result depend on packing. Compute each from its own row."
            )

    def reads_lambda(self) -> bool:
        return not torch.allclose(self(_trial()), self(replace(_trial(), factuality_lambda=0.0)), 0, 0, equal_nan=True)

    def _fault(self, fault: str) -> UserError:
        return UserError(f"The loss `{self.path}` {fault}")


def _trial(dtype: torch.dtype = torch.float64, rows: slice = slice(None)) -> Compared:
    """Comparisons that are won and lost, by little and by much, with each kind of label."""
    logratios = torch.tensor([[0.3, -0.2], [-4, 9], [30, -25], [2, -1], [-0.5, 0.1], [-20, -12]], dtype=dtype)
    lengths = torch.tensor([[3, 5], [40, 12], [200, 900], [1, 1], [17, 60], [600, 80]])
    return Compared(logratios[rows], lengths[rows], logratios.new_tensor([1, 0.5, 1, 0, -1, 0.1])[rows], 0.1, 5.0)
