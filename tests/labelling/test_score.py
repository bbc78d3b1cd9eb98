import os
import subprocess
import sys
import threading

import pytest
from typer.testing import CliRunner

from factual_dpo.cli.app import app
from factual_dpo.data.tables import read_rows, write_rows
from factual_dpo.errors import UserError
from factual_dpo.labelling.score import score_file
from factual_dpo.models.settings import AtEndpoint
from factual_dpo.verifiers.nli import NliVerifier
from tests.scripted_chat import data_of, judge_at, rate_as_written, scripted_chat, sentences_of
from tests.tiny import write_jsonl
from tests.tiny_nli import save_nli_model

ROWS = [
    {"prompt": f"Q{n}", "response": f"{n} kings.  Rome is old.", "evidence": "Rome is old.", "mine": f"00{n}"}
    for n in range(10)
]


@pytest.fixture
def answers(tmp_path):
    return write_jsonl(tmp_path / "answers.jsonl", ROWS)


@pytest.fixture(scope="module")
def nli(tmp_path_factory):
    return {"kind": "nli", "model": save_nli_model(tmp_path_factory.mktemp("nli")), "batch_size": 1}


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_rows_gain_steps_offsets_and_scores_and_keep_their_columns(tmp_path, nli, suffix):
    source, output = tmp_path / f"in.{suffix}", tmp_path / f"out.{suffix}"
    write_rows(source, [*ROWS[:2], ROWS[2] | {"response": " "}])
    assert score_file(source, output, verifier=nli)["unscored"] == {"the answer is empty, so it has no steps": 1}
    first, _, empty = read_rows(output)
    assert ROWS[0].items() <= first.items() and first["steps"] == ["0 kings.", "Rome is old."]
    assert str(first["step_offsets"]) == "[[0, 8], [10, 22]]" and len(first["step_scores"]) == 2
    assert empty["step_scores"] is None and "no steps" in empty["score_error"]


def test_given_steps_are_kept(tmp_path, nli):
    source = write_jsonl(tmp_path / "in.jsonl", [{"problem": "Q", "steps": ["One. Two.", "Three."], "evidence": "So."}])
    score_file(source, tmp_path / "out.jsonl", verifier=nli)
    (row,) = read_rows(tmp_path / "out.jsonl")
    assert (row["prompt"], row["steps"], len(row["step_scores"])) == ("Q", ["One. Two.", "Three."], 2)


def test_shards_give_one_processs_file(tmp_path, answers, nli, monkeypatch):
    score_file(answers, tmp_path / "one.jsonl", verifier=nli | {"cache_dir": tmp_path / "a"})
    for shard in ("0/3", "1/3", "2/3"):
        score_file(answers, tmp_path / "shards.jsonl", verifier=nli, shard=shard)
    assert not (tmp_path / "shards.jsonl").exists()
    monkeypatch.setattr(NliVerifier, "open", None)  # collecting loads no model
    score_file(answers, tmp_path / "shards.jsonl", verifier=nli)
    assert read_rows(tmp_path / "one.jsonl") == read_rows(tmp_path / "shards.jsonl")


def test_new_weights_at_the_same_path_are_scored_anew(tmp_path, answers):
    scores = []
    for labels in (("entailment", "other"), ("other", "entailment")):
        verifier = {"kind": "nli", "model": save_nli_model(tmp_path / "nli", labels)}
        score_file(answers, tmp_path / "out.jsonl", verifier=verifier)
        scores.append(read_rows(tmp_path / "out.jsonl")[0]["step_scores"])
    assert scores[0] != scores[1]


