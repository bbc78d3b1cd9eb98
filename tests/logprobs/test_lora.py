import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model

from factual_dpo.logprobs.lora import fuse_lora_updates
from tests.training.trainers import assert_same


def adapted(**options):
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(12, 20), torch.nn.Tanh(), torch.nn.Linear(20, 6, bias=False))
    config = LoraConfig(r=4, lora_alpha=10, target_modules=["0", "2"], init_lora_weights=False, **options)
    return get_peft_model(layers, config)


def output_and_gradients(model):
    torch.manual_seed(1)  # the same inputs, and the same dropout masks
    output = model(torch.randn(2, 5, 12))
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return [output, *(torch.autograd.grad(output.square().sum(), trainable) if output.requires_grad else ())]


def second_adapter(model):
    model.add_adapter("second", model.peft_config["default"])
    model.base_model.set_adapter(["default", "second"])


@pytest.mark.parametrize(
    ("options", "change"),
    [
        ({}, None),
        ({"use_rslora": True, "bias": "all", "lora_dropout": 0.3}, None),
        ({"use_dora": True}, None),
        ({"lora_bias": True}, None),
        ({}, second_adapter),
        ({}, lambda model: model.merge_adapter()),
        ({}, lambda model: model.base_model.disable_adapter_layers()),
    ],
)
@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
def test_outputs_and_gradients_equal_pefts(options, change):
    plain, fused = adapted(**options), adapted(**options)
    fuse_lora_updates(fused)
    for model in (plain, fused) if change else ():
        torch.manual_seed(2)
        change(model)
    expected = output_and_gradients(plain)
    for model in (fused, copy.deepcopy(fused)):
        for found, wanted in zip(output_and_gradients(model), expected, strict=True):
            assert_same(found, wanted, 1e-6)


def test_an_ordinary_update_needs_no_pass_of_its_own():
    model = adapted()
    fuse_lora_updates(model)
    with torch.profiler.profile() as profile:
        model(torch.randn(5, 12))
    operations = {event.name for event in profile.events()}
    assert "aten::addmm_" in operations
    assert not operations & {"aten::mul", "aten::add"}
