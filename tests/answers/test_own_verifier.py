"""`--verifier package.module:function`, in every command."""

import json
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from factual_dpo import build_pairs, build_report, evaluate, export, improve_model, label_pairs, score_file
from factual_dpo.cli.app import app
from factual_dpo.data.tables import read_rows
from factual_dpo.errors import UserError
from factual_dpo.improve import run
from factual_dpo.storage import read_records
from tests import tiny
from tests.improve import loop
from tests.own_code import forget_modules_in
from tests.own_code import own_folder as own_folder

MINE = "my_checks:verify"
SOURCE = """
import re

open("imports.log", "a").write("imported\\n")


def verify(question, evidence, response):
    open("calls.log", "a").write(repr((question, evidence, response)) + "\\n")
    if "boom" in response:
        raise RuntimeError("the index is down")
    known = " ".join(evidence)
    return {
        "false_spans": [found.span() for found in re.finditer(r"\\d+", response) if found[0] not in known],
        "declined": "nicht" in response or "not say" in response,
        "completeness": 0.5 if "days" in response else 0.0,
        "answerable": "built in" in known or "days" in known,
    }
"""
ASKED = {"question": "How long do refunds take?", "passages": ["Refunds take 14 days.", "We ship to Ghent."]}
RESPONSES = ["Hello Ann! 14 days [14].", "Refunds take 30 days, or 45.", "Das steht nicht da.", "boom", ""]


@pytest.fixture(autouse=True)
def module(own_folder):
    Path("my_checks.py").write_text(SOURCE)
    tiny.write_jsonl(own_folder / "log.jsonl", [ASKED | {"response": response} for response in RESPONSES])


def calls():
    return [eval(line) for line in Path("calls.log").read_text().splitlines()]


def invoke(*words):
    return CliRunner().invoke(app, list(words), catch_exceptions=False).output


def test_check_takes_its_word_and_shows_its_exception():
    output = invoke("check", "log.jsonl", "--verifier", MINE)
    rows = read_rows("runs/check/answers.csv")
    assert [row["check_outcome"] for row in rows] == ["right", "hallucinated", "declined", "unscored", "declined"]
    assert rows[1]["check_failed_sentences"] == "30\n45" and float(rows[1]["check_completeness"]) == 0.5
    assert calls()[0] == (ASKED["question"], ASKED["passages"], RESPONSES[0])
    for shown in (output, rows[3]["check_error"], Path("runs/check/index.html").read_text()):
        assert "RuntimeError: the index is down (my_checks.py, line 10)" in shown


def test_its_scores_are_cached_by_its_source_and_its_exceptions_are_not():
    def asked_for():
        Path("calls.log").write_text("")
        score_file("log.jsonl", "scores.jsonl", verifier=MINE)
        return [response for *_, response in calls()]

    assert asked_for() == RESPONSES[:4]
    assert asked_for() == ["boom"]
    Path("my_checks.py").write_text(SOURCE.replace("not in known", "    in known"))
    assert asked_for() == RESPONSES[:4]
    assert read_rows("scores.jsonl")[1]["step_scores"] == [1]


def test_its_spans_reach_the_labels_by_every_way():
    score_file("log.jsonl", "scores.jsonl", verifier=MINE)
    build_pairs("scores.jsonl", "a.jsonl", groups=True)
    build_pairs("log.jsonl", "b.jsonl", groups=True, verifier=MINE)
    group = {"prompt": "?", **ASKED, "answers": [{"response": response} for response in RESPONSES[:4]]}
    label_pairs(tiny.write_jsonl(Path("groups.jsonl"), [group]), "c.jsonl", verifier=MINE)
    for file in ("a.jsonl", "b.jsonl", "c.jsonl"):
        (row,) = read_rows(file)
        labels = [(answer["h"], answer["false_spans"]) for answer in row["answers"]]
        assert labels == [(0, []), (1, [[13, 15], [25, 27]]), (1, [[0, 19]])] and row["label_verifier"] == MINE
        assert "the index is down" in read_rows(f"unscored/{file}")[0]["score_error"]


