"""One run, from a recipe to its adapter and `summary.json`."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch
from transformers import PrinterCallback, ProgressCallback
from trl import ModelConfig, get_quantization_config

from factual_dpo.console import notice, say
from factual_dpo.data.tokens import NoRowsLeft, TokenizedGroups
from factual_dpo.errors import UserError
from factual_dpo.recipes.inputs import DEMO_DATA, Inputs
from factual_dpo.recipes.reading import library_config, peft_config_of, read_recipe
from factual_dpo.recipes.recipe import Recipe
from factual_dpo.recipes.trainer_config import FactualDPOConfig
from factual_dpo.runs.folders import Progress, RunFolder, arm_name
from factual_dpo.runs.identity import kept_split
from factual_dpo.runs.start import Start
from factual_dpo.storage import write_json
from factual_dpo.tracking import open_wandb_run
from factual_dpo.training.callbacks import BriefProgress, EarlyStopping, ProgressFile, early_stopping_arguments
from factual_dpo.training.checkpoints import StopRequest, on_main_rank
from factual_dpo.training.data_account import print_account, require_labels
from factual_dpo.training.machine import check_machine, hardware_name, peak_memory_gb
from factual_dpo.training.memory import describe_memory, memory_advice
from factual_dpo.training.resume import seal
from factual_dpo.training.set_up import pairs_per_step
from factual_dpo.training.steps import GroupTable
from factual_dpo.training.trainer import FactualDPOTrainer
from factual_dpo.upgrades import unsealed_checkpoints

_LIBRARIES = ("factual-dpo", "torch", "transformers", "trl", "peft", "accelerate")


def train_recipe(recipe_path: str | Path | None = None, **overrides: Any) -> dict[str, Any]:
    """Train, or resume, the run that a recipe describes. Returns its summary; a run that trains nothing has none."""
    recipe = _with_real_paths(read_recipe(recipe_path, overrides))
    recipe = recipe.with_keys(**kept_split(recipe, _continued_runs(recipe)))
    inputs = Inputs(recipe)
    if recipe.start.dry_run:
        data = _read_data(recipe, inputs, speak=True)
        say(describe_memory(recipe, inputs.model_config, GroupTable(data["train"].dataset)))
        return {}
    check_machine(recipe)
    # Without `use_cpu`, ranks on a machine with no GPU would each train alone.
    use_cpu = recipe.model.use_cpu or not torch.accelerator.is_available()
    args = library_config(recipe, FactualDPOConfig, use_cpu=use_cpu, **early_stopping_arguments(recipe))
    if not recipe.start.reference_only:
        return _train_in_folder(recipe, recipe_path, inputs, args)
    # transformers makes the folder.
    with tempfile.TemporaryDirectory() as args.output_dir, _explaining_out_of_memory(recipe):
        data = _read_data(recipe, inputs, speak=args.process_index == 0)
        build_trainer(recipe, args, inputs.tokenizer, data)._fill_references()
    return {}


@contextmanager
def _explaining_out_of_memory(recipe: Recipe) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError(f"Out of memory. Checkpoints are kept. {memory_advice(recipe)}\n{error}") from None


def _train_in_folder(
    recipe: Recipe, recipe_path: str | Path | None, inputs: Inputs, args: FactualDPOConfig
) -> dict[str, Any]:
    folder, is_main = RunFolder(args.output_dir), args.process_index == 0
    stop = StopRequest(folder.stop_file)
    start = Start(recipe, recipe_path, inputs, pairs_per_step(args))
    with ExitStack() as held:
        held.enter_context(stop.listening())
        on_main_rank(args, lambda: held.enter_context(start.held()))
        held.enter_context(_explaining_out_of_memory(recipe))
        data = _read_data(recipe, inputs, speak=is_main)
        del inputs.splits  # the text is not needed again, and can be gigabytes
        trainer = build_trainer(recipe, args, inputs.tokenizer, data)
        if recipe.start.overwrite_output_dir:
            trainer._fill_references()  # the last check of the inputs, before anything is removed
        else:
            on_main_rank(args, lambda: _seal_old_checkpoints(folder, trainer, data["train"]))
        checkpoint = on_main_rank(args, lambda: start.begin(trainer._resume_point))
        if checkpoint and is_main:
            say(f"Resuming from {checkpoint}")
        if patience := recipe.schedule.early_stopping_patience:
            trainer.add_callback(EarlyStopping(patience))
        trainer.add_callback(stop)
        trainer.add_callback(ProgressFile(folder))
        if is_main and "wandb" in recipe.operation.report_to:
            held.enter_context(_wandb_run(recipe, folder))

        trainer.train(checkpoint)
        validation = _final_validation(trainer) if "validation" in data else {}
        trainer.save_model()
        summary = _summarise(recipe, trainer, data, validation)
        if is_main:
            write_json(folder.summary_file, summary)
            folder.record(Progress("finished", summary["steps"], summary["steps"]))
            say(f"Finished: {folder.path}")
        trainer.accelerator.wait_for_everyone()
        return summary


def _seal_old_checkpoints(folder: RunFolder, trainer: FactualDPOTrainer, rows: TokenizedGroups) -> None:
    for checkpoint in unsealed_checkpoints(folder.path, rows.report["remarks"]):
        seal(checkpoint, trainer._identity())


def _continued_runs(recipe: Recipe) -> list[RunFolder]:
    own, checkpoint = RunFolder(str(recipe.operation.output_dir)), recipe.start.resume_from_checkpoint
    if checkpoint:
        return [RunFolder(Path(checkpoint).parent)]
    return [] if own.finished and recipe.start.overwrite_output_dir else [own]


def _with_real_paths(recipe: Recipe) -> Recipe:
    """So that the run's own copy of the recipe means the same from any folder."""

    def real(name: str) -> str:
        return str(path.absolute()) if (path := Path(name).expanduser()).exists() and name != DEMO_DATA else name

    model, sources = real(recipe.model.model_name_or_path), list(map(real, recipe.data.names))
    usual = f"runs/{Path(model).name.lower()}/{_arm(recipe)}/seed-{recipe.schedule.seed}"
    return recipe.with_keys(
        model_name_or_path=model,
        dataset_name=sources if len(sources) > 1 else sources[0],
        output_dir=str(Path(recipe.operation.output_dir or usual).expanduser()),
        resume_from_checkpoint=(checkpoint := recipe.start.resume_from_checkpoint) and real(checkpoint),
    )


