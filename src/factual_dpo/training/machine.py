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
    switches = {"bf16": not model.fp16 if model.bf16 is None else model.bf16, "fp16": model.fp16, "tf32": model.tf32}
    asks_for_gpu = [key for key, is_on in ({"load_in_4bit": model.load_in_4bit} | switches).items() if is_on]
    if asks_for_gpu and not model.use_cpu and not torch.accelerator.is_available():
        flags = "".join(f" --{key} false" for key, is_on in switches.items() if is_on or key == "bf16")
        raise UserError(
            f"This recipe is for a GPU (`{'`, `'.join(asks_for_gpu)}`), and torch finds none on this machine. "
            f"To run it on the CPU anyway, add `--use_cpu true{flags}`; `factual-dpo demo` runs anywhere."
        )
    if not model.use_cpu and (switches["bf16"] or model.dtype == "bfloat16"):
        dtype = "float16" if model.dtype != "float32" else "float32"
        refuse_emulated_bf16(f"Add `--bf16 false --fp16 true --dtype {dtype}{' --tf32 false' * bool(model.tf32)}`.")
    needed = {"bitsandbytes": model.load_in_4bit, "wandb": "wandb" in recipe.operation.report_to}
    for package, is_needed in needed.items():
        if is_needed and find_spec(package) is None:
            raise UserError(f"This recipe needs {package}, which is not installed. Run: pip install {package}")


def emulates_bf16() -> bool:
    """torch and transformers count emulation as support, and a T4 or V100 would then crawl."""
    return torch.cuda.is_available() and not torch.cuda.is_bf16_supported(including_emulation=False)


def refuse_emulated_bf16(way_out: str) -> None:
    if emulates_bf16():
        raise UserError(f"This GPU has no bf16, and would emulate it at a fraction of its speed. {way_out}")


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
