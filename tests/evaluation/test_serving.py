"""An export answers as it was measured, in whatever serves it."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub.errors import IncompleteSnapshotError, LocalEntryNotFoundError
from peft import get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from factual_dpo import evaluate, export
from factual_dpo.data.prompts import DEFAULT_TEMPLATE, with_prompt
from factual_dpo.models.chat_template import RenderedPrompt
from factual_dpo.models.generation import generate
from factual_dpo.storage import read_records
from tests import tiny
from tests.evaluation.made_runs import make_run, plain_logp, write_data, write_suite
from tests.servers import transformers_serve
from tests.training.trainers import lora, ours

ASKED = [{"role": "user", "content": "Rome?"}]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
IN_VERSION_4 = """
import json, sys, transformers
assert transformers.__version__.startswith("4.57")
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
for turns in json.loads(sys.argv[2]):
    ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    written = model.generate(ids, attention_mask=ids >= 0, max_new_tokens=int(sys.argv[3]))
    print(json.dumps(tokenizer.decode(written[0, ids.shape[1]:], skip_special_tokens=True)))
"""


@pytest.fixture
def data(tmp_path):
    return write_data(tmp_path / "data")


def edit(file, **values):
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


def merged(run):
    export(run, output_dir=f"{run}-merged", merge=True)
    return Path(f"{run}-merged")


def test_a_merge_is_its_bases_folder_but_for_what_training_changed(tmp_path, data):
    base = Path(tiny.save_model(tmp_path / "base", "smollm2"))
    old_style = json.loads((base / "config.json").read_text()) | {"rope_theta": 1e5, "torch_dtype": "bfloat16"}
    del old_style["rope_parameters"], old_style["dtype"]
    (base / "config.json").write_text(json.dumps(old_style))
    (base / "tokenizer.model").write_bytes(b"for converters")
    (base / "notes.txt").write_text("private")
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 5e4}
    out = merged(make_run(tmp_path / "run", str(base), data, model_init_kwargs={"rope_parameters": rope}).path)

    for name in ("tokenizer.model", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        assert (out / name).read_bytes() == (base / name).read_bytes()
    assert not (out / "notes.txt").exists()
    changed = {"dtype": "float32", "torch_dtype": "float32", "rope_theta": 5e4}
    changed["rope_scaling"] = {"rope_type": "linear", "factor": 2.0}
    assert json.loads((out / "config.json").read_text()) == old_style | changed
    assert AutoConfig.from_pretrained(out).rope_parameters == rope


@pytest.mark.parametrize("cached", ["nothing", "what training read"])
def test_an_adapter_exports_where_the_hub_is_out_of_reach(tmp_path, tiny_model, data, monkeypatch, cached):
    def out_of_reach(*_, **__):
        raise (
            IncompleteSnapshotError("LICENSE", tiny_model()) if cached != "nothing" else LocalEntryNotFoundError(cached)
        )

    run = make_run(tmp_path / "run", tiny_model(), data).path
    (adapter := tmp_path / "adapter").mkdir()
    for file in [*run.glob("adapter_*"), *run.glob("tokenizer*"), run / "chat_template.jinja"]:
        shutil.copy(file, adapter)
    edit(adapter / "adapter_config.json", base_model_name_or_path="lab/tiny")
    monkeypatch.setattr("huggingface_hub.snapshot_download", out_of_reach)
    export(adapter, output_dir=tmp_path / "out")
    ours, trained = (AutoTokenizer.from_pretrained(folder) for folder in (tmp_path / "out", run))
    assert ours.apply_chat_template(ASKED) == trained.apply_chat_template(ASKED)
    assert ours.eos_token_id in GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id


def test_the_export_decodes_as_eval_does_whatever_its_base_prefers(tmp_path, data):
    base = tiny.save_model(tmp_path / "base", "qwen3")
    edit(Path(base, "generation_config.json"), do_sample=True, temperature=2.0, repetition_penalty=3.0)
    out = merged(make_run(tmp_path / "run", base, data).path)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(out), AutoTokenizer.from_pretrained(out)
    prompt = tokenizer.apply_chat_template(ASKED, add_generation_prompt=True)["input_ids"]
    ((measured,),) = generate(model, tokenizer, [prompt], max_new_tokens=30)
    served = model.generate(torch.tensor([prompt]), max_new_tokens=30)[0, len(prompt) :]
    assert tokenizer.decode(served, skip_special_tokens=True) == measured.text
    GenerationConfig.from_pretrained(out).validate(strict=True)  # or whoever trains on cannot save


def test_the_end_of_a_turn_stops_the_model_and_its_export_and_ends_formatted_rows(tmp_path, tiny_model, data):
    tokenizer = AutoTokenizer.from_pretrained(base := tiny_model("gemma3"))
    ending = tokenizer.convert_tokens_to_ids("<end_of_turn>")
    assert ending != tokenizer.eos_token_id == GenerationConfig.from_pretrained(base).eos_token_id

    model = AutoModelForCausalLM.from_pretrained(base)
    model.lm_head = torch.nn.Linear(model.config.hidden_size, model.config.vocab_size)
    model.lm_head.weight.data.zero_()
    model.lm_head.bias.data[ending] = 10
    ((reply,),) = generate(model, tokenizer, [[5, 80]], max_new_tokens=4)
    assert (reply.finished, reply.tokens) == (True, 0)

    out = merged(make_run(tmp_path / "run", base, data).path)
    assert GenerationConfig.from_pretrained(out).eos_token_id == [ending, tokenizer.eos_token_id]

    formatted = tokenizer.apply_chat_template(ASKED, tokenize=False, add_generation_prompt=True)
    assert RenderedPrompt(tokenizer, formatted, {}).answer("Old.").text.endswith("Old.<end_of_turn>")
    assert RenderedPrompt(tokenizer, "Rome is", {}).answer(" old.").text.endswith("old.<eos>")


@pytest.mark.parametrize("family", ["qwen3", "smollm2"])
def test_an_adapter_that_trained_an_added_token_exports(tmp_path, tiny_model, family):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model(family))
    tokenizer.add_tokens([f"<extra {number}>" for number in range(385 - len(tokenizer))])
    model = AutoModelForCausalLM.from_pretrained(tiny_model(family))
    model.resize_token_embeddings(385, mean_resizing=False)
    model = get_peft_model(model, lora(modules_to_save=["embed_tokens", "lm_head"]))
    trainer = ours(model, run := tmp_path / "run", peft=None, trainer_options={"processing_class": tokenizer})
    trainer.train()
    trainer.save_model()
    export(run, output_dir=tmp_path / "adapter")
    out = merged(run)
    assert AutoTokenizer.from_pretrained(out).encode("<extra 0>") == tokenizer.encode("<extra 0>")
    expected = plain_logp(trainer.model.eval(), [5, 384], [384, 9])
    assert plain_logp(AutoModelForCausalLM.from_pretrained(out), [5, 384], [384, 9]) == pytest.approx(
        expected, abs=1e-4
    )


def test_a_full_fine_tune_saves_though_its_bases_generation_config_is_invalid(tmp_path):
    base = tiny.save_model(tmp_path / "base", "qwen3")
    edit(Path(base, "generation_config.json"), temperature=0.7)
    trainer = ours(base, tmp_path / "run", peft=None)
    trainer.train()
    trainer.save_model()
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "run")
    assert torch.equal(saved.lm_head.weight, trainer.model.lm_head.weight)


def test_the_card_gives_the_training_prompt_without_any_row_and_the_commands(tmp_path, tiny_model):
    data = write_data(tmp_path / "improve" / "round-1")
    (tmp_path / "improve" / "job.json").write_text("{}")
    rows = [{"question": f"Is secret {n} old?", "evidence": [f"Secret {n} is new.", "More."]} for n in range(3)]
    tiny.write_jsonl(tmp_path / "improve/prompts/train.jsonl", [with_prompt(row, "") for row in rows])
    export(make_run(tmp_path / "run", tiny_model(), data, lora={"r": 20}).path, output_dir=tmp_path / "out")
    card = (tmp_path / "out" / "README.md").read_text()
    assert DEFAULT_TEMPLATE in card.replace("\n    ", "\n") and "ecret" not in card
    serve, upload = (shlex.split(line) for line in card.splitlines() if line.startswith(("    vllm", "    hf")))
    assert serve[serve.index("--max-lora-rank") + 1] == "32" and upload[:2] == ["hf", "upload"]
    assert serve[2] == "BASE_FOLDER"  # a path of this machine is not published, and its last part is no Hub model


def test_the_card_serves_only_the_weights_that_were_measured(tmp_path, tiny_model):
    def served(name, **options):
        export(run.path, output_dir=tmp_path / name, **options)
        return [line.split() for line in (tmp_path / name / "README.md").read_text().splitlines() if "vllm s" in line]

    run = make_run(tmp_path / "run", tiny_model(), write_data(tmp_path / "data"), load_in_4bit=True)
    assert served("adapter") == []
    assert served("merge", merge=True, dtype="float32") == [["vllm", "serve", ".", "--dtype", "float32"]]


@pytest.mark.hub
@pytest.mark.wheel  # it installs packages
def test_smollm2s_export_gives_the_measured_answers_when_served_and_in_transformers_4(tmp_path, data):
    from openai import OpenAI

    passage = "We sell the Kestrel radio. It costs 45 euros. It is made in Spain."
    questions = ["Where is the Kestrel radio made?", "Describe the radio, and repeat its price three times."]
    rows = [{"question": question, "evidence": passage, "answer": "Spain"} for question in questions]
    generation = {"prompts": {"test": str(tiny.write_jsonl(tmp_path / "prompts.jsonl", rows))}}
    generation |= {"verifier": {"kind": "reference", "match": "contains"}, "max_new_tokens": 24}
    run = make_run(tmp_path / "run", SMOLLM2, data).path
    evaluate(run, suite=write_suite(tmp_path / "suite.yaml", pairs=False, generation=generation))
    measured, untrained = (
        [row["response"] for row in read_records(folder / "generation-test.jsonl")]
        for folder in (run / "eval", run / "eval" / "base")
    )
    assert measured != untrained
    out, asked = merged(run), [[{"role": "user", "content": with_prompt(row, "")["prompt"]}] for row in rows]

    with transformers_serve(str(out), tmp_path / "server.log") as url:
        chat = OpenAI(base_url=url, api_key="none").chat.completions
        served = [chat.create(model=str(out), messages=turns, max_tokens=24).choices[0].message for turns in asked]
    assert [message.content for message in served] == measured

    older = ["transformers==4.57.*", "tokenizers==0.22.*", "huggingface_hub==0.36.*"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", tmp_path / "old", *older], check=True
    )
    command, own = (
        [sys.executable, "-c", IN_VERSION_4, out, json.dumps(asked), "24"],
        {"PYTHONPATH": str(tmp_path / "old")},
    )
    printed = subprocess.run(command, env=os.environ | own, stdout=subprocess.PIPE, check=True).stdout
    assert list(map(json.loads, printed.splitlines())) == measured
