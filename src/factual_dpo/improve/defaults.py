"""`improve`'s options as a job: the defaults, with the user's recipe, suite and sweep keys over them."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from factual_dpo.answers.sampler import SamplerSettings
from factual_dpo.bundled import bundled
from factual_dpo.data.tables import Row
from factual_dpo.data.yaml_files import read_yaml
from factual_dpo.errors import UserError
from factual_dpo.evaluation.suite import read_suite
from factual_dpo.improve.job import SFT_ALONE, Job, round_of
from factual_dpo.improve.options import ImproveOptions
from factual_dpo.models.ref import ModelRef
from factual_dpo.recipes.unsupported import RENAMED_KEYS
from factual_dpo.runs.folders import SweepRun
from factual_dpo.store import content_key
from factual_dpo.sweep.plan import find_file
from factual_dpo.verifiers.settings import verifier_settings

_LARGE_HIDDEN_SIZE = 2048
_ENOUGH_STEPS, _MOST_EPOCHS = 150, 3
_SCHEDULE_KEYS = {"num_train_epochs", "max_steps", "pairs_per_step"}
# A recipe may be one that the user also trains with. Its data is then mixed into the groups, and not trained on alone.
_OF_ANOTHER_JOB = {"dataset_name", "dataset_config", "dataset_train_split", "dataset_columns", "output_dir"}
_NO_OTHER_SPLIT = {"validation_size": 0, "test_size": 0}
_ALWAYS_OURS = (*_NO_OTHER_SPLIT, "model_name_or_path")
_SFT_LAMBDA = 20  # it only decides which answer is the best
_SWEEP_KEYS = ("slurm", "launch", "variants", "grid")


def job_of(
    options: ImproveOptions, source: str, splits: Mapping[str, list[Row]], begun: Job | None, *, has_gpu: bool
) -> Job:
    sampling = options.model_dump(include={"samples", "temperature"})
    recipe = recipe_keys(options.model, options.recipe, has_gpu=has_gpu, prompts=len(splits["train"]))
    sweep = _sweep_keys(options.sweep, recipe) | options.model_dump(include={"lambdas", "seeds"})
    suite = _suite_keys(options)
    if suite["generation"].get("vllm_url") and "load_in_4bit" not in _own_keys(options.recipe):
        recipe["load_in_4bit"] = False  # the server has the whole weights
    if begun and not begun.is_priced:
        recipe = begun.recipe | _own_keys(options.recipe) | {key: recipe[key] for key in _ALWAYS_OURS}
        sweep |= {} if "lambdas" in options.model_fields_set else {"lambdas": begun.sweep["lambdas"]}
        if not (options.sweep and "variants" in _read_sweep_keys(options.sweep)):
            sweep["variants"] = begun.sweep.get("variants", {})
    if options.lead_lambda not in (None, 0, *sweep["lambdas"]):
        raise UserError(f"`--lead_lambda` is {options.lead_lambda:g}. It must be one of `--lambdas`.")
    return Job(
        rounds=options.rounds,
        lead_lambda=options.lead_lambda,
        source=source,
        prompts_key=content_key(splits),
        sampler=SamplerSettings(max_new_tokens=options.answer_tokens, **sampling),
        declining_answer=options.declining_answer,
        verifier=options.verifier,
        rule=options.label_rule(),
        recipe=recipe,
        suite=suite,
        sweep=sweep,
        is_priced=begun.is_priced if begun else True,
    )


def read_recipe_option(recipe: str | Path | None) -> dict[str, Any]:
    given = read_yaml(find_file(str(recipe), Path(), "`--recipe`")) if recipe else {}
    return {RENAMED_KEYS.get(key, key): value for key, value in given.items()}


def _own_keys(recipe: str | Path | None) -> dict[str, Any]:
    return {key: value for key, value in read_recipe_option(recipe).items() if key not in _OF_ANOTHER_JOB}


def recipe_keys(model: str, recipe: str | Path | None, *, has_gpu: bool, prompts: int) -> dict[str, Any]:
    given = _own_keys(recipe)
    folder = Path(model).expanduser()
    model = str(folder.resolve()) if folder.exists() else model
    shipped = {file.parent.name: read_yaml(file) for file in bundled("recipes").glob("*/improve.yaml")}
    ref = ModelRef(model, revision=given.get("model_revision"), trust_remote_code=bool(given.get("trust_remote_code")))
    config, template = ref.config("`--model`"), ref.tokenizer("`--model`").chat_template
    if not template:
        raise UserError(f"The model `{model}` has no chat template. Name an instruction-tuned model.")
    defaults = next((keys for keys in shipped.values() if keys["model_name_or_path"] == model), None)
    if defaults is None:
        is_large = has_gpu and getattr(config.get_text_config(), "hidden_size", 0) >= _LARGE_HIDDEN_SIZE
        defaults = shipped["llama3-8b" if is_large else "smollm2-135m"] | {"lora_target_modules": "all-linear"}
        defaults |= {"chat_template_kwargs": {"enable_thinking": False}} if "enable_thinking" in str(template) else {}
    if "loss_type" in given:  # the shipped weights are those of other losses
        defaults = defaults | {"loss_weights": None}
    if _SCHEDULE_KEYS.isdisjoint(given):
        defaults = defaults | _longer_schedule(prompts, defaults["pairs_per_step"])
    return defaults | given | _NO_OTHER_SPLIT | {"model_name_or_path": model}


def _longer_schedule(prompts: int, usual_batch: int) -> dict[str, int]:
    """In a few dozen steps a model learns how to answer, but not when to decline."""
    if prompts >= _ENOUGH_STEPS * usual_batch:
        return {}
    batch = usual_batch // 2
    return {"pairs_per_step": batch, "num_train_epochs": min(_MOST_EPOCHS, math.ceil(_ENOUGH_STEPS * batch / prompts))}


def _suite_keys(options: ImproveOptions) -> dict[str, Any]:
    """By default, held-out answers are judged as the sampled ones are."""
    suite, (rule, threshold) = options.suite, options.label_rule()
    generation: dict[str, Any] = {"max_new_tokens": options.answer_tokens, "rule": rule, "threshold": threshold}
    generation["verifier"] = options.verifier.model_dump(mode="json", exclude_defaults=True)
    generation |= {"vllm_url": options.vllm_url} if options.vllm_url else {}
    keys: dict[str, Any] = {"pairs": False, "generation": generation}
    keys = read_suite(suite, keys).model_dump(mode="json", exclude_unset=True) if suite else keys
    if second := options.second_verifier:  # flags go over the file
        keys["generation"]["second_verifier"] = False if second == "off" else {"kind": verifier_settings(second).kind}
    return keys | options.model_dump(include={"max_hallucinated"}, exclude_none=True)


def _sweep_keys(sweep_file: str | Path | None, recipe: Mapping[str, Any]) -> dict[str, Any]:
    """A file that names variants, or crosses losses, chooses its own arms."""
    keys = {} if sweep_file is None else _read_sweep_keys(sweep_file)
    crosses_losses = isinstance(grid := keys.get("grid"), Mapping) and not SFT_ALONE.keys().isdisjoint(grid)
    is_priced = recipe.get("preference_weight") and recipe.get("sft_answers") == "best"
    sft = {"lambdas": [_SFT_LAMBDA if is_priced else 0]} | SFT_ALONE
    return keys if crosses_losses else {"variants": {"sft": sft}} | keys


def _read_sweep_keys(sweep_file: str | Path) -> dict[str, Any]:
    file = find_file(str(sweep_file), Path(), "`--sweep`")
    keys = {key: value for key, value in read_yaml(file).items() if value is not None}
    if others := [key for key in keys if key not in _SWEEP_KEYS]:
        raise UserError(
            f"{file}: `{others[0]}` is set by `improve`'s own options. This file takes {', '.join(_SWEEP_KEYS)}."
        )
    variants = keys.get("variants", {})
    if not isinstance(variants, Mapping) or not all(isinstance(own, Mapping) for own in variants.values()):
        raise UserError(f"{file}: `variants` needs a name for each, with recipe keys under it.")
    for name, own in variants.items():
        if round_of(SweepRun("", "", 0, 0, str(name))) != 1 or not _OF_ANOTHER_JOB.isdisjoint(own):
            raise UserError(f"{file}: the variant `{name}` may neither be named as a round nor name other data.")
    if isinstance(keys.get("grid"), Mapping) and not _OF_ANOTHER_JOB.isdisjoint(keys["grid"]):
        raise UserError(f"{file}: `grid` may not name other data.")
    return keys | (
        {"launch": str(find_file(str(keys["launch"]), file.parent, f"{file}: `launch`"))} if "launch" in keys else {}
    )
