"""What a sweep would pay for in vain: one training twice, or margins that the data cannot tell apart."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache

from factual_dpo.console import notice
from factual_dpo.data.groups import answers_of, comparisons, marks_of
from factual_dpo.recipes.inputs import Inputs
from factual_dpo.runs.folders import checkpoints_in
from factual_dpo.runs.twins import Twins
from factual_dpo.storage import is_locked
from factual_dpo.sweep.planned_runs import PlannedRun, one_for_each_input

_OWN_KEYS = ("label_flipping", "output_dir", "run_name", "wandb_config")


def find_twins(planned: Sequence[PlannedRun], queued: Collection[str] = ()) -> Twins:
    """Where no row flips, `dpo` and `lambda-0` are one training. `lambda-0` does it, unless `dpo` has begun."""
    by_run, twins, flips = {entry.run: entry for entry in planned}, {}, cache(_any_row_flips)

    def has_begun(entry: PlannedRun) -> bool:
        folder = entry.folder
        return (
            folder.finished or entry.run.name in queued or is_locked(folder.path) or bool(checkpoints_in(folder.path))
        )

    for dpo in (entry for entry in planned if entry.run.arm == "dpo"):
        control = by_run.get(replace(dpo.run, arm="lambda-0"))
        if control is None or dpo.recipe.result_keys() | {"label_flipping": True} != control.recipe.result_keys():
            continue
        if control.recipe.loss.preference_weight:  # which `dpo` ignores
            continue
        source, copy = (dpo, control) if has_begun(dpo) else (control, dpo)
        if not has_begun(copy) and not flips(dpo.inputs):
            keys = {key: copy.written[key] for key in _OWN_KEYS}
            twins[copy.run.name] = {"same_as": source.run.name, "arm": copy.run.arm, "keys": keys}
    return twins


def _any_row_flips(inputs: Inputs) -> bool:
    """Validation counts too: its figures go into the summary, and may stop the training."""
    marks = (marks_of(answers_of(row)) for name, rows in inputs.splits.items() if name != "test" for row in rows)
    return any(comparisons(*own, flipping=True) != comparisons(*own, flipping=False) for own in marks)


def warn_of_one_margin(planned: Sequence[PlannedRun]) -> None:
    """`planned` holds one model's runs."""
    margins = [entry for entry in planned if entry.run.factuality_lambda and not entry.recipe.loss.preference_weight]
    if margins and all(_has_one_delta_h(entry.inputs) for entry in one_for_each_input(margins)):
        notice(
            f"{margins[0].run.model}: every comparison has the same Δh, which is the gap between two answers' labels. "
            "So λ will change little, and one λ above 0 is enough to check. Nothing is wrong with the data."
        )


def _has_one_delta_h(inputs: Inputs) -> bool:
    found: set[float] = set()
    for row in inputs.splits["train"]:
        h, preference = marks_of(answers_of(row))
        # Without labels a difference is NaN, and that comparison has no margin.
        found |= {max(0, round(h[b] - h[a], 6)) for a, b in comparisons(h, preference, flipping=True)}
        if len(found) > 1:
            return False
    return True
