"""Why the verdict is what it is. `report/wording.py` has a sentence for each code."""

from dataclasses import dataclass
from typing import Any, Literal

from factual_dpo.evaluation.results import MismatchCode

# fmt: off
Code = MismatchCode | Literal[
    # What rules an arm out.
    "leak", "other_batch", "not_measured", "mostly_unscored", "more_unscored", "fewer_right", "no_helpfulness",
    "unhelpful", "less_helpful",
    # What to ship.
    "beats_base", "unconfirmed", "untested", "more_right", "may_lose_right", "all_ruled_out", "worse_on_validation",
    "tie_on_validation", "tie_on_test", "worse_on_test", "ruled_out_on_test", "no_usable_arm", "no_base",
    "test_result", "right_answers", "tie_break",
    # Whether the margin helped.
    "not_evaluated", "measured_differently", "zero_ties", "zero_wins", "no_margin_results", "margins_unfair",
    "margins_ruled_out", "margin_untested", "one_test_prompt", "no_difference", "margin_better", "margin_worse",
    "no_improvement", "borrowed_control", "few_prompts", "one_seed", "two_seeds", "evaluate_again", "provisional",
    # Cautions, and results that are left out.
    "never_declines", "drift", "stored_flipped", "nothing_to_flip", "repetition", "length", "pairs_only", "warning",
    "more_warnings", "damaged", "left_out",
]
# fmt: on


@dataclass(frozen=True)
class Reason:
    code: Code
    facts: dict[str, Any]  # figures, arms by their labels, and other reasons


def because(code: Code, **facts: Any) -> Reason:
    return Reason(code, facts)
