"""The commands agree, since they share one grader; and a verifier is its class and a line of the table."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

import factual_dpo
from factual_dpo.cli.app import app
from factual_dpo.data.tables import read_rows
from factual_dpo.verifiers.settings import VERIFIERS
from tests import tiny
from tests.improve import loop
from tests.own_code import own_folder as own_folder

LUKEWARM = """
from factual_dpo.verifiers.interface import ScoredAnswer, Verifier

class Lukewarm(Verifier):
    needs, step_unit = "evidence", "sentences"

    def score(self, answers):
        return [ScoredAnswer(it.steps, [0.1 if "never" in step else 0.6 for step in it.steps]) for it in answers]
"""
LONG = "Refunds are quick. They go to your card. Nothing is charged."  # the product of its scores would fail it


def test_a_new_verifier_serves_every_command_by_one_default_rule(own_folder, tiny_model, monkeypatch):
    Path("lukewarm.py").write_text(LUKEWARM)
    monkeypatch.setitem(VERIFIERS, "lukewarm", "lukewarm:Lukewarm")
    asked = {"question": "How do refunds work?", "evidence": "Ask the desk."}
    tiny.write_jsonl(Path("log.jsonl"), [asked | {"response": text} for text in (LONG, "They never come.")])
    tiny.write_jsonl(Path("pair.jsonl"), [asked | {"prompt": "?", "chosen": LONG, "rejected": "They never come."}])
    Path("suite.yaml").write_text(
        yaml.safe_dump({"pairs": False, "generation": {"prompts": {"test": "log.jsonl"}, "verifier": "lukewarm"}})
    )
    loop.script_answers(monkeypatch, lambda _: LONG, None)
    for words in ("check log.jsonl", "pairs log.jsonl --output made.jsonl", "label pair.jsonl --output labelled.jsonl"):
        assert CliRunner().invoke(app, [*words.split(), "--verifier=lukewarm"], catch_exceptions=False).exit_code == 0
    factual_dpo.evaluate(tiny_model(), suite="suite.yaml", output_dir="measured")

    assert [row["check_outcome"] for row in read_rows("runs/check/answers.csv")] == ["right", "hallucinated"]
    for (pair,) in map(read_rows, ("made.jsonl", "labelled.jsonl")):
        assert (pair["chosen"], pair["h_w"], pair["h_l"]) == (LONG, 0, 1)
    assert read_rows("measured/generation-test.jsonl")[0]["metrics"]["right"] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "old", "new", "outcome"),
    [
        ("verifiers/reference.py", '_ARTICLES = {"a", "an", "the"}', '_ARTICLES = {"a", "an", "the", "old"}', 1),
        ("report/page.py", "autoescape=True", "autoescape=bool(1)", 0),
    ],
)
def test_cached_scores_miss_once_the_scoring_code_changes(tmp_path, private_cache, file, old, new, outcome):
    package = shutil.copytree(Path(factual_dpo.__file__).parent, tmp_path / "factual_dpo")
    tiny.write_jsonl(tmp_path / "in.jsonl", [{"prompt": "Where?", "response": "The mill.", "answer": "old mill"}])

    def scores():
        verifier = {"kind": "reference", "match": "exact"}
        script = f"import factual_dpo; factual_dpo.score_file('in.jsonl', 'out.jsonl', verifier={verifier})"
        subprocess.run([sys.executable, "-B", "-c", script], cwd=tmp_path, check=True, capture_output=True)
        return read_rows(tmp_path / "out.jsonl")[0]["step_scores"]

    assert scores() == [0]
    (package / file).write_text((package / file).read_text().replace(old, new))
    assert scores() == [outcome] and len(list(private_cache.glob("scores/*"))) == 1 + outcome
