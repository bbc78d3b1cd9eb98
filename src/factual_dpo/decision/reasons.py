"""Why the verdict is what it is. `report/wording.py` has a sentence for each code."""

from dataclasses import dataclass
from typing import Any, Literal

from factual_dpo.evaluation.results import MismatchCode

# fmt: off
Code = MismatchCode | Literal[
    # What rules an arm out.
    "leak", "other_batch", "not_measured", "mostly_unscored", "more_unscored", "fewer_right", "less_complete",
    "no_helpfulness", "less_helpful", "loops", "above_limit", "more_hallucinated",
    # What to ship.
    "beats_base", "with_care", "unconfirmed", "untested", "more_right", "may_lose", "all_ruled_out",
    "worse_on_validation", "tie_on_validation", "tie_on_test", "worse_on_test", "ruled_out_on_test", "opinion_loss",
    "no_usable_arm", "no_base", "test_result", "tie_break",
    # The same under a limit.
    "within_limit", "base_meets_limit", "none_meets_limit", "limit_unmeasured", "limit_confirmed", "limit_unconfirmed",
    "limit_needs_seeds", "limit_missed",
    # The card's colour, and the losses.
    "independent_verifier", "opinion_confirms", "opinion_unsure", "opinion_differs", "opinion_may_lose",
    "no_second_opinion", "no_answers", "terse", "copies", "still_loops", "helpfulness_unknown", "loss",
    "benchmark_loss", "figure_loss",
    # Whether the margin helped.
    "not_evaluated", "measured_differently", "zero_ties", "zero_wins", "no_margin_results", "margins_unfair",
    "margins_ruled_out", "margin_untested", "one_test_prompt", "no_difference", "margin_better", "margin_worse",
    "margin_trades", "no_margin_tried",
    "no_improvement", "borrowed_control", "few_prompts", "one_seed", "two_seeds", "evaluate_again", "provisional",
    # Cautions, and results that are left out.
    "never_declines", "drift", "stored_flipped", "nothing_to_flip", "length", "pairs_only", "warning",
    "more_warnings", "damaged", "left_out",
]
# fmt: on


@dataclass(frozen=True)
class Reason:
    code: Code
    facts: dict[str, Any]  # figures, arms by their labels, and other reasons


def because(code: Code, **facts: Any) -> Reason:
    return Reason(code, facts)


def for_one(code: Code, ruled_out: dict[str, Reason]) -> Reason:
    """With the last of these arms as the example."""
    label = next(reversed(ruled_out))
    return because(code, arm=label, why=ruled_out[label])
