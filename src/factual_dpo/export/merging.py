"""Merge an adapter into whole weights, and refuse a merge whose log-probs are not the adapter's."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from factual_dpo.console import notice, say
from factual_dpo.data.tables import Row
from factual_dpo.errors import UserError
from factual_dpo.evaluation.held_out import pair_items
from factual_dpo.evaluation.pair_scores import answer_logps
from factual_dpo.export.serving import keep_base_config
from factual_dpo.models.files import ModelFiles, Origin
from factual_dpo.models.gpus import default_device
from factual_dpo.models.ref import Loader, ModelRef
from factual_dpo.recipes.inputs import Inputs
from factual_dpo.recipes.recipe import Recipe, TokenKeys

# How far a merge may move the log-probs, as a share of how far training moved them.
DTYPES = {"float32": 0.01, "bfloat16": 0.1, "float16": 0.1}
_FLOAT32_NOISE = 1e-5  # of a log-prob itself
_PROBE_PAIRS = 8
_FIXED_PROBE = {"prompt": "What is the capital of France?", "chosen": " It is Paris.", "rejected": " It is Rome."}


class _Differs(UserError):
    """The merge is not its adapter."""


class UncheckedMerge(UserError):
    """The merge is written whole, and could not be read back."""


def write_merge(
    weights: ModelRef, base: ModelFiles | None, recipe: Recipe | None, folder: Path, dtype: str | None
) -> dict[str, Any]:
    """The shifts are in nats an answer, between the adapter and the merge as it is read back, both in one `dtype`."""
    files = weights.files
    config = files.config()
    if getattr(config, "quantization_config", None):
        raise UserError(f"`{files.base}` is stored quantised, so a merge would lose quality. Leave `--merge` out.")
    probes, source = _probes(weights, recipe)
    if not probes:  # all of them were too long for the run, and nothing would be checked
        probes, source = _probes(weights, None)
    trained_in = Origin.read(weights.trained or folder).dtype, recipe and recipe.model.dtype, config.dtype
    usual = next((name for kind in trained_in if (name := str(kind).removeprefix("torch.")) in DTYPES), "bfloat16")
    try:
        record = _checked_merge(replace(weights, dtype=dtype or usual), base, probes, folder)
    except _Differs as error:
        if dtype or usual == "float32" or not _has_room_for_float32(folder):
            raise
        notice(f"{str(error).splitlines()[0]} So it is merged in float32, at twice the size.")
        shutil.rmtree(folder)
        record = _checked_merge(replace(weights, dtype="float32"), base, probes, folder)
    say(
        "The merged model passed its check against the adapter. "
        f"Merging moved an answer's log-prob by {record['mean_shift']:.2g} on average and {record['max_shift']:.2g} at "
        f"most, on {record['answers']} answers ({source}). Training moved it by {record['adapter_effect']:.2g}."
    )
    return record | {"probes": source} | ({"base": "dequantised"} if weights.four_bit else {})


def _checked_merge(weights: ModelRef, base: ModelFiles | None, probes: list[Row], folder: Path) -> dict[str, Any]:
    start, adapted = _logps(probes, weights.base, weights)
    _merge(weights, folder)
    if base:
        keep_base_config(base, folder)
    try:
        (merged,) = _logps(probes, replace(weights, trained=folder, four_bit=None, options={}))
    except (RuntimeError, MemoryError, UserError) as error:
        raise UncheckedMerge(f"The merge could not be read back: {str(error) or 'out of memory'}") from None
    shifts, effect = np.abs(merged - adapted), float(np.abs(adapted - start).mean())
    if not shifts.mean() <= DTYPES[weights.dtype] * effect + _FLOAT32_NOISE * np.abs(adapted).mean():  # also for NaN
        way_out = (
            "Leave" if weights.dtype == "float32" else "Use `--dtype float32`, which needs twice the memory, or leave"
        )
        raise _Differs(
            f"A merge in {weights.dtype} differs from its adapter: it moves an answer's log-prob by "
            f"{shifts.mean():.2g} on average, where training moved it by {effect:.2g}.\n"
            f"Nothing was written. {way_out} `--merge` out to export the adapter."
        )
    figures = {"mean_shift": float(shifts.mean()), "max_shift": float(shifts.max()), "adapter_effect": effect}
    return {"dtype": weights.dtype, "answers": int(shifts.size), **figures}


def _logps(probes: list[Row], *models: ModelRef) -> list[Any]:
    def score(loader: Loader, device: str) -> list[Any]:
        return [answer_logps(loader.load(replace(weights, device=device))[0], probes) for weights in models]

    return _where_it_fits(score)


def _where_it_fits(work: Callable[[Loader, str], Any]) -> Any:
    """A GPU that trained the 4-bit model may not hold the whole one."""
    for device in dict.fromkeys([default_device(), "cpu"]):
        loader = Loader()
        try:
            return work(loader, device)
        except RuntimeError as error:  # CUDA, cuBLAS and transformers each report a full GPU in their own way
            if device == "cpu":
                raise
            notice(f"This failed on {device}, and goes on more slowly on the CPU: {str(error)[:100]}")
        finally:
            loader.release()


def _merge(weights: ModelRef, folder: Path) -> None:
    from factual_dpo.models.loading import attach_adapter, load_base, placement

    files, options = weights.files, weights.options
    model = load_base(files, **options | placement(weights.dtype, "cpu"))
    if weights.four_bit:  # the adapter learnt on these values, and also makes up for some of their error

        def dequantise(_: Loader, device: str) -> None:
            from bitsandbytes.functional import dequantize_4bit

            quantised = load_base(files, **options | placement(weights.dtype, device, weights.four_bit))
            for name, weight in quantised.named_parameters():
                if hasattr(weight, "quant_state"):
                    model.get_parameter(name).data.copy_(dequantize_4bit(weight.data, weight.quant_state))

        _where_it_fits(dequantise)
    model = attach_adapter(model, weights.trained or folder)
    if model.active_peft_config.is_prompt_learning or model.active_peft_config.is_adaption_prompt:
        raise UserError("This adapter adds tokens and changes no weight, so it cannot be merged. Leave `--merge` out.")
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    inputs, head = (getattr(end, "base_layer", end) for end in ends)
    if inputs.weight is head.weight and any(hasattr(end, "base_layer") for end in ends):
        # The two share a matrix, and a change merged into one must not reach the other.
        head.weight = type(head.weight)(head.weight.clone())
    try:
        model = model.merge_and_unload(safe_merge=True)
    except (ValueError, NotImplementedError) as error:
        raise UserError(f"This adapter cannot be merged: {error}. Leave `--merge` out.") from None
    if model.get_input_embeddings().weight.data_ptr() != model.get_output_embeddings().weight.data_ptr():
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    model.save_pretrained(folder)
    weights.tokenizer().save_pretrained(folder)  # reading it back needs one


def _has_room_for_float32(half_precision_merge: Path) -> bool:
    import psutil

    size = sum(file.stat().st_size for file in half_precision_merge.glob("*.safetensors"))
    return 2.5 * size < psutil.virtual_memory().available


def _probes(weights: ModelRef, recipe: Recipe | None) -> tuple[list[Row], str]:
    """A few of the run's own pairs; a run that was copied to another machine may have left its data behind."""
    from datasets import Dataset

    rows, source = Dataset.from_list([_FIXED_PROBE]), "a fixed pair"
    keys, cache_dir = TokenKeys(max_length=None, chat_template_kwargs=None), None
    if recipe:
        with suppress(UserError, OSError):
            splits = Inputs(recipe).splits
            split = "validation" if "validation" in splits else "train"
            rows = splits[split].select(range(min(_PROBE_PAIRS, len(splits[split]))))
            keys, source = recipe.tokens, f"{split} pairs"
        cache_dir = recipe.operation.cache_dir
    return pair_items(rows, weights.tokenizer(), keys, cache_dir, any_labels=True)[:_PROBE_PAIRS], source
