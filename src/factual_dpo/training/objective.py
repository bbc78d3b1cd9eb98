"""Which tokens each comparison counts, and a step's loss from their log-probs."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from factual_dpo.data.groups import HALLUCINATED_FROM, Comparison
from factual_dpo.data.tokens import Kind, TokenGroup
from factual_dpo.logprobs.pack import TensorBundle
from factual_dpo.losses import Terms
from factual_dpo.recipes.recipe import LossKeys


def counted_tokens(group: TokenGroup, comparison: Comparison, keys: LossKeys) -> tuple[np.ndarray, np.ndarray]:
    """For each of the two answers, which of its tokens count. The mask is Mask-DPO's (Gu et al., arXiv 2503.02846)."""
    first, second = (group.kinds[index] for index in comparison)
    if keys.factuality_mask and group.has_spans[comparison[1]]:
        return (first == Kind.TEXT) | (first == Kind.ENDING), (second == Kind.FALSE) | (second == Kind.ENDING)
    return first != Kind.OTHER_TURN, second != Kind.OTHER_TURN


def token_weights(counted: Sequence[np.ndarray], keys: LossKeys) -> list[np.ndarray]:
    """1 where a token counts, but `ld_alpha` where it lies beyond the length of the other answer."""
    shorter = min(int(own.sum()) for own in counted)
    beyond = 1.0 if keys.ld_alpha is None else keys.ld_alpha
    return [(own * np.where(own.cumsum() <= shorter, 1.0, beyond)).astype(np.float32) for own in counted]


class Comparisons(TensorBundle):
    """Those of some groups, whose answers' tokens are numbered in one run. A side is one answer in one comparison."""

    def __init__(self, groups: Sequence[TokenGroup], keys: LossKeys) -> None:
        self.keys = keys
        of_groups = [group.comparisons(flipping=keys.label_flipping) for group in groups]
        self.first_of_group = [0, *accumulate(map(len, of_groups))]
        counted: list[np.ndarray] = []
        tokens, weights, kinds, labels, shares, prompts, spanned = [], [], [], [], [], [], []
        start = 0
        for group, own in zip(groups, of_groups, strict=True):
            starts = list(accumulate(map(len, group.answer_ids), initial=start))
            start = starts[-1]
            for comparison in own:
                counted += (both := counted_tokens(group, comparison, keys))
                weights += token_weights(both, keys)
                tokens += [np.arange(starts[index], starts[index + 1]) for index in comparison]
                kinds += [group.kinds[index] for index in comparison]
                labels.append([group.h[index] for index in comparison])
                shares.append(1 / len(own))  # a group's loss is the mean over its comparisons
                prompts.append(len(group.prompt_ids))
                spanned += [group.has_spans[index] for index in comparison]
        self.prompt_lengths = np.array(prompts)
        self.labels = torch.tensor(labels, dtype=torch.float64)  # NaN without labels
        self.shares = torch.tensor(shares, dtype=torch.float64)
        self.spanned = torch.tensor(spanned)  # whether each side's answer has false spans
        # One entry for each token of each side.
        self.tokens = torch.from_numpy(np.concatenate(tokens))
        # In NumPy: torch's would start a second team of threads in the thread that packs, and slow a CPU's step.
        self.sides = torch.from_numpy(np.repeat(np.arange(len(tokens)), [len(own) for own in tokens]))
        self.weights, self.counted, self.kinds = (
            torch.from_numpy(np.concatenate(parts)) for parts in (weights, counted, kinds)
        )
        self.lengths = torch.tensor([int(own.sum()) for own in counted]).view(-1, 2)
        left_out = (self.labels[:, 0] >= HALLUCINATED_FROM) & (keys.sft_answers == "factual")
        self.sft_shares = self.shares * ~left_out
        self.sft_tokens = float(self.sft_shares.numpy() @ self.lengths[:, 0].numpy())
        self.group_count = len(groups)

    def sums(self, values: Tensor, weights: Tensor) -> Tensor:
        """(comparisons, 2), from a value for each token and a weight for each entry."""
        terms = torch.where(weights != 0, values[self.tokens] * weights, 0)
        return terms.new_zeros(self.lengths.numel()).index_add(0, self.sides, terms).view(-1, 2)

    def loss_sums(
        self, logps: Tensor, reference: Tensor, chosen: Tensor | slice = slice(None)
    ) -> tuple[Tensor, Tensor]:
        """Of the chosen comparisons: the preference losses, and the `sft` loss, each before it is averaged."""
        keys, kind = self.keys, logps.dtype
        logratios = self.sums(logps - reference, self.weights)[chosen]
        delta_h = (self.labels[:, 1] - self.labels[:, 0]).nan_to_num()[chosen].to(kind)
        terms = Terms(logratios, self.lengths[chosen], delta_h, keys.beta, keys.factuality_lambda, keys)
        preference = sft = logratios[:0].sum()  # in the graph, since a filler's backward pass must run too
        for name, weight in keys.weighted:
            if function := keys.losses[name].function:
                preference = preference + weight * (function(terms) * self.shares[chosen].to(kind)).sum()
            else:
                firsts = self.sums(logps, self.counted)[chosen, 0]
                sft = sft - weight * (firsts * self.sft_shares[chosen].to(kind)).sum()
        return preference, sft

    def loss(self, logps: Tensor, reference: Tensor, chosen: Tensor | slice = slice(None)) -> Tensor:
        """What the chosen comparisons add to the loss of these groups as one step."""
        preference, sft = self.loss_sums(logps, reference, chosen)
        return preference / self.group_count + sft / (self.sft_tokens or 1)