@pytest.mark.parametrize(
    ("returned", "response", "outcome", "told"),
    [
        ({"false_spans": []}, "I don't know.", "declined", None),
        ({"false_spans": [], "declined": False}, "I don't know.", "right", None),
        ({"false_spans": [[14, 16]], "declined": True}, "I don't know. 30?", "hallucinated", "30"),
        ({"false_spans": [[4, 9], [0, 2], [6, 13]]}, "Hi, it is 30.", "hallucinated", "Hi\nit is 30."),
        (None, "30", "unscored", "returned a NoneType"),
        ({"declined": True}, "30", "unscored", "`false_spans` is missing"),
        ({"false_spans": [], "decline": True}, "30", "unscored", "Did you mean `declined`"),
        ({"false_spans": [0, 2]}, "30", "unscored", "`false_spans`"),
        ({"false_spans": [[0, 3]]}, "30", "unscored", "not a stretch"),
        ({"false_spans": [], "completeness": 50}, "30", "unscored", "`completeness`"),
    ],
)
def test_what_it_may_return(returned, response, outcome, told):
    Path("fixed.py").write_text(f"def verify(q, e, r):\n    return {{'false_spans': []}} if r == 'ok' else {returned}")
    tiny.write_jsonl(Path("log.jsonl"), [ASKED | {"response": text} for text in (response, "ok")])
    invoke("check", "log.jsonl", "--verifier", "fixed:verify")
    row = read_rows("runs/check/answers.csv")[0]
    assert row["check_outcome"] == outcome
    assert told in row["check_error"] if outcome == "unscored" else (row["check_failed_sentences"] or None) == told


def test_a_wrong_path_is_refused_before_a_model_answers():
    with pytest.raises(UserError, match="Did you mean `verify`"):
        build_pairs("log.jsonl", "pairs.jsonl", model="no/such-model", verifier="my_checks:verifi")


def test_improve_trains_by_it_and_its_folder_never_runs_it_unasked(own_folder, tiny_model, monkeypatch):
    monkeypatch.setattr(run, "run_locally", loop.in_this_process)
    loop.script_answers(monkeypatch, lambda _: "In 1234.", loop.perfect)
    rows = [row | {"answer": loop.year_in(row["passages"][0])} for row in loop.logs(30)]
    options = loop.options(own_folder, tiny_model("smollm2"), rows, max_steps=1) | {"lambdas": [0], "verifier": MINE}
    assert improve_model(**options).exit_code == 0
    for group in read_records(Path("out/improve/round-1/train.jsonl")):
        (sample,) = (answer for answer in group["answers"] if answer["origin"] == "sample")
        assert (sample["response"], sample["h"], sample["false_spans"]) == ("In 1234.", 1, [[3, 7]])
    (verdict,) = json.loads(Path("out/report/verdict.json").read_text())["models"]
    assert verdict["ship"] == "lambda-0" and "Completeness" in Path("out/report/index.html").read_text()

    forget_modules_in(own_folder)
    Path("imports.log").unlink()
    build_report("out"), export("out", output_dir="shipped"), invoke("status", "out")
    for target in ("out", next(Path("out").glob("*/lambda-0/seed-0"))):
        with pytest.raises(UserError, match=f"add `--verifier {MINE}`"):
            evaluate(target)
    assert not Path("imports.log").exists()
    before = len(calls())
    invoke("eval", "out", "--verifier", MINE)
    assert Path("imports.log").exists() and len(calls()) == before

    Path("my_checks.py").write_text(SOURCE.replace("0.5 if", "0.7 if"))
    with pytest.raises(UserError, match="labelled otherwise:\n  the verifier"):
        improve_model(**options)


def test_eval_and_check_share_their_replies_and_their_scores(tiny_model, monkeypatch):
    asked = []
    loop.script_answers(monkeypatch, lambda prompt: asked.append(prompt) or "It takes 30 days.", None)
    invoke("check", "log.jsonl", "--verifier", MINE, "--model", tiny_model())
    suite = {"pairs": False, "generation": {"prompts": {"test": "log.jsonl"}, "verifier": {"kind": MINE}}}
    Path("suite.yaml").write_text(yaml.safe_dump(suite))
    (summary,) = evaluate(tiny_model(), suite="suite.yaml", output_dir="measured").values()
    figures = summary["sections"]["generation-test"]
    assert (figures["hallucinated"]["value"], figures["completeness"]["value"]) == (1, 0.5)
    assert len(asked) == len(calls()) == 1
