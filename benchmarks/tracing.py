"""A large recipe at full size, on tensors that have shapes and no values: its operations, bytes moved and peak memory.

    python benchmarks/tracing.py qwen3-8b

It needs no GPU. A compiled graph counts as one kernel, which reads its inputs and writes its outputs once.
"""

import argparse
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import tables
import torch
from architectures import SHAPES, config_of, quantise
from datasets import Dataset
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from peft import get_peft_model
from peft.helpers import disable_input_dtype_casting
from torch._dynamo.backends.common import aot_autograd
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM

from factual_dpo.bundled import bundled
from factual_dpo.console import print_table
from factual_dpo.data.tokens import Kind
from factual_dpo.logprobs import attention, forward, kernels
from factual_dpo.logprobs.fusion import fuse_layers
from factual_dpo.logprobs.head import LOGP
from factual_dpo.logprobs.lora import narrow_adapters
from factual_dpo.logprobs.packer import Packer
from factual_dpo.models.decoders import Bundle, TreeDecoder
from factual_dpo.recipes.reading import peft_config_of, read_recipe
from factual_dpo.recipes.recipe import Recipe
from factual_dpo.storage import write_json
from factual_dpo.training.machine import GIB
from factual_dpo.training.memory import recipe_workload
from factual_dpo.training.steps import GroupTable, Step

LARGE_RECIPES = [name for name in SHAPES if bundled("recipes").joinpath(name).is_dir()]
META = torch.device("meta")
ROWS = {"pairs": (4, 512, 2, 256), "groups": (2, 1792, 8, 32)}  # each fills one pack of 4,096 tokens
ELEMENTWISE = "elementwise"
_KINDS = {"matrix products": ("mm", "gemm", "dequantize"), "attention": ("attn", "attention")}
_NO_KERNEL = ("empty", "_unsafe_view", "detach", "lift_fresh")
_SDPA = "scaled_dot_product_attention"


class Trace(TorchDispatchMode):
    """It also fails on a tensor left on the CPU, as a GPU would."""

    current: "Trace"

    def __init__(self, vocabulary: int, held: Iterable[torch.Tensor] = ()) -> None:
        super().__init__()
        self.operations, self.moved = Counter[str](), Counter[str]()
        self.now = self.peak = 0
        self._vocabulary, self._alive, self._is_in_kernel = vocabulary, weakref.WeakSet[Any](), False
        self._hold(held)
        Trace.current = self

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def as_one_kernel(self, graph: Callable[..., Any], inputs: Any) -> Any:
        self._is_in_kernel = True
        outputs = graph(*inputs)
        self._is_in_kernel = False
        given = {it.untyped_storage() for it in _tensors(inputs)}
        self._count(ELEMENTWISE, inputs, [it for it in _tensors(outputs) if it.untyped_storage() not in given])
        return outputs

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs, name = _tensors((args, kwargs)), operation.__name__
        assert len({it.device for it in inputs if it.dim()}) <= 1, f"{operation} mixes devices"
        result = operation(*args, **kwargs or {})
        if self._is_in_kernel or operation.is_view or any(part in name for part in _NO_KERNEL):
            self._hold(() if self._is_in_kernel else _tensors(result))
            return result
        kind = next((kind for kind, parts in _KINDS.items() if any(part in name for part in parts)), ELEMENTWISE)
        if kind == ELEMENTWISE and any(self._vocabulary in it.shape for it in (*inputs, *_tensors(result))):
            kind = "embeddings and the head's softmax"
        self._count(kind, inputs, result)
        return result

    def _count(self, kind: str, inputs: Any, outputs: Any) -> None:
        if tensors := [it for it in _tensors((inputs, outputs)) if it.is_meta]:
            self.operations[kind] += 1
            self.moved[kind] += sum(min(it.nbytes, it.untyped_storage().nbytes()) for it in tensors)
            self._hold(_tensors(outputs))

    def _hold(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            if tensor.is_meta and (storage := tensor.untyped_storage()) not in self._alive:
                self._alive.add(storage)
                self.now += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.now)

    def _free(self, size: int) -> None:
        self.now -= size


def _tensors(values: Any) -> list[torch.Tensor]:
    return [it for it in tree_leaves(values) if torch.is_tensor(it)]


@cache
def _compiled() -> kernels.Kernels:
    """Split into a forward and a backward graph as Inductor splits them."""

    def counted(graph: Any, _: Any) -> Any:
        return make_boxed_func(lambda *inputs: Trace.current.as_one_kernel(graph, inputs))

    return kernels.compiled(aot_autograd(fw_compiler=counted, partition_fn=min_cut_rematerialization_partition))


def rows_of(count: int, prompt: int, answers: int, answer: int) -> GroupTable:
    """Rows that share no token. An answer's last token is not computed."""
    rows = [
        {
            "prompt_ids": [row] * prompt,
            "answer_ids": [[100 + number] * (answer + 1) for number in range(answers)],
            "kinds": [[Kind.TEXT] * (answer + 1)] * answers,
            "h": [0.0] + [1.0] * (answers - 1),
            "preference": [float("nan")] * answers,
            "has_spans": [False] * answers,
        }
        for row in range(count)
    ]
    return GroupTable(Dataset.from_list(rows))


