"""The large recipes at full size, forward and backward, on tensors that have shapes and no values."""

import numpy as np
import pytest
import torch
from peft import get_peft_model
from peft.helpers import disable_input_dtype_casting
from tracing import ELEMENTWISE, ROWS, rows_of, trace_decoding_step, trace_pack
from transformers import AutoConfig

from factual_dpo.bundled import bundled
from factual_dpo.logprobs import attention, kernels
from factual_dpo.logprobs.forward import enable_tree, run_pack
from factual_dpo.logprobs.fusion import fuse_layers
from factual_dpo.logprobs.head import LOGP
from factual_dpo.logprobs.packer import Packer
from factual_dpo.models.ref import ModelRef
from factual_dpo.recipes.reading import peft_config_of, read_recipe
from factual_dpo.training.machine import GIB
from factual_dpo.training.memory import recipe_workload
from factual_dpo.training.steps import Step
from tests.training.test_memory import PUBLISHED_PARAMETERS, config_of


@pytest.mark.slow
def test_fusion_cuts_a_packs_elementwise_traffic_and_halves_a_decoding_step():
    recipe, config = read_recipe(bundled("recipes/qwen3-8b/fdpo.yaml"), {}), config_of("qwen3-8b")
    assert trace_pack(recipe, config, rows_of(*ROWS["pairs"]), checkpointing=False).moved[ELEMENTWISE] < 200e9
    plain, fused = (trace_decoding_step(recipe.with_keys(load_in_4bit=False), config, fused=it) for it in (False, True))
    assert fused.operations.total() <= plain.operations.total() / 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes", "rows", "checkpointing"),
    [
        *((name, {}, "pairs", checkpointing) for name in PUBLISHED_PARAMETERS for checkpointing in (False, True)),
        ("qwen3-8b", {}, "groups", False),
        ("qwen3-8b", {"torch_compile": False}, "pairs", False),
        ("qwen3-8b", {"load_in_4bit": False, "bf16": False}, "pairs", False),  # PEFT copies inputs to float32
        ("llama3-8b", {"load_in_4bit": False, "dtype": "float32"}, "pairs", False),  # autocast copies each weight
    ],
    ids=str,
)
def test_the_estimate_is_near_the_traced_peak(name, changes, rows, checkpointing):
    recipe, config = read_recipe(bundled(f"recipes/{name}/fdpo.yaml"), changes), config_of(name)
    table = rows_of(*ROWS[rows])
    estimate = recipe_workload(recipe, config, table).total_bytes(checkpointing=checkpointing)
    peak = trace_pack(recipe, config, table, checkpointing=checkpointing, fused="torch_compile" not in changes).peak
    print(f"{name} {changes} {rows} {checkpointing=}: traced {peak / GIB:.1f} GiB, estimated {estimate / GIB:.1f}")
    assert estimate == pytest.approx(peak, rel=0.15)


@pytest.mark.slow
def test_the_estimate_counts_a_prompts_keys_for_each_answer():
    """Where every head has keys of its own, they are a large part of all memory."""
    recipe, config = read_recipe(bundled("recipes/llama3-8b/fdpo.yaml"), {}), config_of("llama3-8b")
    config.num_key_value_heads, table = config.num_attention_heads, rows_of(*ROWS["groups"])
    peak = trace_pack(recipe, config, table, checkpointing=False).peak
    as_pairs, as_groups = (recipe_workload(recipe, config, it).total_bytes(checkpointing=False) for it in (None, table))
    print(f"traced {peak / GIB:.1f} GiB, estimated {as_groups / GIB:.1f}, and as pairs {as_pairs / GIB:.1f}")
    assert as_groups == pytest.approx(peak, rel=0.15) and as_pairs < 0.85 * peak


FOUR_LAYERS = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 4, "head_dim": 128}
FOUR_LAYERS |= {"num_attention_heads": 32, "num_key_value_heads": 8}


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("in_4bit", [False, True])
def test_the_estimate_for_the_gpus_four_layers_is_near_their_trace(checkpointing, in_4bit):
    recipe = read_recipe(bundled("recipes/qwen3-8b/fdpo.yaml"), {"load_in_4bit": in_4bit})
    config, table = AutoConfig.for_model("qwen3", vocab_size=384, **FOUR_LAYERS), rows_of(*ROWS["pairs"])
    estimate = recipe_workload(recipe, config, table).total_bytes(checkpointing=checkpointing)
    assert estimate == pytest.approx(trace_pack(recipe, config, table, checkpointing=checkpointing).peak, rel=0.15)


@pytest.mark.slow
def test_the_estimate_counts_the_heads_that_an_older_torch_repeats(monkeypatch):
    recipe, config = read_recipe(bundled("recipes/qwen3-8b/fdpo.yaml"), {}), config_of("qwen3-8b")
    monkeypatch.setattr(attention, "_takes_grouped_heads", lambda _: False)
    estimate = recipe_workload(recipe, config, table := rows_of(*ROWS["groups"])).total_bytes(checkpointing=False)
    assert estimate == pytest.approx(trace_pack(recipe, config, table, checkpointing=False).peak, rel=0.15)


@pytest.mark.gpu
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("in_4bit", [False, True])
def test_the_estimate_is_near_the_real_peak(tmp_path, tiny_model, checkpointing, in_4bit):
    """Four of Qwen3-8B's layers, with a small vocabulary, so that any card holds them."""
    folder = tiny_model("qwen3", **FOUR_LAYERS, initializer_range=0.02)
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
    fuse_layers(model, kernels.compiled())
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
