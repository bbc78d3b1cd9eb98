"""`factual-dpo check`, with a stub verifier whose every verdict is known."""

import csv
import io
import re
import runpy
import shlex
from collections import Counter
from pathlib import Path
from typing import ClassVar
from unittest.mock import patch

import pytest
from typer.testing import CliRunner

from factual_dpo.answers.review import drawn_keys
from factual_dpo.cli.app import app
from factual_dpo.data.tables import read_rows, write_rows
from factual_dpo.errors import UserError
from factual_dpo.storage import read_json
from factual_dpo.verifiers.interface import ScoredAnswer, Verifier
from factual_dpo.verifiers.settings import VERIFIERS
from tests import tiny
from tests.improve import loop
from tests.report.test_build import Page, read_csv

WRONG = "Hello! It was built in 1234. Is there anything else I can help you with?"
COVERAGE = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks/review_coverage.py"))


class YearVerifier(Verifier):
    """A year must be in the evidence. It overlooks all other claims, and breaks down on BROKEN."""

    takes: ClassVar = {"base_url", "extra_body"}
    needs, fails_by_chance = "evidence", True

    def score(self, answers):
        return list(map(self._score, answers))

    def _score(self, answer):
        if "BROKEN" in answer.response:
            return ScoredAnswer(answer.steps, None, "it broke down")
        years = [re.findall(r"\d{4}", step) for step in answer.steps]
        false = [next((year for year in own if year not in answer.evidence), None) for own in years]
        year = loop.year_in(answer.evidence)
        return ScoredAnswer(
            answer.steps,
            [float(not each) for each in false],
            reasons=[each and f"No passage has <b>{each}</b>." for each in false],
            wrong_citations=[number for number, step in enumerate(answer.steps) if "[9]" in step],
            declined=answer.response == loop.SILENT,
            answerable=float(bool(year)),
            right_answer=year or "a guess",
            completeness=year and float(year in answer.response),
        )


def stub_verifier():
    return patch.dict(VERIFIERS, years=f"{__name__}:YearVerifier")


def served(count=60):
    """In turn: an unanswerable question that is declined, a right answer, and a wrong one between courtesies."""
    replies = [[loop.SILENT, f"In {1500 + n}.", WRONG][n % 3] for n in range(count)]
    return [{"Ticket No": n, **row, "response": replies[n]} for n, row in enumerate(loop.logs(count))]


def run_check(file, *flags):
    with stub_verifier():
        words = ["check", str(file), "--verifier=years", "--output_dir", str(file.parent / "out"), *map(str, flags)]
        return CliRunner().invoke(app, words, catch_exceptions=False), file.parent / "out"


@pytest.fixture
def check(tmp_path):
    def call(rows, *flags):
        call.result, call.out = run_check(tiny.write_jsonl(tmp_path / "logs.jsonl", rows), *flags)
        call.table = read_csv(call.out / "answers.csv")
        return read_json(call.out / "check.json")

    return call


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_served_answers_give_the_three_outcomes_a_page_and_a_table(tmp_path, suffix):
    write_rows(file := tmp_path / f"logs.{suffix}", [{"Reply": row.pop("response"), **row} for row in served()])
    result, out = run_check(file, "--columns", "response=Reply")
    assert "20 of 60 answers are hallucinated: 33.3% (95% interval" in result.output
    found = read_json(out / "check.json")
    shares = {part: [round(it["value"], 2) for it in own.values()] for part, own in found["figures"].items()}
    assert shares == {"all": [0.33] * 3, "answerable": [0.5, 0, 0.5], "unanswerable": [0, 1, 0]}
    assert found["completeness"]["interval"][0] < found["completeness"]["value"] == 0.5

    rows = read_csv(out / "answers.csv")
    assert list(rows[0])[:5] == ["Reply", "Ticket No", "question", "passages", "check_outcome"]
    assert [row["check_outcome"] for row in rows] == ["declined", "right", "hallucinated"] * 20
    assert [row["Reply"] for row in rows] == [row["response"] for row in served()]
    assert (rows[2]["check_failed_sentences"], rows[2]["check_expected"]) == ("It was built in 1234.", "1502")
    assert rows[2]["check_reasons"] == "No passage has <b>1234</b>." and not rows[1]["check_reasons"]
    assert not rows[0]["check_expected"]  # no guess where the evidence is silent

    page = (out / "index.html").read_text()
    assert page.count("Hello! <mark>It was built in 1234.</mark> Is there") == 20 and loop.passage(59) in page
    assert Page(out / "index.html").text.count(rows[2]["check_reasons"]) == 20


