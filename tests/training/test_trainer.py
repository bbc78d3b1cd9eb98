import dataclasses
import math

import numpy as np
import pytest
import torch
from accelerate.state import AcceleratorState
from peft import get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TrainerCallback
from trl import DPOConfig

from factual_dpo import FactualDPOConfig, FactualDPOTrainer
from factual_dpo.errors import UserError
from factual_dpo.logprobs.packer import Packer
from factual_dpo.recipes.unsupported import REFUSED
from factual_dpo.runs.folders import RunFolder
from factual_dpo.training import set_up
from tests import tiny
from tests.training.trainers import SETTINGS, assert_same, chat, lora, ours, update, weights

ROWS = tiny.make_pairs(8)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def softplus(value):
    return math.log1p(math.exp(value))


@pytest.mark.parametrize("label_flipping", [True, False])
def test_the_first_loss_is_softplus_of_the_margin(tiny_model, tmp_path, label_flipping):
    job = {"factuality_lambda": 20.0, "label_flipping": label_flipping, "pairs_per_step": 8}
    trainer = ours(tiny_model(), tmp_path, trainer_options={"eval_dataset": chat(ROWS)}, **job)
    expected = (softplus(2) + softplus(2 if label_flipping else -2) + 2 * softplus(0)) / 4

    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-5)
    assert trainer.evaluate(chat(tiny.make_pairs(1, seed=5)))["eval_loss"] == pytest.approx(softplus(2), rel=1e-5)
    assert trainer.evaluate({"new": chat(ROWS[2:3])})["eval_new_loss"] == pytest.approx(softplus(0), rel=1e-5)
    (step,) = trainer.get_train_dataloader()
    assert trainer.compute_loss(trainer.model, step).item() == pytest.approx(expected, rel=1e-5)
    trainer.train()
    (first,) = RunFolder(tmp_path).metrics()
    assert first["loss"] == pytest.approx(expected, rel=1e-5)
    assert (first["rewards/chosen"], first["rewards/rejected"]) == pytest.approx((0, 0), abs=1e-5)
    assert first["tokens_per_second"] > 0 and first["peak_memory_gb"] > 0
    assert first["computed_tokens"] < first["num_tokens"] / 1.5


def test_the_gradient_does_not_depend_on_the_packs(tiny_model, tmp_path, monkeypatch):
    def step_with(plan):
        job = {"factuality_lambda": 5.0, "pairs_per_step": 8, "loss_type": ["sigmoid", "sft"]}
        trainer = ours(tiny_model(), tmp_path, **job)
        trainer._fill_references()
        packs = [[2 * pair + side for pair in pack for side in (0, 1)] for pack in plan]
        monkeypatch.setattr(Packer, "plan", lambda _, sequences, units: [packs if units else []])
        return update(trainer)

    whole = step_with([list(range(8))])
    for plan in ([[n] for n in range(8)], [[0, 1, 2, 3], [4, 5, 6, 7]], [[0], [1, 2, 3, 4, 5, 6, 7], []]):
        assert_same(step_with(plan), whole)


@pytest.mark.parametrize("label_flipping", [True, False])
def test_metrics_by_kind_put_the_factual_answer_first(tiny_model, tmp_path, label_flipping):
    trainer = ours(tiny_model(), tmp_path, factuality_lambda=1.0, label_flipping=label_flipping, num_train_epochs=2)
    trainer.train()
    found = trainer.evaluate(chat(ROWS))

    def logratio(row, answer):
        prompt = [{"role": "user", "content": row["prompt"]}]
        render = trainer.processing_class.apply_chat_template
        start = len(render(prompt, add_generation_prompt=True, enable_thinking=False)["input_ids"])
        ids = render([*prompt, {"role": "assistant", "content": row[answer]}], return_tensors="pt")["input_ids"]

        def logp():
            return trainer.model(ids).logits[0, start - 1 : -1].log_softmax(-1).gather(1, ids.T[start:]).sum().item()

        with trainer.model.disable_adapter():
            reference = logp()
        return logp() - reference

    ratios = np.array([[logratio(row, "chosen"), logratio(row, "rejected")] for row in ROWS])
    differ = np.concatenate([ratios[0::4], ratios[1::4, ::-1]])
    margins, equal_margins = differ @ [1, -1], np.concatenate([ratios[2::4], ratios[3::4]]) @ [1, -1]
    expected = {
        "labels_differ/pairs": 4,
        "labels_differ/margin": 0.1 * margins.mean(),
        "labels_differ/accuracy": np.mean(margins > 0),
        "labels_differ/clears_margin": np.mean(margins > 1),
        "labels_differ/factual_logratio": differ[:, 0].mean(),
        "labels_differ/hallucinated_logratio": differ[:, 1].mean(),
        "labels_equal/margin": 0.1 * equal_margins.mean(),
        "labels_equal/clears_margin": np.mean(equal_margins > 0),
        "labels_equal/factual_logratio": ratios[2::4].mean(),
        "labels_equal/hallucinated_logratio": ratios[3::4].mean(),
    }
    assert {name: found[f"eval_{name}"] for name in expected} == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["bf16 LoRA", "QLoRA", "bf16 full"])
