"""Fused kernels against the model's own layers. Without a GPU, Liger's run in Triton's interpreter."""

import subprocess
import sys

import pytest
import torch
from architectures import quantise
from peft import get_peft_model
from torch._dynamo.testing import CompileCounterWithBackend
from transformers import AutoModelForCausalLM

from factual_dpo.logprobs import kernels
from factual_dpo.logprobs.forward import enable_tree, run_pack, shorten_decoding
from factual_dpo.logprobs.fusion import faults_of, fuse_layers, is_fused
from factual_dpo.logprobs.head import LOGP
from factual_dpo.logprobs.pack import Pack
from factual_dpo.logprobs.tree import ScoredSequence
from tests import tiny
from tests.training.trainers import assert_same, chat, lora, ours, update

CPU = torch.device("cpu")


def sequences(length=5):
    trunk = list(range(20, 20 + length))
    return [ScoredSequence([*trunk, 7, 9, 4], length), ScoredSequence([*trunk, 8, 3], length)]


def adapted(folder):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(folder)
    norms = [weight for name, weight in model.named_parameters() if "norm" in name and "vision" not in name]
    model = get_peft_model(model, lora(init_lora_weights=False)).train()
    for weight in norms:  # as in a full fine-tune; they start all alike
        weight.requires_grad_().data += 0.3 * torch.randn_like(weight)
    return model


def gradients(model, *, packed=True, length=5):
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    loss = run_pack(model, Pack(sequences(length), packed=packed).to(model.device))[:, LOGP].sum()
    return torch.cat([it.flatten() for it in torch.autograd.grad(loss, trained, allow_unused=True) if it is not None])


def assert_fuses(folder, own):
    model = adapted(folder)
    expected = gradients(model, packed=False)
    enable_tree(model)
    assert faults_of(model, own, CPU, torch.float32) == {}
    used, ordinary = set(), gradients(model, packed=False)

    def noting(name):
        return lambda *inputs: used.add(name) or getattr(own, name)(*inputs)

    fuse_layers(model, own._replace(**{name: noting(name) for name in own._fields[1:]}))
    assert torch.equal(gradients(model, packed=False), ordinary) and not used  # its ordinary calls are as they were
    model.activation_checkpointing_enable({"use_reentrant": False})
    assert_same(gradients(model), expected)
    assert used >= {"rms_norm", "rope"} and (len(used) == 3 or model.config.model_type in ("phi3", "qwen3_moe"))


@pytest.mark.slow
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_compiled_layers_give_the_plain_gradients(tiny_model, family):
    assert_fuses(tiny_model(family), kernels.compiled("aot_eager"))


