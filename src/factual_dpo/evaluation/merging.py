"""Merge an adapter into unquantised weights, and measure how far that moved the log-probs."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from factual_dpo.console import notice, say
from factual_dpo.errors import UserError
from factual_dpo.evaluation.held_out import pair_items
from factual_dpo.evaluation.journal import Row
from factual_dpo.evaluation.pair_scores import answer_logps
from factual_dpo.evaluation.weights import Loader, Weights
from factual_dpo.recipes.inputs import Inputs
from factual_dpo.recipes.recipe import Recipe

_PROBE_PAIRS = 8
_NOTABLE_SHARE = 0.1  # of the adapter's own effect
_FIXED_PROBE = {"prompt": "What is the capital of France?", "chosen": " It is Paris.", "rejected": " It is Rome."}


def write_merge(weights: Weights, recipe: Recipe, folder: Path, dtype: str) -> dict[str, Any]:
    """The shifts are in nats an answer, between the model as it was trained and the merge as it is read back."""
    probes, source = _probes(weights, recipe)
    loader = Loader()
    base = answer_logps(loader.load(weights.base)[0], probes)
    adapted = answer_logps(loader.load(weights)[0], probes)
    loader.release()
    _merge(weights, folder, dtype)
    merged = answer_logps(loader.load(replace(weights, trained=folder, dtype=dtype, four_bit=None))[0], probes)
    loader.release()

    shifts, effect = np.abs(merged - adapted), float(np.abs(adapted - base).mean())
    if not np.isfinite(shifts).all():
        raise UserError(f"The merge in {dtype} gives log-probs that are not finite. Try `--dtype float32`.")
    say(
        f"Merging moved an answer's log-prob by {shifts.mean():.2g} on average and {shifts.max():.2g} at most, on "
        f"{shifts.size} answers ({source}). Training moved it by {effect:.2g}."
    )
    if shifts.mean() > _NOTABLE_SHARE * effect:
        cause = "It trained on a 4-bit base" if weights.four_bit else "Rounding matters; try `--dtype float32`"
        notice(f"warning: the merge is not quite the model that was measured. {cause}. Run `eval` on the merge.")
    return {
        "dtype": dtype,
        "probes": source,
        "answers": int(shifts.size),
        "mean_shift": float(shifts.mean()),
        "max_shift": float(shifts.max()),
        "adapter_effect": effect,
    }


def _merge(weights: Weights, folder: Path, dtype: str) -> None:
    """On the CPU: a GPU that held the 4-bit model may not hold the whole one."""
    from factual_dpo.models.loading import load_causal_lm

    model, _ = load_causal_lm(
        str(weights.trained),
        dtype=dtype,
        device="cpu",
        revision=weights.revision,
        trust_remote_code=weights.trust_remote_code,
    )
    if getattr(model.config, "quantization_config", None):
        raise UserError(f"`{weights.start}` is stored quantised, so a merge would lose quality. Leave `--merge` out.")
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    if ends[0].weight is ends[1].weight and any(hasattr(end, "base_layer") for end in ends):
        # The two share a matrix, and a change merged into one must not reach the other.
        head = getattr(ends[1], "base_layer", ends[1])
        head.weight = type(head.weight)(head.weight.clone())
        model.config.tie_word_embeddings = False
    model.merge_and_unload(safe_merge=True).save_pretrained(folder)
    weights.tokenizer().save_pretrained(folder)


def _probes(weights: Weights, recipe: Recipe) -> tuple[list[Row], str]:
    """A few of the run's own pairs; a run that was copied to another machine may have left its data behind."""
    from datasets import Dataset

    try:
        splits = Inputs(recipe).splits
        split = "validation" if "validation" in splits else "train"
        rows, source = splits[split].select(range(min(_PROBE_PAIRS, len(splits[split])))), f"{split} pairs"
    except (UserError, OSError):
        rows, source = Dataset.from_list([_FIXED_PROBE]), "a fixed pair, since the run's data is not at hand"
    tokenizer, cache_dir = weights.tokenizer(), recipe.operation.cache_dir
    return pair_items(rows, tokenizer, recipe.tokens, cache_dir, _PROBE_PAIRS, any_labels=True), source
