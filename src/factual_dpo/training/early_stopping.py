"""`early_stopping_patience`: stop when validation no longer improves, and keep the best weights."""

from typing import Any

from transformers import TrainerCallback

from factual_dpo.recipes.recipe import Recipe

_EVALUATIONS = 0.1  # of the run, between two of them


def early_stopping_arguments(recipe: Recipe) -> dict[str, Any]:
    """The best weights must be in a checkpoint, so one is saved at each evaluation."""
    if recipe.schedule.early_stopping_patience is None:
        return {}
    strategy = "epoch" if recipe.passed_on["eval_strategy"] == "epoch" else "steps"
    steps = recipe.passed_on["eval_steps"] or _EVALUATIONS
    timing = {"eval_strategy": strategy, "save_strategy": strategy, "eval_steps": steps, "save_steps": steps}
    return timing | {"load_best_model_at_end": True}


class EarlyStopping(TrainerCallback):
    """It counts in the run's log, which checkpoints hold. transformers' own would start from 0 after a resume."""

    def __init__(self, patience: int) -> None:
        self._patience = patience

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        name, sign = f"eval_{args.metric_for_best_model.removeprefix('eval_')}", -1 if args.greater_is_better else 1
        values = list(
            {row["step"]: sign * row[name] for row in state.log_history if name in row and row["step"]}.values()
        )
        if values and len(values) - 1 - values.index(min(values)) >= self._patience:
            control.should_training_stop = True

    on_train_begin = on_evaluate  # the last checkpoint may be that of the stop