@contextmanager
def _as_on_a_gpu(*, bf16: bool, fused: bool) -> Iterator[None]:
    """The meta device has no autocast, so this stands in for what it does to a linear layer."""
    linear, autocast, is_on = torch.nn.functional.linear, torch.autocast, torch.is_autocast_enabled

    def halved(*given: Any) -> torch.Tensor:
        return linear(*(it if it is None else it.bfloat16() for it in given))

    stand_ins = [
        (attention, "choose_kernel", lambda *_: attention.attend_in_one_call),
        (torch, "autocast", lambda kind, **more: nullcontext() if kind == "meta" else autocast(kind, **more)),
        (torch, "is_autocast_enabled", lambda kind="meta": bf16 if kind == "meta" else is_on(kind)),
        (torch, "get_autocast_dtype", lambda *_: torch.bfloat16),
        *[(torch.nn.functional, "linear", halved)] * bf16,
        *[(forward, "fuse_lora_updates", lambda _: None)] * (not fused),
    ]
    with ExitStack() as stack:
        for stand_in in stand_ins:
            stack.enter_context(patch.object(*stand_in))
        yield


def _adapted(recipe: Recipe, config: Any) -> tuple[Any, list[torch.Tensor]]:
    with META:
        model = AutoModelForCausalLM.from_config(config, dtype=recipe.model.dtype)
        scales = quantise(model) if recipe.model.load_in_4bit else []
        model = get_peft_model(model, peft_config_of(recipe))
    forward.enable_tree(model)
    return model, scales


def trace_pack(recipe: Recipe, config: Any, table: GroupTable, *, checkpointing: bool, fused: bool = True) -> Trace:
    """Forward and backward, with gradients and Adam's state as they are from the second pack on."""
    with _as_on_a_gpu(bf16=bool(recipe.model.bf16), fused=fused):
        model, scales = _adapted(recipe, config)
        model.train()
        if checkpointing:
            model.activation_checkpointing_enable({"use_reentrant": False})
        if fused:
            fuse_layers(model, _compiled())
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        assert {parameter.dtype for parameter in trained} == {torch.float32}
        for parameter in trained:
            parameter.grad = torch.empty_like(parameter)
        moments, reached = [torch.empty_like(parameter) for parameter in trained * 2], []
        trained[0].register_hook(lambda _: reached.append(True))

        packer = Packer(True, recipe.operation.max_tokens_per_pack, torch.device("cpu"))
        (placed,) = Step(table, np.arange(len(table)), packer, recipe.loss).packs
        pack = placed.pack.to(META)
        assert pack.computed_tokens == recipe.operation.max_tokens_per_pack
        held = [*model.parameters(), *scales, *moments, *(parameter.grad for parameter in trained)]
        trace = Trace(config.get_text_config().vocab_size, held)
        with trace, disable_input_dtype_casting(model) if recipe.model.bf16 else nullcontext():
            forward.run_pack(model, pack)[:, LOGP].sum().backward()
    assert reached
    return trace


@torch.no_grad()
def trace_decoding_step(recipe: Recipe, config: Any, *, fused: bool = True) -> Trace:
    with _as_on_a_gpu(bf16=False, fused=fused):
        model = _adapted(recipe, config)[0].eval()
        if fused:
            narrow_adapters(model)
            fuse_layers(model, kernels.native())
        decoder = TreeDecoder(model, [Bundle([row] * 64, 4) for row in range(8)], 8)
        decoder.read()
        # CUDA has one kernel for each of these, which the meta device takes apart.
        whole = {name: getattr(*name) for name in ((torch.nn.functional, "rms_norm"), (attention, _SDPA))}
        with ExitStack() as stack, Trace(config.get_text_config().vocab_size) as trace:
            for name, function in whole.items():
                stack.enter_context(patch.object(*name, _in_one_kernel(trace, function)))
            decoder.go_on(list(range(32)), [5] * 32)
    return trace


def _in_one_kernel(trace: Trace, function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *inputs, **options: trace.as_one_kernel(lambda *given: function(*given, **options), inputs)


def _shipped(name: str) -> tuple[Recipe, Any]:
    return read_recipe(bundled(f"recipes/{name}/fdpo.yaml"), {}), config_of(name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=LARGE_RECIPES)
    parser.add_argument("--rows", choices=ROWS, default="pairs")
    parser.add_argument("--checkpointing", action="store_true")
    parser.add_argument("--output", type=Path, help="also write the figures, and each large recipe's estimate")
    options = parser.parse_args()
    recipe, config = _shipped(options.model)
    table, record = rows_of(*ROWS[options.rows]), {"model": options.model}
    for name, fused in (("unfused", False), ("fused", True)):
        trace = trace_pack(recipe, config, table, checkpointing=options.checkpointing, fused=fused)
        step = trace_decoding_step(recipe.with_keys(load_in_4bit=False), config, fused=fused)
        record[name] = {"operations": trace.operations, "bytes": trace.moved, "peak_gib": trace.peak / GIB}
        record[name]["decoding_operations"] = step.operations.total()
        rows = [[kind, f"{count:,}", f"{trace.moved[kind] / 1e9:.0f}"] for kind, count in trace.operations.items()]
        print_table(f"A pack, {name}", ["work", "operations", "GB"], rows)
    print(tables.trace(record))
    if options.output:
        workloads = {name: recipe_workload(*_shipped(name)) for name in LARGE_RECIPES}
        record["estimates_gib"] = {
            name: [own.total_bytes(checkpointing=it) / GIB for it in (False, True)] for name, own in workloads.items()
        }
        write_json(options.output, record)


if __name__ == "__main__":
    main()
