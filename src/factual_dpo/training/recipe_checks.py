"""Faults that show in a recipe's values alone, and those that show against the machine."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import torch
from transformers import IntervalStrategy, SchedulerType
from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK
from transformers.trainer_utils import SaveStrategy
from transformers.training_args import OptimizerNames

from factual_dpo.errors import UserError, did_you_mean
from factual_dpo.training.unsupported import refuse

# Keys that recipes for TRL have and ours do not.
OTHER_KEYS = {
    "hub_token": "Log in with `hf auth login` or set $HF_TOKEN, so that no file holds a token.",
    "env": "Export those variables in your shell, so that no file holds a token.",
    "warmup_ratio": "`warmup_steps` takes a fraction.",
    "group_by_length": "Packs have no padding to save.",
    "dataset_test_split": "Training is evaluated on the `validation` split, which is made if the data has none.",
    "dataset_streaming": "Streams are not supported.",
    "torch_dtype": "Use `dtype`.",
    "max_prompt_length": "Use `max_length`, for prompt and answer together.",
}
_NAMED = {
    "lr_scheduler_type": SchedulerType,
    "optim": OptimizerNames,
    "eval_strategy": IntervalStrategy,
    "logging_strategy": IntervalStrategy,
    "save_strategy": SaveStrategy,
}


def check_recipe(recipe: Mapping[str, Any]) -> None:
    for key in ("model_name_or_path", "dataset_name"):
        if not recipe[key]:
            raise UserError(f"`{key}` is not set. Give it in the recipe (`--config RECIPE`) or as `--{key}`.")
    for key in ("lora_r", "max_train_pairs"):
        if recipe[key] is not None and recipe[key] < 1:
            raise UserError(f"`{key}` must be 1 or more, not {recipe[key]}.")
    for key in ("dataset_columns", "wandb_config", "chat_template_kwargs", "model_init_kwargs"):
        if isinstance(recipe[key], str):
            raise UserError(f'`{key}` must be a mapping; on the command line, JSON such as \'{{"name": "value"}}\'.')
    for key, names in _NAMED.items():
        _check_name(key, recipe[key], [name.value for name in names])
    for reporter in recipe["report_to"]:
        _check_name("report_to", reporter, list(INTEGRATION_TO_CALLBACK))
    if "token" in (recipe["model_init_kwargs"] or {}):
        raise UserError(f"`model_init_kwargs` holds a token. {OTHER_KEYS['hub_token']}")
    if recipe["load_in_8bit"]:
        raise refuse("load_in_8bit", "its results depend on what else is in the batch; use `load_in_4bit`")
    if recipe["load_in_4bit"] and not recipe["use_peft"]:
        raise UserError("4-bit weights cannot be trained themselves: with `load_in_4bit`, set `use_peft: true`.")


def check_machine(recipe: Mapping[str, Any]) -> None:
    asks_for_gpu = [key for key in ("load_in_4bit", "bf16", "fp16", "tf32") if recipe[key]]
    if recipe["bf16"] is None and not asks_for_gpu:
        asks_for_gpu = ["bf16"]  # TRL's default
    if asks_for_gpu and not recipe["use_cpu"] and not torch.accelerator.is_available():
        raise UserError(
            f"This recipe is for a GPU (`{'`, `'.join(asks_for_gpu)}`), and torch finds none on this machine. "
            "To run it on the CPU anyway, add `--use_cpu true --bf16 false`; recipes/smollm2-135m runs anywhere."
        )
    needed = {"bitsandbytes": recipe["load_in_4bit"], "wandb": "wandb" in recipe["report_to"]}
    for package, is_needed in needed.items():
        if is_needed and find_spec(package) is None:
            raise UserError(f"This recipe needs {package}, which is not installed. Run: pip install {package}")


def _check_name(key: str, name: str, known: list[str]) -> None:
    if name not in known:
        hint = did_you_mean(name, known) or f" Choose from {', '.join(known)}."
        raise UserError(f"`{key}` cannot be `{name}`.{hint}")
