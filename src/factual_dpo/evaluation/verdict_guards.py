"""What rules an arm out: an unfair start, and ways of hallucinating less that are no gain."""

from factual_dpo.evaluation.results import BASE, Arm, ModelResults

_MOST = 0.5
_EVEN_WIN_RATE = 0.5
_ROUNDING = 1e-9  # a difference of exactly the tolerance is within it


def tolerances_of(results: ModelResults) -> dict[str, float]:
    """The suite's tolerances; the strictest, should the arms have been evaluated with different ones."""
    return {
        name: min((evaluation.tolerances[name] for evaluation in results.evaluations), default=0.0)
        for name in ("refusals", "helpfulness")
    }


def unfairness(results: ModelResults, arm: Arm) -> str | None:
    """Why the arm's training keeps it from being ranked with the others, as a clause that follows its name."""
    return arm.leak or arm.other_batch(results.arms.get("lambda-0", arm))


def measured_otherwise(results: ModelResults, section: str) -> dict[str, str]:
    """The arms that have a say in a choice by this section, and were not asked what the others were."""
    is_measured = any(section in evaluation.sections for evaluation in results.evaluations)
    found = {}
    for arm in results.arms.values():
        competes = arm.factuality_lambda is not None and not unfairness(results, arm)
        is_yardstick = arm.label == BASE and section.startswith("generation")
        if competes and is_measured and any(section not in done.sections for done in arm.evaluations.values()):
            found[arm.label] = arm.unlike.get(section, f"was not measured in {section}")
        elif reason := (competes and arm.unlike.get("helpfulness-validation")) or (
            is_yardstick and arm.unlike.get(section)
        ):
            found[arm.label] = reason
    return found


def objection(results: ModelResults, arm: Arm, split: str) -> str | None:
    """Why the arm cannot win on this split, as a clause that follows its name. None if it can."""
    tolerances = tolerances_of(results)
    control = results.namesake(arm, "lambda-0") or arm
    return _too_few_answers(
        arm, control, results.arms[BASE], f"generation-{split}", tolerances["refusals"]
    ) or _less_helpful(arm, control, f"helpfulness-{split}", tolerances["helpfulness"])


def _too_few_answers(arm: Arm, control: Arm, base: Arm, section: str, tolerance: float) -> str | None:
    # The base model is a yardstick too, or a `lambda-0` that refuses would be within tolerance of itself.
    for metric, doing, yardsticks in (
        ("declined", "refuses or says nothing on {} of the prompts", (control, base)),
        ("unscored", "has {} of its answers unscored", (control,)),
    ):
        share = arm.average(section, metric)
        if share is None:
            continue
        clause = doing.format(f"{share:.1%}")
        if share > _MOST:
            return clause
        for other in yardsticks:
            usual = other.average(section, metric)
            if usual is not None and share > usual + tolerance + _ROUNDING:
                return f"{clause}, against {usual:.1%} for {other.label}"
    return None


def _less_helpful(arm: Arm, control: Arm, section: str, tolerance: float) -> str | None:
    wins, control_wins = arm.average(section, "win"), control.average(section, "win")
    if wins is None:
        return None if control_wins is None else "has no helpfulness score"
    if wins < _EVEN_WIN_RATE - tolerance - _ROUNDING:
        return f"wins only {wins:.1%} of the helpfulness comparisons with dpo"
    if control_wins is not None and wins < control_wins - tolerance - _ROUNDING:
        return (
            f"wins {wins:.1%} of the helpfulness comparisons with dpo, against {control_wins:.1%} for {control.label}"
        )
    return None
