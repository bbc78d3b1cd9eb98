"""Each family on the prefix tree, with its windows, caps and rotations, and what keeps a model off the tree."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from factual_dpo.logprobs import attention, families
from factual_dpo.logprobs.forward import enable_tree, run_pack, takes_tree
from factual_dpo.logprobs.pack import Pack
from factual_dpo.logprobs.packer import ScoredSequence, score_sequences
from factual_dpo.training.run import train_recipe
from tests import tiny
from tests.logprobs.test_forward import AWKWARD, assert_pack_equals_separate_passes, load, one_at_a_time
from tests.training.jobs import job
from tests.training.trainers import assert_same, lora, oracle, ours, update

TEXT_ONLY = r"(?!.*vision).*\.(q|k|v|o|qkv|gate|up|gate_up|down)_proj"


def test_every_family_has_a_tiny_model(tiny_model):
    built = {type(load(tiny_model(family), lora=False)).__name__ for family in tiny.FAMILIES}
    assert built == families.FAMILIES.keys()


@pytest.mark.parametrize("family", tiny.PARTICULARS)
@pytest.mark.parametrize("block", [2, 256])
def test_logps_and_gradients_equal_separate_passes(tiny_model, monkeypatch, family, block):
    monkeypatch.setattr(attention, "QUERIES_PER_BLOCK", block)
    model = load(tiny_model(family), lora=False)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("vision" not in name and "multi_modal" not in name)
    assert_pack_equals_separate_passes(model)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["mistral", "gemma2", "gemma3", "olmo3"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2**-6)])
def test_windows_on_cuda(tiny_model, family, dtype, tolerance):
    assert_pack_equals_separate_passes(load(tiny_model(family), dtype=dtype, device_map={"": 0}), tolerance=tolerance)


@pytest.mark.parametrize("family", tiny.PARTICULARS)
def test_several_steps_equal_trls(tiny_model, tmp_path, family):
    rows, folder = tiny.make_pairs(8), tiny_model(family)
    settings = {"factuality_lambda": 5.0, "router_aux_loss_coef": 0.0}
    tokenizer = {"processing_class": tiny.make_tokenizer(family)}
    adapter = {"peft": lora(target_modules=TEXT_ONLY), "trainer_options": tokenizer}
    expected = update(oracle(folder, tmp_path, rows, **settings, **adapter))
    trainer = ours(folder, tmp_path, rows, max_tokens_per_pack=150, **settings, **adapter)
    assert trainer._packer.packed
    assert_same(update(trainer), expected)


@pytest.mark.parametrize("family", tiny.PARTICULARS)
def test_the_summary_says_packed(tiny_model, tmp_path, family):
    assert train_recipe(**job(tiny_model(family), tmp_path, max_steps=1, router_aux_loss_coef=0))["path"] == "packed"


def test_a_window_needs_no_mask_of_tokens_by_tokens(tiny_model):
    class LargestSquare(TorchDispatchMode):
        side = 0

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            matrices = (it for it in tree_leaves(result) if torch.is_tensor(it) and it.dim() > 1)
            self.side = max([self.side, *(sorted(it.shape)[-2] for it in matrices)])
            return result

    model = load(tiny_model("gemma2"))
    enable_tree(model)
    with LargestSquare() as seen:
        run_pack(model, Pack([ScoredSequence([7, 8] * 600, 1190)], packed=True)).sum().backward()
    assert attention.QUERIES_PER_BLOCK <= seen.side < 400


@pytest.mark.parametrize("argument", [{"s_aux": torch.zeros(4)}, {"dropout": 0.1}])
def test_an_argument_that_the_tree_lacks_is_refused(argument):
    states = torch.zeros(1, 4, 1, 8)
    with pytest.raises(attention.NotOnTheTree, match=next(iter(argument))):
        attention.tree_attention(None, states, states, states, None, segments=None, **argument)


@pytest.mark.parametrize(("model_type", "cause"), [("granite", "log-probs differ"), ("gpt_oss", "`s_aux`")])
def test_a_family_that_was_added_in_error_takes_the_plain_path(tmp_path, monkeypatch, capsys, model_type, cause):
    """Granite divides its logits, and GPT-OSS hands its attention a sink for each head."""
    monkeypatch.setitem(tiny.FAMILIES, "other", (model_type, "smollm2", tiny.CHATML))
    own = {"logits_scaling": 4.0} if model_type == "granite" else {"num_local_experts": 4, "num_experts_per_tok": 2}
    folder = tiny.save_model(tmp_path / "model", "other", **own)
    model = load(folder, lora=False).eval()
    monkeypatch.setitem(families.FAMILIES, type(model).__name__, families.Family(model_type))
    expected = one_at_a_time(model, AWKWARD)[0].detach()
    assert score_sequences(model, AWKWARD).logps == pytest.approx(expected, rel=1e-5)
    assert not takes_tree(model, 64) and capsys.readouterr().err.count(cause) == 1

    summary = train_recipe(**job(folder, tmp_path, max_steps=1, router_aux_loss_coef=0, lora_target_modules=["v_proj"]))
    assert summary["path"] != "packed" and cause in capsys.readouterr().err


def test_attention_in_both_directions_never_takes_the_tree(tiny_model):
    model = load(tiny_model("gemma3", use_bidirectional_attention=True))
    assert "not causal" in families.reason_against_tree(model, training=False)


def test_long_rope_takes_the_tree_only_below_its_switch(tiny_model):
    model = load(tiny_model("phi4-mini"))
    assert families.reason_against_tree(model, training=True, longest=4096) is None
    assert "4,096 tokens" in families.reason_against_tree(model, training=True, longest=4097)
