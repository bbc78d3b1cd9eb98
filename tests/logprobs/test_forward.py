import copy

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from factual_dpo.logprobs import head
from factual_dpo.logprobs.families import reason_against_tree
from factual_dpo.logprobs.forward import enable_tree, run_pack
from factual_dpo.logprobs.pack import Pack
from factual_dpo.logprobs.packer import ScoredSequence, score_sequences

PROMPT = [5, 6, 7, 8, 9]
AWKWARD = [
    ScoredSequence([*PROMPT, 10], 5),  # a one-token answer, and a prefix of the next
    ScoredSequence([*PROMPT, 10, 11, 12], 5),
    ScoredSequence([*PROMPT, 10, 13], 5),  # a shared first token
    ScoredSequence([*PROMPT, 10, 13], 5),  # the same again, from another pair
    ScoredSequence([*PROMPT, 20, 21, 22, 23], 5),
    ScoredSequence([5, 6, 30, 31, 32], 3),  # a shared system prompt
    ScoredSequence([*PROMPT, 10, 11, 40, 41], 7),  # its prompt holds another's answer
    ScoredSequence([50, 0], 1),  # nothing shared, and the padding's token
]
ROPES = {
    "linear": {"factor": 2.0},
    "yarn": {"factor": 4.0, "original_max_position_embeddings": 8192},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16},
}


def one_at_a_time(model, sequences):
    """Each sequence's log-prob, entropy, mean logit and greedy count, from the model's own forward pass."""
    lines = []
    for tokens, start in sequences:
        tokens = torch.tensor(tokens, device=model.device)
        logits = model(input_ids=tokens[None]).logits[0, start - 1 : -1].float()
        distribution = torch.distributions.Categorical(logits=logits)
        greedy = (logits.argmax(-1) == tokens[start:]).float()
        per_token = distribution.log_prob(tokens[start:]), distribution.entropy(), logits.mean(-1), greedy
        lines.append(torch.stack(per_token).sum(1))
    return torch.stack(lines, dim=1)


def gradient(model, logps):
    weights = torch.linspace(-1, 2, len(logps), device=logps.device)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.cat([part.flatten() for part in torch.autograd.grad(logps @ weights, trainable)])


def relative_error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def load(folder, lora=True, **options):
    model = AutoModelForCausalLM.from_pretrained(folder, **{"dtype": torch.float32} | options)
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False)) if lora else model


def assert_pack_equals_separate_passes(model, packed=True, tolerance=1e-5):
    expected = one_at_a_time(model, AWKWARD)
    expected_gradient = gradient(model, expected[0])
    assert reason_against_tree(model, training=True, longest=64) is None
    enable_tree(model)
    scores = run_pack(model, Pack(AWKWARD, packed=packed).to(model.device))
    assert scores.dtype == torch.float32
    totals = torch.stack([own.sum(0) for own in scores.split([len(ids) - start for ids, start in AWKWARD])], dim=1)
    torch.testing.assert_close(totals[head.LOGP], expected[0], rtol=tolerance, atol=0)
    assert relative_error(totals[1:], expected[1:]) < tolerance
    assert relative_error(gradient(model, totals[head.LOGP]), expected_gradient) < 3 * tolerance


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "smollm2"])
@pytest.mark.parametrize("lora", [True, False])
@pytest.mark.parametrize("packed", [True, False])
def test_logps_and_gradients_equal_separate_passes(tiny_model, monkeypatch, family, lora, packed):
    monkeypatch.setitem(head.LOGITS_PER_TILE, "cpu", 3 * 384)  # several tiles
    assert_pack_equals_separate_passes(load(tiny_model(family), lora), packed)


@pytest.mark.parametrize("rope_type", ROPES)
def test_scaled_rotations(tiny_model, rope_type):
    rope = {"rope_type": rope_type, "rope_theta": 1e4, **ROPES[rope_type]}
    assert_pack_equals_separate_passes(load(tiny_model("llama"), rope_parameters=rope, max_position_embeddings=32768))


def test_checkpointed_layers_see_the_tree_again(tiny_model):
    model = load(tiny_model("qwen3")).train()
    model.activation_checkpointing_enable()
    assert_pack_equals_separate_passes(model)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize("precision", ["float32", "bf16", "4-bit"])
def test_precisions(tiny_model, device, family, precision):
    options = {"device_map": {"": device}, "dtype": torch.bfloat16 if precision == "bf16" else torch.float32}
    if precision == "4-bit":
        from transformers import BitsAndBytesConfig

        options["quantization_config"] = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    # Two units in the last place of bf16.
    tolerance = 2**-6 if precision == "bf16" else 1e-5
    assert_pack_equals_separate_passes(load(tiny_model(family), **options).train(), tolerance=tolerance)


def test_a_confident_tokens_gradient_survives_bf16():
    weight = torch.randn(50, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
    hidden = weight[7:8].clone().requires_grad_()
    targets = Pack([ScoredSequence([0, 7], 1)], packed=True).targets
    (found,) = torch.autograd.grad(head.scores_from_hidden(hidden, weight, None, targets)[0, head.LOGP], hidden)
    logp = (hidden @ weight.T).float().log_softmax(-1)[0, 7]
    assert logp > -0.01
    assert relative_error(found.float(), torch.autograd.grad(logp, hidden)[0].float()) < 2**-6


def test_ordinary_calls_and_copies_are_unchanged(tiny_model):
    model = load(tiny_model("qwen3"), lora=False)
    prompt = torch.tensor([PROMPT])
    before = model.generate(prompt, max_new_tokens=5, do_sample=False)
    logps = score_sequences(model, AWKWARD).logps
    assert torch.equal(model.generate(prompt, max_new_tokens=5, do_sample=False), before)
    assert score_sequences(model, [ScoredSequence(before[0].tolist(), 5), AWKWARD[4]]).greedy.tolist() == [True, False]

    twin = copy.deepcopy(model)
    model.lm_head.weight.data.zero_()
    np.testing.assert_array_equal(score_sequences(twin, AWKWARD).logps, logps)


@pytest.mark.parametrize("budget", [1, 12, 4096])
@pytest.mark.parametrize("packing", [True, False])
def test_scores_come_in_input_order_whatever_the_budget(tiny_model, budget, packing):
    model = load(tiny_model("qwen2")).eval()
    scores = score_sequences(model, AWKWARD, max_tokens_per_pack=budget, packing=packing)
    np.testing.assert_allclose(scores.logps, one_at_a_time(model, AWKWARD)[0].detach(), rtol=1e-5)


@pytest.mark.parametrize(
    ("model_type", "settings", "reason"),
    [
        ("llama", {"attention_dropout": 0.1}, "dropout"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}, "RoPE"),
        ("granite", {"logits_scaling": 4.0}, "GraniteForCausalLM"),
    ],
)
def test_untested_models_are_scored_on_the_plain_path(model_type, settings, reason):
    size = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **size, **heads, **settings)).eval()
    assert reason in reason_against_tree(model, training=True)
    expected = one_at_a_time(model, AWKWARD)[0].detach()
    np.testing.assert_allclose(score_sequences(model, AWKWARD).logps, expected, rtol=1e-5)
