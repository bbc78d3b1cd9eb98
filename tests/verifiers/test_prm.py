"""Each family against its authors' way: one answer at a time, all logits, and a search for the marker."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForTokenClassification, AutoTokenizer

from factual_dpo.errors import UserError
from factual_dpo.verifiers.settings import VerifierSettings
from tests import tiny
from tests.parts import open_verifier, score_answers

ARCHITECTURES = {"qwen": "qwen2", "math_shepherd": "llama", "rlhflow": "llama", "token_classifier": "qwen2"}
NAMES = {"math_shepherd": "math-shepherd-prm", "rlhflow": "RLHFlow-prm"}
ROWS = [
    {"prompt": "What is 2 + 3?", "steps": ["2 + 3 - 1", "+", "So\nit is 5."]},
    {"prompt": "What is 2 + 4?", "steps": ["2 + 4 - 10", "-", "So\nit is 6."]},
    {"prompt": "Rome?", "steps": ["old"]},
]


def save_prm(root, family, **config):
    folder = root / NAMES.get(family, "prm")
    config = {"vocab_size": 400, "max_position_embeddings": 8192, "hidden_size": 32, "intermediate_size": 32} | config
    tiny.save_model(folder, ARCHITECTURES[family], **config)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    if family == "math_shepherd":
        settings = json.loads((folder / "config.json").read_text())
        mistral = {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": 4096}
        (folder / "config.json").write_text(json.dumps(settings | mistral))
        tokenizer.add_tokens([" ки", " +", " -"])
    elif family == "qwen":
        tokenizer.add_tokens(["<extra_0>"], special_tokens=True)
        head = {f"score.{name}": value for name, value in qwen_head().state_dict().items()}
        save_file(load_file(folder / "model.safetensors") | head, folder / "model.safetensors", {"format": "pt"})
        remote = {"architectures": ["Qwen2ForProcessRewardModel"], "auto_map": {"AutoModel": "remote.Model"}}
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | remote))
    elif family == "token_classifier":
        AutoModelForTokenClassification.from_pretrained(folder).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def qwen_head():
    torch.manual_seed(1)
    return torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))


def plain_qwen(model, tokenizer, question, steps):
    chat = [
        {"role": "system", "content": r"Please reason step by step, and put your final answer within \boxed{}."},
        {"role": "user", "content": question},
        {"role": "assistant", "content": "<extra_0>".join(step.strip() for step in steps) + "<extra_0>"},
    ]
    tokens = tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"]
    scores = qwen_head()(model(tokens).last_hidden_state).softmax(-1)[..., 1]
    return scores[tokens == tokenizer.convert_tokens_to_ids("<extra_0>")].tolist()


def plain_math_shepherd(model, tokenizer, question, steps):
    tokens = tokenizer(
        question + " " + "\n".join(f"{step.strip()} ки" for step in steps), return_tensors="pt"
    ).input_ids
    good, bad, tag = tokenizer.convert_tokens_to_ids([" +", " -", " ки"])
    return model(tokens).logits[..., [good, bad]].softmax(-1)[..., 0][tokens == tag].tolist()


def plain_rlhflow(model, tokenizer, question, steps):
    chat, scores = [], []
    for step in [f"{question} {steps[0]}", *steps[1:]]:  # a pass for each step
        chat.append({"role": "user", "content": step})
        tokens = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        scores.append(model(tokens).logits[0, -1, tokenizer.convert_tokens_to_ids(["+", "-"])].softmax(-1)[0].item())
        chat.append({"role": "assistant", "content": "+"})
    return scores


def plain_token_classifier(model, tokenizer, question, steps):
    tokens, scores = tokenizer.encode(question), []
    for step in steps:
        tokens += tokenizer.encode(step) + tokenizer.encode("\n")
        scores.append(model(torch.tensor([tokens])).logits[0, -1].softmax(-1)[1].item())
    return scores


PLAIN = {
    "qwen": (AutoModel, plain_qwen),
    "math_shepherd": (AutoModelForCausalLM, plain_math_shepherd),
    "rlhflow": (AutoModelForCausalLM, plain_rlhflow),
    "token_classifier": (AutoModelForTokenClassification, plain_token_classifier),
}


def scored(folder, rows, **settings):
    return score_answers(open_verifier(VerifierSettings(kind="prm", model=folder, **settings)), rows)


@torch.no_grad()
def assert_equals_plain(root, family, rows):
    folder = save_prm(root, family)
    model_class, plain = PLAIN[family]
    model = model_class.from_pretrained(folder, trust_remote_code=False)
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    for row, result in zip(rows, scored(folder, rows), strict=True):
        assert len(result.step_scores) == len(row["steps"])
        assert result.step_scores == pytest.approx(plain(model, tokenizer, row["prompt"], row["steps"]), abs=1e-5)


@pytest.mark.parametrize("family", PLAIN)
def test_one_padded_pass_equals_the_plain_way(tmp_path, family):
    assert_equals_plain(tmp_path, family, ROWS)


@pytest.mark.parametrize("family", PLAIN)
def test_processbench_equals_the_plain_way(tmp_path, real_data, family):
    solutions = json.loads((real_data / "steps" / "processbench-gsm8k.json").read_text())
    assert_equals_plain(tmp_path, family, [row | {"prompt": row["problem"]} for row in solutions[::25]])


@pytest.mark.parametrize("family", PLAIN)
def test_markers_inside_the_text_add_no_scores_and_nothing_is_cut(tmp_path, family):
    marked = {"prompt": "Why <extra_0> ки +?", "steps": ["a <extra_0> b ки c", "+", "end ки"]}
    folder = save_prm(tmp_path, family, max_position_embeddings=256)
    fine, too_long = scored(folder, [marked, {"prompt": "?", "response": "stone " * 300}])
    assert len(fine.step_scores) == 3
    assert too_long.step_scores is None and "256 tokens" in too_long.error


@pytest.mark.parametrize(
    ("family", "words"), [("qwen", "no weights for score"), ("token_classifier", "no weights"), ("auto", "prm_family")]
)
def test_a_model_that_is_no_prm_is_refused(tiny_model, family, words):
    with pytest.raises(UserError, match=words):
        scored(tiny_model("qwen2"), ROWS, prm_family=family)
