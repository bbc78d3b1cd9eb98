"""The machine that a run is on: whether it can train the recipe, its memory, and its name."""

import resource
import sys
from importlib.util import find_spec

import psutil
import torch

from factual_dpo.errors import UserError
from factual_dpo.logprobs.cpu_linear import processor_name
from factual_dpo.recipes.recipe import Recipe

GIB = 2**30


def check_machine(recipe: Recipe) -> None:
    model = recipe.model
    asks_for_gpu = [key for key in ("load_in_4bit", "bf16", "fp16", "tf32") if getattr(model, key)]
    if model.bf16 is None and not asks_for_gpu:
        asks_for_gpu = ["bf16"]  # TRL's default
    if asks_for_gpu and not model.use_cpu and not torch.accelerator.is_available():
        raise UserError(
            f"This recipe is for a GPU (`{'`, `'.join(asks_for_gpu)}`), and torch finds none on this machine. "
            "To run it on the CPU anyway, add `--use_cpu true --bf16 false`; recipes/smollm2-135m runs anywhere."
        )
    needed = {"bitsandbytes": model.load_in_4bit, "wandb": "wandb" in recipe.operation.report_to}
    for package, is_needed in needed.items():
        if is_needed and find_spec(package) is None:
            raise UserError(f"This recipe needs {package}, which is not installed. Run: pip install {package}")


def device_capacity(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total


def peak_memory_gb(device: torch.device) -> float:
    """Of this process, in GiB: what torch allocated on a GPU, resident memory on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / GIB
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / GIB


def hardware_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{processor_name()}, {torch.get_num_threads()} threads" if device.type == "cpu" else device.type