def test_trained_weights_are_float32_and_move_at_the_papers_rate(tiny_model, tmp_path, device, kind):
    loading = {"dtype": "bfloat16", "device_map": {"": device}}
    if kind == "QLoRA":
        loading["quantization_config"] = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype="bfloat16")
    job = {"optim": "adamw_torch_fused", "learning_rate": 1.8e-6, "bf16": True, "use_cpu": device == "cpu"}
    peft = None if kind == "bf16 full" else lora()
    trainer = ours(tiny_model(), tmp_path, peft=peft, model_init_kwargs=loading, factuality_lambda=20.0, **job)
    watched = {n: p for n, p in trainer.model.named_parameters() if p.requires_grad and "proj" in n and "_B" not in n}
    before = {name: parameter.detach().clone() for name, parameter in watched.items()}
    trainer.args.num_train_epochs = 3
    trainer.train()

    assert trainer._packer.packed
    assert weights(trainer).dtype == torch.float32
    assert {state["exp_avg"].dtype for state in trainer.optimizer.state.values()} == {torch.float32}
    assert min((watched[name] != before[name]).float().mean() for name in watched) > 0.95
    assert abs(trainer.state.log_history[0]["rewards/margins"]) < 0.02  # rounding noise


def test_a_continued_qlora_adapter_is_not_rounded_to_bf16(tiny_model, tmp_path):
    loading = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True), "device_map": {"": "cpu"}}
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_model(), **loading), lora())
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.fill_(1 / 3)
    assert (weights(ours(model, tmp_path, peft=None, bf16=True)) == 1 / 3).all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("in_4bit", [False, True])
def test_groups_with_masks_and_windows_lose_no_more_to_bf16_than_on_the_plain_path(
    tiny_model, tmp_path, device, in_4bit
):
    def trained(*, packing, bf16):
        dtype = torch.bfloat16 if bf16 else torch.float32
        quantised = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=dtype) if in_4bit else None
        loading = {"dtype": dtype, "device_map": {"": device}, "quantization_config": quantised}
        model = AutoModelForCausalLM.from_pretrained(tiny_model("gemma3"), **loading)
        job = {"use_cpu": device == "cpu", "factuality_lambda": 5.0, "factuality_mask": True, "max_steps": 1}
        trainer = ours(model, tmp_path, tiny.make_groups(4), packing=packing, bf16=bf16, **job)
        assert trainer._packer.packed == packing
        moved = update(trainer)
        AcceleratorState._reset_state(reset_partial_state=True)
        return moved

    exact = trained(packing=False, bf16=False)
    assert_same(trained(packing=True, bf16=False), exact)
    packed, plain = ((trained(packing=packing, bf16=True) - exact).norm() for packing in (True, False))
    assert packed < 2 * plain < 0.5 * exact.norm()


@pytest.mark.parametrize("poisoned", ["loss", "gradient"])
def test_a_nan_stops_the_run_and_keeps_the_last_checkpoint(tiny_model, tmp_path, poisoned):
    class Poison(TrainerCallback):
        def on_save(self, args, state, control, model, **_):
            parameter = next(p for p in model.parameters() if p.requires_grad)
            if poisoned == "loss":
                parameter.data.fill_(math.nan)
            else:
                parameter.register_hook(lambda gradient: gradient * math.nan)

    job = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}
    with pytest.raises(UserError, match=f"The {poisoned} of step 2 is NaN"):
        ours(tiny_model(), tmp_path, trainer_options={"callbacks": [Poison()]}, **job).train()
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-1"]


def test_active_dropout_takes_the_plain_path_with_a_notice(tiny_model, tmp_path, capsys):
    assert ours(tiny_model(), tmp_path, peft=lora(lora_dropout=0.1))._packer.packed  # TRL turns it off
    trainer = ours(tiny_model(), tmp_path, peft=lora(lora_dropout=0.1), disable_dropout=False)
    assert not trainer._packer.packed
    assert capsys.readouterr().err.count("plain, padded path: dropout") == 1
    assert update(trainer).norm() > 0


