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


def imitated_tokens(group: TokenGroup, index: int, keys: LossKeys) -> np.ndarray:
    """Which tokens of a best answer the `sft` loss counts. A mask keeps its false spans from being trained up."""
    kinds = group.kinds[index]
    return (kinds != Kind.OTHER_TURN) & ~((kinds == Kind.FALSE) & keys.factuality_mask)


def token_weights(counted: Sequence[np.ndarray], keys: LossKeys) -> list[np.ndarray]:
    """1 where a token counts, but `ld_alpha` where it lies beyond the length of the other answer."""
    shorter = min(int(own.sum()) for own in counted)
    beyond = 1.0 if keys.ld_alpha is None else keys.ld_alpha
    return [(own * np.where(own.cumsum() <= shorter, 1.0, beyond)).astype(np.float32) for own in counted]


class Comparisons(TensorBundle):
    """Those of some groups, whose answers' tokens are numbered in one run. A side is one answer in one comparison."""

    def __init__(self, groups: Sequence[TokenGroup], keys: LossKeys) -> None:
        self.keys, order = keys, keys.order
        of_groups = [group.comparisons(order) for group in groups]
        self.best = [group.best(order) for group in groups]
        self.first_of_group = [0, *accumulate(map(len, of_groups))]
        counted: list[np.ndarray] = []
        tokens, weights, kinds, labels, shares, spanned = [], [], [], [], [], []
        best_shares = np.zeros(sum(len(ids) for group in groups for ids in group.answer_ids))  # one for each token
        start = self.sequence_tokens = 0  # as TRL counts them: a prompt once for each answer of each comparison
        for group, own, best in zip(groups, of_groups, self.best, strict=True):
            starts = list(accumulate(map(len, group.answer_ids), initial=start))
            start = starts[-1]
            for index in best:
                best_shares[starts[index] : starts[index + 1]] = imitated_tokens(group, index, keys) / len(best)
            read = [index for comparison in own for index in comparison] or best
            self.sequence_tokens += sum(len(group.prompt_ids) + len(group.answer_ids[index]) for index in read)
            compared = sum(map(bool, own.values()))
            for comparison, weight in own.items():
                counted += (both := counted_tokens(group, comparison, keys))
                weights += token_weights(both, keys)
                tokens += [np.arange(starts[index], starts[index + 1]) for index in comparison]
                kinds += [group.kinds[index] for index in comparison]
                labels.append([group.h[index] for index in comparison])
                shares.append(1 / compared if weight else 0)  # a group's loss is the mean over its comparisons
                spanned += [group.has_spans[index] for index in comparison]
        self.labels = torch.tensor(labels, dtype=torch.float64).view(-1, 2)  # NaN without labels
        even = torch.tensor(shares, dtype=torch.float64)
        self.shares = even * even.new_tensor([weight for own in of_groups for weight in own.values()])
        self.spanned = torch.tensor(spanned, dtype=torch.bool)  # whether each side's answer has false spans
        # One entry for each token of each side.
        self.tokens, self.weights = _joined(tokens, np.int64), _joined(weights, np.float32)
        self.counted, self.kinds = _joined(counted, np.bool_), _joined(kinds, np.uint8)
        # In NumPy: torch's would start a second team of threads in the thread that packs, and slow a CPU's step.
        self.sides = torch.from_numpy(np.repeat(np.arange(len(tokens)), [len(own) for own in tokens]))
        self.lengths = torch.tensor([int(own.sum()) for own in counted], dtype=torch.int64).view(-1, 2)
        left_out = (self.labels[:, 0] >= HALLUCINATED_FROM) & (keys.sft_answers == "factual")
        self.sft_shares, self.best_shares = even * ~left_out, torch.from_numpy(best_shares)
        of_firsts = self.sft_shares.numpy() @ self.lengths[:, 0].numpy()
        self.sft_tokens = float(best_shares.sum() if order.trains_best else of_firsts)
        self.group_count = sum(any(own.values()) for own in of_groups)  # the others are there for `sft` or the metrics

    def sums(self, values: Tensor, weights: Tensor) -> Tensor:
        """(comparisons, 2), from a value for each token and a weight for each entry."""
        terms = torch.where(weights != 0, values[self.tokens] * weights, 0)
        return terms.new_zeros(self.lengths.numel()).index_add(0, self.sides, terms).view(-1, 2)

    def loss_sums(
        self, logps: Tensor, reference: Tensor, chosen: Tensor | slice = slice(None)
    ) -> tuple[Tensor, Tensor]:
        """Of the chosen comparisons: the preference losses, and the `sft` loss, each before it is averaged.

        Best answers belong to no comparison, and always count.
        """
        keys, kind = self.keys, logps.dtype
        logratios = self.sums(logps - reference, self.weights)[chosen]
        delta_h = (self.labels[:, 1] - self.labels[:, 0]).nan_to_num()[chosen].to(kind)
        delta_h = delta_h.clamp(min=0) if keys.order.preference_weight else delta_h
        terms = Terms(logratios, self.lengths[chosen], delta_h, keys.beta, keys.factuality_lambda, keys)
        preference = sft = logratios[:0].sum()  # in the graph, since a filler's backward pass must run too
        for name, weight in keys.weighted:
            if function := keys.losses[name].function:
                preference = preference + weight * (function(terms) * self.shares[chosen].to(kind)).sum()
            elif keys.order.trains_best:
                sft = sft - weight * torch.where(self.best_shares != 0, logps * self.best_shares.to(kind), 0).sum()
            else:
                firsts = self.sums(logps, self.counted)[chosen, 0]
                sft = sft - weight * (firsts * self.sft_shares[chosen].to(kind)).sum()
        return preference, sft

    def loss(self, logps: Tensor, reference: Tensor, chosen: Tensor | slice = slice(None)) -> Tensor:
        """What the chosen comparisons add to the loss of these groups as one step."""
        preference, sft = self.loss_sums(logps, reference, chosen)
        return preference / (self.group_count or 1) + sft / (self.sft_tokens or 1)


def _joined(parts: Sequence[np.ndarray], dtype: type) -> Tensor:
    return torch.from_numpy(np.concatenate([np.empty(0, dtype), *parts]))
