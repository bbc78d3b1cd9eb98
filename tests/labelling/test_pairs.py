import itertools
import json
import statistics

import pytest
from typer.testing import CliRunner

from factual_dpo.cli.app import app
from factual_dpo.data.tables import read_rows
from factual_dpo.errors import UserError
from factual_dpo.labelling.corrupt import corrupt_answers
from factual_dpo.labelling.pairs import build_pairs
from factual_dpo.labelling.score import score_file
from tests import tiny
from tests.scripted_chat import completion, data_of, rate_as_written, scripted_chat
from tests.tiny_nli import save_nli_model


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


def answer(response, score, prompt="Q", **columns):
    return {"prompt": prompt, "response": response, "step_scores": score and [score], "topic": "maps", **columns}


def test_scored_answers_are_paired_by_length(tmp_path):
    rows = [
        answer("Yes", 0.9, id=1),
        answer("It is Rome", 0.8, id=2),
        answer("It is Paris", 0.1, id=3),
        answer("It is Paris", 0.1, id=3),
        answer("It is surely the city of Paris", 0.2, id=4),
        answer("It is Milan", None, id=5),
        answer("Right", 0.9, prompt="Other"),
    ]
    source, output = tiny.write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
    said = run("pairs", source, "--output", output, "--pairs_per_prompt", 5)
    first, second = read_rows(output)
    assert (first["chosen"], first["rejected"], first["h_w"], first["h_l"]) == ("It is Rome", "It is Paris", 0, 1)
    assert (first["topic"], first["chosen_id"], first["rejected_id"]) == ("maps", 2, 3)
    assert (second["chosen_id"], second["rejected_id"]) == (1, 4)
    assert "1 × a prompt had only factual answers" in said
    assert [row["id"] for row in read_rows(tmp_path / "unscored" / "out.jsonl")] == [5]


def test_search_and_learns_layout_is_paired(tmp_path):
    row = {"problem": "1 + 1?", "answer": "2", "completions": ["3", "2"], "scores": [[0.9, 0.1], [0.9, 0.9]]}
    build_pairs(tiny.write_jsonl(tmp_path / "in.jsonl", [row]), tmp_path / "out.jsonl")
    (pair,) = read_rows(tmp_path / "out.jsonl")
    assert (pair["prompt"], pair["chosen"], pair["rejected"], pair["answer"]) == ("1 + 1?", "2", "3", "2")


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (answer("A", float("nan")), "line 1.*never NaN"),
        (answer("A", 1.5), "line 1.*from 0 to 1"),
        (answer("A", None) | {"step_scores": []}, "No pair.*no steps"),
        (answer("A", 0.9), "No pair.*only factual"),
        ({"prompt": "Q", "response": "A"}, "Give a `verifier`"),
    ],
)
def test_bad_scores_are_named(tmp_path, row, words):
    with pytest.raises(UserError, match=words):
        build_pairs(tiny.write_jsonl(tmp_path / "in.jsonl", [row]), tmp_path / "out.jsonl")
    assert not (tmp_path / "out.jsonl").exists()


def test_an_endpoints_samples_are_paired_and_the_inputs_old_pair_is_dropped(tmp_path):
    row = {"prompt": "Capital?", "system": "Be brief.", "answer": "Rome", "evidence": "Rome it is.", "mine": "007"}
    source = tiny.write_jsonl(tmp_path / "in.jsonl", [row | {"chosen": "a", "rejected": "b", "flipped": True}] * 2)
    replies = iter(["Rome.", "Paris.", 500, completion("Rome, or", "length"), "Paris."])
    with scripted_chat(lambda _: next(replies)) as (url, requests):
        verifier = {"kind": "reference", "retries": 0, "concurrency": 1}
        summary = build_pairs(source, tmp_path / "out.jsonl", model="m", base_url=url, verifier=verifier, samples=5)
    (pair,) = read_rows(tmp_path / "out.jsonl")
    assert (pair["chosen"], pair["rejected"], pair["label_verifier"]) == ("Rome.", "Paris.", "reference")
    assert row.items() <= pair.items() and "flipped" not in pair
    assert [turn["content"] for turn in requests[0]["messages"]] == ["Be brief.", "Capital?"]
    assert len({request["seed"] for request in requests}) == 5
    assert summary["unscored"] == {"sampling: the call failed with HTTP 500": 1}
    assert "cut off" in next(iter(summary["skipped"])) and summary["answers"] == 2


