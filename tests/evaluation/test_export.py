import json
import shutil
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from factual_dpo.cli.app import app
from factual_dpo.decision.verdict import judge_sweep
from factual_dpo.errors import UserError
from factual_dpo.evaluation.run import evaluate
from factual_dpo.export.run import export
from tests.evaluation.made_runs import let_training_win, make_run, make_sweep, plain_logp, write_data

PROMPT, ANSWER = [5, 80, 301, 17], [44, 270, 9, 2]
PLAIN_TRANSFORMERS = f"""
import json, sys
sys.modules.update(factual_dpo=None, peft=None, trl=None)  # importing one now fails
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
model, tokenizer = AutoModelForCausalLM.from_pretrained(sys.argv[1]), AutoTokenizer.from_pretrained(sys.argv[1])
logps = model(torch.tensor([{PROMPT + ANSWER}])).logits[0, {len(PROMPT)} - 1 : -1].log_softmax(-1)
print(json.dumps([logps[range({len(ANSWER)}), {ANSWER}].sum().item(), tokenizer.chat_template]))
"""


@pytest.fixture
def data(tmp_path):
    return write_data(tmp_path / "data")


def logp_of(folder):
    from transformers import AutoModelForCausalLM

    return plain_logp(AutoModelForCausalLM.from_pretrained(folder), PROMPT, ANSWER)


@pytest.mark.slow
def test_a_merge_matches_the_adapter_in_a_fresh_process_without_this_package(tmp_path, tiny_model, data):
    run, out = make_run(tmp_path / "run", tiny_model("smollm2"), data), tmp_path / "out"
    result = CliRunner().invoke(app, ["export", str(run.path), "--output_dir", str(out), "--merge"])
    assert "Merging moved" in result.output
    assert len({file.stat().st_mode for file in out.iterdir()}) == 1  # whoever can read the config can read the weights
    printed = subprocess.run([sys.executable, "-c", PLAIN_TRANSFORMERS, out], stdout=subprocess.PIPE, check=True).stdout
    logp, template = json.loads(printed)
    assert logp == pytest.approx(logp_of(run.path), abs=1e-4)
    assert abs(logp - logp_of(tiny_model("smollm2"))) > 0.01
    assert template == (run.path / "chat_template.jinja").read_text()


def test_a_merge_into_a_tied_head_leaves_the_embeddings_alone(tmp_path, tiny_model, data):
    run = make_run(tmp_path / "run", tiny_model("smollm2"), data, lora={"target_modules": ["lm_head"]})
    export(run.path, output_dir=tmp_path / "out", merge=True)
    assert logp_of(tmp_path / "out") == pytest.approx(logp_of(run.path), abs=1e-4)


def test_the_reported_shift_shows_rounding_and_a_4_bit_run_keeps_its_base(tmp_path, tiny_model, data):
    run = make_run(tmp_path / "run", tiny_model(), data)
    (exact,) = export(run.path, output_dir=tmp_path / "exact", merge=True)
    (rounded,) = export(run.path, output_dir=tmp_path / "rounded", merge=True, dtype="bfloat16")
    assert exact["merge"]["max_shift"] < 1e-3 < rounded["merge"]["max_shift"]

    quantised = make_run(tmp_path / "qlora", tiny_model(), data, load_in_4bit=True)
    shutil.rmtree(data)
    (record,) = export(quantised.path, output_dir=tmp_path / "whole", merge=True)
    assert record["merge"]["probes"].startswith("a fixed pair")
    assert "It trained on a 4-bit base" in (tmp_path / "whole" / "README.md").read_text()
    assert record["merge"]["max_shift"] < 1e-3 < abs(logp_of(tmp_path / "whole") - logp_of(quantised.path))


def test_a_sweep_exports_its_chosen_arm_with_its_results(tmp_path, tiny_model, data):
    sweep, out = make_sweep(tmp_path / "sweep", tiny_model(), data), tmp_path / "out"
    with pytest.raises(UserError, match="No λ is chosen"):
        export(sweep.path, output_dir=out)
    summaries = evaluate(sweep.path)
    let_training_win(sweep)
    export(sweep.path, output_dir=out)
    chosen = f"tiny/{judge_sweep(sweep.path)[0].ship}/seed-0"
    assert logp_of(out) == logp_of(sweep.path / chosen)
    card = (out / "README.md").read_text()
    assert f"| pairs-test | margin | {summaries[chosen]['sections']['pairs-test']['margin']['value']:.4f}" in card
    assert "factuality_lambda:" in card
    assert str(tmp_path.parent) not in card


def test_nothing_is_overwritten(tmp_path, tiny_model, data):
    run = make_run(tmp_path / "run", tiny_model(), data)
    with pytest.raises(UserError, match="is in use"):
        export(run.path, output_dir=data)
    with pytest.raises(UserError, match="not a run or a sweep"):
        export(data, output_dir=tmp_path / "out")
    with pytest.raises(UserError, match="goes with `--merge`"):
        export(run.path, output_dir=tmp_path / "out", dtype="float32")
    (run.path / "adapter_model.safetensors").unlink()
    with pytest.raises(UserError, match="holds no weights"):
        export(run.path, output_dir=tmp_path / "out")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data", "run"]
