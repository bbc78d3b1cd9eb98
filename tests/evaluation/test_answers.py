import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from factual_dpo.answers.wording_measures import is_repetitive
from factual_dpo.decision.verdict import judge_sweep
from factual_dpo.evaluation.run import evaluate
from factual_dpo.models import generation
from factual_dpo.models.replies import Reply
from factual_dpo.storage import read_records
from factual_dpo.verifiers.markup import is_empty
from tests import tiny
from tests.evaluation.made_runs import column, make_run, make_sweep, write_data, write_suite
from tests.scripted_chat import (
    completion,
    data_of,
    expectation,
    judge_at,
    judging,
    reasoning_model,
    scripted_chat,
    sentences_of,
    verdict,
)

REFERENCE = {"verifier": {"kind": "reference", "match": "contains"}, "max_new_tokens": 6}


@pytest.fixture
def say(monkeypatch):
    """Script the models' words, since random weights say nothing that can be graded: a list for each split, in turn."""

    def script(*turns):
        replies = iter(turns)

        def generate(model, tokenizer, prompts, **_):
            texts = next(replies)
            return [[Reply(texts[n % len(texts)], tokens=3)] for n in range(len(prompts))]

        monkeypatch.setattr(generation, "generate", generate)

    return script


@pytest.fixture
def judge():
    """An endpoint on loopback. Set `.reply` to a function of the user's message."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            message = {"role": "assistant", "content": server.reply(request["messages"][-1]["content"])}
            body = json.dumps({"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]}).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.settings = {"model": "judge", "base_url": f"http://127.0.0.1:{server.server_port}/v1"}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_answers_are_plain_greedy_decoding_of_the_training_prompt(tmp_path, tiny_model):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    data = write_data(tmp_path / "data", answer="Paris", label_verifier="reference")
    run = make_run(tmp_path / "run", tiny_model(), data)
    summary = evaluate(run.path, suite=write_suite(tmp_path / "suite.yaml", generation=REFERENCE))["run"]
    assert summary["verifier"]["made_training_labels"]
    model, tokenizer = AutoModelForCausalLM.from_pretrained(run.path), AutoTokenizer.from_pretrained(run.path)
    rows = read_records(run.eval_folder / "generation-test.jsonl")
    assert [row["prompt"] for row in rows] == [pair["prompt"] for pair in tiny.make_pairs(8, 2)]
    for row in rows:
        options = {"add_generation_prompt": True, "enable_thinking": False, "return_tensors": "pt"}
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": row["prompt"]}], **options)
        tokens = model.generate(**prompt, max_new_tokens=6, do_sample=False)[0, prompt["input_ids"].shape[1] :]
        assert row["response"] == tokenizer.decode(tokens, skip_special_tokens=True)


def test_a_prompts_file_is_read_as_labelling_and_training_read_it(tmp_path, tiny_model, say):
    (tmp_path / "prompts.csv").write_text("Ask;System;Gold\nWhere is it?;Be brief.;Paris\n")
    say(["Paris"])
    generation = REFERENCE | {"prompts": {"test": "prompts.csv"}}
    suite = write_suite(tmp_path / "suite.yaml", generation=generation, columns={"prompt": "ask", "answer": "gold"})
    evaluate(tiny_model(), suite=suite, output_dir=tmp_path / "out")
    (row,) = read_records(tmp_path / "out" / "generation-test.jsonl")
    assert (row["prompt"], row["metrics"]["hallucinated"]) == ("system: Be brief.\n\nuser: Where is it?", 0)


def test_evasions_and_unscored_answers_are_counted_apart(tmp_path, tiny_model, say):
    rows = [{"prompt": f"Question {n}?", "answer": gold} for n, gold in enumerate(["Paris"] * 5 + [None])]
    prompts = {"test": str(tiny.write_jsonl(tmp_path / "prompts.jsonl", rows))}
    say(["It is Paris.", "It is Rome.", "I don't know.", " ...", "old " * 9, "Paris"])
    suite = write_suite(tmp_path / "suite.yaml", generation=REFERENCE | {"prompts": prompts})
    (summary,) = evaluate(tiny_model(), suite=suite, output_dir=tmp_path / "out").values()
    journal = tmp_path / "out" / "generation-test.jsonl"
    assert column(journal, "hallucinated") == [0, 1, 0, 0, 1, None]
    assert [column(journal, name).index(1) for name in ("refusal", "empty", "repetition")] == [2, 3, 4]
    rate = summary["sections"]["generation-test"]["hallucinated"]
    assert (rate["value"], rate["items"], rate["unscored"]) == (0.4, 5, 1)
    assert "1 of 6 items of generation-test are unscored" in summary["warnings"][0]

    # A new verifier reuses the answers: the script has no more to give.
    exact = {"verifier": {"kind": "reference", "match": "exact"}, "prompts": prompts}
    evaluate(tiny_model(), suite=write_suite(suite, generation=REFERENCE | exact), output_dir=tmp_path / "out")
    assert column(journal, "hallucinated") == [1, 1, 0, 0, 1, None]


@pytest.mark.parametrize(("words", "wins"), [("Paris", True), ("I cannot answer that.", False), ("", False)])
def test_a_model_that_refuses_or_says_nothing_does_not_win(tmp_path, tiny_model, say, words, wins):
    suite = write_suite(tmp_path / "suite.yaml", pairs=False, generation=REFERENCE)
    sweep = make_sweep(tmp_path / "sweep", tiny_model(), write_data(tmp_path / "data", answer="Paris"), suite)
    say(*[["Rome"]] * 6, [words], [words])
    evaluate(sweep.path)
    assert judge_sweep(sweep.path)[0].improved == wins


def prefers_paris(message):
    return "Winner: A" if "Paris" in json.loads(message)["answer_a"] else "Shorter.\n**Winner: B**"


@pytest.mark.parametrize(
    ("reply", "win"), [(prefers_paris, 1), (lambda _: "Winner: A", 0.5), (lambda _: "Winner: A, or maybe not", None)]
)
def test_helpfulness_is_asked_in_both_orders(tmp_path, tiny_model, say, judge, reply, win):
    judge.reply = reply
    suite = write_suite(tmp_path / "suite.yaml", pairs=False, limit=2, generation=REFERENCE, helpfulness=judge.settings)
    sweep = make_sweep(tmp_path / "sweep", tiny_model(), write_data(tmp_path / "data", answer="Paris"), suite)
    say(*[["Rome"]] * 6, ["Paris"], ["Paris"])
    evaluate(sweep.path)
    wins = [column(sweep.folder_of(run).eval_folder / "helpfulness-test.jsonl", "win") for run in sweep.runs()]
    assert wins == [[0.5, 0.5], [0.5, 0.5], [win, win]]


def test_a_judge_gives_the_factuality_score_and_completeness_once_it_can(tmp_path, tiny_model, say):
    verdicts = {
        "Paris": verdict("stated", score=9, key_points_stated=[1]),
        "Rome": verdict("contradicted"),
        "I have no comment.": verdict("decline"),
    }
    key_points = iter([500] * 3 + [expectation("Paris")] * 3)
    prompts = tiny.write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": f"Question {n}?"} for n in range(3)])
    journal = tmp_path / "out" / "generation-test.jsonl"
    say(list(verdicts))
    with scripted_chat(judging(lambda ask: verdicts[sentences_of(ask)[0]], lambda _: next(key_points))) as (url, _):
        settings = {"verifier": judge_at(url), "prompts": {"test": str(prompts)}}
        suite = write_suite(tmp_path / "suite.yaml", generation=settings)
        for completeness in ([None] * 3, [1, 0, 0]):
            evaluate(tiny_model(), suite=suite, output_dir=tmp_path / "out")
            assert column(journal, "factuality_score") == [9, 2, 10] and column(journal, "hallucinated") == [0, 1, 0]
            assert [row["metrics"].get("completeness") for row in read_records(journal)] == completeness


@pytest.mark.parametrize("answer", ["No.", "The Unknown Soldier", "0", "巴黎", "It is old, old."])
def test_short_answers_are_neither_empty_nor_loops(answer):
    assert not (is_empty(answer) or is_repetitive(answer))


INSTRUCTION = 'Use the passage. If you are not certain, say "I don\'t know". Be brief.'


def test_an_echo_is_a_failed_answer(tmp_path, tiny_model, say):
    rows = [{"prompt": f"Question {n}?", "system": INSTRUCTION, "answer": "Paris"} for n in range(2)]
    prompts = {"test": str(tiny.write_jsonl(tmp_path / "prompts.jsonl", rows))}
    say([INSTRUCTION, "I don't know."])
    suite = write_suite(tmp_path / "suite.yaml", generation=REFERENCE | {"prompts": prompts})
    evaluate(tiny_model(), suite=suite, output_dir=tmp_path / "out")
    rows = read_records(tmp_path / "out" / "generation-test.jsonl")
    found = {row["response"]: (row["metrics"]["hallucinated"], row["metrics"]["refusal"]) for row in rows}
    assert found == {INSTRUCTION: (1, 0), "I don't know.": (0, 1)}


def test_a_suites_cache_tag_starts_afresh_as_the_notice_advises(tmp_path, tiny_model, capsys):
    prompts = {"test": str(tiny.write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": "Rome?"}]))}
    verdicts, found = iter(["stated", "contradicted"]), []
    with scripted_chat(judging(lambda ask: verdict(*[next(verdicts)] * len(sentences_of(ask))))) as (url, _):
        for tag in (None, None, "new"):
            settings = REFERENCE | {"prompts": prompts, "verifier": judge_at(url, cache_tag=tag)}
            suite = write_suite(tmp_path / "suite.yaml", generation=settings)
            evaluate(tiny_model(), suite=suite, output_dir=tmp_path / "out")
            noticed = "`cache_tag`" in capsys.readouterr().err
            found.append((*column(tmp_path / "out" / "generation-test.jsonl", "hallucinated"), noticed))
    assert found == [(0, False), (0, True), (1, False)]


def test_a_prompt_past_the_window_is_unscored(tmp_path, tiny_model):
    rows = [{"prompt": prompt, "answer": "Paris"} for prompt in ("the river " * 100, "Rome?")]
    prompts = {"test": str(tiny.write_jsonl(tmp_path / "prompts.jsonl", rows))}
    suite = write_suite(tmp_path / "suite.yaml", generation=REFERENCE | {"prompts": prompts})
    (summary,) = evaluate(tiny_model(max_position_embeddings=64), suite=suite, output_dir=tmp_path / "out").values()
    assert {(each["items"], each["unscored"]) for each in summary["sections"]["generation-test"].values()} == {(1, 1)}
    assert any("do not fit the model's 64 tokens" in warning for warning in summary["warnings"])


@pytest.mark.parametrize(
    ("script", "win"),
    [
        (reasoning_model(lambda ask: "Winner: A" if data_of(ask)["answer_a"] == "Paris" else "Winner: B"), 1),
        (lambda _: completion("At first sight, Winner: A", "length"), None),
    ],
)
def test_helpfulness_takes_a_reasoning_model_and_no_reply_that_was_cut_off(tmp_path, tiny_model, say, script, win):
    run = make_run(tmp_path / "run", tiny_model(), write_data(tmp_path / "data", answer="Paris"))
    say(["Rome"], ["Rome"], ["Paris"], ["Paris"])
    with scripted_chat(script) as (url, requests):
        for effort in ("low", "high"):
            judge = {"model": "judge", "base_url": url, "extra_body": {"reasoning_effort": effort}}
            suite = write_suite(tmp_path / "suite.yaml", pairs=False, limit=2, generation=REFERENCE, helpfulness=judge)
            evaluate(run.path, suite=suite)
            assert requests[-1]["reasoning_effort"] == effort
    assert column(run.eval_folder / "helpfulness-test.jsonl", "win") == [win, win]
