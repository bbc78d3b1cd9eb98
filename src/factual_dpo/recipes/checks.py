"""Faults that show in the values alone. They need no device, so that a login node can check a GPU recipe."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from factual_dpo.errors import UserError
from factual_dpo.losses import DIVERGENCES, LOSSES, loss_named
from factual_dpo.recipes.recipe import Recipe
from factual_dpo.recipes.unsupported import FOREIGN_KEYS, not_supported, unsupported_values

_RANGES: list[tuple[str, Callable[[float], bool], str]] = [  # every other number must only be finite
    (
        "a number above 0",
        lambda value: value > 0,
        "beta pairs_per_step max_tokens_per_pack checkpoint_minutes max_length discopop_tau adam_epsilon lora_r "
        "lora_alpha per_device_train_batch_size gradient_accumulation_steps max_train_pairs "
        "early_stopping_patience preference_weight",
    ),
    ("a number from 0 up", lambda value: value >= 0, "factuality_lambda learning_rate weight_decay warmup_steps"),
    ("a number from 0 to 1", lambda value: 0 <= value <= 1, "ld_alpha"),
    ("at least 0 and below 1", lambda value: 0 <= value < 1, "adam_beta1 adam_beta2 lora_dropout"),
    ("at least 0 and below 0.5", lambda value: 0 <= value < 0.5, "label_smoothing"),
    ("a whole number from 0 to 4294967295", lambda value: 0 <= value < 2**32, "seed data_seed"),
]
_RANGE_OF = {key: (wanted, holds) for wanted, holds, keys in _RANGES for key in keys.split()}


def value_faults(values: Mapping[str, Any], trl_defaults: Mapping[str, Any]) -> Iterator[str]:
    """Of a recipe's keys, or a `FactualDPOConfig`'s."""
    yield from unsupported_values(values, trl_defaults)
    for key, value in values.items():
        wanted, holds = _RANGE_OF.get(key, ("a finite number", math.isfinite))
        # An infinite `max_grad_norm` is a usual way to log the norm without clipping it.
        finite = isinstance(value, int | float) and (math.isfinite(value) or (key == "max_grad_norm" and value > 0))
        if isinstance(value, int | float) and not (finite and (key not in _RANGE_OF or holds(value))):
            yield f"`{key}` must be {wanted}, not {value}."
    if values["max_steps"] == 0:
        yield "`max_steps` must be above 0. Leave it out to train for `num_train_epochs`."
    if values["max_steps"] < 0 and values["num_train_epochs"] <= 0:
        yield f"`num_train_epochs` must be a number above 0, not {values['num_train_epochs']}."
    yield from _loss_faults(values)


def recipe_faults(recipe: Recipe) -> Iterator[str]:
    for key, value in (("model_name_or_path", recipe.model.model_name_or_path), ("dataset_name", recipe.data.names)):
        if not value or not all(value):
            yield f"`{key}` is not set. Give it in the recipe (`--config RECIPE`) or as `--{key}`."
    if "token" in (recipe.model.model_init_kwargs or {}):
        yield f"`model_init_kwargs` holds a token. {FOREIGN_KEYS['hub_token']}"
    if recipe.passed_on["load_in_8bit"]:
        yield not_supported("load_in_8bit", "its results depend on what else is in the batch; use `load_in_4bit`")
    if recipe.model.load_in_4bit and not recipe.adapter.use_peft:
        yield "4-bit weights cannot be trained themselves: with `load_in_4bit`, set `use_peft: true`."
    if recipe.schedule.learning_rate == 0:
        yield "`learning_rate` is 0, so the run would change no weight. Set it above 0."


def _loss_faults(values: Mapping[str, Any]) -> Iterator[str]:
    names = [values["loss_type"]] if isinstance(values["loss_type"], str) else list(values["loss_type"])
    weights, divergence = values["loss_weights"], values["f_divergence_type"]
    is_priced, losses = values["preference_weight"] is not None, {}
    for name in names:
        if name in ("aot", "aot_unpaired"):
            yield not_supported(f"loss_type: {name}", "it sorts a whole batch, so it is no sum over packs")
            continue
        try:
            losses[name] = loss_named(name)
        except UserError as fault:
            yield str(fault)
    if not names:
        yield "`loss_type` is empty. Name a loss, such as `sigmoid`."
    if weights is not None and len(weights) != len(names):
        yield "`loss_weights` needs one weight for each `loss_type`."
    elif weights and not (all(0 <= weight < math.inf for weight in weights) and any(weights)):
        yield f"`loss_weights` must be numbers from 0 up, and not all 0, not {list(weights)}."
    elif values["factuality_lambda"] > 0 and losses.keys() == set(names):
        used = [name for name, weight in zip(names, weights or [1] * len(names), strict=True) if weight]
        why = "does not depend on the margin alone, so `factuality_lambda` cannot apply to it"
        obstacles = [f"`loss_type: {name}` {why}" for name in used if losses[name].takes_lambda is False]
        if all(losses[name].takes_lambda is None for name in used):
            obstacles += [f"`loss_type: {name}` ignores `factuality_lambda`" for name in used]
        able = ", ".join(name for name, loss in LOSSES.items() if loss.takes_lambda)
        for obstacle in [] if is_priced else obstacles:  # a price orders and weighs the answers under any loss
            yield f"{obstacle}. Set `factuality_lambda: 0`, set `preference_weight`, or use one of {able}."
        if divergence != "reverse_kl":
            yield f"`f_divergence_type: {divergence}` {why}. Set `factuality_lambda: 0`, or use the default divergence."
    if is_priced and values["factuality_lambda"] > 0 and not values["label_flipping"]:
        yield (
            "With `preference_weight`, λ decides which answer comes first, and `label_flipping: false` forbids that. "
            "Leave one of them out, or set `factuality_lambda: 0` for plain DPO."
        )
    if divergence not in DIVERGENCES:
        yield f"`f_divergence_type` cannot be `{divergence}`. Choose from {', '.join(DIVERGENCES)}."
    elif divergence != "reverse_kl" and (others := [name for name in losses if not losses[name].takes_divergence]):
        yield f"`f_divergence_type: {divergence}` does not apply to `loss_type: {others[0]}`. Leave one of them out."
    if "exo_pair" in names and not values["label_smoothing"]:
        yield "`loss_type: exo_pair` needs a `label_smoothing` above 0, such as 0.001."
    if values["sft_answers"] not in ("chosen", "factual", "best"):
        yield f"`sft_answers` cannot be `{values['sft_answers']}`. Choose from chosen, factual, best."
    elif values["sft_answers"] != "chosen" and "sft" not in names:
        yield f"`sft_answers: {values['sft_answers']}` is for the `sft` loss. Add `sft` to `loss_type`."
