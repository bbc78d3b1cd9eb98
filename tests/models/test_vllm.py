"""Against a scripted server: vLLM has no build that runs here. It answers with real models, by `generate`."""

import threading

import pytest
import torch
import yaml
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import factual_dpo
from factual_dpo.errors import UserError
from factual_dpo.models.replies import Prompt, Sampling
from factual_dpo.storage import read_records
from tests import tiny
from tests.parts import open_chat
from tests.scripted_chat import replies_to, scripted_chat

QUESTIONS = ["the river?", "old Rome is?", "king"]


def vllm(folder, *, window=512, loads_adapters=True, max_rank=16):
    """A script for the routes of `vllm serve FOLDER --served-model-name served --enable-lora`."""
    adapters, one_at_a_time = {}, threading.Lock()

    def script(request):
        route = request["path"].removeprefix("/v1/")
        if route == "models":
            return 200, {"data": [{"id": "served", "root": str(folder), "parent": None, "max_model_len": window}]}
        if route == "load_lora_adapter":
            if (rank := LoraConfig.from_pretrained(request["lora_path"]).r) > max_rank:
                return 400, {"error": {"message": f"LoRA rank {rank} is greater than max_lora_rank {max_rank}."}}
            assert load_file(f"{request['lora_path']}/adapter_model.safetensors")
            adapters[request["lora_name"]] = request["lora_path"]
            return (200, b"Success") if loads_adapters else 404
        if route == "unload_lora_adapter":
            del adapters[request["lora_name"]]
            return 200, b"Success"
        assert route == "completions" and len(request["prompt"]) + request["max_tokens"] <= window
        with one_at_a_time:
            return 200, {"choices": complete(request)[::-1]}  # in any order

    def complete(request):
        model = AutoModelForCausalLM.from_pretrained(folder)
        if request["model"] != "served":
            model = PeftModel.from_pretrained(model, adapters[request["model"]])
        torch.manual_seed(request["seed"])
        drawing = {"do_sample": True, "top_k": 0, "num_return_sequences": request["n"]}
        prompt, stops = torch.tensor([request["prompt"]]), request["stop_token_ids"]
        written = model.generate(
            input_ids=prompt, max_new_tokens=request["max_tokens"], **drawing if request["temperature"] else {}
        )
        choices = []
        for index, tokens in enumerate(written[:, prompt.shape[1] :].tolist()):
            end = next((place + 1 for place, token in enumerate(tokens) if token in stops), None)
            reason = "stop" if end else "length"
            choices.append({"index": index, "text": "", "token_ids": tokens[:end], "finish_reason": reason})
        return choices

    return scripted_chat(script)


def routes(requests):
    return [request["path"].removeprefix("/v1/") for request in requests]


@pytest.fixture
def adapter(tiny_model, tmp_path):
    torch.manual_seed(0)
    config = LoraConfig(target_modules=["v_proj"], lora_alpha=64, init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_model()), config).save_pretrained(tmp_path / "adapter")
    return str(tmp_path / "adapter")


def test_the_adapter_under_test_answers_as_it_does_here_and_is_then_unloaded(tiny_model, adapter):
    with vllm(tiny_model()) as (url, requests):
        served = [replies_to(open_chat(model, vllm_url=url), QUESTIONS, 6) for model in (tiny_model(), adapter)]
    assert served == [replies_to(open_chat(model), QUESTIONS, 6) for model in (tiny_model(), adapter)]
    assert served[0] != served[1]
    assert routes(requests)[-5:] == ["load_lora_adapter", *["completions"] * 3, "unload_lora_adapter"]


def test_one_request_brings_all_samples_from_the_whole_distribution_and_is_paid_once(tiny_model):
    prompts = [Prompt([{"role": "user", "content": question}]) for question in QUESTIONS]
    with vllm(tiny_model()) as (url, requests):
        first, again = (open_chat(tiny_model(), vllm_url=url).sample(prompts, Sampling(5, 1.0, 4)) for _ in range(2))
    assert first == again and [len({reply.text for reply in own}) for own in first] == [4] * 3
    asked = [request for request in requests if "prompt" in request]
    assert [(it["n"], it["top_k"], it["top_p"], it["repetition_penalty"]) for it in asked] == [(4, -1, 1, 1)] * 3
    assert {it[name] for it in asked for name in ("presence_penalty", "frequency_penalty")} == {0}


def test_a_prompt_past_the_servers_window_fails_alone(tiny_model):
    with vllm(tiny_model(), window=64) as (url, _):
        fine, too_long = replies_to(open_chat(tiny_model(), vllm_url=url), ["Rome?", "the river " * 100], 4)
    assert fine and too_long is None


def test_a_server_that_would_answer_with_other_weights_is_refused(tiny_model, adapter):
    with vllm(tiny_model("llama")) as (url, requests), pytest.raises(UserError, match="vllm serve"):
        replies_to(open_chat(tiny_model(), vllm_url=url), QUESTIONS, 4)
    with vllm(tiny_model(), loads_adapters=False) as (url, more), pytest.raises(UserError, match="RUNTIME_LORA"):
        replies_to(open_chat(adapter, vllm_url=url), QUESTIONS, 4)
    assert "completions" not in routes(requests + more)
    with pytest.raises(UserError, match="Cannot reach"):  # it has stopped
        replies_to(open_chat(tiny_model(), vllm_url=url), QUESTIONS, 4)


def test_pairs_and_eval_sample_there(tiny_model, adapter, tmp_path, monkeypatch):
    prompts = tiny.write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": text, "answer": "Rome"} for text in QUESTIONS])
    generation = {"prompts": {"test": str(prompts)}, "verifier": {"kind": "reference"}, "max_new_tokens": 5}

    def evaluated(name, **served):
        (suite := tmp_path / "suite.yaml").write_text(
            yaml.safe_dump({"pairs": False, "generation": generation | served})
        )
        factual_dpo.evaluate(adapter, suite=suite, output_dir=tmp_path / name)
        files = sorted((tmp_path / name).rglob("generation-test.jsonl"))
        return [[row["response"] for row in read_records(file)] for file in files]

    here = evaluated("here")
    monkeypatch.delattr("factual_dpo.models.generation.generate")
    with vllm(tiny_model()) as (url, requests):
        assert evaluated("there", vllm_url=url) == here and len(here[0]) == 3
        del requests[:]
        options = {"verifier": "reference", "max_new_tokens": 5, "keep_cut_off": True, "vllm_url": url}
        with pytest.raises(UserError, match="only hallucinated"):  # random weights are never right
            factual_dpo.build_pairs(prompts, tmp_path / "pairs.jsonl", model=adapter, **options)
    assert [request["n"] for request in requests if "prompt" in request] == [4] * 3
