"""The large recipes at full size, forward and backward, on tensors that have shapes and no values."""

import weakref
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from datasets import Dataset
from peft import get_peft_model
from peft.helpers import disable_input_dtype_casting
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM

from factual_dpo.bundled import bundled
from factual_dpo.data.tokens import Kind
from factual_dpo.logprobs import attention
from factual_dpo.logprobs.forward import enable_tree, run_pack
from factual_dpo.logprobs.head import LOGP
from factual_dpo.logprobs.packer import Packer
from factual_dpo.models.ref import ModelRef
from factual_dpo.recipes.reading import peft_config_of, read_recipe
from factual_dpo.training.machine import GIB
from factual_dpo.training.memory import recipe_workload
from factual_dpo.training.steps import GroupTable, Step
from tests.training.test_memory import PUBLISHED_PARAMETERS, config_of

META = torch.device("meta")


class LiveBytes(TorchDispatchMode):
    """The peak of all storages that are alive. It also fails on a tensor left on the CPU, as a GPU would."""

    def __init__(self, held):
        super().__init__()
        self.now = self.peak = 0
        self._alive = weakref.WeakSet()
        self.count(held)

    def count(self, tensors):
        for tensor in tensors:
            if torch.is_tensor(tensor) and tensor.is_meta and (storage := tensor.untyped_storage()) not in self._alive:
                self._alive.add(storage)
                self.now += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.now)

    def _free(self, size):
        self.now -= size

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        devices = {it.device for it in tree_leaves((args, kwargs)) if torch.is_tensor(it) and it.dim()}
        assert len(devices) <= 1, f"{operation} mixes devices"
        result = operation(*args, **kwargs or {})
        self.count(tree_leaves(result))
        return result


def quantise(model):
    """bitsandbytes' own layers, whose operators have shape functions. Returns the scales, which are no parameters."""
    from bitsandbytes.functional import quantize_4bit
    from bitsandbytes.nn import Linear4bit, Params4bit

    scales = []
    for name, plain in list(model.model.named_modules()):
        if isinstance(plain, torch.nn.Linear):
            layer = Linear4bit(plain.in_features, plain.out_features, False, model.dtype, quant_type="nf4", device=META)
            packed, state = quantize_4bit(plain.weight.data, quant_type="nf4")
            layer.weight = Params4bit(packed, False, state, quant_type="nf4", bnb_quantized=True)
            layer.bias = plain.bias
            model.model.set_submodule(name, layer)
            scales.append(state.absmax)
    model.is_loaded_in_4bit = True
    return scales


def rows_of(count, prompt, answers, answer):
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


# Each fills one pack of 4,096 tokens.
ROWS = {"pairs": (4, 512, 2, 256), "groups": (2, 1792, 8, 32)}


def traced_peak(recipe, config, table, monkeypatch, *, checkpointing):
    monkeypatch.setattr(attention, "choose_kernel", lambda *_: attention.attend_in_one_call)
    # The meta device has no autocast, so this stands in for what it does to a linear layer.
    linear = torch.nn.functional.linear
    monkeypatch.setattr(torch, "autocast", lambda device_type, **_: nullcontext())
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: recipe.model.bf16)
    monkeypatch.setattr(torch, "get_autocast_dtype", lambda *_: torch.bfloat16)
    if recipe.model.bf16:
        halved = lambda *given: linear(*(it if it is None else it.bfloat16() for it in given))  # noqa: E731
        monkeypatch.setattr(torch.nn.functional, "linear", halved)

    with META:
        model = AutoModelForCausalLM.from_config(config, dtype=recipe.model.dtype)
        scales = quantise(model) if recipe.model.load_in_4bit else []
        model = get_peft_model(model, peft_config_of(recipe)).train()
    if checkpointing:
        model.activation_checkpointing_enable({"use_reentrant": False})
    enable_tree(model)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    assert {parameter.dtype for parameter in trained} == {torch.float32}
    for parameter in trained:  # as they are from the second pack on
        parameter.grad = torch.empty_like(parameter)
    moments = [torch.empty_like(parameter) for parameter in trained * 2]
    reached = []
    trained[0].register_hook(lambda _: reached.append(True))

    packer = Packer(True, recipe.operation.max_tokens_per_pack, torch.device("cpu"))
    (placed,) = Step(table, np.arange(len(table)), packer, recipe.loss).packs
    pack = placed.pack.to(META)
    assert pack.computed_tokens == recipe.operation.max_tokens_per_pack
    live = LiveBytes([*model.parameters(), *scales, *moments, *(parameter.grad for parameter in trained)])
    with live, disable_input_dtype_casting(model) if recipe.model.bf16 else nullcontext():
        run_pack(model, pack)[:, LOGP].sum().backward()
    assert reached
    return live.peak


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes", "rows", "checkpointing"),
    [
        *((name, {}, "pairs", checkpointing) for name in PUBLISHED_PARAMETERS for checkpointing in (False, True)),
        ("qwen3-8b", {}, "groups", False),
        ("qwen3-8b", {"load_in_4bit": False, "bf16": False}, "pairs", False),  # PEFT copies inputs to float32
        ("llama3-8b", {"load_in_4bit": False, "dtype": "float32"}, "pairs", False),  # autocast copies each weight
    ],
    ids=str,
)
def test_the_estimate_is_near_the_traced_peak(name, changes, rows, checkpointing, monkeypatch):
    recipe, config = read_recipe(bundled(f"recipes/{name}/fdpo.yaml"), changes), config_of(name)
    table = rows_of(*ROWS[rows])
    estimate = recipe_workload(recipe, config, table).total_bytes(checkpointing=checkpointing)
    peak = traced_peak(recipe, config, table, monkeypatch, checkpointing=checkpointing)
    print(f"{name} {changes} {rows} {checkpointing=}: traced {peak / GIB:.1f} GiB, estimated {estimate / GIB:.1f}")
    assert estimate == pytest.approx(peak, rel=0.15)