def test_a_twin_is_kept_only_if_it_is_near_and_the_verifier_fails_it(tmp_path):
    true = "It is in Rome by the river"
    twins = {
        "kept": iter([true, "It was in Paris by a river", "It is in Paris by the river"]),
        "still true": iter(["It is in Rome by the sea"] * 3),
        "rewritten": iter(["Sorry, I cannot help with writing that"] * 3),
    }
    rows = [{"prompt": prompt, "response": true, "answer": "Rome"} for prompt in twins]
    rows += [rows[0] | {"prompt": "never true", "answer": "Oslo"}, rows[0] | {"prompt": "marked", "correct": "false"}]
    source, output = tiny.write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
    with scripted_chat(lambda request: next(twins[data_of(request)["question"]])) as (url, requests):
        flags = ["--model", "m", "--base_url", url, "--verifier", "reference", "--samples", 3]
        said = run("pairs", "corrupt", source, "--output", output, *flags)
        summary = corrupt_answers(source, output, model="m", base_url=url, verifier="reference", samples=3)
    (pair,) = read_rows(output)
    assert (pair["chosen"], pair["rejected"], pair["h_w"], pair["h_l"]) == (true, "It is in Paris by the river", 0, 1)
    assert pair["synthetic"] is True and pair["corrupted_by"] == "m" and len(requests) == 9
    assert summary["skipped"] == {
        "an answer is marked as not `correct`": 1,
        "the verifier fails the true answer": 1,
        "a twin changes nothing, or too much": 2,
        "the verifier passes a twin": 1,
    }
    assert "Wrote 1 pairs" in said


def test_prompts_become_pairs_that_audit_and_train(tmp_path, tiny_model):
    from factual_dpo.training.run import train_recipe

    model, nli = tiny_model("smollm2"), {"kind": "nli", "model": save_nli_model(tmp_path / "nli")}
    rows = [{"prompt": pair["prompt"], "evidence": pair["chosen"]} for pair in tiny.make_pairs(12)]
    # A random verifier has no natural threshold: take the middle of its scores.
    probe = tiny.write_jsonl(tmp_path / "probe.jsonl", [row | {"response": row["prompt"]} for row in rows])
    score_file(probe, tmp_path / "scores.jsonl", verifier=nli)
    middle = statistics.median(row["step_scores"][0] for row in read_rows(tmp_path / "scores.jsonl"))

    prompts, pairs = tiny.write_jsonl(tmp_path / "prompts.jsonl", rows), tmp_path / "pairs.jsonl"
    flags = ["--model", model, "--max_new_tokens", 6, "--keep_cut_off", "--threshold", middle]
    run("pairs", prompts, "--output", pairs, "--verifier", "nli", "--verifier_model", nli["model"], *flags)
    written = read_rows(pairs)
    assert len(written) > 4 and all(row["label_score_w"] >= middle > row["label_score_l"] for row in written)
    assert json.loads(run("audit", pairs, "--json"))["share_lambda_acts_on"] == 1

    recipe = {"model_name_or_path": model, "dataset_name": str(pairs), "output_dir": str(tmp_path / "run")}
    recipe |= {"use_cpu": True, "bf16": False, "use_peft": True, "report_to": "none", "factuality_lambda": 5}
    summary = train_recipe(None, **recipe, max_steps=1, pairs_per_step=4, validation_size=0, test_size=0)
    assert summary["steps"] == 1 and summary["data"]["train"]["labels"]["0,1"] == len(written)


