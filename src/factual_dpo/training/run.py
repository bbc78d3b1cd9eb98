"""One run, from a recipe to its adapter and `summary.json`."""

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import broadcast_object_list
from transformers import PrinterCallback, ProgressCallback
from trl import ModelConfig, get_quantization_config

from factual_dpo.console import say
from factual_dpo.data.tokens import TokenizedPairs
from factual_dpo.errors import UserError
from factual_dpo.runs import Progress, RunFolder, arm_name
from factual_dpo.storage import write_json
from factual_dpo.tracking import open_wandb_run
from factual_dpo.training import inputs
from factual_dpo.training.checkpoints import StopRequest, last_checkpoint
from factual_dpo.training.claim import claimed
from factual_dpo.training.config import FactualDPOConfig
from factual_dpo.training.intake import print_account, require_labels, tokenize_for_training
from factual_dpo.training.memory import OUT_OF_MEMORY_ADVICE, describe_memory
from factual_dpo.training.recipe import Recipe, peft_config_of, read_recipe, section_of
from factual_dpo.training.recipe_checks import check_machine
from factual_dpo.training.records import BriefProgress, ProgressFile
from factual_dpo.training.set_up import pairs_per_step
from factual_dpo.training.summary import final_validation, summarise
from factual_dpo.training.trainer import FactualDPOTrainer


def train_recipe(recipe_path: str | Path | None = None, **overrides: Any) -> dict[str, Any]:
    """Train, or resume, the run that a recipe describes. Returns its summary; a run that trains nothing has none."""
    recipe = _with_real_paths(read_recipe(recipe_path, overrides))
    if recipe["dry_run"]:
        _read_data(recipe, speak=True)
        say(describe_memory(recipe))
        return {}
    check_machine(recipe)
    # Without `use_cpu`, ranks on a machine with no GPU would each train alone.
    args = section_of(recipe, FactualDPOConfig, use_cpu=recipe["use_cpu"] or not torch.accelerator.is_available())
    if not recipe["reference_only"]:
        return _train_in_folder(recipe, args)
    with tempfile.TemporaryDirectory() as args.output_dir, _explaining_out_of_memory():  # transformers makes the folder
        _build_trainer(recipe, args, *_read_data(recipe, speak=args.process_index == 0))._fill_references()
    return {}


@contextmanager
def _explaining_out_of_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError(f"Out of memory. Checkpoints are kept. {OUT_OF_MEMORY_ADVICE}\n{error}") from None


def _train_in_folder(recipe: Recipe, args: FactualDPOConfig) -> dict[str, Any]:
    folder, is_main = RunFolder(args.output_dir), args.process_index == 0
    stop = StopRequest(folder.stop_file)
    with ExitStack() as held:
        held.enter_context(stop.listening())
        _on_main_rank(args, lambda: held.enter_context(claimed(folder, recipe, pairs_per_step(args))))
        held.enter_context(_explaining_out_of_memory())
        tokenizer, data = _read_data(recipe, speak=is_main)
        trainer = _build_trainer(recipe, args, tokenizer, data)
        trainer.add_callback(stop)
        trainer.add_callback(ProgressFile(folder))
        if is_main and "wandb" in recipe["report_to"]:
            held.enter_context(_wandb_run(recipe, folder))

        checkpoint = recipe["resume_from_checkpoint"] or _on_main_rank(args, lambda: _resume_point(folder))
        trainer.train(checkpoint)
        validation = final_validation(trainer) if "validation" in data else {}
        trainer.save_model()
        summary = summarise(recipe, trainer, data, validation)
        if is_main:
            write_json(folder.summary_file, summary)
            folder.record(Progress("finished", summary["steps"], summary["steps"]))
            say(f"Finished: {folder.path}")
        trainer.accelerator.wait_for_everyone()
        return summary


