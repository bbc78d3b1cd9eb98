"""What rules an arm out: an unfair start, and ways of hallucinating less that are no gain."""

from factual_dpo.evaluation.results import BASE, Arm, ModelResults

_MOST = 0.5
_EVEN_WIN_RATE = 0.5
_UNSCORED = 0.05
_DOING = {"declined": "refuses or says nothing on {} of the prompts", "unscored": "has {} of its answers unscored"}
_ROUNDING = 1e-9  # a difference of exactly the tolerance is within it


def tolerances_of(results: ModelResults) -> dict[str, float]:
    """The suite's tolerances; the strictest, should the arms have been evaluated with different ones."""
    found: dict[str, float] = {}
    for evaluation in results.evaluations:
        found |= {name: min(value, found.get(name, value)) for name, value in evaluation.tolerances.items()}
    return found


def unfairness(results: ModelResults, arm: Arm) -> str | None:
    """Why the arm's training keeps it from being ranked with the others, as a clause that follows its name."""
    return arm.leak or arm.other_batch(results.plain_arm("lambda-0") or arm)


def measured_otherwise(results: ModelResults, section: str) -> dict[str, str]:
    """The arms that have a say in a choice by this section, and were not asked what the others were."""
    is_measured = any(section in evaluation.sections for evaluation in results.evaluations)
    found = {}
    for arm in results.arms.values():
        competes = arm.label != BASE and not unfairness(results, arm)
        if competes and is_measured and any(section not in done.sections for done in arm.evaluations.values()):
            found[arm.label] = arm.unlike.get(section, f"was not measured in {section}")
        elif reason := arm.unlike.get("helpfulness-validation" if competes else section if arm.label == BASE else ""):
            found[arm.label] = reason
    return found


def objection(results: ModelResults, arm: Arm, split: str) -> str | None:
    """Why the arm cannot win on this split, as a clause that follows its name. None if it can."""
    tolerances, section = tolerances_of(results), f"generation-{split}"
    control, base = results.namesake(arm, "lambda-0") or arm, results.arms[BASE]
    refusals = tolerances.get("refusals")
    # The base model is a yardstick too, or a `lambda-0` that refuses would be within tolerance of itself.
    return (
        (None if refusals is None else _too_often(arm, "declined", (control, base), section, refusals))
        or _too_often(arm, "unscored", (control, base), section, _UNSCORED if refusals is None else refusals)
        or fewer_right(arm, base, section, tolerances.get("right", 0.0))
        or _less_helpful(arm, control, f"helpfulness-{split}", tolerances.get("helpfulness", 0.0))
    )


def fewer_right(arm: Arm, other: Arm, section: str, tolerance: float) -> str | None:
    """Beside a model that is seldom right, a tolerance in points alone would pass one that declines everything."""
    ours, theirs = arm.average(section, "right"), other.average(section, "right")
    if ours is None or theirs is None or (ours >= max(theirs - tolerance, theirs * _MOST) - _ROUNDING and ours):
        return None
    return f"is right on {ours:.1%} of the prompts, against {theirs:.1%} for {other.name}"


def _too_often(arm: Arm, metric: str, yardsticks: tuple[Arm, ...], section: str, tolerance: float) -> str | None:
    if (share := arm.average(section, metric)) is None:
        return None
    clause = _DOING[metric].format(f"{share:.1%}")
    if share > _MOST:
        return clause
    for other in yardsticks:
        usual = other.average(section, metric)
        if usual is not None and share > usual + tolerance + _ROUNDING:
            return f"{clause}, against {usual:.1%} for {other.name}"
    return None


def _less_helpful(arm: Arm, control: Arm, section: str, tolerance: float) -> str | None:
    wins, control_wins = arm.average(section, "win"), control.average(section, "win")
    if wins is None:
        return None if control_wins is None else "has no helpfulness score"
    if wins < _EVEN_WIN_RATE - tolerance - _ROUNDING:
        return f"wins only {wins:.1%} of the helpfulness comparisons with plain DPO"
    if control_wins is not None and wins < control_wins - tolerance - _ROUNDING:
        share = f"{wins:.1%} of the helpfulness comparisons with plain DPO"
        return f"wins {share}, against {control_wins:.1%} for {control.name}"
    return None