TOOLS = [{"type": "function", "function": {"name": "look_up", "parameters": {"type": "object", "properties": {}}}}]


def test_extra_bodies_and_a_rows_options_reach_their_endpoints_and_the_cache_key(tmp_path):
    row = {"prompt": "Q", "tools": TOOLS, "chat_template_kwargs": {"style": "terse"}}
    source, replies = tiny.write_jsonl(tmp_path / "in.jsonl", [row]), itertools.cycle(["9 kings", "1 king"])
    with scripted_chat(lambda _: next(replies)) as (url, sampled), scripted_chat(rate_as_written) as (judge, judged):
        flags = ["--model=m", f"--base_url={url}", "--samples=2", "--concurrency=1", f"--output={tmp_path}/o.jsonl"]
        flags += ["--verifier", "judge", "--verifier_model", "judge", "--verifier_url", judge]
        for top_k in (-1, -1, 5):
            body = json.dumps({"top_k": top_k, "seed": 1, "chat_template_kwargs": {"enable_thinking": False}})
            run("pairs", source, *flags, "--extra_body", body, "--verifier_extra_body", f'{{"min_p": {top_k}}}')
    assert [ask["top_k"] for ask in sampled] == [-1, -1, 5, 5]
    assert [ask["min_p"] for ask in judged] == [-1, -1, -1, 5, 5, 5]
    assert sampled[0]["chat_template_kwargs"] == {"enable_thinking": False, "style": "terse"}
    assert sampled[0]["tools"] == TOOLS and sampled[0]["seed"] != sampled[1]["seed"] and "top_k" not in judged[0]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"extra_body": "top_k=1", "base_url": "http://127.0.0.1/v1"}, "one JSON object"),
        ({"extra_body": {"stream": True}, "base_url": "http://127.0.0.1/v1"}, "cannot set `stream`"),
        ({"extra_body": {"top_k": 1}}, "no URL"),
        ({"groups": True, "pairs_per_prompt": 2}, "not both"),
    ],
)
def test_options_that_would_be_ignored_are_refused(tmp_path, monkeypatch, options, words):
    monkeypatch.delattr("factual_dpo.answers.sampler.open_chat")
    source = tiny.write_jsonl(tmp_path / "in.jsonl", [{"prompt": "Q", "answer": "A"}])
    with pytest.raises(UserError, match=words):
        build_pairs(source, tmp_path / "out.jsonl", model="m", verifier="reference", **options)


def test_local_samples_start_from_each_rows_training_prompt_and_a_long_one_is_unscored(
    tmp_path, tiny_model, monkeypatch
):
    from factual_dpo.models import generation

    model, asked, real = tiny_model(max_position_embeddings=1024), [], generation.generate
    monkeypatch.setattr(generation, "generate", lambda *given, **rest: asked.extend(given[2]) or real(*given, **rest))
    own = [{}, {"tools": TOOLS}, {"chat_template_kwargs": {"enable_thinking": True}}, {"prompt": "the river " * 600}]
    rows = [{"prompt": "Q", "answer": "A"} | each for each in own]
    options = {"model": model, "verifier": "reference", "samples": 2, "max_new_tokens": 3, "keep_cut_off": True}
    with pytest.raises(UserError, match="2 × sampling: the prompt and reply do not fit"):
        build_pairs(tiny.write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl", **options)
    expected = [
        tiny.make_tokenizer("qwen3").apply_chat_template(
            [{"role": "user", "content": row["prompt"]}],
            tools=row.get("tools"),
            enable_thinking="chat_template_kwargs" in row,
            add_generation_prompt=True,
            return_dict=False,
        )
        for row in rows
    ]
    assert sorted(asked) == sorted(expected) and len(set(map(tuple, asked))) == 4