def _arm(recipe: Recipe) -> str:
    return arm_name(recipe.loss.factuality_lambda, recipe.loss.label_flipping)


def _read_data(recipe: Recipe, inputs: Inputs, *, speak: bool) -> dict[str, TokenizedGroups]:
    """All that can go wrong before weights load goes wrong here."""
    _ = inputs.model_config
    data = {"train": inputs.tokenized("train")}
    try:
        data |= {"validation": inputs.tokenized("validation")} if "validation" in inputs.splits else {}
    except NoRowsLeft as fault:
        # A few rows may have no best answer at one λ of a sweep, which must not cost it that arm.
        if recipe.loss.order.compares or recipe.schedule.early_stopping_patience:
            raise
        if speak:
            notice(f"warning: this run has no validation loss. {fault}")
    if recipe.schedule.early_stopping_patience and "validation" not in data:
        raise UserError("`early_stopping_patience` needs validation rows. Set `validation_size` above 0.")
    if speak:
        print_account(data, recipe.loss, inputs.tokenizer)
    # Reading a source has already refused labels that seem to be missing by mistake.
    require_labels(data, recipe.loss, mixed=len(recipe.data.names) > 1 or data["train"].report["unlabelled"] > 0)
    return data


def _wandb_run(recipe: Recipe, folder: RunFolder) -> Any:
    model, arm, seed = Path(recipe.model.model_name_or_path).name, _arm(recipe), recipe.schedule.seed
    config = {"model": model, "arm": arm, "factuality_lambda": recipe.loss.factuality_lambda, "seed": seed}
    return open_wandb_run(
        folder.path,
        project=recipe.operation.wandb_project,
        group=recipe.operation.wandb_group,
        name=recipe.operation.run_name or f"{model}/{arm}/seed-{seed}",
        config=config | (recipe.operation.wandb_config or {}),
    )


