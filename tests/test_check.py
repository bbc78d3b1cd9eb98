"""`factual-dpo check`, with a scripted reader."""

import csv
import shlex
from unittest.mock import Mock

import pytest
from typer.testing import CliRunner

from factual_dpo.cli.app import app
from factual_dpo.data.tables import write_rows
from factual_dpo.errors import UserError
from factual_dpo.storage import read_json
from factual_dpo.verifiers.reader import ReaderVerifier, Reading
from factual_dpo.verifiers.settings import verifier_settings
from tests import tiny
from tests.improve import loop
from tests.parts import grade
from tests.report.test_build import Page, read_csv
from tests.scripted_chat import by_sentence, scripted_chat, sentences_of

WRONG = "Hello! It was built in 1234. Is there anything else I can help you with?"


def served(count=60):
    """In turn: an unanswerable question that is declined, a right answer, and a wrong one between courtesies."""
    replies = [[loop.SILENT, f"In {1500 + n}.", WRONG][n % 3] for n in range(count)]
    return [{"Ticket No": n, **row, "Reply": replies[n]} for n, row in enumerate(loop.logs(count))]


def run_check(file, *flags, script=loop.read_well):
    with loop.scripted_reader(script) as (reader, requests):
        verifier = [
            "--verifier=reader",
            "--verifier_model=reader",
            f"--verifier_url={reader['base_url']}",
            "--retries=0",
        ]
        words = ["check", str(file), *verifier, "--output_dir", str(file.parent / "out"), *flags]
        return CliRunner().invoke(app, words, catch_exceptions=False).output, file.parent / "out", requests


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_served_answers_give_the_three_outcomes_a_page_and_a_table(tmp_path, suffix):
    write_rows(file := tmp_path / f"logs.{suffix}", served())
    printed, out, requests = run_check(file, "--columns", "response=Reply")
    assert "20 of 60 answers are hallucinated: 33.3% (95% interval" in printed and len(requests) == 60
    figures = read_json(out / "check.json")["figures"]
    shares = {part: [round(it["value"], 2) for it in own.values()] for part, own in figures.items()}
    assert shares == {"all": [0.33] * 3, "answerable": [0.5, 0, 0.5], "unanswerable": [0, 1, 0]}

    rows = read_csv(out / "answers.csv")
    assert list(rows[0])[:5] == ["Ticket No", "question", "passages", "Reply", "check_outcome"]
    assert [row["check_outcome"] for row in rows] == ["declined", "right", "hallucinated"] * 20
    assert [row["Reply"] for row in rows] == [row["Reply"] for row in served()]
    assert (rows[2]["check_failed_sentences"], rows[2]["check_expected"]) == ("It was built in 1234.", "1502")

    page = (out / "index.html").read_text()
    assert page.count("Hello! <mark>It was built in 1234.</mark> Is there") == 20 and loop.passage(59) in page


def test_a_model_answers_anew_and_the_last_line_is_a_command_that_runs(tmp_path, tiny_model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    loop.script_answers(monkeypatch, loop.perfect, loop.perfect)
    file = tiny.write_jsonl(tmp_path / "my 'logs' $(x).jsonl", [row | {"response": "old"} for row in served()])
    template = "Read {evidence}\nand say: {question}"
    printed, out, _ = run_check(file, "--model", tiny_model("smollm2"), "--prompt_template", template)
    rows = read_csv(out / "answers.csv")
    assert "0 of 60" in printed and (rows[1]["response"], rows[1]["check_response"]) == ("old", "In 1501.")
    words = shlex.split(printed[printed.rindex("factual-dpo improve") :])
    planned = CliRunner().invoke(app, [*words[1:], "--dry_run"], catch_exceptions=False)
    assert planned.exit_code == 0 and "and say: When was tower" in planned.output


def test_repeats_of_one_question_do_not_narrow_the_interval(tmp_path):
    def interval(name, rows):
        _, out, _ = run_check(tiny.write_jsonl(tmp_path / name / "logs.jsonl", rows), "--columns=response=Reply")
        return read_json(out / "check.json")["figures"]["all"]["hallucinated"]["interval"]

    assert interval("often", served() * 10) == pytest.approx(interval("once", served()))


def test_an_answer_without_a_score_is_counted_apart(tmp_path):
    file = tiny.write_jsonl(tmp_path / "logs.jsonl", served(6))
    fail_one = lambda request: 400 if "tower 2 " in str(request) else loop.read_well(request)  # noqa: E731
    printed, out, _ = run_check(file, "--columns=response=Reply", script=fail_one)
    assert "1 of 5 answers" in printed and "unscored and left out: 1 ×" in printed
    assert read_csv(out / "answers.csv")[2]["check_outcome"] == "unscored"
    with pytest.raises(UserError, match="Most answers have no score"):
        run_check(file, "--columns=response=Reply", "--cache_tag=new", script=lambda _: 400)


def test_a_readers_guess_is_not_given_as_the_answer_to_an_unanswerable_question(monkeypatch):
    def expected(answerable):
        monkeypatch.setattr(ReaderVerifier, "_reader", Mock(read=lambda _: [Reading(answerable, "a guess")]))
        row = {"prompt": f"Is it {answerable}?", "evidence": "Only a guess.", "response": "No."}
        return grade(verifier_settings("reader"), [row])[0].right_answer

    assert (expected(0.9), expected(0.1)) == ("a guess", None)


def test_text_stays_text(tmp_path):
    markup = '=<script>alert("x")</script> {{ 7 * 7 }} 99'
    file = tiny.write_jsonl(tmp_path / "<i>.jsonl", [{"question": markup, "evidence": markup, "response": markup}])
    _, out, _ = run_check(file)
    assert not Page(out / "index.html").tags & {"script", "i"} and markup in Page(out / "index.html").text
    with (out / "answers.csv").open(encoding="utf-8-sig") as table:
        assert not any(cell.startswith("=") for row in csv.reader(table) for cell in row)


def test_a_missing_column_is_named_and_no_file_of_the_users_is_replaced(tmp_path):
    file = tiny.write_jsonl(tmp_path / "logs.jsonl", served(3))
    with pytest.raises(UserError, match=r"no column `response`.*`Reply`.*--model"):
        run_check(file)
    with pytest.raises(UserError, match="no column `evidence`"):
        run_check(tiny.write_jsonl(tmp_path / "bare.jsonl", [{"question": "Who?", "response": "Ann."}]))
    (tmp_path / "out").mkdir()
    (tmp_path / "out/answers.csv").write_text("mine")
    with pytest.raises(UserError, match="did not write"):
        run_check(file, "--columns=response=Reply")
    assert (tmp_path / "out/answers.csv").read_text() == "mine"


def test_a_logs_own_steps_do_not_stand_in_for_its_response(tmp_path):
    row = {"question": "When?", "evidence": "In 14 days.", "response": "In 99 days.", "steps": ["search ran", "done"]}
    with scripted_chat(by_sentence(lambda _: "contradicted")) as (url, requests):
        flags = ["--verifier=judge", "--verifier_model=judge", f"--verifier_url={url}", f"--output_dir={tmp_path}/out"]
        CliRunner().invoke(app, ["check", str(tiny.write_jsonl(tmp_path / "log.jsonl", [row])), *flags])
    assert sentences_of(requests[-1]) == ["In 99 days."]