def test_a_killed_job_resumes_without_paying_twice_and_writes_no_key(tmp_path, answers, private_cache, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-made-up")
    output, stalled, released = tmp_path / "out.jsonl", threading.Event(), threading.Event()

    def script(request):
        if sentences_of(request) and data_of(request)["question"] == "Q6" and not released.is_set():
            stalled.set()
            released.wait(120)
        return rate_as_written(request)

    with scripted_chat(script) as (url, requests):
        arguments = ["score", str(answers), "--output", str(output), "--verifier", "judge"]
        arguments += ["--verifier_model", "judge", "--verifier_url", url, "--concurrency", "1"]
        job = subprocess.Popen([sys.executable, "-m", "factual_dpo", *arguments])
        try:
            assert stalled.wait(120)
        finally:
            job.kill()
            job.wait()
            released.set()
        assert not output.exists()
        assert "Scored 10 of 10" in CliRunner().invoke(app, arguments, catch_exceptions=False).output
    asked = [data_of(request)["question"] for request in requests]
    assert asked == [f"Q{n}" for n in [*range(10), 0, 1, 2, 3, 4, 5, 6, 6, 7, 8, 9]]
    assert [row["factuality_score"] for row in read_rows(output)] == list(range(10))
    assert requests[0]["authorization"] == "Bearer sk-made-up"
    files = [file for folder in (tmp_path, private_cache) for file in folder.rglob("*") if file.is_file()]
    assert not any(b"sk-made-up" in file.read_bytes() for file in files)


def test_only_failed_calls_are_made_again(tmp_path, answers):
    failing = {"Q3"}
    with scripted_chat(lambda ask: 500 if data_of(ask)["question"] in failing else rate_as_written(ask)) as (
        url,
        asked,
    ):
        assert sum(score_file(answers, tmp_path / "o.jsonl", verifier=judge_at(url))["unscored"].values()) == 1
        failing.clear()
        assert score_file(answers, tmp_path / "o.jsonl", verifier=judge_at(url))["unscored"] == {}
    assert len(asked) == 22  # each row's two calls, and those of Q3 again


def test_the_commands_given_to_slurm_make_the_file(tmp_path, answers, nli, monkeypatch):
    jobs = {}
    monkeypatch.setattr("factual_dpo.sweep.slurm.submit_array", lambda command, **rest: jobs.update(rest, each=command))
    output = tmp_path / "a folder" / "out.jsonl"
    flags = ["--verifier", "nli", "--verifier_model", nli["model"], "--steps", "whole", "--columns", "evidence=mine"]
    flags += ["--output", str(output), "--slurm", "cluster.yaml", "--shards", "2"]
    CliRunner().invoke(app, ["score", str(answers), *flags], catch_exceptions=False)
    monkeypatch.setenv("FACTUAL_DPO_CACHE", str(tmp_path / "another node's"))
    for task in range(jobs["count"]):
        CliRunner().invoke(app, [*jobs["each"][3:], "--shard", f"{task}/2"], catch_exceptions=False)
    monkeypatch.setattr(NliVerifier, "open", None)
    CliRunner().invoke(app, jobs["then"][3:], catch_exceptions=False)
    assert [(len(row["step_scores"]), row["evidence"]) for row in read_rows(output)] == [
        (1, row["mine"]) for row in ROWS
    ]
    assert not (tmp_path / "another node's").exists()


def test_an_extra_body_reaches_slurms_jobs_and_not_their_scripts(tmp_path, answers, monkeypatch):
    jobs = {}
    monkeypatch.setattr("factual_dpo.sweep.slurm.submit_array", lambda command, **rest: jobs.update(rest))
    monkeypatch.setattr("factual_dpo.verifiers.settings.VerifierSettings.fetch", lambda _: None)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    flags = ["--verifier=judge", "--verifier_model=judge", "--verifier_url=http://127.0.0.1:9/v1", "--slurm=c.yaml"]
    flags += ['--verifier_extra_body={"key": "SECRET"}', "--columns=evidence=mine", f"--output={tmp_path}/out.jsonl"]
    CliRunner().invoke(app, ["score", str(answers), *flags], catch_exceptions=False)
    (body,) = (word.partition("=")[2] for word in jobs["then"] if word.startswith("--verifier_extra_body"))
    given = {"base_url": "http://127.0.0.1:9/v1", "extra_body": body}
    assert "SECRET" not in str(jobs) and AtEndpoint.of(given).extra_body == {"key": "SECRET"}
    del os.environ[body[1:]]
    with pytest.raises(UserError, match=body[1:]):
        AtEndpoint.of(given)


@pytest.mark.parametrize(
    ("row", "options", "words"),
    [
        ({"prompt": "Q", "response": "A"}, {}, "line 1.*--columns answer=YOURS"),
        ({"prompt": "Q", "reply": "A", "answer": "A"}, {}, "--columns response=YOURS"),
        ({"prompt": " ", "response": "A", "answer": "A"}, {}, "`prompt` is empty"),
        ({"prompt": "Q", "steps": "A", "answer": "A"}, {}, "list of texts"),
        ({"prompt": "Q", "response": "", "answer": "A"}, {}, "No answer could be scored.*no steps"),
        ({"prompt": "Q", "response": "A", "answer": "A"}, {"shard": "4/4"}, "count from 0"),
        ({"prompt": "Q", "response": "A", "answer": "A"}, {"output": "in.jsonl"}, "would replace the input"),
        ({"prompt": "Q", "response": "A", "answer": "A"}, {"output": "out.txt"}, "ends in .jsonl"),
    ],
)
def test_bad_input_is_named(tmp_path, monkeypatch, row, options, words):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=words):
        score_file(write_jsonl(tmp_path / "in.jsonl", [row]), **{"output": "out.jsonl"} | options, verifier="reference")
    assert [file.name for file in tmp_path.iterdir()] == ["in.jsonl"]
