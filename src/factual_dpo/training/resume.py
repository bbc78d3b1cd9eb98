"""A resume is exact or refused. Each checkpoint records its files and all that decides the steps after it."""

import json
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pyarrow as pa
import torch
import xxhash
from peft import PeftModel, load_peft_weights, set_peft_model_state_dict
from safetensors import safe_open
from transformers.trainer import TRAINER_STATE_NAME

from factual_dpo.console import notice
from factual_dpo.errors import UserError
from factual_dpo.recipes.reading import default_values
from factual_dpo.recipes.recipe import Recipe
from factual_dpo.runs.folders import RESUME_RECORD, checkpoints_in
from factual_dpo.runs.identity import Damaged, Identity, listed
from factual_dpo.runs.start import START_AFRESH
from factual_dpo.storage import file_hash, read_json
from factual_dpo.training.sharding import DDP_LAUNCH, FSDP_LAUNCH, has_4bit_weights, is_sharded, reshard, whole

_OPTIMIZER, _SHARDED_OPTIMIZER = "optimizer.pt", "optimizer.bin"
# They follow from the launcher or from other keys, or count through `pairs_per_step` and the model's fingerprint.
_COUNTED_OTHERWISE = {"per_device_train_batch_size", "gradient_accumulation_steps", "model_init_kwargs", "use_cpu"}
_COUNTED_OTHERWISE |= {"accelerator_config", "average_tokens_across_devices", "do_eval", "ignore_data_skip"}
_ADAPTER_KEYS = ("r", "lora_alpha", "alpha_pattern", "rank_pattern", "use_rslora", "use_dora")


def training_identity(args: Any, model: Any, tokenized: Any, content: Mapping[str, str]) -> Identity:
    """All that decides what the next step does to the weights, beside the checkpoint itself."""
    defaults = default_values()
    given = {key: value for key, value in args.to_dict().items() if key in defaults}
    deciding = Recipe.of(defaults | given).result_keys().keys() - _COUNTED_OTHERWISE
    if given["lr_scheduler_type"] in ("constant", "constant_with_warmup") and not 0 < args.warmup_steps < 1:
        deciding -= {"max_steps", "num_train_epochs"}  # the steps so far are those of a longer run too
    settings = {key: value for key, value in given.items() if key in deciding}
    for adapter in [model.active_peft_config] if hasattr(model, "active_peft_config") else []:
        settings |= {f"the adapter's {key}": getattr(adapter, key, None) for key in _ADAPTER_KEYS}
    dropouts = [module.p for module in model.modules() if isinstance(module, torch.nn.Dropout)]
    if dropout := max([*dropouts, getattr(model.config, "attention_dropout", 0) or 0]):
        # Its masks are drawn on each device, a pack at a time.
        settings |= {"dropout": dropout, "devices": args.world_size, "max_tokens_per_pack": args.max_tokens_per_pack}
    hashes = {"the training tokens and labels": _tokens_hash(tokenized), **content}
    return Identity(json.loads(json.dumps(settings, default=str)), dict(hashes))


def seal(checkpoint: Path, identity: Identity, trained_weights: str | None = None) -> None:
    files = {str(file.relative_to(checkpoint)): file_hash(file) for file in checkpoint.rglob("*") if file.is_file()}
    identity.write(checkpoint / RESUME_RECORD, trained_weights=trained_weights, files=files)


def last_whole_checkpoint(folder: Path) -> Path:
    faults: list[str] = []
    for checkpoint in reversed(checkpoints_in(folder)):
        try:
            check_whole(checkpoint)
        except Damaged as fault:
            faults.append(str(fault))
        else:
            for skipped in faults:
                notice(f"{skipped} The run goes on from {checkpoint.name}.")
            return checkpoint
    raise UserError(" ".join([*faults, f"{folder} holds no whole checkpoint to resume from. {START_AFRESH}"]))


def check_whole(checkpoint: Path) -> None:
    Identity.read(checkpoint / RESUME_RECORD)
    for name, written in sorted(read_json(checkpoint / RESUME_RECORD)["files"].items()):
        if (file := checkpoint / name).is_file():
            if file_hash(file) != written:
                raise Damaged(f"{file} is damaged.")
        # Whoever removes the optimizer's state means to keep the weights, so that is no case for going back.
        elif name not in (_OPTIMIZER, _SHARDED_OPTIMIZER):
            raise Damaged(f"{file} is missing.")


