"""What is logged about scored steps: TRL's metrics, and ours by kind of comparison and by kind of token."""

from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from factual_dpo.data.groups import HALLUCINATED_FROM
from factual_dpo.data.tokens import Kind
from factual_dpo.logprobs.head import ENTROPY, GREEDY, LOGP, MEAN_LOGIT
from factual_dpo.logprobs.packer import TokenScores
from factual_dpo.training.objective import Comparisons


class Tally:
    """Running sums over any number of steps. Every figure is one sum over another."""

    def __init__(self) -> None:
        self._sums: Any = Counter()
        self._counts: Any = Counter()
        self._totals: Any = Counter()
        self.sequence_tokens = 0
        self.computed_tokens = 0

    def add(self, comparisons: Comparisons, scores: TokenScores, reference: Tensor) -> None:
        values = scores.values.cpu().double()
        logratios = values[:, LOGP] - reference
        preference, sft = comparisons.loss_sums(values[:, LOGP], reference.double())
        self._add("preference loss", preference, comparisons.group_count)
        self._add("sft loss", sft, comparisons.sft_tokens)
        self._add_trls(comparisons, values, logratios)
        self._add_by_labels(comparisons, logratios)
        self._add_by_spans(comparisons, logratios)
        self.sequence_tokens += comparisons.sequence_tokens
        self.computed_tokens += scores.computed_tokens

    def update(self, other: "Tally") -> None:
        for name in ("_sums", "_counts", "_totals"):
            getattr(self, name).update(getattr(other, name))
        self.sequence_tokens += other.sequence_tokens
        self.computed_tokens += other.computed_tokens

    @property
    def loss(self) -> float:
        """Of all these groups as one step."""
        return sum(self._sums[name] / (self._counts[name] or 1) for name in ("preference loss", "sft loss"))

    def metrics(self) -> dict[str, float]:
        hidden = ("preference loss", "sft loss", *([] if self._counts["spans/false_logratio"] else ["spans/"]))
        named = [name for name, count in self._counts.items() if count and not name.startswith(hidden)]
        return {name: self._sums[name] / self._counts[name] for name in named} | dict(self._totals)

    def _add(self, name: str, values: Tensor, count: float | Tensor | None = None) -> None:
        self._sums.update({name: float(values.sum())})
        self._counts.update({name: float(values.numel() if count is None else count)})

    def _add_trls(self, it: Comparisons, values: Tensor, logratios: Tensor) -> None:
        """On the tokens that the loss counts."""
        rewards, logps = it.keys.beta * it.sums(logratios, it.weights), it.sums(values[:, LOGP], it.weights)
        entropy, logits, greedy = (it.sums(values[:, column], it.counted) for column in (ENTROPY, MEAN_LOGIT, GREEDY))
        self._add("entropy", entropy, it.lengths.sum())
        self._add("mean_token_accuracy", greedy[:, 0], it.lengths[:, 0].sum())
        self._add("rewards/accuracies", rewards[:, 0] > rewards[:, 1])
        self._add("rewards/margins", rewards[:, 0] - rewards[:, 1])
        for side, answer in enumerate(("chosen", "rejected")):
            self._add(f"logits/{answer}", logits[:, side], it.lengths[:, side].sum())
            self._add(f"logps/{answer}", logps[:, side])
            self._add(f"rewards/{answer}", rewards[:, side])

    def _add_by_labels(self, it: Comparisons, token_logratios: Tensor) -> None:
        """On whole answers, the more factual one first, so that a figure means the same in every arm."""
        labels = it.labels.clamp(max=1)  # where they are priced, they count false claims
        logratios = it.sums(token_logratios, it.kinds != Kind.OTHER_TURN)
        logratios = torch.where((labels[:, 0] > labels[:, 1])[:, None], logratios.flip(1), logratios)
        margins = logratios[:, 0] - logratios[:, 1]
        gaps = (labels[:, 1] - labels[:, 0]).abs()  # NaN without labels, which is neither kind
        differ, equal, factual = gaps > 0, gaps == 0, labels[:, 0] < HALLUCINATED_FROM
        self._add("labels_differ/factual_logratio", logratios[differ, 0])
        self._add("labels_differ/hallucinated_logratio", logratios[differ, 1])
        self._add("labels_equal/factual_logratio", logratios[equal & factual])
        self._add("labels_equal/hallucinated_logratio", logratios[equal & ~factual])
        owed = it.keys.factuality_lambda * (it.labels[:, 1] - it.labels[:, 0]).abs()
        for kind, members in (("labels_differ", differ), ("labels_equal", equal)):
            self._totals.update({f"{kind}/pairs": float(members.sum())})
            self._add(f"{kind}/margin", it.keys.beta * margins[members])
            self._add(f"{kind}/accuracy", margins[members] > 0)
            self._add(f"{kind}/clears_margin", margins[members] > owed[members])

    def _add_by_spans(self, it: Comparisons, logratios: Tensor) -> None:
        """A token's mean log-ratio. Each answer counts once, however many comparisons it is in."""
        tokens, entries = np.unique(it.tokens.numpy(), return_index=True)
        kinds, in_spanned = it.kinds[entries], it.spanned[it.sides[entries]]
        own = logratios[tokens]
        self._add("spans/false_logratio", own[kinds == Kind.FALSE])
        self._add("spans/rest_logratio", own[(kinds == Kind.TEXT) & in_spanned])
        self._add("spans/unmarked_logratio", own[(kinds == Kind.TEXT) & ~in_spanned])
