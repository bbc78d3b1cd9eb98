"""A vLLM server that is to answer for a sweep's runs. All is checked before any training is paid for."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from factual_dpo.errors import UserError
from factual_dpo.evaluation.generation import refuse_other_weights
from factual_dpo.evaluation.suite import Suite
from factual_dpo.models.gpus import is_here, leave_gpus_to, own_gpus
from factual_dpo.models.settings import ChatSettings
from factual_dpo.models.vllm import VllmServer
from factual_dpo.recipes.reading import peft_config_of
from factual_dpo.sweep.planned_runs import PlannedRun


def check_server(suite: Suite, todo: Sequence[PlannedRun], folder: Path, *, slurm: bool) -> None:
    """It must serve each run's base, and load an empty adapter of that run's shape from the sweep's `folder`."""
    if not (todo and suite.generation and (url := suite.generation.vllm_url)):
        return
    if slurm and is_here(url):
        raise UserError(f"To a Slurm job, {url} is its own node. Put the name of the server's host in `vllm_url`.")
    for entry in {(it.recipe.model.ref(), repr(it.recipe.adapter)): it for it in todo}.values():
        weights = entry.recipe.model.ref()
        refuse_other_weights(weights)
        if not (entry.recipe.adapter.use_peft or weights.files.adapter):
            raise UserError(f"{entry.run.name} trains all weights, and a server loads only adapters. Unset `vllm_url`.")
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".adapter-", dir=folder) as scratch:
            Path(scratch).chmod(folder.stat().st_mode)  # the server may be another user
            if not weights.files.adapter:
                weights = replace(weights, trained=_empty_adapter(entry, Path(scratch)))
            VllmServer(url, weights, ChatSettings()).check()


def leave_its_gpus(suite: Suite) -> None:
    """For a sweep that trains on this machine."""
    url = suite.generation.vllm_url if suite.generation else None
    if leave_gpus_to(url) and not own_gpus():
        raise UserError(
            f"The server at {url} leaves no GPU to train on. Start it on some of them, with CUDA_VISIBLE_DEVICES."
        )


def _empty_adapter(entry: PlannedRun, folder: Path) -> Path:
    """Its first layer is enough for the server to refuse a rank or a module."""
    import torch
    from peft import get_peft_model, get_peft_model_state_dict
    from safetensors.torch import save_file

    from factual_dpo.models.loading import weightless

    model = get_peft_model(
        weightless(entry.recipe.model.ref().files), peft_config_of(entry.recipe), low_cpu_mem_usage=True
    )
    weights = get_peft_model_state_dict(model, save_embedding_layers=False).items()
    first = {name: torch.zeros(it.shape) for name, it in weights if ".layers.0." in name or ".layers." not in name}
    save_file(first, file := folder / "adapter_model.safetensors")
    model.active_peft_config.save_pretrained(folder)
    file.chmod((folder / "adapter_config.json").stat().st_mode)
    return folder
