import json

from typer.testing import CliRunner

from factual_dpo.cli.app import app
from tests import tiny


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


def test_audit_prints_a_table_or_json(tmp_path):
    rows = [{"question": "[red]a?", "chosen": "x", "rejected": "x", "h_w": 0, "h_l": 1}]
    arguments = ["audit", tiny.write_jsonl(tmp_path / "[red]\x1b.jsonl", rows), "--columns", "prompt=question"]
    text = command(*arguments)
    assert "h_w,h_l = 0,1" in text
    assert f"warning: Rows with identical answers: 1, the first at {tmp_path}/[red]\\x1b.jsonl, line 1" in text
    figures = json.loads(command(*arguments, "--json", "--max_length", 1))
    assert (figures["format_version"], figures["tokens"]["share_without_answer"]) == (2, 1)


def test_aggregate_prints_each_rule_beside_the_step_count(tmp_path):
    rows = [{"prm": [0.9, 0.1 + 0.8 * (n % 2)], "correct": n % 2} for n in range(8)]
    file = tiny.write_jsonl(tmp_path / "scores.jsonl", rows)
    text = command("aggregate", file, "--output_dir", tmp_path / "out", "--columns", "step_scores=prm")
    table = {cells[1]: cells[2] for line in text.splitlines() if len(cells := line.replace(" ", "").split("│")) > 2}
    assert table == dict.fromkeys(["last", "mean", "min", "product", "sum"], "1.000") | {
        "max": "0.500",
        "stepcount": "0.500",
    }
    assert "The best rule is min" in text
