"""What is logged about scored pairs: TRL's metrics, and ours by kind of pair."""

import numpy as np

from factual_dpo.training.objective import Objective
from factual_dpo.training.steps import ScoredPairs


def sequence_tokens(scored: ScoredPairs) -> int:
    """Tokens as TRL counts them: a prompt once for each answer."""
    return int(2 * scored.table.prompt_lengths[scored.rows].sum() + scored.table.answer_lengths[scored.rows].sum())


def pair_metrics(scored: ScoredPairs, objective: Objective) -> dict[str, float]:
    logratios = scored.total("logps") - scored.table.reference[scored.rows]
    metrics = _trl_metrics(scored, objective.beta * logratios)
    metrics |= _metrics_by_kind(logratios, scored.table.labels[scored.rows], objective)
    return {name: float(value) for name, value in metrics.items()}


def _trl_metrics(scored: ScoredPairs, rewards: np.ndarray) -> dict[str, float]:
    tokens = scored.table.answer_lengths[scored.rows].sum(0)
    metrics = {
        "entropy": scored.total("entropy").sum() / tokens.sum(),
        "mean_token_accuracy": scored.total("greedy_tokens")[:, 0].sum() / tokens[0],
        "rewards/accuracies": np.mean(rewards[:, 0] > rewards[:, 1]),
        "rewards/margins": np.mean(rewards[:, 0] - rewards[:, 1]),
    }
    for side, answer in enumerate(("chosen", "rejected")):
        metrics[f"logits/{answer}"] = scored.total("mean_logit")[:, side].sum() / tokens[side]
        metrics[f"logps/{answer}"] = scored.total("logps")[:, side].mean()
        metrics[f"rewards/{answer}"] = rewards[:, side].mean()
    return metrics


def _metrics_by_kind(logratios: np.ndarray, labels: np.ndarray, objective: Objective) -> dict[str, float]:
    # The more factual answer goes first whether or not training flips, so that a figure means the same in every arm.
    logratios = np.where((labels[:, 0] > labels[:, 1])[:, None], logratios[:, ::-1], logratios)
    margins = logratios[:, 0] - logratios[:, 1]
    gaps = np.abs(labels[:, 1] - labels[:, 0])  # NaN without labels, which is neither kind
    differ, equal = gaps > 0, gaps == 0
    samples = {
        "labels_differ/factual_logratio": logratios[differ, 0],
        "labels_differ/hallucinated_logratio": logratios[differ, 1],
        "labels_equal/factual_logratio": logratios[equal & (labels[:, 0] < 0.5)],
        "labels_equal/hallucinated_logratio": logratios[equal & (labels[:, 0] >= 0.5)],
    }
    counts = {}
    for kind, members in (("labels_differ", differ), ("labels_equal", equal)):
        counts[f"{kind}/pairs"] = members.sum()
        samples[f"{kind}/margin"] = objective.beta * margins[members]
        samples[f"{kind}/accuracy"] = margins[members] > 0
        samples[f"{kind}/clears_margin"] = margins[members] > objective.factuality_lambda * gaps[members]
    return counts | {name: values.mean() for name, values in samples.items() if values.size}
