import subprocess
import sys

import pytest
from typer.testing import CliRunner

from factual_dpo.cli.app import app
from factual_dpo.errors import UserError
from factual_dpo.runs.folders import SweepFolder


def invoke(*words):
    return CliRunner().invoke(app, [str(word) for word in words], catch_exceptions=False).output


def test_the_demo_ends_with_a_verdict_and_repeats_no_work(tiny_model, tmp_path):
    command = ("demo", "--model", tiny_model("smollm2"), "--output_dir", tmp_path)
    output = invoke(*command)
    sweep = SweepFolder(tmp_path)
    assert [run.arm for run in sweep.runs()] == ["dpo", "lambda-0", "lambda-20"]
    assert [sweep.folder_of(run).summary()["reference"]["computed"] for run in sweep.runs()] == [170, 0, 0]
    assert "synthetic" in output and "base" in output
    verdict = next(line for line in output.splitlines() if line.startswith("Verdict for"))
    again = invoke(*command)
    assert verdict in again and "Finished" not in again


def test_init_never_overwrites_an_edit(tmp_path):
    invoke("init", tmp_path)
    recipe = tmp_path / "recipes/qwen3-8b/fdpo.yaml"
    assert "Qwen/Qwen3-8B" in recipe.read_text()
    invoke("init", tmp_path)
    recipe.write_text("beta: 0.2")
    with pytest.raises(UserError, match=r"fdpo\.yaml exists and differs"):
        invoke("init", tmp_path)
    assert recipe.read_text() == "beta: 0.2"


def test_help_imports_nothing_heavy():
    result = subprocess.run([sys.executable, "-X", "importtime", "-m", "factual_dpo", "--help"], capture_output=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.decode().splitlines()}
    assert "typer" in imported and not imported & {"torch", "pandas", "datasets", "transformers"}
