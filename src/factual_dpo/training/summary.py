"""What a finished run says of itself in `summary.json`."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from factual_dpo.data.tokens import TokenizedGroups
from factual_dpo.recipes.recipe import Recipe
from factual_dpo.runs.folders import arm_name
from factual_dpo.training.machine import hardware_name, peak_memory_gb
from factual_dpo.training.trainer import FactualDPOTrainer

_LIBRARIES = ("factual-dpo", "torch", "transformers", "trl", "peft", "accelerate")


def final_validation(trainer: FactualDPOTrainer) -> dict[str, float]:
    state = trainer.state
    logged = [row for row in state.log_history if row["step"] == state.global_step and "eval_loss" in row]
    metrics = logged[-1] if logged and not trainer.args.load_best_model_at_end else trainer.evaluate()
    timings = ("eval_runtime", "eval_samples_per_second", "eval_steps_per_second")
    return {
        name.removeprefix("eval_"): value
        for name, value in metrics.items()
        if name.startswith("eval_") and name not in timings
    }


def summarise(
    recipe: Recipe, trainer: FactualDPOTrainer, data: Mapping[str, TokenizedGroups], validation: Mapping[str, float]
) -> dict[str, Any]:
    args, reference, history = trainer.args, trainer._reference, trainer.state.log_history
    steps = [row for row in history if "loss" in row]
    return {
        "model": recipe.model.model_name_or_path,
        "arm": arm_name(recipe.loss.factuality_lambda, recipe.loss.label_flipping),
        **{key: getattr(recipe.loss, key) for key in ("factuality_lambda", "label_flipping", "beta")},
        "seed": recipe.schedule.seed,
        "steps": trainer.state.global_step,
        **({"best_step": trainer.state.best_global_step} if args.load_best_model_at_end else {}),
        "pairs_per_step": args.pairs_per_step,
        "path": "packed" if trainer._packer.packed else "plain",
        "activation_checkpointing": bool(args.activation_checkpointing),
        "world_size": args.world_size,
        "wrapper": type(trainer.model_wrapped).__name__,
        "data": {name: pairs.report for name, pairs in data.items()},
        "reference": {"computed": reference.computed, "cached": reference.cached, "seconds": reference.seconds},
        "train": {
            "loss": steps[-1]["loss"] if steps else None,
            "tokens_per_second": steps[-1]["tokens_per_second"] if steps else None,
            "seconds": next(row["train_runtime"] for row in reversed(history) if "train_runtime" in row),
            "peak_memory_gb": peak_memory_gb(args.device),
        },
        "validation": dict(validation),
        "versions": {library: version(library) for library in _LIBRARIES},
        "hardware": hardware_name(args.device),
    }
