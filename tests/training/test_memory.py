import pytest
import torch
from architectures import config_of
from peft import get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from factual_dpo.bundled import bundled
from factual_dpo.logprobs.forward import enable_tree, run_pack
from factual_dpo.logprobs.pack import Pack
from factual_dpo.logprobs.tree import ScoredSequence
from factual_dpo.recipes.reading import read_recipe
from factual_dpo.training.memory import PackShape, Workload, describe_memory, recipe_workload
from tests.training.trainers import lora

PUBLISHED_PARAMETERS = {"qwen2.5-14b": 14_770_033_664, "qwen3-8b": 8_190_735_360, "llama3-8b": 8_030_261_248}
PUBLISHED_PARAMETERS |= {"mistral-7b": 7_248_023_552, "gemma3-12b": 12_187_325_040, "qwen3-30b-a3b": 30_532_122_624}


@pytest.mark.parametrize("name", PUBLISHED_PARAMETERS)
def test_the_weights_are_counted_from_the_config(name):
    recipe = read_recipe(bundled(f"recipes/{name}/fdpo.yaml"), {"load_in_4bit": False})
    assert recipe_workload(recipe, config_of(name)).frozen_bytes == 2 * PUBLISHED_PARAMETERS[name]


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, the answer is for that GPU")
def test_it_says_what_to_change_where_a_recipe_will_not_fit():
    lines = describe_memory(
        read_recipe(bundled("recipes/qwen2.5-14b/fdpo.yaml"), {"load_in_4bit": False}), config_of("qwen2.5-14b")
    ).splitlines()
    assert "24 GB: will not fit. Lower `max_tokens_per_pack`" in lines[1]
    assert lines[1].endswith("Sharded, it fits on 4.")
    assert "48 GB: fits with activation checkpointing" in lines[2]


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gemma3_text", "olmo2"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_layers_estimate_is_near_what_autograd_keeps(model_type, dtype):
    from peft.helpers import disable_input_dtype_casting

    prompt = list(range(1, 60))
    pack = Pack([ScoredSequence(prompt + [token] * 30, 59) for token in (61, 62)], packed=True)

    def kept_bytes(layers):
        shape = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 8, "num_key_value_heads": 2}
        config = AutoConfig.for_model(model_type, vocab_size=64, head_dim=32, num_hidden_layers=layers, **shape)
        model = get_peft_model(AutoModelForCausalLM.from_config(config, dtype=dtype), lora(r=2))
        enable_tree(model)
        kept = {}

        def keep(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        autocast = torch.autocast("cpu", enabled=dtype == torch.bfloat16)
        with torch.autograd.graph.saved_tensors_hooks(keep, keep), autocast, disable_input_dtype_casting(model):
            totals = run_pack(model, pack)
        assert totals.requires_grad
        weights = {parameter.data_ptr() for parameter in model.parameters()}
        return config, sum(size for pointer, size in kept.items() if pointer not in weights)

    (config, two), (_, three) = kept_bytes(2), kept_bytes(3)
    workload = Workload(config, 0, 0, PackShape(pack.computed_tokens), dtype.itemsize, device_type="cpu")
    assert workload.layer_bytes_per_token() * pack.computed_tokens == pytest.approx(three - two, rel=0.15)