def build_trainer(
    recipe: Recipe, args: FactualDPOConfig, tokenizer: Any, data: Mapping[str, TokenizedGroups]
) -> FactualDPOTrainer:
    model = library_config(recipe, ModelConfig)
    if model.load_in_4bit and model.dtype == "auto":
        model.dtype = "bfloat16" if args.bf16 else "float32"  # bitsandbytes needs a real type to compute in
    args.model_init_kwargs = {
        "revision": model.model_revision,
        "attn_implementation": model.attn_implementation,
        "dtype": model.dtype,
        "device_map": {"": args.device.type} if model.load_in_4bit and args.device.type == "cpu" else None,
    } | (args.model_init_kwargs or {})
    args._n_gpu = min(args.n_gpu, 1)  # one process takes one GPU, however many it sees
    if "validation" not in data:
        args.eval_strategy, args.eval_on_start = "no", False
    continued = recipe.model.ref().files.adapter
    if continued and args.process_index == 0:
        notice(
            f"Continuing the adapter {model.model_name_or_path}, which is also the reference. It keeps its own rank "
            "and modules, so `use_peft` and the `lora_*` keys do not apply."
        )
    trainer = FactualDPOTrainer(
        model.model_name_or_path,
        args=args,
        train_dataset=data["train"].dataset,
        eval_dataset=data["validation"].dataset if "validation" in data else None,
        processing_class=tokenizer,
        quantization_config=get_quantization_config(model),
        peft_config=None if continued else peft_config_of(recipe),
    )
    trainer.remove_callback(PrinterCallback if args.disable_tqdm else ProgressCallback)
    trainer.add_callback(BriefProgress())
    return trainer


def _final_validation(trainer: FactualDPOTrainer) -> dict[str, float]:
    state = trainer.state
    logged = [row for row in state.log_history if row["step"] == state.global_step and "eval_loss" in row]
    metrics = logged[-1] if logged and not trainer.args.load_best_model_at_end else trainer.evaluate()
    timings = ("eval_runtime", "eval_samples_per_second", "eval_steps_per_second")
    return {
        name.removeprefix("eval_"): value
        for name, value in metrics.items()
        if name.startswith("eval_") and name not in timings
    }


def _summarise(
    recipe: Recipe, trainer: FactualDPOTrainer, data: Mapping[str, TokenizedGroups], validation: Mapping[str, float]
) -> dict[str, Any]:
    args, reference, history = trainer.args, trainer._reference, trainer.state.log_history
    steps = [row for row in history if "loss" in row]
    return {
        "model": recipe.model.model_name_or_path,
        "arm": _arm(recipe),
        **{key: getattr(recipe.loss, key) for key in ("factuality_lambda", "label_flipping", "beta")},
        "seed": recipe.schedule.seed,
        "steps": trainer.state.global_step,
        **({"best_step": trainer.state.best_global_step} if args.load_best_model_at_end else {}),
        "pairs_per_step": args.pairs_per_step,
        "path": "packed" if trainer._packer.packed else "plain",
        "fused_kernels": trainer._kernels,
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
        "versions": {library: _version(library) for library in _LIBRARIES},
        "hardware": hardware_name(args.device),
    }


def _version(library: str) -> str | None:
    try:
        return version(library)
    except PackageNotFoundError:  # a checkout on the path, which was never installed
        return None
