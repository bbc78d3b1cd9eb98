"""The F-DPO loss (Chaduvula et al., arXiv 2601.03027)."""

from torch import Tensor
from torch.nn.functional import logsigmoid


def factual_dpo_loss(
    chosen_logratio: Tensor, rejected_logratio: Tensor, delta_h: Tensor, *, beta: float, factuality_lambda: float
) -> Tensor:
    """Each pair's loss. A log-ratio is log π − log ref of an answer, and Δh is h_l − h_w."""
    margin = chosen_logratio - rejected_logratio
    return -logsigmoid(beta * (margin - factuality_lambda * delta_h))