def check_continues(checkpoint: Path, identity: Identity, model: Any, *, sharded: bool) -> None:
    """Refuse a whole checkpoint from which this trainer would not take the steps that its own run would have."""
    if not any((checkpoint / name).exists() for name in (_OPTIMIZER, _SHARDED_OPTIMIZER)):
        raise UserError(
            f"{checkpoint} has no {_OPTIMIZER}: it was saved with `save_only_model`, or the file was removed. "
            f"Without the optimizer's state, the run cannot go on as it would have. {START_AFRESH}"
        )
    if (checkpoint / _SHARDED_OPTIMIZER).exists() != sharded:
        if sharded:
            need = f"was saved without FSDP2. Resume it in one process, or with {DDP_LAUNCH}."
        elif has_4bit_weights(model):
            need = "was saved under FSDP2, which damages 4-bit weights, so it cannot be continued."
        else:
            need = f"was saved under FSDP2. Resume it with {FSDP_LAUNCH}."
        raise UserError(f"{checkpoint} {need} {START_AFRESH}")
    if changes := Identity.read(checkpoint / RESUME_RECORD).diff(identity):
        raise UserError(f"{checkpoint} is of a different run:{listed(changes)}Undo that to resume. {START_AFRESH}")


def load_checkpoint(checkpoint: Path, model: Any, as_transformers_does: Callable[[], None]) -> None:
    """transformers only warns of weights that it could not match, and leaves them as they started."""
    if hasattr(model, "peft_config") and not isinstance(model, PeftModel) and not is_sharded(model):
        # It saves an adapter that its own `load_adapter` put on, but has no way to load that back.
        stored_adapter = load_peft_weights(str(checkpoint), device="cpu")
        adapter = {name.removeprefix("base_model.model."): weight for name, weight in stored_adapter.items()}
        set_peft_model_state_dict(model, adapter, model.active_adapters()[0])
    elif isinstance(model, PeftModel):
        # Left to itself, PEFT reads it onto GPU 0 in every rank, and each then keeps memory there.
        with patch.object(model, "load_adapter", partial(model.load_adapter, torch_device="cpu")):
            as_transformers_does()
    else:
        as_transformers_does()
    if not is_sharded(model):
        stored = {name for file in checkpoint.glob("model*.safetensors") for name in safe_open(file, "pt").keys()}  # noqa: SIM118
        if stored - model.state_dict().keys():  # saved in the Hub's layout, as experts are, which only this undoes
            model.load_state_dict(
                type(model).from_pretrained(checkpoint, config=model.config, dtype=model.dtype).state_dict()
            )
    record = checkpoint / RESUME_RECORD  # a hyperparameter search's checkpoints have none
    saved = read_json(record)["trained_weights"] if record.exists() else None
    if saved is not None and saved != trained_weights_hash(model):
        raise UserError(f"The weights in {checkpoint} did not load into this model as they were saved. {START_AFRESH}")


def trained_weights_hash(model: Any) -> str:
    """All ranks must call it, since each may hold only a part."""
    reshard(model)
    digest = xxhash.xxh3_128()
    for parameter in model.parameters():
        if parameter.requires_grad:
            digest.update(whole(parameter).reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def best_checkpoint_beside(checkpoint: Path) -> Path | None:
    """The best one so far. Its recorded path no longer holds once the folder has moved."""
    best = json.loads((checkpoint / TRAINER_STATE_NAME).read_bytes()).get("best_model_checkpoint")
    return checkpoint.parent / Path(best).name if best else None


def _tokens_hash(tokenized: Any) -> str:
    """Of the values alone: the same tokens can lie in other files and chunks."""

    def flattened(values: pa.Array) -> Iterator[bytes]:
        if pa.types.is_list(values.type) or pa.types.is_large_list(values.type):
            yield from flattened(values.value_lengths())
            yield from flattened(values.flatten())
        else:
            yield values.to_numpy(zero_copy_only=False).astype("float64").tobytes()

    digest = xxhash.xxh3_128()
    for batch in tokenized.with_format("arrow").iter(10_000):
        for name in sorted(batch.column_names):
            for piece in flattened(batch[name].combine_chunks()):
                digest.update(piece)
    return digest.hexdigest()
