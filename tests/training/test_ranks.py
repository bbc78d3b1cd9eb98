"""Real ranks over gloo, started by `accelerate launch` with the shipped configs."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from accelerate.state import AcceleratorState
from transformers import AutoModelForCausalLM

from factual_dpo.errors import UserError
from factual_dpo.runs.folders import RunFolder
from factual_dpo.training.run import train_recipe
from tests import tiny
from tests.training.jobs import job, launcher, run_jobs, saved_weights
from tests.training.test_run import stop_after_one_step
from tests.training.trainers import assert_same

WRAPPERS = {"ddp": "DistributedDataParallel", "fsdp2": "FSDP"}
FUSED = {"torch_compile": True, "torch_compile_backend": "aot_eager"}
LIGER = {"use_liger_kernel": True}
# Uses nothing of ours.
FRESH_PROCESS = """
import json, sys, torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer
folder, row = sys.argv[1], json.loads(sys.argv[2])
model = AutoPeftModelForCausalLM.from_pretrained(folder)
render = AutoTokenizer.from_pretrained(folder).apply_chat_template
prompt = [{"role": "user", "content": row["prompt"]}]
start = len(render(prompt, add_generation_prompt=True, enable_thinking=False)["input_ids"])
ids = render(prompt + [{"role": "assistant", "content": row["chosen"]}], return_tensors="pt")["input_ids"]
print(model(ids).logits[0, start - 1 : -1].log_softmax(-1).gather(1, ids.T[start:]).sum().item())
"""


def loaded_weights(folder):
    return torch.cat(
        [tensor.flatten() for tensor in AutoModelForCausalLM.from_pretrained(folder).state_dict().values()]
    )


@pytest.mark.parametrize("config", WRAPPERS)
@pytest.mark.slow
def test_two_ranks_end_with_one_processs_weights(tiny_model, tmp_path, config, monkeypatch):
    cases = {
        "untied": (tiny_model("qwen3"), {"loss_type": ["sigmoid", "sft"], "eval_strategy": "epoch"}),
        "tied": (tiny_model("smollm2"), {"activation_checkpointing": True, "max_grad_norm": 0.1}),
        "plain": (tiny_model("llama"), {"packing": False}),
        "full": (tiny_model("llama", tie_word_embeddings=True), {"use_peft": False, "learning_rate": 0.005}),
        "4-bit": (tiny_model("qwen2"), {"load_in_4bit": True}),
        "fused": (tiny_model("qwen3"), FUSED | {"activation_checkpointing": True}),
        "fused-4-bit": (tiny_model("qwen2"), FUSED | {"load_in_4bit": True}),
        "liger": (tiny_model("qwen3"), LIGER | {"activation_checkpointing": True, "max_steps": 1}),
        "liger-4-bit": (tiny_model("qwen2"), LIGER | {"load_in_4bit": True, "max_steps": 1}),
        "bf16": (tiny_model("qwen3"), {"dtype": "bfloat16", "bf16": True, "max_steps": 1}),
    }
    jobs = [job(model, tmp_path, name, **changes) for name, (model, changes) in cases.items()]
    prepared = job(tiny_model("qwen3"), tmp_path, "prepared", reference_only=True)
    with monkeypatch.context() as in_ranks:
        in_ranks.setenv("TRITON_INTERPRET", "1")  # Triton reads it as torch imports it
        run_jobs(config, [*jobs, prepared])

    for name, (model, changes) in cases.items():
        AcceleratorState._reset_state(reset_partial_state=True)
        alone = train_recipe(
            **job(
                model, tmp_path, f"{name}-alone", **{key: it for key, it in changes.items() if key not in FUSED | LIGER}
            )
        )
        summary = RunFolder(tmp_path / name).summary()
        assert summary["world_size"] == 2
        assert summary["wrapper"].startswith(WRAPPERS["ddp" if "4-bit" in name else config])
        assert summary["fused_kernels"] == {"fused": "torch.compile", "liger": "Liger"}.get(name.partition("-")[0])
        assert summary["path"] == ("plain" if name == "plain" else "packed")
        assert summary["reference"]["computed"] == 12
        if name == "full":
            start = loaded_weights(model)
            found, expected = (loaded_weights(tmp_path / run) - start for run in (name, f"{name}-alone"))
        else:  # B starts at zero, so it is all update
            found, expected = (saved_weights(tmp_path / run, "lora_B") for run in (name, f"{name}-alone"))
        if name == "bf16":  # other packs round otherwise; sums rounded to bf16 would be off by up to 0.25
            assert_same(found, expected, 2**-5)
            assert summary["validation"]["logps/chosen"] % 2**-4 != 0
        else:
            assert_same(found, expected)
            assert summary["validation"] == pytest.approx(alone["validation"], rel=1e-4, abs=1e-4)

    AcceleratorState._reset_state(reset_partial_state=True)
    after_preparing = train_recipe(
        **jobs[0] | {"output_dir": str(tmp_path / "after"), "cache_dir": prepared["cache_dir"]}
    )
    assert after_preparing["reference"]["computed"] == 0
    assert_same(saved_weights(tmp_path / "after", "lora_B"), saved_weights(tmp_path / "untied-alone", "lora_B"))

    row = (tmp_path / "pairs" / "validation.jsonl").read_text()
    fresh = subprocess.run([sys.executable, "-c", FRESH_PROCESS, tmp_path / "untied", row], capture_output=True)
    logged = RunFolder(tmp_path / "untied").summary()["validation"]["logps/chosen"]
    assert float(fresh.stdout) == pytest.approx(logged, rel=1e-5), fresh.stderr


@pytest.mark.parametrize("config", [None, *WRAPPERS])
@pytest.mark.slow
def test_a_killed_or_stopped_run_resumes_to_the_same_weights(tiny_model, tmp_path, config):
    changes = {"optim": "adamw_torch", "lr_scheduler_type": "cosine", "learning_rate": 1e-3, "num_train_epochs": 3}
    changes |= {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 1}
    whole, cut = (job(tiny_model(), tmp_path, name, **changes) for name in ("whole", "cut"))
    folder = RunFolder(cut["output_dir"])

    def checkpoints():
        return [path.name for path in folder.path.glob("checkpoint-*")]

    run_jobs(config, [whole, cut | {"fault": ["_pack_loss", 3, "SIGKILL"]}], killed=True)
    assert checkpoints() == ["checkpoint-2"] and not folder.finished

    stopped = cut | {"fault": ["_pack_loss", 4, "SIGTERM"], "cache_dir": str(tmp_path / "cold")}
    result = run_jobs(config, [stopped, cut | {"fault": ["_save_rng_state", 6, "SIGKILL"]}], killed=True)
    assert checkpoints() == ["checkpoint-5"] and not folder.finished, result.stdout
    assert folder.progress().status in ("killed", "failed")  # rank 0 may live to see the other go

    run_jobs(config, [cut])
    assert_same(saved_weights(folder.path, "lora_B"), saved_weights(whole["output_dir"], "lora_B"), 1e-5)
    found, expected = folder.metrics(), RunFolder(whole["output_dir"]).metrics()
    assert [row["step"] for row in found] == list(range(1, 10))
    for name in ("loss", "num_tokens", "learning_rate"):
        assert [row[name] for row in found] == pytest.approx([row[name] for row in expected], rel=1e-5)
    assert json.loads(Path(folder.progress_file).read_text())["status"] == "finished"


@pytest.mark.slow
def test_fsdp2_leaves_4bit_weights_as_they_are(tiny_model, tmp_path):
    """The ranks copy as CUDA does. The first step's log-probs are the starting model's, so they show any damage."""
    changes = {"load_in_4bit": True, "dtype": "bfloat16", "bf16": True, "max_steps": 1, "max_tokens_per_pack": 1}
    launched, alone = (job(tiny_model("qwen2"), tmp_path, name, **changes) for name in ("launched", "alone"))
    result = run_jobs("fsdp2", [launched])
    train_recipe(**alone)
    found, expected = (RunFolder(run["output_dir"]).metrics()[0] for run in (launched, alone))
    for name in ("logps/chosen", "logps/rejected"):
        assert found[name] == pytest.approx(expected[name], rel=1e-5)
    assert_same(*(saved_weights(run["output_dir"], "lora_B") for run in (launched, alone)))
    assert result.stderr.count("takes DDP in place of FSDP2") == 1


@pytest.mark.slow
def test_a_checkpoint_names_the_launcher_that_it_needs(tiny_model, tmp_path):
    changes = {"optim": "adamw_torch", "learning_rate": 1e-3}
    whole, alone, sharded = (job(tiny_model(), tmp_path, name, **changes) for name in ("whole", "alone", "sharded"))
    train_recipe(**whole)
    expected = saved_weights(whole["output_dir"], "lora_B")
    stop_after_one_step(alone)
    again = sharded | {"overwrite_output_dir": True}
    stopped = again | {"fault": ["_pack_loss", 1, "SIGTERM"]}
    kept = stopped | {"output_dir": str(tmp_path / "kept")}
    run_jobs("fsdp2", [alone | {"refusal": "without FSDP2.*in one process"}, stopped, again, kept])

    train_recipe(**alone)
    for run in (alone, sharded):
        assert_same(saved_weights(run["output_dir"], "lora_B"), expected, 1e-3)
    with pytest.raises(UserError, match=r"checkpoint-2 was saved under FSDP2") as refusal:
        train_recipe(**sharded | {"output_dir": kept["output_dir"]})
    assert shlex.split(str(refusal.value).split("`")[1])[-1] in launcher("fsdp2")  # which resumed `sharded` above


@pytest.mark.slow
def test_sharded_experts_come_back_from_a_checkpoint(tmp_path):
    model, jobs = tiny.save_model(tmp_path / "model", "qwen3-moe"), []
    for name, use_peft in (("lora", True), ("full", False)):
        changes = {"use_peft": use_peft, "lora_dropout": 0.0, "router_aux_loss_coef": 0.0, "save_strategy": "steps"}
        whole = job(
            model, tmp_path, name, **changes, optim="adamw_torch", learning_rate=1e-3, max_steps=2, save_steps=1
        )
        named = {"resume_from_checkpoint": f"{whole['output_dir']}/checkpoint-1"}
        jobs += [whole, whole | named | {"output_dir": f"{whole['output_dir']}-resumed"}]
    run_jobs("fsdp2", jobs)
    for whole, resumed in (jobs[:2], jobs[2:]):
        assert_same(*(saved_weights(run["output_dir"], "experts") for run in (resumed, whole)), 1e-6)