def test_activations_are_checkpointed_only_where_memory_needs_it(tiny_model, tmp_path, monkeypatch):
    assert not ours(tiny_model(), tmp_path).args.activation_checkpointing
    assert ours(tiny_model(), tmp_path, activation_checkpointing=True).args.activation_checkpointing
    monkeypatch.setattr(set_up, "device_capacity", lambda device: 2**20)
    assert ours(tiny_model(), tmp_path).args.activation_checkpointing


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("beta", 0.0),
        ("beta", -1.0),
        ("factuality_lambda", -1.0),
        ("factuality_lambda", math.nan),
        ("pairs_per_step", 0),
        ("loss_type", ["aot"]),
        ("loss_type", "aot_unpaired"),
        ("loss_type", "hing"),
        ("loss_weights", [-1.0]),
        ("weight_decay", math.nan),
        ("seed", -1),
        ("truncation_mode", "keep_end"),
        ("router_aux_loss_coef", 0.1),
        ("train_sampling_strategy", "group_by_length"),
        *((key, 0.25) for key in REFUSED),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(tmp_path, key, value):
    with pytest.raises(UserError, match=f"`{key}"):
        FactualDPOConfig(tmp_path, **SETTINGS | {key: value})


def test_every_option_of_trls_own_has_been_decided_on():
    honoured = {"beta", "loss_type", "loss_weights", "max_length", "disable_dropout", "router_aux_loss_coef"}
    honoured |= {"model_init_kwargs", "trust_remote_code", "dataset_num_proc", "activation_offloading", "pad_token"}
    honoured |= {"label_smoothing", "ld_alpha", "f_divergence_type", "f_alpha_divergence_coef", "discopop_tau"}
    without_effect_on_results = {"padding_free", "pad_to_multiple_of", "precompute_ref_log_probs"}
    without_effect_on_results |= {"precompute_ref_batch_size"}
    names = {field.name for field in dataclasses.fields(DPOConfig)}
    names -= {field.name for field in dataclasses.fields(DPOConfig.__base__)}
    assert names - REFUSED.keys() == honoured | without_effect_on_results


def test_deepspeed_from_the_launcher_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    with pytest.raises(UserError, match="deepspeed"):
        FactualDPOConfig(tmp_path, **SETTINGS)


def test_bad_data_is_refused_by_name(tiny_model, tmp_path):
    args = FactualDPOConfig(tmp_path, factuality_lambda=1.0, **SETTINGS)
    # A model that does not exist shows that these are refused before any weights load.
    for dataset, named in [
        (chat(ROWS).to_iterable_dataset(), "stream"),
        (chat(ROWS).add_column("image", ["x"] * 8), "image"),
        (chat(ROWS).remove_columns("prompt"), "`prompt`"),
    ]:
        with pytest.raises(UserError, match=named):
            FactualDPOTrainer(str(tmp_path / "absent"), args=args, train_dataset=dataset)
    with pytest.raises(UserError, match=r"1 of the 8 train rows have no `h_w` and `h_l`, or `h`; the first is row 7"):
        ours(tiny_model(), tmp_path, [*ROWS[:7], ROWS[7] | {"h_w": None, "h_l": None}], factuality_lambda=1.0)


@pytest.mark.parametrize("under_fsdp", [False, True])
def test_a_full_fine_tune_reads_its_weights_once(tiny_model, tmp_path, monkeypatch, under_fsdp):
    """TRL's own reference would be whole on each card before it is sharded."""
    model = AutoModelForCausalLM.from_pretrained(tiny_model())
    monkeypatch.setattr(type(model), "from_pretrained", None)
    monkeypatch.setattr("trl.trainer.dpo_trainer.hash_module", None)
    monkeypatch.setattr("factual_dpo.training.trainer.configure_fsdp", lambda _: None)
    monkeypatch.setattr(AcceleratorState, "fsdp_plugin", None, raising=False)
    if under_fsdp:
        as_set_up = FactualDPOTrainer.create_accelerator_and_postprocess

        def with_fsdp(trainer):
            as_set_up(trainer)
            trainer.is_fsdp_enabled = True

        monkeypatch.setattr(FactualDPOTrainer, "create_accelerator_and_postprocess", with_fsdp)
    assert ours(model, tmp_path, peft=None, precompute_ref_log_probs=True).ref_model is None


def test_a_resume_reads_the_adapter_onto_no_other_ranks_gpu(tiny_model, tmp_path, monkeypatch):
    keys = {"save_strategy": "steps", "save_steps": 1}
    (whole := ours(tiny_model(), tmp_path / "whole", **keys)).train()
    resumed = ours(tiny_model(), tmp_path / "resumed", **keys)
    monkeypatch.setattr("peft.peft_model.infer_device", lambda: "cuda:99")  # on any GPU machine it says "cuda"
    resumed.train(tmp_path / "whole" / "checkpoint-1")
    assert_same(weights(resumed), weights(whole), 1e-6)
