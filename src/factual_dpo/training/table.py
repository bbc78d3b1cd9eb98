"""Tokenised pairs as the trainer reads them: flipped if asked, with their lengths, labels and reference log-probs."""

import numpy as np
import pyarrow.compute as pc
from datasets import Dataset
from numpy.typing import NDArray

from factual_dpo.logprobs.tree import Indices, ScoredSequence

ANSWER_COLUMNS = ("chosen_ids", "rejected_ids")
TOKEN_COLUMNS = ("prompt_ids", *ANSWER_COLUMNS)


class PairTable:
    """Arrays of shape (pairs, 2) hold the answer that training prefers first."""

    def __init__(self, dataset: Dataset, *, label_flipping: bool) -> None:
        self.dataset = dataset
        self._tokens = dataset.select_columns(list(TOKEN_COLUMNS)).with_format("numpy")
        columns = dataset.with_format("arrow")[:]
        labels = np.stack([columns[name].to_numpy() for name in ("h_w", "h_l")], axis=1).astype(np.float64)
        lengths = np.stack([pc.list_value_length(columns[name]).to_numpy() for name in TOKEN_COLUMNS], axis=1)
        self.flipped = (labels[:, 0] > labels[:, 1]) & label_flipping
        self.labels = self.in_training_order(labels)  # NaN where a pair has none
        self.delta_h = np.nan_to_num(self.labels[:, 1] - self.labels[:, 0])
        self.prompt_lengths = lengths[:, 0].astype(np.int64)
        self.answer_lengths = self.in_training_order(lengths[:, 1:].astype(np.int64))
        self.reference = np.full(labels.shape, np.nan, dtype=np.float32)  # NaN until it is computed

    def __len__(self) -> int:
        return len(self.dataset)

    def in_training_order(self, stored: NDArray) -> NDArray:
        return np.where(self.flipped[:, None], stored[:, ::-1], stored)

    def token_costs(self, rows: Indices, *, packed: bool) -> list[int]:
        """The most that each pair can add to a pack."""
        prompts, answers = self.prompt_lengths[rows], self.answer_lengths[rows]
        if packed:
            return (prompts + answers.sum(1) - 2).clip(min=1).tolist()
        return [2 * int((prompts + answers.max(1)).max())] * len(rows)  # padded to the longest

    def sequences(self, rows: Indices) -> list[ScoredSequence]:
        """Two for each pair."""
        batch = self._tokens[rows.tolist()]
        sequences = []
        for row, prompt, *answers in zip(rows, *(batch[name] for name in TOKEN_COLUMNS), strict=True):
            for answer in answers[::-1] if self.flipped[row] else answers:
                sequences.append(ScoredSequence(np.concatenate([prompt, answer]), len(prompt)))
        return sequences