@pytest.mark.slow
def test_ligers_layers_give_the_plain_gradients(tiny_model):
    """In a process of its own, since Triton decides on its interpreter as it is imported."""
    script = "import sys, tests.logprobs.interpreted_liger\nsys.path.append('benchmarks')\n"
    script += "from tests.logprobs.test_fusion import *\n"
    script += "for folder in sys.argv[1:]: print(folder); assert_fuses(folder, kernels.liger())"
    subprocess.run([sys.executable, "-c", script, *map(tiny_model, tiny.FAMILIES)], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("four_bit", [False, True], ids=["bf16", "4-bit"])
def test_in_bf16_fusing_adds_no_error_to_that_of_rounding(tiny_model, four_bit):
    """A GPU's default, with checkpointing. Both paths are measured against the plain one in float32."""
    folder = tiny_model("qwen3")

    def gradients_in(dtype, *, fused=False):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(dtype)
        if four_bit:
            quantise(model)
        model = get_peft_model(model, lora(init_lora_weights=False)).train()
        if fused:
            enable_tree(model)
            assert faults_of(model, kernels.compiled("aot_eager"), CPU, dtype) == {}
            fuse_layers(model, kernels.compiled("aot_eager"))
            model.activation_checkpointing_enable({"use_reentrant": False})
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
            return gradients(model, packed=fused)

    exact = gradients_in(torch.float32)
    assert_same(gradients_in(torch.float32, fused=True), exact)
    rounding = (gradients_in(torch.bfloat16) - exact).norm() / exact.norm()
    assert rounding < 0.05
    assert_same(gradients_in(torch.bfloat16, fused=True), exact, 2 * rounding)


def test_no_pack_compiles_anew(tiny_model):
    torch._dynamo.reset()
    model, counter = adapted(tiny_model("qwen3")), CompileCounterWithBackend("eager")
    enable_tree(model)
    fuse_layers(model, kernels.compiled(counter))
    gradients(model, length=model.config.hidden_size - 3)  # as many tokens as the model is wide
    graphs = counter.frame_count
    for length in (4, 13, 200):
        gradients(model, length=length)
    assert 0 < counter.frame_count == graphs


@pytest.mark.parametrize("family", ["qwen3", "gemma3"])
def test_decodings_kernels_give_the_plain_gradients(tiny_model, family):
    model = adapted(tiny_model(family))
    expected = gradients(model, packed=False)
    enable_tree(model)
    shorten_decoding(model)
    assert is_fused(model)
    assert_same(gradients(model), expected)


def test_a_kernel_that_is_wrong_or_does_not_run_is_left_out(tiny_model, tmp_path, monkeypatch, capsys):
    def wrong_backward(gate, up):
        return kernels._swiglu(gate.detach(), up) + 0 * gate

    def broken(*_):
        raise RuntimeError("no C compiler")

    monkeypatch.setattr(
        kernels, "compiled", lambda _: kernels.Kernels("ours", kernels._rms_norm, wrong_backward, rope=broken)
    )
    fused, plain = (ours(tiny_model(), tmp_path / str(it), torch_compile=it) for it in (True, False))
    assert is_fused(fused.model) and not is_fused(plain.model)
    assert_same(update(fused), update(plain))
    said = capsys.readouterr().err
    assert "swiglu" in said and "no C compiler" in said


@pytest.mark.parametrize("by_name", [True, False])
def test_every_step_of_a_trainer_takes_every_kernel(tiny_model, tmp_path, monkeypatch, by_name):
    """Also after a change between training and evaluation, at which transformers may put its own layers back."""
    used = set()
    parts = {"rms_norm": kernels._rms_norm, "swiglu": kernels._swiglu, "rope": kernels._rope}
    noting = {name: lambda *inputs, name=name: used.add(name) or parts[name](*inputs) for name in parts}
    monkeypatch.setattr(kernels, "compiled", lambda _: kernels.Kernels("ours", **noting))
    model = tiny_model() if by_name else AutoModelForCausalLM.from_pretrained(tiny_model())
    trainer = ours(model, tmp_path, torch_compile=True)
    trainer._fill_references()
    for work in (trainer.train, lambda: trainer.evaluate(chat(tiny.make_pairs(8)))):
        used.clear()
        work()
        assert used == parts.keys()


@pytest.mark.slow
def test_the_trainer_compiles_by_inductor(tiny_model, tmp_path):
    fused, plain = (ours(tiny_model(), tmp_path / str(it), torch_compile=it) for it in (True, False))
    assert (
        fused.model_wrapped is fused.model and None not in fused.model.base_model.model.model.layers[0].fusion.kernels
    )
    assert_same(update(fused), update(plain))


@pytest.mark.gpu
@pytest.mark.parametrize("keys", [{}, {"use_liger_kernel": True}], ids=["default", "liger"])
@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-4), (True, 2**-5)])
def test_a_gpu_trains_on_fused_kernels(tiny_model, tmp_path, keys, bf16, tolerance):
    on_gpu = {"use_cpu": False, "bf16": bf16, "max_steps": 1}
    fused = ours(tiny_model(), tmp_path / "fused", **on_gpu, **keys)
    assert None not in fused.model.base_model.model.model.layers[0].fusion.kernels
    assert_same(update(fused), update(ours(tiny_model(), tmp_path / "plain", **on_gpu, torch_compile=False)), tolerance)
