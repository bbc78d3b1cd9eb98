"""A step's loss, as a sum of shares, so that it does not depend on how the step's pairs are packed."""

from dataclasses import dataclass

import torch
from torch import Tensor

from factual_dpo.logprobs.tree import Indices
from factual_dpo.training.loss import factual_dpo_loss
from factual_dpo.training.steps import ScoredPairs
from factual_dpo.training.table import PairTable


@dataclass(frozen=True)
class Objective:
    beta: float
    factuality_lambda: float
    sigmoid_weight: float
    sft_weight: float

    def share(self, logps: Tensor, reference: Tensor, delta_h: Tensor, table: PairTable, step_rows: Indices) -> Tensor:
        """What some pairs add to their step's loss. `logps` and `reference` are (pairs, 2 answers)."""
        chosen, rejected = (logps - reference).unbind(1)
        losses = factual_dpo_loss(chosen, rejected, delta_h, beta=self.beta, factuality_lambda=self.factuality_lambda)
        share = self.sigmoid_weight * losses.sum() / len(step_rows)
        if self.sft_weight:
            share = share - self.sft_weight * logps[:, 0].sum() / int(table.answer_lengths[step_rows, 0].sum())
        return share

    def of(self, scored: ScoredPairs) -> float:
        """The loss of these pairs as one step."""
        table, rows = scored.table, scored.rows
        logps, reference, delta_h = map(
            torch.from_numpy, (scored.total("logps"), table.reference[rows], table.delta_h[rows])
        )
        return self.share(logps, reference, delta_h, table, rows).item()