def _with_real_paths(recipe: Recipe) -> Recipe:
    """So that the run's own copy of the recipe means the same from any folder."""
    for key in ("model_name_or_path", "dataset_name"):
        if (path := Path(recipe[key]).expanduser()).exists() and recipe[key] != inputs.DEMO_DATA:
            recipe[key] = str(path.absolute())
    model, arm = Path(recipe["model_name_or_path"]).name.lower(), _arm(recipe)
    recipe["output_dir"] = str(Path(recipe["output_dir"] or f"runs/{model}/{arm}/seed-{recipe['seed']}").expanduser())
    return recipe


def _arm(recipe: Recipe) -> str:
    return arm_name(recipe["factuality_lambda"], recipe["label_flipping"])


def _on_main_rank(args: FactualDPOConfig, action: Callable[[], Any]) -> Any:
    """Its result, or its refusal, on every rank: the others must not wait for a rank that has given up."""
    outcome: list[Any] = [None, None]
    if args.process_index == 0:
        try:
            outcome[0] = action()
        except (UserError, OSError) as error:
            outcome[1] = str(error)
    result, refusal = broadcast_object_list(outcome)
    if refusal:
        raise UserError(refusal)
    return result


def _resume_point(folder: RunFolder) -> str | None:
    if checkpoint := last_checkpoint(folder.path):
        say(f"Resuming from {checkpoint}")
    return str(checkpoint) if checkpoint else None


def _read_data(recipe: Recipe, *, speak: bool) -> tuple[Any, dict[str, TokenizedPairs]]:
    """All that can go wrong before weights load goes wrong here."""
    inputs.load_model_config(recipe)
    tokenizer = inputs.load_tokenizer(recipe)
    splits = inputs.load_recipe_splits(recipe)
    data = {name: tokenize_for_training(splits[name], tokenizer, recipe) for name in splits if name != "test"}
    if speak:
        print_account({name: pairs.report for name, pairs in data.items()}, label_flipping=recipe["label_flipping"])
    for name, pairs in data.items():
        require_labels(pairs.dataset, recipe["factuality_lambda"], name)
    return tokenizer, data


def _build_trainer(
    recipe: Recipe, args: FactualDPOConfig, tokenizer: Any, data: Mapping[str, TokenizedPairs]
) -> FactualDPOTrainer:
    model = section_of(recipe, ModelConfig)
    if model.load_in_4bit and model.dtype == "auto":
        model.dtype = "bfloat16" if args.bf16 else "float32"  # bitsandbytes needs a real type to compute in
    if args.fsdp or os.environ.get("ACCELERATE_USE_FSDP") == "true":
        # FSDP2 shards 4-bit weights only when they are stored as floats.
        model.bnb_4bit_quant_storage = model.bnb_4bit_quant_storage or model.dtype
    args.model_init_kwargs = {
        "revision": model.model_revision,
        "attn_implementation": model.attn_implementation,
        "dtype": model.dtype,
        "device_map": {"": args.device.type} if model.load_in_4bit and args.device.type == "cpu" else None,
    } | (args.model_init_kwargs or {})
    args._n_gpu = min(args.n_gpu, 1)  # one process takes one GPU, however many it sees
    if "validation" not in data:
        args.eval_strategy, args.eval_on_start = "no", False
    trainer = FactualDPOTrainer(
        model.model_name_or_path,
        args=args,
        train_dataset=data["train"].dataset,
        eval_dataset=data["validation"].dataset if "validation" in data else None,
        processing_class=tokenizer,
        quantization_config=get_quantization_config(model),
        peft_config=peft_config_of(recipe),
    )
    trainer.remove_callback(PrinterCallback if args.disable_tqdm else ProgressCallback)
    trainer.add_callback(BriefProgress())
    return trainer


def _wandb_run(recipe: Recipe, folder: RunFolder) -> Any:
    model, arm, seed = Path(recipe["model_name_or_path"]).name, _arm(recipe), recipe["seed"]
    config = {"model": model, "arm": arm, "factuality_lambda": recipe["factuality_lambda"], "seed": seed}
    return open_wandb_run(
        folder.path,
        project=recipe["wandb_project"],
        group=recipe["wandb_group"],
        name=recipe["run_name"] or f"{model}/{arm}/seed-{seed}",
        config=config | (recipe["wandb_config"] or {}),
    )
