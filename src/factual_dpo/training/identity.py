"""What makes a run the run it is: the settings that change its result, and the content of its data and weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xxhash

from factual_dpo.data.token_cache import content_hash
from factual_dpo.data.tokens import TRAINING_COLUMNS
from factual_dpo.inference.fingerprints import file_stamp, model_fingerprint
from factual_dpo.training.inputs import DATA_KEYS, data_source, load_recipe_splits

# Where and how fast a run goes, and what it reports: these may change between one start and the next.
_OPERATIONAL = """
    output_dir overwrite_output_dir dry_run reference_only resume_from_checkpoint cache_dir run_name project report_to
    packing max_tokens_per_pack activation_checkpointing activation_checkpointing_kwargs gradient_checkpointing
    gradient_checkpointing_kwargs activation_offloading torch_empty_cache_steps checkpoint_minutes disable_tqdm
    log_level log_level_replica log_on_each_node per_device_eval_batch_size dataset_num_proc local_rank push_to_hub
    skip_memory_metrics precompute_ref_log_probs precompute_ref_batch_size pad_to_multiple_of padding_free debug
""".split()  # noqa: SIM905
_OPERATIONAL_PREFIXES = ("wandb_", "hub_", "trackio_", "logging_", "save_", "eval_", "dataloader_", "ddp_", "fsdp")
_CONTENT_NAMES = {"data": "the pairs' content", "model_files": "the model's files"}

_data_hashes: dict[str, str] = {}


def run_identity(recipe: Mapping[str, Any]) -> dict[str, Any]:
    settings = {
        key: value
        for key, value in recipe.items()
        if key not in _OPERATIONAL and not key.startswith(_OPERATIONAL_PREFIXES)
    }
    # Files count by what they hold, so that a folder can move.
    content = {"data": _data_hash(recipe), "model_files": None}
    del settings["dataset_name"]
    if (model := Path(recipe["model_name_or_path"])).is_dir():
        content["model_files"] = model_fingerprint(model)
        settings["model_name_or_path"] = "(a folder)"
    return {"settings": settings, "content": content}


def differences(stored: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """A key that only one of them has came or went with a release, and is no difference."""
    before, now = stored["settings"], current["settings"]
    lines = [f"{key}: was {before[key]}, now {now[key]}" for key in now if key in before and before[key] != now[key]]
    changed = [key for key in _CONTENT_NAMES if stored["content"][key] != current["content"][key]]
    return lines + [f"{_CONTENT_NAMES[key]} changed" for key in changed]


def _data_hash(recipe: Mapping[str, Any]) -> str:
    """Remembered, because a sweep asks once for each of its runs."""
    source = Path(data_source(recipe))
    files = sorted(source.rglob("*")) if source.is_dir() else [source]
    key = repr([[recipe[key] for key in DATA_KEYS], [file_stamp(file) for file in files if file.is_file()]])
    if key not in _data_hashes:
        hashes = {name: content_hash(split, TRAINING_COLUMNS) for name, split in load_recipe_splits(recipe).items()}
        _data_hashes[key] = xxhash.xxh3_128_hexdigest(repr(hashes).encode())
    return _data_hashes[key]