@pytest.mark.slow
def test_the_estimate_counts_a_prompts_keys_for_each_answer(monkeypatch):
    """Where every head has keys of its own, they are a large part of all memory."""
    recipe, config = read_recipe(bundled("recipes/llama3-8b/fdpo.yaml"), {}), config_of("llama3-8b")
    config.num_key_value_heads, table = config.num_attention_heads, rows_of(*ROWS["groups"])
    peak = traced_peak(recipe, config, table, monkeypatch, checkpointing=False)
    as_pairs, as_groups = (recipe_workload(recipe, config, it).total_bytes(checkpointing=False) for it in (None, table))
    print(f"traced {peak / GIB:.1f} GiB, estimated {as_groups / GIB:.1f}, and as pairs {as_pairs / GIB:.1f}")
    assert as_groups == pytest.approx(peak, rel=0.15) and as_pairs < 0.85 * peak


@pytest.mark.gpu
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("in_4bit", [False, True])
def test_the_estimate_is_near_the_real_peak(tmp_path, tiny_model, checkpointing, in_4bit):
    """Four of Qwen3-8B's layers, with a small vocabulary, so that any card holds them."""
    shape = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 4, "head_dim": 128}
    folder = tiny_model("qwen3", **shape, num_attention_heads=32, num_key_value_heads=8, initializer_range=0.02)
    recipe = read_recipe(bundled("recipes/qwen3-8b/fdpo.yaml"), {"load_in_4bit": in_4bit})
    torch.cuda.empty_cache()
    before = torch.cuda.memory_allocated()
    model = ModelRef(str(folder), dtype="bfloat16", four_bit=("nf4", False) if in_4bit else None).load()
    table = rows_of(*ROWS["pairs"])
    estimate = recipe_workload(recipe, model.config, table).total_bytes(checkpointing=checkpointing)
    model = get_peft_model(model, peft_config_of(recipe)).train()
    if checkpointing:
        model.activation_checkpointing_enable({"use_reentrant": False})
    enable_tree(model)
    optimizer = torch.optim.AdamW(parameter for parameter in model.parameters() if parameter.requires_grad)
    (placed,) = Step(table, np.arange(len(table)), Packer(True, 4096, model.device), recipe.loss).packs
    for _ in range(2):  # the second has gradients and Adam's state
        torch.cuda.reset_peak_memory_stats()
        with torch.autocast("cuda", torch.bfloat16), disable_input_dtype_casting(model):
            loss = run_pack(model, placed.pack.to(model.device))[:, LOGP].sum()
        loss.backward()
        optimizer.step()
    peak = torch.cuda.max_memory_allocated() - before
    print(f"{in_4bit=} {checkpointing=}: peak {peak / GIB:.2f} GiB, estimated {estimate / GIB:.2f}")
    assert estimate == pytest.approx(peak, rel=0.15)
