"""Finished runs without the wait: a real resolved recipe, and a LoRA adapter with random weights."""

import functools

import torch
import yaml

from factual_dpo.runs.folders import RunFolder, SweepFolder, SweepRun
from factual_dpo.storage import read_records, write_json, write_records
from tests import tiny

ARMS = {"dpo": 0.0, "lambda-0": 0.0, "lambda-20": 20.0}


def write_data(folder, **columns):
    for seed, split in enumerate(["train", "validation", "test"]):
        tiny.write_jsonl(folder / f"{split}.jsonl", [row | columns for row in tiny.make_pairs(8, seed)])
    return folder


@functools.cache
def _resolved_recipe(model, data):
    from factual_dpo.recipes.reading import read_recipe

    values = {"model_name_or_path": model, "dataset_name": data, "output_dir": "unused", "use_peft": True}
    return read_recipe(None, values | {"dtype": "float32", "bf16": False, "use_cpu": True, "report_to": "none"})


def make_run(folder, model, data, seed=0, lora=None, **keys):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from factual_dpo.recipes.inputs import Inputs
    from factual_dpo.recipes.recipe import write_recipe
    from factual_dpo.runs.identity import Identity

    run, recipe = RunFolder(folder), _resolved_recipe(model, str(data)).with_keys(**keys)
    torch.manual_seed(seed)
    config = {"task_type": "CAUSAL_LM", "r": 4, "target_modules": ["q_proj", "up_proj"]} | (lora or {})
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(model), LoraConfig(**config))
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight)
    adapted.save_pretrained(folder)
    AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    write_recipe(run.recipe_file, recipe.flat())
    Identity.of(recipe, Inputs(recipe)).write(run.identity_file)
    write_json(run.summary_file, {})
    return run


def make_sweep(folder, model, data, suite=None):
    sweep, runs = SweepFolder(folder), [SweepRun("tiny", arm, value, 0) for arm, value in ARMS.items()]
    sweep.record("test", runs, suite=suite and str(suite))
    for seed, run in enumerate(runs):
        keys = {"factuality_lambda": run.factuality_lambda, "label_flipping": run.arm != "dpo"}
        make_run(sweep.folder_of(run).path, model, data, seed, **keys)
    return sweep


def let_training_win(sweep):
    """Random adapters rank no better than their base, so its stored results are made the worst possible."""
    for journal in sweep.base_eval_folder("tiny").glob("pairs-*.jsonl"):
        rows = read_records(journal)
        write_records(journal, [row | {"metrics": row["metrics"] | {"accuracy_per_token": 0}} for row in rows])


def write_suite(path, **values):
    path.write_text(yaml.safe_dump(values))
    return path


def column(journal, metric):
    return [row["metrics"][metric] for row in read_records(journal)]


@torch.no_grad()
def plain_logp(model, prompt, answer):
    logps = model(input_ids=torch.tensor([prompt + answer])).logits[0].log_softmax(-1)
    return sum(logps[len(prompt) - 1 + place, token].item() for place, token in enumerate(answer))
