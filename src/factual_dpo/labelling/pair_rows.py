"""What `pairs` and `pairs corrupt` write: a factual and a hallucinated answer as one row."""

from collections import Counter
from pathlib import Path
from typing import Any

from factual_dpo.data.tables import Row
from factual_dpo.errors import UserError
from factual_dpo.labelling.rows import set_aside, write_output
from factual_dpo.labelling.score import SCORE_COLUMNS, describe_counts
from factual_dpo.labelling.score_cache import count_errors
from factual_dpo.labelling.thresholds import provenance
from factual_dpo.verifiers.aggregation import Threshold, aggregate
from factual_dpo.verifiers.interface import response_of

# These describe an answer or a pair of the input, and would be false of a new one.
_STALE = {
    *SCORE_COLUMNS,
    *("response", "original_steps", "correct", "chosen", "rejected", "flipped", "synthetic"),
    *("h_w", "h_l", "original_h_w", "original_h_l"),
}


def prompt_columns(row: Row) -> Row:
    return {name: value for name, value in row.items() if name not in _STALE}


def is_factual(row: Row, chosen: Threshold) -> bool:
    return aggregate(row["step_scores"], chosen.rule) >= chosen.threshold


def pair_row(factual: Row, hallucinated: Row, chosen: Threshold) -> Row:
    """A column on which the two answers differ is kept twice, as `chosen_NAME` and `rejected_NAME`."""
    pair = {"prompt": factual["prompt"], "chosen": response_of(factual), "rejected": response_of(hallucinated)}
    for name in factual | hallucinated:
        if name in _STALE - {"correct"}:
            continue
        if factual.get(name) == hallucinated.get(name):
            pair[name] = factual.get(name)
        else:
            pair |= {f"chosen_{name}": factual.get(name), f"rejected_{name}": hallucinated.get(name)}
    return pair | {
        "h_w": 0,
        "h_l": 1,
        "label_score_w": aggregate(factual["step_scores"], chosen.rule),
        "label_score_l": aggregate(hallucinated["step_scores"], chosen.rule),
        **provenance(factual.get("score_verifier"), factual.get("score_model"), *chosen),
    }


def write_pairs(output: Path, pairs: list[Row], unscored: list[Row], skipped: Counter[str]) -> dict[str, Any]:
    errors, unscored_path = count_errors([row["score_error"] for row in unscored]), set_aside(output, unscored)
    if not pairs:
        raise UserError(f"No pair could be made. {describe_counts(dict(skipped) | errors)}")
    write_output(output, pairs)
    differences = [len(pair["chosen"]) - len(pair["rejected"]) for pair in pairs]
    return {
        "pairs": len(pairs),
        "chosen_longer": sum(difference > 0 for difference in differences),
        "rejected_longer": sum(difference < 0 for difference in differences),
        "skipped": dict(+skipped),
        "unscored": errors,
        "unscored_file": unscored_path,
        "output": str(output),
    }