def test_wrong_citations_copying_and_the_worst_questions(check):
    _, right, wrong, *_ = rows = served(6)
    copied = right | {"response": loop.passage(1)}
    again = wrong | {"question": wrong["question"].upper(), "passages": ["Another passage."]}
    found = check([right | {"response": "In 1501 [9]."}, copied, rows[5], rows[5], wrong, wrong, again, rows[0]])
    assert found["wrong_citations"] == 1 and found["copied"] == pytest.approx(1 / 7)
    assert (check.table[0]["check_outcome"], check.table[0]["check_wrong_citations"]) == ("right", "In 1501 [9].")
    worst = [(each["question"], each["hallucinated"]) for each in found["worst_questions"]]
    assert worst == [(wrong["question"], 3), (rows[5]["question"], 2)]


def test_a_model_answers_anew_and_the_last_line_is_a_command_that_runs(tmp_path, tiny_model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    loop.script_answers(monkeypatch, loop.perfect, loop.perfect)
    file = tiny.write_jsonl(tmp_path / "my 'logs' $(x).jsonl", [row | {"response": "old"} for row in served()])
    flags = ["--prompt_template", "Read {evidence}\nand say: {question}", "--by=Ticket No", "--max_hallucinated=0"]
    flags += ["--review=review.csv", "--verifier_url=http://127.0.0.1:9/v1", '--verifier_extra_body={"key": "SECRET"}']
    result, out = run_check(file, "--model", tiny_model("smollm2"), *flags)
    rows, printed = read_csv(out / "answers.csv"), result.output
    assert "0 of 60" in printed and (rows[1]["response"], rows[1]["check_response"]) == ("old", "In 1501.")
    assert "SECRET" not in printed + "".join(each.read_text() for each in tmp_path.rglob("*") if each.is_file())
    judge(Path("review.csv"), lambda _: "yes")
    with stub_verifier():
        words = shlex.split(printed[printed.rindex("factual-dpo improve") :])
        planned = CliRunner().invoke(app, [*words[1:], "--dry_run"], catch_exceptions=False)
    assert planned.exit_code == 0 and "and say: When was tower" in planned.output and "--review=review.csv" in words


def test_repeats_of_one_question_do_not_narrow_the_interval(check):
    often, once = (check(rows)["figures"]["all"]["hallucinated"]["interval"] for rows in (served() * 10, served()))
    assert often == pytest.approx(once)


def test_a_few_common_questions_that_agree_do_not_narrow_it_either(check):
    rows = served(90)
    low, high = check(rows + [rows[1], rows[4]] * 45)["figures"]["all"]["hallucinated"]["interval"]
    assert low < 0.02 and high > 1 / 3  # the rate of the questions, each taken once


def test_answers_without_a_score_and_rows_without_an_answer_are_counted_apart(check):
    rows = served(6)
    found = check([*rows[1:], rows[0] | {"response": "BROKEN"}, *[rows[0] | {"response": None}] * 7])
    assert (found["unscored"], found["without_answer"]) == ({"it broke down": 1}, 7)
    assert "2 of 5 answers" in check.result.output
    assert [row["check_outcome"] for row in check.table[5:7]] == ["unscored", "no answer"]
    with pytest.raises(UserError, match="Most answers have no score"):
        check([rows[0] | {"response": "BROKEN"}, *[rows[0] | {"response": None}] * 7])


@pytest.mark.parametrize(
    ("extra", "limit", "code"), [([], 0.05, 0), ([], 0.049, 3), (["BROKEN"], 0.06, 3), ([None] * 9, 0.05, 0)]
)
def test_the_gate_fails_above_its_limit_and_on_what_is_unscored(check, extra, limit, code):
    row = served(2)[1]
    found = check(
        [row | {"response": text} for text in (WRONG, *["In 1501."] * 19, *extra)], "--max_hallucinated", limit
    )
    assert (check.result.exit_code, found["gate"]["passed"]) == (code, not code)


@pytest.mark.parametrize(
    ("column", "cells", "groups"),
    [
        ("Model", ["a", "b", "b", None, " "], {"b": 2, "a": 1, "(no value)": 2}),
        ("meta.llm.0", [{"llm": [3]}, '{"llm": [3.0]}', {"llm": []}, 7], {"3": 2, "(no value)": 2}),
        ("at", ["2025-02-01T00:10:00Z", "2025-01-31 23:00", "2025/02/03"], {"2025-01": 1, "2025-02": 2}),
        ("at", [1738368000, 1738367999000, "1738368000.5", None], {"2025-01": 1, "2025-02": 2, "(no value)": 1}),
        ("user_id", [1738368000, 1738368001], {"1738368000": 1, "1738368001": 1}),
        ("user", range(40), dict.fromkeys(map(str, range(36)), 1) | {"(4 others)": 4}),
    ],
)
def test_rates_by_a_column(check, column, cells, groups):
    rows = [row | {column.partition(".")[0].lower(): cell} for row, cell in zip(served(), cells, strict=False)]
    found = check(rows, "--by", column)["by"]["groups"]
    assert [(name, own["right"]["items"]) for name, own in found.items()] == list(groups.items())


def test_by_month_finds_the_timestamp_and_a_group_may_be_all_unscored(check):
    rows = [row | {"created": f"2025-0{number + 1}-09"} for number, row in enumerate(served(3))]
    found = check([rows[0] | {"response": "BROKEN"}, *rows[1:]], "--by=month")["by"]["groups"]
    assert [own["hallucinated"]["value"] for own in found.values()] == [None, 0, 1]
    with pytest.raises(UserError, match=r"modle.*`created`"):
        check(rows, "--by=modle")
    with pytest.raises(UserError, match=r"in `created`, `closed`"):
        check([row | {"closed": "2025-12-01"} for row in rows], "--by=month")


def test_the_log_is_read_once_and_the_users_columns_are_kept(check, tmp_path, monkeypatch):
    def rotate(self, answers, score=YearVerifier.score):
        tiny.write_jsonl(tmp_path / "logs.jsonl", served(9)[4:])
        return score(self, answers)

    monkeypatch.setattr(YearVerifier, "score", rotate)
    own = {"check_outcome": "mine", "original_check_outcome": "older", "format_version": 7}
    check([row | own for row in served(3)])
    names = "Ticket No", "check_outcome", "original_original_check_outcome", "original_check_outcome", "format_version"
    assert [check.table[2][name] for name in names] == ["2", "hallucinated", "mine", "older", "7"]


def test_text_stays_text(check, tmp_path):
    markup = '=<script>alert("x")</script> {{ 7 * 7 }} 9999'
    row = {"question": markup, "evidence": markup[:-1], "response": markup, "<i>": markup}
    check([row, row], "--by=<i>", "--review", tmp_path / "review.csv")
    assert not Page(check.out / "index.html").tags & {"script", "i"} and markup in Page(check.out / "index.html").text
    for file in (check.out / "answers.csv", tmp_path / "review.csv"):
        with file.open(encoding="utf-8-sig") as table:
            assert not any(cell.startswith("=") for row in csv.reader(table) for cell in row)


def test_a_missing_column_is_named_and_no_file_of_the_users_is_replaced(check, tmp_path):
    with pytest.raises(UserError, match=r"no column `response`.*`Said`"):
        check([{"Said": row.pop("response"), **row} for row in served(3)])
    with pytest.raises(UserError, match="no column `evidence`"):
        check([{"question": "Who?", "response": "Ann."}])
    with pytest.raises(UserError, match="would replace the input"):
        check(served(3), "--review", tmp_path / "out/answers.csv")
    (tmp_path / "out").mkdir(exist_ok=True)
    (tmp_path / "out/answers.csv").write_text("mine")
    with pytest.raises(UserError, match="did not write"):
        check(served(3))
    assert (tmp_path / "out/answers.csv").read_text() == "mine"


def test_a_logs_own_steps_do_not_stand_in_for_its_response(check):
    check([served(3)[2] | {"steps": ["search ran", "done"]}])
    assert check.table[0]["check_failed_sentences"] == "It was built in 1234."


def judge(file, mark):
    write_rows(file, [row | {"correct": mark(row["response"])} for row in read_rows(file)])


def truthfully(response):
    return "no" if "1234" in response or "gold" in response else "yes"


def with_overlooked(count):
    """Half are hallucinated, and the verifier sees a third."""
    return [row | ({"response": "It is of gold."} if row["Ticket No"] % 6 == 1 else {}) for row in served(count)]


def test_a_review_replaces_verdicts_corrects_the_rate_and_decides_the_gate(check, tmp_path):
    flags = "--review", (file := tmp_path / "review.csv"), "--max_hallucinated=0.42"
    assert check(with_overlooked(300), *flags)["corrected"] is None and check.result.exit_code == 0
    sample = read_rows(file)
    assert len(sample) == 100 and list(sample[0]) == ["id", "prompt", "evidence", "response", "correct"]
    judge(file, truthfully)
    marked, missed = file.read_bytes(), sum("gold" in row["response"] for row in sample)

    found = check(with_overlooked(300), *flags)
    corrected, (low, high) = found["corrected"], found["corrected"]["interval"]
    passed = sum("1234" not in row["response"] for row in sample)
    assert corrected["value"] == pytest.approx(1 / 3 + 2 / 3 * missed / passed) and 1 / 3 < low < 0.5 < high
    assert (corrected["missed"], corrected["false_alarms"], check.result.exit_code) == (missed, 0, 3)
    assert found["figures"]["all"]["hallucinated"]["value"] == pytest.approx((100 + missed) / 300)
    assert sum(bool(row["check_reviewed"]) for row in check.table) == 100 and file.read_bytes() == marked
    assert "<mark>It is of gold" not in (check.out / "index.html").read_text()


def test_a_verdict_holds_for_each_repeat_and_for_an_unscored_answer(check, tmp_path):
    rows = served(3)
    rows = [*[rows[2]] * 7, rows[1] | {"response": "BROKEN"}, rows[1] | {"response": "Keine Ahnung."}, rows[0]]
    check(rows, "--review", file := tmp_path / "review.csv")
    judge(file, lambda text: {WRONG: "yes", "BROKEN": "no", "Keine Ahnung.": "declined"}.get(text, "yes"))
    found = check(rows, "--review", file)
    assert [row["check_outcome"] for row in check.table] == [*["right"] * 7, "hallucinated", "declined", "declined"]
    assert found["corrected"]["value"] == pytest.approx(0.1) and not found["unscored"]


@pytest.mark.parametrize("is_appended", [True, False])
def test_the_sample_does_not_vouch_for_answers_that_came_later(check, tmp_path, is_appended):
    check(served(), "--review", file := tmp_path / "review.csv", "--review_size=45")
    judge(file, lambda _: "yes")
    later = served(120)[62::3]
    found = check(served() + later if is_appended else later + served(), "--review", file, "--max_hallucinated=0.1")
    assert found["corrected"]["later"] == 20 and found["corrected"]["interval"][1] > 0.25 == found["gate"]["rate"]
    with pytest.raises(UserError, match="No marked answer"):
        check(later, "--review", file)


@pytest.mark.parametrize(
    ("encoding", "separator", "yes", "no"),
    [("cp1252", ";", "WAHR", "FALSCH"), ("utf-16", "\t", "Y", "n "), ("utf-8", ",", "1", "0")],
)
def test_a_review_is_read_as_spreadsheets_save_it(check, tmp_path, encoding, separator, yes, no):
    rows = [row | {"passages": ["Café. " * 6000 + row["passages"][0]]} for row in served(4)]
    check(rows, "--review", file := tmp_path / "review.csv")
    sample = sorted(read_csv(file), key=lambda row: row["response"])
    assert max(len(cell) for row in sample for cell in row.values()) < 32_767
    assert all(" ".join(row.values()).count("Café") == 6000 for row in sample)
    lines = [[mark, "my\nnote", row["evidence"], row["id"]] for mark, row in zip([yes, no, ""], sample, strict=False)]
    csv.writer(text := io.StringIO(), delimiter=separator).writerows(
        [["Table 1"], ["Correct", "", "", "ID"], *lines, []]
    )
    file.write_bytes(text.getvalue().encode(encoding))
    check(rows, "--review", file)
    assert [row["check_outcome"] for row in check.table] == ["declined", "hallucinated", "right", "declined"]


@pytest.mark.parametrize(
    ("marks", "words"), [([""], "no marks yet"), (["yes", "maybe"], "row 3.*maybe"), (["no", ""], "only hallucinated")]
)
def test_a_review_that_cannot_be_trusted_is_refused(check, tmp_path, marks, words):
    check(served(9), "--review", file := tmp_path / "review.csv")
    cells = iter(marks * 9)
    judge(file, lambda _: next(cells))
    with pytest.raises(UserError, match=words):
        check(served(9), "--review", file)


def test_rows_are_drawn_uniformly():
    drawn = Counter(drawn_keys(["common"] * 3 + ["rare"], 1, str(name))[0] for name in range(2000))
    assert drawn["common"] / 2000 == pytest.approx(0.75, abs=0.03)


@pytest.mark.parametrize(
    "case", [(0.02, (0.9, 0.0), 20, "distinct answers"), (0.3, (0.4, 0.15), 60, "repeated answers")]
)
def test_the_corrected_interval_covers_where_the_verifier_is_biased(case):
    found = COVERAGE["measure"](COVERAGE["Case"](*case, answers=400), 150)
    assert min(found["log"], found["population"]) >= 0.95 and abs(found["bias"]) < 0.015 and found["width"] < 0.3
