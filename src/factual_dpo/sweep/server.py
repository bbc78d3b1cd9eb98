"""A vLLM server that is to answer for a sweep's runs. All is checked before any training is paid for."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import urlsplit

from factual_dpo.console import notice
from factual_dpo.errors import UserError
from factual_dpo.evaluation.generation import refuse_other_weights
from factual_dpo.evaluation.suite import Suite
from factual_dpo.models.settings import ChatSettings
from factual_dpo.models.vllm import VllmServer
from factual_dpo.recipes.reading import peft_config_of
from factual_dpo.sweep import devices
from factual_dpo.sweep.planned_runs import PlannedRun

_LEAST_FREE = 0.5  # of a card; vLLM takes nine tenths
# In a process of its own, since asking takes memory on each card for as long as the process lives.
_FREE_SHARES = """
import torch
for index in range(torch.cuda.device_count()):
    try:
        free, total = torch.cuda.mem_get_info(index)
    except RuntimeError:  # too full even for that
        free, total = 0, 1
    print(free / total)
"""


def check_server(suite: Suite, todo: Sequence[PlannedRun], folder: Path, *, slurm: bool) -> None:
    """It must serve each run's base, and load an empty adapter of that run's shape from the sweep's `folder`."""
    if not (todo and suite.generation and (url := suite.generation.vllm_url)):
        return
    if slurm and _is_here(url):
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
    """Hide the cards that a server on this machine has filled, from this process and from all that it starts."""
    url = suite.generation and suite.generation.vllm_url
    if not (url and _is_here(url) and (gpus := devices.visible_gpus())):
        return
    taken = [gpu for gpu, free in zip(gpus, _free_shares(), strict=True) if free < _LEAST_FREE]
    if taken == gpus:
        raise UserError(
            f"The server at {url} leaves no GPU to train on. Start it on some of them, with CUDA_VISIBLE_DEVICES."
        )
    if taken:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpu for gpu in gpus if gpu not in taken)
        notice(f"GPU {','.join(taken)} is left to the server at {url}.")


def _free_shares() -> list[float]:
    printed = subprocess.run([sys.executable, "-c", _FREE_SHARES], check=True, stdout=subprocess.PIPE).stdout
    return list(map(float, printed.split()))


def _is_here(url: str) -> bool:
    host = str(urlsplit(url).hostname)
    try:
        return (address := ip_address(host)).is_loopback or address.is_unspecified
    except ValueError:
        return host == "localhost"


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
