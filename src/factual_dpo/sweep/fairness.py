"""Whether a sweep's arms can be compared once they are trained. Asked before any of them is."""

from collections.abc import Callable, Sequence

from factual_dpo.console import notice
from factual_dpo.data.groups import answers_of
from factual_dpo.errors import UserError
from factual_dpo.evaluation.held_out import HeldOut, TrainingData
from factual_dpo.evaluation.suite import Suite
from factual_dpo.sweep.planned_runs import PlannedRun, one_for_each_input
from factual_dpo.sweep.repeats import warn_of_one_margin


def _refuse_idle(entry: PlannedRun, *, needs_false_claims: bool) -> None:
    order, rows = entry.recipe.loss.order, entry.inputs.splits["train"]
    none = f"{entry.run.name}: no training row of {', '.join(entry.recipe.data.names)} has"

    def any_row(holds: Callable[[list[float], list[float]], object]) -> bool:
        return any(holds(*order.marks(answers_of(row))) for row in rows)

    if needs_false_claims and entry.run.factuality_lambda and not any_row(lambda h, _: max(h) > min(h)):
        raise UserError(
            f"{none} labels that differ, so λ could change nothing. "
            "Label the data with `factual-dpo label`, or set `lambdas: [0]`."
        )
    if order.preference_weight and not any_row(
        lambda *marks: order.best(*marks) or (order.compares and any(order.weights(*marks).values()))
    ):
        raise UserError(
            f"{none} an answer that is worth more than another at this λ, so the arm would have nothing to train on. "
            "Give the answers a `preference`, choose other `lambdas`, or leave `preference_weight` out."
        )


def check_comparison(
    planned: Sequence[PlannedRun],
    suite: Suite,
    processes: int,
    *,
    dry_run: bool = False,
    needs_false_claims: bool = True,
) -> None:
    """`planned` holds one model's runs, a plain one first."""
    plain = planned[0]
    for entry in {(it.inputs, it.recipe.loss.order, it.run.factuality_lambda > 0): it for it in planned}.values():
        _refuse_idle(entry, needs_false_claims=needs_false_claims)
    warn_of_one_margin(planned)
    trained_on = TrainingData.of(plain.inputs.splits["train"]).prompts
    held_out = HeldOut(suite, plain.inputs, lambda: plain.recipe.data.apply_chat_template, trained_on)
    if held_out.emptied:
        raise UserError(f"The arms of {plain.run.model} could not be compared: {held_out.all_trained_on()}")
    for entry in one_for_each_input(entry for entry in planned if entry.recipe.data != plain.recipe.data):
        if seen := held_out.seen_in(TrainingData.of(entry.inputs.splits["train"]).prompts):
            prompts = " and ".join(f"{count} {split}" for split, count in seen.items())
            raise UserError(
                f"The variant `{entry.run.variant}` would train on {prompts} prompts, on which the arms of "
                f"{plain.run.model} are compared. Take them out of its data, give it a sweep of its own, or name a "
                "`suite` whose `data` no arm trains on."
            )

    try:
        tokenizer = plain.inputs.tokenizer
    except UserError as error:
        if not dry_run:
            raise
        notice(f"The held-out pairs are not checked. {error}")  # a dry run needs no network and no login
    else:
        held_out.pairs([(tokenizer, plain.recipe.tokens)], plain.recipe.operation.cache_dir)
    for warning in held_out.warnings:
        notice(f"warning: {plain.run.model}: {warning}")
    for variant, batch in {entry.run.variant: entry.batch(processes) for entry in planned}.items():
        if batch != plain.batch(processes):
            notice(
                f"warning: the variant `{variant}` has {batch} pairs in a step, and the other arms "
                f"{plain.batch(processes)}. It is trained and measured, but ruled out of the verdict."
            )
